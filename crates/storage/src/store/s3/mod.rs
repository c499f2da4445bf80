//! Amazon S3, and the stores that speak its protocol, as a [`Store`].

mod client;
mod credentials;
mod object;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub(super) use credentials::endpoint;
pub(crate) use credentials::lasting_secret;
use gradhive_core::paths::bucket_and_key;
use object::Object;
use object_store::{ObjectStore, PutMode};

use super::{Claim, NewFile, OpenFile, Readers, Store, TEMPORARY, appended, lease};

/// Each path names its own bucket, and the environment has the keys.
#[derive(Debug)]
pub(super) struct S3;

/// Sends a request for each of `paths`, several at a time, so that they share the wait for the network.
fn side_by_side<R, T>(
    paths: &[PathBuf],
    ask: impl Fn(&Path) -> io::Result<R>,
    answer: impl Fn(R) -> io::Result<T>,
) -> Vec<io::Result<T>> {
    const AT_ONCE: usize = 16;
    let mut answers = Vec::new();
    for group in paths.chunks(AT_ONCE) {
        let asked = Vec::from_iter(group.iter().map(|path| ask(path)));
        answers.extend(asked.into_iter().map(|request| answer(request?)));
    }
    answers
}

fn to_replace(path: &Path) -> io::Result<Object> {
    appended::forget(path);
    Object::at(path)
}

impl Store for S3 {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(Object::at(path)?.get()?.into())
    }

    fn sizes(&self, paths: &[PathBuf]) -> Vec<io::Result<u64>> {
        let ask = |path: &Path| Object::at(path).map(Object::ask_head);
        side_by_side(paths, ask, |head| Ok(head.answer()?.size))
    }

    fn names(&self, folder: &Path) -> io::Result<Vec<String>> {
        Object::at(folder)?.names()
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn OpenFile>> {
        Ok(Arc::new(Object::at(path)?.open()?))
    }

    fn write(&self, path: &Path, contents: &[u8], _: Readers) -> io::Result<()> {
        to_replace(path)?.put(contents, PutMode::Overwrite)
    }

    fn append(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        appended::append(self, path, contents, |all| Object::at(path)?.put(all, PutMode::Overwrite))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        Ok(Box::new(to_replace(path)?.upload()))
    }

    fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        Object::at(from)?.copy(to_replace(to)?)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        to_replace(path)?.ask_delete().answer()
    }

    fn remove_all(&self, paths: &[PathBuf]) -> Vec<io::Result<()>> {
        let ask = |path: &Path| Ok(to_replace(path)?.ask_delete());
        side_by_side(paths, ask, |request| request.answer())
    }

    fn claim(&self, path: &Path) -> io::Result<Claim> {
        lease::take(Self, path, |claim| Object::at(path)?.put(claim, PutMode::Create))
    }

    fn is_claimed(&self, path: &Path) -> io::Result<bool> {
        Ok(lease::is_held(&self.read(path)?))
    }

    /// Some stores ignore the condition on a write, and would let two masters claim one generation.
    fn check_claims(&self, folder: &Path) -> io::Result<()> {
        let name = format!("{TEMPORARY}{:08x}", getrandom::u32().map_err(io::Error::other)?);
        let probe = Object::at(&folder.join(name))?;
        probe.put(b"1", PutMode::Overwrite)?;
        let second = probe.put(b"2", PutMode::Create);
        probe.ask_delete().answer()?;
        match second {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
            _ => Err(io::Error::other(
                "its store doesn't honour create-if-absent (If-None-Match), which keeps two masters \
                 from running one job; upgrade it, or put --job-dir elsewhere. Data may stay there",
            )),
        }
    }

    fn poll_interval(&self) -> Duration {
        Duration::from_millis(250)
    }
}

pub(super) fn client(url: &Path) -> io::Result<Arc<dyn ObjectStore>> {
    Ok(Arc::new(Object::at(url)?.client()))
}

pub(super) fn objects_under(url: &Path) -> io::Result<Vec<(PathBuf, u64)>> {
    let Some((bucket, _)) = bucket_and_key(url) else { return Ok(Vec::new()) };
    let objects = Object::at(url)?.descendants()?.into_iter();
    Ok(objects.map(|one| (format!("s3://{bucket}/{}", one.location).into(), one.size)).collect())
}
