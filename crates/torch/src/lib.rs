//! Write gradhive models in Rust, on [`tch`].
//!
//! A plugin is a worker program: a [`Zoo`] of one or more [`Model`]s.
//! `gradhive zoo init DIR --lang rust` makes one, and
//! `gradhive train --model-zoo DIR --model-def NAME` builds and runs it.
//!
//! ```no_run
//! use gradhive_torch::tch::{Kind, nn};
//! use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup, Table, Zoo};
//!
//! struct Pooled {
//!     head: nn::Linear,
//! }
//!
//! impl Pooled {
//!     fn new(setup: &mut Setup) -> Result<Self> {
//!         let dim: usize = setup.param("dim", 8)?;
//!         setup.table(Table::new("embedding", dim, setup.schema().sparse_names()));
//!         let outputs = setup.schema().outputs() as i64;
//!         Ok(Self { head: nn::linear(setup.vars() / "head", dim as i64, outputs, Default::default()) })
//!     }
//! }
//!
//! impl Model for Pooled {
//!     fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
//!         let pooled = cx.table("embedding")?.sum_dim_intlist(1, false, Kind::Float);
//!         Ok(Outputs::prediction(pooled.apply(&self.head)))
//!     }
//!
//!     fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
//!         Loss::for_label(outputs, batch)
//!     }
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     Zoo::new().with("pooled", Pooled::new).main()
//! }
//! ```

mod autocast;
mod buffers;
mod context;
mod device;
mod engine;
mod error;
mod host;
mod layers;
mod loss;
mod metric;
mod model;
mod outputs;
mod records;
mod rows;
mod setup;
mod softmax;
mod transfer;
mod units;
mod weights;
mod zoo;

pub use context::{Context, Sequence};
pub use gradhive_model::{
    Batch, DenseFeature, Error, Ids, Initializer, Label, LabelKind, Optimizer, Result, Retrieval,
    Schedule, Schema, SparseFeature, Table, cross_id, value_id,
};
pub use layers::linear_relu;
pub use loss::Loss;
pub use metric::Metric;
pub use model::Model;
pub use outputs::Outputs;
pub use records::Records;
pub use setup::{Setup, TransformContext};
pub use tch;
pub use transfer::{indices_on, on_device};
pub use zoo::Zoo;
