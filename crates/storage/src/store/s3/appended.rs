//! Appends to objects. An object can't grow, so it is written again with more at its end.
//!
//! Only a job's master appends, so it remembers what it wrote and need not read that back each time.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object_store::PutMode;
use parking_lot::Mutex;

use super::object::Object;
use crate::store::found;

/// An object's contents, if they are known. The lock keeps one thread's line from replacing another's.
type Contents = Arc<Mutex<Option<Vec<u8>>>>;

static OBJECTS: Mutex<BTreeMap<PathBuf, Contents>> = Mutex::new(BTreeMap::new());

pub(super) fn append(path: &Path, more: &[u8]) -> io::Result<()> {
    let known = OBJECTS.lock().entry(path.to_owned()).or_default().clone();
    let (mut known, object) = (known.lock(), Object::at(path)?);
    // They are taken out, since after a failed write it isn't known what the object holds.
    let mut contents = match known.take() {
        Some(contents) => contents,
        None => found(object.get())?.unwrap_or_default().into(),
    };
    contents.extend(more);
    object.put(&contents, PutMode::Overwrite)?;
    *known = Some(contents);
    Ok(())
}

/// The object at `path`, which is about to be changed in some other way.
pub(super) fn to_replace(path: &Path) -> io::Result<Object> {
    let known = OBJECTS.lock().get(path).cloned();
    known.inspect(|known| *known.lock() = None);
    Object::at(path)
}
