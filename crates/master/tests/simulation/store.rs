//! An object store in memory, whose calls can be made to fail.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use gradhive_storage::store::{Claim, Fault, Location, NewFile, OpenFile, Readers, Store};
use parking_lot::Mutex;

#[derive(Debug, Default)]
pub struct Contents {
    /// By the text of their paths, which compares faster than a path.
    pub files: BTreeMap<String, Arc<Vec<u8>>>,
    claims: BTreeMap<PathBuf, Weak<()>>,
    /// Counts down with each call. The call that finds 0 fails.
    pub calls_until_failure: Option<usize>,
    pub failures: u32,
    /// Counts every write and removal.
    pub changes: u64,
    hides_claims: bool,
}

#[derive(Clone, Debug)]
pub struct MemoryStore(pub Arc<Mutex<Contents>>);

fn key(path: &Path) -> &str {
    path.to_str().unwrap()
}

impl MemoryStore {
    pub fn new(hides_claims: bool) -> Self {
        Self(Arc::new(Mutex::new(Contents { hides_claims, ..Contents::default() })))
    }

    pub fn at(&self, path: &Path) -> Location {
        Location::new(Arc::new(self.clone()), path)
    }

    /// Does `call`, unless this is the one to fail. Every other failure comes after the call has had its
    /// effect, as when only the reply is lost.
    fn call<T>(&self, call: impl FnOnce(&mut Contents) -> io::Result<T>) -> io::Result<T> {
        let contents = &mut *self.0.lock();
        let left = contents.calls_until_failure;
        contents.calls_until_failure = left.and_then(|left| left.checked_sub(1));
        if left != Some(0) {
            return call(contents);
        }
        contents.failures += 1;
        if (contents.changes + u64::from(contents.failures)).is_multiple_of(2) {
            drop(call(contents));
        }
        Err(Fault::transient("the store is down"))
    }

    fn get(&self, path: &Path) -> io::Result<Arc<Vec<u8>>> {
        self.call(|contents| {
            contents.files.get(key(path)).cloned().ok_or(ErrorKind::NotFound.into())
        })
    }

    fn put(&self, path: &Path, bytes: Vec<u8>) -> io::Result<()> {
        self.call(|contents| {
            contents.changes += 1;
            contents.files.insert(key(path).to_owned(), bytes.into());
            Ok(())
        })
    }
}

impl Store for MemoryStore {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(self.get(path)?.to_vec())
    }

    fn sizes(&self, paths: &[PathBuf]) -> Vec<io::Result<u64>> {
        let size = |path: &PathBuf| {
            let is_hidden = |own: &Contents| own.hides_claims && own.claims.contains_key(path);
            if is_hidden(&self.0.lock()) {
                return Err(ErrorKind::NotFound.into());
            }
            Ok(self.get(path)?.len() as u64)
        };
        paths.iter().map(size).collect()
    }

    fn names(&self, folder: &Path) -> io::Result<Vec<String>> {
        let prefix = format!("{}/", key(folder));
        self.call(|contents| {
            let below = contents
                .files
                .range(prefix.clone()..)
                .map_while(|(path, _)| path.strip_prefix(&prefix));
            let names = BTreeSet::from_iter(below.filter_map(|rest| rest.split('/').next()));
            Ok(names.into_iter().map(str::to_owned).collect())
        })
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn OpenFile>> {
        Ok(Arc::new(Object(self.get(path)?)))
    }

    fn write(&self, path: &Path, contents: &[u8], _: Readers) -> io::Result<()> {
        self.put(path, contents.to_vec())
    }

    fn append(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let before = gradhive_storage::store::found(self.get(path))?.unwrap_or_default();
        self.put(path, [&before, contents].concat())
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        Ok(Box::new(Upload(self.clone(), path.to_owned(), Vec::new())))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.call(|contents| {
            contents.changes += 1;
            contents.files.remove(key(path));
            Ok(())
        })
    }

    fn claim(&self, path: &Path) -> io::Result<Claim> {
        self.call(|contents| {
            if contents.files.contains_key(key(path)) {
                return Err(ErrorKind::AlreadyExists.into());
            }
            let claim = Arc::new(());
            contents.files.insert(key(path).to_owned(), Arc::default());
            contents.claims.insert(path.to_owned(), Arc::downgrade(&claim));
            Ok(Box::new(claim) as Claim)
        })
    }

    fn is_claimed(&self, path: &Path) -> io::Result<bool> {
        self.call(|contents| {
            Ok(contents.claims.get(path).is_some_and(|claim| claim.strong_count() > 0))
        })
    }
}

#[derive(Debug)]
struct Object(Arc<Vec<u8>>);

impl OpenFile for Object {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        io::Read::read(&mut self.0.get(offset as usize..).unwrap_or_default(), out)
    }

    fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        io::Read::read_exact(&mut self.0.get(offset as usize..).unwrap_or_default(), out)
    }
}

#[derive(Debug)]
struct Upload(MemoryStore, PathBuf, Vec<u8>);

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.2.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for Upload {
    fn finish(self: Box<Self>) -> io::Result<()> {
        self.0.put(&self.1, self.2)
    }
}
