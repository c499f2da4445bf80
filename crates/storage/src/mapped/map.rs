//! Reads weights from mapped files.

use std::fs::File;
use std::ops::Range;

use gradhive_core::{Error, Result};
use gradhive_model::lookup::Lookup;
use gradhive_model::prefetch::prefetch;
use memmap2::{Advice, Mmap, UncheckedAdvice};

use super::{DensePart, Layout, check_unchanged};

/// The kernel maps this much of the page cache at each fault.
const FAULT_BYTES: usize = 64 << 10;
/// A mapping is given up in pieces of this size, since other threads may have to wait for each.
const RELEASED_BYTES: usize = 1 << 20;
/// How many rows are fetched ahead of the one that is copied.
const ROWS_AHEAD: usize = 16;

/// A model's weights. The kernel reads a page when it is needed, and may drop it again.
#[derive(Debug)]
pub struct MappedWeights {
    pub(super) layout: Layout,
    files: Vec<File>,
    maps: Vec<Mmap>,
}

impl MappedWeights {
    /// Maps the files, and reads nothing.
    pub fn new(layout: Layout) -> Result<Self> {
        let (mut files, mut maps) = (Vec::new(), Vec::new());
        for name in &layout.files {
            let failed = |e| Error::failed(format!("can't map {}: {e}", name.shown_path.display()));
            let file = File::open(&name.open_path).map_err(|error| {
                let (path, cause) = (name.open_path.display(), "gradhive must run with no capabilities that its workers lack, and share their /proc");
                failed(std::io::Error::other(format!("can't open {path} ({error}); {cause}")))
            })?;
            // SAFETY: another process could write to the file. Its bytes are only compared and
            // copied, and the caller drops what it has read unless `check_unchanged` then passes.
            maps.push(unsafe { Mmap::map(&file) }.map_err(failed)?);
            files.push(file);
        }
        let weights = Self { layout, files, maps };
        weights.check_unchanged()?;
        weights.advise(Advice::Random);
        Ok(weights)
    }

    /// Fails if one of the files has been written to since it was checked.
    pub fn check_unchanged(&self) -> Result<()> {
        check_unchanged(&self.layout.files, &self.files)
    }

    /// The size of all the files.
    pub fn bytes(&self) -> u64 {
        self.maps.iter().map(|map| map.len() as u64).sum()
    }

    /// Touches every page, so that no request has to wait for a fault.
    pub fn fault_in(&self) {
        self.advise(Advice::Normal);
        for map in &self.maps {
            map.iter().step_by(FAULT_BYTES).for_each(|byte| _ = std::hint::black_box(*byte));
        }
        self.advise(Advice::Random);
    }

    /// Rows are scattered, so reading ahead of one would only push others out of memory.
    fn advise(&self, advice: Advice) {
        // Advice changes only the speed.
        self.maps.iter().for_each(|map| drop(map.advise(advice)));
    }

    /// Copies the dense weights to `flat`, in which each saved tensor begins at one of the `starts`.
    pub fn read_dense(&self, starts: &[usize], flat: &mut [f32]) {
        for part in &self.layout.dense {
            let target = &mut flat[starts[part.tensor]..][part.values.clone()];
            let (target, map): (&mut [u8], _) =
                (bytemuck::cast_slice_mut(target), &self.maps[part.file]);
            let _ = map.advise_range(Advice::WillNeed, part.offset, target.len());
            target.copy_from_slice(&map[part.offset..][..target.len()]);
        }
    }

    pub(super) fn dense_bytes(&self, part: &DensePart) -> &[u8] {
        &self.maps[part.file][part.offset..][..part.values.len() * size_of::<f32>()]
    }

    /// The ids of a layer's `partition`, each with its row, which is empty if it was removed.
    pub(super) fn rows_in(
        &self,
        table: usize,
        partition: usize,
    ) -> impl Iterator<Item = (i64, &[u8])> {
        let parts = self.layout.tables[table].iter();
        parts.filter(move |part| part.partitions.start == partition).flat_map(|part| {
            let map = &self.maps[part.file];
            let (ids, rows) = (map[part.ids.clone()].as_chunks().0, &map[part.rows.clone()]);
            let row_bytes = rows.len() / ids.len();
            let entry = move |(at, id): (usize, &[u8; 8])| {
                (i64::from_le_bytes(*id), &rows[at * row_bytes..][..row_bytes])
            };
            ids.iter().enumerate().map(entry)
        })
    }

    /// Points `sources` at the rows that it has for `lookup`, and clears those that it has removed.
    fn find_rows<'a>(
        &'a self,
        (table, row_bytes): (usize, usize),
        lookup: &Lookup,
        sources: &mut [Option<&'a [u8]>],
    ) {
        for part in &self.layout.tables[table] {
            let (map, span): (_, Range<usize>) =
                (&self.maps[part.file], lookup.span(part.partitions.clone()));
            if span.is_empty() {
                continue;
            }
            let (ids, stored) = (map[part.ids.clone()].as_chunks().0, &map[part.rows.clone()]);
            part.directory.find_all(ids, &lookup.ids[span.clone()], |wanted, place| {
                sources[span.start + wanted] =
                    stored.get(place * row_bytes..(place + 1) * row_bytes);
            });
        }
    }
}

/// Copies the rows of `lookup` from a saved `table` to `rows`, with zeros for each id that has none.
/// Returns which ids have one. The lowest of the `layers` comes first.
pub fn read_rows<'a>(
    layers: impl IntoIterator<Item = &'a MappedWeights>,
    (table, lookup): (usize, &Lookup),
    rows: &mut [f32],
) -> Vec<bool> {
    let rows: &mut [u8] = bytemuck::cast_slice_mut(rows);
    let row_bytes = rows.len() / lookup.ids.len().max(1);
    let mut sources = vec![None; lookup.ids.len()];
    layers.into_iter().for_each(|own| own.find_rows((table, row_bytes), lookup, &mut sources));
    for (at, source) in sources.iter().enumerate() {
        if let Some(Some(later)) = sources.get(at + ROWS_AHEAD) {
            prefetch(later.as_ptr().addr(), row_bytes);
        }
        let target = &mut rows[at * row_bytes..][..row_bytes];
        match source {
            Some(row) => target.copy_from_slice(row),
            None => target.fill(0),
        }
    }
    sources.iter().map(Option::is_some).collect()
}

impl Drop for MappedWeights {
    fn drop(&mut self) {
        for map in &self.maps {
            for start in (0..map.len()).step_by(RELEASED_BYTES) {
                let len = RELEASED_BYTES.min(map.len() - start);
                // SAFETY: nothing borrows the mapping, and its contents stay in the file.
                let _ =
                    unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, len) };
            }
        }
    }
}
