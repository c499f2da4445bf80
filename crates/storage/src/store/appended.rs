//! Appends to a remote file by writing it again with more at its end.
//!
//! An object in S3 can't grow. A file in HDFS can, but a writer that is killed locks it for a minute.
//! Only a job's master appends, so it remembers what it wrote and need not read that back each time.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Store, found};

/// A file's contents, if they are known. The lock keeps one thread's line from replacing another's.
type Contents = Arc<Mutex<Option<Vec<u8>>>>;

static FILES: Mutex<BTreeMap<PathBuf, Contents>> = Mutex::new(BTreeMap::new());

/// `replace` writes the whole file, and must not call [`forget`].
pub(super) fn append(
    store: &dyn Store,
    path: &Path,
    more: &[u8],
    replace: impl FnOnce(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let known = FILES.lock().entry(path.to_owned()).or_default().clone();
    let mut known = known.lock();
    // They are taken out, since after a failed write it isn't known what the file holds.
    let mut contents = match known.take() {
        Some(contents) => contents,
        None => found(store.read(path))?.unwrap_or_default(),
    };
    contents.extend(more);
    replace(&contents)?;
    *known = Some(contents);
    Ok(())
}

/// For a file that is about to be changed in some other way.
pub(super) fn forget(path: &Path) {
    let known = FILES.lock().get(path).cloned();
    known.inspect(|known| *known.lock() = None);
}
