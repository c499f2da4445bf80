//! From a `[features.NAME]` table and a look at the data, to a feature of the schema.

use gradhive_core::settings::{FeatureSettings, NameList, Pooling, Scaling, Settings};
use gradhive_core::{Error, Result, quoted};
use gradhive_model::values::{Holds, Recipe};
use gradhive_model::{DenseFeature, Schema, SparseFeature};

use crate::format::libsvm::{self, Layout};
use crate::format::{DataFile, Format, position_of};
use crate::survey::Tally;

/// Of one dense feature in one record: an image of 1,024 × 1,024 in colour fits.
const MAX_VALUES: usize = 1 << 22;
const DENSE_KEYS: [&str; 2] = ["transform", "shape"];
const LIST_KEYS: [&str; 4] = ["separator", "pooling", "max_length", "weights"];
/// Each makes a feature's ids in a way of its own.
const MAKING_KEYS: [&str; 3] = ["quantiles", "boundaries", "cross"];

/// The job's `[features.NAME]` tables, one for each name.
pub(crate) struct Sections<'a>(Vec<(String, &'a FeatureSettings)>);

impl<'a> Sections<'a> {
    pub(crate) fn new(settings: &'a Settings) -> Result<Self> {
        let (mut all, mut seen) = (Vec::new(), std::collections::HashSet::new());
        for (names, own) in &settings.features {
            for name in names.parse::<NameList>()?.0 {
                if !seen.insert(name.clone()) {
                    return Err(Error::input(format!(
                        "[features]: {} is given twice",
                        quoted(&name)
                    )));
                }
                all.push((name, own));
            }
        }
        Ok(Self(all))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(String, &'a FeatureSettings)> + Clone {
        self.0.iter()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&'a FeatureSettings> {
        position_of(self.iter().map(|(known, _)| known), name).map(|at| self.0[at].1)
    }

    /// Whether `name` is made from other columns.
    pub(crate) fn derives(&self, name: &str) -> bool {
        self.get(name).is_some_and(|own| own.column.is_some() || own.cross.is_some())
    }

    /// The column that the feature `name` is read from.
    pub(crate) fn column<'b>(&self, name: &'b str) -> &'b str
    where
        'a: 'b,
    {
        self.get(name).and_then(|own| own.column.as_deref()).unwrap_or(name)
    }

    pub(crate) fn weighs_with(&self, column: &str) -> bool {
        self.iter().any(|(_, own)| {
            own.weights.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(column))
        })
    }

    /// The columns that their keys name.
    pub(crate) fn columns(&self) -> Vec<String> {
        self.iter().flat_map(|(_, own)| own.column.iter().chain(&own.weights)).cloned().collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Dense,
    Sparse,
}

pub(crate) enum Planned {
    Dense(DenseFeature),
    Sparse(SparseFeature),
}

/// `side` is the list that names the feature, if any, and `saved` is what it is in the model that a
/// warm start takes its weights from. An error ends a sentence about the feature.
pub(crate) fn plan(
    (name, column): (&str, &str),
    (side, own, saved): (Option<Side>, &FeatureSettings, Option<&Planned>),
    tally: &Tally,
    file: &DataFile,
) -> Result<Planned, String> {
    let given = own.given();
    let first_of = |keys: &[&str]| given.iter().copied().find(|key| keys.contains(key));
    let (dense_key, list_key, making_key) =
        (first_of(&DENSE_KEYS), first_of(&LIST_KEYS), first_of(&MAKING_KEYS));
    if let Some(making) = making_key {
        let allowed: &[&str] = if making == "cross" {
            &["namespace", "dropout", "pooling", "max_length"]
        } else {
            &["namespace", "dropout", "column"]
        };
        if let Some(other) = given.iter().find(|key| **key != making && !allowed.contains(key)) {
            return Err(format!(
                "has `{making}`, so it takes no `{other}`; make another feature with `column`"
            ));
        }
    }
    let sparse_key = making_key.or(list_key).or(first_of(&["namespace", "keep_values", "dropout"]));
    let is_dense = match (side, &file.format) {
        _ if making_key.is_some() => false,
        (Some(side), _) => side == Side::Dense,
        _ if dense_key.is_some() || sparse_key.is_some() => dense_key.is_some(),
        _ if saved.is_some() => matches!(saved, Some(Planned::Dense(_))),
        (_, Format::Libsvm(layout)) => layout.is_number(column),
        _ => tally.is_dense(column),
    };
    let own_column = own.column.clone().filter(|column| column != name);
    match (is_dense, dense_key, sparse_key) {
        (true, _, Some(key)) => Err(format!("is dense, so it takes no `{key}`")),
        (false, Some(key), _) => Err(format!("is sparse, so it takes no `{key}`")),
        (true, ..) => {
            let shape = match saved {
                Some(Planned::Dense(saved)) if tally.is_empty() => saved.shape.clone(),
                _ => tally.shape(),
            };
            let mut feature = dense((name, shape), own, tally, file)?;
            feature.column = own_column;
            Ok(Planned::Dense(feature))
        }
        (false, ..) => {
            // A warm start reads a column as the saved model did, whatever today's values look like.
            let (is_list, holds, separator) = match saved {
                Some(Planned::Sparse(SparseFeature { recipe, .. })) => (
                    recipe.pooling.is_some() && recipe.cross.is_none(),
                    recipe.holds,
                    recipe.separator.clone(),
                ),
                _ => {
                    let has_commas =
                        list_key.is_some() && tally.is_joined_by_commas() && !tally.is_list;
                    let separator = tally.separator.or(has_commas.then_some(',')).map(String::from);
                    (tally.is_list || tally.separator.is_some(), tally.holds(), separator)
                }
            };
            let is_list = list_key.is_some() || (is_list && making_key.is_none());
            // An index means the same whichever field it is in.
            let is_index = making_key.is_none()
                && matches!(
                    file.format,
                    Format::Libsvm(Layout::Fields(_) | Layout::FieldsByIndex(..))
                );
            let namespace =
                own.namespace.as_deref().unwrap_or(if is_index { libsvm::FEATURES } else { name });
            let mut feature =
                SparseFeature::new(name, namespace, is_list || file.has_pairs(column));
            let is_plain = making_key.is_none() && !matches!(file.format, Format::Libsvm(_));
            let holds = holds.filter(|holds| is_plain && is_list == (*holds == Holds::Vectors));
            let booleans = match saved {
                Some(Planned::Sparse(saved)) => saved.recipe.booleans.clone(),
                _ => tally.booleans(),
            };
            feature.recipe = Recipe {
                column: own_column,
                holds,
                booleans: booleans.filter(|_| holds == Some(Holds::Booleans)),
                separator: own.separator.clone().or(separator.filter(|_| is_list)),
                ..recipe(own, is_list)?
            };
            if own.dropout.is_some_and(|share| !(0.0..1.0).contains(&share)) {
                return Err("needs a `dropout` of 0 or more, and below 1".into());
            }
            feature.dropout = own.dropout.map(|share| share as f32);
            feature.keeps_values = own.keep_values == Some(true);
            if feature.keeps_values && (file.has_pairs(column) || holds == Some(Holds::Vectors)) {
                return Err("has indices and no values, so it takes no `keep_values`".into());
            }
            Ok(Planned::Sparse(feature))
        }
    }
}

