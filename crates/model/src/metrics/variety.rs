//! Whether a metric can vary on some data. One that can't says nothing about a model.

use std::collections::HashMap;

use gradhive_core::{Error, Result, quoted};

use super::{Metric, grouped};
use crate::batch::Columns;
use crate::{LabelKind, Schema};

/// A metric that has the same value for every model, or none.
#[derive(Clone, Debug)]
pub struct FixedMetric {
    /// As it is reported.
    pub name: String,
    /// The metric.
    pub metric: Metric,
    /// The reason, as a clause.
    pub why: String,
}

impl FixedMetric {
    /// What is wrong with it, as a sentence.
    pub fn fault(&self) -> String {
        format!("{} can't vary on the validation data, since {}", quoted(&self.name), self.why)
    }

    /// The warning that it is left out. If it is among those that the user has `named`, an error.
    pub fn leave_out(&self, named: &[String]) -> Result<String> {
        let fault = self.fault();
        if named.contains(&self.metric.to_string()) {
            return Err(Error::input(format!(
                "{fault}; give other --validation-data or other --metrics"
            )));
        }
        Ok(format!("warning: {fault}, so it is left out"))
    }
}

/// A metric of order varies if some group has a positive record, a negative one and enough in all.
#[derive(Debug)]
struct Search {
    fixed: FixedMetric,
    label: usize,
    least_records: u64,
    /// The negative and the positive records of each group so far.
    groups: HashMap<u64, [u64; 2]>,
}

/// Goes through records until it has seen that each metric can vary.
#[derive(Debug, Default)]
pub struct Variety {
    /// Whatever the records are.
    fixed: Vec<FixedMetric>,
    searches: Vec<Search>,
}

impl Variety {
    /// Has seen no record yet.
    pub fn new(metrics: &[Metric], schema: &Schema) -> Self {
        let mut variety = Self::default();
        let no_group =
            format!("no group of {} has", quoted(schema.group.as_deref().unwrap_or_default()));
        let both = "both a positive and a negative record";
        for (name, label, metric) in Metric::reported(metrics, schema) {
            let (kind, classes) = (schema.labels[label].kind, schema.labels[label].classes.len());
            let (least_records, why) = match metric {
                Metric::Recall(k) if kind == LabelKind::Multiclass => {
                    let why = format!("there are only {classes} classes");
                    let fixed = FixedMetric { name, metric, why };
                    variety.fixed.extend((k as usize >= classes).then_some(fixed));
                    continue;
                }
                Metric::Auc => (2, "every record is of one class".to_owned()),
                Metric::Calibration if kind == LabelKind::Binary => {
                    (1, "no record is positive".to_owned())
                }
                Metric::GroupAuc => (2, format!("{no_group} {both}")),
                Metric::Recall(k) => {
                    (u64::from(k) + 1, format!("{no_group} more than {k} records and {both}"))
                }
                _ => continue,
            };
            let fixed = FixedMetric { name, metric, why };
            variety.searches.push(Search { fixed, label, least_records, groups: HashMap::new() });
        }
        variety
    }

    /// Whether more records could change the outcome.
    pub fn needs_records(&self) -> bool {
        !self.searches.is_empty()
    }

    /// Looks at some more records.
    pub fn add(&mut self, records: &Columns) {
        self.searches.retain_mut(|search| !search.finds_in(records));
    }

    /// The metrics that can't vary on any data.
    pub fn fixed_anywhere(self) -> Vec<FixedMetric> {
        self.fixed
    }

    /// The metrics that can't vary on the records so far.
    pub fn fixed(self) -> Vec<FixedMetric> {
        self.fixed.into_iter().chain(self.searches.into_iter().map(|search| search.fixed)).collect()
    }
}

impl Search {
    fn finds_in(&mut self, records: &Columns) -> bool {
        records.labels[self.label].iter().enumerate().any(|(record, &value)| {
            let group = match self.fixed.metric {
                Metric::Auc | Metric::Calibration => Some(0),
                _ => grouped::group_of(records, record),
            };
            let has_weight = records.weights.get(record).is_none_or(|&weight| weight > 0.0);
            let Some(group) = group.filter(|_| has_weight) else { return false };
            let counts = self.groups.entry(group).or_default();
            counts[usize::from(value > 0.0)] += 1;
            let needs_no_negative = self.fixed.metric == Metric::Calibration;
            (counts[0] > 0 || needs_no_negative)
                && counts[1] > 0
                && counts[0] + counts[1] >= self.least_records
        })
    }
}
