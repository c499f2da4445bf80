//! The kind of job that a seed runs.

use std::path::Path;
use std::time::Duration;

use gradhive_core::Plan;
use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::{Export, Launcher, Settings, Span, Strategy};

use crate::model::{EPOCHS, RECORDS};

pub const JOB_DIR: &str = "/job";
pub const SILENCE: Duration = Duration::from_secs(2);
/// With 8 records, each epoch's last step is short.
const LANES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Synchronous,
    Asynchronous,
    Prefetching,
    AllReduce,
}

/// A safeguard that the simulation takes away, to show that it can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names)]
pub enum Sabotage {
    /// Each push confirms itself.
    NoConfirmation,
    /// A repeated push is applied again.
    NoLedger,
    /// Servers take calls of any generation.
    NoFencing,
    /// A master never sees its successor's claim on the job's folder.
    NoStoreFence,
    /// The journal is written when the servers are loaded, and is not kept up from then on.
    NoJournal,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub mode: Mode,
    pub has_tables: bool,
    pub exports_last: bool,
    pub is_stream: bool,
    pub workers: u32,
    pub servers: u32,
    pub replicas: u32,
    /// Its only faults are losses of servers whose shards all have another copy.
    pub loses_only_spares: bool,
    pub checkpoint_interval: Duration,
    pub checkpoint_steps: Option<u64>,
    pub faults: u32,
    /// Of every thousand messages, how many are lost, and as many repeated, while faults last.
    pub lossiness: usize,
    pub sabotage: Option<Sabotage>,
}

impl Scenario {
    pub fn undisturbed() -> Self {
        Self {
            mode: Mode::Synchronous,
            has_tables: true,
            exports_last: false,
            is_stream: false,
            workers: 1,
            servers: 1,
            replicas: 1,
            loses_only_spares: false,
            checkpoint_interval: Duration::from_secs(300),
            checkpoint_steps: None,
            faults: 0,
            lossiness: 0,
            sabotage: None,
        }
    }

    pub fn of_seed(seed: u64) -> Self {
        use Mode::*;
        let rng = &mut Rng::new(seed, Purpose::Weights, &[]);
        let scenario = Self {
            mode: pick(
                rng,
                &[Synchronous, Synchronous, Asynchronous, Prefetching, AllReduce, AllReduce],
            ),
            has_tables: true,
            exports_last: pick(rng, &[false, true]),
            workers: pick(rng, &[1, 2, 3, 4]),
            servers: pick(rng, &[1, 2, 3, 4]),
            replicas: pick(rng, &[1, 2, 2, 3]),
            loses_only_spares: false,
            checkpoint_interval: Duration::from_millis(pick(rng, &[100, 400, 300_000])),
            checkpoint_steps: pick(rng, &[None, None, Some(5), Some(1)]),
            faults: 1 + rng.below(12) as u32,
            lossiness: pick(rng, &[0, 20, 100]),
            is_stream: pick(rng, &[false, false, false, true]),
            sabotage: None,
        };
        scenario.made_valid()
    }

    /// An all-reduce job has no servers and no tables.
    pub fn made_valid(self) -> Self {
        let has_servers = self.mode != Mode::AllReduce;
        Self {
            has_tables: has_servers,
            servers: self.servers.max(1) * u32::from(has_servers),
            replicas: if has_servers { self.replicas.min(self.servers.max(1)) } else { 1 },
            ..self
        }
    }

    pub fn is_async(&self) -> bool {
        matches!(self.mode, Mode::Asynchronous | Mode::Prefetching)
    }

    pub fn plan(&self) -> Plan {
        let lanes = if self.is_async() { 1 } else { LANES };
        if self.is_stream {
            Plan::endless(1, lanes)
        } else {
            Plan::new(RECORDS as u64, 1, lanes, EPOCHS)
        }
    }

    pub fn settings(&self) -> Settings {
        Settings {
            job_dir: Some(Path::new(JOB_DIR).to_owned()),
            launcher: Some(Launcher::Local),
            validation_data: if self.is_stream {
                Default::default()
            } else {
                "validation".parse().unwrap()
            },
            watch: self.is_stream,
            idle_timeout: self.is_stream.then_some(Span(SILENCE / 4)),
            publish_interval: self.is_stream.then_some(Span(SILENCE / 4)),
            distribution_strategy: match self.mode {
                Mode::AllReduce => Strategy::Allreduce,
                _ => Strategy::ParameterServer,
            },
            num_workers: self.workers,
            num_ps_pods: self.servers,
            ps_replicas: self.replicas,
            use_async: self.is_async(),
            prefetch: self.mode == Mode::Prefetching,
            export: self.exports_last.then_some(Export::Last),
            checkpoint_interval: Some(Span(self.checkpoint_interval)),
            checkpoint_steps: self.checkpoint_steps,
            keep_checkpoint_max: 2,
            max_relaunches: 100,
            ..Settings::default()
        }
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.below(choices.len())]
}
