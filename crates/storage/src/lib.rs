//! The job folder and the export format.
//!
//! Internal to gradhive: nothing here is a stable API. The formats are: see docs/formats.md.

mod durable;
mod export;
mod folder;
mod records;

pub use export::{Export, ExportWriter, Manifest, Plugin, TablePart};
pub use folder::{JobFolder, JobLock, random_token};
pub use records::{Event, JobStatus, MasterContact, MetricsLine, Summary};
