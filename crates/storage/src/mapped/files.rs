//! Opens and checks a model's files, and finds where each weight is in them.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result, quoted};
use gradhive_model::partition::{PARTITIONS, partition_of};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use xxhash_rust::xxh3::Xxh3;

use super::search::{Directory, DirectoryBuilder};
use super::{DensePart, FileName, Layout, RowsPart, Stamp, check_unchanged};
use crate::export::{Export, FileEntry, damaged, unreadable};
use crate::saved::Saved;
use crate::store::{self, Reader};

/// An export up to this size is copied, which takes little time and keeps it whole whatever is done
/// to its folder.
const MOST_COPIED_BYTES: u64 = 128 << 20;
/// Files are read in pieces that stay in the cache while they are hashed.
const PIECE_BYTES: usize = 1 << 17;
/// A copy that is written in pieces of this size may be cached and mapped as huge pages. Rows are
/// too scattered for the TLB otherwise.
pub(super) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A model's weights, in open files that have matched their checksums.
#[derive(Debug)]
pub struct WeightFiles {
    files: Vec<File>,
    layout: Layout,
}

impl WeightFiles {
    /// Reads every weight once, on up to so many `threads`. A large export on a local disk stays where it
    /// is. Any other model is copied to nameless files in `TMPDIR`.
    pub fn open(saved: &Saved, threads: usize) -> Result<Self> {
        match saved {
            Saved::Export(export) => {
                // Over a network each row would take a round trip, and an open file is lost if another
                // machine removes it.
                let bytes: u64 = export.entries().iter().map(|entry| entry.bytes).sum();
                let copies = bytes <= MOST_COPIED_BYTES || store::is_on_network(export.folder());
                Self::of_export(export, copies, threads)
            }
            Saved::Checkpoint(checkpoint) => Self::of_checkpoint(checkpoint),
        }
    }

    /// What another process needs to map them. It holds for as long as this lives.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Fails if one of the files has been written to since it was checked.
    pub fn check_unchanged(&self) -> Result<()> {
        check_unchanged(&self.layout.files, &self.files)
    }

    /// The size of all the files.
    pub fn bytes(&self) -> u64 {
        self.layout.files.iter().map(|name| name.stamp.bytes).sum()
    }

    /// It has no files yet.
    pub(super) fn new(layout: Layout) -> Self {
        Self { files: Vec::new(), layout }
    }

    pub(super) fn add_file(&mut self, file: File, stamp: Stamp, shown_path: PathBuf) {
        let open_path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into();
        self.layout.files.push(FileName { open_path, shown_path, stamp });
        self.files.push(file);
    }

    pub(super) fn of_export(export: &Export, copies: bool, threads: usize) -> Result<Self> {
        let (entries, spec) = (export.entries(), &export.manifest().spec);
        let check_each = |entries: &[FileEntry]| -> Result<Vec<_>> {
            entries.iter().map(|entry| CheckedFile::new(export.folder(), entry, copies)).collect()
        };
        let checked = std::thread::scope(|scope| {
            let shares = entries.chunks(entries.len().div_ceil(threads).max(1));
            let checks = Vec::from_iter(shares.map(|share| scope.spawn(move || check_each(share))));
            let ends = checks.into_iter().map(|check| check.join().expect("a check doesn't panic"));
            ends.collect::<Result<Vec<_>>>()
        })?;

        let mut all = Self::new(Layout::empty(spec.tables.len()));
        for (file, (entry, checked)) in
            entries.iter().zip(checked.into_iter().flatten()).enumerate()
        {
            for (index, tensor) in spec.tensors.iter().enumerate() {
                if entry.table.is_none() && entry.tensors.contains(&tensor.name) {
                    let offset = checked.find(&tensor.name, Dtype::F32, &tensor.shape)?.start;
                    let values = 0..tensor.values();
                    all.layout.dense.push(DensePart { tensor: index, values, file, offset });
                }
            }
            let mut tables = spec.tables.iter().zip(&mut all.layout.tables);
            if let Some((table, parts)) =
                tables.find(|(own, _)| Some(&own.name) == entry.table.as_ref())
            {
                let [ids, rows] = ["ids", "rows"].map(|part| format!("{}.{part}", table.name));
                let count = checked.header.info(&ids).map_or(0, |info| info.shape.iter().product());
                let ids = checked.find(&ids, Dtype::I64, &[count])?;
                let rows = checked.find(&rows, Dtype::F32, &[count, table.width])?;
                let (directory, partitions) = checked.survey(&ids)?;
                parts.push(RowsPart { file, ids, rows, directory, partitions });
            }
            all.add_file(checked.file, checked.stamp, checked.path);
        }
        all.check_unchanged().map(|()| all)
    }
}

