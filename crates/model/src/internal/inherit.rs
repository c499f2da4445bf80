//! What a model takes from a saved one. Tensors, tables and features match by name.

use gradhive_core::settings::Pooling;
use gradhive_core::{Optimizer, quoted};

use super::{ModelSpec, Recipe};
use crate::{Label, LabelKind, Schema, SparseFeature};

/// Where a saved tensor or table goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heir {
    /// In the built model.
    pub index: usize,
    /// Whether the saved optimizer state means the same to its optimizer.
    pub keeps_state: bool,
}

/// How a saved model maps onto a built one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inheritance {
    /// For each saved tensor.
    pub tensors: Vec<Option<Heir>>,
    /// For each saved table.
    pub tables: Vec<Option<Heir>>,
    /// What is on one side only, or has another size, in words.
    pub mismatches: Vec<String>,
}

/// A name, a size in words, and an optimizer.
type Part<'a> = (&'a str, String, &'a Option<Optimizer>);

impl Inheritance {
    /// Matches `saved` to `built`.
    pub fn new(saved: &ModelSpec, built: &ModelSpec) -> Self {
        fn parts(spec: &ModelSpec) -> [Vec<Part<'_>>; 2] {
            let tensors = spec.tensors.iter();
            let tables = spec.tables.iter();
            [
                tensors.map(|t| (&*t.name, format!("shape {:?}", t.shape), &t.optimizer)).collect(),
                tables.map(|t| (&*t.name, format!("width {}", t.width), &t.optimizer)).collect(),
            ]
        }
        let ([saved_tensors, saved_tables], [tensors, tables]) = (parts(saved), parts(built));
        let mut mismatches = Vec::new();
        Self {
            tensors: pair("tensor", &saved_tensors, &tensors, &mut mismatches),
            tables: pair("table", &saved_tables, &tables, &mut mismatches),
            mismatches,
        }
    }

    /// Whether any weights are taken without their optimizer state.
    pub fn drops_state(&self) -> bool {
        self.tensors.iter().chain(&self.tables).flatten().any(|heir| !heir.keeps_state)
    }
}

fn pair(
    kind: &str,
    saved: &[Part],
    built: &[Part],
    mismatches: &mut Vec<String>,
) -> Vec<Option<Heir>> {
    let mut heirs = Vec::new();
    for (name, size, optimizer) in saved {
        let found = built.iter().enumerate().find(|(_, part)| part.0 == *name);
        let name = quoted(name);
        match found {
            None => mismatches.push(format!("{kind} {name} is saved, but not in the model")),
            Some((_, (_, other, _))) if other != size => {
                mismatches.push(format!(
                    "{kind} {name} is saved with {size}, but has {other} in the model"
                ));
            }
            Some(_) => {}
        }
        heirs.push(found.filter(|(_, part)| part.1 == *size).map(|(index, part)| Heir {
            index,
            keeps_state: match (optimizer, part.2) {
                (Some(saved), Some(built)) => saved.shares_state_with(built),
                (saved, built) => saved.is_none() && built.is_none(),
            },
        }));
    }
    let unsaved = built.iter().filter(|part| saved.iter().all(|other| other.0 != part.0));
    mismatches.extend(
        unsaved.map(|part| format!("{kind} {} is in the model, but not saved", quoted(part.0))),
    );
    heirs
}

