//! libsvm and libFM, whose rows are `label index:value … # comment`, and libffm, whose pairs are
//! `field:index:value`.

mod fit;
mod layout;

use std::io::BufRead;

pub(crate) use fit::fit_layout;
use gradhive_core::quoted;
use layout::FieldKind;
pub(crate) use layout::{Layout, match_layout, record_layout};

use super::row::read_line;
use super::{DataFile, Fault, Parser, Position, Row};
use crate::conventions::Rules;

/// The column of [`Layout::List`], and the namespace of every libsvm index.
pub(crate) const FEATURES: &str = "features";
/// The last column, if the first rows have it.
pub(crate) const QID: &str = "qid";

/// The layout that a file with this `head` has until one is chosen, if it is libsvm or libffm.
pub(super) fn recognize(head: &[u8]) -> Option<Layout> {
    let lines = head.split(|&byte| byte == b'\n').map(split_label).take(100);
    let (label, rest) = { lines }.find(|(_, rest)| !rest.is_empty())?;
    // Only a first pair is tried, so that a bad one later is reported as bad libsvm.
    let first = |text| pairs(text).next()?.ok();
    let pair = first(rest)?;
    let layout = if pair.field.is_some() { Layout::Ffm(Vec::new()) } else { Layout::List };
    (fast_float2::parse::<f32, _>(label).is_ok() || first(label).is_some()).then_some(layout)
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

#[derive(Clone, Copy)]
pub(crate) struct Pair<'a> {
    /// Only libffm has it.
    field: Option<u64>,
    index: u64,
    /// The index in decimal, without leading zeros: what is hashed.
    pub name: &'a [u8],
    pub value: f32,
    value_text: &'a [u8],
    /// All of it, as it is written.
    text: &'a [u8],
}

/// The pairs in `text`. A `qid` is not a feature.
pub(crate) fn pairs(text: &[u8]) -> impl Iterator<Item = Result<Pair<'_>, String>> {
    fn parse(text: &[u8]) -> Option<Pair<'_>> {
        let (first, rest) = std::str::from_utf8(text).ok()?.split_once(':')?;
        let (field, (index, value_text)) = match rest.split_once(':') {
            Some(pair) => (Some(first.parse().ok()?), pair),
            None => (None, (first, rest)),
        };
        let name =
            Some(index.trim_start_matches(['+', '0'])).filter(|n| !n.is_empty()).unwrap_or("0");
        let value = fast_float2::parse(value_text).ok().filter(|value: &f32| value.is_finite())?;
        let (name, value_text) = (name.as_bytes(), value_text.as_bytes());
        Some(Pair { field, index: index.parse().ok()?, name, value, value_text, text })
    }
    let tokens = text.split(u8::is_ascii_whitespace);
    tokens.filter(|token| !token.is_empty() && !token.starts_with(b"qid:")).map(|token| {
        parse(token).ok_or_else(|| {
            let token = quoted(&String::from_utf8_lossy(token));
            format!("{token} is not a pair like 12:0.5; mend the row")
        })
    })
}

/// The pairs of a row as they are written, once it is known that they are sound.
fn sound_pairs(text: &[u8], is_ffm: bool, rules: Rules) -> Result<Vec<Pair<'_>>, String> {
    let all = pairs(text).collect::<Result<Vec<_>, _>>()?;
    if let Some(odd) = all.iter().find(|pair| pair.field.is_some() != is_ffm) {
        let (text, like) = (
            quoted(&String::from_utf8_lossy(odd.text)),
            if is_ffm { "3:12:0.5" } else { "12:0.5" },
        );
        return Err(format!("{text} is not a pair like {like}, as the others are; mend the row"));
    }
    if rules != Rules::StoredJob
        && !all.is_sorted_by(|a, b| (a.field, a.index) < (b.field, b.index))
    {
        let mut keys = Vec::from_iter(all.iter().map(|pair| (pair.field, pair.index)));
        keys.sort_unstable();
        if let Some(twice) = keys.windows(2).find(|two| two[0] == two[1]) {
            return Err(format!(
                "index {} comes twice in this row; keep one of its pairs",
                twice[0].1
            ));
        }
    }
    Ok(all)
}

