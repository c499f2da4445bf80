//! What a job says about the processors that its workers compute on.

use gradhive_core::{WorkerId, printable};

use super::job::Job;
use crate::messages::Processor;

/// The journal is written often, so it must stay small.
const MOST_KINDS: usize = 32;

/// Takes the `processor` of a worker that has just joined.
pub(super) fn note(
    job: &mut Job,
    worker: WorkerId,
    Processor { gpu, kind, why_no_gpu }: Processor,
) {
    let kind = printable(&kind);
    if let Some(gpu) = gpu {
        job.outbox.tell(format!("worker {worker} computes on GPU {gpu}, with {kind}"));
    }
    if let Some(why) = why_no_gpu {
        job.outbox.tell(format!(
            "warning: worker {worker} computes on the CPU, though its machine has a CUDA driver: {}. \
             Install a driver that suits its torch, or give --device cpu",
            printable(&why)
        ));
    }
    let (known, settings) = (&mut job.journal.processors, &job.config.settings);
    if kind.is_empty() || known.contains(&kind) || known.len() == MOST_KINDS {
        return;
    }
    let promises_same_bits = !settings.use_async && settings.sync_version_tolerance == 0;
    if let Some(other) = known.first().filter(|_| promises_same_bits) {
        job.outbox.tell(format!(
            "warning: worker {worker} computes with {kind}, and another has with {other}. They round \
             differently, so another run of this job may not give the same bits; for that, use one \
             kind of machine"
        ));
    }
    known.insert(kind);
}
