//! A worker's exchange, checked in full before any of it takes effect.

use std::sync::Arc;

use bytes::Bytes;
use gradhive_core::settings::WirePrecision;
use gradhive_model::Table;
use gradhive_model::floats::{all_finite, all_finite_unaligned};
use gradhive_model::metrics::LossValue;
use gradhive_model::partition::are_in_order;
use gradhive_model::spec::ShardConfig;
use gradhive_rpc::Wire;
use gradhive_rpc::proto::exchange_request;
pub use gradhive_rpc::proto::exchange_request::Confirmation;

use crate::changes::Changes;
use crate::received::Received;
use crate::refusal::{Refusal, require};

/// One minibatch's gradients for this server.
#[derive(Debug)]
pub struct Push {
    pub(crate) step: u64,
    pub(crate) lane: u32,
    pub(crate) base_version: u64,
    /// What it was at the primary, if this is a backup that must scale the push as the primary did.
    pub(crate) staleness: Option<u64>,
    pub(crate) loss: LossValue,
    pub(crate) records: u64,
    pub(crate) absent: Vec<u32>,
    /// For each table.
    pub(crate) rows: Vec<u32>,
    pub(crate) ids: Arc<Vec<u64>>,
    pub(crate) dense: Vec<f32>,
    /// For each table, float32 at any address.
    pub(crate) gradients: Vec<Bytes>,
}

impl Push {
    /// This push's share of its step. Its *denominator* is the number of records that its loss is a
    /// mean over, and `total` is the sum of that over the step's lanes.
    pub(crate) fn weight(&self, total: f64) -> f32 {
        (self.loss.denominator / total) as f32
    }
}

/// What a worker wants to read.
#[derive(Debug)]
pub struct Pull {
    pub(crate) step: u64,
    pub(crate) dense: bool,
    pub(crate) evaluation: bool,
    pub(crate) precision: WirePrecision,
    pub(crate) timing: Timing,
    /// The tensors that the worker needn't be sent, unless they have changed.
    pub(crate) kept: Vec<u32>,
    /// For each table.
    pub(crate) rows: Vec<u32>,
    pub(crate) ids: Arc<Vec<u64>>,
}

/// Which part of a minibatch's rows a pull is for.
#[derive(Debug)]
pub(crate) enum Timing {
    Whole,
    /// Those that the step before won't change.
    Early,
    /// The rest, after the early pull that got this ticket.
    Late {
        ticket: u64,
        changes: Arc<Changes>,
    },
}

/// The parts of one exchange.
#[derive(Debug)]
pub struct Exchange {
    /// Taken first.
    pub push: Option<Push>,
    /// Taken with the push.
    pub confirmations: Vec<Confirmation>,
    /// Answered last.
    pub pull: Option<Pull>,
}

impl Exchange {
    /// Checks everything that doesn't depend on the server's state.
    pub fn new(
        header: exchange_request::Header,
        mut received: Received,
        config: &ShardConfig,
    ) -> Result<Self, Refusal> {
        require(received.is_whole(), "the payload's size is not the header's")?;
        let confirmations = header.confirmations;
        require(confirmations.iter().all(|c| c.lane < config.plan.lanes), "no such lane")?;
        require(
            confirmations.is_empty() || config.sync_tolerance.is_some(),
            "this job has no lanes to confirm",
        )?;

        let pull = header.pull.map(|pull| check_pull(pull, &mut received, config)).transpose()?;
        let push = header.push.map(|push| check_push(push, received, config)).transpose()?;
        Ok(Self { push, confirmations, pull })
    }
}

fn check_pull(
    pull: exchange_request::Pull,
    received: &mut Received,
    config: &ShardConfig,
) -> Result<Pull, Refusal> {
    let precision =
        Wire::from_wire(pull.precision).map_err(|_| Refusal::Malformed("no such precision"))?;
    let exchange_request::Pull { step, dense, evaluation, rows, early, ticket, kept, .. } = pull;
    require(kept.is_sorted(), "kept tensors are out of order")?;
    let timing = match (early, received.changes.take()) {
        (false, None) if ticket == 0 => Timing::Whole,
        (true, None) if ticket == 0 && !dense && !evaluation => Timing::Early,
        (false, Some(changes)) if !evaluation => Timing::Late { ticket, changes },
        _ => return Err(Refusal::Malformed("only the rows for training can be pulled early")),
    };
    require(!early || config.sync_tolerance == Some(0), "this job has no early pulls")?;
    let ids = received.pulled_ids.clone();
    check_ids(&ids, &rows, config)?;
    Ok(Pull { step, dense, evaluation, precision, timing, kept, rows, ids })
}

fn check_push(
    push: exchange_request::Push,
    Received { pushed_ids: ids, dense, mut gradients, .. }: Received,
    config: &ShardConfig,
) -> Result<Push, Refusal> {
    let exchange_request::Push {
        step,
        lane,
        base_version,
        loss,
        denominator,
        records,
        absent,
        rows,
        omits_ids,
        staleness,
        ..
    } = push;
    require(lane < config.plan.lanes_in(step), "the step has no such lane")?;
    require(records <= config.plan.minibatch_size, "more records than a minibatch has")?;
    require(
        loss.is_finite() && denominator.is_finite() && denominator >= 0.0,
        "the loss is not finite",
    )?;
    let is_tensor = |&tensor: &u32| (tensor as usize) < config.spec.tensors.len();
    require(
        absent.is_sorted() && absent.iter().all(is_tensor),
        "absent tensors are unknown or out of order",
    )?;
    let split = |(&rows, table): (&u32, &Table)| gradients.split(rows as usize * table.width);
    let gradients: Vec<_> = rows.iter().zip(&config.spec.tables).map(split).collect();
    let is_finite = |bytes: &Bytes| all_finite_unaligned(bytes.as_chunks().0);
    require(all_finite(&dense) && gradients.iter().all(is_finite), "a gradient is not finite")?;
    if omits_ids {
        // They were checked when they were pulled.
        let counted: usize = rows.iter().map(|&rows| rows as usize).sum();
        require(ids.len() == counted, "the ticket is for other rows")?;
    } else {
        check_ids(&ids, &rows, config)?;
    }
    let loss = LossValue { mean: loss, denominator };
    Ok(Push {
        step,
        lane,
        base_version,
        staleness,
        loss,
        records,
        absent,
        rows,
        ids,
        dense,
        gradients,
    })
}

fn check_ids(mut ids: &[u64], rows: &[u32], config: &ShardConfig) -> Result<(), Refusal> {
    let held = &config.range.partitions;
    for &count in rows.iter().filter(|&&count| count > 0) {
        let (table, rest) = ids.split_at(count as usize);
        require(are_in_order(table, held), "ids are another server's, or out of partition order")?;
        ids = rest;
    }
    Ok(())
}
