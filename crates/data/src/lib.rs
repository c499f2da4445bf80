//! Files in, batches out.
//!
//! The master reads everything once, to check it, fit the schema and index it ([`fit`], [`index`]).
//! Workers then read any minibatch through the index ([`BatchReader`]).
//!
//! Internal to gradhive: nothing here is a stable API.

mod dataset;
mod decode;
mod files;
mod format;
mod job;
mod label;
mod order;
mod reader;
mod roles;
mod scan;
mod source;
mod stamp;

pub use dataset::Dataset;
pub use job::{JobData, Split};
pub use order::Order;
pub use reader::BatchReader;
pub use scan::{Notes, fit, index};
pub use stamp::Pinned;
