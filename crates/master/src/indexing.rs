//! The job's data: read through once, and from then on taken from the job's folder.

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, Role};
use gradhive_data::{BadRecords, JobData, Notes, Pinned, Split};
use gradhive_launch::Order;
use gradhive_model::Schema;
use gradhive_model::internal::{inherit_schema, list_mismatches};
use gradhive_rpc::to_json;
use gradhive_storage::Saved;

use crate::describe;
use crate::job::Job;
use crate::journal::digest;
use crate::predictions::Predictions;

/// Names the layout of `index.json`. An index of any other is made again.
const INDEX_LAYOUT: &str = concat!("2 of ", env!("CARGO_PKG_VERSION"));

/// Where the schema comes from.
enum Fitting {
    /// The training data.
    Fresh,
    /// The training data, with the transforms of a warm start's source.
    Warm(Schema),
    /// This job's own checkpoint.
    Resumed(Schema),
    /// A model that is only scored, and whether it predicts in standard units.
    Given(Schema, bool),
}

/// Gets the data ready, and publishes it to workers.
pub(crate) async fn index(job: &Job) -> Result<JobData> {
    let data = match cached(job)? {
        Some(data) => data,
        None => read(job).await?,
    };
    let description = (to_json(&data), digest(&(&data, job.settings().essentials())));
    let plan = data.plan();
    let predictions = job
        .order
        .predicts
        .then(|| Predictions::new(job.folder.predictions(), plan, data.schema.outputs()))
        .transpose()?;
    let splits = data.training.iter().chain(&data.validation);
    job.update(|state| {
        state.predictions = predictions;
        state.summary.records_skipped = splits.map(|split| split.dataset.skipped()).sum();
        state.description = Some(description);
        state.progress.records_total = plan.total_records();
        state.progress.epochs = plan.steps().div_ceil(plan.epoch_steps());
    });
    Ok(data)
}

/// The order was checked against `data.json` before the job was taken up.
fn cached(job: &Job) -> Result<Option<JobData>> {
    let Some(pinned) = job.folder.pinned_data::<Pinned>()? else { return Ok(None) };
    let has_moved = || pinned.clone().moved_to(job.folder.path()) != pinned;
    if job.settings().data_reader().is_some() && has_moved() {
        return Ok(None);
    }
    let index = job.folder.index::<(String, JobData)>()?;
    let Some((_, mut data)) = index.filter(|(layout, _)| layout == INDEX_LAYOUT) else {
        return Ok(None);
    };
    // There may be more epochs now.
    data.training = data.training.map(|split| Split::training(split.dataset, job.settings()));
    Ok(Some(data))
}

async fn read(job: &Job) -> Result<JobData> {
    job.set_activity("reading the data");
    let (mut order, fitting) = (job.order.clone(), fitting(job)?);
    // A job whose index is made again reads the versions that it began with.
    let earlier = job.folder.pinned_data::<Pinned>()?;
    order.settings.table_versions = earlier.map(|pinned| pinned.tables).unwrap_or_default();
    let read = move || {
        gradhive_data::pin_tables(&mut order.settings)?;
        let (settings, sources) = convert(&order)?.unzip();
        let settings = settings.as_ref().unwrap_or(&order.settings);
        let tables = settings.table_versions.clone();
        Ok::<_, Error>((read_through(settings, fitting, order.predicts)?, sources, tables))
    };
    let (sender, indexed) = tokio::sync::oneshot::channel();
    // Not one of the runtime's threads, which it would wait for after a signal.
    std::thread::spawn(move || sender.send(read()).is_ok());
    let ((data, notes), sources, tables) =
        indexed.await.map_err(|_| Error::failed("reading the data panicked"))??;
    notes
        .into_iter()
        .chain(data.repetition())
        .chain(describe::data(&data))
        .for_each(|line| job.tell(line));
    job.check_tenure()?;
    let mut pinned = data.pinned();
    for (table, version) in &tables {
        job.tell(format!("reading version {version} of the Delta table {}", table.display()));
    }
    pinned.tables = tables;
    sources.into_iter().for_each(|sources| pinned.add(sources));
    job.folder.write_data(&pinned, &(INDEX_LAYOUT, &data))?;
    Ok(data)
}

