//! How a worker reaches the servers, and what it makes of not reaching them.

use std::time::Duration;

use gradhive_core::{Error, Placement, Result};
use gradhive_rpc::{CallError, MasterClient, Peer, Servers, Token, reachable};
use tonic::Code;

/// Why a piece of work was not finished.
#[derive(Debug)]
pub(crate) enum Halt {
    /// The job has moved on to another generation, or past the lease in hand.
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
        // A job has as many shards as servers.
        let (given, count) = (self.addrs.len(), placement.shards.len());
        if given != 0 && given != count {
            return Err(Error::input(format!(
                "--ps-addrs has {given} servers, but the job has {count}"
            )));
        }
        let mut placement = placement.clone();
        for holder in placement.shards.iter_mut().flat_map(|shard| &mut shard.copies) {
            let given = self.addrs.get(holder.role.parts().1 as usize).cloned();
            holder.addr = given.unwrap_or_else(|| reachable(&holder.addr, &self.master.addr()));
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
}
