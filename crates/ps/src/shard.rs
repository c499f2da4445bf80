//! One server's share of a model, and the rules for changing it. No I/O, and nothing here awaits,
//! so a push's check, update and record can't be cancelled half way.

use std::ops::Range;

use gradhive_core::{Applied, StepSet};
use gradhive_model::floats::all_finite;
use gradhive_model::partition::{PARTITIONS, partition_of};
use gradhive_model::spec::ShardConfig;
use gradhive_params::{Contribution, DenseShard, RowContribution, TableShard};
use gradhive_rpc::Payload;
use gradhive_rpc::proto::Staleness;
use parking_lot::{Mutex, RwLock};

use crate::gate::Gate;
use crate::lanes::Lanes;
use crate::refusal::{Refusal, require};
use crate::request::{Confirmation, Pull, Push, Timing};

/// Whether a pull can be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// Now.
    Ready,
    /// Once the server reaches this version.
    Needs(u64),
    /// Never: its step has been applied.
    Past,
}

#[derive(Debug)]
enum Mode {
    /// The lock is held while a step is applied, so that steps apply in order.
    Synchronous(Mutex<Lanes<Push>>),
    /// The ledger of steps taken. It is locked only to record one, so pushes apply side by side.
    Asynchronous(Mutex<StepSet>),
}

impl Mode {
    fn new(ShardConfig { plan, sync_tolerance, start, .. }: &ShardConfig) -> Self {
        match *sync_tolerance {
            Some(tolerance) => {
                Self::Synchronous(Lanes::new(*plan, tolerance, start.steps.floor()).into())
            }
            None => Self::Asynchronous(start.steps.clone().into()),
        }
    }
}

/// One copy of a shard.
#[derive(Debug)]
pub struct Shard {
    config: ShardConfig,
    dense: DenseShard,
    tables: Vec<TableShard>,
    mode: Mode,
    gate: RwLock<Gate>,
    applied: Mutex<Applied>,
    staleness: Mutex<Staleness>,
}

impl Shard {
    /// Zeros and empty tables, at the configuration's start.
    pub fn new(config: ShardConfig) -> Result<Self, Refusal> {
        const MAX_LANES: u32 = 1 << 16;
        let ShardConfig { ref range, ref spec, plan, .. } = config;
        require(plan.is_valid() && plan.lanes <= MAX_LANES, "the plan is impossible")?;
        require(
            config.sync_tolerance.is_some() || plan.lanes == 1,
            "an asynchronous job has one lane",
        )?;
        let steps = &config.start.steps;
        require(
            steps.end() <= plan.steps()
                && (config.sync_tolerance.is_none() || steps.floor() == steps.end()),
            "the start is impossible",
        )?;
        require(spec.check().is_ok(), "the model is impossible")?;
        let fits = |own: &Range<usize>, len| own.start <= own.end && own.end <= len;
        require(
            fits(&range.dense, spec.dense_len()) && fits(&range.partitions, PARTITIONS),
            "the shard is beyond the model",
        )?;
        Ok(Self {
            dense: DenseShard::new(spec, range.dense.clone()),
            tables: spec.tables.iter().map(|table| TableShard::new(table, config.seed)).collect(),
            mode: Mode::new(&config),
            gate: RwLock::default(),
            staleness: Mutex::default(),
            applied: config.start.clone().into(),
            config,
        })
    }

    /// The same weights, which have been brought to `start` by other means than steps.
    pub(crate) fn standing_at(self, start: Applied) -> Self {
        let config = ShardConfig { start: start.clone(), ..self.config };
        Self { mode: Mode::new(&config), applied: start.into(), config, ..self }
    }

    /// What it was made from.
    pub fn config(&self) -> &ShardConfig {
        &self.config
    }

    /// What has been applied in full.
    pub fn applied(&self) -> Applied {
        self.applied.lock().clone()
    }

    /// How many steps that is.
    pub fn version(&self) -> u64 {
        self.applied.lock().version()
    }

