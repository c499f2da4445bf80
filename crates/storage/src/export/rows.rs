//! Writes one file of a table's rows, a piece at a time, so that it needs no copy of them in memory.

use std::io::{self, Write};

use gradhive_core::{Error, Result};
use gradhive_model::Table;
use gradhive_model::floats::all_finite;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use xxhash_rust::xxh3::Xxh3;

use super::write::not_finite;
use crate::safetensors_header::safetensors_header;
use crate::store::{Location, NewFile, unwritable};

/// Small enough to stay in the cache while it is checked, hashed and written.
const PIECE_BYTES: usize = 128 << 10;

/// What a manifest says of a file's contents.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct WrittenFile {
    /// Its length.
    pub bytes: u64,
    /// Its checksum.
    pub xxh3: String,
}

/// Those of the ids and of the rows.
pub(super) fn tensor_names(table: &Table) -> [String; 2] {
    ["ids", "rows"].map(|part| format!("{}.{part}", table.name))
}

/// Writes `file`, in which the ascending `ids` of `table` have these `rows`. It fails, and leaves the file
/// unfinished, once that is no longer wanted.
pub fn write_rows<'a>(
    file: &Location,
    table: &Table,
    (ids, rows): (impl ExactSizeIterator<Item = i64>, impl Iterator<Item = &'a [f32]>),
    is_wanted: impl Fn() -> bool,
) -> Result<WrittenFile> {
    let failed = |error| unwritable(file.path(), error);
    let target = file.store().create_bulk(file.path()).map_err(failed)?;
    let mut out =
        Pieces { target, piece: header(table, ids.len())?, hasher: Xxh3::new(), bytes: 0 };
    for id in ids {
        out.add(&id.to_le_bytes()).map_err(failed)?;
    }
    let mut values = Vec::new();
    let mut rows = rows.peekable();
    while let Some(row) = rows.next() {
        values.extend_from_slice(row);
        if size_of_val(&values[..]) >= PIECE_BYTES || rows.peek().is_none() {
            if !is_wanted() {
                return Err(gradhive_core::Error::failed("the export was called off"));
            }
            if !all_finite(&values) {
                return Err(not_finite(&tensor_names(table)[1]));
            }
            out.write(bytemuck::cast_slice(&values)).map_err(failed)?;
            values.clear();
        }
    }
    out.finish().map_err(failed)
}

fn header(table: &Table, rows: usize) -> Result<Vec<u8>> {
    let ids_end = rows * size_of::<i64>();
    let end = ids_end + rows * table.width * size_of::<f32>();
    let tensors = [
        TensorInfo { dtype: Dtype::I64, shape: vec![rows], data_offsets: (0, ids_end) },
        TensorInfo {
            dtype: Dtype::F32,
            shape: vec![rows, table.width],
            data_offsets: (ids_end, end),
        },
    ];
    let metadata = Metadata::new(None, tensor_names(table).into_iter().zip(tensors).collect());
    safetensors_header(&metadata.map_err(Error::failed)?)
}

/// A file that is hashed as it is written.
struct Pieces {
    target: Box<dyn NewFile>,
    /// What is yet to be written.
    piece: Vec<u8>,
    hasher: Xxh3,
    bytes: u64,
}

impl Pieces {
    /// For a few bytes.
    fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.piece.extend_from_slice(bytes);
        if self.piece.len() >= PIECE_BYTES { self.write(&[]) } else { Ok(()) }
    }

    /// For many.
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        for part in [&self.piece[..], bytes] {
            self.hasher.update(part);
            self.target.write_all(part)?;
            self.bytes += part.len() as u64;
        }
        self.piece.clear();
        Ok(())
    }

    fn finish(mut self) -> io::Result<WrittenFile> {
        self.write(&[])?;
        self.target.finish()?;
        Ok(WrittenFile { bytes: self.bytes, xxh3: format!("{:016x}", self.hasher.digest()) })
    }
}
