//! The features and label of a job, with the transforms fitted to its training data.

use std::collections::BTreeMap;

use gradhive_core::settings::{DateOrder, Pooling};
use serde::{Deserialize, Serialize};

use crate::hash::IdHash;
use crate::retrieval::Retrieval;
use crate::scaler::Scaler;

/// What every [`Batch`](crate::Batch) of a job holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Schema {
    /// Features of numbers, in the order of [`Batch::dense`](crate::Batch::dense).
    pub dense: Vec<DenseFeature>,
    /// Features of ids.
    pub sparse: Vec<SparseFeature>,
    /// What is predicted. Never empty.
    pub labels: Vec<Label>,
    /// The column of sample weights.
    pub weight: Option<String>,
    /// Pairs in every row, if the training data was libsvm with a fixed number.
    #[doc(hidden)]
    pub libsvm_fields: Option<usize>,
    /// The column whose values make the groups of per-group metrics.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// How values become ids.
    #[doc(hidden)]
    #[serde(default = "IdHash::first")]
    pub id_hash: IdHash,
    /// Which of those libsvm fields each index is in, in ascending order. It is empty in a model
    /// from before format 3, whose fields go by their position in the row.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub libsvm_runs: Vec<IndexRun>,
    /// How the training data wrote dates like `01/02/2026`, if it had any.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub date_order: Option<DateOrder>,
    /// Present if the job's model may recommend items.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retrieval: Option<Retrieval>,
    /// The files that were made from the training data and belong to the model, by name.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub assets: BTreeMap<String, AssetStamp>,
}

/// The length and the checksum of one of [`Schema::assets`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct AssetStamp {
    pub bytes: u64,
    pub xxh3: String,
}

/// The first and the last of a run of libsvm indices, and the field that they are in, from 0.
pub type IndexRun = (u64, u64, usize);

/// A number or an array of numbers. The model sees `(value - mean) / std`, and a missing value as 0.
///
/// A value is first clamped to the range of the training data, and squashed if that had a long tail.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DenseFeature {
    /// Its name, which is usually its column's.
    pub name: String,
    /// Of one record: empty for a number, `[height, width]` for a grey image, `[height, width, 3]` for one in colour.
    pub shape: Vec<usize>,
    /// Subtracted from each value.
    pub mean: f32,
    /// Then divides each value.
    pub std: f32,
    /// Whether a value first becomes `sign(value) · ln(1 + |value|)`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub log: bool,
    /// For a vector: a mean and a deviation for each place in it, in place of the one pair.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scales: Vec<(f32, f32)>,
    /// Its column, if that isn't its name.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// The whole transform: one, or one for each place in a vector. It is empty if the feature is
    /// not scaled, or was fitted before format 3.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scalers: Vec<Scaler>,
}

/// A category, or a list of them, hashed to ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SparseFeature {
    /// Its name, which is usually its column's.
    pub name: String,
    /// Salts [`value_id`](crate::value_id).
    pub namespace: String,
    /// Whether a record holds any number of weighted ids, rather than exactly one.
    pub multi_valued: bool,
    /// The share of its ids that came only once in training. That is also the share of ids which
    /// new data of the same kind is expected to bring unseen (the Good-Turing estimate).
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expected_unseen: Option<f64>,
    /// The share of its ids that training reads as zeros, as if they were unseen.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropout: Option<f32>,
    /// Whether the job's log showed that new ids keep arriving.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_arrivals: bool,
    /// Whether the model has the value of each of its ids.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_values: bool,
    #[doc(hidden)]
    #[serde(flatten)]
    pub recipe: Recipe,
}

/// How a sparse feature's ids are made, where that is more than hashing its column.
/// docs/features.md describes each field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Recipe {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// If the boundaries were fitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantiles: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundaries: Option<Vec<f32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cross: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separator: Option<String>,
    /// Set for every list but libsvm's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pooling: Option<Pooling>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_length: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holds: Option<Holds>,
    /// How the training data wrote false and true, if it had words such as `No` and `Yes` for them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub booleans: Option<[String; 2]>,
    /// The only id that it had in training. Every record then gets that one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub constant: Option<u64>,
    /// Whether the weights that come with its ids were large enough in training to need a logarithm.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub squashes_weights: bool,
}

/// What all of a sparse feature's values were in training. Knowing that settles spellings which
/// could otherwise be a value of their own, such as `4.50`, `NA` or `20260131`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Holds {
    Numbers,
    Dates,
    Booleans,
    /// Spark's sparse vectors, whose indices are the ids and whose numbers are the weights.
    Vectors,
}

/// A column to predict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Label {
    /// Its column.
    pub name: String,
    /// How its values are to be read.
    pub kind: LabelKind,
    /// The value of each class, by number. Empty for regression.
    pub classes: Vec<String>,
    /// The mean and the deviation of a regression label in the training data. Absent for classes,
    /// and where the label is not to be scaled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scale: Option<(f32, f32)>,
}

/// How a label's values are to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LabelKind {
    /// 0 or 1.
    Binary,
    /// The number of a class.
    Multiclass,
    /// Any number, as it is in the data.
    Regression,
}

