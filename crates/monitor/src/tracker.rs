//! Turns the running totals in heartbeats into recent rates. No clock: time comes in.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradhive_core::Role;
use gradhive_rpc::proto::{ServerState, StepTimes, Usage, WatchRequest};
use gradhive_storage::Breakdown;

use crate::growth::Growth;
use crate::{Advice, Checkup, Vitals, advice};

/// What happened this long ago counts half.
const HALF_LIFE_S: f64 = 4.0;
/// A worker is judged once it has trained for this long, or has been this long on one minibatch.
const EVIDENCE: Duration = Duration::from_secs(3);
/// Several heartbeats.
const SILENT: Duration = Duration::from_secs(3);
/// The first may include compiling the model.
const FIRST_MINIBATCH: Duration = Duration::from_secs(300);
/// A job has no more servers.
const MOST_SERVERS: usize = 256;

/// Sums in which the past fades.
#[derive(Clone, Debug, Default)]
struct Recent {
    seconds: f64,
    sums: Vec<f64>,
}

impl Recent {
    fn add(&mut self, seconds: f64, amounts: impl ExactSizeIterator<Item = f64>) {
        let kept = 0.5f64.powf(seconds / HALF_LIFE_S);
        self.seconds = self.seconds * kept + seconds;
        self.sums.resize(amounts.len(), 0.0);
        self.sums
            .iter_mut()
            .zip(amounts)
            .for_each(|(sum, more)| *sum = *sum * kept + more.max(0.0));
    }

    /// Of the first sum.
    fn rate(&self) -> Option<f64> {
        self.sums.first().filter(|_| self.seconds > 0.0).map(|sum| sum / self.seconds)
    }
}

/// Minibatches, the seconds of each phase, and then those of each server.
fn totals(beat: &WatchRequest) -> Vec<f64> {
    let StepTimes { minibatches, read_s, pull_s, compute_s, push_s, wait_s } =
        beat.times.unwrap_or_default();
    let own = [minibatches as f64, read_s, pull_s, compute_s, push_s, wait_s];
    own.into_iter().chain(beat.server_s.iter().copied().take(MOST_SERVERS)).collect()
}

/// The mean milliseconds of a minibatch of `workers`, by phase and by server.
fn means<'a>(workers: impl Iterator<Item = &'a Worker>) -> Option<(Breakdown, Vec<f64>)> {
    let mut all = Vec::new();
    for Recent { sums, .. } in workers.map(|worker| &worker.recent) {
        all.resize(all.len().max(sums.len()), 0.0);
        all.iter_mut().zip(sums).for_each(|(sum, more)| *sum += more);
    }
    // Those of a worker that has long been idle have faded to nothing.
    let (minibatches, seconds) =
        all.split_first().filter(|(minibatches, _)| **minibatches > 1e-3)?;
    let ms: Vec<f64> = seconds.iter().map(|sum| (1e6 * sum / minibatches).round() / 1e3).collect();
    let (&[read, pull, compute, push, wait], calls) = ms.split_first_chunk()?;
    let is_sound = ms.iter().all(|mean| mean.is_finite());
    is_sound.then(|| (Breakdown { read, pull, compute, push, wait }, calls.to_vec()))
}

#[derive(Debug)]
struct Process {
    incarnation: u64,
    heard: Instant,
    usage: Option<Usage>,
    cpu: Recent,
    worker: Worker,
    rows: u64,
    growth: Growth,
}

#[derive(Debug, Default)]
struct Worker {
    totals: Vec<f64>,
    recent: Recent,
    trained: Duration,
    progress: u64,
    /// Since when it has been seen on one piece of work, without waiting.
    busy_since: Option<Instant>,
}

/// What the master knows, beside the measurements.
#[derive(Clone, Debug, Default)]
pub struct Situation {
    /// Each process that the job has or wants, with its state in a word.
    pub states: BTreeMap<Role, &'static str>,
    /// The machine of each server.
    pub hosts: BTreeMap<u32, String>,
    /// Absent if the job is asynchronous.
    pub lanes: Option<u32>,
    /// The master's note on workers beyond those.
    pub spares: Option<String>,
    /// In records.
    pub minibatch_size: u32,
    /// That of the job.
    pub wire_precision: gradhive_core::settings::WirePrecision,
    /// How long tables may go on getting new ids.
    pub growing_for_s: f64,
}