/// Gives `schema` the transforms, order of features and classes that `saved` was fitted with, so
/// that saved weights keep their meaning. Returns what doesn't match, in words.
pub fn inherit_schema(schema: &mut Schema, saved: &Schema) -> Vec<String> {
    respell(schema, saved);
    let names = |schema: &Schema| -> Vec<String> {
        let dense = schema.dense.iter().map(|f| {
            format!("dense feature {}{}", quoted(&f.name), if f.log { " (log)" } else { "" })
        });
        let sparse = schema.sparse.iter().map(|f| {
            let made = match &f.recipe {
                Recipe { quantiles: Some(count), .. } => format!(", {count} quantiles"),
                Recipe { boundaries: Some(all), .. } => format!(", boundaries {all:?}"),
                Recipe { cross: Some(parts), .. } => format!(", cross {parts:?}"),
                Recipe { pooling: Some(Pooling::Mean), .. } => ", mean".to_owned(),
                Recipe { pooling: Some(Pooling::Sqrtn), .. } => ", sqrtn".to_owned(),
                _ => String::new(),
            };
            format!("sparse feature {} (namespace {}{made})", quoted(&f.name), quoted(&f.namespace))
        });
        dense.chain(sparse).collect()
    };
    let (now, before) = (names(schema), names(saved));
    let gone = before.iter().filter(|name| !now.contains(name));
    let added = now.iter().filter(|name| !before.contains(name));
    let mut mismatches: Vec<String> = gone
        .map(|name| format!("{name} is saved, but not in the data"))
        .chain(added.map(|name| format!("{name} is in the data, but not saved")))
        .collect();

    for feature in &mut schema.dense {
        if let Some(old) = saved.dense.iter().find(|old| {
            old.name == feature.name && (old.log, old.width()) == (feature.log, feature.width())
        }) {
            (feature.mean, feature.std, feature.scales) = (old.mean, old.std, old.scales.clone());
        }
    }
    for SparseFeature { name, recipe, .. } in
        schema.sparse.iter_mut().filter(|f| f.recipe.quantiles.is_some())
    {
        if let Some(old) = saved
            .sparse
            .iter()
            .find(|old| old.name == *name && old.recipe.quantiles == recipe.quantiles)
            // A column that had no values then has nothing to pass on.
            .filter(|old| old.recipe.boundaries.as_ref().is_some_and(|all| !all.is_empty()))
        {
            recipe.boundaries.clone_from(&old.recipe.boundaries);
        }
    }
    keep_places(&mut schema.dense, &saved.dense, |feature| &feature.name);
    keep_places(&mut schema.sparse, &saved.sparse, |feature| &feature.name);

    // A label may have another name, unless that would leave its outputs in doubt.
    if schema.labels.len().max(saved.labels.len()) > 1 {
        keep_places(&mut schema.labels, &saved.labels, |label| &label.name);
        let names = |schema: &Schema| {
            Vec::from_iter(schema.labels.iter().map(|label| quoted(&label.name))).join(", ")
        };
        if names(schema) != names(saved) {
            mismatches.push(format!("the labels are {}, but were {}", names(schema), names(saved)));
        }
    }
    for (label, old) in schema.labels.iter_mut().zip(&saved.labels) {
        if fits(label, old) {
            (label.kind, label.classes) = (old.kind, old.classes.clone());
        } else {
            mismatches.push(format!(
                "label {} has other classes ({}) than the saved one ({})",
                quoted(&label.name),
                quoted(&label.classes.join(", ")),
                quoted(&old.classes.join(", "))
            ));
        }
    }
    mismatches
}

/// Puts `items` in the `saved` order. A new one takes the place of one that is gone, so that the
/// others meet the weights that they had.
fn keep_places<T>(items: &mut Vec<T>, saved: &[T], name: impl Fn(&T) -> &String) {
    let mut take =
        |old| items.iter().position(|item| name(item) == name(old)).map(|at| items.remove(at));
    let (kept, mut new) =
        (Vec::from_iter(saved.iter().map(&mut take)), std::mem::take(items).into_iter());
    items.extend(kept.into_iter().filter_map(|item| item.or_else(|| new.next())));
    items.extend(new);
}

