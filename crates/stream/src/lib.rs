//! Reads a Kafka topic or a watched folder for the master, a segment at a time.
//!
//! A [`Source`] knows where records come from. The [`SegmentReader`] cuts them into segments as the
//! coordinator asks, and [`HeldSegments`] gives the workers their minibatches.
//!
//! Internal to gradhive: nothing here is a stable API.

mod held;
#[cfg(feature = "kafka")]
mod kafka;
mod reader;
mod source;
mod start;
mod watch;

use gradhive_core::Result;
use gradhive_core::settings::Settings;
pub use held::HeldSegments;
pub use reader::SegmentReader;
pub use source::{Committer, Source, Tell};
pub use start::await_sample;

/// The source that `settings` name. It has yet to be reached.
pub fn open(settings: &Settings) -> Result<Box<dyn Source>> {
    match settings.topic() {
        None => Ok(Box::new(watch::Folder::new(settings))),
        #[cfg(feature = "kafka")]
        Some(url) => Ok(Box::new(kafka::Topic::new(url, settings)?)),
        #[cfg(not(feature = "kafka"))]
        Some(_) => Err(gradhive_core::Error::input(
            "this gradhive-master was built without its Kafka client; build it with `make build`",
        )),
    }
}
