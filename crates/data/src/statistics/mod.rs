//! What is fitted to the training data. It depends on the rows and on their files' order, never on
//! their format or on the threads that read them.

mod codes;
mod distinct;
mod moments;
mod scaling;

use std::collections::BTreeSet;

use codes::WholeNumbers;
pub(crate) use distinct::Distinct;
use gradhive_core::settings::Scaling;
use gradhive_model::values::{Holds, IdHash};
use gradhive_model::{DenseFeature, Schema, SparseFeature};
use moments::Moments;
use scaling::{Extent, RowSample};

use crate::decode::{MAX_WEIGHT, Observed, is_scaled_per_element};
use crate::format::Position;
use crate::histogram::Histogram;
use crate::label::{self, LabelCensus};
use crate::roles::{DenseOptions, Draft};

const MOST_SAMPLED_IDS: usize = 1024;

#[derive(Debug)]
pub(crate) struct Statistics {
    rows: u64,
    /// For each number of the dense features that are scaled place by place.
    places: Vec<Extent>,
    sample: RowSample,
    /// For each of the other dense features, with its width.
    arrays: Vec<(usize, Moments)>,
    /// The columns that may be codes, each with its place. One is dropped at its first fraction.
    codes: Vec<(usize, Option<WholeNumbers>)>,
    histograms: Vec<Histogram>,
    /// For each sparse feature with one id in a record, and for each list.
    singles: Vec<Distinct<u64>>,
    lists: Vec<Distinct<u64>>,
    /// The lists, by their numbers among those, that have had a weight too large to use as it is.
    heavy_lists: BTreeSet<usize>,
    pub labels: Vec<LabelCensus>,
    label_moments: Vec<Moments>,
    pub has_weight: bool,
}

/// Where the statistics of a dense feature are: its first place, or its number among the arrays.
fn positions(dense: &[DenseFeature]) -> Vec<usize> {
    let (mut places, mut arrays) = (0, 0);
    let position = |feature: &DenseFeature| {
        let (next, size) = if is_scaled_per_element(feature) {
            (&mut places, feature.width())
        } else {
            (&mut arrays, 1)
        };
        *next += size;
        *next - size
    };
    dense.iter().map(position).collect()
}

impl Statistics {
    pub(crate) fn new(Draft { schema, options }: &Draft) -> Self {
        let (by_place, arrays): (Vec<_>, Vec<_>) =
            schema.dense.iter().partition(|f| is_scaled_per_element(f));
        let width = by_place.iter().map(|feature| feature.width()).sum();
        let codes = positions(&schema.dense).into_iter().zip(options);
        let with_quantiles =
            schema.sparse.iter().filter(|feature| feature.recipe.quantiles.is_some());
        let ids = |multi_valued| {
            let features = schema.sparse.iter().filter(|f| f.multi_valued == multi_valued);
            features.map(|_| Distinct::new(MOST_SAMPLED_IDS)).collect()
        };
        Self {
            rows: 0,
            places: vec![Extent::default(); width],
            sample: RowSample::new(width),
            arrays: arrays.iter().map(|feature| (feature.width(), Moments::default())).collect(),
            codes: codes
                .filter(|(_, own_options)| own_options.may_be_codes)
                .map(|(place, _)| (place, Some(WholeNumbers::new())))
                .collect(),
            histograms: with_quantiles.map(|_| Histogram::default()).collect(),
            singles: ids(false),
            lists: ids(true),
            heavy_lists: BTreeSet::new(),
            labels: schema.labels.iter().map(|_| LabelCensus::default()).collect(),
            label_moments: vec![Moments::default(); schema.labels.len()],
            has_weight: false,
        }
    }

