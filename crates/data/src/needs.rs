//! Which columns of the data a schema reads.

use gradhive_model::{DenseFeature, Schema, SparseFeature};

pub(crate) fn dense_column(feature: &DenseFeature) -> &str {
    feature.column.as_ref().unwrap_or(&feature.name)
}

pub(crate) fn sparse_column(feature: &SparseFeature) -> &str {
    feature.recipe.column.as_ref().unwrap_or(&feature.name)
}

/// A part of a cross is a feature, or else a column.
pub(crate) fn cross_part<'a>(schema: &'a Schema, name: &str) -> Option<&'a SparseFeature> {
    schema.sparse.iter().find(|feature| feature.name == name && feature.recipe.cross.is_none())
}

/// The columns that a schema reads.
#[derive(Debug, Default)]
pub(crate) struct Needs<'a> {
    pub all: Vec<&'a str>,
    /// Those that may hold one number.
    pub numbers: Vec<&'a str>,
}

impl<'a> Needs<'a> {
    pub(crate) fn of(schema: &'a Schema, is_unlabelled: bool) -> Self {
        let mut needs = Self::default();
        for feature in &schema.dense {
            let list = if feature.shape.is_empty() { &mut needs.numbers } else { &mut needs.all };
            list.push(dense_column(feature));
        }
        for feature in &schema.sparse {
            let recipe = &feature.recipe;
            match &recipe.cross {
                Some(parts) => needs.all.extend(
                    parts
                        .iter()
                        .filter(|name| cross_part(schema, name).is_none())
                        .map(String::as_str),
                ),
                None if recipe.boundaries.is_some() => needs.numbers.push(sparse_column(feature)),
                None => needs
                    .all
                    .extend([sparse_column(feature)].into_iter().chain(recipe.weights.as_deref())),
            }
        }
        if !is_unlabelled {
            needs.numbers.extend(
                schema
                    .labels
                    .iter()
                    .filter(|_| schema.has_label())
                    .map(|label| &label.name)
                    .chain(&schema.weight)
                    .map(String::as_str),
            );
            needs.all.extend(schema.group.as_deref());
        }
        needs.all.extend(&needs.numbers);
        needs
    }
}

/// The columns that a record to predict must have, each once.
pub(crate) fn predicted_from(schema: &Schema) -> Vec<String> {
    distinct(schema, true)
}

/// Those that a record to train on must have.
pub(crate) fn trained_from(schema: &Schema) -> Vec<String> {
    distinct(schema, false)
}

fn distinct(schema: &Schema, is_unlabelled: bool) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    let names = Needs::of(schema, is_unlabelled).all.into_iter();
    names.filter(|name| seen.insert(*name)).map(str::to_owned).collect()
}
