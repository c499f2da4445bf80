//! `gradhive zoo check`: a few minibatches on the first weights, with no servers.

use std::collections::{BTreeMap, BTreeSet};

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::Settings;
use gradhive_core::{Error, ErrorKind, MinibatchId, Result, WorkerId, quoted};
use gradhive_data::JobData;
use gradhive_launch::Findings;
use gradhive_model::LabelKind;
use gradhive_model::engine::{Engine, Inputs, Wanted};
use gradhive_model::lookup::row_ranges;
use gradhive_model::spec::ModelSpec;
use xxhash_rust::xxh3::xxh3_64;

use crate::feed::{Key, Prepared, Preparer};
use crate::framework::{self, Framework};
use crate::gradient;
use crate::probe::{Probe, Reach};

/// From the start of the epoch. Its last, which may be short, is run too.
const MINIBATCHES: u64 = 8;
const MOST_NAMED: usize = 10;

pub(crate) fn check(
    framework: &mut dyn Framework,
    (settings, data): (&Settings, &JobData),
    is_reversed: bool,
) -> Result<Findings> {
    framework.prepare(settings, WorkerId(0))?;
    let (mut engine, spec) = framework::build(framework, settings, data)?;
    let last = data.plan().epoch_minibatches() - 1;
    let mut keys = Vec::new();
    for training in [true, false] {
        let ids = (0..last.min(MINIBATCHES)).chain([last]);
        keys.extend(ids.map(|id| Key { minibatch: MinibatchId(id), training }));
    }
    let mut places = Vec::from_iter(0..keys.len());
    if is_reversed {
        places.reverse();
    }
    let mut preparer = Preparer::new(data, (&spec, &*engine), settings.seed);
    let first = engine.dense_mut().to_vec();
    let mut trial =
        Trial { engine, spec: &spec, first, learnt: BTreeSet::new(), has_prediction: false };
    let (mut results, mut problems) = (BTreeMap::new(), Vec::new());
    for place in places {
        let key @ Key { minibatch, training } = keys[place];
        let name =
            format!("{} minibatch {minibatch}", if training { "training" } else { "evaluating" });
        let outcome = match preparer.prepare(key, 1) {
            Err(error) if error.kind == ErrorKind::Input => return Err(error),
            prepared => prepared.and_then(|prepared| trial.run(key, &prepared, 0)),
        };
        match outcome {
            Ok(found) => {
                let named = found.into_iter().map(|(what, sum)| (format!("{what}, {name}"), sum));
                results.insert(place, Vec::from_iter(named));
            }
            Err(error) => {
                problems.push(error.within(name).message);
                break;
            }
        }
    }
    if problems.is_empty() {
        problems.extend(trial.idle());
        problems.extend(trial.predict(&mut preparer).err().map(|error| error.message));
        problems.extend(trial.end_epoch(&mut preparer).err().map(|error| error.message));
    }
    let first = spec.tensors.iter().zip(spec.tensor_ranges()).map(|(tensor, range)| {
        (format!("the first value of {}", quoted(&tensor.name)), digest(&trial.first[range]))
    });
    let declared = ("what the model declares".to_owned(), xxh3_64(&gradhive_rpc::to_json(&spec)));
    let values: usize = spec.tensors.iter().map(|tensor| tensor.values()).sum();
    Ok(Findings {
        summary: format!(
            "{}: dense tensors {}, dense values {values}, tables {}, minibatches tried {}",
            settings.model_def,
            spec.tensors.len(),
            spec.tables.len(),
            keys.len() / 2
        ),
        problems,
        results: [declared]
            .into_iter()
            .chain(first)
            .chain(results.into_values().flatten())
            .collect(),
    })
}

fn digest<T: bytemuck::Pod>(values: &[T]) -> u64 {
    xxh3_64(bytemuck::cast_slice(values))
}

struct Trial<'a> {
    engine: Box<dyn Engine>,
    spec: &'a ModelSpec,
    first: Vec<f32>,
    /// The tensors and tables that have had a gradient.
    learnt: BTreeSet<&'a String>,
    has_prediction: bool,
}