    /// Adds the next rows of file number `file`, which begin at `starts`.
    pub(crate) fn add(
        &mut self,
        schema: &Schema,
        rows: &Observed,
        (file, starts): (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        let (mut numbers, width) = (rows.numbers.as_slice(), self.places.len());
        self.add_classes(schema, rows, (file, starts))?;
        let mut labels = rows.label_texts();
        for row in 0..starts.len() {
            let values = &rows.places[row * width..][..width];
            self.places.iter_mut().zip(values).for_each(|(extent, &value)| extent.add(value));
            self.sample.add((file, self.rows), values);
            self.rows += 1;
            numbers = self.add_numbers(numbers);
            for (number, text) in labels.by_ref().take(self.labels.len()).enumerate() {
                self.label_moments[number].add(label::number(text).map_or(f64::NAN, f64::from));
                if number == 0 {
                    self.add_codes(values, text);
                }
            }
        }
        // A feature at a time, so that its counts stay in the cache.
        let features = self.singles.len();
        for (feature, distinct) in self.singles.iter_mut().enumerate() {
            rows.ids.iter().skip(feature).step_by(features).for_each(|&id| distinct.add(id, 1));
        }
        for &(list, (id, weight)) in &rows.list_ids {
            self.lists[list].add(id, 1);
            self.heavy_lists.extend((weight.abs() >= MAX_WEIGHT).then_some(list));
        }
        Ok(())
    }

    /// The part of [`Self::add`] that counts the labels' values. It is all that held-out rows add.
    pub(crate) fn add_classes(
        &mut self,
        schema: &Schema,
        rows: &Observed,
        (file, starts): (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        let labels = self.labels.len();
        for (place, text) in rows.label_texts().enumerate() {
            let (start, number) = (starts[place / labels], place % labels);
            let name = &schema.labels[number].name;
            self.labels[number].add(text, name, (file, start)).map_err(|why| (start, why))?;
        }
        Ok(())
    }

    /// Adds one row's part of [`Observed::numbers`], and returns the rest.
    fn add_numbers<'a>(&mut self, mut numbers: &'a [f32]) -> &'a [f32] {
        for (width, moments) in &mut self.arrays {
            let own;
            (own, numbers) = numbers.split_at(*width);
            moments.add_array(own);
        }
        self.histograms
            .iter_mut()
            .zip(numbers)
            .for_each(|(histogram, &value)| histogram.add(value));
        &numbers[self.histograms.len()..]
    }

    fn add_codes(&mut self, values: &[f64], label: &[u8]) {
        let mut target = None;
        for (place, column) in &mut self.codes {
            column.take_if(|column| {
                !column.add(values[*place], *target.get_or_insert_with(|| label::target(label)))
            });
        }
    }

    /// Adds those of the next file.
    pub(crate) fn merge(&mut self, other: Self) {
        fn each<T>(own: &mut [T], other: Vec<T>, merge: impl Fn(&mut T, T)) {
            own.iter_mut().zip(other).for_each(|(own, other)| merge(own, other));
        }
        self.has_weight |= other.has_weight;
        self.rows += other.rows;
        self.sample.merge(other.sample);
        self.heavy_lists.extend(other.heavy_lists);
        each(&mut self.places, other.places, |own, other| own.merge(&other));
        each(&mut self.arrays, other.arrays, |own, other| own.1.merge(&other.1));
        each(&mut self.codes, other.codes, |(_, own), (_, other)| match (own.as_mut(), other) {
            (Some(own), Some(other)) => own.merge(other),
            _ => *own = None,
        });
        each(&mut self.histograms, other.histograms, Histogram::merge);
        each(&mut self.singles, other.singles, Distinct::merge);
        each(&mut self.lists, other.lists, Distinct::merge);
        each(&mut self.labels, other.labels, LabelCensus::merge);
        each(&mut self.label_moments, other.label_moments, |own, other| own.merge(&other));
    }

