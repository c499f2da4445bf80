//! A stream's records: the values of a topic's messages, or the rows of files that arrive one by one.
//!
//! Nothing is indexed, since each record is read once. The master decodes them as they come.

mod file;
mod listing;
mod records;
mod sample;
mod values;

pub use file::{Ending, FileCursor, file_mark};
pub use listing::arrived_files;
pub use records::StreamRecords;
pub use sample::{Sample, fit_sample, is_named_by};
pub use values::ValueReader;
