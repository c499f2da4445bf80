//! Chooses the layout that fits all of a job's training rows.

use std::collections::{BTreeMap, BTreeSet};

use gradhive_core::{Error, Result};
use gradhive_model::Schema;
use gradhive_model::values::IndexRun;
use rangemap::RangeInclusiveMap;

use super::layout::{FieldKind, Layout, ffm_fields, is_ffm, libsvm_layout, set_layout};
use super::{Pair, sound_pairs};
use crate::format::{DataFile, Format};

const MAX_DENSE_COLUMNS: usize = 1024;
const MAX_FFM_FIELDS: usize = 4096;
/// Over all files, since each has its own copy of them in the index.
const MAX_RUNS: usize = 1 << 20;

/// Reads the libsvm and libffm files among `files` through, and gives them the layout that fits
/// them all. That of a `saved` model is kept, with any new indices added.
pub(crate) fn fit_layout(files: &mut [DataFile], saved: Option<&Schema>) -> Result<()> {
    let own = files.iter_mut().filter(|file| matches!(file.format, Format::Libsvm(_)));
    let (libffm, libsvm): (Vec<&mut DataFile>, _) = own.partition(|file| is_ffm(file));
    for (layout, files) in
        [(fit_ffm(&libffm, saved)?, libffm), (fit_libsvm(&libsvm, saved)?, libsvm)]
    {
        files.into_iter().for_each(|file| set_layout(file, layout.clone()));
    }
    Ok(())
}

/// Calls `visit` with the pairs of each row, as they are written.
fn each_row(files: &[&mut DataFile], mut visit: impl FnMut(&mut [Pair])) -> Result<()> {
    for file in files {
        let mut raw = DataFile::clone(file);
        set_layout(&mut raw, Layout::AsWritten);
        raw.sample(|row| {
            // A row that will be refused or skipped must not decide the layout.
            if let Ok(mut pairs) = sound_pairs(row.text(1), is_ffm(file), file.conventions.rules)
                && fast_float2::parse(row.text(0)).is_ok_and(f32::is_finite)
            {
                visit(&mut pairs);
            }
            true
        })?;
    }
    Ok(())
}

fn fit_libsvm(files: &[&mut DataFile], saved: Option<&Schema>) -> Result<Layout> {
    match saved.map(libsvm_layout) {
        Some(Layout::FieldsByIndex(count, runs)) => return with_new_indices(files, count, &runs),
        Some(layout @ Layout::Fields(_)) => return Ok(layout),
        _ => {}
    }
    let most_runs = MAX_RUNS / files.len().max(1);
    let (mut all_ones, mut indices, mut fields) = (true, BTreeSet::new(), Fields::default());
    each_row(files, |pairs| {
        all_ones &= pairs.iter().all(|pair| pair.value == 1.0);
        if indices.len() <= MAX_DENSE_COLUMNS {
            indices.extend(pairs.iter().map(|pair| pair.index));
        }
        if all_ones {
            fields.add(pairs, most_runs);
        }
    })?;
    Ok(match saved.map(libsvm_layout) {
        // A day's rows may lack an index, which is then 0 in all of them.
        Some(Layout::Dense(known)) if indices.len() <= MAX_DENSE_COLUMNS => {
            indices.extend(known);
            Layout::Dense(indices.into_iter().collect())
        }
        Some(Layout::List) if saved.is_some_and(|saved| saved.dense.is_empty()) => Layout::List,
        _ if all_ones => fields.into_layout(),
        _ if indices.len() <= MAX_DENSE_COLUMNS => Layout::Dense(indices.into_iter().collect()),
        _ => Layout::List,
    })
}

/// Looks for categories in rows whose values are all 1: sets of indices of which each row has one.
#[derive(Default)]
struct Fields {
    /// The least and the greatest of the rows' smallest indices, of their second smallest, and so on.
    ranges: Vec<(u64, u64)>,
    /// Each index's position in its rows. This finds the fields if their indices are mixed together.
    positions: RangeInclusiveMap<u64, usize>,
    rows: u64,
    counts_differ: bool,
    positions_differ: bool,
}

