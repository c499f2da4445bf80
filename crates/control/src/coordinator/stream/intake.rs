//! Has the master read the stream: the segments that are in the journal first, and then new ones.

use std::ops::Range;
use std::time::{Duration, Instant};

use gradhive_core::stream::{Arrival, Lag, Segment, StreamOp};
use gradhive_core::{Generation, Plan};

use super::bad_records::BadRecords;
use super::{progress, state};
use crate::coordinator::job::Job;
use crate::outbox::{Attempt, Halt, Pending};
use crate::requests::StoreOp;

/// One is being trained on, and the next is ready when that ends.
const UNTRAINED_SEGMENTS: usize = 2;
/// A segment is sized to take a quarter of `--publish-interval`, and no longer than this.
const LONGEST_TRAINING: Duration = Duration::from_secs(2);
/// From one segment to the next, its size grows by this factor at most.
const GROWTH: u64 = 4;
const MOST_RECORDS: u64 = 1 << 18;

#[derive(Debug)]
pub(super) struct Intake {
    plan: Plan,
    /// The master has the records of the untrained steps before this one.
    held_until: u64,
    /// With whether it is for a new segment.
    asking: Option<(Pending<Arrival>, bool)>,
    /// Of the next segment.
    most_steps: u64,
    /// The steps that are being trained, and since when.
    training: Option<(Range<u64>, Instant)>,
    /// What the master has yet to read.
    unread: Option<Lag>,
    /// When the stream last had something to read, or might have had.
    active_at: Instant,
    has_run_dry: bool,
    bad_records: BadRecords,
}

impl Intake {
    pub(super) fn new(plan: Plan, now: Instant) -> Self {
        Self {
            plan,
            held_until: 0,
            asking: None,
            most_steps: GROWTH,
            training: None,
            unread: None,
            active_at: now,
            has_run_dry: false,
            bad_records: BadRecords::default(),
        }
    }

    pub(super) fn held_until(&self) -> u64 {
        self.held_until
    }

    /// Whether nothing has come for `--idle-timeout`. It then reads no more.
    pub(super) fn has_run_dry(&self) -> bool {
        self.has_run_dry
    }

    pub(super) fn interrupt(&mut self) {
        (self.asking, self.training) = (None, None);
    }

    /// Goes on from the journal, with holders that have every step before `floor`.
    pub(super) fn resume(&mut self, job: &mut Job, floor: u64) {
        (self.held_until, self.active_at, self.has_run_dry) = (floor, job.now(), false);
        let offsets = state(job).offsets_at(u64::MAX);
        self.asking = Some((job.outbox.stream(StreamOp::Seek(offsets)), false));
    }

    pub(super) fn note_training(&mut self, job: &Job, steps: Range<u64>) {
        self.training = Some((steps, job.clock.real));
    }

    /// Sizes the next segments by how long the steps up to `version` took.
    pub(super) fn note_trained(&mut self, job: &Job, version: u64) {
        let Some((steps, began)) = self.training.take().filter(|(steps, _)| steps.end == version)
        else {
            return;
        };
        let target = (job.config.settings.publish_interval() / 4).min(LONGEST_TRAINING);
        let (count, took) = (steps.end - steps.start, job.clock.real - began);
        let fitting = (count as f64 * target.as_secs_f64() / took.as_secs_f64().max(1e-6)) as u64;
        // A short segment says nothing of a long one, unless even that took too long.
        let least = if took < target { self.most_steps } else { 1 };
        let most = (MOST_RECORDS / self.plan.step_records()).max(1);
        self.most_steps = fitting.min(GROWTH * count).max(least).min(most);
    }

