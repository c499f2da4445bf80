//! libsvm and libFM: `label index:value index:value … # comment`.

use std::collections::BTreeSet;
use std::io::BufRead;

use gradhive_core::{Result, quoted};
use gradhive_model::Schema;
use serde::{Deserialize, Serialize};

use super::row::read_line;
use super::{DataFile, Fault, Format, Parser, Position, Row};
use crate::Notes;

/// The column of [`Layout::List`], and the namespace of every index in any layout.
pub(crate) const FEATURES: &str = "features";
/// The last column, if the first rows have it.
pub(crate) const QID: &str = "qid";
const MAX_DENSE_COLUMNS: usize = 1024;

/// Which columns a row's pairs become.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Layout {
    /// Every row has this many pairs, all with value 1: each is a category, `F1` and up.
    Fields(usize),
    /// Few indices, ascending, with real values: index 7 is the number `X7`, and 0 if absent.
    Dense(Vec<u64>),
    /// Anything else: one multi-valued feature, weighted by the values.
    List,
}

impl Layout {
    pub(super) fn columns(&self, has_qid: bool) -> Vec<String> {
        let features = match self {
            Self::Fields(count) => (1..=*count).map(|n| format!("F{n}")).collect(),
            Self::Dense(indices) => indices.iter().map(|index| format!("X{index}")).collect(),
            Self::List => vec![FEATURES.to_owned()],
        };
        [vec!["label".to_owned()], features, vec![QID.to_owned(); has_qid.into()]].concat()
    }
}

fn libsvm_files(files: &mut [DataFile]) -> impl Iterator<Item = &mut DataFile> {
    files.iter_mut().filter(|file| matches!(file.format, Format::Libsvm(_)))
}

fn set_layout(file: &mut DataFile, layout: Layout) {
    file.columns = layout.columns(file.columns.last().is_some_and(|name| name == QID));
    file.format = Format::Libsvm(layout);
}

/// Reads the libsvm files among `files` through, and gives them the layout that fits them all.
pub(crate) fn fit_layout(files: &mut [DataFile], notes: &mut Notes) -> Result<()> {
    let (mut fewest, mut most, mut all_ones, mut indices) = (usize::MAX, 0, true, BTreeSet::new());
    let (mut own, mut repeat) = (Vec::new(), None);
    for file in libsvm_files(files) {
        file.sample(|row| {
            own.clear();
            // A row that will be refused or skipped must not decide the layout.
            if !fast_float2::parse(row.text(0)).is_ok_and(f32::is_finite)
                || pairs(row.text(1))
                    .try_for_each(|pair| pair.map(|pair| own.push((pair.index, pair.value))))
                    .is_err()
            {
                return true;
            }
            all_ones &= own.iter().all(|&(_, value)| value == 1.0);
            (fewest, most) = (fewest.min(own.len()), most.max(own.len()));
            if indices.len() <= MAX_DENSE_COLUMNS {
                indices.extend(own.iter().map(|&(index, _)| index));
                own.sort_by_key(|&(index, _)| index);
                if let Some(twice) =
                    own.windows(2).find(|two| two[0].0 == two[1].0 && repeat.is_none())
                {
                    repeat = Some(
                        file.malformed(row.start, format!("index {} comes twice", twice[0].0)),
                    );
                }
            }
            true
        })?;
    }
    let layout = match all_ones {
        true if fewest == most && most > 0 => Layout::Fields(most),
        false if indices.len() <= MAX_DENSE_COLUMNS => Layout::Dense(indices.into_iter().collect()),
        _ => Layout::List,
    };
    if let (Layout::Dense(_), Some(repeat)) = (&layout, repeat) {
        notes.add(format!("warning: {repeat}; here and in any other row, the last value is taken"));
    }
    libsvm_files(files).for_each(|file| set_layout(file, layout.clone()));
    Ok(())
}

/// Gives the libsvm files among `files` the layout that `schema` was fitted to.
pub(crate) fn match_layout(files: &mut [DataFile], schema: &Schema) {
    let names = crate::decode::Needs::of(schema, false).all.into_iter();
    let indices: BTreeSet<u64> =
        names.filter_map(|name| name.strip_prefix('X')?.parse().ok()).collect();
    let layout = match schema.libsvm_fields {
        Some(count) => Layout::Fields(count),
        None if indices.is_empty() => Layout::List,
        None => Layout::Dense(indices.into_iter().collect()),
    };
    libsvm_files(files).for_each(|file| set_layout(file, layout.clone()));
}

