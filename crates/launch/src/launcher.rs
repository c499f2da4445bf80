//! What a master needs of whatever starts its servers and workers.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::Duration;

use gradhive_core::{Result, Role};

/// A registry, or rights that were granted just now, may fail for this long and then work.
pub const BROKEN_PATIENCE: Duration = Duration::from_secs(20);

/// A future that a [`Launcher`] returns.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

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

/// Starts and watches servers and workers. They outlive it, for the next master to adopt.
pub trait Launcher {
    /// Those that have not been seen to end.
    fn members(&self) -> BTreeMap<Role, Member>;

    /// Starts `role`, and doesn't wait for it.
    fn start(&mut self, role: Role) -> Result<()>;

    /// Asks `role` to end.
    fn terminate(&mut self, role: Role);

    /// Ends `role` at once.
    fn kill(&mut self, role: Role);

    /// The next to end. With none left, waits for ever. Safe to cancel.
    fn next_exit(&mut self) -> Pending<'_, Exit>;

    /// Gives them a moment to end by themselves, and then removes them all.
    fn end(&mut self) -> Pending<'_, ()>;
}