    /// How old the weights behind its pushes were.
    pub fn staleness(&self) -> Staleness {
        *self.staleness.lock()
    }

    /// Whether `step` is among them.
    pub fn has_applied(&self, step: u64) -> bool {
        self.applied.lock().steps.contains(step)
    }

    /// The lanes that have pushed the next synchronous step.
    pub fn held_lanes(&self) -> Vec<u32> {
        match &self.mode {
            Mode::Synchronous(lanes) => lanes.lock().pushed(),
            Mode::Asynchronous(_) => Vec::new(),
        }
    }

    /// Its share of the dense vector.
    pub fn dense(&self) -> &DenseShard {
        &self.dense
    }

    /// Its rows of each table.
    pub fn tables(&self) -> &[TableShard] {
        &self.tables
    }

    /// The master's factor on the schedule.
    pub fn rate_scale(&self) -> f64 {
        self.gate.read().rate_scale
    }

    /// Values in its dense share.
    pub fn dense_values(&self) -> usize {
        self.dense.values()
    }

    /// Rows in each table.
    pub fn table_rows(&self) -> Vec<u64> {
        self.tables.iter().map(TableShard::rows).collect()
    }

    /// Allows steps below `limit`. A call that was overtaken by a later one changes nothing.
    pub fn advance(&self, limit: u64, rate_scale: f64) -> Result<(), Refusal> {
        require(limit <= self.config.plan.steps(), "the limit is beyond the plan")?;
        require((0.0..=1.0).contains(&rate_scale), "the rate's scale is not from 0 to 1")?;
        self.gate.write().advance(limit, rate_scale);
        Ok(())
    }

    /// Applies no more steps, unless pause `serial` has come and gone.
    pub fn pause(&self, serial: u64) {
        self.gate.write().pause(serial);
    }

    /// Lets a paused server catch up with `steps`, which other servers have applied.
    ///
    /// A synchronous one does so at once: a step that was applied anywhere was confirmed, so it is
    /// held here. An asynchronous one takes just those pushes, which are on their way.
    pub fn align(&self, serial: u64, steps: StepSet) -> Result<(), Refusal> {
        let mut gate = self.gate.write();
        require(
            steps.end() <= gate.limit.max(self.config.start.steps.end()),
            "the steps are beyond the cut",
        )?;
        gate.check_pause(serial)?;
        if let Mode::Synchronous(lanes) = &self.mode {
            lanes.lock().confirm_all(steps.floor())?;
        }
        gate.allow(steps);
        self.apply_confirmed(&gate);
        Ok(())
    }

    /// Runs `look` on a model that is still in pause `serial`.
    pub fn while_paused<T>(&self, serial: u64, look: impl FnOnce() -> T) -> Result<T, Refusal> {
        let gate = self.gate.write();
        gate.check_pause(serial).map(|()| look())
    }

    /// Ends pause `serial`, or keeps it from beginning.
    pub fn resume(&self, serial: u64) {
        self.gate.write().resume(serial);
        self.apply_confirmed(&self.gate.read());
    }

    /// Ends any pause, since the next generation may be a new master's, which numbers its pauses from 1.
    pub fn begin_generation(&self) {
        self.gate.write().forget_pauses();
        if let Mode::Synchronous(lanes) = &self.mode {
            lanes.lock().forget_confirmations();
        }
    }