pub(super) fn recognizes(head: &[u8]) -> bool {
    let lines = head.split(|&byte| byte == b'\n').map(split_label).take(100);
    let mut with_pairs = lines.filter(|(_, rest)| !rest.is_empty());
    // Only a first pair is tried, so that a bad one later is reported as bad libsvm.
    with_pairs.next().is_some_and(|(label, rest)| {
        let has_pair = |text| matches!(pairs(text).next(), Some(Ok(_)));
        (fast_float2::parse::<f32, _>(label).is_ok() || has_pair(label)) && has_pair(rest)
    })
}

pub(super) fn has_qid(head: &[u8]) -> bool {
    head.split(|&byte| byte == b'\n').take(100).any(|line| qid(split_label(line).1).is_some())
}

fn qid(pairs: &[u8]) -> Option<&[u8]> {
    pairs.split(u8::is_ascii_whitespace).find_map(|token| token.strip_prefix(b"qid:"))
}

fn without_comment(line: &[u8]) -> &[u8] {
    line.split(|&byte| byte == b'#').next().unwrap_or(line).trim_ascii()
}

fn split_label(line: &[u8]) -> (&[u8], &[u8]) {
    let line = without_comment(line);
    let (label, rest) =
        line.split_at(line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len()));
    (label, rest.trim_ascii())
}

pub(crate) struct Pair<'a> {
    index: u64,
    /// The index in decimal, without leading zeros: what is hashed.
    pub name: &'a [u8],
    pub value: f32,
    value_text: &'a [u8],
}

/// The pairs in `text`. A `qid` is not a feature.
pub(crate) fn pairs(text: &[u8]) -> impl Iterator<Item = Result<Pair<'_>, String>> {
    fn parse(token: &[u8]) -> Option<Pair<'_>> {
        let (index, value_text) = std::str::from_utf8(token).ok()?.split_once(':')?;
        let name =
            Some(index.trim_start_matches(['+', '0'])).filter(|n| !n.is_empty()).unwrap_or("0");
        let value = fast_float2::parse(value_text).ok().filter(|value: &f32| value.is_finite())?;
        let (name, value_text) = (name.as_bytes(), value_text.as_bytes());
        Some(Pair { index: index.parse().ok()?, name, value, value_text })
    }
    let tokens = text.split(u8::is_ascii_whitespace);
    tokens.filter(|token| !token.is_empty() && !token.starts_with(b"qid:")).map(|token| {
        parse(token).ok_or_else(|| {
            let token = quoted(&String::from_utf8_lossy(token));
            format!("{token} is not a pair like 12:0.5; mend the row")
        })
    })
}

pub(super) struct Libsvm {
    layout: Layout,
    has_qid: bool,
    line: Vec<u8>,
}

impl Libsvm {
    pub(super) fn new(layout: Layout, columns: &[String]) -> Self {
        Self { layout, has_qid: columns.last().is_some_and(|name| name == QID), line: Vec::new() }
    }

    fn push_features(&self, text: &[u8], row: &mut Row) -> Result<(), String> {
        match &self.layout {
            Layout::List => row.push(text),
            Layout::Fields(count) => {
                let mut all_ones = true;
                for pair in pairs(text) {
                    let pair = pair?;
                    all_ones &= pair.value == 1.0;
                    row.push(pair.name);
                }
                if !all_ones || row.cells.len() != 1 + count {
                    return Err(format!(
                        "this row needs {count} pairs with value 1, as every training row has"
                    ));
                }
            }
            Layout::Dense(indices) => {
                row.push(b"0");
                row.cells.resize(1 + indices.len(), row.cells[1].clone());
                for pair in pairs(text) {
                    let pair = pair?;
                    if let Ok(column) = indices.binary_search(&pair.index) {
                        row.push(pair.value_text);
                        row.cells.swap_remove(1 + column);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Parser for Libsvm {
    fn next(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        while self.skip(input, at, row)? {
            let (label, rest) = split_label(&self.line);
            // Data to predict has none.
            let (label, rest) = if label.contains(&b':') {
                (&b""[..], without_comment(&self.line))
            } else {
                (label, rest)
            };
            if !(label.is_empty() && rest.is_empty()) {
                row.push(label);
                self.push_features(rest, row).map_err(Fault::Malformed)?;
                if self.has_qid {
                    row.push(qid(rest).unwrap_or_default());
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn skip(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        row.clear(*at, false);
        read_line(input, at, &mut self.line)
    }
}