    /// Reads on, for the `steps` that the job has yet to take.
    pub(super) fn advance(
        &mut self,
        job: &mut Job,
        steps: Range<u64>,
        generation: Generation,
    ) -> Attempt<()> {
        self.show_lag(job, steps.start);
        loop {
            if let Some((asking, is_new)) = &self.asking {
                let (arrival, is_new) = (job.outbox.answer(asking), *is_new);
                let arrival = match arrival {
                    // What has been trained is saved first, since its records may not be there to read again.
                    Err(Halt::Failed(error)) => {
                        job.request_stop(error);
                        return Err(Halt::Waiting);
                    }
                    arrival => arrival?,
                };
                self.asking = None;
                self.receive(job, arrival, is_new.then_some((steps.start, generation)));
                self.show_lag(job, steps.start);
            }
            let (is_stopping, state) = (job.stop.is_some(), state(job));
            let untrained =
                state.split_at(steps.start).1.iter().filter(|own| !own.steps.is_empty());
            let (first_step, ahead) = (state.end_step(), untrained.clone().count());
            let wants_more =
                ahead < UNTRAINED_SEGMENTS && first_step < steps.end && !self.has_run_dry;
            let operation = match { untrained }.find(|own| own.steps.end > self.held_until) {
                Some(segment) => StreamOp::Retake(segment.clone()),
                None if wants_more && !is_stopping => {
                    let most_steps = self.most_steps.min(steps.end - first_step);
                    StreamOp::Take {
                        first_step,
                        most_records: most_steps * self.plan.step_records(),
                    }
                }
                None => return Err(Halt::Waiting),
            };
            let is_new = matches!(operation, StreamOp::Take { .. });
            self.asking = Some((job.outbox.stream(operation), is_new));
        }
    }

    /// For a new segment, it is given the step that the holders are at, and their generation.
    fn receive(&mut self, job: &mut Job, arrival: Arrival, new_at: Option<(u64, Generation)>) {
        let Arrival { segment, bad_records, lag, is_caught_up, outage, notes } = arrival;
        notes.into_iter().for_each(|note| job.outbox.tell(note));
        // A seek says nothing of the stream.
        if new_at.is_some() || segment.is_some() || outage.is_some() {
            note_outage(job, outage);
        }
        self.unread = lag.or(self.unread);
        if !is_caught_up || segment.as_ref().is_some_and(|own| own.records + own.skipped > 0) {
            self.active_at = job.now();
        }
        // Only a look for new records shows that there are none, however long a seek has taken.
        let limit = job.config.settings.idle_timeout.filter(|_| new_at.is_some());
        self.has_run_dry = limit.is_some_and(|limit| {
            job.now() - self.active_at >= limit.0.max(Duration::from_millis(1))
        });
        let Some(segment) = segment else { return };
        let end = segment.steps.end;
        if let Some((floor, generation)) = new_at {
            // A job that is stopping leaves it for the next, which reads it again.
            if job.stop.is_some() || !self.bad_records.admit(job, &segment, &bad_records) {
                return;
            }
            journal(job, segment, floor, generation);
        }
        self.held_until = end;
    }

    fn show_lag(&self, job: &mut Job, floor: u64) {
        let untrained = state(job).split_at(floor).1.iter();
        let is_last_of_file = |own: &&gradhive_core::stream::OffsetRange| {
            own.start < own.end && own.file.as_ref().is_some_and(|mark| mark.is_finished)
        };
        progress(job).lag = self.unread.map(|unread| match unread {
            Lag::Records(records) => {
                Lag::Records(records + untrained.map(|own| own.records).sum::<u64>())
            }
            Lag::Files(files) => Lag::Files(
                files
                    + untrained.flat_map(|own| &own.ranges).filter(is_last_of_file).count() as u64,
            ),
        });
    }
}

fn journal(job: &mut Job, segment: Segment, floor: u64, generation: Generation) {
    if let Some((id, page)) = state(job).turn_page(floor, generation) {
        job.outbox.store_in_background(StoreOp::WritePage(id, page.into()));
    }
    state(job).segments.push(segment);
    job.write_journal();
}

/// Tells the user when an outage begins, and when it ends.
fn note_outage(job: &mut Job, outage: Option<String>) {
    match (std::mem::replace(&mut progress(job).outage, outage.clone()), outage) {
        (None, Some(why)) => job.outbox.tell(format!("warning: {why}; the job waits for it")),
        (Some(_), None) => job.outbox.tell("the stream can be read again"),
        _ => {}
    }
}
