//! A proxy in front of each listening process, which delays, drops or cuts connections on demand.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::Role;
use gradhive_storage::JobFolder;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::sockets;

/// What happens to a process's connections, in either direction. The worst comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    Delay(Duration),
    Drop,
    Cut,
}

/// The connections that a fault is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Victim {
    /// All of one process's.
    Process(Role),
    /// Those between two, whichever of them calls.
    Link(Role, Role),
}

impl Victim {
    pub(crate) fn link(one: Role, other: Role) -> Self {
        Self::Link(one.min(other), one.max(other))
    }
}

pub(crate) struct Network {
    folder: JobFolder,
    faults: watch::Sender<BTreeMap<Victim, Fault>>,
    /// The faults that a connection has met.
    met: Mutex<BTreeSet<Victim>>,
    /// Each process's id, and its port once that has been looked up.
    processes: Mutex<BTreeMap<Role, (u32, Option<u16>)>>,
}

/// Stops taking connections when dropped.
pub(crate) struct Proxy {
    pub addr: SocketAddr,
    accepting: JoinHandle<()>,
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

impl Network {
    pub(crate) fn new(folder: JobFolder) -> Self {
        Self {
            folder,
            faults: Default::default(),
            met: Default::default(),
            processes: Default::default(),
        }
    }

    pub(crate) fn set(&self, victim: Victim, fault: Option<Fault>) {
        self.met.lock().remove(&victim);
        self.faults.send_modify(|faults| {
            faults.remove(&victim);
            faults.extend(fault.map(|fault| (victim, fault)));
        });
    }

    /// Whether the fault that was last set on `victim` has met a connection.
    pub(crate) fn has_met(&self, victim: Victim) -> bool {
        self.met.lock().contains(&victim)
    }

    pub(crate) fn note_started(&self, role: Role, pid: u32) {
        self.processes.lock().insert(role, (pid, None));
    }

    pub(crate) fn note_ended(&self, role: Role) {
        self.processes.lock().remove(&role);
    }

    /// Listens on a free port, for whichever process is `target`. Must be called inside a runtime.
    pub(crate) fn proxy(self: &Arc<Self>, target: Role) -> std::io::Result<Proxy> {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (addr, listener, network) =
            (listener.local_addr()?, TcpListener::from_std(listener)?, self.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((caller, from)) = listener.accept().await {
                tokio::spawn(network.clone().carry(caller, from.port(), target));
            }
        });
        Ok(Proxy { addr, accepting })
    }

    fn port_of(&self, role: Role) -> Option<u16> {
        let mut processes = self.processes.lock();
        let (pid, port) = processes.get_mut(&role)?;
        *port = port.or_else(|| match role {
            // It listens for HTTP too.
            Role::Master => {
                // After a failed look this connection is closed, and the next one looks again.
                let contact = self.folder.contact().ok()?.filter(|contact| contact.pid == *pid)?;
                Some(contact.addr.parse::<SocketAddr>().ok()?.port())
            }
            _ => sockets::listening_port(*pid),
        });
        *port
    }

    /// The fault of the connection from port `from` to `target`.
    fn fault_of(&self, faults: &BTreeMap<Victim, Fault>, from: u16, target: Role) -> Option<Fault> {
        let is_caller = |role: &Role| {
            self.processes.lock().get(role).is_some_and(|&(pid, _)| sockets::calls_from(pid, from))
        };
        let applies = |victim: &Victim| match victim {
            Victim::Process(role) => *role == target || is_caller(role),
            Victim::Link(one, other) => {
                (*one == target && is_caller(other)) || (*other == target && is_caller(one))
            }
        };
        let met = faults.iter().filter(|(victim, _)| applies(victim));
        met.inspect(|(victim, _)| _ = self.met.lock().insert(**victim))
            .map(|(_, &fault)| fault)
            .max()
    }

    async fn carry(self: Arc<Self>, mut caller: TcpStream, from: u16, target: Role) -> Option<()> {
        let mut callee =
            TcpStream::connect((Ipv4Addr::LOCALHOST, self.port_of(target)?)).await.ok()?;
        [&caller, &callee].iter().try_for_each(|stream| stream.set_nodelay(true)).ok()?;
        let (mut faults, delay) = (self.faults.subscribe(), Mutex::new(Duration::ZERO));
        let broken = async {
            loop {
                let current = faults.borrow_and_update().clone();
                *delay.lock() = match self.fault_of(&current, from, target) {
                    None => Duration::ZERO,
                    Some(Fault::Delay(delay)) => delay,
                    Some(fault) => return Some(fault),
                };
                faults.changed().await.ok()?;
            }
        };
        let ((from_caller, to_caller), (from_callee, to_callee)) = (caller.split(), callee.split());
        let fault = tokio::select! {
            biased;
            fault = broken => fault?,
            _ = pump(from_caller, to_callee, &delay) => return None,
            _ = pump(from_callee, to_caller, &delay) => return None,
        };
        if fault == Fault::Drop {
            // For good, as when a router has forgotten it: each end must find that out by itself.
            let swallow = async |stream: &mut TcpStream| {
                tokio::io::copy(stream, &mut tokio::io::sink()).await
            };
            let _ = tokio::join!(swallow(&mut caller), swallow(&mut callee));
        }
        None
    }
}

async fn pump(
    mut source: ReadHalf<'_>,
    mut sink: WriteHalf<'_>,
    delay: &Mutex<Duration>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 18];
    while let count @ 1.. = source.read(&mut buffer).await? {
        let delay = *delay.lock();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        sink.write_all(&buffer[..count]).await?;
    }
    Ok(())
}
