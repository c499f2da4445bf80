//! The actions that a coordinator has decided on, and the requests that await their answers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use gradhive_core::stream::{Arrival, StreamOp};
use gradhive_core::{Error, Generation, Holder, PlacedShard, Placement, Result, ShardRef, Task};
use gradhive_storage::EventKind;

use crate::messages::Action;
use crate::requests::{Answer, Bulk, Call, FromAnswer, Request, RequestId, StoreOp};

/// Why a phase can't go any further just now.
#[derive(Debug)]
pub(crate) enum Halt {
    /// It needs another event first. Nothing is wrong, and it is asked again after each one.
    Waiting,
    /// Something went wrong.
    Failed(Error),
    /// A task has killed too many workers, the last of them as `cause` says.
    Poisoned { task: Task, cause: String },
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What a phase gets when it tries to go on. `?` on it returns early while an answer has yet to come,
/// so the code before a `?` runs again after the next event, and must be safe to repeat.
pub(crate) type Attempt<T> = std::result::Result<T, Halt>;

/// Goes on only once `condition` holds.
pub(crate) fn wait_until(condition: bool) -> Attempt<()> {
    if condition { Ok(()) } else { Err(Halt::Waiting) }
}

/// For work that runs beside the phases, and so halts none except by failing.
pub(crate) fn beside(attempt: Attempt<()>) -> Attempt<()> {
    match attempt {
        Err(Halt::Waiting) => Ok(()),
        other => other,
    }
}

/// Requests whose answers will each be a `T`. Dropping it cancels those that are still under way.
#[derive(Debug)]
pub(crate) struct Pending<T> {
    number: u64,
    _wanted: Arc<()>,
    answer: PhantomData<fn() -> T>,
}

#[derive(Debug)]
struct Awaited {
    /// Dead once the [`Pending`] has been dropped.
    wanted: Weak<()>,
    answers: Vec<Option<Result<Answer>>>,
}

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    actions: Vec<Action>,
    last_number: u64,
    awaited: BTreeMap<u64, Awaited>,
    /// Writes that no phase has a [`Pending`] for. If one fails, so does the job.
    background: BTreeSet<u64>,
}

impl Outbox {
    pub(crate) fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    /// Tells the person running the job.
    pub(crate) fn tell(&mut self, message: impl Display) {
        self.tell_as(EventKind::Other, message);
    }

    /// The same, for an event that the live page sets apart.
    pub(crate) fn tell_as(&mut self, kind: EventKind, message: impl Display) {
        self.push(Action::Tell(kind, message.to_string()));
    }

    /// Makes a call to every copy in `placement`. `call` is given the copy's place in
    /// [`Placement::copies`], and its shard.
    pub(crate) fn call_each<T>(
        &mut self,
        placement: &Placement,
        call: impl Fn(usize, &PlacedShard) -> Call,
    ) -> Pending<T> {
        let generation = placement.generation;
        self.send(placement.copies().enumerate().map(|(place, (shard, holder))| {
            let call = call(place, &placement.shards[shard.0 as usize]);
            Request::Call(ShardRef { generation, shard }, holder.clone(), call)
        }))
    }

    /// Makes a call that is for a whole process, whichever shards it has, to each of `holders`.
    pub(crate) fn call_holders<'a, T>(
        &mut self,
        generation: Generation,
        holders: impl IntoIterator<Item = &'a Holder>,
        call: Call,
    ) -> Pending<T> {
        let request =
            |to: &Holder| Request::Call(ShardRef::first(generation), to.clone(), call.clone());
        self.send(holders.into_iter().map(request))
    }

    /// Makes the same call to every copy in `placement`.
    pub(crate) fn call_all<T>(&mut self, placement: &Placement, call: Call) -> Pending<T> {
        self.call_each(placement, |_, _| call.clone())
    }

    pub(crate) fn store<T>(&mut self, operation: StoreOp) -> Pending<T> {
        self.send([Request::Store(operation)])
    }

    pub(crate) fn bulk<T>(&mut self, work: Bulk) -> Pending<T> {
        self.send([Request::Bulk(work)])
    }

    pub(crate) fn stream(&mut self, operation: StreamOp) -> Pending<Arrival> {
        self.send([Request::Stream(operation)])
    }

    /// Sends a write that the caller need not wait for, and returns its number.
    pub(crate) fn store_in_background(&mut self, operation: StoreOp) -> u64 {
        self.last_number += 1;
        let id = RequestId { number: self.last_number, part: 0 };
        self.push(Action::Send(id, Request::Store(operation)));
        self.background.insert(id.number);
        id.number
    }

    /// Whether the background write of this number has finished.
    pub(crate) fn is_stored(&self, number: u64) -> bool {
        !self.background.contains(&number)
    }

    fn send<T>(&mut self, requests: impl IntoIterator<Item = Request>) -> Pending<T> {
        self.last_number += 1;
        let (number, wanted, mut answers) = (self.last_number, Arc::new(()), Vec::new());
        for (part, request) in requests.into_iter().enumerate() {
            self.push(Action::Send(RequestId { number, part }, request));
            answers.push(None);
        }
        self.awaited.insert(number, Awaited { wanted: Arc::downgrade(&wanted), answers });
        Pending { number, _wanted: wanted, answer: PhantomData }
    }

    /// Keeps an answer for whoever awaits it. Fails if it says that a background write has failed.
    pub(crate) fn receive(&mut self, id: RequestId, answer: Result<Answer>) -> Result<()> {
        if self.background.remove(&id.number) {
            return answer.map(drop);
        }
        if let Some(awaited) = self.awaited.get_mut(&id.number) {
            awaited.answers[id.part] = Some(answer);
        }
        Ok(())
    }

    /// The answers to all of `pending`, in order. It fails as soon as one of them has.
    pub(crate) fn answers<T: FromAnswer>(&self, pending: &Pending<T>) -> Attempt<Vec<T>> {
        let answers = &self.awaited[&pending.number].answers;
        if let Some(error) = answers.iter().flatten().find_map(|answer| answer.as_ref().err()) {
            return Err(error.clone().into());
        }
        wait_until(answers.iter().all(Option::is_some))?;
        let typed = |answer: &Answer| T::from_answer(answer.clone());
        let all = answers.iter().flatten().flatten().map(typed).collect::<Option<_>>();
        Ok(all.expect("each request gets the kind of answer that its comment names"))
    }

    /// The answer to a single request.
    pub(crate) fn answer<T: FromAnswer>(&self, pending: &Pending<T>) -> Attempt<T> {
        Ok(self.answers(pending)?.remove(0))
    }

    /// All that is to be done, including the cancellation of requests that are no longer awaited.
    pub(crate) fn take_actions(&mut self) -> Vec<Action> {
        self.awaited.retain(|&number, awaited| {
            let is_wanted = awaited.wanted.strong_count() > 0;
            if !is_wanted && awaited.answers.iter().any(Option::is_none) {
                self.actions.push(Action::Cancel(number));
            }
            is_wanted
        });
        std::mem::take(&mut self.actions)
    }
}
