//! The job folder, and the formats of checkpoints and exports.
//!
//! Internal to gradhive: nothing here is a stable API. The formats are: see docs/formats.md.

mod checkpoint;
mod code;
mod direct;
mod durable;
mod export;
mod folder;
mod lease;
mod logs;
mod records;
mod saved;
pub mod store;
mod tenure;

pub use checkpoint::{
    Block, Checkpoint, CheckpointId, Contents, Part, ShardFile, ShardReader, ShardWriter, Shelf,
    Unusable,
};
pub use code::{Code, CodeRecord, PluginRun};
pub use export::{Export, ExportWriter, Manifest, Plugin, TablePart};
pub use folder::{JobFolder, random_token};
pub use logs::Logs;
pub use records::{
    Breakdown, Decisions, Evaluation, Event, EventKind, JobStatus, KubernetesJob, MasterContact,
    MetricsLine, Recovery, Summary, TrainLine, time_now,
};
pub use saved::Saved;
pub use tenure::{Generations, Tenure};
