//! What slows a job or will end it, with the remedy. Functions of the measurements alone.

use gradhive_core::settings::WirePrecision;
use gradhive_storage::Breakdown;
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use crate::clock;

/// Of the time in which workers don't wait for each other.
const READ_SHARE: f64 = 0.25;
const SERVER_SHARE: f64 = 0.5;
/// A server that uses less is waiting for its calls to arrive.
const BUSY_CORES: f64 = 0.5;
/// A minibatch's calls that take less are slow for their number, not for their bytes.
const SLOW_CALLS_MS: f64 = 2.0;
/// Times the median of the others. Less is common on machines that are shared.
const SLOW_WORKER: f64 = 2.0;
const SLOW_SERVER: f64 = 3.0;

/// What a piece of advice is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum AdviceKind {
    Memory,
    Straggler,
    Data,
    Servers,
    Spares,
}

impl AdviceKind {
    /// Each one.
    pub const ALL: [Self; 5] =
        [Self::Memory, Self::Straggler, Self::Data, Self::Servers, Self::Spares];
}

/// A finding and its remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Advice {
    pub kind: AdviceKind,
    pub message: String,
}

fn busy(step: &Breakdown) -> f64 {
    step.read + step.pull + step.compute + step.push
}

/// The lower one, so that of two workers the faster is the norm.
fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().checked_sub(1)? / 2).copied()
}

fn duration(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.1} ms"),
        ..2000.0 => format!("{ms:.0} ms"),
        _ => format!("{:.0} s", ms / 1e3),
    }
}

/// The worker that is far slower than the rest, going by the time that is its own.
pub(crate) fn straggler(workers: &[(u32, Breakdown)], is_async: bool) -> Option<(u32, Advice)> {
    let own = |step: &Breakdown| step.read + step.compute;
    let &(id, slow) = workers.iter().max_by(|a, b| own(&a.1).total_cmp(&own(&b.1)))?;
    let usual = |part: &dyn Fn(&Breakdown) -> f64| {
        median(workers.iter().filter(|(other, _)| *other != id).map(|(_, step)| part(step)))
    };
    let (norm, read) = (usual(&own)?, usual(&|step| step.read)?);
    let lag = own(&slow) - norm;
    if own(&slow) < SLOW_WORKER * norm || lag < usual(&busy)? / 2.0 {
        return None;
    }
    let check = match slow.read - read > lag / 2.0 {
        true => "It is slow to read: check its disk and network",
        false => "Check its log, and what else runs on its machine",
    };
    let effect = if is_async { "and its gradients are staler" } else { "which holds up its steps" };
    let (slow, norm) = (duration(own(&slow)), duration(norm));
    let message = format!(
        "Worker {id} is a straggler: it takes {slow} to read and compute a minibatch where others take {norm}, {effect}. \
         {check}, or end it with SIGTERM to have it replaced."
    );
    Some((id, Advice { kind: AdviceKind::Straggler, message }))
}

pub(crate) fn silent(id: u32, seconds: u64) -> Advice {
    let message = format!(
        "Worker {id} has not answered for {seconds} s. Others take over its work, or with none the job waits; \
         after --silence-timeout it is given up on."
    );
    Advice { kind: AdviceKind::Straggler, message }
}

pub(crate) fn data(step: &Breakdown) -> Option<Advice> {
    let share = step.read / busy(step);
    (share >= READ_SHARE).then(|| Advice {
        kind: AdviceKind::Data,
        message: format!(
            "The job waits on data: reading takes {:.0}% of a worker's time. Give each worker a spare core \
             for its reader, put the data on a faster disk, or lighten the model's transform.",
            100.0 * share
        ),
    })
}

/// `call_ms` is each server's time for a minibatch, and `cores` what the busiest of them uses.
pub(crate) fn servers(
    step: &Breakdown,
    call_ms: &[f64],
    (cores, wire): (f64, WirePrecision),
) -> Option<Advice> {
    let (share, calls) =
        ((step.pull + step.push) / busy(step), || call_ms.iter().copied().enumerate());
    let culprit = calls().max_by(|a, b| a.1.total_cmp(&b.1)).and_then(|(id, slow)| {
        let norm = median(calls().filter(|&(other, _)| other != id).map(|(_, ms)| ms))?;
        // With --prefetch, a slow call may be hidden behind compute.
        let felt = (slow - norm).min(step.pull + step.push);
        (slow >= SLOW_SERVER * norm && felt >= busy(step) / 4.0).then_some((id, slow, norm))
    });
    let percent = 100.0 * share;
    let message = match culprit {
        Some((id, slow, norm)) => format!(
            "The job waits on ps {id}: its calls take {} for a minibatch where other servers' take {}. \
             Check its machine and network, or end it with SIGTERM to have it replaced.",
            duration(slow),
            duration(norm)
        ),
        None if share >= SERVER_SHARE => {
            let remedy = match cores >= BUSY_CORES {
                true => {
                    "The servers are busy: add some with `gradhive scale`, or give them more cores"
                }
                false if step.pull + step.push < SLOW_CALLS_MS => {
                    "Each call is quick, so make fewer of them: raise --minibatch-size"
                }
                false if wire == WirePrecision::Int8 => {
                    "The servers are mostly idle, so the network holds the job back: raise --minibatch-size, which sends the dense weights less often"
                }
                false => {
                    "The servers are mostly idle, so the network holds the job back: send fewer bytes with --wire-precision int8, or raise --minibatch-size"
                }
            };
            format!(
                "The job waits on servers: pulls and pushes take {percent:.0}% of a worker's time. {remedy}."
            )
        }
        None => return None,
    };
    Some(Advice { kind: AdviceKind::Servers, message })
}

pub(crate) fn spares(note: &str, lanes: u32) -> Advice {
    let message = format!(
        "The job has spares: {note}. `gradhive scale JOB --num-workers {lanes}` frees their machines."
    );
    Advice { kind: AdviceKind::Spares, message }
}

/// `bytes_per_s` is the growth of all the servers that share `free_bytes` with server `id`.
pub(crate) fn memory(
    id: u32,
    (bytes_per_s, free_bytes): (f64, u64),
    growing_for_s: f64,
) -> Option<Advice> {
    let lasts_s = free_bytes as f64 / bytes_per_s;
    (lasts_s < growing_for_s).then(|| Advice {
        kind: AdviceKind::Memory,
        message: format!(
            "At this rate ps {id} runs out of memory in {}: tables take {} a minute, and {} is left. Add servers \
             on other machines with `gradhive scale`, or bound the tables with max_rows or min_count.",
            clock(lasts_s),
            HumanBytes((60.0 * bytes_per_s) as u64),
            HumanBytes(free_bytes)
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_servers_point_to_the_network_only_if_calls_are_slow() {
        for (pull, cores, wire, remedy) in [
            (9.0, 0.9, WirePrecision::Float32, "servers are busy"),
            (9.0, 0.1, WirePrecision::Float32, "--wire-precision int8"),
            (9.0, 0.1, WirePrecision::Int8, "back: raise --minibatch-size"),
            (0.5, 0.1, WirePrecision::Float32, "Each call is quick"),
        ] {
            let step = Breakdown { read: 0.0, pull, compute: 0.1, push: 0.1, wait: 0.0 };
            let message = servers(&step, &[], (cores, wire)).unwrap().message;
            assert!(message.contains(remedy), "{message}");
        }
    }
}
