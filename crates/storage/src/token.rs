//! Makes a job's token.
//!
//! On a disk or in HDFS, the folder's `token` file holds it, for its owner alone. An object has no owner, so in S3
//! that file holds only a salt. The token follows from the salt and a key that mere readers lack.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use aws_lc_rs::hmac;
use gradhive_core::{Error, Result};

use crate::store;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// 256 random bits in hex.
pub fn random_token() -> Result<String> {
    let mut bytes = [0u8; 32];
    getrandom::fill(&mut bytes).map_err(|e| Error::failed(format!("can't make a token: {e}")))?;
    Ok(hex(&bytes))
}

/// Where gradhive keeps what it knows of this user, if they have a home.
pub fn state_folder() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let state = folder("XDG_STATE_HOME").or_else(|| Some(folder("HOME")?.join(".local/state")))?;
    Some(state.join("gradhive"))
}

/// The token of the job in S3 whose `folder` has `salt`. The same salt in another folder gives another.
///
/// The key is the S3 secret key, since anyone with the master's secret key can already change the job.
/// Keys that expire differ from one process to the next, so with those it is a key of this user's.
pub(crate) fn from_salt(folder: &Path, salt: &str) -> Result<String> {
    let place = gradhive_core::paths::bucket_and_key(folder);
    let message = serde_json::to_vec(&("gradhive token", place, salt)).expect("it is plain text");
    let key = store::lasting_secret().map_or_else(users_key, Ok)?;
    let key = hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes());
    Ok(hex(hmac::sign(&key, &message).as_ref()))
}

fn users_key() -> Result<String> {
    let (user, new) = (rustix::process::geteuid().as_raw(), random_token()?);
    // A container may have no home that can be written to.
    let temporary = std::env::temp_dir().join(format!("gradhive-{user}"));
    let is_own = |folder: &PathBuf| {
        DirBuilder::new().recursive(true).mode(0o700).create(folder).is_ok()
            && folder.symlink_metadata().is_ok_and(|found| found.uid() == user)
    };
    let folder = state_folder().into_iter().chain([temporary]).find(is_own);
    let kept = folder.ok_or(ErrorKind::PermissionDenied.into()).and_then(|own| keep(&own, &new));
    kept.map_err(|error| {
        Error::failed(format!(
            "can't keep a key for the job's token in ~/.local/state/gradhive: {error}; set GRADHIVE_TOKEN"
        ))
    })
}

/// The key in `folder`, which is `new` unless another process was first.
fn keep(folder: &Path, new: &str) -> io::Result<String> {
    let path = folder.join("token-key");
    if let Some(key) = store::found(fs::read_to_string(&path))? {
        return Ok(key);
    }
    // Only its owner can read a temporary file.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(new.as_bytes()).and_then(|()| file.as_file().sync_all())?;
    match file.persist_noclobber(&path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => fs::read_to_string(&path),
    }
}
