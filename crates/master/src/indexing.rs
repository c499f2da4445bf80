//! The job's data: read through once, and from then on taken from the job's folder.

use gradhive_control::wording::allow_mismatches;
use gradhive_control::{DataInfo, SplitInfo, StreamInfo, digest};
use gradhive_core::settings::Settings;
use gradhive_core::{Result, Role};
use gradhive_data::{BadRecords, JobData, Notes, Pinned, Split};
use gradhive_launch::JobSpec;
use gradhive_model::Schema;
use gradhive_model::warm_start::inherit_schema;
use gradhive_rpc::to_json;
use gradhive_storage::{Code, Manifest, Saved};

use crate::describe;
use crate::master::Master;
use crate::predictions::Predictions;
use crate::streaming::{Opening, Stream};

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

/// Gets the data ready, and publishes it to workers. It blocks, perhaps for minutes.
pub(crate) fn index(master: &Master) -> Result<(JobData, DataInfo)> {
    let scored = master.job_spec.evaluate_model.as_deref().map(Saved::to_score).transpose()?;
    let scored = scored.as_ref().map(Saved::model);
    let find_code = || {
        Ok(match scored {
            _ if master.settings().allow_changed_code => Code::default(),
            Some(model) => model.plugin.code.clone(),
            None => master.folder.code()?.unwrap_or_default().run.code,
        })
    };
    let (code, earlier) =
        master.folder.both(find_code, || master.folder.pinned_data::<Pinned>())?;
    let (data, stream) = match cached(master, earlier.as_ref())? {
        Some(data) => (data, None),
        None if master.settings().is_stream() => {
            open_stream(master).map(|(data, info)| (data, Some(info)))?
        }
        None => (read(master, earlier, fitting(master, scored)?)?, None),
    };
    if master.job_spec.predicts {
        let file =
            Predictions::new(master.folder.predictions(), data.plan(), data.schema.outputs())?;
        master.predictions.get_or_init(|| file);
    }
    let split_info = |split: &Split| SplitInfo {
        records: split.dataset.records(),
        minibatches: split.plan.epoch_minibatches(),
        block_records: split.block_records(),
        window_minibatches: split.order(&data.schema).task_minibatches(),
        out_of_range: split.dataset.out_of_range().clone(),
    };
    let info = DataInfo {
        schema: data.schema.clone(),
        plan: data.plan(),
        training: data
            .training
            .as_ref()
            .map(split_info)
            .or(stream.as_ref().map(|_| SplitInfo::of_stream())),
        stream,
        validation: data.validation.as_ref().map(split_info),
        records_skipped: data
            .training
            .iter()
            .chain(&data.validation)
            .map(|own| own.dataset.skipped())
            .sum(),
        digest: digest(&(&data, master.settings().essentials())),
        code,
        resumed_spec: master.resumed_from.as_ref().map(|contents| contents.model.spec.clone()),
    };
    master.description.send_replace(Some((to_json(&data), info.digest)));
    Ok((data, info))
}

fn open_stream(master: &Master) -> Result<(JobData, StreamInfo)> {
    let (stream, data, info) = Stream::open(&Opening {
        settings: master.settings(),
        folder: &master.folder,
        lease: &master.lease,
        connect_timeout: master.job_spec.timeouts.connect_timeout.0,
        tell: &|line| master.tell(line),
    })?;
    master.stream.get_or_init(|| stream);
    Ok((data, info))
}

/// The index that an earlier master left. The data was checked against `data.json` before this one began.
fn cached(master: &Master, pinned: Option<&Pinned>) -> Result<Option<JobData>> {
    let Some(pinned) = pinned else { return Ok(None) };
    let has_moved = || pinned.clone().moved_to(master.folder.path()) != *pinned;
    if master.settings().data_reader().is_some() && has_moved() {
        return Ok(None);
    }
    let index = master.folder.index::<(String, JobData)>()?;
    let Some((_, mut data)) = index.filter(|(layout, _)| layout == INDEX_LAYOUT) else {
        return Ok(None);
    };
    // There may be more epochs now.
    data.training = data.training.map(|split| Split::training(split.dataset, master.settings()));
    Ok(Some(data))
}