impl Trial<'_> {
    /// Gives each result with its digest.
    fn run(&mut self, key: Key, prepared: &Prepared, epoch: u64) -> Result<Vec<(String, u64)>> {
        let (Prepared { batch, lookups, .. }, spec) = (prepared, self.spec);
        self.engine.dense_mut().copy_from_slice(&self.first);
        let places = row_ranges(lookups, &spec.tables);
        let rows = self.engine.rows_mut(places.last().map_or(0, |last| last.end))?;
        let mut found = Vec::new();
        for ((table, lookup), place) in spec.tables.iter().zip(lookups).zip(places) {
            for (row, &id) in rows[place].chunks_mut(table.width).zip(&lookup.ids) {
                table.initializer.fill(&mut Rng::new(0, Purpose::Row, &[id]), row);
            }
            found.push((format!("the ids of table {}", quoted(&table.name)), digest(&lookup.ids)));
        }
        let inputs = Inputs { batch, lookups, staged: None, seed: 2 * key.minibatch.0, epoch };
        if !key.training {
            let scored = self.engine.evaluate(inputs, Wanted::for_metrics(&spec.metrics))?;
            gradient::check_scored(&scored, spec)?;
            self.check_parameters()?;
            self.has_prediction |= scored.has_prediction;
            let values = self.engine.conclude(&scored.sums)?;
            let results = [
                ("the prediction", digest(&scored.predictions)),
                ("the loss", scored.loss.mean.to_bits()),
                ("the model's own metrics", digest(&values)),
            ];
            found.extend(results.map(|(what, sum)| (what.to_owned(), sum)));
            return Ok(found);
        }
        let update = self.engine.train(inputs)?()?;
        gradient::check_update(&update, spec)?;
        self.check_parameters()?;
        found.push(("the loss".to_owned(), update.loss.mean.to_bits()));
        let dense = spec.tensors.iter().map(|tensor| &tensor.name).zip(update.dense);
        let rows = spec.tables.iter().zip(update.rows).map(|(table, rows)| {
            (&table.name, rows.present.contains(&true).then_some(rows.values))
        });
        for (name, values) in dense.chain(rows) {
            self.learnt.extend(values.is_some().then_some(name));
            let sum = values.map_or(0, |values| digest(&values));
            found.push((format!("the update of {}", quoted(name)), sum));
        }
        Ok(found)
    }

    /// Finds even a write that the framework itself can't see.
    fn check_parameters(&mut self) -> Result<()> {
        let now = self.engine.dense_mut();
        let mut tensors = self.spec.tensors.iter().zip(self.spec.tensor_ranges());
        let changed = tensors.find(|(tensor, range)| {
            tensor.optimizer.is_some()
                && digest(&now[range.clone()]) != digest(&self.first[range.clone()])
        });
        changed.map_or(Ok(()), |(tensor, _)| Err(Error::failed(tensor.changed_in_place())))
    }

    /// Asks for what `gradhive predict` would, which no loss or metric of the model's own looks at.
    fn predict(&mut self, preparer: &mut Preparer) -> Result<()> {
        if !self.has_prediction {
            return Ok(());
        }
        let prepared = preparer.prepare(Key { minibatch: MinibatchId(0), training: false }, 1)?;
        self.engine.dense_mut().copy_from_slice(&self.first);
        let mut probe = Probe::new(&mut *self.engine);
        probe.load(&prepared, |_, _| {}, |_| 0.01)?;
        probe.evaluate(&prepared, Wanted::PREDICTIONS).map_err(|error| {
            Error::failed(format!(
                "`gradhive predict` can't write the model's output ({error}); if that output is \
                 not a prediction, return it under another name"
            ))
        })?;

        // A regression label may itself be a share.
        let is_share = |value: &f32| (0.0..=1.0).contains(value);
        let heads = prepared.batch.schema().heads().zip(&prepared.batch.columns().labels);
        let heads = Vec::from_iter(heads.filter_map(|(head, values)| {
            (head.0.kind != LabelKind::Regression || !values.iter().all(is_share)).then_some(head)
        }));
        let squashed = |reach: &[Reach]| {
            heads.iter().find(|(_, place)| {
                reach[place.clone()].iter().all(|(low, high)| is_share(low) && is_share(high))
            })
        };
        match squashed(&probe.reach(&prepared, |reach| squashed(reach).is_none())?) {
            None => Ok(()),
            Some((label, _)) => Err(Error::failed(format!(
                "the prediction of {} stays between 0 and 1 whatever the weights, as if the model \
                 ended in a sigmoid or a softmax; leave that out, since a prediction is a logit \
                 for classes and the value itself for regression",
                quoted(&label.name)
            ))),
        }
    }

    /// Has the model's hook run. A job's transforms run ahead of it, by a distance that varies.
    fn end_epoch(&mut self, preparer: &mut Preparer) -> Result<()> {
        let key = Key { minibatch: MinibatchId(0), training: true };
        let before = preparer.prepare(key, 1)?;
        self.run(key, &before, 1).map_err(|error| error.within("after an epoch"))?;
        if preparer.prepare(key, 1)?.batch == before.batch {
            return Ok(());
        }
        Err(Error::failed(
            "the transform changed after `end_of_epoch`; have it depend only on its batch, \
             and on the seed and the epoch in its context",
        ))
    }

    fn idle(&self) -> Option<String> {
        let parameters = self.spec.tensors.iter().filter(|tensor| tensor.optimizer.is_some());
        let tables = self.spec.tables.iter().map(|table| &table.name);
        let names = parameters.map(|tensor| &tensor.name).chain(tables);
        let idle = Vec::from_iter(names.filter(|name| !self.learnt.contains(name)));
        let named =
            Vec::from_iter(idle.iter().take(MOST_NAMED).map(|name| quoted(name))).join(", ");
        let more = match idle.len().saturating_sub(MOST_NAMED) {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        (!idle.is_empty()).then(|| {
            format!(
                "no gradient reached {named}{more}; use each in the loss, freeze it, or remove it"
            )
        })
    }
}
