//! A local or network file system as a [`Store`].

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, FlockOperation, RenameFlags, flock, renameat_with};
use tempfile::NamedTempFile;

use super::direct::DirectWriter;
use super::{Claim, FolderChange, NewFile, OpenFile, Readers, Store, TEMPORARY, with_retries};

#[derive(Debug)]
pub(super) struct Disk;

impl Store for Disk {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        with_retries(|| fs::read(path))
    }

    fn sizes(&self, paths: &[PathBuf]) -> Vec<io::Result<u64>> {
        paths.iter().map(|path| with_retries(|| Ok(fs::metadata(path)?.len()))).collect()
    }

    fn names(&self, folder: &Path) -> io::Result<Vec<String>> {
        let entries: Vec<fs::DirEntry> = with_retries(|| fs::read_dir(folder)?.collect())?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn OpenFile>> {
        let file = with_retries(|| File::open(path))?;
        let size = with_retries(|| file.metadata())?.len();
        Ok(Arc::new(LocalFile { file, size }))
    }

    fn write(&self, path: &Path, contents: &[u8], readers: Readers) -> io::Result<()> {
        let mut file = temporary_beside(path, readers)?;
        file.write_all(contents)?;
        put_in_place(file, path)
    }

    fn append(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        File::options().create(true).append(true).open(path)?.write_all(contents)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        let file = BufWriter::with_capacity(1 << 18, temporary_beside(path, Readers::Anyone)?);
        Ok(Box::new(PartialFile { file, path: path.to_owned() }))
    }

    fn create_bulk(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        Ok(Box::new(DirectWriter::new(File::create(path)?)))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    /// The claim is a lock, which the kernel drops when its process ends.
    fn claim(&self, path: &Path) -> io::Result<Claim> {
        // It is locked before it has its name, so that it is never seen unlocked.
        let file = temporary_beside(path, Readers::Anyone)?;
        flock(file.as_file(), FlockOperation::NonBlockingLockExclusive)?;
        Ok(Box::new(file.persist_noclobber(path)?))
    }

    fn is_claimed(&self, path: &Path) -> io::Result<bool> {
        with_retries(|| match flock(File::open(path)?, FlockOperation::NonBlockingLockShared) {
            Ok(()) => Ok(false),
            Err(rustix::io::Errno::WOULDBLOCK) => Ok(true),
            Err(error) => Err(error.into()),
        })
    }

    fn has_folders(&self) -> bool {
        true
    }

    fn change_folder(&self, folder: &Path, change: FolderChange) -> io::Result<()> {
        match change {
            FolderChange::Make => with_retries(|| make_folder(folder)),
            FolderChange::Sync => File::open(folder)?.sync_all(),
            FolderChange::Remove => fs::remove_dir(folder),
            FolderChange::Rename(to) => fs::rename(folder, to),
            FolderChange::Swap(other) => swap(folder, other),
        }
    }
}

fn make_folder(folder: &Path) -> io::Result<()> {
    match fs::create_dir_all(folder) {
        // The library also answers so when the folder exists but its metadata couldn't be read.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            if fs::metadata(folder)?.is_dir() { Ok(()) } else { Err(error) }
        }
        made => made,
    }
}

fn swap(new: &Path, place: &Path) -> io::Result<()> {
    // A swap in one step needs a folder in `place`, and a file system that can do it. NFS can't.
    if renameat_with(CWD, new, CWD, place, RenameFlags::EXCHANGE).is_ok() {
        return Ok(());
    }
    swap_by_renaming(new, place, |from, to| fs::rename(from, to))
}

/// Swaps two folders in three steps, between which `place` is empty for a moment.
pub(super) fn swap_by_renaming(
    new: &Path,
    place: &Path,
    rename: impl Fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let aside = new.with_extension("old");
    let had_earlier = super::found(rename(place, &aside))?.is_some();
    if let Err(error) = rename(new, place) {
        // The earlier folder goes back, so that its place isn't left empty.
        let _ = rename(&aside, place);
        return Err(error);
    }
    if had_earlier { rename(&aside, new) } else { Ok(()) }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn temporary_beside(path: &Path, readers: Readers) -> io::Result<NamedTempFile> {
    let mode = if readers == Readers::Owner { 0o600 } else { 0o666 };
    let permissions = fs::Permissions::from_mode(mode);
    tempfile::Builder::new().prefix(TEMPORARY).permissions(permissions).tempfile_in(parent(path))
}

fn put_in_place(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(parent(path))?.sync_all()
}

#[derive(Debug)]
struct LocalFile {
    file: File,
    size: u64,
}

impl OpenFile for LocalFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        with_retries(|| self.file.read_at(out, offset))
    }

    fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        with_retries(|| self.file.read_exact_at(out, offset))
    }
}

#[derive(Debug)]
struct PartialFile {
    file: BufWriter<NamedTempFile>,
    path: PathBuf,
}

impl Write for PartialFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for PartialFile {
    fn finish(self: Box<Self>) -> io::Result<()> {
        put_in_place(self.file.into_inner()?, &self.path)
    }
}
