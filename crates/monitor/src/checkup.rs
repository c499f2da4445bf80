//! How a job's processes have fared lately. `checkup.json` keeps the last.

use gradhive_rpc::{proto, wire_enum, wire_struct};
use gradhive_storage::Breakdown;
use serde::{Deserialize, Serialize};

use crate::{Advice, AdviceKind};

/// One process. docs/formats.md describes each field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Vitals {
    pub role: String,
    pub id: u32,
    pub state: String,
    pub samples_per_s: Option<f64>,
    pub step_ms: Option<Breakdown>,
    pub call_ms: Option<f64>,
    pub rows: Option<u64>,
    pub cpu_cores: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub metrics_port: Option<u16>,
}

/// The whole job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkup {
    /// The master, then the servers, then the workers.
    pub processes: Vec<Vitals>,
    /// The mean over all workers' recent minibatches.
    pub step_ms: Option<Breakdown>,
    /// The most pressing first.
    pub advice: Vec<Advice>,
    /// In the file, that of the summary which it goes with.
    pub elapsed_s: Option<f64>,
}

wire_struct!(Vitals as proto::checkup::Vitals {
    role, id, state, samples_per_s, step_ms, call_ms, rows, cpu_cores, memory_bytes, free_bytes,
    metrics_port,
});
wire_struct!(Checkup as proto::Checkup { processes, step_ms, advice, elapsed_s });
wire_struct!(Advice as proto::checkup::Advice { kind, message });
wire_enum!(AdviceKind as proto::checkup::advice::Kind { Memory, Straggler, Data, Servers, Spares });
