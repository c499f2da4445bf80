//! Scores a minibatch of an evaluation, whose weights the engine has.

use gradhive_core::{Error, MinibatchId, Result, quoted};
use gradhive_data::{JobData, Split};
use gradhive_model::engine::{Engine, Inputs, Wanted};
use gradhive_model::spec::ModelSpec;

use crate::control::Score;
use crate::culprit::{self, Culprit};
use crate::gradient;

pub(crate) struct Scorer<'a> {
    spec: &'a ModelSpec,
    /// Absent if the job scores the records of its late steps instead.
    validation: Option<Split>,
    trains: bool,
}

impl<'a> Scorer<'a> {
    pub(crate) fn new(spec: &'a ModelSpec, data: &JobData) -> Self {
        Self { spec, validation: data.validation.clone(), trains: data.training.is_some() }
    }

    /// Adds `minibatch`, as the model of `version` scores it, to `score`.
    pub(crate) fn add(
        &self,
        engine: &mut dyn Engine,
        (version, minibatch, inputs): (u64, MinibatchId, Inputs),
        score: &mut Score,
    ) -> Result<()> {
        let outcome = self.try_add(engine, (version, minibatch, inputs), score);
        match outcome {
            // Nobody asked for this evaluation, so a model need not be able to do it.
            Err(error) if self.validation.is_none() => {
                tracing::warn!("the model can't be compared with a constant: {error}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn try_add(
        &self,
        engine: &mut dyn Engine,
        (version, minibatch, inputs): (u64, MinibatchId, Inputs),
        score: &mut Score,
    ) -> Result<()> {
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
            return Err(blame(split, minibatch, &culprit));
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
        Ok(())
    }
}

/// Scored data is read in order, so a record's number follows from its minibatch.
fn blame(split: &Split, minibatch: MinibatchId, culprit: &Culprit) -> Error {
    let record = minibatch.0 * split.plan.minibatch_size + culprit.record as u64;
    let why = match (&culprit.column, culprit.is_typical) {
        (Some(column), _) => format!(
            "the value in column {} makes the model's score NaN or infinite; mend or remove the row",
            quoted(column)
        ),
        (None, false) => "the model's score for this record is NaN or infinite; \
                          look for a value in it that the model can't take"
            .to_owned(),
        (None, true) => "the model's score for this record and most others is NaN or infinite; \
                         check that the data is like its training data, or use an earlier checkpoint"
            .to_owned(),
    };
    Error::input(why).within(split.dataset.place_of(record))
}