fn read(master: &Master, earlier: Option<Pinned>, fitting: Fitting) -> Result<JobData> {
    let mut job_spec = master.job_spec.clone();
    // A job whose index is made again reads the versions that it began with.
    job_spec.settings.table_versions = earlier.map(|pinned| pinned.tables).unwrap_or_default();
    gradhive_data::pin_tables(&mut job_spec.settings)?;
    let (converted, sources) = convert(&job_spec)?.unzip();
    let settings = converted.as_ref().unwrap_or(&job_spec.settings);
    let tables = settings.table_versions.clone();
    let (data, notes) = read_through(settings, fitting, job_spec.predicts)?;
    notes
        .into_iter()
        .chain(data.repetition())
        .chain(describe::data(&data))
        .for_each(|line| master.tell(line));
    let mut pinned = data.pinned();
    gradhive_data::describe_versions(&tables).for_each(|line| master.tell(line));
    pinned.tables = tables;
    sources.into_iter().for_each(|sources| pinned.add(sources));
    master.folder.write_data(&pinned, &(INDEX_LAYOUT, &data))?;
    Ok(data)
}

/// Runs `--data-reader`, if there is one.
fn convert(job_spec: &JobSpec) -> Result<Option<(Settings, Pinned)>> {
    if job_spec.settings.data_reader().is_none() {
        return Ok(None);
    }
    let plugin =
        job_spec.plugin().map_err(|error| error.within("the master runs --data-reader"))?;
    let folder = job_spec.folder();
    let output = || Ok(folder.logs().open(Role::Master)?.into());
    gradhive_launch::convert((&plugin, &job_spec.settings), folder.path(), output).map(Some)
}

fn fitting(master: &Master, scored: Option<&Manifest>) -> Result<Fitting> {
    Ok(match (scored, &master.resumed_from, &master.settings().checkpoint_dir_for_init) {
        (Some(model), ..) => Fitting::Given(model.inputs.clone(), model.spec.standard_units),
        (None, Some(own), _) => Fitting::Resumed(own.model.inputs.clone()),
        (None, None, Some(path)) => {
            let source =
                Saved::to_train(path).map_err(|error| error.within("--checkpoint-dir-for-init"))?;
            Fitting::Warm(source.model().inputs.clone())
        }
        (None, None, None) => Fitting::Fresh,
    })
}

fn read_through(
    settings: &Settings,
    fitting: Fitting,
    predicts: bool,
) -> Result<(JobData, Vec<String>)> {
    let (mut notes, mut remark, mut bad) =
        (Notes::default(), None, BadRecords::new(settings.max_bad_records.count()));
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
    let held_out = training
        .as_ref()
        .map(|dataset| gradhive_data::index_held_out(dataset, &schema, (settings, &mut bad)));
    let held_out = held_out.transpose()?.flatten();
    let training = training.map(|dataset| Split::training(dataset, settings));
    let paths = &settings.validation_data.0;
    let validation = (!paths.is_empty()).then(|| match is_resumed {
        true => gradhive_data::index_again(paths, &schema, (settings, &mut bad), &mut notes),
        false => gradhive_data::index(paths, (&schema, predicts), (settings, &mut bad), &mut notes),
    });
    let validation = validation.transpose()?.or(held_out);
    let validation = validation.map(|dataset| Split::validation(dataset, settings));
    let lines = notes
        .into_lines()
        .into_iter()
        .chain(bad.describe("the master's log names them all"))
        .chain(remark)
        .collect();
    bad.found.iter().for_each(|record| tracing::warn!("skipped {record}"));
    Ok((JobData { training, validation, ..JobData::new(schema, standard_units) }, lines))
}
