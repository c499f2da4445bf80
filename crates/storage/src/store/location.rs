//! A path in a store, with errors that name it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gradhive_core::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fenced::Fenced;
use super::{Fence, FolderChange, Readers, Store, named, removed, unwritable};

/// A file or a folder, which may not exist. Making one touches nothing.
#[derive(Clone, Debug)]
pub struct Location {
    store: Arc<dyn Store>,
    path: PathBuf,
}

impl<P: AsRef<Path> + ?Sized> From<&P> for Location {
    fn from(path: &P) -> Self {
        Self::new(super::of(path.as_ref()), path.as_ref())
    }
}

impl Location {
    /// `path` in a store of the caller's choosing.
    pub fn new(store: Arc<dyn Store>, path: &Path) -> Self {
        Self { store, path: path.to_owned() }
    }

    /// The same place, where nothing is changed once `fence` refuses.
    #[must_use]
    pub fn fenced(&self, fence: Arc<dyn Fence>) -> Self {
        Self::new(Arc::new(Fenced { store: self.store.clone(), fence }), &self.path)
    }

    /// Its path or URL.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The store that it is in.
    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    /// Something inside it.
    #[must_use]
    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        Self { store: self.store.clone(), path: self.path.join(name) }
    }

    /// The folder that it is in.
    #[must_use]
    pub fn parent(&self) -> Self {
        let parent = self.path.parent().filter(|parent| !parent.as_os_str().is_empty());
        Self::new(self.store.clone(), parent.unwrap_or(Path::new(".")))
    }

    /// Whether anything is there.
    pub fn exists(&self) -> Result<bool> {
        Ok(self.size()?.is_some())
    }

    /// The file's length, if there is such a file.
    pub fn size(&self) -> Result<Option<u64>> {
        named(&self.path, self.store.sizes(std::slice::from_ref(&self.path)).remove(0))
    }

    /// The same for each of `names` inside it.
    pub fn sizes(&self, names: impl Iterator<Item: AsRef<Path>>) -> Result<Vec<Option<u64>>> {
        let paths = Vec::from_iter(names.map(|name| self.path.join(name)));
        paths.iter().zip(self.store.sizes(&paths)).map(|(path, size)| named(path, size)).collect()
    }

    /// What the folder holds, or nothing if there is no such folder.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(named(&self.path, self.store.names(&self.path))?.unwrap_or_default())
    }

    /// The file's contents, if there is such a file.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        named(&self.path, self.store.read(&self.path))
    }

    /// `None` also for a file that holds no `T`, so it is for records that a job can do without.
    pub fn read_json<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Ok(self.read()?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// Replaces the file in one step.
    pub fn write(&self, contents: &[u8], readers: Readers) -> Result<()> {
        self.store.write(&self.path, contents, readers).map_err(|e| unwritable(&self.path, e))
    }

    /// The same, with `value` as indented JSON.
    pub fn write_json(&self, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string_pretty(value).map_err(|e| unwritable(&self.path, e))?;
        self.write((text + "\n").as_bytes(), Readers::Anyone)
    }

    /// Adds a line of JSON for each of `values`.
    pub fn append_json(&self, values: &[impl Serialize]) -> Result<()> {
        let attempt = || {
            let mut lines = Vec::new();
            for value in values {
                serde_json::to_writer(&mut lines, value)?;
                lines.push(b'\n');
            }
            self.store.append(&self.path, &lines)
        };
        attempt().map_err(|e| unwritable(&self.path, e))
    }

    /// Removes the file, unless it is gone already.
    pub fn remove(&self) -> Result<()> {
        removed(&self.path, self.store.remove(&self.path))
    }

    /// The same for each of `names` inside it, in no particular order.
    pub fn remove_all(&self, names: impl IntoIterator<Item: AsRef<Path>>) -> Result<()> {
        let paths = Vec::from_iter(names.into_iter().map(|name| self.path.join(name)));
        if paths.is_empty() {
            return Ok(());
        }
        let mut outcomes = paths.iter().zip(self.store.remove_all(&paths));
        outcomes.try_for_each(|(path, outcome)| removed(path, outcome))
    }

    /// Runs two pieces of work that don't depend on each other. Where each request takes a while,
    /// they run side by side.
    pub fn both<A: Send, B>(
        &self,
        first: impl FnOnce() -> A + Send,
        second: impl FnOnce() -> B,
    ) -> (A, B) {
        if self.store.poll_interval().is_zero() {
            return (first(), second());
        }
        std::thread::scope(|scope| {
            let (first, second) = (scope.spawn(first), second());
            (first.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), second)
        })
    }

    /// The same for any number of `items`.
    pub fn each<T: Sync, R: Send>(&self, items: &[T], work: &(impl Fn(&T) -> R + Sync)) -> Vec<R> {
        const AT_ONCE: usize = 16;
        let (earlier, later) = match items.len() {
            0 | 1 => return items.iter().map(work).collect(),
            2..=AT_ONCE => {
                let (earlier, later) = items.split_at(items.len() / 2);
                self.both(|| self.each(earlier, work), || self.each(later, work))
            }
            _ => return items.chunks(AT_ONCE).flat_map(|few| self.each(few, work)).collect(),
        };
        earlier.into_iter().chain(later).collect()
    }

    /// Does `change` to the folder, if the store has folders.
    pub fn change_folder(&self, change: FolderChange) -> Result<()> {
        self.store.change_folder(&self.path, change).map_err(|e| unwritable(&self.path, e))
    }
}
