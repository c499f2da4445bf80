//! Takes up the workers of an all-reduce job, at its start and whenever one comes or goes.

use std::time::{Duration, Instant};

use gradhive_core::{Error, Result, Role, WorkerId};
use gradhive_launch::timeout_awake;
use gradhive_rpc::Servers;
use gradhive_rpc::proto::AdoptResponse;

use super::loading::Found;
use super::{Driver, await_processes};
use crate::attempts::STRIKES;
use crate::cluster::{self, Reading};
use crate::job::{Job, State};
use crate::journal::Holders;
use crate::roster::Seat;

/// For an earlier master's workers to find this one. They try several times a second.
const REJOIN_WAIT: Duration = Duration::from_secs(2);

/// Waits for a worker, and returns the replicas of all that there are. A job that is stopping needs
/// only one that has the model, and must not wait for the rest.
pub(super) async fn await_replicas(job: &Job, is_first: bool) -> Result<Vec<Seat>> {
    job.set_activity("waiting for workers");
    if let Some(holders) = job.journal(|journal| journal.holders.clone()).filter(|_| is_first) {
        timeout_awake(
            REJOIN_WAIT,
            job.until(|state| state.still_has(&holders.seats).then_some(())),
        )
        .await;
    }
    let holders =
        job.journal(|journal| journal.holders.clone()).map_or(Vec::new(), |holders| holders.seats);
    let present = |state: &State| {
        if state.stop.is_none() {
            return Some(Vec::from_iter(state.live_replicas().cloned()))
                .filter(|all| !all.is_empty());
        }
        let living = state
            .replicas
            .iter()
            .filter(|(_, seat)| holders.contains(seat) && state.has_replica(seat));
        let is_silent = |id: &WorkerId| {
            job.monitor.tracker.lock().is_silent(Role::Worker(id.0), Instant::now())
        };
        living.min_by_key(|(id, _)| is_silent(id)).map(|(_, seat)| vec![seat.clone()])
    };
    await_processes(job, present).await.ok_or_else(|| {
        let why = job.read(State::absence).unwrap_or("see their logs".to_owned());
        Error::failed(format!(
            "the job had no worker for {}; {why}",
            job.order.patience.connect_timeout
        ))
    })
}

/// The version of each of `seats` that holds the job. One that was left out of the last group has
/// missed its steps, however far it had got.
fn versions(holders: Option<&Holders>, seats: &[Seat], held: &[AdoptResponse]) -> Vec<Option<u64>> {
    let version = |(seat, answer): (&Seat, &AdoptResponse)| {
        let holds = holders.is_some_and(|holders| {
            holders.loaded_in.0 == answer.loaded_in && holders.seats.contains(seat)
        });
        holds.then_some(answer.version)
    };
    seats.iter().zip(held).map(version).collect()
}

impl Driver<'_> {
    /// Gives all of `seats` the furthest model that any has, or else that of a checkpoint.
    /// `replicas` then has its source first.
    pub(super) async fn take_up_replicas(
        &mut self,
        replicas: &mut Servers,
        seats: &[Seat],
        digest: u64,
    ) -> Result<Found> {
        let job = self.job;
        let earlier = job.journal(|journal| journal.holders.clone());
        let holders = earlier.as_ref().filter(|holders| holders.digest == digest);
        let held = cluster::adopt(replicas).await?;
        let mut members =
            Vec::from_iter(versions(holders, seats, &held).into_iter().zip(seats.to_vec()));
        let furthest = held.iter().max_by_key(|answer| answer.version);
        let held_lanes = furthest.map(|answer| answer.held_lanes.clone()).unwrap_or_default();
        let writer = holders.and_then(|holders| holders.seats.first());
        members.sort_by_key(|(version, seat)| (std::cmp::Reverse(*version), Some(seat) != writer));
        let (versions, seats): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        *replicas = self.connect(&seats, replicas.generation())?;

        // Any checkpoint that was being written is lost with its writer, or with that one's old model.
        if (versions[0].is_none() || Some(&seats[0]) != writer)
            && job.journal(|journal| journal.pending.take()).is_some()
        {
            (self.saved, self.save_at) = (None, Instant::now());
            job.persist()?;
        }
        let loaded_in = match holders.filter(|_| versions[0].is_some()) {
            Some(holders) => holders.loaded_in,
            None => {
                job.journal(|journal| journal.holders = None);
                // A load forgets them, and they are yet to be accounted for.
                let deaths = job.read(|state| state.deaths.clone());
                let loaded_in = self.reload(replicas).await?;
                job.update(|state| state.deaths = deaths);
                // Workers that were given the first replica alone must be given them all.
                self.renew(replicas)?;
                cluster::adopt(replicas).await?;
                loaded_in
            }
        };
        let lags = |(rank, version): (usize, &Option<u64>)| {
            rank > 0 && (version.is_none() || *version < versions[0])
        };
        cluster::regroup(replicas, &Vec::from_iter(versions.iter().enumerate().map(lags))).await?;
        job.journal(|journal| {
            journal.holders = Some(Holders { seats, loaded_in, digest, are_replicas: true })
        });
        Ok(Found {
            is_adopted: versions[0].is_some(),
            was_running: earlier.is_some(),
            furthest: versions[0],
            held_lanes,
        })
    }

    /// Charges the deaths that led to this group to the work that they were on. After a rollback
    /// nothing shows what that was, so rollbacks are counted instead.
    pub(super) fn account_for_deaths(&mut self, found: &Found, reading: &Reading) -> Result<()> {
        let (job, version) = (self.job, reading.floor());
        let mut deaths = job.update(|state| std::mem::take(&mut state.deaths));
        if found.is_adopted {
            return self.assign_blame(
                deaths,
                &Reading { held_lanes: found.held_lanes.clone(), ..reading.clone() },
            );
        }
        let Some(last) = deaths.pop() else { return Ok(()) };
        self.rollbacks =
            (if self.rollbacks.1 == version { self.rollbacks.0 + 1 } else { 1 }, version);
        if self.rollbacks.0 > job.settings().max_relaunches.max(STRIKES) {
            return Err(Error::failed(format!(
                "the job lost all its workers and went back to step {version} {} times; the last time, {}",
                self.rollbacks.0, last.cause
            )));
        }
        Ok(())
    }

    /// Those that a load, a checkpoint or an export must reach. One replica has the whole model.
    pub(super) fn keepers(&self, servers: &Servers) -> Servers {
        if self.job.settings().is_allreduce() { servers.first() } else { servers.clone() }
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::Generation;

    use super::*;

    #[test]
    fn only_members_of_the_last_group_with_its_model_hold_the_job() {
        let seats = [1, 2, 3].map(|incarnation| Seat { addr: String::new(), incarnation, pid: 0 });
        let holders = Holders {
            seats: seats[..2].to_vec(),
            loaded_in: Generation(4),
            digest: 0,
            are_replicas: true,
        };
        let held = [(4, 10), (5, 99), (4, 11)].map(|(loaded_in, version)| AdoptResponse {
            loaded_in,
            version,
            held_lanes: Vec::new(),
        });
        assert_eq!(versions(Some(&holders), &seats, &held), [Some(10), None, None]);
        assert_eq!(versions(None, &seats, &held), [None; 3]);
    }
}
