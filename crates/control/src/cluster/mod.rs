//! The job's processes: which are alive, which task each worker has, and which to start or end.

mod capacity;
mod membership;
mod pings;
mod reconciler;
mod scheduler;
mod servers;

pub(crate) use membership::{Counts, Departure, Loss, Membership, WorkerInfo};
pub(crate) use pings::Pinger;
pub(crate) use reconciler::{ExitEffect, Reconciler, View};
pub(crate) use scheduler::Policy;
