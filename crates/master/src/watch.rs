//! Watches that servers and workers live, and tells them when they are no longer needed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use gradhive_core::{Error, ErrorKind, Result, Role, ServerId};
use gradhive_rpc::{CallError, Peer, ServerClient, proto};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::job::{Departure, Job, STALL, State};
use crate::roster::{Seat, Seating};
use crate::scheduler::Loss;

const TICK: Duration = Duration::from_millis(100);
/// A tick this late means that the master itself was paused.
const PAUSED: Duration = Duration::from_millis(700);
const PING_INTERVAL: Duration = Duration::from_millis(200);
const PING_DEADLINE: Duration = Duration::from_secs(1);
/// For the last checkpoint, of any size. A server may answer pings while its disk has hung.
const STOP_LIMIT: Duration = Duration::from_secs(1800);
const FAREWELL: Duration = Duration::from_secs(1);

/// Keeps the job's timers until it ends, and ends it if it must.
pub(crate) async fn keep_watch(job: Arc<Job>) {
    let (patience, mut pingers) = (job.order.patience, BTreeMap::<u32, JoinHandle<()>>::new());
    let [mut last_tick, mut last_staffed, mut last_running] = [Instant::now(); 3];
    while !job.read(|state| state.ended) {
        for id in 0..job.read(|state| state.server_places()) {
            pingers.entry(id).or_insert_with(|| tokio::spawn(ping_server(job.clone(), id)));
        }
        sleep(TICK).await;
        if let Err(superseded) = job.check_tenure() {
            return job.fail(superseded);
        }
        let now = Instant::now();
        let paused = now - std::mem::replace(&mut last_tick, now) > PAUSED;
        expire(&job, paused, now);
        job.check_event_files();
        if paused
            || job.read(|state| {
                state.scheduler.workers() > 0 || state.serving.is_none() || state.is_pulling()
            })
        {
            last_staffed = now;
        } else if now - last_staffed >= patience.connect_timeout.0 {
            let why = job.read(State::absence).unwrap_or("see their logs".to_owned());
            job.stop(Error::failed(format!(
                "the job had no worker for {}; {why}",
                patience.connect_timeout
            )));
        }
        match job.read(|state| state.stop.clone()) {
            Some(why) if now - last_running >= STOP_LIMIT => {
                job.fail(Error::failed(format!(
                    "{why}, but its checkpoint wasn't written in {STOP_LIMIT:?}; check the disk"
                )));
            }
            Some(_) if !paused => {}
            _ => last_running = now,
        }
        if let Some(limit) = job.settings().timeout.filter(|limit| job.elapsed() >= limit.0) {
            job.stop(Error::failed(format!("the job ran past its --timeout of {limit}")));
        }
    }
}

fn expire(job: &Job, paused: bool, now: Instant) {
    let silence = job.order.patience.silence_timeout;
    let (workers, servers) = job.update(|state| {
        if paused {
            state.scheduler.restart_timers(now);
            state.roster.restart_timers(now);
        }
        let workers = state.scheduler.expire(now);
        state.scheduler.relieve(now);
        let surplus: Vec<u32> = state
            .roster
            .all()
            .map(|(id, _)| id)
            .filter(|&id| id >= state.server_places())
            .collect();
        surplus.into_iter().for_each(|id| _ = state.roster.vacate(id));
        (workers, state.roster.silent(silence.0, now))
    });
    for (id, loss, tasks) in workers {
        let cause = match loss {
            Loss::Silent => format!("worker {id} was silent for {silence}"),
            Loss::Stalled => format!("worker {id} spent {STALL:?} on one minibatch"),
        };
        let departure =
            Departure { is_external: loss == Loss::Silent, ..Departure::unasked(cause) };
        job.report_worker(id, departure, tasks);
        job.update(|state| state.doomed.insert(Role::Worker(id.0)));
    }
    for id in servers {
        job.lose_server(id, Departure::unasked(format!("ps {id} was silent for {silence}")));
        job.update(|state| state.doomed.insert(Role::Server(id)));
    }
}

async fn ping(
    server: &Peer<ServerClient>,
    request: proto::PingRequest,
) -> Result<proto::ServerState, CallError> {
    let attempt = |mut client: ServerClient| async move { client.ping(request).await };
    Ok(server.call(PING_DEADLINE, attempt).await?.into_inner())
}

/// Pings whichever process is server `id`: the one that registered, or the one in `--ps-addrs`.
async fn ping_server(job: Arc<Job>, id: u32) {
    let (named, mut peer) = (job.order.ps_addrs.get(id as usize), None::<Peer<ServerClient>>);
    loop {
        let addr = match named {
            Some(addr) => addr.clone(),
            None => job.until(|state| Some(state.roster.seat(id)?.addr.clone())).await,
        };
        let expected = job.read(|state| state.roster.seat(id).map_or(0, |seat| seat.incarnation));
        let server = match peer.take().filter(|peer| peer.addr() == addr) {
            Some(peer) => peer,
            None => match Peer::server(ServerId(id), &addr, &job.token, Duration::ZERO) {
                Ok(peer) => peer,
                Err(error) => return job.fail(error),
            },
        };
        let answer = ping(&server, proto::PingRequest::default()).await;
        let found =
            answer.as_ref().ok().filter(|found| named.is_some() || found.incarnation == expected);
        let seating = job.update(|state| {
            let now = Instant::now();
            state.roster.note_ping(
                id,
                expected,
                found.is_some_and(|found| found.incarnation == expected),
                now,
            );
            // A server that has lost its seat meanwhile must register again.
            let found = found.filter(|_| named.is_some() || state.roster.seat(id).is_some())?;
            job.monitor.tracker.lock().hear_server(id, found, state.serving.is_none(), now);
            Some(state.roster.offer(
                id,
                Seat { addr, incarnation: found.incarnation, pid: found.pid },
                found.leaving,
                now,
            ))
        });
        if seating == Some(Seating::Replaced) {
            job.report_server(id, Departure::unasked(format!("ps {id} was restarted")));
        }
        match answer.map_err(Error::from) {
            Err(refusal) if named.is_some() && refusal.kind == ErrorKind::Input => {
                return job.fail(refusal);
            }
            // Only an answer shows that the connection is worth keeping.
            Err(_) => {}
            Ok(_) => peer = Some(server),
        }
        sleep(PING_INTERVAL).await;
    }
}

/// Tells one server that it may exit.
pub(crate) fn dismissal(
    job: &Job,
    id: u32,
    seat: &Seat,
    job_ended: bool,
) -> impl Future<Output = ()> + use<> {
    let server = Peer::server(ServerId(id), &seat.addr, &job.token, Duration::ZERO);
    let request = proto::PingRequest { job_ended, dismissed: seat.incarnation };
    async move {
        if let Ok(server) = server {
            // One that isn't reached hears it when it next registers, or gives up by itself.
            let _ = ping(&server, request).await;
        }
    }
}

/// Tells every process that can be reached in a moment that the job has ended.
pub(crate) async fn dismiss(job: &Job) {
    job.update(|state| state.ended = true);
    // Workers first, so that none takes the servers' going for a failure.
    let _ = timeout(FAREWELL, job.until(|state| state.untold.is_empty().then_some(()))).await;
    let farewells: Vec<_> = job.read(|state| {
        state.roster.all().map(|(id, seat)| dismissal(job, id, seat, true)).collect()
    });
    join_all(farewells).await;
}