pub(super) fn no_room(source: &Path, error: &io::Error) -> Error {
    Error::failed(format!(
        "can't copy {} to {}: {error}; point TMPDIR at a folder with room",
        source.display(),
        std::env::temp_dir().display()
    ))
}

/// One of an export's files, or a copy of it.
struct CheckedFile {
    path: PathBuf,
    file: File,
    stamp: Stamp,
    header: Metadata,
    /// Where the tensors begin.
    data_offset: usize,
}

impl CheckedFile {
    fn new(folder: &Path, entry: &FileEntry, copies: bool) -> Result<Self> {
        let path = folder.join(&entry.name);
        let (unreadable, no_room) = (|e| unreadable(&path, e), |e| no_room(&path, &e));
        let (file, stamp) = if copies {
            let source = Reader::open(&path).map_err(unreadable)?;
            entry.check_size(&path, source.size())?;
            let mut copy =
                BufWriter::with_capacity(HUGE_PAGE_BYTES, tempfile::tempfile().map_err(no_room)?);
            check(&path, entry, source.stream(), |piece| copy.write_all(piece).map_err(no_room))?;
            let copy = copy.into_inner().map_err(|error| no_room(error.into_error()))?;
            let stamp = Stamp::of(&copy).map_err(no_room)?;
            (copy, stamp)
        } else {
            let file = File::open(&path).map_err(unreadable)?;
            // Before the check, so that a write during the check is seen too.
            let stamp = Stamp::of(&file).map_err(unreadable)?;
            entry.check_size(&path, stamp.bytes)?;
            check(&path, entry, &file, |_| Ok(()))?;
            (file, stamp)
        };
        let (header, data_offset) =
            read_header(&file, stamp.bytes).map_err(|e| damaged(&path, e))?;
        Ok(Self { path, file, stamp, header, data_offset })
    }

    /// The bytes of a tensor.
    fn find(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Range<usize>> {
        let info = self.header.info(name).filter(|info| info.dtype == dtype && info.shape == shape);
        let why = || format!("it has no tensor {} of {:?}", quoted(name), (dtype, shape));
        let (start, end) = info.ok_or_else(|| damaged(&self.path, why()))?.data_offsets;
        Ok(self.data_offset + start..self.data_offset + end)
    }

    /// The directory of the `ids`, and their partitions. gradhive gives each file a run of those, so
    /// that a row is sought in one file alone, but the format doesn't promise that.
    fn survey(&self, ids: &Range<usize>) -> Result<(Directory, Range<usize>)> {
        let mut directory = DirectoryBuilder::new(ids.len() / size_of::<i64>());
        let (mut piece, mut first, mut end) = (vec![0; PIECE_BYTES], PARTITIONS, 0);
        for offset in ids.clone().step_by(PIECE_BYTES) {
            let piece = &mut piece[..PIECE_BYTES.min(ids.end - offset)];
            self.file.read_exact_at(piece, offset as u64).map_err(|e| unreadable(&self.path, e))?;
            for &id in piece.as_chunks().0 {
                directory.add(i64::from_le_bytes(id));
                let partition = partition_of(u64::from_le_bytes(id));
                (first, end) = (first.min(partition), end.max(partition + 1));
            }
        }
        Ok((directory.finish(), first.min(end)..end))
    }
}

/// Passes all of `source` to `take`, and fails unless it matches its checksum.
fn check(
    path: &Path,
    entry: &FileEntry,
    mut source: impl Read,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (mut hasher, mut piece) = (Xxh3::new(), vec![0; PIECE_BYTES]);
    while let read @ 1.. = source.read(&mut piece).map_err(|e| unreadable(path, e))? {
        hasher.update(&piece[..read]);
        take(&piece[..read])?;
    }
    entry.check_checksum(path, &format!("{:016x}", hasher.digest()))
}

/// The header of a safetensors file of so many `bytes`, and where it ends.
fn read_header(file: &File, bytes: u64) -> io::Result<(Metadata, usize)> {
    let mut len = [0; 8];
    file.read_exact_at(&mut len, 0)?;
    let mut json = vec![0; u64::from_le_bytes(len).min(bytes) as usize];
    file.read_exact_at(&mut json, len.len() as u64)?;
    let (header, end): (Metadata, _) = (serde_json::from_slice(&json)?, len.len() + json.len());
    if header.data_len().checked_add(end) != Some(bytes as usize) {
        return Err(io::Error::other("its tensors don't fill it"));
    }
    Ok((header, end))
}
