//! How a saved tensor is carried over to a model that has other features.
//!
//! The features that both models have keep their order. So along each axis of a tensor, it is
//! enough to know which indices belonged to features that are gone, and which belong to new ones.

use std::collections::{BTreeMap, BTreeSet};

use crate::spec::{ModelSpec, TensorSpec};
use crate::{DenseFeature, Schema, SparseFeature};

/// The names of one schema's features that another lacks, or has with another meaning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Unshared {
    pub dense: Vec<String>,
    pub sparse: Vec<String>,
}

impl Unshared {
    /// The features that are gone from `saved`, and those that are new in `now`.
    pub fn between(saved: &Schema, now: &Schema) -> (Self, Self) {
        // The weights of a column that was constant have never been trained.
        fn dense(feature: &DenseFeature) -> (&str, usize, bool, bool) {
            let scalers = &feature.scalers;
            let is_constant = !scalers.is_empty() && scalers.iter().all(|own| own.low == own.high);
            (&feature.name, feature.width(), feature.log, is_constant)
        }
        fn sparse(feature: &SparseFeature) -> (&str, &str) {
            (&feature.name, &feature.namespace)
        }
        let only_in = |own: &Schema, other: &Schema| {
            let known_dense = BTreeSet::from_iter(other.dense.iter().map(dense));
            let known_sparse = BTreeSet::from_iter(other.sparse.iter().map(sparse));
            let own_dense = own.dense.iter().filter(|f| !known_dense.contains(&dense(f)));
            let own_sparse = own.sparse.iter().filter(|f| !known_sparse.contains(&sparse(f)));
            Self {
                dense: own_dense.map(|feature| feature.name.clone()).collect(),
                sparse: own_sparse.map(|feature| feature.name.clone()).collect(),
            }
        };
        (only_in(saved, now), only_in(now, saved))
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.dense.is_empty() && self.sparse.is_empty()
    }
}

/// The indices along one axis of a tensor that belong to a model's [`Unshared`] features.
#[derive(Clone, Debug, Default)]
pub struct AxisPlaces {
    /// They are used when those features are, and only then.
    pub certain: BTreeSet<usize>,
    /// Those, and the indices that were never seen in use, as behind a dead unit.
    pub possible: BTreeSet<usize>,
}

/// By the tensor's name, for each of its axes.
pub type Places = BTreeMap<String, Vec<AxisPlaces>>;

/// What changes along one axis of a tensor.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Axis {
    pub saved_size: usize,
    pub size: usize,
    /// Indices in the saved tensor.
    pub dropped: BTreeSet<usize>,
    /// Indices in the new one.
    pub added: BTreeSet<usize>,
}

impl Axis {
    /// `None` if the places don't account for the change of size.
    fn explain(
        (saved_size, size): (usize, usize),
        old: &AxisPlaces,
        new: &AxisPlaces,
    ) -> Option<Self> {
        let fitting = |dropped: &BTreeSet<usize>, added: &BTreeSet<usize>| {
            (saved_size + added.len() == size + dropped.len()).then(|| Self {
                saved_size,
                size,
                dropped: dropped.clone(),
                added: added.clone(),
            })
        };
        fitting(&old.certain, &new.certain).or_else(|| match saved_size == size {
            // A new feature has taken the place of some other input.
            true => fitting(&new.certain, &new.certain),
            false => fitting(&old.possible, &new.possible),
        })
    }

    fn is_changed(&self) -> bool {
        !(self.dropped.is_empty() && self.added.is_empty())
    }

    /// For each index, the saved one that it takes its values from.
    fn sources(&self) -> Vec<Option<usize>> {
        let mut kept = (0..self.saved_size).filter(|at| !self.dropped.contains(at));
        (0..self.size).map(|at| if self.added.contains(&at) { None } else { kept.next() }).collect()
    }
}

/// Where the values of one saved tensor go.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Reshaping {
    /// The tensor's name.
    pub tensor: String,
    pub axes: Vec<Axis>,
    /// What the weights of new features start as.
    pub new_weight: f32,
}

