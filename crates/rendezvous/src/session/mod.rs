//! A meeting's course, from the first arrival to the verdict. No clock, lock or socket.

mod calls;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradhive_core::printable;
use gradhive_core::settings::Span;
use gradhive_rpc::proto::{
    Application, AttendRequest, AttendResponse, Cluster, Copy, Ending, Stage, Terms, Verdict,
};

use crate::barrier::Rounds;
use crate::kv_store::KvStore;
use crate::lineup;
use crate::terms::{listed, name_of, total_slots};

/// For a slot whose connection has closed to call again.
const HANG_UP_GRACE: Duration = Duration::from_secs(3);
/// A slot that lives calls several times in this.
const OVERDUE: Duration = Duration::from_millis(1500);
/// For copies that started with a refused one to hear why, and for all to hear the verdict.
const FAREWELL: Duration = Duration::from_secs(2);

/// Why a call is not answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// A newcomer belongs to the next meeting.
    ComeAgain,
    /// The caller's meeting or attempt has ended, for this cause.
    Ended(String),
    Invalid(String),
}

/// How long the slots are waited for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    pub arrival: Duration,
    pub silence: Duration,
}

#[derive(Debug)]
struct Attendee {
    id: u64,
    application: Application,
    /// The latest that it has applied for.
    attempt: u32,
    calls: u64,
    deadline: Instant,
    has_hung_up: bool,
    /// Lost, or has heard the verdict.
    is_gone: bool,
}

/// All that a retry must not see.
#[derive(Debug, Default)]
pub(crate) struct Attempt {
    pub number: u32,
    pub copies: Vec<Copy>,
    pub endings: BTreeMap<u32, Ending>,
    pub verdict: Option<Verdict>,
    /// Horovod's, which anyone can write to.
    pub gloo: KvStore,
    store: KvStore,
    /// Of the ranked copies, and of all.
    rounds: [Rounds; 2],
    may_restart: bool,
}

/// The host's state of one meeting: who attends, and how far the current attempt has come.
#[derive(Debug)]
pub(crate) struct Session {
    pub id: u64,
    pub attempt: Attempt,
    /// The causes of the attempts that were restarted.
    pub restarts: Vec<String>,
    /// Grows whenever a waiting call may have its answer.
    pub revision: u64,
    terms: Terms,
    timeouts: Timeouts,
    /// The slot of the process that holds this, and its port for Horovod.
    host: (u64, u32),
    slots: Vec<Attendee>,
    stage: Stage,
    since: Instant,
    last_tick: Instant,
}

impl Session {
    pub(crate) fn new(
        id: u64,
        terms: Terms,
        timeouts: Timeouts,
        host: (u64, u32),
        now: Instant,
    ) -> Self {
        let (attempt, restarts, revision, slots) = Default::default();
        Self {
            id,
            attempt,
            restarts,
            revision,
            terms,
            timeouts,
            host,
            slots,
            stage: Stage::Gathering,
            since: now,
            last_tick: now,
        }
    }

    /// Takes a slot's news. Returns the call's number, for [`Self::hang_up`].
    pub(crate) fn attend(&mut self, request: &AttendRequest, now: Instant) -> Result<u64, Refusal> {
        if ![0, self.id].contains(&request.meeting) {
            return Err(Refusal::Ended("another meeting has taken the place of this one".into()));
        }
        let application = request.application.clone().unwrap_or_default();
        let at = match self.slots.iter().position(|slot| slot.id == request.slot) {
            Some(at) => at,
            None => self.admit(request.slot, &application, now)?,
        };
        let slot = &mut self.slots[at];
        (slot.calls, slot.deadline, slot.has_hung_up) =
            (slot.calls + 1, now + self.timeouts.silence, false);
        slot.is_gone |= request.seen() == Stage::Over;
        let (call, is_current) = (slot.calls, request.attempt == self.attempt.number);
        if is_current && slot.attempt < request.attempt {
            (slot.attempt, slot.application) = (request.attempt, application);
        }
        if let Some(objection) = request.objection.as_ref().filter(|_| self.stage != Stage::Over) {
            let cause =
                format!("{}: {}", self.name_of_slot(request.slot), printable(&objection.cause));
            self.end(objection.exit_code.clamp(1, 255), cause, false, now);
        }
        for ending in request.endings.iter().filter(|_| is_current) {
            self.note(request.slot, ending, now);
        }
        self.settle(now);
        Ok(call)
    }

