//! Files in, batches out.
//!
//! The master reads everything once, to check it, fit the schema and index it ([`Preparing`]).
//! Workers then read any minibatch through the index ([`BatchReader`]). Records that are in memory go
//! through the same transforms: see [`request`] and [`ArrowRecords`].
//!
//! Internal to gradhive: nothing here is a stable API.

mod arrivals;
mod blocks;
mod columnar;
mod conventions;
mod dataset;
mod decode;
mod durations;
mod events;
mod features;
mod files;
mod fit;
mod format;
mod giveaways;
mod histogram;
mod holdout;
mod in_arrow;
mod inspect;
mod job;
mod kept_values;
mod label;
mod lists;
mod marks;
mod needs;
mod notes;
mod order;
mod output;
mod pass;
mod place;
mod prepare;
mod pretrained;
mod reader;
pub mod request;
mod roles;
mod scan;
mod sniff;
mod source;
mod stamp;
mod statistics;
pub mod stream;
mod subset;
mod survey;
mod table_markers;
mod tables;
mod tfrecord;
mod value;

pub use dataset::Dataset;
pub use events::{Preparing, RankingFiles, Users};
pub use fit::{fit, fit_after};
pub use in_arrow::ArrowRecords;
pub use inspect::{Column, Inspection, describe_label, inspect};
pub use job::{JobData, Split};
pub use notes::Notes;
pub use order::RecordOrder;
pub use output::{ListFile, Output, Predicted, Target, predictions};
pub use pass::BadRecords;
pub use pretrained::{PretrainedRows, read_pretrained};
pub use reader::BatchReader;
pub use scan::{index, index_again, index_held_out};
pub use stamp::Pinned;
pub use tables::{describe_versions, pin_tables};