    /// The features made from numbers that had none.
    pub(crate) fn empty_features<'a>(&self, schema: &'a Schema) -> Vec<&'a String> {
        let is_empty =
            |&(feature, at): &(&DenseFeature, usize)| match is_scaled_per_element(feature) {
                true => {
                    self.places[at..][..feature.width()].iter().all(|own| own.moments.count == 0.0)
                }
                false => self.arrays[at].1.count == 0.0,
            };
        let dense = schema.dense.iter().zip(positions(&schema.dense)).filter(is_empty);
        let with_quantiles =
            schema.sparse.iter().filter(|feature| feature.recipe.quantiles.is_some());
        let sparse =
            with_quantiles.zip(&self.histograms).filter(|(_, histogram)| histogram.is_empty());
        dense
            .map(|(feature, _)| &feature.name)
            .chain(sparse.map(|(feature, _)| &feature.name))
            .collect()
    }

    /// The mean and the deviation of a label's numbers.
    pub(crate) fn label_scale(&self, label: usize) -> (f32, f32) {
        let (mean, std) = self.label_moments[label].mean_and_std();
        (mean as f32, std as f32)
    }

    pub(crate) fn fit_features(&self, schema: &mut Schema, options: &[DenseOptions]) {
        self.fit_sparse(schema);
        let positions = positions(&schema.dense);
        for ((feature, own_options), at) in schema.dense.iter_mut().zip(options).zip(positions) {
            if own_options.transform == Some(Scaling::None) {
                continue;
            }
            if !is_scaled_per_element(feature) {
                let (mean, std) = self.arrays[at].1.mean_and_std();
                (feature.mean, feature.std) = (mean as f32, std as f32);
                continue;
            }
            let fit = |place: usize| {
                let (extent, may_squash) = (&self.places[place], own_options.transform.is_none());
                let mut scaler = scaling::fit(extent, self.sample.column(place), may_squash);
                // A checkbox is exported as one value or none. A missing value reads as 0, so the other is 1.
                let present = extent.moments.count / self.rows as f64;
                if scaler.is_constant() && present > 0.0 && present <= 0.99 {
                    scaler.mean -= 1.0;
                }
                scaler
            };
            feature.set_scalers((at..at + feature.width()).map(fit).collect());
            let whole =
                self.codes.iter().find(|(place, _)| *place == at).and_then(|own| own.1.as_ref());
            if let Some(whole) = whole.filter(|whole| whole.may_be_codes()) {
                let mut category = SparseFeature::new(&feature.name, &feature.name, false);
                category.recipe.holds = Some(Holds::Numbers);
                category.expected_unseen = Some(whole.share_seen_once());
                schema.sparse.push(category);
            }
        }
    }

    fn fit_sparse(&self, schema: &mut Schema) {
        let lists = schema.sparse.iter_mut().filter(|feature| feature.multi_valued);
        for (number, SparseFeature { recipe, .. }) in lists.enumerate() {
            // Weights that the job itself asks for are left as they are.
            let are_asked_for = recipe.weights.is_some() || recipe.cross.is_some();
            recipe.squashes_weights = self.heavy_lists.contains(&number) && !are_asked_for;
        }
        let all = schema.sparse.clone();
        let (mut singles, mut lists) = (self.singles.iter(), self.lists.iter());
        let mut histograms = self.histograms.iter();
        for feature in &mut schema.sparse {
            let ids = if feature.multi_valued { lists.next() } else { singles.next() };
            let (ids, recipe) = (ids.expect("each feature has its counts"), &mut feature.recipe);
            if let Some(count) = recipe.quantiles {
                recipe.boundaries = histograms.next().map(|own| own.boundaries(count.into()));
                feature.expected_unseen = Some(0.0);
                continue;
            }
            // Until now there were no boundaries, so the ids that were counted of such a cross mean little.
            let has_quantiles = |name: &String| {
                all.iter().any(|part| part.name == *name && part.recipe.quantiles.is_some())
            };
            if recipe.cross.iter().flatten().any(has_quantiles) {
                continue;
            }
            feature.expected_unseen = Some(ids.share_seen_once(|count| *count));
            // Another feature in its namespace may have trained the rows of its other values.
            let is_alone =
                all.iter().filter(|other| other.namespace == feature.namespace).count() == 1;
            let may_fix = is_alone && !feature.multi_valued && schema.id_hash != IdHash::V1;
            recipe.constant = ids.only().filter(|_| may_fix);
        }
    }
}
