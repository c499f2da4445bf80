//! Scores records with a saved model, and no cluster.
//!
//! A *scorer* is a worker program that works alone: one process with the model's code, its dense
//! weights, and its tables mapped from their files. Whoever starts it reads the records, applies the
//! job's feature transforms, and sends it minibatches over a socket. So `gradhive` and the Python
//! package need no libtorch, and outlive a model that crashes.
//!
//! Internal to gradhive: nothing here is a stable API.

mod channel;
mod child;
mod files;
mod program;
pub mod protocol;
mod ranker;
mod recommend;
mod scorer;
mod tables;

pub use channel::Channel;
pub use child::{CheckInterrupt, ScorerError};
pub use files::{Outcome, Purpose, Watcher, score_files};
pub use program::Program;
pub use ranker::{Query, Ranker};
pub use recommend::{RecommendRequest, Written, column_of, ranking_files, recommend};
pub use scorer::{Layer, Scorer, Starting, Weights};
pub use tables::{TablePredictions, TablePredictor};
