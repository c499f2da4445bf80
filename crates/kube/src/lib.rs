//! Runs a job's roles as Kubernetes pods: the manifests, the master's pods, and a job seen from outside.
//!
//! Internal to gradhive: nothing here is a stable API.

mod api;
mod condition;
mod copies;
mod flags;
mod inside;
mod ledger;
mod manifests;
mod names;
mod outside;
mod pods;
mod secret;
mod spec;
mod submit;
mod template;
mod tunnel;

pub use copies::{Copies, CopiesState, CopyPod};
pub use inside::{MasterPod, TerminationMessage, event_of, print_event, write_termination_message};
pub use manifests::Manifests;
pub use names::JobName;
pub use outside::{ClusterJob, JobPod, Phase, Snapshot};
pub use spec::MASTER_TIMEOUT;
pub use submit::Submission;
pub use tunnel::Tunnel;
