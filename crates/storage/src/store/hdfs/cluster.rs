//! Makes calls to one HDFS cluster, repeats those that may yet work, and words their errors.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hdfs_native::{Client, ClientBuilder, HdfsError};
use parking_lot::Mutex;

use super::config::Config;
use crate::store::runtime::{self, Pending};
use crate::store::{Fault, is_transient};

/// Long enough for a standby NameNode to take over.
const RETRY_TIME: Duration = Duration::from_secs(60);
/// Until the cluster has answered once, a failure is likelier a wrong address than an outage.
const FIRST_RETRY_TIME: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The library waits for a NameNode's reply without end.
const REPLY_TIME: Duration = Duration::from_secs(30);
/// A call that moves data gets more time, enough for it to go at this speed.
const LEAST_BYTES_PER_S: usize = 100_000;

/// One cluster's client, which is kept so that its connections are reused.
#[derive(Debug)]
pub(super) struct Cluster {
    /// A name service, or `HOST:PORT`.
    namenode: String,
    settings: BTreeMap<String, String>,
    /// The permissions that the cluster's umask leaves.
    pub allowed_mode: u32,
    has_answered: AtomicBool,
    client: Mutex<Option<Client>>,
}

impl Cluster {
    /// The one that `hdfs://NAME/` is in.
    pub(super) fn named(name: &str) -> io::Result<Arc<Self>> {
        static CLUSTERS: Mutex<BTreeMap<String, Arc<Cluster>>> = Mutex::new(BTreeMap::new());
        let mut clusters = CLUSTERS.lock();
        if let Some(known) = clusters.get(name) {
            return Ok(known.clone());
        }
        let config = Config::load()?;
        let (namenode, allowed_mode) = (config.namenode(name)?, config.allowed_mode()?);
        let mut settings = config.into_pairs();
        let own = [
            // The library only goes round the NameNodes. Waiting is left to `with_retries`.
            ("failover.max.attempts".to_owned(), "5"),
            ("failover.sleep.base.millis".to_owned(), "1"),
            // So that a new client may begin with another NameNode than one that is frozen.
            (format!("failover.random.order.{namenode}"), "true"),
            // Within `REPLY_TIME`, so that a read has time to try another DataNode.
            ("socket-timeout".to_owned(), "10000"),
        ];
        settings.extend(own.map(|(key, value)| (format!("dfs.client.{key}"), value.to_owned())));
        let (has_answered, client) = Default::default();
        let new = Arc::new(Self { namenode, settings, allowed_mode, has_answered, client });
        clusters.insert(name.to_owned(), new.clone());
        Ok(new)
    }

    pub(super) fn client(&self) -> io::Result<Client> {
        let mut kept = self.client.lock();
        if let Some(client) = &*kept {
            return Ok(client.clone());
        }
        let builder = ClientBuilder::new()
            .with_url(format!("hdfs://{}", self.namenode))
            .with_config(self.settings.clone())
            .with_io_runtime(runtime::handle()?.clone());
        let client = builder.build().map_err(|error| {
            io::Error::other(format!("{error}; check the URL, and the files in HADOOP_CONF_DIR"))
        })?;
        Ok(kept.insert(client).clone())
    }

