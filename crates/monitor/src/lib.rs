//! What a job shows of itself: its processes' vitals and advice, its page, and TensorBoard's files.
//!
//! Internal to gradhive: nothing here is a stable API.

mod advice;
mod checkup;
mod clock;
mod growth;
mod history;
pub mod page;
mod report;
mod tensorboard;
mod tracker;

pub use advice::{Advice, AdviceKind};
pub use checkup::{Checkup, Vitals};
pub use clock::clock;
pub use history::History;
pub use report::{Details, Report, seconds_left};
pub use tensorboard::EventFiles;
pub use tracker::{Situation, Tracker};
