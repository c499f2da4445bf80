//! What a job does beside its phases when it learns from a stream.
//!
//! The [`intake`] keeps one segment ahead of training. Each segment ends at a cut, where the job is *at
//! rest*: all holders have the same steps, and no worker has another. There the [`guard`] judges the loss,
//! and the [`publisher`] has the holders write what has changed.

mod bad_records;
mod guard;
mod intake;
mod publisher;
mod window;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use gradhive_core::stream::{FileMark, Offset, StreamState};
use gradhive_core::{Error, ErrorKind, Placement, Result, count, quoted};
use gradhive_model::spec::{ModelSpec, stream_table_rows};
use intake::Intake;
use publisher::Publisher;
use window::Window;

use super::checkpoints::Checkpoints;
use super::job::Job;
use super::position::Position;
use super::reports::Reports;
use super::status::StreamProgress;
use crate::outbox::{Attempt, beside};
use crate::requests::{DataInfo, StreamInfo};

#[derive(Debug)]
pub(super) struct Stream {
    data: Arc<DataInfo>,
    spec: Arc<ModelSpec>,
    intake: Intake,
    publisher: Publisher,
    pub window: Window,
    /// Present from the first recovery on.
    reports: Option<Reports>,
    /// The lowest step that some holder lacks.
    floor: u64,
    /// The cut that workers were last sent to in this generation.
    cut: u64,
    /// The version, while the job is at rest.
    rest: Option<u64>,
    /// The versions at which the guard's last stretch and its present one began, as far as this master has seen.
    stretches_began: [u64; 2],
    /// When a stop no longer waits for the segments that are in the journal.
    stop_deadline: Option<Instant>,
    /// The tables that the user has been told are nearly full.
    full_tables: Vec<String>,
}

/// Where the job stands in its stream.
fn state(job: &mut Job) -> &mut StreamState {
    job.journal.decisions.stream.as_mut().expect("each recovery makes sure of it")
}

fn progress(job: &mut Job) -> &mut StreamProgress {
    job.progress.stream.get_or_insert_default()
}

/// Notes in a checkpoint's `state` the files that had been read `before` the job went back to it, as files
/// that it has begun. Otherwise one that has been removed meanwhile would never be missed.
pub(super) fn requeue_files(state: &mut StreamState, before: &StreamState) {
    let identity = |mark: &FileMark| (mark.bytes, mark.modified, mark.xxh3.clone());
    let known = state.offsets_at(u64::MAX);
    // A file that was renamed is there under both names.
    let mut seen =
        HashSet::<_>::from_iter(known.values().filter_map(|own| own.file.as_ref()).map(identity));
    for (name, offset) in before.offsets_at(u64::MAX) {
        if let Some(mark) =
            offset.file.filter(|own| !known.contains_key(&name) && seen.insert(identity(own)))
        {
            let file = Some(FileMark { is_finished: false, ..mark });
            Arc::make_mut(&mut state.offsets).insert(name, Offset { next: 0, file });
        }
    }
}

impl Stream {
    pub(super) fn new(job: &Job, data: &Arc<DataInfo>, spec: &Arc<ModelSpec>) -> Result<Self> {
        if spec.schedule.needs_an_end(&data.plan) {
            return Err(Error::input(
                "the model's learning rate goes by epochs, evaluations or the job's end, and a stream has none; \
                 give --learning-rate-scheduler constant, or one that counts steps",
            ));
        }
        Ok(Self {
            intake: Intake::new(data.plan, job.now()),
            publisher: Publisher::new(job.now()),
            window: Window::new(job.config.settings.metrics_window(), job.now()),
            data: data.clone(),
            spec: spec.clone(),
            reports: None,
            floor: 0,
            cut: 0,
            rest: None,
            stretches_began: [0; 2],
            stop_deadline: None,
            full_tables: Vec::new(),
        })
    }

    fn info(&self) -> &StreamInfo {
        self.data.stream.as_ref().expect("it is a stream's data")
    }

    fn last_step(&self) -> u64 {
        self.data.plan.steps().min(self.info().last_step.unwrap_or(u64::MAX))
    }

    /// Drops the requests under way, since their generation is ending.
    pub(super) fn interrupt(&mut self) {
        self.intake.interrupt();
        self.publisher.interrupt();
        self.rest = None;
    }

    /// Goes on after a recovery, with holders that are at `position`.
    pub(super) fn resume(&mut self, job: &mut Job, position: &Position) -> Result<()> {
        let first =
            || StreamState { offsets: self.info().offsets.clone(), ..StreamState::default() };
        job.journal.decisions.stream.get_or_insert_with(first);
        if position.floor() < self.floor {
            self.window.clear();
        }
        (self.floor, self.cut, self.stretches_began) = (position.floor(), 0, [position.floor(); 2]);
        self.reports = Some(Reports::new((&self.spec, self.data.plan), position, job.clock.real));
        self.intake.resume(job, self.floor);
        self.publisher.resume(job);
        match self.newly_full(position).filter(|_| position.anywhere.end() == 0) {
            Some(why) => Err(Error::input(format!(
                "{why}, so the warm start would lose some; give it a max_rows of its own"
            ))),
            None => Ok(()),
        }
    }

