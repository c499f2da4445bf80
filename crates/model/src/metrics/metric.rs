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
    /// Of the place of a record's item in the whole catalogue.
    Ndcg(u32),
    Hit(u32),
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
        if metric.ranks_catalogue() {
            let why = match schema.retrieval {
                _ if has_catalogue(schema) => return Ok(metric),
                Some(_) => "which a stream lacks; drop it",
                None => {
                    "and this job has none; use sasrec or two_tower, or give your own model --events"
                }
            };
            return Err(Error::input(format!("{name} ranks a catalogue of items, {why}")));
        }
        if !schema.has_label() {
            return Err(Error::input(format!("{name} needs a label; use ndcg@K or hit@K")));
        }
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
        let usual =
            schema.labels.iter().filter(|_| schema.has_label()).flat_map(|label| {
                match label.kind {
                    LabelKind::Binary => &[Self::Auc, Self::LogLoss, Self::Accuracy][..],
                    LabelKind::Multiclass => &[Self::Accuracy, Self::LogLoss],
                    LabelKind::Regression => &[Self::Rmse, Self::Mae],
                }
            });
        let (mut all, grouped) = (Vec::new(), Self::reported(&[Self::GroupAuc], schema).pop());
        if has_catalogue(schema) && schema.retrieval.as_ref().is_some_and(|own| own.ranks) {
            all.extend([Self::Ndcg(10), Self::Hit(10)]);
        }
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
            if !metric.reads_prediction() {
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
            Self::Ndcg(_) | Self::Hit(_) | Self::Own { .. } => false,
        }
    }

    /// All that gradhive computes itself, with those that look at a top list at `k`.
    pub fn built_in(k: u32) -> [Self; 10] {
        use Metric::*;
        [Auc, Accuracy, LogLoss, Rmse, Mae, Calibration, GroupAuc, Recall(k), Ndcg(k), Hit(k)]
    }

    /// Whether the model computes it.
    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own { .. })
    }

    /// Whether it goes by the place of each record's item in the catalogue.
    pub fn ranks_catalogue(&self) -> bool {
        matches!(self, Self::Ndcg(_) | Self::Hit(_))
    }

    /// Whether it compares the model's prediction with a label.
    pub fn reads_prediction(&self) -> bool {
        !self.is_own() && !self.ranks_catalogue()
    }

    /// What a record adds whose item has this `rank`, from 1.
    pub(super) fn gain(&self, rank: u64) -> f64 {
        match *self {
            Self::Ndcg(k) if rank <= k.into() => 1.0 / libm::log2(rank as f64 + 1.0),
            Self::Hit(k) if rank <= k.into() => 1.0,
            _ => 0.0,
        }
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

fn has_catalogue(schema: &Schema) -> bool {
    schema.retrieval.is_some() && !schema.assets.is_empty()
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GroupAuc => f.write_str("gauc"),
            Self::Recall(k) => write!(f, "recall@{k}"),
            Self::Ndcg(k) => write!(f, "ndcg@{k}"),
            Self::Hit(k) => write!(f, "hit@{k}"),
            Self::Own { name, .. } => f.write_str(name),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

impl FromStr for Metric {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let k = name.split_once('@').and_then(|(_, k)| k.parse().ok()).filter(|&k| k > 0);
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
