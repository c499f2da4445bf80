//! The job from start to end: index, load, then train and evaluate from cut to cut.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::settings::{self, Settings};
use gradhive_core::{Error, Plan, Result, Task};
use gradhive_data::{JobData, Notes, Split};
use gradhive_model::Schema;
use gradhive_model::internal::ModelSpec;
use gradhive_rpc::{Servers, to_json};
use gradhive_storage::{Export, Manifest, MetricsLine, Plugin};

use crate::job::{Job, State};
use crate::judge::Judge;
use crate::meter::{Mark, Meter};
use crate::scheduler::Dealing;
use crate::{cluster, describe, export};

/// Between lines of `metrics.jsonl`, beside the one at each cut.
const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// Fixed, since the order of a metric's sums must not depend on the number of workers.
const EVALUATION_TASK_RECORDS: u64 = 4096;

type Metrics = BTreeMap<String, f64>;

/// Runs the job, and says why it ended well.
pub(crate) async fn drive(job: &Job) -> Result<String> {
    let saved = job.order.evaluate_model.as_deref().map(Export::open).transpose()?;
    let data = index(job, saved.as_ref().map(|export| export.manifest().inputs.clone())).await?;
    let (spec, addrs) = assemble(job).await?;
    let servers = cluster::load(job, &addrs, &spec, data.plan()).await?;
    job.update(|state| state.loaded_addrs = addrs);
    let driver = Driver { job, plan: data.plan(), data, spec, servers };
    match saved {
        Some(export) => driver.score(&export).await,
        None => driver.train().await,
    }
}

/// Reads the data through, and publishes it. A saved model brings its own schema.
async fn index(job: &Job, schema: Option<Schema>) -> Result<JobData> {
    job.set_activity("reading the data");
    let (settings, (sender, indexed)) = (job.settings().clone(), tokio::sync::oneshot::channel());
    // Not one of the runtime's threads, which it would wait for after a signal.
    std::thread::spawn(move || sender.send(read_data(&settings, schema)).is_ok());
    let (data, notes) = indexed.await.map_err(|_| Error::failed("reading the data panicked"))??;
    notes
        .into_lines()
        .into_iter()
        .chain(describe::data(&data))
        .try_for_each(|line| job.tell(line))?;
    job.update(|state| state.data_json = Some(to_json(&data)));
    Ok(data)
}

fn read_data(settings: &Settings, schema: Option<Schema>) -> Result<(JobData, Notes)> {
    let mut notes = Notes::default();
    let (schema, training) = match schema {
        Some(schema) => (schema, None),
        None => {
            let (schema, dataset) = gradhive_data::fit(settings, &mut notes)?;
            (schema, Some(Split::training(dataset, settings)))
        }
    };
    let paths = &settings.validation_data.0;
    let validation = (!paths.is_empty())
        .then(|| gradhive_data::index(paths, &settings.column_names.0, &schema, &mut notes));
    let validation = validation.transpose()?.map(|dataset| Split::validation(dataset, settings));
    Ok((JobData { schema: schema.into(), training, validation }, notes))
}

/// Waits for every server and enough workers. Returns the model and the servers' addresses.
async fn assemble(job: &Job) -> Result<(Arc<ModelSpec>, Vec<String>)> {
    job.set_activity("waiting for servers and workers");
    let (wanted, patience) =
        (job.settings().min_workers as usize, job.order.patience.connect_timeout);
    let ready = |state: &State| {
        let addrs = state.server_addrs.iter().cloned().collect();
        state.spec.clone().filter(|_| state.scheduler.workers() >= wanted).zip(addrs)
    };
    tokio::time::timeout(patience.0, job.until(ready)).await.map_err(|_| {
        let missing = job.read(|state| match state.server_addrs.iter().position(Option::is_none) {
            Some(id) => format!("ps {id}"),
            None => format!("workers ({} of {wanted} joined)", state.scheduler.workers()),
        });
        Error::failed(format!(
            "gave up on {missing} after {patience}; check the logs, and each --master-addr"
        ))
    })
}