    /// Takes a push and confirmations, and applies whatever they make ready. Gives the staleness of an
    /// asynchronous push that it applied.
    pub fn accept(
        &self,
        push: Option<Push>,
        confirmations: &[Confirmation],
    ) -> Result<Option<u64>, Refusal> {
        // Held throughout, so that a pause never finds a step half applied.
        let gate = self.gate.read();
        let confirmed = confirmations.iter().filter_map(|c| c.until.checked_sub(1));
        if let Some(step) =
            push.iter().map(|push| push.step).chain(confirmed).find(|&step| step >= gate.limit)
        {
            return Err(Refusal::BeyondCut { step, limit: gate.limit });
        }
        match (&self.mode, push) {
            (Mode::Asynchronous(_), None) => {}
            (Mode::Asynchronous(_), Some(push)) if !gate.admits(push.step) => {
                return Err(Refusal::Paused);
            }
            (Mode::Asynchronous(ledger), Some(push)) => {
                let is_new = ledger.lock().insert(push.step);
                return Ok(is_new.then(|| self.apply(&[push], gate.rate_scale)));
            }
            (Mode::Synchronous(lanes), push) => {
                lanes
                    .lock()
                    .accept(push.map(|push| (push.step, push.lane, push)), confirmations)?;
                self.apply_confirmed(&gate);
            }
        }
        Ok(None)
    }

    fn apply_confirmed(&self, gate: &Gate) {
        let Mode::Synchronous(lanes) = &self.mode else { return };
        let mut lanes = lanes.lock();
        while gate.admits(lanes.version())
            && let Some(pushes) = lanes.take_step()
        {
            self.apply(&pushes, gate.rate_scale);
        }
    }

    /// For a replica: adds up `pushes`, which are of one step and hold only `slice`.
    pub(crate) fn reduce(&self, pushes: &[Push], slice: Range<usize>) -> Vec<f32> {
        let total = denominator(pushes);
        let parts = pushes.iter().map(|push| Contribution {
            values: &push.dense,
            absent: &push.absent,
            weight: push.weight(total),
        });
        self.dense.reduce(&Vec::from_iter(parts), slice)
    }

    /// For a replica: makes the step of `pushes` from the `gradient` that all slices of them come to.
    pub(crate) fn apply_reduced(&self, pushes: &[Push], gradient: &[f32]) -> Result<(), Refusal> {
        let gate = self.gate.read();
        if !gate.admits(pushes[0].step) {
            return Err(Refusal::Paused);
        }
        let mut absent = pushes[0].absent.clone();
        absent.retain(|tensor| pushes.iter().all(|push| push.absent.binary_search(tensor).is_ok()));
        if denominator(pushes) > 0.0 {
            let whole = Contribution { values: gradient, absent: &absent, weight: 1.0 };
            self.dense.apply(&[whole], gate.rate_scale * self.rate_factor(pushes, 0));
        }
        self.record(pushes, 0);
        Ok(())
    }

    /// Makes one step from `pushes`, each weighted by its share of the denominators. Gives their staleness.
    fn apply(&self, pushes: &[Push], rate_scale: f64) -> u64 {
        let denominator = denominator(pushes);
        // Rows count the steps of earlier jobs too, for their ages and for Adam.
        let step = self.config.prior_steps.saturating_add(pushes[0].step);
        let version = self.version();
        let age = |push: &Push| push.staleness.unwrap_or(version.saturating_sub(push.base_version));
        let staleness = pushes.iter().map(age).fold(0, u64::saturating_add);
        // A step whose records all weigh nothing has no gradient.
        if denominator > 0.0 {
            let factor = rate_scale * self.rate_factor(pushes, staleness);
            let weight = |push: &Push| push.weight(denominator);
            let dense = pushes.iter().map(|push| Contribution {
                values: &push.dense,
                absent: &push.absent,
                weight: weight(push),
            });
            self.dense.apply(&dense.collect::<Vec<_>>(), factor);
            let mut unread: Vec<_> = pushes.iter().map(|push| &push.ids[..]).collect();
            for (index, table) in self.tables.iter().enumerate() {
                let rows = pushes.iter().zip(&mut unread).map(|(push, ids)| RowContribution {
                    ids: ids.split_off(..push.rows[index] as usize).expect("they were counted"),
                    gradients: push.gradients[index].as_chunks().0,
                    weight: weight(push),
                });
                table.apply_sum(&rows.collect::<Vec<_>>(), factor, step);
            }
        }
        self.tables.iter().for_each(|table| table.evict(step));
        self.record(pushes, staleness);
        staleness
    }

