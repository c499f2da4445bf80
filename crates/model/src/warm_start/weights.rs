//! What a model takes from a saved one. Tensors and tables match by name.

use std::path::Path;

use gradhive_core::{Error, Optimizer, Result, quoted};

use super::Reshaping;
use crate::spec::ModelSpec;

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

    /// The same, for scoring the model in `folder`, all of which must fit.
    pub fn whole(saved: &ModelSpec, built: &ModelSpec, folder: &Path) -> Result<Self> {
        let inherited = Self::new(saved, built);
        if inherited.mismatches.is_empty() {
            return Ok(inherited);
        }
        Err(Error::input(format!(
            "{} holds another model: {}; give the --model-zoo that trained it",
            folder.display(),
            list_mismatches(&inherited.mismatches)
        )))
    }

    /// The same, where some of the saved tensors will be laid out anew.
    pub fn reshaped(saved: &ModelSpec, built: &ModelSpec, reshapings: &[Reshaping]) -> Self {
        let mut saved = saved.clone();
        for tensor in &mut saved.tensors {
            if let Some(reshaping) = Reshaping::find(reshapings, tensor) {
                tensor.shape = reshaping.shape();
            }
        }
        Self::new(&saved, built)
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
    use crate::spec::TensorSpec;

    fn spec(tensors: &[(&str, usize, &str)]) -> ModelSpec {
        let tensor = |&(name, len, optimizer): &(&str, usize, &str)| TensorSpec {
            name: name.into(),
            aliases: vec![],
            shape: vec![len],
            optimizer: optimizer.parse().ok(),
        };
        let tensors = tensors.iter().map(tensor).collect();
        ModelSpec { tensors, tables: vec![], ..ModelSpec::default() }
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
}
