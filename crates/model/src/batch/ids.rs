//! The ids of one sparse feature.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The ids of one sparse feature: a weighted list for each record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ids {
    #[serde(with = "crate::raw")]
    values: Vec<u64>,
    /// Where each record's ids end. Empty while every record has one id of weight 1.
    #[serde(with = "crate::raw")]
    ends: Vec<u32>,
    /// One for each value, unless `ends` is empty.
    #[serde(with = "crate::raw")]
    weights: Vec<f32>,
}

impl Ids {
    /// Adds a record with one id.
    #[inline]
    pub fn push(&mut self, id: u64) {
        if self.ends.is_empty() { self.values.push(id) } else { self.push_list([(id, 1.0)]) }
    }

    /// Adds a record with any number of ids, each with a weight.
    pub fn push_list(&mut self, list: impl IntoIterator<Item = (u64, f32)>) {
        self.give_weights();
        for (id, weight) in list {
            self.values.push(id);
            self.weights.push(weight);
        }
        self.ends.push(self.values.len() as u32);
    }

    /// Adds a record like the last, which [`Self::push_list`] has added.
    #[doc(hidden)]
    pub fn repeat_last_list(&mut self) {
        let last = self.span(self.ends.len() - 1);
        self.values.extend_from_within(last.clone());
        self.weights.extend_from_within(last);
        self.ends.push(self.values.len() as u32);
    }

    /// Keeps only the first `records`.
    #[doc(hidden)]
    pub fn truncate(&mut self, records: usize) {
        if records < self.records() {
            let values = self.span(records).start;
            self.values.truncate(values);
            self.weights.truncate(values);
            self.ends.truncate(records);
        }
    }

    /// Its values, where each record's end, and their weights. The last two may be empty.
    #[doc(hidden)]
    pub fn parts(&self) -> (&[u64], &[u32], &[f32]) {
        (&self.values, &self.ends, &self.weights)
    }

    /// The reverse of [`Self::parts`], if they fit together.
    #[doc(hidden)]
    pub fn from_parts(values: Vec<u64>, ends: Vec<u32>, weights: Vec<f32>) -> Option<Self> {
        let fits = match ends.last() {
            None => weights.is_empty(),
            Some(&end) => {
                ends.is_sorted() && end as usize == values.len() && weights.len() == values.len()
            }
        };
        fits.then_some(Self { values, ends, weights })
    }

    /// The number of records.
    pub fn records(&self) -> usize {
        if self.ends.is_empty() { self.values.len() } else { self.ends.len() }
    }

    /// The ids of one record.
    pub fn of(&self, record: usize) -> &[u64] {
        &self.values[self.span(record)]
    }

    /// Gives the weight 0 to each id for which `is_hidden` says so.
    pub(super) fn hide(&mut self, mut is_hidden: impl FnMut() -> bool) {
        self.give_weights();
        self.weights.iter_mut().filter(|_| is_hidden()).for_each(|weight| *weight = 0.0);
    }

    fn give_weights(&mut self) {
        if self.ends.is_empty() {
            self.ends.extend(1..=self.values.len() as u32);
            self.weights.resize(self.values.len(), 1.0);
        }
    }

    pub(super) fn clear(&mut self) {
        self.values.clear();
        self.ends.clear();
        self.weights.clear();
    }

    #[doc(hidden)]
    pub fn is_single_valued(&self) -> bool {
        self.ends.is_empty()
    }

    #[doc(hidden)]
    pub fn values(&self) -> &[u64] {
        &self.values
    }

    #[inline]
    pub(crate) fn span(&self, record: usize) -> Range<usize> {
        match record {
            _ if self.ends.is_empty() => record..record + 1,
            0 => 0..self.ends[0] as usize,
            _ => self.ends[record - 1] as usize..self.ends[record] as usize,
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn weight(&self, position: usize) -> f32 {
        self.weights.get(position).copied().unwrap_or(1.0)
    }

    pub(super) fn append(&mut self, other: &Self) {
        if self.ends.is_empty() && other.ends.is_empty() {
            return self.values.extend(&other.values);
        }
        for record in 0..other.records() {
            self.push_list(other.span(record).map(|at| (other.values[at], other.weight(at))));
        }
    }

    pub(super) fn select(&self, records: &[u32]) -> Self {
        let mut selected = Self::default();
        if self.ends.is_empty() {
            selected.values = pick(&self.values, records);
        } else {
            for &record in records {
                let span = self.span(record as usize);
                selected.push_list(span.map(|at| (self.values[at], self.weights[at])));
            }
        }
        selected
    }
}

impl FromIterator<u64> for Ids {
    /// One id for each record.
    fn from_iter<I: IntoIterator<Item = u64>>(ids: I) -> Self {
        Self { values: ids.into_iter().collect(), ..Self::default() }
    }
}

pub(super) fn pick<T: Copy>(values: &[T], records: &[u32]) -> Vec<T> {
    records.iter().map(|&record| values[record as usize]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn single_ids_and_lists_mix_in_one_feature() {
        let mut ids: Ids = [1, 2].into_iter().collect();
        ids.push_list([]);
        ids.push_list([(3, 0.5), (4, 2.0)]);
        ids.push(5);
        let picked = ids.select(&[3, 2, 4, 0]);
        let lists: Vec<&[u64]> = (0..picked.records()).map(|record| picked.of(record)).collect();
        assert_eq!(lists, [&[3, 4][..], &[], &[5], &[1]]);
        assert_eq!(picked.weights, [0.5, 2.0, 1.0, 1.0]);

        let mut joined = Ids::from_iter([1]);
        joined.append(&Ids::from_iter([2]));
        joined.append(&ids.select(&[2, 3]));
        joined.append(&Ids::from_iter([5]));
        assert_eq!(joined, ids);
    }
}