    fn record(&self, pushes: &[Push], staleness: u64) {
        let mut total = self.staleness.lock();
        total.pushes += pushes.len() as u64;
        total.steps = total.steps.saturating_add(staleness);
        drop(total);
        let is_late = self.config.plan.late_steps().contains(&pushes[0].step);
        let mut applied = self.applied.lock();
        applied.steps.insert(pushes[0].step);
        applied.denominator_sum += denominator(pushes);
        for push in pushes {
            applied.records += push.records;
            applied.loss_sum += push.loss.mean * push.loss.denominator;
            if is_late {
                applied.late_sums.0 += push.loss.mean * push.loss.denominator;
                applied.late_sums.1 += push.loss.denominator;
            }
        }
    }

    fn rate_factor(&self, pushes: &[Push], staleness: u64) -> f64 {
        let scheduled = self.config.spec.schedule.factor(pushes[0].step, &self.config.plan);
        if !self.config.staleness_modulation {
            return scheduled;
        }
        scheduled / (staleness as f64 / pushes.len() as f64).max(1.0)
    }

    /// Whether `pull` can be answered at `version`.
    pub fn readiness(&self, pull: &Pull, version: u64) -> Readiness {
        let tolerance = match pull.timing {
            _ if pull.evaluation => Some(0),
            Timing::Early => Some(1),
            Timing::Whole | Timing::Late { .. } => self.config.sync_tolerance,
        };
        match tolerance.map(|tolerance| pull.step.saturating_sub(tolerance.into())) {
            Some(_) if version > pull.step => Readiness::Past,
            Some(needed) if version < needed => Readiness::Needs(needed),
            _ => Readiness::Ready,
        }
    }

    /// Sets dense values from `offset` in the share.
    pub fn write_dense(&self, offset: usize, values: &[f32]) -> Result<(), Refusal> {
        require(
            offset.saturating_add(values.len()) <= self.dense.values(),
            "beyond the dense share",
        )?;
        self.before_training(values, || self.dense.write(offset, values))
    }

    /// Sets rows.
    pub fn write_rows(
        &self,
        table: usize,
        Payload { ids, values }: &Payload,
    ) -> Result<(), Refusal> {
        let table = self.table(table)?;
        require(values.len() == ids.len() * table.width(), "each id needs one row")?;
        let held = &self.config.range.partitions;
        require(
            ids.iter().all(|&id| held.contains(&partition_of(id))),
            "ids are another server's",
        )?;
        self.before_training(values, || table.write(ids, values))
    }

    /// Holds the gate, so that a worker that was thought dead can't write over a step.
    pub(crate) fn before_training(
        &self,
        values: &[f32],
        write: impl FnOnce(),
    ) -> Result<(), Refusal> {
        require(all_finite(values), "a weight is not finite")?;
        let gate = self.gate.read();
        if gate.limit > 0 {
            return Err(Refusal::Training);
        }
        write();
        Ok(())
    }

    /// The dense values in `range` of the share.
    pub fn read_dense(&self, range: Range<usize>) -> Result<Payload, Refusal> {
        require(
            range.start <= range.end && range.end <= self.dense.values(),
            "beyond the dense share",
        )?;
        let mut payload = Payload::default();
        self.dense.read(range, &mut payload.values);
        Ok(payload)
    }

    /// The rows of one partition.
    pub fn read_partition(&self, table: usize, partition: usize) -> Result<Payload, Refusal> {
        let held = &self.config.range.partitions;
        require(held.contains(&partition), "the partition is another server's")?;
        let (ids, values) = self.table(table)?.dump(partition);
        Ok(Payload { ids, values })
    }

    pub(crate) fn table(&self, index: usize) -> Result<&TableShard, Refusal> {
        self.tables.get(index).ok_or(Refusal::Malformed("no such table"))
    }
}

fn denominator(pushes: &[Push]) -> f64 {
    pushes.iter().map(|push| push.loss.denominator).sum()
}
