//! Everything that a worker needs to read a job's minibatches.

use std::path::Path;
use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::{MinibatchId, Plan, Result, count};
use gradhive_model::Schema;
use gradhive_model::metrics::{FixedMetric, Metric, Variety};
use serde::{Deserialize, Serialize};

use crate::{BatchReader, Dataset, Pinned, RankingFiles, RecordOrder};

/// A dataset with the plan for going through it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Split {
    /// The index.
    pub dataset: Arc<Dataset>,
    /// Its steps.
    pub plan: Plan,
    shuffle_seed: Option<u64>,
}

impl Split {
    /// The job's training steps over `dataset`.
    pub fn training(dataset: impl Into<Arc<Dataset>>, settings: &Settings) -> Self {
        let dataset: Arc<Dataset> = dataset.into();
        let settings = &dataset.sized(settings);
        let (size, epochs) =
            (settings.minibatch_size().into(), settings.num_epochs.unwrap_or(1).into());
        let plan = Plan {
            max_steps: settings.max_steps,
            evaluation_steps: settings.evaluation_steps,
            ..Plan::new(dataset.records(), size, settings.lanes(), epochs)
        };
        Self { dataset, plan, shuffle_seed: settings.shuffle.then_some(settings.seed) }
    }

    /// One pass over `dataset`, in order.
    pub fn validation(dataset: Dataset, settings: &Settings) -> Self {
        let plan = Plan::new(dataset.records(), settings.minibatch_size().into(), 1, 1);
        Self { dataset: dataset.into(), plan, shuffle_seed: None }
    }

    /// The order of its records.
    pub fn order(&self, schema: &Schema) -> RecordOrder {
        RecordOrder::new(&self.dataset, schema, self.plan, self.shuffle_seed)
    }

    /// Records that are read together when they are in order. A task is best made of whole blocks.
    pub fn block_records(&self) -> u64 {
        self.dataset.block_records
    }

    /// A reader of its minibatches.
    pub fn reader(&self, schema: &Arc<Schema>) -> BatchReader {
        BatchReader::new(self.dataset.clone(), schema.clone(), self.order(schema))
    }
}

/// A job's data, as the master indexed it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobData {
    /// The features, with their fitted transforms.
    pub schema: Arc<Schema>,
    /// Absent when a saved model is being scored, and for a stream.
    pub training: Option<Split>,
    /// Absent without `--validation-data` or `--validation-split`.
    pub validation: Option<Split>,
    /// Whether the saved model that is being scored was trained in standard units.
    #[serde(default)]
    pub standard_units: bool,
    /// A stream's plan. Workers get its minibatches from the master.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream: Option<Plan>,
    /// Present if the model recommends items. The histories are those of the validation data's users.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ranking: Option<RankingFiles>,
}

impl JobData {
    /// With no data yet.
    pub fn new(schema: impl Into<Arc<Schema>>, standard_units: bool) -> Self {
        Self {
            schema: schema.into(),
            training: None,
            validation: None,
            standard_units,
            stream: None,
            ranking: None,
        }
    }

    /// Whether the job trains, rather than scores a saved model.
    pub fn trains(&self) -> bool {
        self.training.is_some() || self.stream.is_some()
    }

    /// The splits that have files of their own, by name. One that was held out has the training files.
    fn with_own_files(&self) -> impl Iterator<Item = (&'static str, &Dataset)> {
        let splits = [("training", &self.training), ("validation", &self.validation)].into_iter();
        let datasets = splits.filter_map(|(name, split)| Some((name, &*split.as_ref()?.dataset)));
        datasets.filter(|(_, dataset)| !dataset.is_held_out() && !dataset.has_histories())
    }

    /// Its files, as they were when they were indexed.
    pub fn pinned(&self) -> Pinned {
        let mut pinned = Pinned::default();
        self.with_own_files().for_each(|(_, dataset)| pinned.add(dataset.pinned()));
        pinned
    }

    /// Whether all that was made of the data is still in the job's `folder` of assets.
    pub fn has_assets_in(&self, folder: &Path) -> Result<bool> {
        let splits =
            self.training.iter().chain(&self.validation).filter(|own| own.dataset.has_histories());
        let records =
            splits.flat_map(|own| &own.dataset.files).map(|indexed| indexed.file.path.clone());
        let ranking = self
            .ranking
            .iter()
            .flat_map(|own| [own.catalogue.path.clone(), own.histories.path.clone()]);
        for path in
            records.chain(ranking).chain(self.schema.assets.keys().map(|name| folder.join(name)))
        {
            if !path.starts_with(folder) || !gradhive_storage::store::exists(&path)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A line for the size of each split.
    pub fn sizes(&self) -> Vec<String> {
        let splits = [("training", &self.training), ("validation", &self.validation)];
        let size = |(name, split): (&str, &Option<Split>)| {
            let dataset = &split.as_ref()?.dataset;
            let name = if dataset.is_unlabelled() { "prediction" } else { name };
            if let Some(targets) = dataset.targets.filter(|_| dataset.has_histories()) {
                let records = count(dataset.records(), "record");
                return Some(format!(
                    "{name} data: {} to predict, in {records}",
                    count(targets, "event")
                ));
            }
            let place = match dataset.is_held_out() {
                true => "that are held out".to_owned(),
                false => format!("in {}", count(dataset.files() as u64, "file")),
            };
            Some(format!("{name} data: {} {place}", count(dataset.records(), "record")))
        };
        splits.into_iter().filter_map(size).collect()
    }

    /// Those of `metrics` that can't vary on the validation data. It reads until each is seen to vary,
    /// which is usually at once.
    pub fn fixed_metrics(&self, metrics: &[Metric]) -> Result<Vec<FixedMetric>> {
        let mut variety = Variety::new(metrics, &self.schema);
        let Some(split) = &self.validation else { return Ok(variety.fixed_anywhere()) };
        let mut reader = split.reader(&self.schema);
        for minibatch in (0..split.plan.epoch_minibatches()).map(MinibatchId) {
            if !variety.needs_records() {
                break;
            }
            variety.add(reader.read(minibatch, 1)?.columns());
        }
        Ok(variety.fixed())
    }

    /// A warning if a file is read more than once.
    pub fn repetition(&self) -> Option<String> {
        let mut seen = std::collections::HashMap::new();
        let mut files = self.with_own_files().flat_map(|(name, dataset)| {
            dataset.files.iter().map(move |indexed| (name, &indexed.file.path))
        });
        files.find_map(|(now, path)| {
            let before = seen.insert(path, now)?;
            Some(format!(
                "warning: {} is in the {before} data, and again in the {now} data",
                path.display()
            ))
        })
    }

    /// The plan that the servers follow.
    pub fn plan(&self) -> Plan {
        let split = self.training.as_ref().or(self.validation.as_ref());
        self.stream.or(split.map(|split| split.plan)).expect("a job has some data")
    }
}
