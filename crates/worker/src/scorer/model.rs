//! A scorer's model, with the weights that it uses and those that it will use next.

use std::borrow::Cow;
use std::sync::Arc;
use std::thread::JoinHandle;

use gradhive_core::{Error, MinibatchId, Result, WorkerId, unknown_name};
use gradhive_data::JobData;
use gradhive_launch::LoadedCode;
use gradhive_model::Schema;
use gradhive_model::engine::{Engine, NamedOutput, Scored, Wanted};
use gradhive_model::item_counts::ItemCounts;
use gradhive_model::lookup::row_ranges;
use gradhive_model::metrics::IdCounts;
use gradhive_model::spec::ModelSpec;
use gradhive_model::values::Columns;
use gradhive_model::warm_start::Inheritance;
use gradhive_process::spawn_yielding;
use gradhive_score::protocol::{Behaviour, Built, Scores, Start};
use gradhive_storage::{Layout, MappedWeights, other_code_to_score, read_rows};

use crate::feed::{Prepared, Transformer};
use crate::framework::{self, Framework};
use crate::probe::Probe;
use crate::{culprit, gradient};

struct Version {
    /// The lowest first, each with the parent's number for it.
    layers: Vec<(u64, Arc<MappedWeights>)>,
    epochs: u64,
}

impl Version {
    fn layers(&self) -> impl Iterator<Item = &MappedWeights> {
        self.layers.iter().map(|(_, layer)| &**layer)
    }

    /// Only an export is mapped where others can write to it, and that is always the lowest layer.
    fn check_unchanged(&self) -> Result<()> {
        self.layers().take(1).try_for_each(MappedWeights::check_unchanged)
    }
}

pub(super) struct Model {
    schema: Arc<Schema>,
    engine: Box<dyn Engine>,
    spec: ModelSpec,
    transformer: Transformer,
    item_counts: Option<Arc<ItemCounts>>,
    /// Where each saved tensor begins in the engine's flat vector.
    tensor_starts: Vec<usize>,
    /// For each of the engine's tables, its number among the saved ones.
    saved_tables: Vec<usize>,
    current: Option<Version>,
    staged: Option<Version>,
    /// Brings in the pages of the weights that were staged last.
    warming: Option<JoinHandle<()>>,
}

impl Model {
    pub(super) fn build(framework: &mut dyn Framework, start: Start) -> Result<Self> {
        let Start { settings, model: saved, folder, number } = &start;
        framework.prepare(settings, WorkerId(*number))?;
        let (schema, standard_units) = (saved.inputs.clone(), saved.spec.standard_units);
        let data = JobData::new(schema, standard_units);
        let mut code = LoadedCode::default();
        framework.add_code(settings, &mut code)?;
        let (engine, spec) = framework::build(framework, settings, &data)?;
        // Building may have loaded more.
        framework.add_code(settings, &mut code)?;
        if let Some(change) =
            saved.plugin.code.change_in(&code.code).filter(|_| !settings.allow_changed_code)
        {
            return Err(other_code_to_score(&change));
        }
        let (ranges, heirs) =
            (spec.tensor_ranges(), Inheritance::whole(&saved.spec, &spec, folder)?);
        let sources = Inheritance::whole(&spec, &saved.spec, folder)?;
        Ok(Self {
            tensor_starts: heirs
                .tensors
                .iter()
                .flatten()
                .map(|heir| ranges[heir.index].start)
                .collect(),
            saved_tables: sources.tables.iter().flatten().map(|source| source.index).collect(),
            transformer: Transformer::new((&spec, &*engine)),
            schema: data.schema,
            engine,
            spec,
            item_counts: None,
            current: None,
            staged: None,
            warming: None,
        })
    }

    pub(super) fn built(&self) -> Built {
        Built { metrics: self.spec.metrics.clone() }
    }

    pub(super) fn stage(
        &mut self,
        given: Vec<(u64, Option<Cow<Layout>>)>,
        epochs: u64,
        warms: bool,
    ) -> Result<()> {
        let (mut layers, mut new) = (Vec::new(), Vec::new());
        for (number, layout) in given {
            let mut in_use = self.current.iter().flat_map(|version| &version.layers);
            let layer = match layout {
                Some(layout) => Arc::new(MappedWeights::new(layout.into_owned())?),
                None => {
                    layers.push(in_use.find(|own| own.0 == number).expect("it is in use").clone());
                    continue;
                }
            };
            new.push(layer.clone());
            layers.push((number, layer));
        }
        self.warming = warms.then(|| {
            spawn_yielding(move || {
                // Of a model that doesn't fit, the last pages would only push out the first.
                let bytes: u64 = new.iter().map(|layer| layer.bytes()).sum();
                if gradhive_process::bytes_until_killed().is_some_and(|free| bytes < free / 2) {
                    new.iter().for_each(|layer| layer.fault_in());
                }
            })
        });
        release(self.staged.replace(Version { layers, epochs }));
        Ok(())
    }

