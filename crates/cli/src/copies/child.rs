//! Processes that never outlive this one, nor do those that they start.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::sync::Arc;

use gradhive_core::{Error, Result};
use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal};

/// Starts children, each in a group of its own, and tells a reaper of them.
pub struct Nursery(Arc<ChildStdin>);

impl Nursery {
    pub fn new() -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("gradhive").arg("reap").process_group(0);
        let reaper =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let mut reaper =
            reaper.map_err(|e| Error::failed(format!("can't start a process: {e}")))?;
        Ok(Self(reaper.stdin.take().expect("it is piped").into()))
    }

    /// Call it on the main thread, whose end the child doesn't outlive.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let die_with_parent = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };
        command.process_group(0).stdin(Stdio::null());
        let process = tokio::process::Command::from(command).spawn()?;
        let group = Group(process.id().expect("a new child has an id") as i32);
        let child = Child { process, group, reaper: self.0.clone() };
        child.tell_reaper(group.0);
        Ok(child)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Group(i32);

impl Group {
    pub fn terminate(self) {
        // It may be frozen.
        [Signal::TERM, Signal::CONT].into_iter().for_each(|signal| self.signal(signal));
    }

    pub fn kill(self) {
        self.signal(Signal::KILL);
    }

    fn signal(self, signal: Signal) {
        let _ = Pid::from_raw(self.0).map(|pid| kill_process_group(pid, signal));
    }
}

/// Dropping it kills what is left of its group.
pub struct Child {
    process: tokio::process::Child,
    pub group: Group,
    reaper: Arc<ChildStdin>,
}

impl Child {
    pub async fn wait(mut self) -> ExitStatus {
        self.process.wait().await.expect("it is this process's child")
    }

    fn tell_reaper(&self, number: i32) {
        let _ = (&*self.reaper).write_all(format!("{number}\n").as_bytes());
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.group.kill();
        self.tell_reaper(-self.group.0);
    }
}

/// The reaper. It reads each group's id as it starts, and the id negated as it ends. When its input
/// closes, as after a SIGKILL to its parent, it kills those that are left.
pub fn reap_orphans() {
    let mut groups = BTreeSet::new();
    for number in io::stdin().lines().map_while(|line| line.ok()?.parse::<i32>().ok()) {
        if number > 1 {
            groups.insert(number)
        } else {
            groups.remove(&number.saturating_neg())
        };
    }
    groups.into_iter().for_each(|group| Group(group).kill());
}
