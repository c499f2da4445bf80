//! What a launcher says of the servers and workers that it has started.

use std::time::Duration;

use crate::Role;

/// How long a process may stay [`Stage::Broken`] before a job that has yet to begin gives up. A
/// registry, or rights that were granted just now, may fail for this long and then work.
pub const BROKEN_TIMEOUT: Duration = Duration::from_secs(20);

/// How far a process is on its way to running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// No machine has taken it yet. With a hindrance, none has room.
    #[default]
    Unplaced,
    /// A machine has taken it.
    Starting,
    /// Its machine is fetching its program, which may rightly take long.
    Pulling,
    /// It won't start unless someone mends what hinders it.
    Broken,
    /// Its program has started.
    Running,
}

/// A process that was started, and has not been seen to end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// Whether it runs yet.
    pub stage: Stage,
    /// 0 unless it is on this machine.
    pub pid: u32,
    /// The machine that has taken it, if the launcher has several.
    pub node: Option<String>,
    /// What keeps it from running, and the remedy: a sentence with the process as its subject.
    pub hindrance: Option<String>,
}

/// A process that ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    /// What it did.
    pub role: Role,
    /// Its own exit status, if it chose one or crashed, and that is known.
    pub code: Option<i32>,
    /// Whether it was asked to end.
    pub preempted: bool,
    /// Who ended, how, and where its log is.
    pub description: String,
}