/// The recent past of each process. It takes the same room however long the job runs.
#[derive(Debug, Default)]
pub struct Tracker(BTreeMap<Role, Process>);

impl Tracker {
    /// Notes what any process takes, and returns how long it had been silent.
    pub fn hear(
        &mut self,
        role: Role,
        incarnation: u64,
        usage: Option<Usage>,
        now: Instant,
    ) -> Duration {
        let new = || {
            let (cpu, worker, rows, growth) = Default::default();
            Process { incarnation, heard: now, usage, cpu, worker, rows, growth }
        };
        let process = self.0.entry(role).or_insert_with(new);
        if process.incarnation != incarnation {
            *process = new();
        }
        let silence = now.saturating_duration_since(std::mem::replace(&mut process.heard, now));
        if let Some((before, usage)) = std::mem::replace(&mut process.usage, usage).zip(usage) {
            process.cpu.add(silence.as_secs_f64(), [usage.cpu_s - before.cpu_s].into_iter());
        }
        silence
    }

    /// Notes a heartbeat. Time in which the job doesn't train is not held against a worker.
    pub fn hear_worker(&mut self, beat: &WatchRequest, is_training: bool, now: Instant) {
        let Some(name) = beat.worker else { return };
        let silence = self.hear(Role::Worker(name.id), name.incarnation, beat.usage, now);
        let worker = &mut self.0.get_mut(&Role::Worker(name.id)).expect("it was just heard").worker;
        let before = std::mem::replace(&mut worker.totals, totals(beat));
        if before.first().is_some_and(|&minibatches| is_training || worker.totals[0] > minibatches)
        {
            let since = |(place, total): (usize, &f64)| total - before.get(place).unwrap_or(&0.0);
            worker.recent.add(silence.as_secs_f64(), worker.totals.iter().enumerate().map(since));
            // Building the model, and its first minibatch, are no evidence.
            worker.trained += if before[0] > 0.0 { silence } else { Duration::ZERO };
        }
        let has_moved = std::mem::replace(&mut worker.progress, beat.progress) != beat.progress;
        let since = worker.busy_since.filter(|_| !has_moved).unwrap_or(now);
        worker.busy_since = (is_training && !beat.waiting).then_some(since);
    }

    /// Notes the answer to a ping. What a server reads while it `is_loading` is no growth.
    pub fn hear_server(&mut self, id: u32, state: &ServerState, is_loading: bool, now: Instant) {
        self.hear(Role::Server(id), state.incarnation, state.usage, now);
        let server = self.0.get_mut(&Role::Server(id)).expect("it was just heard");
        server.rows = state.rows;
        match state.usage.filter(|_| !is_loading) {
            Some(usage) => server.growth.note(usage.memory_bytes, state.rows, now),
            None => server.growth = Growth::default(),
        }
    }

    /// Drops a process that has gone.
    pub fn forget(&mut self, role: Role) {
        self.0.remove(&role);
    }

    /// Whether it has been heard, but not lately.
    pub fn is_silent(&self, role: Role, now: Instant) -> bool {
        self.silence(role, now).is_some()
    }

    fn silence(&self, role: Role, now: Instant) -> Option<Duration> {
        let silence = now.saturating_duration_since(self.0.get(&role)?.heard);
        Some(silence).filter(|&silence| silence >= SILENT)
    }

    /// How the job stands.
    pub fn checkup(&self, situation: &Situation, now: Instant) -> Checkup {
        let (step_ms, call_ms) = means(self.workers().map(|(_, worker)| worker)).unzip();
        let vitals = |(&role, state): (&Role, &&str)| {
            let (process, (kind, id)) = (self.0.get(&role), role.parts());
            let (usage, worker) = (process.and_then(|p| p.usage), process.map(|p| &p.worker));
            let server = process.filter(|_| matches!(role, Role::Server(_)));
            // Its last rates no longer hold.
            let heard = process.filter(|_| !self.is_silent(role, now));
            let minibatches_per_s = heard.and_then(|process| process.worker.recent.rate());
            Vitals {
                role: kind.to_owned(),
                id,
                state: state.to_string(),
                samples_per_s: minibatches_per_s
                    .map(|rate| (rate * f64::from(situation.minibatch_size)).round()),
                step_ms: means(worker.into_iter()).map(|(step, _)| step),
                call_ms: server.and(call_ms.as_ref()).and_then(|all| all.get(id as usize).copied()),
                rows: server.map(|server| server.rows),
                cpu_cores: heard
                    .and_then(|p| p.cpu.rate())
                    .map(|cores| (100.0 * cores).round() / 100.0),
                memory_bytes: usage.map(|usage| usage.memory_bytes),
                free_bytes: usage.map(|usage| usage.free_bytes),
                metrics_port: usage
                    .and_then(|usage| usage.metrics_port.try_into().ok())
                    .filter(|&port| port != 0),
            }
        };
        let mut advice = Vec::from_iter(self.on_memory(situation));
        advice.extend(self.on_speed(situation, now));
        let spares = situation.spares.as_deref().zip(situation.lanes);
        advice.extend(spares.map(|(note, lanes)| advice::spares(note, lanes)));
        Checkup {
            processes: situation.states.iter().map(vitals).collect(),
            step_ms,
            advice,
            elapsed_s: None,
        }
    }

