//! Tells a file that is absent from one that couldn't be looked at.
//!
//! `Path::exists` and its kin answer "no" for both. Whoever believes that of a failing disk removes
//! a checkpoint that is whole, or starts a job again from step 0.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gradhive_core::paths::is_remote;
use gradhive_core::{Error, Result};
use rustix::io::Errno;

/// The pause doubles with each retry, so together they last 2.5 s. That is well within the time
/// after which a silent master is replaced.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const RETRIES: u32 = 8;

/// Whether a call to a disk failed for a reason that may pass, rather than because of its path.
pub fn is_transient(error: &io::Error) -> bool {
    const TRANSIENT: [Errno; 9] = [
        Errno::IO,
        Errno::STALE,
        Errno::TIMEDOUT,
        Errno::NOTCONN,
        Errno::AGAIN,
        Errno::INTR,
        Errno::NOMEM,
        Errno::MFILE,
        Errno::NFILE,
    ];
    Errno::from_io_error(error).is_some_and(|number| TRANSIENT.contains(&number))
}

/// Repeats a call that is safe to repeat, while its error [may pass](is_transient). S3's client has
/// retries of its own.
pub fn with_retries<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for retry in 0..RETRIES {
        match call() {
            Err(error) if is_transient(&error) => std::thread::sleep(FIRST_PAUSE * (1 << retry)),
            outcome => return outcome,
        }
    }
    call()
}

/// `None` if the answer was that nothing has that path. Any other error stays an error.
pub fn found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// The error for a failed look. It counts as bad input only if another try can't help.
pub fn unreadable(path: &Path, error: &io::Error) -> Error {
    let message = format!("can't read {}: {error}", path.display());
    match () {
        () if is_transient(error) => {
            Error::failed(message + "; check the disk, and run the same command again")
        }
        () if is_remote(path) => Error::failed(message),
        () => Error::input(message),
    }
}

/// Whether a file, a local folder or an object is at `path`.
pub fn exists(path: &Path) -> Result<bool> {
    Ok(named(path, super::size(path))?.is_some())
}

/// The first of `paths` that exists.
pub fn first_found(paths: impl IntoIterator<Item = PathBuf>) -> io::Result<Option<PathBuf>> {
    for path in paths {
        if found(super::size(&path))?.is_some() {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

/// Whether `path` leads to an ordinary local file.
pub fn is_file(path: &Path) -> Result<bool> {
    Ok(metadata(path)?.is_some_and(|metadata| metadata.is_file()))
}

/// Whether `path` leads to a local folder.
pub fn is_dir(path: &Path) -> Result<bool> {
    Ok(metadata(path)?.is_some_and(|metadata| metadata.is_dir()))
}

/// What the disk says of `path`, if anything is there.
pub fn metadata(path: &Path) -> Result<Option<fs::Metadata>> {
    named(path, with_retries(|| fs::metadata(path)))
}

/// [`found`], with an error that names `path`.
pub fn named<T>(path: &Path, outcome: io::Result<T>) -> Result<Option<T>> {
    found(outcome).map_err(|error| unreadable(path, &error))
}

/// For the first look at a path that a user gave. If S3 fails that early, the bucket, the endpoint
/// or the keys are the likely cause, so it counts as bad input.
pub(crate) fn first_look<T>(path: &Path, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| if is_remote(path) { Error::input(error) } else { error })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_with_nothing_at_it_is_absent() {
        let dir = tempfile::tempdir().unwrap();
        let (file, link) = (dir.path().join("file"), dir.path().join("loop"));
        fs::write(&file, "").unwrap();
        std::os::unix::fs::symlink(&link, &link).unwrap();
        let answers = |path: &Path| [exists(path), is_file(path), is_dir(path)];
        assert_eq!(answers(&file), [Ok(true), Ok(true), Ok(false)]);
        assert_eq!(answers(dir.path()), [Ok(true), Ok(false), Ok(true)]);
        for absent in [dir.path().join("nothing"), file.join("below")] {
            assert_eq!(answers(&absent), [Ok(false), Ok(false), Ok(false)]);
        }
        assert!(answers(&link).iter().all(|answer| answer.is_err()));
    }

    #[test]
    fn only_an_error_that_may_pass_is_retried() {
        let mut errors = [Errno::IO, Errno::STALE, Errno::ACCESS, Errno::IO].into_iter();
        let outcome = with_retries::<()>(|| Err(errors.next().unwrap().into()));
        assert_eq!((outcome.unwrap_err().kind(), errors.len()), (ErrorKind::PermissionDenied, 1));
    }
}