    fn admit(
        &mut self,
        id: u64,
        application: &Application,
        now: Instant,
    ) -> Result<usize, Refusal> {
        let terms = application.terms.clone().unwrap_or_default();
        crate::terms::check_request(&terms, application.role.as_deref(), application.rank)
            .map_err(|error| Refusal::Invalid(error.message))?;
        if application.ports.len() as u32 != terms.procs_per_host {
            return Err(Refusal::Invalid("a slot needs a port for each copy".into()));
        }
        let is_open = match self.stage {
            // It may be the retry of one that has just died.
            Stage::Gathering | Stage::Running => !self.slots.iter().any(|slot| slot.has_hung_up),
            _ => self.awaits_latecomers(now),
        };
        if !is_open {
            return Err(Refusal::ComeAgain);
        }
        if let Some(why) = lineup::objection(&self.terms, &self.applications(), application) {
            // It may be the retry of one whose machine is lost.
            let is_overdue =
                |slot: &Attendee| slot.deadline + OVERDUE < now + self.timeouts.silence;
            if self.stage != Stage::Ending && self.slots.iter().any(is_overdue) {
                return Err(Refusal::ComeAgain);
            }
            self.end(2, why, false, now);
        }
        let (application, attempt) = (application.clone(), 0);
        self.slots.push(Attendee {
            id,
            application,
            attempt,
            calls: 0,
            deadline: now,
            has_hung_up: false,
            is_gone: false,
        });
        Ok(self.slots.len() - 1)
    }

    fn awaits_latecomers(&self, now: Instant) -> bool {
        let is_refused =
            self.attempt.verdict.as_ref().is_some_and(|verdict| verdict.exit_code == 2);
        self.stage == Stage::Ending
            && is_refused
            && self.attempt.copies.is_empty()
            && now < self.since + FAREWELL
    }

    fn note(&mut self, slot: u64, ending: &Ending, now: Instant) {
        let copy = self.attempt.copies.get(ending.copy as usize).filter(|copy| copy.slot == slot);
        let Some(name) =
            copy.map(name_of).filter(|_| !self.attempt.endings.contains_key(&ending.copy))
        else {
            return;
        };
        let outcome = printable(&ending.outcome);
        if ending.exit_code != Some(0) && self.stage == Stage::Running {
            self.end(1, format!("{name} {outcome}"), true, now);
        }
        self.attempt.endings.insert(ending.copy, Ending { outcome, ..ending.clone() });
    }

    /// What the slot that sent `request` is to hear now.
    pub(crate) fn answer(&self, request: &AttendRequest) -> AttendResponse {
        let is_behind = request.attempt < self.attempt.number && self.stage != Stage::Over;
        let is_lost = self.slots.iter().any(|slot| slot.id == request.slot && slot.is_gone);
        let (stage, verdict) = match () {
            () if is_lost => (Stage::Over, self.attempt.verdict.clone()),
            () if is_behind => (
                Stage::Restarting,
                self.restarts.last().map(|cause| Verdict { exit_code: 1, cause: cause.clone() }),
            ),
            () => (self.stage, self.attempt.verdict.clone()),
        };
        let is_news =
            matches!(stage, Stage::Running | Stage::Ending) && request.seen() <= Stage::Gathering;
        AttendResponse {
            meeting: self.id,
            stage: stage.into(),
            cluster: is_news.then(|| self.cluster()),
            verdict,
            host: self.name_of_slot(self.host.0),
        }
    }

    fn cluster(&self) -> Cluster {
        Cluster { copies: self.attempt.copies.clone(), gloo_port: self.host.1 }
    }

    /// The connection of `slot`'s waiting `call` has closed.
    pub(crate) fn hang_up(&mut self, slot: u64, call: u64, now: Instant) {
        if let Some(slot) = self.slots.iter_mut().find(|own| own.id == slot && own.calls == call) {
            (slot.has_hung_up, slot.deadline) = (true, slot.deadline.min(now + HANG_UP_GRACE));
        }
    }

    /// Call several times a second.
    pub(crate) fn tick(&mut self, now: Instant) {
        let pause = now - std::mem::replace(&mut self.last_tick, now);
        // This process was frozen, so it can't tell who was silent.
        if pause > Duration::from_secs(1) {
            self.slots.iter_mut().for_each(|slot| slot.deadline += pause);
            self.since += pause;
        }
        while let Some(at) =
            self.slots.iter().position(|slot| !slot.is_gone && slot.deadline <= now)
        {
            self.slots[at].is_gone = true;
            let Attendee { id, has_hung_up, .. } = self.slots[at];
            let outcome = match has_hung_up {
                true => "was lost: its process has ended, or its connection".to_owned(),
                false => {
                    format!("was lost: it has been silent for {}", Span(self.timeouts.silence))
                }
            };
            if self.stage != Stage::Over {
                self.end(1, format!("{} {outcome}", self.name_of_slot(id)), false, now);
            }
            for (copy, _) in (0..).zip(&self.attempt.copies).filter(|(_, copy)| copy.slot == id) {
                self.attempt.endings.entry(copy).or_insert(Ending {
                    copy,
                    exit_code: None,
                    outcome: outcome.clone(),
                });
            }
        }
        if self.stage == Stage::Gathering && now >= self.since + self.timeouts.arrival {
            let (who, waited) =
                (lineup::missing(&self.terms, &self.applications()), Span(self.timeouts.arrival));
            self.end(1, format!("{who}, in {waited}; check that all start with one meeting place, or raise --connect-timeout"), false, now);
        }
        self.settle(now);
    }

