//! NumPy's `.npy` and `.npz`. An array's first axis is its records, and each array or field is a column.

mod array;

use std::collections::BTreeMap;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};

use array::{Array, pack, pack_time, refusal};
use gradhive_core::quoted;
use gradhive_storage::store::{self, Reader};
use npyz::{DType, TypeChar, TypeStr};
use serde::{Deserialize, Serialize};

use super::{ColumnNames, packed};
use crate::conventions::Rules;
use crate::source::damage;
use crate::value::{self, Value, framed};

const MAGIC: &[u8] = b"\x93NUMPY";
/// Words in the name of a file of features, and in that of its labels.
const PARTNERS: [(&str, &str); 5] =
    [("x", "y"), ("X", "y"), ("X", "Y"), ("images", "labels"), ("features", "labels")];

pub(super) fn recognizes(head: &[u8]) -> bool {
    head.starts_with(MAGIC) || is_archive(head)
}

fn is_archive(head: &[u8]) -> bool {
    head.starts_with(b"PK\x03\x04")
}

/// The names that the labels of the `.npy` file at `path` may have.
pub(crate) fn partners(path: &Path) -> Vec<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let words: Vec<&str> = name.split_inclusive(['_', '-', '.']).collect();
    let renamed =
        |(own, other): (&str, &str)| {
            let at = words.iter().position(|word| word.trim_end_matches(['_', '-', '.']) == own)?;
            Some(path.with_file_name(
                words[..at].concat() + &words[at..].concat().replacen(own, other, 1),
            ))
        };
    PARTNERS.into_iter().filter(|_| name.contains(".npy")).filter_map(renamed).collect()
}

/// Where a column is in each record of an array.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Slot {
    pub file: PathBuf,
    /// Its array, in an archive.
    member: Option<String>,
    offset: usize,
    /// As in `<f4`.
    kind: String,
    pub shape: Vec<usize>,
}

/// By column.
pub(crate) type Slots = BTreeMap<String, Slot>;

/// The columns of the array `name`. `column_names` splits a plain matrix.
fn add_slots(
    all: &mut Vec<(String, Slot)>,
    (file, member): (&Path, Option<&str>),
    name: &str,
    column_names: ColumnNames,
) -> io::Result<()> {
    let header = Array::open(file, member)?.header;
    let shape: Vec<usize> = header.shape().iter().skip(1).map(|&size| size as usize).collect();
    let mut add = |name: &str, offset, kind: &TypeStr, shape: Vec<usize>| {
        let shape = if shape == [1] { Vec::new() } else { shape };
        let slot = Slot {
            file: file.to_owned(),
            member: member.map(str::to_owned),
            offset,
            kind: kind.to_string(),
            shape,
        };
        all.push((name.to_owned(), slot));
    };
    let split = if let [width] = shape[..] { column_names.of_width(width) } else { None };
    match (header.dtype(), split) {
        (DType::Plain(kind), Some(column_names)) => {
            let size = kind.num_bytes().unwrap_or(0);
            column_names
                .iter()
                .enumerate()
                .for_each(|(at, name)| add(name, at * size, &kind, Vec::new()));
        }
        (DType::Plain(kind), None) => add(name, 0, &kind, shape),
        (DType::Record(fields), _) if shape.is_empty() => {
            let mut offset = 0;
            for field in fields {
                let (mut shape, mut inner) = (Vec::new(), &field.dtype);
                while let DType::Array(size, item) = inner {
                    shape.push(*size as usize);
                    inner = item;
                }
                // Padding has no name.
                if let (DType::Plain(kind), false) =
                    (inner, field.name.is_empty() || field.dtype.num_bytes() == Some(0))
                {
                    add(&field.name, offset, kind, shape);
                }
                offset += field.dtype.num_bytes().unwrap_or(0);
            }
        }
        _ => {
            return Err(refusal(format!(
                "{} has fields in more than one dimension; flatten it",
                quoted(name)
            )));
        }
    }
    Ok(())
}

