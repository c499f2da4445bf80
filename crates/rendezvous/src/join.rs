//! A program that meets its copies with no `gradhive join` around it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gradhive_rpc::proto::Terms;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use crate::attendance::{Attendance, Outcome};
use crate::client::{Error, Interrupt, Rendezvous, runtime};
use crate::offer::Network;
use crate::request::{Allotment, Request};
use crate::service::LONG_POLL;
use crate::slot::{Briefing, Cue, Slot};
use crate::variables::Pass;

/// How to meet. Each method is the flag of `gradhive join` with that name.
#[derive(Clone, Default)]
#[must_use]
pub struct Join {
    num_workers: u32,
    roles: String,
    job_dir: Option<PathBuf>,
    master_addr: Option<String>,
    role: Option<String>,
    rank: Option<u32>,
    interface: Option<String>,
    advertise_addr: Option<String>,
    tls_dir: Option<PathBuf>,
    allow_plaintext: bool,
    connect_timeout: Option<Duration>,
    silence_timeout: Option<Duration>,
    interrupt: Option<Interrupt>,
}

impl Join {
    /// A meeting of `num_workers` copies.
    pub fn new(num_workers: u32) -> Self {
        Self { num_workers, ..Self::default() }
    }

    /// Adds `count` more copies, of `role`.
    pub fn roles(self, role: &str, count: u32) -> Self {
        Self { roles: format!("{},{role}={count}", self.roles), ..self }
    }

    /// A folder or a URL that all copies share.
    pub fn job_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { job_dir: Some(folder.into()), ..self }
    }

    /// The `host:port` at which one copy is to host. All need the same `GRADHIVE_TOKEN`.
    pub fn master_addr(self, addr: &str) -> Self {
        Self { master_addr: Some(addr.to_owned()), ..self }
    }

    /// This copy's role.
    pub fn role(self, role: &str) -> Self {
        Self { role: Some(role.to_owned()), ..self }
    }

    /// This copy's number.
    pub fn rank(self, rank: u32) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The network interface to use in place of loopback, or `auto`.
    pub fn interface(self, name: &str) -> Self {
        Self { interface: Some(name.to_owned()), ..self }
    }

    /// The name or address at which the others reach this copy.
    pub fn advertise_addr(self, host: &str) -> Self {
        Self { advertise_addr: Some(host.to_owned()), ..self }
    }

    /// Uses mutual TLS, with the files that `gradhive certs` makes.
    pub fn tls_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { tls_dir: Some(folder.into()), ..self }
    }

    /// Goes beyond loopback with no TLS.
    pub fn allow_plaintext(self) -> Self {
        Self { allow_plaintext: true, ..self }
    }

    /// How long to wait for all to arrive. The default is 2 minutes.
    pub fn connect_timeout(self, longest: Duration) -> Self {
        Self { connect_timeout: Some(longest), ..self }
    }

    /// How long to wait for a copy that has gone silent: 2 seconds or more, and 25 by default.
    pub fn silence_timeout(self, longest: Duration) -> Self {
        Self { silence_timeout: Some(longest), ..self }
    }

    /// See [`Rendezvous::interrupted_by`].
    #[doc(hidden)]
    pub fn interrupted_by(self, is_interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { interrupt: Some(Arc::new(is_interrupted)), ..self }
    }

    fn request(self) -> gradhive_core::Result<Request> {
        const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);
        let roles = crate::terms::parse_roles(&self.roles)?;
        Ok(Request {
            job_dir: self.job_dir.map(|folder| {
                gradhive_core::paths::anchored(
                    &std::env::current_dir().unwrap_or_default(),
                    &folder,
                )
            }),
            master_addr: self.master_addr,
            secret: std::env::var("GRADHIVE_TOKEN").ok().filter(|secret| !secret.is_empty()),
            terms: Terms {
                num_workers: self.num_workers,
                roles,
                procs_per_host: 1,
                ..Terms::default()
            },
            role: self.role,
            rank: self.rank,
            allotment: Allotment::default(),
            network: Network::choose(
                self.interface.as_deref(),
                self.advertise_addr.as_deref(),
                self.tls_dir,
                self.allow_plaintext,
            )?,
            connect_timeout: self.connect_timeout.unwrap_or(Duration::from_secs(120)).min(LONGEST),
            silence_timeout: self
                .silence_timeout
                .unwrap_or(Duration::from_secs(25))
                .clamp(4 * LONG_POLL, LONGEST),
        })
    }

    /// Waits until all have arrived. End with [`Rendezvous::finish`]: dropping it fails the job.
    pub fn meet(self) -> Result<Rendezvous, Error> {
        let interrupt = self.interrupt.clone().unwrap_or_else(|| Arc::new(|| false));
        let (request, runtime) = (self.request().map_err(Error::of)?, runtime()?);
        let ((begin, mut begun), (farewell, parting), (end, ended)) =
            (oneshot::channel(), mpsc::channel(1), watch::channel(None));
        let own = request.clone();
        runtime.spawn(async move { end.send_replace(Some(attend(own, begin, parting).await)) });
        let attendance = Attendance { farewell, ended };
        let briefing = loop {
            match runtime.block_on(async { timeout(LONG_POLL, &mut begun).await }) {
                Ok(Ok(briefing)) => break briefing,
                Ok(Err(_)) => {
                    let outcome = runtime.block_on(attendance.outcome());
                    return Err(outcome.map_or_else(Error::of, |()| {
                        Error::of("the job has ended: every worker succeeded")
                    }));
                }
                Err(_) if interrupt() => return Err(Error::of("interrupted")),
                Err(_) => {}
            }
        };
        let pass = Pass::new(&request, &briefing, briefing.own[0]);
        let mut link = Rendezvous::connect(&pass, &briefing.entry.secret, runtime)?;
        (link.attendance, link.interrupt) = (Some(attendance), interrupt);
        Ok(link)
    }
}

