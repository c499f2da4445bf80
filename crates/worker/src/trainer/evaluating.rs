//! The compute thread's part of an evaluation.

use std::sync::Arc;
use std::time::Instant;

use gradhive_control::PullReply;
use gradhive_core::{LeaseId, MinibatchId, Result};
use gradhive_model::engine::{NamedOutput, Wanted};
use gradhive_model::metrics::{Metric, MetricState};
use gradhive_model::values::Columns;
use gradhive_score::Ranker;

use super::{Trainer, call};
use crate::access::Halt;
use crate::control::{Score, TaskResult};
use crate::feed::{Prepared, Transformer};
use crate::gradient;
use crate::router::{Pull, pull_replies};
use crate::session::Session;

/// Why the catalogue's vectors could not be made.
enum NoVectors {
    /// The servers have gone on, which they do only once other workers have finished this evaluation.
    TooLate,
    Halt(Halt),
}

impl<E: Into<Halt>> From<E> for NoVectors {
    fn from(halt: E) -> Self {
        Self::Halt(halt.into())
    }
}

impl Trainer<'_> {
    /// Adds a minibatch, whose weights the engine has, to what its `lease` has found so far.
    pub(super) fn evaluate(
        &mut self,
        session: &mut Session,
        (lease, version, epochs): (LeaseId, u64, u64),
        (minibatch, prepared): (MinibatchId, Prepared),
    ) -> Result<Option<Box<Score>>, Halt> {
        let (mut score, inputs) =
            (session.take_score(lease), prepared.inputs((0, minibatch), epochs));
        let outputs =
            self.evaluator.add(&mut *self.engine, (version, minibatch, inputs), &mut score)?;
        score.metrics.ids.add(&self.spec.tables, &prepared.lookups, &session.router.stored);
        if let (Some(split), Some(ranker)) = (&self.data.validation, self.ranker()?) {
            session.item_vectors.take_if(|(own, _)| *own != version);
            if session.item_vectors.is_none() {
                let mut transformer = Transformer::new((self.spec, &*self.engine));
                let run = |items| {
                    self.run_on_items(session, (version, epochs), (items, &mut transformer))
                };
                match ranker.item_vectors(run) {
                    Ok(vectors) => session.item_vectors = Some((version, vectors)),
                    Err(NoVectors::TooLate) => return Ok(None),
                    Err(NoVectors::Halt(halt)) => return Err(halt),
                }
            }
            let (_, items) = session.item_vectors.as_ref().expect("they have just been made");
            let records = (&prepared.batch, minibatch.0 * split.plan.minibatch_size);
            ranker.add_ranks((items, &outputs), records, &self.spec.metrics, &mut score.metrics)?;
        }
        self.watch.discard(Instant::now());
        Ok(Some(score))
    }

    /// `None` unless the job evaluates by ranking its catalogue.
    fn ranker(&mut self) -> Result<Option<Arc<Ranker>>> {
        let ranks =
            self.data.validation.is_some() && self.spec.metrics.iter().any(Metric::ranks_catalogue);
        if let Some(files) = self.data.ranking.as_ref().filter(|_| ranks && self.ranker.is_none()) {
            self.ranker = Some(Ranker::open(self.data.schema.clone(), files)?.into());
        }
        Ok(self.ranker.clone())
    }

    /// Pulls the rows of some `items` of the catalogue, and gives the model's outputs for them.
    fn run_on_items(
        &mut self,
        session: &mut Session,
        (version, epochs): (u64, u64),
        (items, transformer): (Columns, &mut Transformer),
    ) -> Result<Vec<NamedOutput>, NoVectors> {
        let prepared = transformer
            .for_evaluation(items.into_batch(self.data.schema.clone()), MinibatchId(0))?;
        let pull =
            Pull { step: version, dense: false, evaluation: true, lookups: &prepared.lookups };
        let sent = session.link.send(session.router.requests(&[], Some(pull)), Vec::new());
        let answers = call(self.runtime, self.control, sent)?;
        let replies = Vec::from_iter(answers.into_iter().map(|(reply, _)| reply));
        if pull_replies(&replies)
            .iter()
            .any(|reply| matches!(reply, PullReply::Past(_) | PullReply::NotYet))
        {
            return Err(NoVectors::TooLate);
        }
        session.router.unpack(pull, replies, &mut *self.engine)?;
        // A large catalogue takes long, and the master must not take this worker for stuck.
        self.control.note_progress();
        Ok(self
            .engine
            .evaluate(prepared.inputs((0, MinibatchId(0)), epochs), Wanted::OUTPUTS)?
            .outputs)
    }

    /// Makes the model's own metrics of an evaluation's totals.
    pub(super) fn conclude(&mut self, sums: &[Vec<u64>]) -> Result<TaskResult> {
        let numbers = |bits: &Vec<u64>| Vec::from_iter(bits.iter().copied().map(f64::from_bits));
        let sums = Vec::from_iter(sums.iter().map(numbers));
        gradient::check_totals(&sums)?;
        let metrics = MetricState::concluded(self.engine.conclude(&sums)?);
        Ok(TaskResult::Score(Score { metrics, outputs: Vec::new() }.into()))
    }
}
