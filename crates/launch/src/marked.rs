//! Finds a job's processes on this machine, whoever started them.
//!
//! Each carries a mark in its environment and leads a process group. Unlike a list in a file, that
//! is right whenever the parent is killed.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gradhive_core::Role;
use gradhive_storage::JobFolder;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

const VARIABLE: &str = "GRADHIVE_PROCESS";

/// A live process of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marked {
    /// What it does.
    pub role: Role,
    /// Its id, and its group's.
    pub pid: u32,
}

/// The folder's path without links, as far as it exists.
fn suffix(folder: &JobFolder) -> OsString {
    let is_local = !gradhive_core::paths::is_remote(folder.path());
    let real = folder.path().ancestors().filter(|_| is_local).find_map(|base| {
        Some(base.canonicalize().ok()?.join(folder.path().strip_prefix(base).ok()?))
    });
    let mut text = OsString::from(":");
    text.push(match real {
        Some(real) => real.components().collect::<std::path::PathBuf>().into(),
        None => gradhive_storage::store::identity(folder.path()),
    });
    text
}

/// Makes `command` start `role` of the job in `folder`.
pub fn mark(command: &mut Command, role: Role, folder: &JobFolder) {
    let mut value = OsString::from(role.name());
    value.push(suffix(folder));
    command.env(VARIABLE, value).process_group(0);
}

/// Whether this process has the mark.
pub(crate) fn is_marked() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Whether `pid` lives and leads its group, as a child of a plugin does not.
pub(crate) fn is_live_leader(pid: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let mut fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    !matches!(fields.next(), Some("Z" | "X")) && fields.nth(1) == Some(&pid.to_string())
}

/// The job's processes.
pub fn find_marked(folder: &JobFolder) -> Vec<Marked> {
    let (prefix, suffix) = (format!("{VARIABLE}="), suffix(folder));
    let identify = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let environment = fs::read(entry.path().join("environ")).ok()?;
        let mut variables = environment.split(|&byte| byte == 0);
        let name = variables
            .find_map(|v| v.strip_prefix(prefix.as_bytes()))?
            .strip_suffix(suffix.as_bytes())?;
        let role = Role::from_name(str::from_utf8(name).ok()?)?;
        is_live_leader(pid).then_some(Marked { role, pid })
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(identify).collect()
}

impl Marked {
    /// Sends a signal, which it may no longer be there to take.
    pub fn signal(self, signal: Signal) {
        let _ = Pid::from_raw(self.pid as i32).map(|pid| kill_process(pid, signal));
    }

    /// Kills it, with whatever it has started.
    pub fn kill(self) {
        let _ = Pid::from_raw(self.pid as i32).map(|pid| kill_process_group(pid, Signal::KILL));
    }
}

/// Kills the servers and workers that a dead master left, unless another master has come.
pub fn kill_orphans(folder: &JobFolder) {
    // Bounded, since a process in a read from a lost disk can't die.
    for _ in 0..200 {
        let mut orphans = find_marked(folder);
        orphans.retain(|process| process.role != Role::Master);
        if orphans.is_empty() || folder.is_running() {
            return;
        }
        orphans.into_iter().for_each(Marked::kill);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}
