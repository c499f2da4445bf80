//! Which columns a row's pairs become.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gradhive_model::Schema;
use gradhive_model::values::IndexRun;
use serde::{Deserialize, Serialize};

use super::{FEATURES, QID};
use crate::format::{DataFile, Format};
use crate::needs::{Needs, sparse_column};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Layout {
    /// So many categories, `F1` and up, in which each row has one index with value 1. The runs say
    /// which of them an index belongs to.
    FieldsByIndex(usize, Arc<[IndexRun]>),
    /// The same, in a model from before format 3, where they go by their position in the row.
    Fields(usize),
    /// Few indices, ascending, with real values: index 7 is the number `X7`, and 0 if absent.
    Dense(Vec<u64>),
    /// Anything else: one multi-valued feature, weighted by the values.
    List,
    /// libffm's fields, ascending. Field 7 is the column `F7`.
    Ffm(Vec<(u64, FieldKind)>),
    /// One cell with the row's text, from which a layout is chosen.
    AsWritten,
}

/// What a field of libffm's holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum FieldKind {
    /// At most one index, with value 1.
    Category,
    /// Always the same index, with real values.
    Number,
    List,
}

impl Layout {
    pub(crate) fn columns(&self, has_qid: bool) -> Vec<String> {
        let features = match self {
            Self::Fields(count) | Self::FieldsByIndex(count, _) => {
                (1..=*count).map(|n| format!("F{n}")).collect()
            }
            Self::Dense(indices) => indices.iter().map(|index| format!("X{index}")).collect(),
            Self::Ffm(fields) => fields.iter().map(|(field, _)| format!("F{field}")).collect(),
            Self::List | Self::AsWritten => vec![FEATURES.to_owned()],
        };
        [vec!["label".to_owned()], features, vec![QID.to_owned(); has_qid.into()]].concat()
    }

    fn kind(&self, column: &str) -> Option<FieldKind> {
        match self {
            Self::Dense(_) => Some(FieldKind::Number),
            Self::List => (column == FEATURES).then_some(FieldKind::List),
            Self::Ffm(fields) => {
                let number = numbered(column, ['F', 'f'])?;
                fields.iter().find(|(field, _)| *field == number).map(|&(_, kind)| kind)
            }
            _ => None,
        }
    }

    pub(crate) fn is_number(&self, column: &str) -> bool {
        self.kind(column) == Some(FieldKind::Number)
    }

    pub(crate) fn has_pairs(&self, column: &str) -> bool {
        self.kind(column) == Some(FieldKind::List)
    }
}

fn numbered(column: &str, letters: [char; 2]) -> Option<u64> {
    column.strip_prefix(letters)?.parse().ok()
}

/// The field that `index` is in, from 0.
pub(super) fn field_of(runs: &[IndexRun], index: u64) -> Option<usize> {
    let &(first, _, field) = runs.get(runs.partition_point(|&(_, last, _)| last < index))?;
    (first <= index).then_some(field)
}

pub(super) fn is_ffm(file: &DataFile) -> bool {
    matches!(file.format, Format::Libsvm(Layout::Ffm(_)))
}

pub(super) fn set_layout(file: &mut DataFile, layout: Layout) {
    file.columns = layout.columns(file.columns.last().is_some_and(|name| name == QID));
    file.format = Format::Libsvm(layout);
}

/// Notes in `schema` what [`match_layout`] can't tell from the names of its features.
pub(crate) fn record_layout(file: &DataFile, schema: &mut Schema) {
    match &file.format {
        Format::Libsvm(Layout::Fields(count)) => schema.libsvm_fields = Some(*count),
        Format::Libsvm(Layout::FieldsByIndex(count, runs)) => {
            (schema.libsvm_fields, schema.libsvm_runs) = (Some(*count), runs.to_vec());
        }
        _ => {}
    }
}

/// Gives the libsvm and libffm files among `files` the layout that `schema` was fitted to.
pub(crate) fn match_layout(files: &mut [DataFile], schema: &Schema) {
    let (libsvm, libffm) =
        (libsvm_layout(schema), Layout::Ffm(ffm_fields(schema).into_iter().collect()));
    for file in files.iter_mut().filter(|file| matches!(file.format, Format::Libsvm(_))) {
        set_layout(file, if is_ffm(file) { libffm.clone() } else { libsvm.clone() });
    }
}

pub(super) fn libsvm_layout(schema: &Schema) -> Layout {
    let names = Needs::of(schema, false).all.into_iter();
    let indices: BTreeSet<u64> = names.filter_map(|name| numbered(name, ['X', 'x'])).collect();
    match schema.libsvm_fields {
        Some(count) if schema.libsvm_runs.is_empty() => Layout::Fields(count),
        Some(count) => Layout::FieldsByIndex(count, schema.libsvm_runs.as_slice().into()),
        None if indices.is_empty() => Layout::List,
        None => Layout::Dense(indices.into_iter().collect()),
    }
}

pub(super) fn ffm_fields(schema: &Schema) -> BTreeMap<u64, FieldKind> {
    let needs = Needs::of(schema, false);
    let kind = |name: &str| {
        let is_list = schema
            .sparse
            .iter()
            .any(|f| f.multi_valued && f.recipe.cross.is_none() && sparse_column(f) == name);
        match needs.numbers.contains(&name) {
            true => FieldKind::Number,
            false if is_list => FieldKind::List,
            false => FieldKind::Category,
        }
    };
    needs.all.iter().filter_map(|name| Some((numbered(name, ['F', 'f'])?, kind(name)))).collect()
}
