//! Lets the copies of a program find each other, wait for each other, and pass small values.
//!
//! Under `gradhive run` or `gradhive join`, take [`Rendezvous::current`]. A program that is started
//! in any other way meets its copies with [`Join`].
//!
//! ```
//! use gradhive_rendezvous::{Error, Group, Join};
//!
//! let folder = tempfile::tempdir().unwrap();
//! let copy = || {
//!     let meeting = Join::new(2).job_dir(folder.path()).meet()?;
//!     let rank = meeting.me().rank.unwrap() as u8;
//!     let all = meeting.all_gather(Group::Workers, "squares", &[rank * rank], None)?;
//!     assert_eq!(all, [[0], [1]]);
//!     meeting.finish()
//! };
//! std::thread::scope(|scope| {
//!     let other = scope.spawn(copy);
//!     copy().and(other.join().unwrap())
//! })?;
//! # Ok::<(), Error>(())
//! ```
//!
//! Every call blocks, so none may be made from asynchronous code.

mod attendance;
mod barrier;
mod client;
mod discovery;
mod gloo;
mod host;
mod join;
mod kv_store;
mod lineup;
mod offer;
mod record;
mod request;
mod role_claims;
mod service;
mod session;
mod slot;
mod terms;
mod variables;
mod verdict;

pub use client::{Error, Group, Member, Rendezvous};
pub use join::Join;

/// For gradhive's own programs: nothing here is a stable API.
#[doc(hidden)]
pub mod internal {
    pub use crate::discovery::Entry;
    pub use crate::host::Host;
    pub use crate::offer::{Network, visible_gpus};
    pub use crate::request::{Allotment, Request};
    pub use crate::role_claims::RoleClaims;
    pub use crate::slot::{Briefing, Cue, Slot};
    pub use crate::terms::{check_request, is_ranked, name_of, parse_roles, places, total_slots};
    pub use crate::variables::variables;
}

/// Never 0, which means "not known yet" on the wire.
fn random_id() -> u64 {
    getrandom::u64().expect("the kernel gives random numbers").max(1)
}
