//! Predicts tables that are in memory, on a scorer that stays between them. It is behind Python's `predict`.

use std::sync::Arc;

use arrow_array::RecordBatch;
use gradhive_core::{Error, MinibatchId, Result};
use gradhive_data::ArrowRecords;
use gradhive_model::Schema;
use gradhive_model::engine::{NamedOutput, Wanted};
use gradhive_model::metrics::{IdCounts, Skew, SkewWarnings};
use gradhive_model::values::Columns;
use gradhive_storage::Saved;

use crate::files::check_shapes;
use crate::protocol::Scores;
use crate::{CheckInterrupt, Program, Scorer, ScorerError, Weights};

/// A model that is ready to predict.
pub struct TablePredictor {
    program: Program,
    schema: Arc<Schema>,
    weights: Weights,
    scorer: Scorer,
    warnings: SkewWarnings,
    check_interrupt: CheckInterrupt,
}

/// What a model gave for a table.
pub struct TablePredictions {
    /// `[records, outputs]`.
    pub raw: Vec<f32>,
    /// The other outputs that were asked for.
    pub outputs: Vec<NamedOutput>,
    /// Of the table.
    pub skew: Skew,
    /// Of skew that no earlier table had.
    pub warnings: Vec<String>,
}

impl TablePredictor {
    /// Checks the weights, and waits for a scorer. This and any later call end when `check_interrupt` fails.
    pub fn start(program: Program, check_interrupt: CheckInterrupt) -> Result<Self> {
        let starting = program.start(0)?.interrupted_by(check_interrupt);
        let saved = Saved::to_score(&program.folder)?;
        if !program.fits(saved.model()) {
            return Err(Error::input(format!(
                "{} has been replaced; load it again",
                program.folder.display()
            )));
        }
        Ok(Self {
            schema: program.model.inputs.clone().into(),
            weights: Weights::open(&saved)?,
            scorer: starting.wait()?,
            warnings: SkewWarnings::default(),
            program,
            check_interrupt,
        })
    }

    /// What the model takes and gives.
    pub fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    /// Predicts the rows of `batches`, and gives the named `outputs` too.
    pub fn predict(
        &mut self,
        batches: &[RecordBatch],
        outputs: &[String],
    ) -> Result<TablePredictions> {
        let schema = self.schema.clone();
        let table = ArrowRecords::new(&schema, batches)?;
        let size = self.program.model.minibatch_size as usize;
        let (mut raw, mut named, mut ids, mut done) = (Vec::new(), None, IdCounts::default(), 0);
        let out_of_range = table.read(size, |records| {
            (self.check_interrupt)()?;
            let scores = self.score((MinibatchId((done / size) as u64), &records), outputs)?;
            if let Some(culprit) = scores.culprit {
                let place = format!("the table, record {}", done + culprit.record + 1);
                return Err(Error::input(culprit.explain()).within(place));
            }
            check_shapes(&mut named, &scores.scored.outputs)?;
            for (all, own) in named.iter_mut().flatten().zip(scores.scored.outputs) {
                all.values.extend(own.values);
            }
            raw.extend(scores.scored.predictions);
            ids.merge(&scores.ids);
            done += records.records();
            Ok(())
        })?;
        let model = &self.program.model;
        let skew = Skew::new(
            (&schema, &model.spec.tables, model.epochs),
            &ids,
            (&out_of_range, table.records()),
        );
        let warnings = self.warnings.new_in(&skew);
        Ok(TablePredictions { raw, outputs: named.unwrap_or_default(), skew, warnings })
    }

    fn score(&mut self, records: (MinibatchId, &Columns), outputs: &[String]) -> Result<Scores> {
        let asked = (Wanted::PREDICTIONS, outputs);
        match self.scorer.score(&self.weights, records, asked) {
            // It may have been killed long before this call.
            Err(ScorerError::Died(_)) => {
                self.scorer = self.program.start(0)?.interrupted_by(self.check_interrupt).wait()?;
                Ok(self.scorer.score(&self.weights, records, asked)?)
            }
            scores => Ok(scores?),
        }
    }
}
