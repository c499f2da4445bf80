//! A store that refuses to change anything for a master that has been superseded.
//!
//! A master that was frozen may wake up after another has taken over. The check is inside the store
//! that it writes through, so no caller can forget it.

use std::fmt::Debug;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::Result;

use super::{Claim, FolderChange, NewFile, OpenFile, Readers, Store};

/// Says whether its holder may still change a job's folder.
pub trait Fence: Debug + Send + Sync {
    /// Fails if it may not, and also if that can't be ruled out.
    fn check(&self) -> Result<()>;
}

#[derive(Debug)]
pub(super) struct Fenced {
    pub store: Arc<dyn Store>,
    pub fence: Arc<dyn Fence>,
}

impl Fenced {
    fn to_change(&self) -> io::Result<&dyn Store> {
        self.fence.check().map_err(io::Error::other)?;
        Ok(&*self.store)
    }
}

impl Store for Fenced {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.store.read(path)
    }

    fn sizes(&self, paths: &[PathBuf]) -> Vec<io::Result<u64>> {
        self.store.sizes(paths)
    }

    fn names(&self, folder: &Path) -> io::Result<Vec<String>> {
        self.store.names(folder)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn OpenFile>> {
        self.store.open(path)
    }

    fn write(&self, path: &Path, contents: &[u8], readers: Readers) -> io::Result<()> {
        self.to_change()?.write(path, contents, readers)
    }

    fn append(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        self.to_change()?.append(path, contents)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        let file = self.to_change()?.create(path)?;
        Ok(Box::new(FencedFile { file, fence: self.fence.clone() }))
    }

    fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.to_change()?.copy(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.to_change()?.remove(path)
    }

    fn remove_all(&self, paths: &[PathBuf]) -> Vec<io::Result<()>> {
        match self.fence.check() {
            Ok(()) => self.store.remove_all(paths),
            Err(refusal) => paths.iter().map(|_| Err(io::Error::other(refusal.clone()))).collect(),
        }
    }

    fn claim(&self, path: &Path) -> io::Result<Claim> {
        self.to_change()?.claim(path)
    }

    fn is_claimed(&self, path: &Path) -> io::Result<bool> {
        self.store.is_claimed(path)
    }

    fn check_claims(&self, folder: &Path) -> io::Result<()> {
        self.to_change()?.check_claims(folder)
    }

    fn poll_interval(&self) -> Duration {
        self.store.poll_interval()
    }

    fn has_folders(&self) -> bool {
        self.store.has_folders()
    }

    fn change_folder(&self, folder: &Path, change: FolderChange) -> io::Result<()> {
        match change {
            _ if !self.has_folders() => Ok(()),
            FolderChange::Sync => self.store.change_folder(folder, change),
            _ => self.to_change()?.change_folder(folder, change),
        }
    }
}

/// Writing it may take minutes, so the fence is checked again before it takes its name.
#[derive(Debug)]
struct FencedFile {
    file: Box<dyn NewFile>,
    fence: Arc<dyn Fence>,
}

impl Write for FencedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl NewFile for FencedFile {
    fn finish(self: Box<Self>) -> io::Result<()> {
        self.fence.check().map_err(io::Error::other)?;
        self.file.finish()
    }
}
