//! How a slot finds its meeting, or comes to host it.

use std::net::{TcpListener, ToSocketAddrs};
use std::path::Path;

use gradhive_core::{Error, Generation, Result, printable, quoted};
use gradhive_storage::{JobFolder, LeaderLease, store};
use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::offer::{address, everywhere, machine};
use crate::record::{self, Summary};
use crate::request::Request;

/// The way in to a meeting.
#[derive(Clone, Debug)]
pub struct Entry {
    pub(crate) addr: String,
    pub(crate) secret: String,
    /// The host's, if it was found through the folder.
    pub(crate) generation: Option<Generation>,
}

/// A host's notes.
#[derive(Serialize, Deserialize)]
struct Contact {
    generation: Generation,
    addr: String,
    /// If only that machine can reach it.
    confined_to: Option<String>,
    has_tls: bool,
}

impl Request {
    /// Refuses what can't work, and readies the folder.
    pub(crate) fn prepare(&self) -> Result<()> {
        crate::terms::check_request(&self.terms, self.role.as_deref(), self.rank)?;
        match (&self.master_addr, &self.job_dir) {
            (None, None) => Err(Error::input(
                "no meeting place is named; give a --job-dir that all copies share, or --master-addr",
            )),
            (Some(_), _) if self.secret.is_none() => Err(Error::input(
                "--master-addr needs a token; give every copy the same secret in GRADHIVE_TOKEN",
            )),
            (Some(addr), _)
                if addr
                    .rsplit_once(':')
                    .and_then(|(_, port)| port.parse::<u16>().ok())
                    .is_none_or(|port| port == 0) =>
            {
                Err(Error::input(format!("--master-addr {} is not host:port", quoted(addr))))
            }
            (_, folder) => folder.iter().try_for_each(|folder| record::prepare(folder).map(drop)),
        }
    }

    /// Hosts a meeting in the folder, for slots of this process.
    pub fn host_alone(&self) -> Result<(Entry, Host)> {
        self.prepare()?;
        let job_dir = self.job_dir.as_deref().expect("`gradhive run` has a folder");
        let folder = record::meeting_folder(job_dir);
        let lease = claim(&folder)?.ok_or_else(|| {
            Error::input(format!(
                "{} holds a running job; end that one, or choose another --job-dir",
                job_dir.display()
            ))
        })?;
        self.host_in(job_dir, lease, 0)
    }

    /// One look. `None` while a host is on its way.
    pub(crate) fn look(&self, slot: u64) -> Result<Option<(Entry, Option<Host>)>> {
        let (Some(job_dir), None) = (&self.job_dir, &self.master_addr) else {
            return self.look_at_addr(slot).map(Some);
        };
        let folder = record::meeting_folder(job_dir);
        if let Some(lease) = claim(&folder)? {
            return self
                .host_in(job_dir, lease, slot)
                .map(|(entry, host)| Some((entry, Some(host))));
        }
        let (contact, held) = (folder.generations().journal()?, folder.generations().held()?);
        let contact = contact.filter(|contact: &Contact| Some(contact.generation) == held);
        let Some(Contact { generation, addr, confined_to, has_tls }) = contact else {
            return Ok(None);
        };
        if let Some(other) = confined_to.filter(|other| *other != machine()) {
            return Err(Error::input(format!(
                "the meeting is on the loopback address of {}; for several machines, give every copy --interface or --advertise-addr",
                printable(&other)
            )));
        }
        if has_tls != self.network.tls_dir.is_some() {
            return Err(Error::input(
                "some copies have --tls-dir and some don't; give all the same",
            ));
        }
        let secret = self.secret.clone().or(folder.token()?).ok_or_else(|| {
            Error::input(format!("can't read the token in {}; run all copies as one user, or give all the same GRADHIVE_TOKEN", folder.path().display()))
        })?;
        Ok(Some((Entry { addr, secret, generation: Some(generation) }, None)))
    }

