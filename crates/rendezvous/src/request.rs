//! What a slot asks for when it joins a meeting.

use std::path::PathBuf;
use std::time::Duration;

use gradhive_rpc::proto::Terms;

use crate::offer::Network;

/// What a slot wants of a meeting.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Request {
    /// Where they meet, unless there is a `master_addr`, and where the summary goes.
    pub job_dir: Option<PathBuf>,
    pub master_addr: Option<String>,
    /// `GRADHIVE_TOKEN`.
    pub secret: Option<String>,
    pub terms: Terms,
    pub role: Option<String>,
    pub rank: Option<u32>,
    pub allotment: Allotment,
    pub network: Network,
    pub connect_timeout: Duration,
    pub silence_timeout: Duration,
}

/// The part of its machine that a scheduler has set aside for a slot.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allotment {
    /// The cores that its copies share.
    pub cores: Option<u32>,
    /// The number of its task, if that sees only its own GPUs. They are numbered from 0, and a script
    /// picks one by its local rank. So such a slot gets a machine name of its own, which makes its
    /// local ranks start from 0.
    pub task_with_own_gpus: Option<u32>,
}
