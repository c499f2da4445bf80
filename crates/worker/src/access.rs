//! How a worker reaches the servers, and what it makes of not reaching them.

use std::net::SocketAddr;
use std::time::Duration;

use gradhive_core::{Error, Placement, Result};
use gradhive_rpc::{CallError, MasterClient, Peer, Servers, Token};
use tonic::Code;

/// Why a piece of work was not finished.
#[derive(Debug)]
pub(crate) enum Halt {
    /// The job has moved on to another generation.
    Superseded,
    /// Other workers may well fare better.
    Call(CallError),
    /// This worker's GPU no longer works, and only a new process can have one that does.
    Device(Error),
    /// It would happen to any worker, so it fails the job.
    Fault(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

impl From<CallError> for Halt {
    fn from(error: CallError) -> Self {
        Self::Call(error)
    }
}

#[derive(Clone)]
pub(crate) struct ServerAccess {
    /// `--ps-addrs`: used in place of the master's list.
    pub addrs: Vec<String>,
    pub master: Peer<MasterClient>,
    pub token: Token,
    pub silence: Duration,
}

impl ServerAccess {
    pub(crate) fn connect(&self, placement: &Placement) -> Result<Servers> {
        let (given, count) = (self.addrs.len(), placement.holders().count());
        if given != 0 && given != count {
            return Err(Error::input(format!(
                "--ps-addrs has {given} servers, but the job has {count}"
            )));
        }
        let mut placement = placement.clone();
        let holders = placement.shards.iter_mut().flat_map(|shard| &mut shard.copies);
        for (place, holder) in holders.enumerate() {
            holder.addr =
                self.addrs.get(place).cloned().unwrap_or_else(|| self.reachable(&holder.addr));
        }
        // Twice as long as the master waits, so that a lost server is the master's to deal with.
        Ok(Servers::new(&placement, &self.token, self.silence)?.retried_for(2 * self.silence))
    }

    /// The same, for pushes. A worker that holds a copy of the model must outlast a lost master, so it
    /// never gives up on a push. Its replica decides when another worker is out of reach.
    pub(crate) fn connect_to_push(&self, placement: &Placement) -> Result<Servers> {
        const FOR_GOOD: Duration = Duration::from_secs(365 * 86_400);
        let servers = self.connect(placement)?;
        Ok(if placement.is_on_workers() { servers.retried_for(FOR_GOOD) } else { servers })
    }

    /// How long after `error` the master may take to begin a generation.
    pub(crate) fn grace(&self, error: &CallError) -> Duration {
        match error.code() {
            None | Some(Code::InvalidArgument) => Duration::from_secs(1),
            Some(Code::OutOfRange) if !self.addrs.is_empty() => Duration::from_secs(1),
            Some(_) => 2 * self.silence,
        }
    }

    /// A server that listens on every address of the master's machine is reached as the master is.
    fn reachable(&self, addr: &str) -> String {
        let everywhere = addr.parse::<SocketAddr>().ok().filter(|addr| addr.ip().is_unspecified());
        match everywhere.zip(self.master.addr().rsplit_once(':')) {
            Some((server, (host, _))) => format!("{host}:{}", server.port()),
            None => addr.to_owned(),
        }
    }
}