impl Fields {
    fn add(&mut self, pairs: &mut [Pair], most_runs: usize) {
        if self.rows == 0 {
            self.ranges = vec![(u64::MAX, 0); pairs.len()];
        }
        self.rows += 1;
        self.counts_differ |= pairs.len() != self.ranges.len();
        for (position, pair) in pairs.iter().enumerate() {
            if self.counts_differ || self.positions_differ {
                break;
            }
            match self.positions.get(&pair.index) {
                Some(&known) => self.positions_differ = known != position,
                None => self.positions.insert(pair.index..=pair.index, position),
            }
            self.positions_differ |= self.positions.len() > most_runs;
        }
        pairs.sort_unstable_by_key(|pair| pair.index);
        for (range, pair) in self.ranges.iter_mut().zip(pairs) {
            *range = (range.0.min(pair.index), range.1.max(pair.index));
        }
    }

    /// The fields are numbered by their lowest indices, so the order of a row's pairs means nothing.
    fn into_layout(self) -> Layout {
        let count = self.ranges.len();
        let runs: Vec<IndexRun> = if self.counts_differ || count == 0 {
            return Layout::List;
        } else if self.ranges.is_sorted_by(|a, b| a.1 < b.0) {
            self.ranges
                .iter()
                .zip(0..)
                .map(|(&(first, last), field)| (first, last, field))
                .collect()
        } else if !self.positions_differ {
            let mut fields = BTreeMap::new();
            let run = |(range, position): (std::ops::RangeInclusive<u64>, usize)| {
                let next = fields.len();
                (*range.start(), *range.end(), *fields.entry(position).or_insert(next))
            };
            self.positions.into_iter().map(run).collect()
        } else {
            return Layout::List;
        };
        Layout::FieldsByIndex(count, runs.into())
    }
}

/// A row's new indices go to the fields that it otherwise lacks, if there are just as many.
fn with_new_indices(files: &[&mut DataFile], count: usize, runs: &[IndexRun]) -> Result<Layout> {
    let mut fields: RangeInclusiveMap<u64, usize> =
        runs.iter().map(|&(first, last, field)| (first..=last, field)).collect();
    each_row(files, |pairs| {
        pairs.sort_unstable_by_key(|pair| pair.index);
        let (known, new): (Vec<u64>, Vec<u64>) =
            pairs.iter().map(|pair| pair.index).partition(|index| fields.contains_key(index));
        let is_lacking =
            |field: &usize| !known.iter().any(|index| fields.get(index) == Some(field));
        let lacking: Vec<usize> =
            (0..count).take_while(|_| !new.is_empty()).filter(is_lacking).collect();
        if lacking.len() == new.len() {
            fields.extend(new.into_iter().map(|index| index..=index).zip(lacking));
        }
    })?;
    let runs = fields.into_iter().map(|(range, field)| (*range.start(), *range.end(), field));
    Ok(Layout::FieldsByIndex(count, runs.collect()))
}

/// What the rows have in one of libffm's fields.
struct FfmField {
    first_index: u64,
    has_other_indices: bool,
    has_real_values: bool,
    has_several_in_a_row: bool,
}

fn fit_ffm(files: &[&mut DataFile], saved: Option<&Schema>) -> Result<Layout> {
    let mut fields = BTreeMap::<u64, FfmField>::new();
    each_row(files, |pairs| {
        pairs.sort_unstable_by_key(|pair| pair.field);
        for own in pairs.chunk_by(|a, b| a.field == b.field) {
            if fields.len() > MAX_FFM_FIELDS {
                return;
            }
            let field = fields.entry(own[0].field.unwrap_or_default()).or_insert(FfmField {
                first_index: own[0].index,
                has_other_indices: false,
                has_real_values: false,
                has_several_in_a_row: false,
            });
            field.has_other_indices |= own.iter().any(|pair| pair.index != field.first_index);
            field.has_real_values |= own.iter().any(|pair| pair.value != 1.0);
            field.has_several_in_a_row |= own.len() > 1;
        }
    })?;
    if fields.len() > MAX_FFM_FIELDS {
        let why =
            format!("has over {MAX_FFM_FIELDS} fields; check that its pairs are field:index:value");
        return Err(Error::input(format!("{} {why}", files[0].path.display())));
    }
    let kind = |field: FfmField| match field {
        FfmField { has_other_indices: false, has_real_values: true, .. } => FieldKind::Number,
        FfmField { has_real_values: false, has_several_in_a_row: false, .. } => FieldKind::Category,
        _ => FieldKind::List,
    };
    let mut kinds: BTreeMap<_, _> =
        fields.into_iter().map(|(number, field)| (number, kind(field))).collect();
    kinds.extend(saved.map(ffm_fields).unwrap_or_default());
    Ok(Layout::Ffm(kinds.into_iter().collect()))
}