    pub(super) fn is_warm(&self) -> bool {
        self.warming.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub(super) fn switch(&mut self) -> Result<()> {
        let next = self.staged.take().expect("the parent stages weights before it switches");
        release(self.current.replace(next));
        self.read_dense()
    }

    fn read_dense(&mut self) -> Result<()> {
        let weights = current(&self.current);
        // Reading a file that has been cut short would kill the process.
        weights.check_unchanged()?;
        let top = weights.layers().last().expect("weights have a layer");
        top.read_dense(&self.tensor_starts, self.engine.dense_mut());
        weights.check_unchanged()
    }

    /// Writes the rows that a minibatch needs to the engine, and counts its ids.
    fn read_rows(&mut self, prepared: &Prepared) -> Result<IdCounts> {
        let (weights, tables) = (current(&self.current), &self.spec.tables);
        let places = row_ranges(&prepared.lookups, tables);
        let rows = self.engine.rows_mut(places.last().map_or(0, |last| last.end))?;
        weights.check_unchanged()?;
        let tasks = self.saved_tables.iter().zip(&prepared.lookups).zip(places);
        let stored = tasks.map(|((&table, lookup), place)| {
            read_rows(weights.layers(), (table, lookup), &mut rows[place])
        });
        let (stored, mut ids) = (Vec::from_iter(stored), IdCounts::default());
        weights.check_unchanged()?;
        ids.add(tables, &prepared.lookups, &stored);
        Ok(ids)
    }

    pub(super) fn count_items(&mut self, counts: ItemCounts) {
        self.item_counts = Some(counts.into());
    }

    pub(super) fn score(
        &mut self,
        (minibatch, records): (MinibatchId, Columns),
        (wanted, outputs): (Wanted, &[String]),
    ) -> Result<Scores> {
        let mut batch = records.into_batch(self.schema.clone());
        batch.set_item_counts(self.item_counts.clone().filter(|_| wanted.scores));
        let prepared = self.transformer.for_evaluation(batch, minibatch)?;
        let ids = self.read_rows(&prepared)?;
        let inputs = prepared.inputs((0, minibatch), current(&self.current).epochs);
        let mut scored = match self.engine.evaluate(inputs, wanted) {
            Ok(scored) => scored,
            // The model may have written to its weights before it failed.
            Err(error) => return self.read_dense().and(Err(error)),
        };
        let culprit = culprit::find(&mut *self.engine, (inputs, wanted), &scored);
        if culprit.is_none() {
            gradient::check_scored(&scored, &self.spec)?;
        }
        scored.outputs = pick(&scored.outputs, outputs)?;
        Ok(Scores { scored, ids, culprit })
    }

    /// This also runs the model once before any request does, which makes the first one faster.
    pub(super) fn probe(&mut self) -> Behaviour {
        const RECORDS: [usize; 2] = [7, 2];
        let mut probe = Probe::new(&mut *self.engine);
        // A model may pad each list to the longest in its batch, and not mask all of that.
        probe.has_growing_lists = true;
        let mut try_on = |records| -> Result<Scored> {
            let sample = probe.make_up((&self.schema, records), |_| 1.0, false)?;
            probe.load(&sample, |_, _| {}, |_| 0.1)?;
            probe.evaluate(&sample, Wanted { outputs: true, ..Wanted::PREDICTIONS })
        };
        // A model need not be able to take made-up records.
        let [Ok(many), Ok(few)] = RECORDS.map(&mut try_on) else { return Behaviour::default() };
        let starts_with = |many: &[f32], few: &[f32]| {
            let agree = |(a, b): (&f32, &f32)| {
                (a - b).abs() <= 1e-5 * a.abs().max(1.0) || (a.is_nan() && b.is_nan())
            };
            many.iter().zip(few).all(agree)
        };
        let like = |own: &NamedOutput| {
            few.outputs.iter().find(|other| other.name == own.name && other.shape == own.shape)
        };
        let outputs = Vec::from_iter(many.outputs.iter().filter_map(|own| Some((own, like(own)?))));
        Behaviour {
            scores_records_apart: starts_with(&many.predictions, &few.predictions)
                && outputs.iter().all(|(many, few)| starts_with(&many.values, &few.values)),
            outputs: outputs.iter().map(|(own, _)| own.part(0..0)).collect(),
        }
    }

    pub(super) fn conclude(&mut self, sums: &[Vec<f64>]) -> Result<Vec<f64>> {
        gradient::check_totals(sums)?;
        self.engine.conclude(sums)
    }
}

fn current(version: &Option<Version>) -> &Version {
    version.as_ref().expect("the parent gives it weights before any records")
}

/// Unmapping a large table takes longer than many requests.
fn release(version: Option<Version>) {
    version.into_iter().for_each(|version| drop(spawn_yielding(move || drop(version))));
}

fn pick(all: &[NamedOutput], names: &[String]) -> Result<Vec<NamedOutput>, Error> {
    let named = |name: &String| {
        let found = all.iter().find(|output| output.name == *name).cloned();
        found.ok_or_else(|| unknown_name("output", name, all.iter().map(|output| &output.name)))
    };
    names.iter().map(named).collect()
}
