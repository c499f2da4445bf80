//! libsvm and libFM: `label index:value index:value … # comment`.

use std::collections::BTreeSet;
use std::io::{BufRead, Read};

use gradhive_core::{Result, quoted};
use gradhive_model::Schema;
use serde::{Deserialize, Serialize};

use super::{DataFile, Fault, Format, MAX_RECORD_BYTES, Parser, Position, Row};

/// The column of [`Layout::List`], and the namespace of every index in any layout.
pub(crate) const FEATURES: &str = "features";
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
    pub(super) fn columns(&self) -> Vec<String> {
        let features = match self {
            Self::Fields(count) => (1..=*count).map(|n| format!("F{n}")).collect(),
            Self::Dense(indices) => indices.iter().map(|index| format!("X{index}")).collect(),
            Self::List => vec![FEATURES.to_owned()],
        };
        [vec!["label".to_owned()], features].concat()
    }
}

fn libsvm_files(files: &mut [DataFile]) -> impl Iterator<Item = &mut DataFile> {
    files.iter_mut().filter(|file| matches!(file.format, Format::Libsvm(_)))
}

fn set_layout(file: &mut DataFile, layout: Layout) {
    file.columns = layout.columns();
    file.format = Format::Libsvm(layout);
}

/// Reads the libsvm files among `files` through, and gives them the layout that fits them all.
pub(crate) fn fit_layout(files: &mut [DataFile]) -> Result<()> {
    let (mut fewest, mut most, mut all_ones, mut indices) = (usize::MAX, 0, true, BTreeSet::new());
    for file in libsvm_files(files) {
        file.scan(|row| {
            let mut count = 0;
            for pair in pairs(row.text(1)) {
                let pair = pair?;
                count += 1;
                all_ones &= pair.value == 1.0;
                if indices.len() <= MAX_DENSE_COLUMNS {
                    indices.insert(pair.index);
                }
            }
            (fewest, most) = (fewest.min(count), most.max(count));
            Ok(true)
        })?;
    }
    let layout = match all_ones {
        true if fewest == most && most > 0 => Layout::Fields(most),
        false if indices.len() <= MAX_DENSE_COLUMNS => Layout::Dense(indices.into_iter().collect()),
        _ => Layout::List,
    };
    libsvm_files(files).for_each(|file| set_layout(file, layout.clone()));
    Ok(())
}

/// Gives the libsvm files among `files` the layout that `schema` was fitted to.
pub(crate) fn match_layout(files: &mut [DataFile], schema: &Schema) {
    let names = schema.dense.iter().map(|f| &f.name).chain(schema.sparse.iter().map(|f| &f.name));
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
        fast_float2::parse::<f32, _>(label).is_ok() && matches!(pairs(rest).next(), Some(Ok(_)))
    })
}

fn split_label(line: &[u8]) -> (&[u8], &[u8]) {
    let line = line.split(|&byte| byte == b'#').next().unwrap_or(line).trim_ascii();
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
    line: Vec<u8>,
}

impl Libsvm {
    pub(super) fn new(layout: Layout) -> Self {
        Self { layout, line: Vec::new() }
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
                let zero = row.cells[1].clone();
                row.cells.resize(1 + indices.len(), zero.clone());
                for pair in pairs(text) {
                    let pair = pair?;
                    if let Ok(column) = indices.binary_search(&pair.index) {
                        if row.cells[1 + column] != zero {
                            return Err(format!("index {} comes twice; keep one", pair.index));
                        }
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
        loop {
            row.clear(*at);
            self.line.clear();
            let read = input.take(MAX_RECORD_BYTES as u64 + 1).read_until(b'\n', &mut self.line)?;
            if read == 0 {
                return Ok(false);
            }
            if read > MAX_RECORD_BYTES {
                return Err(Fault::Malformed(
                    "this line is over 16 MiB; check its line ends".into(),
                ));
            }
            *at = Position { offset: at.offset + read as u64, lines: at.lines + 1 };
            let (label, rest) = split_label(&self.line);
            if label.contains(&b':') {
                return Err(Fault::Malformed("this row has no label before its pairs".into()));
            }
            if !label.is_empty() {
                row.push(label);
                self.push_features(rest, row).map_err(Fault::Malformed)?;
                return Ok(true);
            }
        }
    }
}
