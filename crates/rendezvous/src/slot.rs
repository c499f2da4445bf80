//! A slot's side of a meeting: it applies, shows that it lives, and learns what to do next.

use std::io::ErrorKind::ConnectionRefused;
use std::time::{Duration, Instant};

use gradhive_core::settings::Span;
use gradhive_core::{Error, Result, printable};
use gradhive_rpc::proto::{
    Application, AttendRequest, AttendResponse, Cluster, Ending, Stage, Verdict,
};
use gradhive_rpc::{CallError, Peer, RendezvousClient};
use tokio::time::{sleep, timeout};
use tonic::Code;

use crate::discovery::Entry;
use crate::host::Host;
use crate::offer::{Port, machine, visible_gpus};
use crate::record::Summary;
use crate::request::Request;
use crate::service::LONG_POLL;
use crate::verdict::outcome;

/// Of one call.
const DEADLINE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(10);

/// All that a slot needs to start its copies.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Briefing {
    pub cluster: Cluster,
    /// Its copies' places in the cluster.
    pub own: Vec<u32>,
    pub attempt: u32,
    pub(crate) meeting: u64,
    pub(crate) entry: Entry,
}

/// What a slot is to do.
#[derive(Debug)]
pub enum Cue {
    /// Start these copies.
    Start(Briefing),
    /// End those that run, and report each. True if the workers have succeeded.
    End(bool),
    /// Another attempt follows, for this cause.
    Restart(String),
    /// Nothing: this is how the job ended.
    Over(Result<()>),
}

/// One place at a meeting.
pub struct Slot {
    request: Request,
    entry: Entry,
    peer: Peer<RendezvousClient>,
    host: Option<Host>,
    /// What it says in every call.
    state: AttendRequest,
    /// Its latest answer, and whether that has been acted on.
    heard: (AttendResponse, bool),
    _ports: Vec<Port>,
    began: Instant,
}

impl Slot {
    /// Gets a place at the meeting that `known` leads to, or else finds or hosts one.
    pub async fn enter(request: Request, known: Option<Entry>) -> Result<Self> {
        known.is_none().then(|| request.prepare()).transpose()?;
        let (began, (application, ports)) = (Instant::now(), apply(&request)?);
        let state = AttendRequest {
            slot: crate::random_id(),
            application: Some(application),
            ..Default::default()
        };
        let (mut trouble, mut pause) = ("its host has not said where it listens".to_owned(), PAUSE);
        let mut found = known.clone().map(|entry| (entry, None));
        while began.elapsed() < request.connect_timeout {
            if known.is_none() && found.as_ref().is_none_or(|(_, host)| host.is_none()) {
                found = request.look(state.slot)?;
            }
            if let Some((entry, host)) = &mut found {
                let peer = Peer::rendezvous(
                    &entry.addr,
                    &request.network.token(&entry.secret)?,
                    request.silence_timeout,
                )?;
                let peer = peer.retried_for(Duration::ZERO);
                match call(&peer, &state).await {
                    Ok(answer) => {
                        let (entry, host, state) = (
                            entry.clone(),
                            host.take(),
                            AttendRequest { meeting: answer.meeting, ..state },
                        );
                        return Ok(Self {
                            request,
                            entry,
                            peer,
                            host,
                            state,
                            heard: (answer, false),
                            _ports: ports,
                            began,
                        });
                    }
                    Err(error)
                        if matches!(error.code(), None | Some(Code::Aborted))
                            || request.is_stale(entry)? =>
                    {
                        trouble = match error {
                            CallError::Unreachable { cause, .. } => {
                                format!("{} doesn't answer ({cause})", entry.addr)
                            }
                            refusal => refusal.to_string(),
                        };
                    }
                    Err(refusal) => return Err(refusal.into()),
                }
            }
            sleep(pause).await;
            pause = (2 * pause).min(LONG_POLL / 2);
        }
        Err(Error::failed(format!(
            "found no meeting in {}: {trouble}; check that a copy runs at that address, and that all have the same --tls-dir",
            Span(request.connect_timeout)
        )))
    }

    /// Tells the meeting that one of its copies has ended.
    pub fn report(&mut self, copy: u32, exit_code: Option<i32>, outcome: &str) {
        self.state.endings.push(Ending { copy, exit_code, outcome: outcome.to_owned() });
    }

    /// Ends the whole job, with no restart.
    pub fn object(&mut self, error: &Error) {
        self.state.objection.get_or_insert(Verdict {
            exit_code: error.exit_code().into(),
            cause: error.message.clone(),
        });
    }