pub(super) struct Libsvm {
    layout: Layout,
    has_qid: bool,
    rules: Rules,
    line: Vec<u8>,
}

impl Libsvm {
    pub(super) fn new(layout: Layout, file: &DataFile) -> Self {
        let has_qid = file.columns.last().is_some_and(|name| name == QID);
        Self { layout, has_qid, rules: file.conventions.rules, line: Vec::new() }
    }

    fn push_features(&self, text: &[u8], row: &mut Row) -> Result<(), String> {
        if self.layout == Layout::AsWritten {
            row.push(text);
            return Ok(());
        }
        let mut pairs = sound_pairs(text, matches!(self.layout, Layout::Ffm(_)), self.rules)?;
        if self.rules == Rules::Current {
            pairs.sort_unstable_by_key(|pair| (pair.field, pair.index));
        }
        match &self.layout {
            Layout::List | Layout::AsWritten => push_pairs(&pairs, row),
            Layout::Fields(count) => {
                if pairs.len() != *count || pairs.iter().any(|pair| pair.value != 1.0) {
                    return Err(format!(
                        "this row needs {count} pairs with value 1, as every training row has"
                    ));
                }
                pairs.iter().for_each(|pair| row.push(pair.name));
            }
            Layout::FieldsByIndex(count, runs) => {
                row.cells.resize(1 + count, 0..0);
                for pair in pairs.iter().filter(|pair| pair.value != 0.0) {
                    // An index that is in no field was never trained on, so it would have no effect.
                    let Some(field) = layout::field_of(runs, pair.index) else { continue };
                    if pair.value != 1.0 || !row.cells[1 + field].is_empty() {
                        return Err(not_one_category(pair, field as u64 + 1));
                    }
                    row.push(pair.name);
                    row.cells.swap_remove(1 + field);
                }
            }
            Layout::Dense(indices) => {
                row.push(b"0");
                row.cells.resize(1 + indices.len(), row.cells[1].clone());
                for pair in pairs {
                    if let Ok(column) = indices.binary_search(&pair.index) {
                        row.push(pair.value_text);
                        row.cells.swap_remove(1 + column);
                    }
                }
            }
            Layout::Ffm(fields) => {
                pairs.retain(|pair| pair.value != 0.0);
                for &(field, kind) in fields {
                    let from = |field| pairs.partition_point(|pair| pair.field < Some(field));
                    push_field(
                        &pairs[from(field)..from(field.saturating_add(1))],
                        (field, kind),
                        row,
                    )?;
                }
            }
        }
        Ok(())
    }
}

fn push_pairs(pairs: &[Pair], row: &mut Row) {
    row.push_with(|out| {
        for pair in pairs {
            out.extend_from_slice(pair.text);
            out.push(b' ');
        }
    });
}

/// Adds the cell of one of libffm's fields.
fn push_field(
    pairs: &[Pair],
    (field, kind): (u64, FieldKind),
    row: &mut Row,
) -> Result<(), String> {
    match (kind, pairs) {
        (FieldKind::List, _) => push_pairs(pairs, row),
        (FieldKind::Number, []) => row.push(b"0"),
        (FieldKind::Number, [only]) => row.push(only.value_text),
        (FieldKind::Number, _) => {
            return Err(format!(
                "field {field} needs one number, as in every training row; mend the row"
            ));
        }
        (FieldKind::Category, []) => row.push(b""),
        (FieldKind::Category, [only]) if only.value == 1.0 => row.push(only.name),
        (FieldKind::Category, [.., last]) => return Err(not_one_category(last, field)),
    }
    Ok(())
}

fn not_one_category(pair: &Pair, field: u64) -> String {
    format!(
        "{} is in F{field}, which needs at most one pair, with value 1, as in every training row; mend the row",
        quoted(&String::from_utf8_lossy(pair.text))
    )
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
