//! A claim in a remote store, which has no locks. Its holder keeps writing the time into it.
//!
//! This only tells whether a master lives. A wrong answer costs time, not safety: a superseded master
//! finds the next generation, and stops.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::store::{self, Readers, Store};

const TERM: Duration = Duration::from_secs(20);
const RENEWAL: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Claim {
    /// Where process ids mean the same. There a death is seen at once.
    machine: Option<String>,
    pid: u32,
    /// Tells the process from a later one with its id.
    started: Option<String>,
    until: SystemTime,
}

fn this_machine() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

/// `None` unless the process lives.
fn start_of(pid: u32) -> io::Result<Option<String>> {
    let stat = match fs::read_to_string(format!("/proc/{pid}/stat")) {
        // It ended between the opening and the reading.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => None,
        read => store::found(read)?,
    };
    Ok(stat.and_then(|stat| {
        let mut fields = stat.rsplit(')').next()?.split_whitespace();
        fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
        fields.nth(18).map(str::to_owned)
    }))
}

impl Claim {
    fn own(until: SystemTime) -> Vec<u8> {
        let pid = std::process::id();
        // A claim that can't name its process names no machine either, and so goes by the term.
        let started = start_of(pid).ok().flatten();
        let machine = this_machine().filter(|_| started.is_some());
        serde_json::to_vec(&Self { machine, pid, started, until }).expect("the time is after 1970")
    }

    fn is_held(&self, machine: Option<String>, now: SystemTime) -> bool {
        let is_here = machine.is_some() && machine == self.machine;
        match is_here.then(|| start_of(self.pid)) {
            Some(Ok(started)) => self.until > SystemTime::UNIX_EPOCH && started == self.started,
            Some(Err(_)) | None => now < self.until,
        }
    }
}

/// Whether the claim with these `contents` lasts.
pub(super) fn is_held(contents: &[u8]) -> bool {
    let claim = serde_json::from_slice::<Claim>(contents);
    claim.is_ok_and(|claim| claim.is_held(this_machine(), SystemTime::now()))
}

/// Claims `path`. `create` writes it, and fails with [`ErrorKind::AlreadyExists`] if another was first.
pub(super) fn take(
    store: impl Store + 'static,
    path: &Path,
    create: impl FnOnce(&[u8]) -> io::Result<()>,
) -> io::Result<store::Claim> {
    let claim = Claim::own(SystemTime::now() + TERM);
    match create(&claim) {
        // A retry finds the first try's file, if only the answer was lost.
        Err(error) if error.kind() == ErrorKind::AlreadyExists && store.read(path)? == claim => {}
        created => created?,
    }
    let ((alive, dropped), path) = (mpsc::channel(), path.to_owned());
    let keeper = std::thread::spawn(move || {
        // If the store is away, the master's own writes say so.
        let extend = |until| drop(store.write(&path, &Claim::own(until), Readers::Anyone));
        while dropped.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
            extend(SystemTime::now() + TERM);
        }
        extend(SystemTime::UNIX_EPOCH);
    });
    Ok(Box::new(Renewer(Some((alive, keeper)))))
}

/// Keeps a claim alive until it is dropped.
#[derive(Debug)]
struct Renewer(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Drop for Renewer {
    fn drop(&mut self) {
        if let Some((alive, keeper)) = self.0.take() {
            drop(alive);
            let _ = keeper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_machine_goes_by_the_term_and_this_one_by_the_process() {
        let now = SystemTime::now();
        let claim: Claim = serde_json::from_slice(&Claim::own(now + TERM)).unwrap();
        let elsewhere = || Some("another".to_owned());
        assert!(claim.is_held(elsewhere(), now) && !claim.is_held(elsewhere(), now + TERM));
        assert!(claim.is_held(this_machine(), now + 2 * TERM));
        for ended in [
            Claim { started: Some("0".into()), ..claim.clone() },
            Claim { until: SystemTime::UNIX_EPOCH, ..claim.clone() },
        ] {
            assert!(!ended.is_held(this_machine(), now));
        }
    }
}
