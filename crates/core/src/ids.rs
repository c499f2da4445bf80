//! A type for each kind of id.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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
    /// Claimed by each new master and each loading of the servers. Work begun under a lower
    /// number is refused.
    Generation(u64);
    /// One grant of a task to a worker.
    LeaseId(u64);
    /// A worker's `--worker-id`.
    WorkerId(u32);
    /// A server's `--ps-id`.
    ServerId(u32);
    /// A shard's place in the model's order.
    ShardId(u32);
}

/// One of a job's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Role {
    /// The master.
    Master,
    /// The server with this `--ps-id`.
    Server(u32),
    /// The worker with this `--worker-id`.
    Worker(u32),
}

impl Role {
    /// `master`, `ps` or `worker`, and the id.
    #[doc(hidden)]
    pub fn parts(self) -> (&'static str, u32) {
        match self {
            Self::Master => ("master", 0),
            Self::Server(id) => ("ps", id),
            Self::Worker(id) => ("worker", id),
        }
    }

    /// The inverse of [`Self::parts`].
    pub fn from_parts(kind: &str, id: u32) -> Option<Self> {
        let all = [Self::Master, Self::Server(id), Self::Worker(id)];
        all.into_iter().find(|role| role.parts() == (kind, id))
    }

    /// The name of its log, which is one word.
    #[doc(hidden)]
    pub fn name(self) -> String {
        match self.parts() {
            ("master", _) => "master".to_owned(),
            (kind, id) => format!("{kind}-{id}"),
        }
    }

    /// The reverse of [`Self::name`].
    #[doc(hidden)]
    pub fn from_name(name: &str) -> Option<Self> {
        match name.split_once('-') {
            None => (name == "master").then_some(Self::Master),
            Some(("ps", id)) => id.parse().ok().map(Self::Server),
            Some(("worker", id)) => id.parse().ok().map(Self::Worker),
            Some(_) => None,
        }
    }
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.parts() {
            ("master", _) => f.write_str("the master"),
            (kind, id) => write!(f, "{kind} {id}"),
        }
    }
}
