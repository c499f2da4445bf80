//! Skew: how far scored data is from what a model was trained on, feature by feature.

use std::collections::BTreeMap;
use std::fmt;

use gradhive_core::quoted;
use serde::{Deserialize, Serialize};

use crate::lookup::Lookup;
use crate::table::Bounds;
use crate::{Schema, Table};

/// A share is high only if it is this much above the expected one,
const LEAST_EXCESS: f64 = 0.05;
/// and its odds are this many times the expected odds,
const LEAST_ODDS_RATIO: f64 = 3.0;
/// and chance would have to be off by this many standard deviations.
const LEAST_DEVIATIONS: f64 = 4.0;
/// Where training doesn't say what to expect, it must also be above this.
const HIGH_ANYWAY: f64 = 0.5;

/// For each embedded feature: how many ids were scored, and how many of those had no row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IdCounts(pub BTreeMap<String, (u64, u64)>);

impl IdCounts {
    /// Counts a minibatch. For each table, `stored` says which ids of its lookup have a row.
    /// An id of a feature that is in several tables is unseen if none of them has it.
    pub fn add(&mut self, tables: &[Table], lookups: &[Lookup], stored: &[Vec<bool>]) {
        let mut features = BTreeMap::<&String, Vec<bool>>::new();
        for ((table, lookup), stored) in tables.iter().zip(lookups).zip(stored) {
            for (name, positions) in table.features.iter().zip(&lookup.positions) {
                let seen = features.entry(name).or_insert_with(|| vec![false; positions.len()]);
                seen.iter_mut().zip(positions).for_each(|(seen, &at)| *seen |= stored[at as usize]);
            }
        }
        for (name, seen) in features {
            let unseen = seen.iter().filter(|&&seen| !seen).count();
            self.count(name, (seen.len() as u64, unseen as u64));
        }
    }

    /// Adds the counts of `other`.
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, &counts)| self.count(name, counts));
    }

    fn count(&mut self, name: &str, (ids, unseen): (u64, u64)) {
        let counts = self.0.entry(name.to_owned()).or_default();
        *counts = (counts.0 + ids, counts.1 + unseen);
    }
}

/// The part of a feature's values that training didn't cover.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// From 0 to 1.
    pub share: f64,
    /// What data like the training data would have, if that is known.
    pub expected: Option<f64>,
    /// Whether it is so far above that as to deserve a warning.
    pub is_high: bool,
}

impl Share {
    /// A `share` of `count` values. Unless the `estimate` `is_sound`, it is only a lower bound.
    fn new(share: f64, count: u64, estimate: f64, is_sound: bool) -> Self {
        let deviation = (estimate * (1.0 - estimate) / count as f64).sqrt();
        let is_high = share - estimate >= LEAST_EXCESS.max(LEAST_DEVIATIONS * deviation)
            && share * (1.0 - estimate) >= LEAST_ODDS_RATIO * estimate * (1.0 - share)
            && (is_sound || share > HIGH_ANYWAY);
        Self { share, expected: is_sound.then_some(estimate), is_high }
    }
}

/// Each feature's share, by name. A column that is both a number and a category is in both maps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Skew {
    /// Of each embedded feature's ids, those with no row.
    pub unseen_ids: BTreeMap<String, Share>,
    /// Of each scaled feature's values, those outside the range that was fitted in training.
    pub out_of_range: BTreeMap<String, Share>,
}

impl Skew {
    /// The skew of some `records`, for a model that has finished `epochs`.
    pub fn new(
        (schema, tables, epochs): (&Schema, &[Table], u64),
        ids: &IdCounts,
        (out_of_range, records): (&BTreeMap<String, f64>, u64),
    ) -> Self {
        let unseen = ids.0.iter().filter(|(_, (all, _))| *all > 0).map(|(name, &(all, unseen))| {
            let feature = schema.sparse.iter().find(|feature| feature.name == *name);
            let estimate = feature.and_then(|feature| feature.expected_unseen);
            // The estimate takes it that every id of the training data has a row.
            let keeps_all =
                |table: &Table| table.bounds == Bounds::default() && table.features.contains(name);
            let is_sound = estimate.is_some() && epochs > 0 && tables.iter().any(keeps_all);
            let share = unseen as f64 / all as f64;
            (name.clone(), Share::new(share, all, estimate.unwrap_or(0.0), is_sound))
        });
        let outside = schema.dense.iter().filter_map(|feature| {
            let (share, scalers) = (*out_of_range.get(&feature.name)?, &feature.scalers);
            let total: f64 = scalers.iter().map(|scaler| scaler.outside).sum();
            let estimate = total / scalers.len().max(1) as f64;
            Some((feature.name.clone(), Share::new(share, records, estimate, true)))
        });
        Self { unseen_ids: unseen.collect(), out_of_range: outside.collect() }
    }

