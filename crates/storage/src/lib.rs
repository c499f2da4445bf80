//! The job folder, and the formats of checkpoints and exports.
//!
//! Internal to gradhive: nothing here is a stable API. The formats are: see docs/formats.md.

pub mod assets;
mod checkpoint;
mod checksum;
mod code;
mod export;
mod folder;
mod generations;
mod logs;
mod mapped;
mod published;
mod records;
mod safetensors_header;
mod saved;
pub mod store;
mod stream_log;
mod token;

pub use checkpoint::{
    Blocks, ChainSize, Checkpoint, CheckpointId, CheckpointStore, Contents, Part, Retention,
    ShardFile, ShardWriter, Unusable,
};
pub use code::{Code, CodeRecord, PluginRun, other_code_to_score, other_code_to_train};
pub use export::{Export, ExportWriter, Manifest, Plugin, TablePart, WrittenFile, write_rows};
pub use folder::JobFolder;
pub use generations::{Generations, LeaderLease};
pub use logs::Logs;
pub use mapped::{Layout, MappedWeights, WeightFiles, read_rows};
pub use published::{
    Hold, Publication, Published, PublishedChanges, Series, ShardChanges, TableChanges,
};
pub use records::{
    Breakdown, Decisions, Evaluation, Event, EventKind, JobStatus, KubernetesJob, MasterContact,
    MetricsLine, Recovery, Summary, TrainLine, time_now,
};
pub use saved::Saved;
pub use stream_log::{StreamLog, StreamStart};
pub use token::{random_token, state_folder};
