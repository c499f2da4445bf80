//! How good a model is on some data: its metrics, their baselines, and how far the data has moved.

mod auc;
mod baseline;
mod grouped;
mod metric;
mod skew;
mod state;
mod variety;
mod warnings;

pub use auc::{Auc, Bin};
pub use baseline::{Baseline, LabelSums};
pub use grouped::Ranked;
pub use metric::Metric;
pub use skew::{Finding, IdCounts, Share, Skew};
pub use state::{Head, LossValue, MetricState};
pub use variety::{FixedMetric, Variety};
pub use warnings::{SkewWarnings, baseline_warnings};
