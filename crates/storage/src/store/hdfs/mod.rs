//! Hadoop's distributed file system as a [`Store`].

mod cluster;
pub(super) mod config;
mod file;
mod objects;
mod read;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use file::{Entry, IfExists};
use object_store::ObjectStore;

use super::{Claim, FolderChange, NewFile, OpenFile, Readers, Store, appended, disk, found, lease};

/// Each path names its own cluster, and Hadoop's configuration files say where that is.
#[derive(Debug)]
pub(super) struct Hdfs;

/// The entry at `path`, with what was remembered for appending to it forgotten.
fn to_replace(path: &Path) -> io::Result<Entry> {
    appended::forget(path);
    Entry::at(path)
}

impl Store for Hdfs {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        read::whole(&Entry::at(path)?)
    }

    fn sizes(&self, paths: &[PathBuf]) -> Vec<io::Result<u64>> {
        paths.iter().map(|path| Ok(Entry::at(path)?.status()?.length as u64)).collect()
    }

    fn names(&self, folder: &Path) -> io::Result<Vec<String>> {
        Ok(Entry::at(folder)?.children()?.into_iter().map(|(name, _)| name).collect())
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn OpenFile>> {
        read::open(Entry::at(path)?)
    }

    fn write(&self, path: &Path, contents: &[u8], readers: Readers) -> io::Result<()> {
        to_replace(path)?.put(contents, readers, IfExists::Replace)
    }

    fn append(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let replace = |all: &[u8]| Entry::at(path)?.put(all, Readers::Anyone, IfExists::Replace);
        appended::append(self, path, contents, replace)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        // The upload may begin only after hours of work, so what would stop it is looked for now.
        let entry = to_replace(path)?;
        if found(entry.status())?.is_some_and(|status| status.isdir) {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        entry.check_writable()?;
        Ok(Box::new(entry.upload()))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        to_replace(path)?.remove()
    }

    fn claim(&self, path: &Path) -> io::Result<Claim> {
        let create = |claim: &[u8]| Entry::at(path)?.put(claim, Readers::Anyone, IfExists::Fail);
        lease::take(Self, path, create)
    }

    fn is_claimed(&self, path: &Path) -> io::Result<bool> {
        Ok(lease::is_held(&self.read(path)?))
    }

    /// Another user's job may be readable, and yet can't be claimed.
    fn check_claims(&self, folder: &Path) -> io::Result<()> {
        match found(Entry::at(folder)?.status())? {
            Some(status) if status.isdir => Entry::at(&folder.join("claim"))?.check_writable(),
            _ => Ok(()),
        }
    }

    /// The whole cluster shares its NameNode, so it is asked no more often than S3.
    fn poll_interval(&self) -> Duration {
        Duration::from_millis(250)
    }

    fn has_folders(&self) -> bool {
        true
    }

    fn change_folder(&self, folder: &Path, change: FolderChange) -> io::Result<()> {
        let rename = |from: &Path, to: &Path| Entry::at(from)?.rename(&Entry::at(to)?);
        match change {
            FolderChange::Make => Entry::at(folder)?.make_folder(),
            // The NameNode syncs its journal before it replies.
            FolderChange::Sync => Ok(()),
            FolderChange::Remove => Entry::at(folder)?.remove(),
            FolderChange::Rename(to) => rename(folder, to),
            FolderChange::Swap(other) => disk::swap_by_renaming(folder, other, rename),
        }
    }
}

pub(super) fn client(cluster: &str) -> Arc<dyn ObjectStore> {
    Arc::new(objects::Objects { root: format!("hdfs://{cluster}/") })
}

pub(super) fn files_under(
    url: &Path,
    is_wanted: &dyn Fn(&Path) -> bool,
) -> io::Result<Vec<(PathBuf, u64)>> {
    let (mut files, mut folders) = (Vec::new(), vec![url.to_owned()]);
    while let Some(folder) = folders.pop() {
        for (name, status) in found(Entry::at(&folder)?.children())?.unwrap_or_default() {
            let path = folder.join(name);
            match status.isdir && is_wanted(&path) {
                true => folders.push(path),
                false => files.push((path, status.length as u64)),
            }
        }
    }
    Ok(files)
}

/// Hadoop's default file system, as its configuration files give it. `None` if that is the local disk.
pub fn default_file_system() -> io::Result<Option<String>> {
    Ok(config::Config::load()?.default_file_system().map(str::to_owned))
}
