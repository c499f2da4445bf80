//! Deletion vectors: the rows that a Delta table has deleted from a file that it still uses.

use std::io;
use std::ops::Range;
use std::path::Path;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, RecordBatch};
use delta_kernel::Engine;
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use serde::{Deserialize, Serialize};

use super::delta::{as_file_error, engine, folder_url, path_of};
use crate::source::{damage, guarded};

/// Where a vector is, in the fields of Delta's protocol. The index holds this and not the rows, so
/// that its size doesn't grow with them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct DeletionVector {
    storage_type: String,
    path_or_inline_dv: String,
    offset: Option<i32>,
    size_in_bytes: i32,
    cardinality: i64,
}

impl DeletionVector {
    /// For each file in the kernel's scan `rows`. Its `ScanFile` keeps these fields to itself.
    pub(super) fn of_each_file(rows: &RecordBatch) -> Option<Vec<Option<Self>>> {
        let vectors = rows.column_by_name("deletionVector")?.as_struct_opt()?;
        let text = |name: &str| vectors.column_by_name(name)?.as_string_opt::<i32>();
        let number = |name: &str| vectors.column_by_name(name)?.as_primitive_opt::<Int32Type>();
        let (kinds, places) = (text("storageType")?, text("pathOrInlineDv")?);
        let (offsets, sizes) = (number("offset")?, number("sizeInBytes")?);
        let counts = vectors.column_by_name("cardinality")?.as_primitive_opt::<Int64Type>()?;
        let of_row = |row| {
            (vectors.is_valid(row) && kinds.is_valid(row)).then(|| Self {
                storage_type: kinds.value(row).to_owned(),
                path_or_inline_dv: places.value(row).to_owned(),
                offset: offsets.is_valid(row).then(|| offsets.value(row)),
                size_in_bytes: sizes.value(row),
                cardinality: counts.value(row),
            })
        };
        let paths = rows.column_by_name("path")?;
        Some((0..rows.num_rows()).filter(|&row| paths.is_valid(row)).map(of_row).collect())
    }

    pub(super) fn read(&self, table: &Path) -> io::Result<DeletedRows> {
        let read = || {
            let descriptor = DeletionVectorDescriptor::try_new(
                self.storage_type.parse().map_err(as_file_error)?,
                &self.path_or_inline_dv,
                self.offset,
                self.size_in_bytes,
                self.cardinality,
            );
            let (descriptor, root) = (descriptor.map_err(as_file_error)?, folder_url(table)?);
            let file = descriptor.absolute_path(&root).map_err(as_file_error)?;
            let place = file.map_or(Ok(table.to_owned()), |url| path_of(&url))?;
            let rows = descriptor.row_indexes(engine(&place)?.storage_handler(), &root);
            let rows = rows.map_err(as_file_error)?;
            if rows.len() as i64 != self.cardinality {
                return Err(damage("it has another number of rows than the log says"));
            }
            Ok(DeletedRows(rows))
        };
        guarded(read)
            .map_err(|error| io::Error::new(error.kind(), format!("its deletion vector: {error}")))
    }
}

/// The numbers of a file's deleted rows, in ascending order.
#[derive(Debug, Default)]
pub(crate) struct DeletedRows(Vec<u64>);

impl DeletedRows {
    #[inline]
    pub(crate) fn contains(&self, row: u64) -> bool {
        self.0.binary_search(&row).is_ok()
    }

    /// The runs of live rows in a file of `rows`.
    pub(crate) fn live_runs(&self, rows: usize) -> impl Iterator<Item = Range<usize>> {
        let ends = self.0.iter().map(|&row| row as usize).take_while(move |&row| row < rows);
        let run = |start: &mut usize, end: usize| Some(std::mem::replace(start, end + 1)..end);
        ends.chain([rows]).scan(0, run).filter(|run| !run.is_empty())
    }

    /// The number in the file of the row that has `live` live rows before it.
    pub(crate) fn stored_row(&self, live: u64) -> u64 {
        // Counts the deleted rows before it. The one at `index` has `row - index` live rows before it.
        let (mut low, mut high) = (0, self.0.len());
        while low < high {
            let index = low.midpoint(high);
            if self.0[index] - index as u64 <= live { low = index + 1 } else { high = index }
        }
        live.saturating_add(low as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_live_row_is_found_whichever_rows_are_deleted() {
        for mask in 0..256 {
            let deleted = DeletedRows((0..8).filter(|row| mask >> row & 1 == 1).collect());
            let live = Vec::from_iter((0..10).filter(|&row| !deleted.contains(row)));
            assert!((0..).zip(&live).all(|(number, &row)| deleted.stored_row(number) == row));
            assert!(deleted.live_runs(10).flatten().map(|row| row as u64).eq(live));
        }
    }
}