    /// The shares above 0: the high ones first, and then the largest.
    pub fn findings(&self) -> Vec<Finding<'_>> {
        let mut all = Vec::new();
        for (is_of_ids, shares) in [(true, &self.unseen_ids), (false, &self.out_of_range)] {
            let found = shares.iter().filter(|(_, share)| share.share > 0.0);
            all.extend(found.map(|(feature, &share)| Finding { feature, is_of_ids, share }));
        }
        all.sort_by(|Finding { share: a, .. }, Finding { share: b, .. }| {
            b.is_high.cmp(&a.is_high).then(b.share.total_cmp(&a.share))
        });
        all
    }
}

/// One feature's share, which displays as a sentence.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Finding<'a> {
    pub feature: &'a str,
    /// Unseen ids, or else values out of range.
    pub is_of_ids: bool,
    pub share: Share,
}

impl fmt::Display for Finding<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = |share: f64| match 100.0 * share {
            small if small > 0.0 && small < 0.1 => "under 0.1%".to_owned(),
            percent => format!("{:.1}%", percent.abs()),
        };
        let (share, name) = (percent(self.share.share), quoted(self.feature));
        match self.is_of_ids {
            true => write!(f, "{share} of the ids of {name} are unseen")?,
            false => write!(f, "{share} of the values of {name} are out of range")?,
        }
        self.share.expected.map_or(Ok(()), |share| write!(f, " ({} expected)", percent(share)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::Columns;
    use crate::lookup::Deduplicator;
    use crate::{DenseFeature, Label, LabelKind, SparseFeature};

    #[test]
    fn a_share_is_high_only_far_above_what_training_and_chance_explain() {
        for (share, count, estimate, is_sound, is_high) in [
            (1.0, 1000, 0.01, true, true),
            (0.1, 1000, 0.0, true, true),
            (0.04, 1000, 0.0, true, false),
            (0.4, 1000, 0.3, true, false),
            (1.0, 1000, 0.7, true, true),
            (1.0, 1000, 1.0, true, false),
            (1.0, 1, 0.2, true, false),
            (0.4, 1000, 0.0, false, false),
            (0.9, 1000, 0.0, false, true),
        ] {
            let found = Share::new(share, count, estimate, is_sound);
            assert_eq!(found.is_high, is_high, "{share} of {count}, against {estimate}");
        }
    }

    #[test]
    fn an_id_counts_at_each_use_and_once_over_all_tables_apart_from_its_number() {
        let code =
            SparseFeature { expected_unseen: Some(0.1), ..SparseFeature::new("code", "", false) };
        let label = Label::new("y", LabelKind::Regression, vec![]);
        let schema = Schema::new(vec![DenseFeature::new("code", vec![])], vec![code], label);
        let sparse = vec![[1, 2, 3, 3].into_iter().collect()];
        let batch = Columns { sparse, ..Columns::default() }.into_batch(schema.clone().into());
        let tables = ["a", "b"].map(|name| Table::new(name, 1, ["code"]));
        let lookup = Deduplicator::default().lookup(&batch, &tables[0]).unwrap();
        let stored = [1, 2].map(|kept| Vec::from_iter(lookup.ids.iter().map(|&id| id == kept)));
        let mut ids = IdCounts::default();
        ids.add(&tables, &[lookup.clone(), lookup], &stored);

        let outside = BTreeMap::from([("code".to_owned(), 0.25)]);
        let said = |epochs| {
            let skew = Skew::new((&schema, &tables, epochs), &ids, (&outside, 4));
            Vec::from_iter(skew.findings().iter().map(Finding::to_string))
        };
        assert_eq!(
            said(1),
            [
                "25.0% of the values of `code` are out of range (0.0% expected)",
                "50.0% of the ids of `code` are unseen (10.0% expected)"
            ]
        );
        assert_eq!(said(0)[1], "50.0% of the ids of `code` are unseen");
    }
}