impl Reshaping {
    /// One for each tensor whose change is accounted for. `first` is the built model's first weights.
    pub fn plan(
        (saved, dropped): (&ModelSpec, &Places),
        (built, added): (&ModelSpec, &Places),
        first: &[f32],
    ) -> Vec<Self> {
        let mut tensors = Vec::new();
        for (tensor, range) in built.tensors.iter().zip(built.tensor_ranges()) {
            let is_same = |old: &&TensorSpec| {
                old.name == tensor.name && old.shape.len() == tensor.shape.len()
            };
            let Some(old) = saved.tensors.iter().find(is_same) else { continue };
            let is_empty = old.values().min(tensor.values()) == 0;
            let sizes = old.shape.iter().copied().zip(tensor.shape.iter().copied());
            let axes = Vec::from_iter(sizes.enumerate().map(|(axis, sizes)| {
                let [old, new] = [(dropped, sizes.0), (added, sizes.1)].map(|(places, size)| {
                    let found = places.get(&tensor.name).and_then(|axes| axes.get(axis));
                    // A layer that only changed features reach is kept whole, since layers of
                    // nothing but zeros would never learn.
                    found.filter(|own| own.possible.len() < size || is_empty).cloned()
                });
                (sizes, Axis::explain(sizes, &old.unwrap_or_default(), &new.unwrap_or_default()))
            }));
            tensors.push((tensor, &first[range], axes));
        }
        let explained = tensors.iter().flat_map(|(.., axes)| axes);
        let explained = Vec::from_iter(explained.filter_map(|(_, axis)| axis.as_ref()));
        // Gradients say nothing of a buffer, and little of a bias. Such an axis goes as others of its
        // sizes do, if those agree.
        let like_others = |sizes: &(usize, usize)| {
            let mut others = explained.iter().filter(|axis| (axis.saved_size, axis.size) == *sizes);
            let first = others.next()?;
            others.all(|other| other == first).then(|| Axis::clone(first))
        };
        let planned = tensors.iter().filter_map(|(tensor, first, axes)| {
            let axes = axes.iter().map(|(sizes, axis)| axis.clone().or_else(|| like_others(sizes)));
            let axes: Vec<Axis> = axes.collect::<Option<_>>()?;
            // Behind a scale of zero, a feature's weights would never get a gradient.
            let is_scale =
                matches!(&axes[..], [axis] if axis.added.iter().all(|&at| first[at] == 1.0));
            axes.iter().any(Axis::is_changed).then(|| Self {
                tensor: tensor.name.clone(),
                axes,
                new_weight: f32::from(is_scale),
            })
        });
        planned.collect()
    }

    /// The one among `all` that is for the `saved` tensor.
    pub fn find<'a>(all: &'a [Self], saved: &TensorSpec) -> Option<&'a Self> {
        all.iter().find(|own| {
            own.tensor == saved.name
                && own.axes.iter().map(|axis| &axis.saved_size).eq(&saved.shape)
        })
    }

    /// The shape that the tensor gets.
    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    /// Lays out the `saved` tensor's values anew, with `fresh` in the places of new features.
    pub fn apply(&self, saved: &[f32], fresh: f32) -> Vec<f32> {
        let mut places = vec![Some(0)];
        for axis in &self.axes {
            let sources = axis.sources();
            let within = |outer: Option<usize>| {
                sources.iter().map(move |&source| Some(outer? * axis.saved_size + source?))
            };
            places = places.into_iter().flat_map(within).collect();
        }
        places.into_iter().map(|place| place.map_or(fresh, |at| saved[at])).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(shapes: &[(&str, &[usize])]) -> ModelSpec {
        let tensor = |&(name, shape): &(&str, &[usize])| TensorSpec {
            name: name.into(),
            aliases: vec![],
            shape: shape.to_vec(),
            optimizer: None,
        };
        ModelSpec { tensors: shapes.iter().map(tensor).collect(), ..ModelSpec::default() }
    }

    fn columns(indices: &[usize]) -> Vec<AxisPlaces> {
        let certain = BTreeSet::from_iter(indices.iter().copied());
        vec![AxisPlaces::default(), AxisPlaces { possible: certain.clone(), certain }]
    }

    #[test]
    fn kept_weights_move_past_new_ones_and_what_is_not_accounted_for_is_left_out() {
        let saved = spec(&[("a", &[2, 3]), ("all", &[1, 1]), ("other", &[5]), ("scale", &[3])]);
        let built = spec(&[("a", &[2, 4]), ("all", &[1, 1]), ("other", &[6]), ("scale", &[4])]);
        let dropped = Places::from([("a".into(), columns(&[0])), ("all".into(), columns(&[0]))]);
        let added = Places::from([("a".into(), columns(&[1, 3])), ("all".into(), columns(&[0]))]);
        let first = vec![1.0; built.dense_len()];

        let plan = Reshaping::plan((&saved, &dropped), (&built, &added), &first);
        let [matrix, scale] = &plan[..] else { panic!("{plan:?}") };
        assert_eq!(
            matrix.apply(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], matrix.new_weight),
            [2.0, 0.0, 3.0, 0.0, 5.0, 0.0, 6.0, 0.0]
        );
        assert_eq!(scale.apply(&[7.0, 8.0, 9.0], scale.new_weight), [8.0, 1.0, 9.0, 1.0]);
    }
}