    /// Says so if a table is near the bound that it has only by default, and has not been before.
    fn newly_full(&mut self, position: &Position) -> Option<String> {
        let (table, rows) =
            self.spec.tables.iter().zip(&position.rows).find(|&(table, &rows)| {
                let most = stream_table_rows(table.width);
                table.bounds.max_rows == Some(most)
                    && rows >= most / 10 * 9
                    && !self.full_tables.contains(&table.name)
            })?;
        self.full_tables.push(table.name.clone());
        let (name, most) = (quoted(&table.name), stream_table_rows(table.width));
        Some(format!(
            "the table {name} has {}, and in a stream it keeps {most} at most",
            count(*rows, "row")
        ))
    }

    pub(super) fn observe(&mut self, position: &Position) {
        self.floor = position.floor();
    }

    /// Takes the steps that it can.
    pub(super) fn advance(
        &mut self,
        job: &mut Job,
        placement: &Placement,
        checkpoints: &mut Checkpoints,
    ) -> Attempt<()> {
        let steps = self.floor..self.last_step();
        beside(self.intake.advance(job, steps, placement.generation))?;
        let is_last = self.rest.is_some_and(|version| self.is_over(job, version));
        beside(self.publisher.advance(job, (placement, checkpoints), (self.rest, is_last)))
    }

    /// Whether holders at `position` are at rest.
    pub(super) fn is_still(&self, position: &Position) -> bool {
        position.floor() == position.anywhere.end() && position.floor() >= self.cut
    }

    /// They are, from now until [`Self::begin_training`].
    pub(super) fn come_to_rest(
        &mut self,
        job: &mut Job,
        position: &Position,
        checkpoints: &Checkpoints,
    ) {
        self.floor = position.floor();
        if self.rest.replace(self.floor).is_none() {
            self.intake.note_trained(job, self.floor);
            self.guard(job, position, checkpoints);
            if let Some(news) = self.newly_full(position) {
                job.outbox.tell(format!(
                    "note: {news}; those that have gone unused the longest make room"
                ));
            }
        }
        self.report(job, position);
    }

    /// Stops the publishing if the loss has jumped.
    fn guard(&mut self, job: &mut Job, position: &Position, checkpoints: &Checkpoints) {
        // A rise may have begun in the last steps of the stretch before, too few to show in its mean.
        let (factor, [began, present]) =
            (job.config.settings.publish_guard(), self.stretches_began);
        let published = progress(job).published_version;
        let losses = &mut state(job).losses;
        let why = match self.publisher.is_held() {
            true => {
                guard::follow(losses, &position.least);
                None
            }
            false => guard::judge(losses, &position.least, factor),
        };
        if losses.records == position.least.records && self.floor != present {
            self.stretches_began = [present, self.floor];
        }
        if let Some(why) = why {
            // If some of the stretch has been published, serving goes back to before it. Step 0 has learnt nothing.
            let all = checkpoints.complete().iter().copied().chain(self.publisher.checkpoint());
            let sound = all.filter(|id| (1..=began).contains(&id.version)).max();
            self.publisher.hold(job, why, sound.filter(|_| published > Some(began)));
        }
    }

    /// Adds a line to the metrics, if one is due.
    pub(super) fn report(&mut self, job: &mut Job, position: &Position) {
        let is_last = self.is_over(job, position.floor());
        self.reports.iter_mut().for_each(|reports| reports.note(job, position, is_last));
    }

    pub(super) fn is_evaluation_due(&self, job: &Job) -> bool {
        self.window.is_due(job.now(), self.is_over(job, self.floor))
    }

    /// Whether the workers may be given `step`, once the journal is stored.
    pub(super) fn may_train(&self, step: u64) -> bool {
        step < self.intake.held_until().min(self.last_step()) && !self.publisher.is_copying()
    }

    /// Gives the cut to train to: the end of `steps`, or that of their first one's segment if that is sooner.
    pub(super) fn begin_training(&mut self, job: &mut Job, steps: Range<u64>) -> u64 {
        let segment = state(job).split_at(steps.start).1.first().expect("its records are held");
        (self.rest, self.cut) = (None, steps.end.min(segment.steps.end).min(self.last_step()));
        self.intake.note_training(job, steps.start..self.cut);
        self.cut
    }

    /// Whether a stop is to wait for the segments in the journal, and for an export. A user's does, for a while.
    pub(super) fn winds_down(&mut self, job: &Job) -> bool {
        const CTRL_C: ErrorKind = ErrorKind::Signal(2);
        let deadline = *self.stop_deadline.get_or_insert(job.now() + job.config.silence_timeout.0);
        let is_users =
            job.stop.as_ref().is_some_and(|why| matches!(why.kind, ErrorKind::Stopped | CTRL_C));
        is_users && (job.now() < deadline || self.is_over(job, self.floor))
    }

    fn is_over(&self, job: &Job, version: u64) -> bool {
        version >= self.last_step() || self.reason_to_finish(job, version).is_some()
    }

    /// Why the job ends at `version`, for any reason but `--max-steps`.
    pub(super) fn reason_to_finish(&self, job: &Job, version: u64) -> Option<String> {
        if self.info().last_step.is_some_and(|last| version >= last) {
            return Some(format!("replayed {}", count(version, "step")));
        }
        if version < job.journal.decisions.stream.as_ref()?.end_step() {
            return None;
        }
        let idle = job.config.settings.idle_timeout.filter(|_| self.intake.has_run_dry());
        let idle = idle
            .map(|limit| format!("had no record for {limit}, after {}", count(version, "step")));
        job.stop.as_ref().map(Error::to_string).or(idle)
    }

    /// Whether all that a job at rest may publish has been published.
    pub(super) fn has_published_all(&self) -> bool {
        self.rest.is_none_or(|version| self.publisher.has_published(version))
    }
}
