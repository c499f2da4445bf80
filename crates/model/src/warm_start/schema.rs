//! What a warm start's features and labels take from the saved model's. They match by name.

use gradhive_core::quoted;
use gradhive_core::settings::Pooling;

use crate::scaler::Scaler;
use crate::schema::Recipe;
use crate::{DenseFeature, Label, LabelKind, Schema, SparseFeature};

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
            inherit_scaling(feature, old);
        }
    }
    for feature in &mut schema.sparse {
        if let Some(old) = saved.sparse.iter().find(|old| old.name == feature.name) {
            feature.recipe.squashes_weights = old.recipe.squashes_weights;
            // One day's log may be too short to show that ids come and go.
            feature.has_arrivals = old.has_arrivals;
            feature.dropout = feature.dropout.or(old.dropout);
            // It has still never varied only if it has the same one value in both.
            feature.recipe.constant.take_if(|id| old.recipe.constant != Some(*id));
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
            if label.scale.is_some() && is_same_quantity(label, old) {
                label.scale = old.scale;
            }
        } else if label.kind == LabelKind::Binary && label.classes.iter().rev().eq(&old.classes) {
            mismatches.push(format!(
                "label {} has {} as positive, but the saved one has {}, so check --positive-label",
                quoted(&label.name),
                quoted(&label.classes[1]),
                quoted(&old.classes[1])
            ));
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

/// The weights were learnt on the old scale, so that is kept if it can be. Its range grows to cover both.
fn inherit_scaling(feature: &mut DenseFeature, old: &DenseFeature) {
    let mut scalers = old.scalers.clone();
    for (kept, new) in scalers.iter_mut().zip(&feature.scalers) {
        match (kept.is_constant(), new.is_constant()) {
            (_, true) => {}
            // Nothing has been learnt of it, so there is no scale to keep.
            (true, false) => *kept = *new,
            // On the old scale, today's ordinary values would saturate the model.
            (false, false) if is_far_outside(new, kept) => *kept = *new,
            (false, false) => {
                (kept.low, kept.high) = (kept.low.min(new.low), kept.high.max(new.high));
                (kept.outside, kept.missing) = (new.outside, new.missing.or(kept.missing));
            }
        }
    }
    (feature.mean, feature.std, feature.scales) = (old.mean, old.std, old.scales.clone());
    feature.set_scalers(scalers);
}

/// Whether the ordinary values of `new`, up to a deviation from its mean, are many deviations out by `old`.
fn is_far_outside(new: &Scaler, old: &Scaler) -> bool {
    const DEVIATIONS: f64 = 10.0;
    [new.mean - new.std, new.mean + new.std].into_iter().any(|squashed| {
        let value =
            new.squash.map_or(squashed, |(centre, width)| centre + width * libm::sinh(squashed));
        ((old.squashed(value) - old.mean) / old.std).abs() > DEVIATIONS
    })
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

/// A label that has moved far, as to other units, would take too long to learn on the old scale.
fn is_same_quantity(label: &Label, old: &Label) -> bool {
    // One day's values may lie close together, so under the same name they may narrow further.
    let narrowest = if label.name.eq_ignore_ascii_case(&old.name) { 1.0 / 30.0 } else { 1.0 / 3.0 };
    label.scale.zip(old.scale).is_none_or(|((mean, std), (old_mean, old_std))| {
        (mean - old_mean).abs() < 3.0 * old_std && (narrowest..3.0).contains(&(std / old_std))
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_keeps_its_scale_unless_its_values_have_outgrown_that() {
        let feature = |high: f64| {
            let (mean, std) = (high / 2.0, high / 4.0);
            let mut feature = DenseFeature::new("x", vec![]);
            feature.set_scalers(vec![Scaler {
                low: 0.0,
                high,
                outside: 0.0,
                squash: None,
                mean,
                std,
                needs_float64: false,
                missing: None,
            }]);
            feature
        };
        for (high, mean) in [(2.0, 0.5), (30.0, 15.0)] {
            let mut today = feature(high);
            inherit_scaling(&mut today, &feature(1.0));
            assert_eq!((today.mean, today.scalers[0].high), (mean, high));
        }
    }

    #[test]
    fn a_regression_keeps_its_scale_unless_it_is_of_another_quantity() {
        let schema = |name: &str, scale| {
            let label =
                Label { scale: Some(scale), ..Label::new(name, LabelKind::Regression, vec![]) };
            Schema::new(vec![], vec![], label)
        };
        let (prices, ratings) = ((3e5, 1e5), (3.5, 1.0));
        for (mut today, expected) in [
            (schema("price", (2e5, 1e4)), prices),
            (schema("price", (7e5, 2e5)), (7e5, 2e5)),
            (schema("price", (300.0, 100.0)), (300.0, 100.0)),
            (schema("cost", (4e5, 2e5)), prices),
            (schema("rating", ratings), ratings),
        ] {
            inherit_schema(&mut today, &schema("price", prices));
            assert_eq!(today.label().scale, Some(expected));
        }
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
