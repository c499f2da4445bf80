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
    pub network: Network,
    pub connect_timeout: Duration,
    pub silence_timeout: Duration,
}
