//! Watches that servers and workers live, and tells them when the job has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use gradhive_core::{Error, Result, ServerId};
use gradhive_launch::LocalProcesses;
use gradhive_rpc::{Peer, ServerClient, proto};
use tokio::time::{sleep, timeout};

use crate::job::{Job, STALL};
use crate::scheduler::Loss;

const TICK: Duration = Duration::from_millis(500);
/// A tick this late means that the master itself was paused.
const PAUSED: Duration = Duration::from_secs(2);
const PING_DEADLINE: Duration = Duration::from_secs(5);
const FAREWELL: Duration = Duration::from_secs(1);

/// Starts the watchers that need no launcher. Each fails the job if it must.
pub(crate) fn spawn_watchers(job: &Arc<Job>) {
    for id in (0..job.settings().num_ps_pods).map(ServerId) {
        let job = job.clone();
        tokio::spawn(async move { watch_server(&job, id).await.map_err(|error| job.fail(error)) });
    }
    let job = job.clone();
    tokio::spawn(async move { watch_workers(&job).await.map_err(|error| job.fail(error)) });
}

async fn ping(server: &Peer<ServerClient>, job_ended: bool) -> Result<()> {
    let attempt = |mut client: ServerClient| async move {
        client.ping(proto::PingRequest { job_ended }).await
    };
    server.call(PING_DEADLINE, attempt).await?;
    Ok(())
}

async fn watch_server(job: &Job, id: ServerId) -> Result<()> {
    let (addr, patience) =
        (job.until(|state| state.server_addrs[id.0 as usize].clone()).await, job.order.patience);
    let mut server = Peer::server(id, &addr, &job.token, patience.connect_timeout.0)?;
    loop {
        ping(&server, false).await?;
        server = server.with_patience(patience.silence_timeout.0);
        sleep(TICK).await;
    }
}

async fn watch_workers(job: &Job) -> Result<()> {
    let patience = job.order.patience;
    let (mut last_tick, mut last_staffed) = (Instant::now(), Instant::now());
    loop {
        sleep(TICK).await;
        let now = Instant::now();
        let paused = now - std::mem::replace(&mut last_tick, now) > PAUSED;
        let (lost, unstaffed) = job.update(|state| {
            if paused {
                state.scheduler.restart_timers(now);
            }
            (
                state.scheduler.expire(now),
                state.scheduler.workers() == 0 && !state.loaded_addrs.is_empty(),
            )
        });
        for (id, loss) in lost {
            job.tell(match loss {
                Loss::Silent => format!(
                    "worker {id} was silent for {}; its work goes to others",
                    patience.silence_timeout
                ),
                Loss::Stalled => {
                    format!("worker {id} spent {STALL:?} on one minibatch; its work goes to others")
                }
            })?;
        }
        if paused || !unstaffed {
            last_staffed = now;
        } else if now - last_staffed >= patience.connect_timeout.0 {
            return Err(Error::failed(format!(
                "the job had no worker for {}; see their logs",
                patience.connect_timeout
            )));
        }
    }
}

/// Returns when the death of a child leaves the job unable to go on.
pub(crate) async fn watch_children(job: &Job, children: &mut LocalProcesses) -> Result<String> {
    let mut workers = job.settings().num_workers;
    loop {
        let exit = children.next_exit().await;
        let Some(id) = exit.worker else { return Err(Error::failed(exit.description)) };
        workers -= 1;
        let started = job.update(|state| {
            state.scheduler.leave(id, Instant::now());
            state.untold.remove(&id);
            !state.loaded_addrs.is_empty()
        });
        if workers < if started { 1 } else { job.settings().min_workers } {
            return Err(Error::failed(exit.description));
        }
        job.tell(format!("{}. Its work goes to the other workers", exit.description))?;
    }
}

/// Tells every process that can be reached in a moment that the job has ended.
pub(crate) async fn dismiss(job: &Job) {
    let addrs = job.update(|state| {
        state.ended = true;
        state.server_addrs.clone()
    });
    // Workers first, so that none takes the servers' going for a failure.
    let _ = timeout(FAREWELL, job.until(|state| state.untold.is_empty().then_some(()))).await;
    let farewells = (0..).map(ServerId).zip(addrs).map(|(id, addr)| async move {
        let server = Peer::server(id, &addr?, &job.token, Duration::ZERO).ok()?;
        ping(&server, true).await.ok()
    });
    let _ = timeout(FAREWELL, join_all(farewells)).await;
}