fn runs(range: Range<u64>, len: u64) -> impl Iterator<Item = Range<u64>> {
    range
        .clone()
        .step_by(len as usize)
        .map(move |start| start..range.end.min(start.saturating_add(len)))
}

struct Driver<'a> {
    job: &'a Job,
    data: JobData,
    plan: Plan,
    spec: Arc<ModelSpec>,
    servers: Servers,
}

impl Driver<'_> {
    async fn score(&self, saved: &Export) -> Result<String> {
        self.job.set_activity("loading the model");
        export::restore(&self.servers, saved, &self.spec).await?;
        let Manifest { model_version, epochs, .. } = *saved.manifest();
        let (records, metrics) = self.evaluate(0, epochs).await;
        self.job.update(|state| {
            state.summary.model_version = model_version;
            (state.summary.records_evaluated, state.summary.metrics) = (records, metrics);
        });
        Ok("scored the model".into())
    }

    async fn train(&self) -> Result<String> {
        let (job, settings) = (self.job, self.job.settings());
        let mut judge = Judge::new(settings, &self.spec)?;
        describe::training(settings, &self.plan).into_iter().try_for_each(|line| job.tell(line))?;
        job.update(|state| {
            state.progress.records_total = self.plan.total_records();
            state.progress.epochs = self.plan.steps().div_ceil(self.plan.epoch_steps());
        });
        self.run_tasks([Task::Initialize]).await;

        let keeps_best =
            self.data.validation.is_some() && settings.export != Some(settings::Export::Last);
        let (mut meter, mut version, mut metrics) = (Meter::new(Instant::now()), 0, Metrics::new());
        let mut cause = format!("finished {} steps", self.plan.steps());
        while let Some(cut) = self.plan.cut_after(version) {
            self.train_steps(version..cut.step, judge.rate_scale(), &mut meter).await?;
            version = cut.step;
            if !cut.evaluates || self.data.validation.is_none() {
                continue;
            }
            metrics = self.evaluate_and_record(version).await?;
            let verdict = judge.judge(&metrics);
            let epoch = self.plan.epoch_of(version - 1) + 1;
            let mark = if verdict.best && keeps_best { " (best)" } else { "" };
            job.tell(format!(
                "epoch {epoch}, step {version}: {}{mark}",
                describe::metrics(&metrics)
            ))?;
            if verdict.best && keeps_best {
                self.export(version, metrics.clone()).await?;
            }
            if verdict.stop && version < self.plan.steps() {
                cause = format!("stopped early, as {} no longer improved", judge.monitored());
                break;
            }
            if verdict.lowered_rate {
                job.tell(format!(
                    "the learning rate is now {:.1e} of its start",
                    judge.rate_scale()
                ))?;
            }
        }
        if !keeps_best {
            self.export(version, metrics).await?;
        }
        Ok(cause)
    }

    /// Trains until every server is at the end of `steps`. The servers' versions decide that, not
    /// the workers' reports.
    async fn train_steps(
        &self,
        steps: Range<u64>,
        rate_scale: f64,
        meter: &mut Meter,
    ) -> Result<()> {
        let job = self.job;
        job.set_activity("training");
        meter.resume(Instant::now());
        cluster::advance(&self.servers, steps.end, rate_scale).await?;
        let (tasks, dealing) = self.training_tasks(steps.clone());
        job.update(|state| state.scheduler.begin(tasks, dealing, Instant::now()));

        let mut reported = Mark::new(meter.latest(), Instant::now());
        while meter.latest().version < steps.end {
            let awaited = if meter.latest().version == 0 { 1 } else { steps.end };
            meter.observe(cluster::observe(&self.servers, awaited).await?, Instant::now());
            self.publish(meter, self.plan.epoch_of(steps.start) + 1);
            let reading = meter.latest();
            let due = reading.version == steps.end || reported.at.elapsed() >= REPORT_INTERVAL;
            if let Some(loss) = reported.loss_until(reading).filter(|_| due) {
                job.folder.add_metrics(&MetricsLine::Train {
                    elapsed_s: job.elapsed_s(),
                    model_version: reading.version,
                    records_trained: reading.records,
                    loss,
                    samples_per_s: meter.samples_per_s(),
                    learning_rate_factor: rate_scale
                        * self.spec.schedule.factor(reading.version - 1, &self.plan),
                })?;
                reported = Mark::new(reading, Instant::now());
            }
        }
        Ok(())
    }

    fn training_tasks(&self, steps: Range<u64>) -> (Vec<Task>, Dealing) {
        let settings = self.job.settings();
        if !settings.use_async {
            let lanes = (0..self.plan.lanes).map(|lane| Task::Train { lane, steps: steps.clone() });
            return (lanes.collect(), Dealing::Lanes);
        }
        let len =
            settings.records_per_task.map(|records| records.div_ceil(self.plan.minibatch_size));
        let len = len.unwrap_or_else(|| {
            // A whole window is cheapest to read, but every worker should get a few tasks.
            let window = self
                .data
                .training
                .as_ref()
                .map_or(1, |split| split.order(&self.data.schema).task_minibatches());
            window.min((steps.end - steps.start).div_ceil(4 * u64::from(settings.num_workers)))
        });
        (runs(steps, len).map(|steps| Task::Train { lane: 0, steps }).collect(), Dealing::Queue)
    }

    fn publish(&self, meter: &Meter, epoch: u64) {
        let (version, records) = (meter.latest().version, meter.latest().records);
        self.job.update(|State { progress, summary, .. }| {
            (progress.model_version, progress.records_trained, progress.epoch) =
                (version, records, epoch);
            (progress.loss, progress.samples_per_s) = (meter.loss(), meter.samples_per_s());
            (summary.model_version, summary.records_trained) = (version, records);
            summary.samples_per_s = meter.samples_per_s();
            if version > 0 {
                summary.startup_s.get_or_insert(self.job.elapsed_s());
            }
        });
    }

    /// Scores the servers' `version`. Returns the number of records too.
    async fn evaluate(&self, version: u64, epochs: u64) -> (u64, Metrics) {
        self.job.set_activity("evaluating");
        let minibatches =
            self.data.validation.as_ref().map_or(0, |split| split.plan.epoch_minibatches());
        let runs = runs(0..minibatches, EVALUATION_TASK_RECORDS.div_ceil(self.plan.minibatch_size));
        self.run_tasks(runs.map(|minibatches| Task::Evaluate { version, epochs, minibatches }))
            .await;
        let merged = self.job.update(|state| std::mem::take(&mut state.scores)).into_merged();
        (merged.records, merged.values(&self.spec.metrics))
    }

    async fn evaluate_and_record(&self, model_version: u64) -> Result<Metrics> {
        let epochs = self.plan.epoch_of(model_version);
        let (records, metrics) = self.evaluate(model_version, epochs).await;
        let elapsed_s = self.job.elapsed_s();
        let line = MetricsLine::Evaluation {
            elapsed_s,
            model_version,
            epochs,
            records,
            metrics: metrics.clone(),
        };
        self.job.folder.add_metrics(&line)?;
        self.job.update(|state| state.summary.records_evaluated = records);
        Ok(metrics)
    }

    async fn run_tasks(&self, tasks: impl IntoIterator<Item = Task>) {
        self.job.update(|state| state.scheduler.begin(tasks, Dealing::Queue, Instant::now()));
        self.job.until(|state| state.scheduler.is_done().then_some(())).await;
    }

    async fn export(&self, model_version: u64, metrics: Metrics) -> Result<()> {
        self.job.set_activity("exporting");
        let settings = self.job.settings();
        let manifest = Manifest {
            plugin: Plugin {
                model_def: settings.model_def.clone(),
                model_params: settings.model_params.clone(),
            },
            model_version,
            epochs: self.plan.epoch_of(model_version),
            seed: settings.seed,
            minibatch_size: settings.minibatch_size,
            column_names: settings.column_names.0.clone(),
            inputs: (*self.data.schema).clone(),
            spec: (*self.spec).clone(),
        };
        export::save(&self.servers, manifest, &self.job.folder.model()).await?;
        self.job.update(|state| {
            (state.summary.exported_version, state.summary.metrics) = (Some(model_version), metrics)
        });
        Ok(())
    }
}
