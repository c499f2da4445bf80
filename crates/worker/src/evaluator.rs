//! Scores a minibatch of an evaluation, whose weights the engine has.

use std::cell::Cell;

use gradhive_core::{Error, MinibatchId, Result};
use gradhive_data::{JobData, Split};
use gradhive_model::engine::{Engine, Inputs, NamedOutput, Wanted};
use gradhive_model::spec::ModelSpec;

use crate::control::Score;
use crate::{culprit, gradient};

pub(crate) struct Evaluator<'a> {
    spec: &'a ModelSpec,
    /// Absent if the job scores the records of its late steps instead, or those of a stream.
    validation: Option<Split>,
    trains: bool,
    /// Whether an evaluation that nobody asked for has failed, which is logged once.
    has_failed: Cell<bool>,
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(spec: &'a ModelSpec, data: &JobData) -> Self {
        Self {
            spec,
            validation: data.validation.clone(),
            trains: data.trains(),
            has_failed: Cell::new(false),
        }
    }

    /// Adds `minibatch`, as the model of `version` scores it, to `score`. Gives the outputs that a
    /// metric of the catalogue needs.
    pub(crate) fn add(
        &self,
        engine: &mut dyn Engine,
        (version, minibatch, inputs): (u64, MinibatchId, Inputs),
        score: &mut Score,
    ) -> Result<Vec<NamedOutput>> {
        let outcome = self.try_add(engine, (version, minibatch, inputs), score);
        match outcome {
            // Nobody asked for this evaluation, so a model need not be able to do it.
            Err(error) if self.validation.is_none() => {
                if !self.has_failed.replace(true) {
                    tracing::warn!("the model can't score the records that it trains on: {error}");
                }
                Ok(Vec::new())
            }
            outcome => outcome,
        }
    }

    fn try_add(
        &self,
        engine: &mut dyn Engine,
        (version, minibatch, inputs): (u64, MinibatchId, Inputs),
        score: &mut Score,
    ) -> Result<Vec<NamedOutput>> {
        let placed = |error: Error| {
            error.within(format!("evaluating version {version} (minibatch {minibatch})"))
        };
        let predicts = self.validation.as_ref().is_some_and(|split| split.dataset.is_unlabelled());
        let wanted =
            if predicts { Wanted::PREDICTIONS } else { Wanted::for_metrics(&self.spec.metrics) };
        let scored = engine.evaluate(inputs, wanted).map_err(placed)?;
        if let Some(split) = &self.validation
            && let Some(culprit) = culprit::find(engine, (inputs, wanted), &scored)
            // Training that has diverged spoils most records, and `check_scored` gives its remedy.
            && !(self.trains && culprit.is_typical)
        {
            return Err(culprit.blame(split, minibatch));
        }
        gradient::check_scored(&scored, self.spec).map_err(placed)?;

        let batch = inputs.batch;
        if predicts {
            score.outputs.extend(&scored.predictions);
        } else {
            let metrics = &mut score.metrics;
            metrics.add_loss(batch.records(), scored.loss);
            metrics.add_sums(&scored.sums);
            metrics.add((batch.schema(), &self.spec.metrics), &scored.predictions, batch.columns());
        }
        Ok(scored.outputs)
    }
}