pub(super) fn open(
    path: &Path,
    head: &[u8],
    column_names: ColumnNames,
) -> io::Result<Vec<(String, Slot)>> {
    let mut all = Vec::new();
    if is_archive(head) {
        let archive = zip::ZipArchive::new(Reader::open(path)?.stream()).map_err(damage)?;
        for member in archive.file_names() {
            let name = member.strip_suffix(".npy").ok_or_else(|| {
                refusal(format!("it is a zip archive with {}, which is no NumPy array; unpack it, or save it as CSV", quoted(member)))
            })?;
            add_slots(&mut all, (path, Some(member)), name, ColumnNames::default())?;
        }
    } else {
        add_slots(&mut all, (path, None), "x", column_names)?;
        if let Some(labels) = store::first_found(partners(path))? {
            add_slots(&mut all, (&labels, None), "y", ColumnNames::default())?;
        }
    }
    Ok(all)
}

pub(super) fn stream(
    slots: &Slots,
    columns: &[String],
    rules: Rules,
) -> io::Result<Box<dyn BufRead + Send>> {
    let (mut arrays, mut cells): (Vec<(&Slot, &String, Array)>, Vec<_>) = Default::default();
    // One is always read, for the number of records.
    for name in columns.iter().chain(slots.keys().take(usize::from(columns.is_empty()))) {
        let slot = &slots[name];
        let known = arrays
            .iter()
            .position(|(other, ..)| (&other.file, &other.member) == (&slot.file, &slot.member));
        if known.is_none() {
            arrays.push((slot, name, Array::open(&slot.file, slot.member.as_deref())?));
        }
        cells.push((
            known.unwrap_or(arrays.len() - 1),
            slot.clone(),
            slot.kind.parse::<TypeStr>().map_err(damage)?,
        ));
    }
    cells.truncate(columns.len());
    let mut left = arrays.first().map_or(0, |(.., array)| array.records());
    if let Some((_, name, array)) = arrays.iter().find(|(.., array)| array.records() != left) {
        return Err(refusal(format!(
            "{} has {} records, but {} has {left}; save each split in a file of its own, or name the features and the label",
            quoted(name),
            array.records(),
            quoted(arrays[0].1)
        )));
    }
    let mut arrays: Vec<_> = arrays.into_iter().map(|(.., array)| (array, Vec::new())).collect();
    arrays.iter_mut().try_for_each(|(array, _)| array.put_in_c_order())?;
    Ok(packed::stream(move |out| {
        if left == 0 {
            return arrays.iter_mut().try_for_each(|(array, _)| array.finish()).map(|()| false);
        }
        left -= 1;
        arrays
            .iter_mut()
            .try_for_each(|(array, record)| array.read(array.record_bytes as u64, record))?;
        framed(out, |out| {
            cells.iter().try_for_each(|(array, slot, kind)| {
                let size = kind.num_bytes().unwrap_or(0);
                let bytes = arrays[*array]
                    .1
                    .get(slot.offset..slot.offset + size * slot.shape.iter().product::<usize>());
                let bytes = bytes.ok_or_else(|| damage("an array has another shape now"))?;
                framed(out, |out| match (slot.shape.is_empty(), kind.type_char(), size) {
                    // A model with the first id hash learnt from their counts of ticks.
                    (true, TypeChar::DateTime | TypeChar::TimeDelta, 8)
                        if rules == Rules::Current =>
                    {
                        pack_time(kind, bytes, out)
                    }
                    (true, ..) => pack(kind, bytes, out),
                    (false, TypeChar::Uint, 1) => Value::Pixels(bytes).pack(out),
                    _ => {
                        value::begin_list(out);
                        bytes
                            .chunks(size.max(1))
                            .for_each(|item| framed(out, |out| pack(kind, item, out)));
                    }
                });
                Ok::<_, io::Error>(())
            })
        })?;
        Ok(true)
    }))
}
