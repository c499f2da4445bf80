//! The job's data: read through once, and from then on taken from the job's folder.

use gradhive_control::wording::allow_mismatches;
use gradhive_control::{DataInfo, SplitInfo, StreamInfo, digest};
use gradhive_core::settings::Settings;
use gradhive_core::{Result, Role};
use gradhive_data::{BadRecords, JobData, Notes, Pinned, Preparing, Split};
use gradhive_launch::JobSpec;
use gradhive_rpc::to_json;
use gradhive_storage::{Code, Saved};

use crate::describe;
use crate::master::Master;
use crate::predictions::Predictions;
use crate::streaming::{Opening, Stream};

/// Names the layout of `index.json`. An index of any other is made again.
const INDEX_LAYOUT: &str = concat!("2 of ", env!("CARGO_PKG_VERSION"));

/// Gets the data ready, and publishes it to workers. It blocks, perhaps for minutes.
pub(crate) fn index(master: &Master) -> Result<(JobData, DataInfo)> {
    let scored = master.job_spec.evaluate_model.as_deref().map(Saved::to_score).transpose()?;
    let find_code = || {
        Ok(match &scored {
            _ if master.settings().allow_changed_code => Code::default(),
            Some(saved) => saved.model().plugin.code.clone(),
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
        None => (read(master, earlier, scored.as_ref())?, None),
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
    if !data.has_assets_in(master.folder.assets().path())? {
        return Ok(None);
    }
    // There may be more epochs now.
    data.training = data.training.map(|split| Split::training(split.dataset, master.settings()));
    Ok(Some(data))
}

fn read(master: &Master, earlier: Option<Pinned>, scored: Option<&Saved>) -> Result<JobData> {
    let mut job_spec = master.job_spec.clone();
    // A job whose index is made again reads the versions that it began with.
    job_spec.settings.table_versions = earlier.map(|pinned| pinned.tables).unwrap_or_default();
    gradhive_data::pin_tables(&mut job_spec.settings)?;
    let (converted, sources) = convert(&job_spec)?.unzip();
    let settings = converted.as_ref().unwrap_or(&job_spec.settings);
    let tables = settings.table_versions.clone();
    let mut pinned = Pinned::default();
    let (data, notes) = read_through(master, settings, scored, &mut pinned)?;
    notes
        .into_iter()
        .chain(data.repetition())
        .chain(describe::data(&data))
        .for_each(|line| master.tell(line));
    pinned.add(data.pinned());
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

/// Also gives what to tell of the data, and adds the files to `pinned` that only the master reads.
fn read_through(
    master: &Master,
    settings: &Settings,
    scored: Option<&Saved>,
    pinned: &mut Pinned,
) -> Result<(JobData, Vec<String>)> {
    let (mut notes, mut bad) =
        (Notes::default(), BadRecords::new(settings.max_bad_records.count()));
    let folder = &master.folder.assets();
    let mut preparing = Preparing { settings, folder, bad: &mut bad, notes: &mut notes, pinned };
    let (data, mismatches) = match scored {
        Some(saved) => (preparing.for_scoring(saved, master.job_spec.predicts)?, Vec::new()),
        None => {
            let resumed = master.resumed_from.as_ref().map(|own| own.model.inputs.clone());
            // A resumed job needs its source only to make its assets again.
            let needs_source = resumed.as_ref().is_none_or(|own| !own.assets.is_empty());
            let source = settings
                .checkpoint_dir_for_init
                .as_deref()
                .filter(|_| needs_source)
                .map(Saved::to_train);
            let source =
                source.transpose().map_err(|error| error.within("--checkpoint-dir-for-init"))?;
            preparing.for_training(resumed, source.as_ref())?
        }
    };
    let remark = allow_mismatches(settings, &mismatches)?;
    let lines =
        notes.into_lines().into_iter().chain(bad.describe("the master's log names them all"));
    bad.found.iter().for_each(|record| tracing::warn!("skipped {record}"));
    Ok((data, lines.chain(remark).collect()))
}
