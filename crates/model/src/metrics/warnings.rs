//! What a user is told about scores: skew, and a model that is no better than a constant.

use std::collections::{BTreeMap, BTreeSet};

use gradhive_core::quoted;

use super::{Baseline, Skew};

/// Of skew, after one evaluation.
const MOST_WARNINGS: usize = 10;

/// Warns once of each feature whose share is high.
#[derive(Debug, Default)]
pub struct SkewWarnings {
    /// The features that have had a warning, each with whether it was about ids.
    told: BTreeSet<(String, bool)>,
}

impl SkewWarnings {
    /// The lines to show for `skew`.
    pub fn new_in(&mut self, skew: &Skew) -> Vec<String> {
        let mut high = skew.findings();
        high.retain(|found| {
            found.share.is_high && self.told.insert((found.feature.to_owned(), found.is_of_ids))
        });
        let warnings = high.iter().take(MOST_WARNINGS).map(|found| {
            let effect = match found.is_of_ids {
                true => {
                    "the model has learnt nothing about them; check that the column holds the same ids as in training"
                }
                false => {
                    "they count as the nearest value in range; check that the column has the same units as in training"
                }
            };
            format!("warning: {found}, and {effect}")
        });
        let more = high.len().saturating_sub(MOST_WARNINGS);
        let rest = (more > 0)
            .then(|| format!("warning: {more} more features are as skewed; --json lists them all"));
        warnings.chain(rest).collect()
    }
}

/// A line for each label that the model predicts no better than a constant, on the data called `scored`.
pub fn baseline_warnings(
    baselines: &BTreeMap<String, Baseline>,
    scored: &str,
    remedy: &str,
) -> Vec<String> {
    let unbeaten = baselines.iter().filter(|(_, baseline)| !baseline.is_beaten);
    let warning = |(label, Baseline { metric, model, constant, .. }): (&String, &Baseline)| {
        format!(
            "warning: the model predicts {} no better than a constant: on {scored} its {metric} \
             is {model:.4}, and the constant's is {constant:.4}; {remedy}",
            quoted(label)
        )
    };
    unbeaten.map(warning).collect()
}