fn dense(
    (name, found_shape): (&str, Vec<usize>),
    own: &FeatureSettings,
    tally: &Tally,
    file: &DataFile,
) -> Result<DenseFeature, String> {
    let shape = match &own.shape {
        Some(shape) => shape.iter().map(|size| size.get() as usize).collect(),
        None if tally.is_ragged && tally.is_image => {
            return Err("has images of several sizes; give it a `shape` to resize them to, such as [224, 224, 3]".into());
        }
        None if file.format == Format::Images && !tally.is_image => {
            return Err("has no PNG or JPEG image that can be read; check the files".into());
        }
        None => found_shape,
    };
    if shape.iter().fold(1usize, |product, &size| product.saturating_mul(size)) > MAX_VALUES {
        return Err(format!(
            "has the shape {shape:?}, which is over {MAX_VALUES} values; give it a smaller `shape`"
        ));
    }
    let mut feature = DenseFeature::new(name, shape);
    feature.log = own.transform == Some(Scaling::Log);
    let is_vector = feature.shape.len() == 1 && !matches!(file.format, Format::Idx(_));
    if is_vector && own.transform != Some(Scaling::None) {
        feature.scales = vec![(0.0, 1.0); feature.width()];
    }
    Ok(feature)
}

fn recipe(own: &FeatureSettings, is_list: bool) -> Result<Recipe, String> {
    let given: Option<Vec<f32>> =
        own.boundaries.as_ref().map(|all| all.iter().map(|&number| number as f32).collect());
    let is_sound = |all: &Vec<f32>| {
        !all.is_empty()
            && all.iter().all(|number| number.is_finite())
            && all.is_sorted_by(|a, b| a < b)
    };
    for (is_wrong, why) in [
        (
            given.as_ref().is_some_and(|all| !is_sound(all)),
            "needs `boundaries` that are finite and ascending, such as [18, 35, 65]",
        ),
        (own.quantiles.is_some_and(|count| count.get() < 2), "needs 2 or more `quantiles`"),
        (
            own.separator.as_ref().is_some_and(String::is_empty),
            "needs a `separator` that isn't empty",
        ),
        (
            own.cross.as_ref().is_some_and(|parts| parts.0.len() < 2),
            "needs 2 or more features or columns in `cross`",
        ),
    ] {
        if is_wrong {
            return Err(why.to_owned());
        }
    }
    Ok(Recipe {
        quantiles: own.quantiles.map(Into::into),
        boundaries: given.or(own.quantiles.map(|_| Vec::new())),
        cross: own.cross.clone().map(|parts| parts.0),
        pooling: own.pooling.or(is_list.then_some(Pooling::Sum)),
        max_length: own.max_length.map(Into::into),
        weights: own.weights.clone(),
        ..Recipe::default()
    })
}

/// Makes a list of each cross that has one. Returns the parts that are columns, and no feature.
pub(crate) fn finish_crosses(schema: &mut Schema) -> Result<Vec<String>> {
    let (all, mut columns) = (schema.sparse.clone(), Vec::new());
    for feature in &mut schema.sparse {
        for part in feature.recipe.cross.iter_mut().flatten() {
            let refuse = |why: &str| {
                Err(Error::input(format!(
                    "[features]: {} crosses {}, {why}",
                    quoted(&feature.name),
                    quoted(part)
                )))
            };
            match position_of(all.iter().map(|other| &other.name), part).map(|at| &all[at]) {
                Some(other) if other.recipe.cross.is_some() => {
                    return refuse("which is a cross; list its parts");
                }
                Some(other) => {
                    feature.multi_valued |= other.multi_valued;
                    part.clone_from(&other.name);
                }
                None if position_of(schema.dense.iter().map(|other| &other.name), part)
                    .is_some() =>
                {
                    return refuse(
                        "which is dense; cross a feature that has its `column` and `quantiles`",
                    );
                }
                None if position_of(schema.labels.iter().map(|label| &label.name), part)
                    .is_some() =>
                {
                    return refuse("which is a label");
                }
                None => columns.push(part.clone()),
            }
        }
    }
    Ok(columns)
}