    /// Makes one try at a call that moves about `bytes` of data.
    pub(super) fn call_once<T: Send + 'static>(
        &self,
        bytes: usize,
        call: impl Future<Output = hdfs_native::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        let limit = REPLY_TIME + Duration::from_secs((bytes / LEAST_BYTES_PER_S) as u64);
        let timed = Pending::start(async move { tokio::time::timeout(limit, call).await });
        let Ok(outcome) = timed.wait()? else {
            *self.client.lock() = None;
            return Err(self.unreachable(&format!("no reply in {} s", limit.as_secs())));
        };
        let outcome = outcome.map_err(|error| self.as_file_error(error));
        let is_answer = outcome.as_ref().map_or_else(|error| !is_transient(error), |_| true);
        self.has_answered.fetch_or(is_answer, Relaxed);
        outcome
    }

    /// Repeats `attempt` for a while, if it fails for a reason that may pass.
    pub(super) fn with_retries<T>(
        &self,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let outcome = attempt();
            let limit = if self.has_answered.load(Relaxed) { RETRY_TIME } else { FIRST_RETRY_TIME };
            if !outcome.as_ref().is_err_and(is_transient) || start.elapsed() > limit {
                return outcome;
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    fn unreachable(&self, why: &str) -> io::Error {
        let namenode = &self.namenode;
        Fault::transient(match self.has_answered.load(Relaxed) {
            true => format!(
                "HDFS at {namenode} doesn't answer ({why}); run the same command again once its NameNode and DataNodes do"
            ),
            false => format!(
                "the NameNode at {namenode} doesn't answer ({why}); check that it runs, and HADOOP_CONF_DIR. A path in the default cluster has three slashes, as in hdfs:///PATH"
            ),
        })
    }

    /// Gives the library's errors those of files, so that callers need not tell the two apart.
    fn as_file_error(&self, error: HdfsError) -> io::Error {
        use HdfsError::*;
        match error {
            FileNotFound(_) => absent(),
            AlreadyExists(_) => io::Error::new(ErrorKind::AlreadyExists, "it exists already"),
            IOError(cause) => self.unreachable(&cause.to_string()),
            RPCError(class, said) | FatalRPCError(class, said) => from_java(&class, &said),
            DataTransferError(_) | BlocksNotFound(_) | ChecksumError | ErasureCodingError(_) => {
                lacks_datanodes(&error.to_string())
            }
            SASLError(_) | GSSAPIError(..) | NoSASLMechanism => io::Error::new(
                ErrorKind::PermissionDenied,
                format!(
                    "HDFS doesn't accept this user ({error}); run kinit, and check HADOOP_CONF_DIR"
                ),
            ),
            OperationFailed(_) | InternalError(_) | InvalidRPCResponse(_) => {
                self.unreachable(&error.to_string())
            }
            _ => io::Error::other(error.to_string()),
        }
    }
}

pub(super) fn absent() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "there is no such file in HDFS")
}

fn lacks_datanodes(why: &str) -> io::Error {
    Fault::transient(format!(
        "its DataNodes are lost or out of reach ({why}); check `hdfs dfsadmin -report`, and run the same command again"
    ))
}

/// An exception that the NameNode threw. A stack trace follows the first line of what it `said`.
/// Hadoop uses one class for several causes, which only that line tells apart.
fn from_java(class: &str, said: &str) -> io::Error {
    let why = gradhive_core::printable(said.lines().next().unwrap_or(class));
    match class.rsplit(['.', '$']).next().unwrap_or(class) {
        "FileNotFoundException" => absent(),
        // A path below a file is denied, since a file can't be entered.
        name if name == "ParentNotDirectoryException" || why.contains("is not a directory") => {
            io::Error::new(ErrorKind::NotADirectory, why.to_string())
        }
        "AccessControlException" | "AuthorizationException" | "InvalidToken" => io::Error::new(
            ErrorKind::PermissionDenied,
            format!(
                "HDFS denies access ({why}); check the path's rights, and HADOOP_USER_NAME or kinit"
            ),
        ),
        "DSQuotaExceededException" | "NSQuotaExceededException" => {
            io::Error::new(ErrorKind::QuotaExceeded, why.to_string())
        }
        "StandbyException" => Fault::transient(
            "the NameNode is a standby; in the URL give its name service, which finds the active one, and check that there is one",
        ),
        "SafeModeException" | "RetriableException" => Fault::transient(format!(
            "the NameNode isn't ready ({why}); run the same command again once it is"
        )),
        "IOException" if why.contains("datanode") => lacks_datanodes(&why),
        "IOException" | "NotReplicatedYetException" | "LeaseExpiredException" => {
            Fault::transient(format!("HDFS failed ({why}); run the same command again"))
        }
        _ => io::Error::other(format!("HDFS refuses it: {why}")),
    }
}
