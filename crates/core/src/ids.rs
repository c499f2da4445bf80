//! A type for each kind of id.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

id! {
    /// A minibatch's position in the plan, counted across epochs.
    MinibatchId(u64);
    /// One loading of the servers. Work begun under a lower number is refused.
    Generation(u64);
    /// One grant of a task to a worker.
    LeaseId(u64);
    /// A worker's `--worker-id`.
    WorkerId(u32);
    /// A server's `--ps-id`.
    ServerId(u32);
}