    fn settle(&mut self, now: Instant) {
        let applied = self.slots.iter().filter(|slot| slot.attempt == self.attempt.number);
        if self.stage == Stage::Gathering && applied.count() as u32 == total_slots(&self.terms) {
            let slots = Vec::from_iter(self.slots.iter().map(|slot| (slot.id, &slot.application)));
            match lineup::lay_out(&self.terms, &slots) {
                Ok(copies) => {
                    let ranked = copies.iter().filter(|copy| copy.rank.is_some()).count();
                    self.attempt.rounds =
                        [ranked, copies.len()].map(|size| Rounds::new(size as u32));
                    self.attempt.copies = copies;
                    self.enter(Stage::Running, now);
                }
                Err(why) => self.end(2, why, false, now),
            }
        }
        if self.stage == Stage::Running {
            let Attempt { copies, endings, .. } = &self.attempt;
            if let Some(why) = self.deadlock(now) {
                self.end(1, why, true, now);
            } else if (0..)
                .zip(copies)
                .all(|(at, copy)| copy.rank.is_none() || endings.contains_key(&at))
            {
                self.end(0, "every worker succeeded".into(), false, now);
            }
        }
        if self.has_wound_down(now) && self.attempt.may_restart {
            let next = Attempt { number: self.attempt.number + 1, ..Attempt::default() };
            self.restarts.extend(
                std::mem::replace(&mut self.attempt, next).verdict.map(|verdict| verdict.cause),
            );
            self.enter(Stage::Gathering, now);
        }
    }

    /// Why a barrier that some wait at will not open.
    fn deadlock(&self, now: Instant) -> Option<String> {
        let Attempt { rounds, copies, endings, .. } = &self.attempt;
        rounds.iter().filter_map(Rounds::awaited).find_map(|(name, deadline, awaited)| {
            let (ended, living): (Vec<u32>, Vec<u32>) =
                awaited.partition(|copy| endings.contains_key(copy));
            let names = |these: &[u32]| {
                listed(&Vec::from_iter(these.iter().map(|&at| name_of(&copies[at as usize]))))
            };
            let barrier = calls::barrier_called(name);
            match () {
                () if !ended.is_empty() => {
                    Some(format!("{} ended without coming to {barrier}", names(&ended)))
                }
                () => (now >= deadline).then(|| {
                    format!("{} didn't come to {barrier} within its timeout", names(&living))
                }),
            }
        })
    }

    /// The first cause stands, but a later one may rule out a restart.
    fn end(&mut self, exit_code: u32, cause: String, may_restart: bool, now: Instant) {
        self.attempt.may_restart &= may_restart;
        if self.attempt.verdict.is_none() {
            self.attempt.may_restart = may_restart && self.attempt.number < self.terms.max_restarts;
            self.attempt.verdict = Some(Verdict { exit_code, cause });
            self.enter(Stage::Ending, now);
        }
    }

    fn enter(&mut self, stage: Stage, now: Instant) {
        (self.stage, self.since) = (stage, now);
        self.revision += 1;
    }

    /// Whether no copy runs any more, so that the summary can be written.
    pub(crate) fn has_wound_down(&self, now: Instant) -> bool {
        self.stage == Stage::Ending
            && self.attempt.endings.len() == self.attempt.copies.len()
            && !self.awaits_latecomers(now)
    }

    /// Lets the slots go, once the summary has been `written`.
    pub(crate) fn adjourn(&mut self, written: gradhive_core::Result<()>, now: Instant) {
        if let (Err(error), Some(verdict @ Verdict { exit_code: 0, .. })) =
            (written, &mut self.attempt.verdict)
        {
            *verdict = Verdict { exit_code: 1, cause: error.message };
        }
        self.enter(Stage::Over, now);
    }

    /// Whether nobody needs the host any more.
    pub(crate) fn is_deserted(&self, now: Instant) -> bool {
        self.stage == Stage::Over
            && (now >= self.since + FAREWELL || self.slots.iter().all(|slot| slot.is_gone))
    }

    fn applications(&self) -> Vec<&Application> {
        self.slots.iter().map(|slot| &slot.application).collect()
    }

    fn name_of_slot(&self, id: u64) -> String {
        let copies =
            Vec::from_iter(self.attempt.copies.iter().filter(|copy| copy.slot == id).map(name_of));
        match self.slots.iter().find(|slot| slot.id == id) {
            Some(slot) if copies.is_empty() => lineup::describe(&slot.application),
            Some(_) => listed(&copies),
            None => "the copy that hosts the meeting".to_owned(),
        }
    }
}