    fn workers(&self) -> impl Iterator<Item = (u32, &Worker)> {
        self.0.iter().filter_map(|(role, process)| match role {
            Role::Worker(id) => Some((*id, &process.worker)),
            _ => None,
        })
    }

    fn on_speed(&self, situation: &Situation, now: Instant) -> Vec<Advice> {
        // What was measured before a process fell silent says nothing of why the job is slow now.
        let silent =
            |(id, _)| Some(advice::silent(id, self.silence(Role::Worker(id), now)?.as_secs()));
        let silent = self.workers().find_map(silent);
        if silent.is_some()
            || situation.hosts.keys().any(|&id| self.is_silent(Role::Server(id), now))
        {
            return Vec::from_iter(silent);
        }
        let servers =
            situation.hosts.keys().filter_map(|&id| self.0.get(&Role::Server(id))?.cpu.rate());
        let cores = servers.fold(0.0, f64::max);
        let is_known = |worker: &Worker| worker.trained >= EVIDENCE;
        let pace = |(id, worker): (u32, &Worker)| {
            let usual =
                means([worker].into_iter()).map(|(step, _)| step).filter(|_| is_known(worker));
            let on_one = worker.busy_since.map(|since| now.saturating_duration_since(since));
            let least = if worker.trained.is_zero() { FIRST_MINIBATCH } else { EVIDENCE };
            let ms = on_one.filter(|&time| time >= least).map(|time| 1e3 * time.as_secs_f64());
            // A minibatch that hasn't ended is in no total.
            let overdue = ms.filter(|&ms| usual.is_none_or(|step| ms > step.read + step.compute));
            let stuck = |compute| Breakdown { read: 0.0, pull: 0.0, compute, push: 0.0, wait: 0.0 };
            Some((id, overdue.map(stuck).or(usual)?))
        };
        let paces: Vec<_> = self.workers().filter_map(pace).collect();
        let (slow, straggler) = advice::straggler(&paces, situation.lanes.is_none()).unzip();
        let others = self.workers().filter(|&(id, worker)| Some(id) != slow && is_known(worker));
        let (data, servers) = means(others.map(|(_, worker)| worker))
            .map(|(step, mut call_ms)| {
                call_ms.truncate(situation.hosts.len());
                (
                    advice::data(&step),
                    advice::servers(&step, &call_ms, (cores, situation.wire_precision))
                        .filter(|_| !situation.hosts.is_empty()),
                )
            })
            .unwrap_or_default();
        [straggler, data, servers].into_iter().flatten().collect()
    }

    /// For the server that will run out first.
    fn on_memory(&self, situation: &Situation) -> Option<Advice> {
        let server = |id: u32| self.0.get(&Role::Server(id));
        let outlook = |(&id, host): (&u32, &String)| {
            let neighbours = situation.hosts.iter().filter(|(_, other)| *other == host);
            let rate: f64 =
                neighbours.filter_map(|(&id, _)| Some(server(id)?.growth.bytes_per_s())).sum();
            Some((id, rate, server(id)?.usage?.free_bytes)).filter(|_| rate > 0.0)
        };
        let lasts_s = |&(_, rate, free): &(u32, f64, u64)| free as f64 / rate;
        let all = situation.hosts.iter().filter_map(outlook);
        let (id, rate, free) = all.min_by(|a, b| lasts_s(a).total_cmp(&lasts_s(b)))?;
        advice::memory(id, (rate, free), situation.growing_for_s)
    }
}

#[cfg(test)]
mod tests;
