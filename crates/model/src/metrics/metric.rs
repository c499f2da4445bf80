//! Metrics: their names, and the labels that they suit.

use std::fmt;
use std::str::FromStr;

use gradhive_core::{Error, Result, unknown_name};
use serde::{Deserialize, Serialize};

use crate::{Label, LabelKind, Schema};

/// A built-in metric, or a model's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[allow(missing_docs)]
pub enum Metric {
    Auc,
    Accuracy,
    LogLoss,
    Rmse,
    Mae,
    /// The sum of the predictions over that of the labels, so 1 is best.
    Calibration,
    GroupAuc,
    Recall(u32),
    /// It is stored as `max:NAME` if it rises, and else as `min:NAME`.
    Own {
        name: String,
        rises: bool,
    },
}

impl Metric {
    /// The name of the model's own loss, which every evaluation reports.
    pub const LOSS: &str = "loss";

    /// The metric called `name`, if it suits one of the labels.
    pub fn named(name: &str, schema: &Schema) -> Result<Self> {
        let metric: Self = name.parse()?;
        let suits = |is_grouped| schema.labels.iter().any(|label| metric.suits(label, is_grouped));
        if suits(schema.group.is_some()) {
            return Ok(metric);
        }
        if suits(true) {
            return Err(Error::input(format!("{name} needs groups of records; give --group")));
        }
        let suited: Vec<String> = Self::defaults(schema).iter().map(Self::to_string).collect();
        let kind = format!("{:?}", schema.label().kind).to_lowercase();
        Err(Error::input(format!("{name} doesn't suit a {kind} label; use {}", suited.join(", "))))
    }

    /// The usual metrics for the labels, the main one first.
    pub fn defaults(schema: &Schema) -> Vec<Self> {
        let usual = schema.labels.iter().flat_map(|label| match label.kind {
            LabelKind::Binary => &[Self::Auc, Self::LogLoss, Self::Accuracy][..],
            LabelKind::Multiclass => &[Self::Accuracy, Self::LogLoss],
            LabelKind::Regression => &[Self::Rmse, Self::Mae],
        });
        let (mut all, grouped) = (Vec::new(), Self::reported(&[Self::GroupAuc], schema).pop());
        for metric in usual.cloned().chain(grouped.map(|(.., metric)| metric)) {
            if !all.contains(&metric) {
                all.push(metric);
            }
        }
        all
    }

    /// What `metrics` report: each name with its label's number and its metric.
    pub fn reported(metrics: &[Self], schema: &Schema) -> Vec<(String, usize, Self)> {
        let mut all = Vec::new();
        for metric in metrics {
            if metric.is_own() {
                all.push((metric.to_string(), 0, metric.clone()));
            }
            let labels = schema.labels.iter().enumerate();
            for (number, label) in
                labels.filter(|(_, label)| metric.suits(label, schema.group.is_some()))
            {
                all.push((schema.headed(label, &metric.to_string()), number, metric.clone()));
            }
        }
        all
    }

    fn suits(&self, label: &Label, is_grouped: bool) -> bool {
        match self {
            Self::Auc => label.kind == LabelKind::Binary,
            Self::Accuracy | Self::LogLoss => label.kind != LabelKind::Regression,
            // A binary model's errors are those of its probability.
            Self::Rmse | Self::Mae | Self::Calibration => label.kind != LabelKind::Multiclass,
            Self::GroupAuc => is_grouped && label.kind != LabelKind::Multiclass,
            Self::Recall(_) => is_grouped || label.kind == LabelKind::Multiclass,
            Self::Own { .. } => false,
        }
    }

    /// All that gradhive computes itself, with the recall at `k`.
    pub fn built_in(k: u32) -> [Self; 8] {
        use Metric::*;
        [Auc, Accuracy, LogLoss, Rmse, Mae, Calibration, GroupAuc, Recall(k)]
    }

    /// Whether the model computes it.
    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own { .. })
    }

    /// A number that is higher for a better `value` of this metric.
    pub fn merit(&self, value: f64) -> f64 {
        match self {
            Self::LogLoss | Self::Rmse | Self::Mae | Self::Own { rises: false, .. } => -value,
            Self::Calibration => -(value - 1.0).abs(),
            _ => value,
        }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GroupAuc => f.write_str("gauc"),
            Self::Recall(k) => write!(f, "recall@{k}"),
            Self::Own { name, .. } => f.write_str(name),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

impl FromStr for Metric {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let k = name.strip_prefix("recall@").and_then(|k| k.parse().ok()).filter(|&k| k > 0);
        let all = Self::built_in(k.unwrap_or(10));
        let found = all.iter().find(|metric| metric.to_string() == name).cloned();
        found.ok_or_else(|| unknown_name("metric", name, all.map(String::from)))
    }
}

impl TryFrom<String> for Metric {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        match name.split_once(':') {
            Some((way @ ("max" | "min"), name)) => {
                Ok(Self::Own { name: name.to_owned(), rises: way == "max" })
            }
            _ => name.parse(),
        }
    }
}

impl From<Metric> for String {
    fn from(metric: Metric) -> Self {
        match metric {
            Metric::Own { name, rises } => format!("{}:{name}", if rises { "max" } else { "min" }),
            built_in => built_in.to_string(),
        }
    }
}