/// Columns match in any letter case, but a name salts its ids: so the saved spelling is kept.
fn respell(schema: &mut Schema, saved: &Schema) {
    let sparse = saved.sparse.iter().flat_map(|feature| [&feature.name, &feature.namespace]);
    let known = Vec::from_iter(sparse.chain(saved.dense.iter().map(|feature| &feature.name)));
    let sparse = schema.sparse.iter_mut().flat_map(|feature| {
        [&mut feature.name, &mut feature.namespace]
            .into_iter()
            .chain(feature.recipe.cross.iter_mut().flatten())
    });
    for name in sparse.chain(schema.dense.iter_mut().map(|feature| &mut feature.name)) {
        if !known.contains(&&*name)
            && let Some(old) = known.iter().find(|old| old.eq_ignore_ascii_case(name))
        {
            name.clone_from(old);
        }
    }
}

/// One day's data may lack a class.
fn fits(label: &Label, old: &Label) -> bool {
    match (label.kind, old.kind) {
        (LabelKind::Regression, other) | (other, LabelKind::Regression) => {
            other == LabelKind::Regression
        }
        (LabelKind::Binary, LabelKind::Binary) => label.classes == old.classes,
        _ => label.classes.iter().all(|class| old.classes.contains(class)),
    }
}

/// The first few of `mismatches`, as one clause.
pub fn list_mismatches(mismatches: &[String]) -> String {
    const MOST: usize = 5;
    let listed = mismatches[..mismatches.len().min(MOST)].join("; ");
    match mismatches.len().saturating_sub(MOST) {
        0 => listed,
        more => format!("{listed}; and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DenseFeature;
    use crate::internal::TensorSpec;

    fn spec(tensors: &[(&str, usize, &str)]) -> ModelSpec {
        let tensor = |&(name, len, optimizer): &(&str, usize, &str)| TensorSpec {
            name: name.into(),
            aliases: vec![],
            shape: vec![len],
            optimizer: optimizer.parse().ok(),
        };
        let tensors = tensors.iter().map(tensor).collect();
        ModelSpec { tensors, tables: vec![], schedule: Default::default(), metrics: vec![] }
    }

    #[test]
    fn tensors_match_by_name_and_keep_state_that_their_optimizer_can_read() {
        let saved = spec(&[("a", 1, "adam"), ("b", 2, "adam"), ("c", 3, "sgd"), ("d", 1, "sgd")]);
        let built =
            spec(&[("b", 2, "ftrl"), ("a", 1, "adamw(lr=1)"), ("c", 4, "sgd"), ("e", 1, "sgd")]);
        let found = Inheritance::new(&saved, &built);
        let heir = |index, keeps_state| Some(Heir { index, keeps_state });
        assert_eq!(found.tensors, [heir(1, true), heir(0, false), None, None]);
        assert_eq!(
            found.mismatches,
            [
                "tensor `c` is saved with shape [3], but has shape [4] in the model",
                "tensor `d` is saved, but not in the model",
                "tensor `e` is in the model, but not saved",
            ]
        );
    }

    #[test]
    fn reordered_or_capitalised_columns_and_a_missing_class_get_the_saved_schema() {
        let schema = |names: [&str; 2], mean: f32, classes: &[&str]| {
            let dense = names.map(|name| DenseFeature { mean, ..DenseFeature::new(name, vec![]) });
            let classes = classes.iter().map(|class| class.to_string()).collect();
            Schema::new(dense.into(), vec![], Label::new("y", LabelKind::Multiclass, classes))
        };
        let saved = schema(["a", "b"], 1.0, &["p", "q", "r", "s"]);
        let mut today = schema(["B", "a"], 2.0, &["p", "r", "s"]);
        assert!(inherit_schema(&mut today, &saved).is_empty());
        assert_eq!(today, saved);
        assert_eq!(inherit_schema(&mut schema(["a", "c"], 2.0, &["p", "z"]), &saved).len(), 3);
        let mut swapped = schema(["b", "c"], 2.0, &["p"]);
        inherit_schema(&mut swapped, &saved);
        assert_eq!(swapped.dense[1], saved.dense[1]);
    }
}
