//! What a master needs of whatever starts its servers and workers.

use std::collections::BTreeMap;
use std::pin::Pin;

use gradhive_core::{Exit, Member, Result, Role};

/// A future that a [`Launcher`] returns.
pub type LocalBoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// Starts and watches servers and workers. They outlive it, for the next master to adopt.
pub trait Launcher {
    /// Those that have not been seen to end.
    fn members(&self) -> BTreeMap<Role, Member>;

    /// Starts `role`, and doesn't wait for it.
    fn start(&mut self, role: Role) -> Result<()>;

    /// Hears, again and again, how many servers the model is divided among.
    fn note_servers(&mut self, _in_use: u32) {}

    /// Asks `role` to end.
    fn terminate(&mut self, role: Role);

    /// Ends `role` at once.
    fn kill(&mut self, role: Role);

    /// The next to end. With none left, waits for ever. Safe to cancel.
    fn next_exit(&mut self) -> LocalBoxFuture<'_, Exit>;

    /// Gives them a moment to end by themselves, and then removes them all.
    fn end(&mut self) -> LocalBoxFuture<'_, ()>;
}
