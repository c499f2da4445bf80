//! Finds a job's processes on this machine, whoever started them.
//!
//! Each carries a mark in its environment and leads a process group. Unlike a list in a file, that
//! is right whenever the parent is killed.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gradhive_core::{Result, Role};
use gradhive_storage::{JobFolder, store};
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
fn suffix(folder: &JobFolder) -> Result<OsString> {
    let (path, mut text) = (folder.path(), OsString::from(":"));
    for base in path.ancestors().filter(|_| !gradhive_core::paths::is_remote(path)) {
        if let Some(real) = store::named(base, store::with_retries(|| base.canonicalize()))? {
            let below = path.strip_prefix(base).expect("it is an ancestor");
            text.push(real.join(below).components().collect::<PathBuf>());
            return Ok(text);
        }
    }
    text.push(store::identity(path));
    Ok(text)
}

/// Makes `command` start `role` of the job in `folder`.
pub fn mark(command: &mut Command, role: Role, folder: &JobFolder) -> Result<()> {
    let mut value = OsString::from(role.name());
    value.push(suffix(folder)?);
    command.env(VARIABLE, value).process_group(0);
    Ok(())
}

/// Whether this process has the mark.
pub(crate) fn is_marked() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// One of the kernel's files about a process. It is empty if the process has ended or is another user's.
fn read_process(pid: u32, name: &str) -> Result<Vec<u8>> {
    let path = PathBuf::from(format!("/proc/{pid}/{name}"));
    match store::read(&path) {
        Err(error) if store::is_transient(&error) => Err(store::unreadable(&path, &error)),
        read => Ok(read.unwrap_or_default()),
    }
}

/// Whether `pid` lives and leads its group, as a child of a plugin does not.
pub fn is_live_leader(pid: u32) -> Result<bool> {
    let stat = String::from_utf8_lossy(&read_process(pid, "stat")?).into_owned();
    let mut fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    Ok(!matches!(fields.next(), Some("Z" | "X")) && fields.nth(1) == Some(&pid.to_string()))
}

/// The job's processes.
pub fn find_marked(folder: &JobFolder) -> Result<Vec<Marked>> {
    let (prefix, suffix) = (format!("{VARIABLE}="), suffix(folder)?);
    let role_in = |environment: Vec<u8>| {
        let mut variables = environment.split(|&byte| byte == 0);
        let name = variables
            .find_map(|v| v.strip_prefix(prefix.as_bytes()))?
            .strip_suffix(suffix.as_bytes())?;
        Role::from_name(str::from_utf8(name).ok()?)
    };
    let (table, mut marked) = (Path::new("/proc"), Vec::new());
    let names = store::names(table).map_err(|e| store::unreadable(table, &e))?;
    for pid in names.iter().filter_map(|name| name.parse().ok()) {
        if let Some(role) = role_in(read_process(pid, "environ")?)
            && is_live_leader(pid)?
        {
            marked.push(Marked { role, pid });
        }
    }
    Ok(marked)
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
pub fn kill_orphans(folder: &JobFolder) -> Result<()> {
    // Bounded, since a process in a read from a lost disk can't die.
    for _ in 0..200 {
        let mut orphans = find_marked(folder)?;
        orphans.retain(|process| process.role != Role::Master);
        if orphans.is_empty() || folder.is_running()? {
            break;
        }
        orphans.into_iter().for_each(Marked::kill);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Ok(())
}