/// Keeps the slot for as long as the job lasts.
async fn attend(
    request: Request,
    begin: oneshot::Sender<Briefing>,
    mut parting: mpsc::Receiver<Option<String>>,
) -> Outcome {
    let (mut slot, mut begin, mut running) = (Slot::enter(request, None).await?, Some(begin), None);
    loop {
        tokio::select! {
            Some(failure) = parting.recv(), if running.is_some() => match (running.take(), failure) {
                (Some(copy), None) => slot.report(copy, Some(0), "finished"),
                (Some(copy), Some(why)) => slot.report(copy, None, &why),
                (None, _) => {}
            },
            cue = slot.next() => match cue {
                Cue::Start(briefing) => {
                    running = briefing.own.first().copied();
                    begin.take().map(|begin| begin.send(briefing).is_ok());
                }
                Cue::End(_) => running.take().into_iter().for_each(|copy| slot.report(copy, None, "was still running")),
                Cue::Restart(_) => {}
                Cue::Over(outcome) => {
                    slot.leave().await;
                    return outcome;
                }
            }
        }
    }
}

impl Rendezvous {
    /// Says that this copy is done, waits for the others, and gives the job's outcome. Under
    /// `gradhive run` or `gradhive join` it does nothing, since the exit status says that.
    pub fn finish(self) -> Result<(), Error> {
        self.part(None)
    }

    /// The same, for a copy that has failed if there is a `failure`. Only the first call counts.
    #[doc(hidden)]
    pub fn part(&self, failure: Option<String>) -> Result<(), Error> {
        let Some(attendance) = &self.attendance else { return Ok(()) };
        self.check_process()?;
        let _ = attendance.farewell.try_send(failure);
        loop {
            match self.runtime.block_on(async { timeout(LONG_POLL, attendance.outcome()).await }) {
                Ok(outcome) => return outcome.map_err(Error::of),
                Err(_) if (self.interrupt)() => return Err(Error::of("interrupted")),
                Err(_) => {}
            }
        }
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            // Its drop would wait for threads that a fork doesn't copy.
            std::mem::forget(self.runtime.clone());
        } else if let Some(attendance) = &self.attendance {
            let _ = attendance.farewell.try_send(Some("left without finishing".to_owned()));
            let start = std::time::Instant::now();
            while attendance.ended.borrow().is_none() && start.elapsed() < 6 * LONG_POLL {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }
}
