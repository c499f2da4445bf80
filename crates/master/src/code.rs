//! Holds every worker to the job's code: that of the model to score, or that the job began with.

use gradhive_core::Result;
use gradhive_launch::{LoadedCode, other_code_to_score, other_code_to_train, remember_trained};
use gradhive_storage::{Code, CodeRecord, PluginRun, Saved};

use crate::job::Job;

/// What the master knows of the job's code.
#[derive(Debug, Default)]
pub(crate) struct JobCode {
    /// What workers must run. While it is empty, any code is let in.
    expected: Code,
    /// That of the first worker to be let in.
    first: Option<LoadedCode>,
}

/// Reads what workers must run. None can join before the data is indexed, so this comes first.
pub(crate) fn expect(job: &Job) -> Result<()> {
    let expected = match &job.order.evaluate_model {
        _ if job.settings().allow_changed_code => Code::default(),
        Some(path) => Saved::to_score(path)?.model().plugin.code.clone(),
        None => job.folder.code()?.unwrap_or_default().run.code,
    };
    job.update(|state| state.code.expected = expected);
    Ok(())
}

/// Fails if a worker that has `loaded` this code must not join.
pub(crate) fn admit(job: &Job, loaded: LoadedCode) -> Result<()> {
    let change = job.update(|state| {
        let JobCode { expected, first } = &mut state.code;
        let change = expected.change_in(&loaded.code);
        if change.is_none() && first.is_none() {
            if expected.is_empty() {
                expected.clone_from(&loaded.code);
            }
            *first = Some(loaded);
        }
        change
    });
    let Some(change) = change else { return Ok(()) };
    let error = match job.order.evaluate_model {
        Some(_) => other_code_to_score(&change),
        None => other_code_to_train(job.folder.path(), &change),
    };
    // Any other worker that this master started would have the same code.
    if job.launches() {
        job.fail(error.clone());
    }
    Err(error)
}

/// The job's code, once a worker has joined.
pub(crate) fn of(job: &Job) -> Code {
    job.read(|state| state.code.expected.clone())
}

/// Records the code of a job that trains, before it takes a step.
pub(crate) fn record(job: &Job) -> Result<()> {
    let (settings, code) = (job.settings(), of(job));
    if code.is_empty() || job.order.evaluate_model.is_some() {
        return Ok(());
    }
    let run = PluginRun {
        model_zoo: settings.model_zoo.clone(),
        model_def: settings.model_def.clone(),
        data_reader: settings.data_reader().map(str::to_owned),
        code,
    };
    // A pod has no home to write in. Without the record, scoring only asks for --model-zoo.
    if let Err(error) = remember_trained(&run) {
        tracing::info!("can't record that this user trained with the plugin: {error}");
    }
    let places = job.read(|state| state.code.first.clone()).unwrap_or_default().places;
    job.check_tenure()?;
    job.folder.write_code(&CodeRecord { run, places })
}