    /// Must be awaited all the time, since it is the heartbeat. Safe to cancel.
    pub async fn next(&mut self) -> Cue {
        // Added up, so that a pause of this process's own doesn't count.
        let mut silence = Duration::ZERO;
        loop {
            if let Some(cue) =
                (!std::mem::replace(&mut self.heard.1, true)).then(|| self.take_cue()).flatten()
            {
                return cue;
            }
            let asked = Instant::now();
            match call(&self.peer, &self.state).await {
                Ok(answer) => (self.heard, silence) = ((answer, false), Duration::ZERO),
                Err(error) => {
                    sleep(5 * PAUSE).await;
                    let probe =
                        timeout(LONG_POLL, tokio::net::TcpStream::connect(&self.entry.addr)).await;
                    silence += asked.elapsed().min(DEADLINE + 2 * LONG_POLL);
                    if error.code().is_some()
                        || probe
                            .is_ok_and(|probe| probe.is_err_and(|e| e.kind() == ConnectionRefused))
                    {
                        return self.lose_host("its process has ended".to_owned());
                    }
                    if silence >= self.request.silence_timeout {
                        return self.lose_host(format!(
                            "it has been silent for {}",
                            Span(self.request.silence_timeout)
                        ));
                    }
                }
            }
        }
    }

    fn take_cue(&mut self) -> Option<Cue> {
        let answer = &mut self.heard.0;
        let (stage, verdict) = (answer.stage(), answer.verdict.clone().unwrap_or_default());
        let cluster = answer.cluster.take().unwrap_or_default();
        let own = Vec::from_iter(
            (0..)
                .zip(&cluster.copies)
                .filter(|(_, copy)| copy.slot == self.state.slot)
                .map(|(at, _)| at),
        );
        if std::mem::replace(&mut self.state.seen, answer.stage) == answer.stage {
            return None;
        }
        Some(match stage {
            Stage::Unknown | Stage::Gathering => return None,
            Stage::Running => {
                let (attempt, meeting, entry) =
                    (self.state.attempt, self.state.meeting, self.entry.clone());
                Cue::Start(Briefing { cluster, own, attempt, meeting, entry })
            }
            Stage::Ending => {
                own.into_iter().for_each(|copy| self.report(copy, None, "was not started"));
                Cue::End(verdict.exit_code == 0)
            }
            Stage::Restarting => {
                // The old ports may linger in TIME_WAIT.
                match apply(&self.request) {
                    Ok((application, ports)) => {
                        (self.state.application, self._ports) = (Some(application), ports)
                    }
                    Err(error) => self.object(&error),
                }
                (self.state.attempt, self.state.endings, self.state.seen) =
                    (self.state.attempt + 1, Vec::new(), Stage::Gathering.into());
                Cue::Restart(printable(&verdict.cause))
            }
            Stage::Over => Cue::Over(outcome(&verdict)),
        })
    }

    fn lose_host(&mut self, how: String) -> Cue {
        let AttendResponse { host, verdict, .. } = &self.heard.0;
        let lost = Error::failed(format!(
            "{}, where the meeting was held, was lost: {how}",
            printable(host)
        ));
        let error = verdict
            .as_ref()
            .filter(|_| self.state.seen() == Stage::Ending)
            .and_then(|verdict| outcome(verdict).err())
            .unwrap_or(lost);
        self.request.conclude_for(
            &self.entry,
            &Summary::without_host(&error, self.state.attempt, self.began.elapsed()),
        );
        Cue::Over(Err(error))
    }

    /// Call after [`Cue::Over`]. A slot that hosts stays until the others have heard it too.
    pub async fn leave(self) {
        if self.state.seen() == Stage::Over {
            let _ = timeout(LONG_POLL, call(&self.peer, &self.state)).await;
            if let Some(host) = self.host {
                host.close().await;
            }
        }
    }
}

fn apply(request: &Request) -> Result<(Application, Vec<Port>)> {
    gradhive_rpc::allow_many_connections();
    let ports: Vec<Port> =
        (0..request.terms.procs_per_host).map(|_| Port::reserve()).collect::<Result<_>>()?;
    let application = Application {
        terms: Some(request.terms.clone()),
        role: request.role.clone(),
        rank: request.rank,
        machine: match request.allotment.task_with_own_gpus {
            Some(task) => format!("{} (task {task})", machine()),
            None => machine(),
        },
        pid: std::process::id(),
        host: request.network.host.clone(),
        ports: ports.iter().map(|port| port.number.into()).collect(),
        gpus: visible_gpus()?,
    };
    Ok((application, ports))
}

async fn call(
    peer: &Peer<RendezvousClient>,
    state: &AttendRequest,
) -> Result<AttendResponse, CallError> {
    let attempt = |mut client: RendezvousClient| {
        let request = state.clone();
        async move { client.attend(request).await }
    };
    peer.call(DEADLINE, attempt).await.map(tonic::Response::into_inner)
}
