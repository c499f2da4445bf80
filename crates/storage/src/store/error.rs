//! What a store's error means: the file is absent, the fault may pass, or it won't.
//!
//! `Path::exists` and its kin answer "no" for all three. Whoever believes that of a failing disk
//! removes a checkpoint that is whole, or starts a job again from step 0.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use gradhive_core::{Error, Result};
use rustix::io::Errno;

/// The pause doubles with each retry, so together they last 2.5 s.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const RETRIES: u32 = 8;

const TRANSIENT_NUMBERS: [Errno; 9] = [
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

/// Why a call to a store failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The store answered that nothing has that path.
    Absent,
    /// The same call may work later, so the command ends with status 1 and a scheduler retries it.
    Transient,
    /// The path, the rights or the settings are wrong, which is bad input.
    Permanent,
}

/// The cause inside an [`io::Error`] that is transient but has no number to say so.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Transient(String);

impl Fault {
    /// What `error` means.
    pub fn of(error: &io::Error) -> Self {
        let has_number =
            Errno::from_io_error(error).is_some_and(|number| TRANSIENT_NUMBERS.contains(&number));
        if has_number || error.get_ref().is_some_and(|cause| cause.is::<Transient>()) {
            Self::Transient
        } else if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
            Self::Absent
        } else {
            Self::Permanent
        }
    }

    /// An error that counts as [`Self::Transient`].
    pub fn transient(why: impl Into<String>) -> io::Error {
        io::Error::other(Transient(why.into()))
    }

    /// The error for a remote file that is no longer the version that was opened.
    pub(super) fn replaced() -> io::Error {
        let why = "it was replaced while the job was reading it";
        io::Error::new(ErrorKind::StaleNetworkFileHandle, why)
    }
}

/// Whether a call failed for a reason that may pass, rather than because of its path.
pub fn is_transient(error: &io::Error) -> bool {
    Fault::of(error) == Fault::Transient
}

/// Repeats a call to a disk that is safe to repeat, while its error may pass. Remote stores
/// have retries of their own.
pub fn with_retries<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for retry in 0..RETRIES {
        match call() {
            Err(error) if error.raw_os_error().is_some() && is_transient(&error) => {
                std::thread::sleep(FIRST_PAUSE * (1 << retry));
            }
            outcome => return outcome,
        }
    }
    call()
}

/// `None` if the answer was that nothing has that path. Any other error stays an error.
pub fn found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if Fault::of(&error) == Fault::Absent => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// [`found`], with an error that names `path`.
pub fn named<T>(path: &Path, outcome: io::Result<T>) -> Result<Option<T>> {
    found(outcome).map_err(|error| unreadable(path, &error))
}

/// The error for a failed read. It counts as bad input only if another try can't help.
pub fn unreadable(path: &Path, error: &io::Error) -> Error {
    let message = format!("can't read {}: {error}", path.display());
    match Fault::of(error) {
        Fault::Transient if error.raw_os_error().is_some() => {
            Error::failed(message + "; check the disk, and run the same command again")
        }
        Fault::Transient => Error::failed(message),
        Fault::Absent | Fault::Permanent => Error::input(message),
    }
}

/// The error for a failed write. A fence's refusal is passed on as it is.
pub fn unwritable(path: &Path, error: impl Into<io::Error>) -> Error {
    use ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    let error = match error.into().downcast::<Error>() {
        Ok(refusal) => return refusal,
        Err(error) => error,
    };
    let remedy = match error.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => {
            "; the disk is full, but earlier checkpoints are whole: make room, and run the same command"
        }
        _ => "",
    };
    Error::failed(format!("can't write {}: {error}{remedy}", path.display()))
}

/// Treats a path that is already gone as removed.
pub(crate) fn removed(path: &Path, outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(unwritable(path, error)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_that_may_pass_is_retried() {
        let mut errors = [Errno::IO, Errno::STALE, Errno::ACCESS, Errno::IO].into_iter();
        let outcome = with_retries::<()>(|| Err(errors.next().unwrap().into()));
        assert_eq!((outcome.unwrap_err().kind(), errors.len()), (ErrorKind::PermissionDenied, 1));
    }

    #[test]
    fn only_a_fault_that_may_pass_gives_status_1() {
        let errors = [Errno::IO.into(), Fault::transient("503"), Errno::ACCESS.into()];
        assert_eq!(errors.map(|error| unreadable("a".as_ref(), &error).exit_code()), [1, 1, 2]);
    }
}
