//! How a worker reaches the servers, and what it makes of not reaching them.

use std::net::SocketAddr;
use std::time::Duration;

use gradhive_core::{Error, Generation, Result};
use gradhive_rpc::{CallError, MasterClient, Peer, Servers, Token};
use tonic::Code;

/// Why a piece of work was not finished.
#[derive(Debug)]
pub(crate) enum Halt {
    /// The job has moved on to another generation.
    Superseded,
    /// Other workers may well fare better.
    Call(CallError),
    /// It would happen to any worker, so it fails the job.
    Fault(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

#[derive(Clone)]
pub(crate) struct ServerAccess {
    /// `--ps-addrs`: used in place of the master's list.
    pub addrs: Vec<String>,
    pub master: Peer<MasterClient>,
    pub token: Token,
    pub silence: Duration,
    /// Whether the other workers' replicas stand in for servers.
    pub is_allreduce: bool,
}

impl ServerAccess {
    pub(crate) fn connect(&self, addrs: &[String], generation: Generation) -> Result<Servers> {
        let (given, count) = (self.addrs.len(), addrs.len());
        if given != 0 && given != count {
            return Err(Error::input(format!(
                "--ps-addrs has {given} servers, but the job has {count}"
            )));
        }
        let reachable: Vec<String> = addrs.iter().map(|addr| self.reachable(addr)).collect();
        let connect = if self.is_allreduce { Servers::replicas } else { Servers::new };
        let servers = connect(
            if given == 0 { &reachable } else { &self.addrs },
            generation,
            &self.token,
            self.silence,
        )?;
        // Twice the master's patience, so that a lost server is the master's to deal with.
        Ok(servers.renewed(generation, 2 * self.silence))
    }

    /// The same, for pushes. A worker with a replica must outlast a lost master, so it is the
    /// replica that decides when another is out of reach.
    pub(crate) fn connect_to_push(
        &self,
        addrs: &[String],
        generation: Generation,
    ) -> Result<Servers> {
        const FOR_GOOD: Duration = Duration::from_secs(365 * 86_400);
        let servers = self.connect(addrs, generation)?;
        Ok(if self.is_allreduce { servers.renewed(generation, FOR_GOOD) } else { servers })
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
