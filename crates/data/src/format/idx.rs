//! IDX, the format of MNIST: a file of images and a file of labels, in unsigned bytes.

use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::row::MAX_RECORD_BYTES;
use super::{Fault, Parser, Position, Row};
use crate::source::{stream, unreadable};
use crate::value::{self, Value};

const UNSIGNED_BYTE: u8 = 0x08;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    /// Of one image.
    pub shape: Vec<usize>,
    records: usize,
    pub labels: PathBuf,
}

pub(super) fn recognizes(head: &[u8]) -> bool {
    matches!(head, [0, 0, 0x08..=0x0e, 1..=8, ..])
}

pub(crate) fn is_labels_name(name: &str) -> bool {
    name.contains("labels") && name.contains("idx1")
}

/// The dimensions in an IDX header, and its length.
fn dimensions(head: &[u8]) -> Option<(Vec<usize>, usize)> {
    let [0, 0, UNSIGNED_BYTE, count @ 1..=8, rest @ ..] = head else { return None };
    let sizes = rest.as_chunks().0.get(..usize::from(*count))?;
    Some((
        sizes.iter().map(|&size| u32::from_be_bytes(size) as usize).collect(),
        4 + 4 * sizes.len(),
    ))
}

pub(super) fn open(path: &Path, head: &[u8]) -> Result<(Header, Position)> {
    let refuse = |why: &str| Error::input(format!("{} {why}", path.display()));
    let (sizes, header_len) = dimensions(head)
        .ok_or_else(|| refuse("is IDX, but cut short or not of unsigned bytes; convert it"))?;
    let shape = sizes[1..].to_vec();
    if shape.is_empty() {
        return Err(refuse(
            "holds labels; name the images file, and its labels are found beside it",
        ));
    }
    let image_len = shape.iter().fold(1usize, |product, &size| product.saturating_mul(size));
    if !(1..=MAX_RECORD_BYTES).contains(&image_len) {
        return Err(refuse(&format!("declares images of {shape:?}: empty, or over 16 MiB each")));
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let usual = name.replace("images", "labels").replace(&format!("idx{}", sizes.len()), "idx1");
    let plain = usual.trim_end_matches(".gz");
    let candidates = [&usual, plain, &format!("{plain}.gz")].map(|name| path.with_file_name(name));
    let labels = gradhive_storage::store::first_found(
        candidates.into_iter().filter(|labels| labels != path),
    )
    .map_err(|e| unreadable(path, &e))?;
    let labels = labels.ok_or_else(|| {
        refuse(
            "has no labels file beside it; name the two as in \
                train-images-idx3-ubyte and train-labels-idx1-ubyte",
        )
    })?;
    Ok((
        Header { shape, records: sizes[0], labels },
        Position { offset: header_len as u64, lines: 0 },
    ))
}

pub(super) struct Idx {
    image_len: usize,
    labels: Vec<u8>,
}

impl Idx {
    pub(super) fn new(header: &Header) -> Result<Self> {
        let (path, records) = (&header.labels, header.records);
        let mut bytes = Vec::new();
        let one_too_many = records as u64 + 9;
        stream(path)
            .and_then(|file| file.take(one_too_many).read_to_end(&mut bytes))
            .map_err(|e| unreadable(path, &e))?;
        match dimensions(&bytes) {
            Some((sizes, header_len))
                if sizes == [records] && bytes.len() == header_len + records =>
            {
                let image_len = header.shape.iter().product();
                Ok(Self { image_len, labels: bytes.split_off(header_len) })
            }
            _ => Err(Error::input(format!(
                "{} doesn't hold one label for each of the {records} images; copy both files again",
                path.display()
            ))),
        }
    }
}

impl Parser for Idx {
    fn next(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        row.clear(*at, true);
        let records = self.labels.len();
        let damaged = |how: &str| {
            Fault::Broken(format!("the file is {how} than its {records} images; copy it again"))
        };
        let Some(label) = self.labels.get(at.lines as usize) else {
            return if input.fill_buf()?.is_empty() { Ok(false) } else { Err(damaged("longer")) };
        };
        row.push_with(|out| value::pack_integer(*label, out));
        let read = row.push_with(|out| {
            Value::Pixels(&[]).pack(out);
            input.take(self.image_len as u64).read_to_end(out)
        });
        if read? < self.image_len {
            return Err(damaged("shorter"));
        }
        at.pass_line(self.image_len);
        Ok(true)
    }
}