impl Schema {
    /// Numbers in one record, over all dense features.
    pub fn dense_width(&self) -> usize {
        self.dense.iter().map(DenseFeature::width).sum()
    }

    /// The names of the sparse features.
    pub fn sparse_names(&self) -> Vec<String> {
        self.sparse.iter().map(|feature| feature.name.clone()).collect()
    }

    /// The first label.
    pub fn label(&self) -> &Label {
        &self.labels[0]
    }

    /// Numbers that a model predicts for one record: each label's [`Label::outputs`] in turn.
    pub fn outputs(&self) -> usize {
        self.labels.iter().map(Label::outputs).sum()
    }

    /// False if every record is a positive, and [`Self::label`] is no column of the data.
    pub fn has_label(&self) -> bool {
        self.retrieval.as_ref().is_none_or(|retrieval| retrieval.has_label)
    }

    /// Whether it has a feature called `name`.
    #[doc(hidden)]
    pub fn has_feature(&self, name: &str) -> bool {
        self.sparse_place(name).is_some() || self.dense.iter().any(|feature| feature.name == name)
    }

    /// The most items in a record's [history](Retrieval::HISTORY), if the records have one.
    pub fn max_history(&self) -> Option<usize> {
        self.retrieval.as_ref().filter(|roles| roles.has_histories())?;
        let history = &self.sparse[self.sparse_place(Retrieval::HISTORY)?];
        history.recipe.max_length.map(|length| length as usize)
    }

    /// The place of the sparse feature called `name`.
    #[doc(hidden)]
    pub fn sparse_place(&self, name: &str) -> Option<usize> {
        self.sparse.iter().position(|feature| feature.name == name)
    }

    /// The same, with only the features whose names are `wanted`, and with no weight or group.
    #[doc(hidden)]
    #[must_use]
    pub fn with_only(&self, wanted: impl Fn(&String) -> bool) -> Self {
        let mut part = Self { weight: None, group: None, ..self.clone() };
        part.dense.retain(|feature| wanted(&feature.name));
        part.sparse.retain(|feature| wanted(&feature.name));
        part
    }

    /// The features of a retrieval job that describe the item, or else all the others.
    #[doc(hidden)]
    #[must_use]
    pub fn side(&self, is_item: bool) -> Self {
        let of_item = self.retrieval.as_ref().map_or(&[][..], |own| &own.item_features);
        self.with_only(|name| of_item.contains(name) == is_item)
    }

    /// What `label`'s metric or output is called: `LABEL/name` if there are several.
    #[doc(hidden)]
    pub fn headed(&self, label: &Label, name: &str) -> String {
        if self.labels.len() > 1 { format!("{}/{name}", label.name) } else { name.to_owned() }
    }

    /// Each label with its place among [`Self::outputs`].
    #[doc(hidden)]
    pub fn heads(&self) -> impl Iterator<Item = (&Label, std::ops::Range<usize>)> {
        self.labels.iter().scan(0, |end, label| {
            let start = std::mem::replace(end, *end + label.outputs());
            Some((label, start..*end))
        })
    }

    #[doc(hidden)]
    pub fn new(dense: Vec<DenseFeature>, sparse: Vec<SparseFeature>, label: Label) -> Self {
        Self {
            dense,
            sparse,
            labels: vec![label],
            weight: None,
            libsvm_fields: None,
            group: None,
            id_hash: IdHash::default(),
            libsvm_runs: Vec::new(),
            date_order: None,
            retrieval: None,
            assets: BTreeMap::new(),
        }
    }
}

impl DenseFeature {
    /// Numbers in one record.
    pub fn width(&self) -> usize {
        self.shape.iter().product()
    }

    /// Sets the transform, and the means and deviations that describe it to a model.
    #[doc(hidden)]
    pub fn set_scalers(&mut self, scalers: Vec<Scaler>) {
        let pair = |scaler: &Scaler| (scaler.mean as f32, scaler.std as f32);
        match &scalers[..] {
            [] => {}
            [only] if self.scales.is_empty() => (self.mean, self.std) = pair(only),
            all => self.scales = all.iter().map(pair).collect(),
        }
        self.scalers = scalers;
    }

    #[doc(hidden)]
    pub fn new(name: &str, shape: Vec<usize>) -> Self {
        Self {
            name: name.to_owned(),
            shape,
            mean: 0.0,
            std: 1.0,
            log: false,
            scales: Vec::new(),
            column: None,
            scalers: Vec::new(),
        }
    }
}

impl SparseFeature {
    #[doc(hidden)]
    pub fn new(name: &str, namespace: &str, multi_valued: bool) -> Self {
        Self {
            name: name.to_owned(),
            namespace: namespace.to_owned(),
            multi_valued,
            expected_unseen: None,
            dropout: None,
            has_arrivals: false,
            keeps_values: false,
            recipe: Recipe::default(),
        }
    }
}

impl Label {
    /// Numbers that a model predicts for one record: one for each class if multiclass, else one.
    pub fn outputs(&self) -> usize {
        if self.kind == LabelKind::Multiclass { self.classes.len() } else { 1 }
    }

    #[doc(hidden)]
    pub fn new(name: &str, kind: LabelKind, classes: Vec<String>) -> Self {
        Self { name: name.to_owned(), kind, classes, scale: None }
    }
}
