//! Whether the replicas of an all-reduce job's workers can be reached. A heartbeat doesn't show that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::{Error, Generation, Result, Role, WorkerId};
use gradhive_rpc::{ServerClient, Servers, proto};
use tokio::time::sleep;

use crate::job::{Departure, Job};
use crate::roster::Seat;

const INTERVAL: Duration = Duration::from_millis(200);
const DEADLINE: Duration = Duration::from_secs(1);

/// Makes one attempt at each ping.
pub(crate) struct Line {
    replica: Servers,
    incarnation: u64,
}

impl Line {
    pub(crate) fn new(job: &Job, seat: &Seat) -> Result<Self> {
        let addrs = [seat.addr.clone()];
        let replicas = Servers::replicas(
            &addrs,
            Generation(0),
            &job.token,
            job.order.patience.silence_timeout.0,
        )?;
        Ok(Self {
            replica: replicas.renewed(Generation(0), Duration::ZERO),
            incarnation: seat.incarnation,
        })
    }

    pub(crate) async fn ping(&self) -> Result<()> {
        let (_, replica) = self.replica.iter().next().expect("it has one");
        let attempt = |mut client: ServerClient| async move {
            client.ping(proto::PingRequest::default()).await
        };
        if replica.call(DEADLINE, attempt).await?.get_ref().incarnation != self.incarnation {
            return Err(Error::failed(format!("another process answers at {}", replica.addr())));
        }
        Ok(())
    }
}

/// Gives up on worker `id` if its `seat` stops answering. Every step waits for every worker, so one
/// that no launcher watches is given up on as soon as its port is closed. If it lives, it joins again.
pub(crate) async fn watch(job: Arc<Job>, id: WorkerId, seat: Seat, line: Line) {
    let (role, patience) = (Role::Worker(id.0), job.order.patience.silence_timeout);
    // Added up, so that a pause of the master's own doesn't count.
    let (mut silence, mut refusals) = (Duration::ZERO, 0);
    loop {
        sleep(INTERVAL).await;
        let (start, answer) = (Instant::now(), line.ping().await);
        let (is_member, is_launched) = job.read(|state| {
            (!state.ended && state.has_replica(&seat), state.launched.contains_key(&role))
        });
        (silence, refusals) = match (answer, start.elapsed()) {
            _ if !is_member => return,
            (Ok(()), _) => (Duration::ZERO, 0),
            (Err(_), took) => (
                silence + INTERVAL + took.min(DEADLINE),
                if took < INTERVAL { refusals + 1 } else { 0 },
            ),
        };
        // Longer than for its heartbeat, which gives the truer cause.
        if (refusals >= 2 && !is_launched) || silence > patience.0 + DEADLINE {
            job.lose_worker(
                id,
                Departure::unasked(format!("{role} stopped answering at {}", seat.addr)),
            );
            job.update(|state| state.doomed.insert(role));
            return;
        }
    }
}