    fn host_in(&self, job_dir: &Path, lease: LeaderLease, slot: u64) -> Result<(Entry, Host)> {
        let (network, folder) = (&self.network, record::meeting_folder(job_dir));
        let bound = TcpListener::bind((network.ip, 0))
            .and_then(|listener| Ok((listener.local_addr()?.port(), listener)));
        let (port, listener) = bound.map_err(|e| {
            Error::input(format!("can't listen on {}: {e}; check --interface", network.ip))
        })?;
        let secret = match &self.secret {
            Some(given) => folder.forget_token().map(|()| given.clone())?,
            None => folder.new_token()?,
        };
        let token = network.token(&secret)?;
        remove_stale(&Summary::path(job_dir))?;
        let contact = Contact {
            generation: lease.generation(),
            addr: address(&network.host, port.into()),
            confined_to: network.ip.is_loopback().then(machine),
            has_tls: network.tls_dir.is_some(),
        };
        lease.write_journal(&contact)?;
        let entry = Entry { addr: contact.addr, secret, generation: Some(contact.generation) };
        Ok((entry, Host::start(self, slot, listener, token, Some(lease))?))
    }

    /// Whoever can bind the address hosts.
    fn look_at_addr(&self, slot: u64) -> Result<(Entry, Option<Host>)> {
        let (addr, secret) =
            self.master_addr.clone().zip(self.secret.clone()).expect("`prepare` has seen to both");
        let own = addr
            .to_socket_addrs()
            .into_iter()
            .flatten()
            .filter(|found| TcpListener::bind((found.ip(), 0)).is_ok());
        let listener = own.min_by_key(std::net::SocketAddr::is_ipv6).and_then(|own| {
            match self.network.ip.is_loopback() {
                true => Some(own)
                    .filter(|own| own.ip().is_loopback())
                    .and_then(|own| TcpListener::bind(own).ok()),
                // A machine's name often means loopback to itself alone.
                false => TcpListener::bind((everywhere(own.ip()), own.port())).ok(),
            }
        });
        let is_remote = addr
            .to_socket_addrs()
            .is_ok_and(|mut found| !found.any(|found| found.ip().is_loopback()));
        if is_remote && self.network.ip.is_loopback() {
            return Err(Error::input(format!(
                "--master-addr {addr} is beyond loopback, so say where others reach this copy: give --interface or --advertise-addr"
            )));
        }
        let host = listener.map(|listener| {
            self.job_dir.iter().try_for_each(|job_dir| remove_stale(&Summary::path(job_dir)))?;
            Host::start(self, slot, listener, self.network.token(&secret)?, None)
        });
        Ok((Entry { addr, secret, generation: None }, host.transpose()?))
    }

    /// Whether the host that `entry` leads to has gone from the folder.
    pub(crate) fn is_stale(&self, entry: &Entry) -> Result<bool> {
        let Some((job_dir, generation)) = self.job_dir.as_deref().zip(entry.generation) else {
            return Ok(false);
        };
        Ok(record::meeting_folder(job_dir).generations().held()? != Some(generation))
    }

    /// Writes the summary that a lost host didn't, unless another slot has, or a new meeting has begun.
    pub(crate) fn conclude_for(&self, entry: &Entry, summary: &Summary) {
        let Some(job_dir) = self.job_dir.as_deref() else { return };
        let claim =
            |generation| record::meeting_folder(job_dir).generations().claim_after(generation);
        let lease = entry.generation.map(claim);
        if matches!(lease, Some(Err(_) | Ok(None))) {
            return;
        }
        if store::exists(&Summary::path(job_dir)) == Ok(false) {
            // The slot's own error is the one to report.
            let _ = summary.write(job_dir);
        }
    }
}

/// Removes what an earlier meeting may have left, which would otherwise pass for this one's.
fn remove_stale(path: &Path) -> Result<()> {
    let removed = store::found(store::remove(path));
    removed.map(drop).map_err(|e| Error::failed(format!("can't remove {}: {e}", path.display())))
}

/// `None` if a living process holds the folder, or has just taken it.
pub(crate) fn claim(folder: &JobFolder) -> Result<Option<LeaderLease>> {
    let latest = folder.generations().latest()?;
    if folder.is_running()? { Ok(None) } else { folder.generations().claim_after(latest) }
}
