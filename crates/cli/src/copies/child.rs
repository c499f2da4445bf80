//! Processes that never outlive this one, nor does the rest of their process groups.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gradhive_core::{Error, Result};
use rustix::process::{
    Pid, Signal, kill_process_group, set_parent_process_death_signal, test_kill_process_group,
};
use tokio::time::{sleep, timeout};

const POLL: Duration = Duration::from_millis(20);
/// For what a command leaves behind, such as a `tee`, to end by itself.
const STRAGGLER_GRACE: Duration = Duration::from_secs(1);

/// Starts children, each in a group of its own, and tells a reaper of them.
pub struct Nursery {
    to_reaper: Arc<ChildStdin>,
    reaper: RefCell<std::process::Child>,
}

impl Nursery {
    pub fn new() -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("gradhive").arg("reap").process_group(0);
        let reaper =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let mut reaper =
            reaper.map_err(|e| Error::failed(format!("can't start a process: {e}")))?;
        Ok(Self {
            to_reaper: reaper.stdin.take().expect("it is piped").into(),
            reaper: reaper.into(),
        })
    }

    /// Whether SIGTERM was sent to every process below this one, as Slurm and systemd do. Nobody has a
    /// reason to send it to the reaper alone.
    pub fn were_all_signalled(&self) -> bool {
        let status = self.reaper.borrow_mut().try_wait().ok().flatten();
        status.and_then(|status| status.signal()) == Some(Signal::TERM.as_raw())
    }

    /// Call it on the main thread, whose end the child doesn't outlive.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let die_with_parent = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };
        command.process_group(0).stdin(Stdio::null());
        let process = tokio::process::Command::from(command).spawn()?;
        let group = Group::new(process.id().expect("a new child has an id") as i32);
        let child = Child { process, group, reaper: self.to_reaper.clone() };
        child.tell_reaper(child.group.id);
        Ok(child)
    }
}

#[derive(Clone, Debug)]
pub struct Group {
    id: i32,
    was_terminated: Arc<AtomicBool>,
}

impl Group {
    fn new(id: i32) -> Self {
        Self { id, was_terminated: Arc::default() }
    }

    /// Only once, since programs take a second SIGTERM as an order to skip their checkpoint.
    pub fn terminate(&self) {
        if !self.was_terminated.swap(true, Relaxed) {
            // It may be frozen.
            [Signal::TERM, Signal::CONT].into_iter().for_each(|signal| self.signal(signal));
        }
    }

    /// It has had its SIGTERM from elsewhere.
    pub fn note_terminated(&self) {
        self.was_terminated.store(true, Relaxed);
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    fn signal(&self, signal: Signal) {
        let _ = Pid::from_raw(self.id).map(|pid| kill_process_group(pid, signal));
    }

    /// Zombies don't count: in a container, nothing may collect them.
    fn is_alive(&self) -> bool {
        let is_member = |process: fs::DirEntry| {
            let stat = fs::read(process.path().join("stat")).ok()?;
            let stat = String::from_utf8_lossy(&stat);
            let mut fields = stat.rsplit_once(") ")?.1.split(' ');
            Some(fields.next()? != "Z" && fields.nth(1)?.parse() == Ok(self.id))
        };
        Pid::from_raw(self.id).is_some_and(|pid| test_kill_process_group(pid).is_ok())
            // The group exists, so it is alive unless a look shows that it has only zombies.
            && fs::read_dir("/proc").map_or(true, |mut processes| {
                processes.any(|entry| entry.map_or(true, |entry| is_member(entry) == Some(true)))
            })
    }

    async fn emptied(&self) {
        while self.is_alive() {
            sleep(POLL).await;
        }
    }
}

/// Dropping it kills what is left of its group.
pub struct Child {
    process: tokio::process::Child,
    pub group: Group,
    reaper: Arc<ChildStdin>,
}

impl Child {
    /// After a SIGTERM it waits for the whole group: a shell dies at once, while its trainer saves.
    pub async fn wait(&mut self) -> ExitStatus {
        let status = self.process.wait().await.expect("it is this process's child");
        if self.group.was_terminated.load(Relaxed) {
            self.group.emptied().await;
        }
        status
    }

    /// Ends what an exited child has left in its group.
    pub async fn retire(self, stop_timeout: Duration) {
        if timeout(STRAGGLER_GRACE, self.group.emptied()).await.is_err() {
            self.group.terminate();
            let _ = timeout(stop_timeout, self.group.emptied()).await;
        }
    }

    fn tell_reaper(&self, number: i32) {
        let _ = (&*self.reaper).write_all(format!("{number}\n").as_bytes());
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.group.kill();
        self.tell_reaper(-self.group.id);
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
    groups.into_iter().for_each(|group| Group::new(group).kill());
}