/// Runs `--data-reader`, if there is one.
fn convert(order: &Order) -> Result<Option<(Settings, Pinned)>> {
    if order.settings.data_reader().is_none() {
        return Ok(None);
    }
    let plugin = order.plugin().map_err(|error| error.within("the master runs --data-reader"))?;
    let folder = order.folder();
    let output = || Ok(folder.logs().open(Role::Master)?.into());
    gradhive_launch::convert((&plugin, &order.settings), folder.path(), output).map(Some)
}

fn fitting(job: &Job) -> Result<Fitting> {
    if let Some(path) = &job.order.evaluate_model {
        let model = Saved::to_score(path)?.model().clone();
        return Ok(Fitting::Given(model.inputs, model.spec.standard_units));
    }
    let own = job.folder.checkpoints().latest_sound()?;
    Ok(match (own, &job.settings().checkpoint_dir_for_init) {
        (Some(own), _) => Fitting::Resumed(own.contents().model.inputs.clone()),
        (None, Some(path)) => Fitting::Warm(open_for_init(path)?.model().inputs.clone()),
        (None, None) => Fitting::Fresh,
    })
}

pub(crate) fn open_for_init(path: &std::path::Path) -> Result<Saved> {
    Saved::to_train(path).map_err(|error| error.within("--checkpoint-dir-for-init"))
}

/// The error for a warm start with `mismatches`, or else a line to tell of them.
pub(crate) fn allow_mismatches(
    settings: &Settings,
    mismatches: &[String],
) -> Result<Option<String>> {
    let listed = list_mismatches(mismatches);
    if !mismatches.is_empty() && !settings.allow_partial_init {
        return Err(Error::input(format!(
            "--checkpoint-dir-for-init holds another model: {listed}; \
             give its settings, or add --allow-partial-init to take what matches"
        )));
    }
    Ok((!mismatches.is_empty()).then(|| format!("the warm start is partial: {listed}")))
}

fn read_through(
    settings: &Settings,
    fitting: Fitting,
    predicts: bool,
) -> Result<(JobData, Vec<String>)> {
    let (mut notes, mut remark, mut bad) =
        (Notes::default(), None, BadRecords::new(settings.max_bad_records));
    let standard_units = matches!(fitting, Fitting::Given(_, true));
    let is_resumed = matches!(fitting, Fitting::Resumed(_));
    let (schema, training) = match fitting {
        Fitting::Given(mut schema, _) => {
            schema.group = settings.group.clone().or(schema.group);
            (schema, None)
        }
        Fitting::Fresh => {
            let (schema, dataset) = gradhive_data::fit(settings, &mut bad, &mut notes)?;
            (schema, Some(dataset))
        }
        Fitting::Warm(saved) => {
            let (mut schema, dataset) =
                gradhive_data::fit_after(Some(&saved), (settings, &mut bad), &mut notes)?;
            remark = allow_mismatches(settings, &inherit_schema(&mut schema, &saved))?;
            (schema, Some(dataset))
        }
        Fitting::Resumed(own) => {
            let paths = &settings.training_data.0;
            let dataset =
                gradhive_data::index_again(paths, &own, (settings, &mut bad), &mut notes)?;
            (own, Some(dataset))
        }
    };
    let training = training.map(|dataset| Split::training(dataset, settings));
    let paths = &settings.validation_data.0;
    let validation = (!paths.is_empty()).then(|| match is_resumed {
        true => gradhive_data::index_again(paths, &schema, (settings, &mut bad), &mut notes),
        false => gradhive_data::index(paths, (&schema, predicts), (settings, &mut bad), &mut notes),
    });
    let validation = validation.transpose()?.map(|dataset| Split::validation(dataset, settings));
    let lines =
        notes.into_lines().into_iter().chain(describe::skipped(&bad.found)).chain(remark).collect();
    bad.found.iter().for_each(|record| tracing::warn!("skipped {record}"));
    Ok((JobData { schema: schema.into(), training, validation, standard_units }, lines))
}
