//! Tells when a file that has appeared has been written to its end.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use gradhive_core::paths::{is_in_s3, is_remote};
use gradhive_core::settings::Settings;
use gradhive_data::stream::Ending;
use gradhive_storage::store;

/// How long a file must have stood as it is, if the kernel says that no program has it open to write,
/// and if it can't say.
const SETTLING: Duration = Duration::from_secs(1);
const UNSEEN_SETTLING: Duration = Duration::from_secs(5);
/// The same, for one whose last line has no line end, and for one that ends inside a record.
const OPEN_LINE_SETTLING: Duration = Duration::from_secs(10);
const BROKEN_SETTLING: Duration = Duration::from_secs(60);
/// Rows are counted only for the sample that the schema is fitted to.
const MOST_COUNTED: u64 = 10_000;

/// A file's length, and when it was last written. The time is zeros for a remote file.
pub(super) type Look = (u64, (i64, i64));

pub(super) fn look_at(path: &Path) -> io::Result<Look> {
    if is_remote(path) {
        return Ok((store::size(path)?, (0, 0)));
    }
    fs::metadata(path).map(|own| (own.len(), (own.mtime(), own.mtime_nsec())))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Readiness {
    Waiting,
    /// It has no rows, and may never have.
    Empty,
    /// It has about so many.
    Ready(u64),
}

/// A file that has yet to be read.
pub(super) struct Newcomer {
    look: Look,
    /// When it was first seen as it is now. Its own time may be of another machine's clock, or have been copied.
    since: Instant,
    ending: Option<(Ending, u64)>,
}

impl Newcomer {
    pub(super) fn new() -> Self {
        Self { look: (u64::MAX, (0, 0)), since: Instant::now(), ending: None }
    }

    /// Whether it has been seen to have no rows.
    pub(super) fn is_empty(&self) -> bool {
        matches!(self.ending, Some((Ending::Empty, _)))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.look.0
    }

    /// Notes whether the file has changed.
    pub(super) fn look_again(&mut self, path: &Path) -> io::Result<()> {
        let look = look_at(path)?;
        if look != self.look {
            *self = Self { look, ..Self::new() };
        }
        Ok(())
    }

    pub(super) fn readiness(&mut self, path: &Path, settings: &Settings) -> io::Result<Readiness> {
        self.look_again(path)?;
        let settling = match has_writer(path) {
            // An object appears only once it is whole.
            _ if is_in_s3(path) => Duration::ZERO,
            Some(true) => Duration::MAX,
            Some(false) => SETTLING,
            None => UNSEEN_SETTLING,
        };
        let stood = self.since.elapsed();
        if stood < settling {
            self.ending = None;
            return Ok(Readiness::Waiting);
        }
        Ok(match *self.ending.get_or_insert_with(|| Ending::of(path, settings, MOST_COUNTED)) {
            (Ending::Empty, _) => Readiness::Empty,
            (_, rows) if settling.is_zero() => Readiness::Ready(rows),
            (Ending::OpenLine, _) if stood < OPEN_LINE_SETTLING => Readiness::Waiting,
            (Ending::Broken, _) if stood < BROKEN_SETTLING => Readiness::Waiting,
            // If it is still broken, reading it says how.
            (_, rows) => Readiness::Ready(rows),
        })
    }
}

/// Whether any program has the file open to write. Linux grants a read lease only if none has. It won't say
/// for another user's file, and can't for one on a network.
fn has_writer(path: &Path) -> Option<bool> {
    const F_SETSIG: libc::c_int = 10;
    let file = File::open(path).ok().filter(|_| !store::is_on_network(path))?;
    // A writer that comes while the lease is held makes the kernel send a signal. Unlike the usual one,
    // SIGURG is ignored. The lease ends when the file is closed.
    // SAFETY: both calls take plain integers, and a descriptor that is open.
    let is_leased = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    let is_written = !is_leased && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
    (is_leased || is_written).then_some(is_written)
}
