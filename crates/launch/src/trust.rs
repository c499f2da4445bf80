//! Whether the code that a folder names may run without the user's word.
//!
//! A job's folder names code: a zoo, a model and a data reader. Anyone may have written those names,
//! and put code beside them. So they are followed only if this user has trained with that plugin,
//! which is known from a record outside the folder, or from the folder being where its job made it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gradhive_core::paths::{anchored, is_remote};
use gradhive_core::settings::{JobFile, JobFlags, Settings};
use gradhive_core::{Error, ErrorKind, Result, quoted};
use gradhive_storage::{JobFolder, PluginRun, Saved, store};

use crate::plugin::is_python;

const JOB_FILE: &str = "job.toml";

/// Where this user's record of `run` is kept, and what it says.
fn record_of(run: &PluginRun) -> Option<(PathBuf, Vec<u8>)> {
    let text = serde_json::to_vec(run).ok()?;
    let name = format!("{:016x}.json", xxhash_rust::xxh3::xxh3_64(&text));
    Some((gradhive_storage::state_folder()?.join("trained").join(name), text))
}

/// Records that this user has trained with `run`, so that its models can be scored wherever they go.
pub fn remember_trained(run: &PluginRun) -> std::io::Result<()> {
    let Some((path, text)) = record_of(run) else { return Ok(()) };
    let folder = path.parent().expect("it is in the state folder");
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    std::io::Write::write_all(&mut file, &text)?;
    Ok(file.persist(&path).map(drop)?)
}

/// A look that fails gives false, which only makes the user name the code.
fn is_users_own(run: &PluginRun, job: Option<&JobFolder>) -> bool {
    record_of(run).is_some_and(|(path, text)| fs::read(path).is_ok_and(|found| found == text))
        || job.is_some_and(|job| was_made_in_place(run, job).unwrap_or(false))
}

/// Whether `job` is this user's, is still where it was trained, and names no code inside itself.
/// That covers jobs that ran on other machines with this folder mounted, or before runs were recorded.
fn was_made_in_place(run: &PluginRun, job: &JobFolder) -> Option<bool> {
    if is_remote(job.path()) {
        return Some(false);
    }
    let (folder, file) = (job.path().canonicalize().ok()?, job.path().join(JOB_FILE));
    // A job writes absolute paths. Relative ones would fit wherever the folder was put, so they are
    // made to start from a place where nothing can be.
    let (text, nowhere) = (fs::read_to_string(&file).ok()?, Path::new("/dev/null"));
    let stored = JobFile { path: Path::new(JOB_FILE), text: &text };
    let stored = Settings::resolve(Some(stored), JobFlags::default(), nowhere).ok()?;
    let is_as_run = match job.code().ok()? {
        Some(record) => record.run == *run,
        None => run.code.is_empty(),
    };
    let is_inside = |zoo: &PathBuf| zoo.canonicalize().is_ok_and(|zoo| zoo.starts_with(&folder));
    Some(
        is_as_run
            && (&stored.model_zoo, &stored.model_def) == (&run.model_zoo, &run.model_def)
            && stored.data_reader() == run.data_reader.as_deref()
            && stored.job_dir.is_some_and(|made| made == folder || made == job.path())
            && !run.model_zoo.as_ref().is_some_and(is_inside)
            && fs::metadata(&file).ok()?.uid() == rustix::process::geteuid().as_raw()
            && was_here_while_it_ran(job)?,
    )
}

/// An archive can be unpacked at the very path that its job names. But its files then get a time of
/// change that the archive can't set, which is after the last thing that the job says it did.
fn was_here_while_it_ran(job: &JobFolder) -> Option<bool> {
    /// Between the clock of the file system and that of the master.
    const CLOCK_SKEW_S: f64 = 2.0;
    let marker = fs::metadata(job.path().join(".gradhive")).ok()?;
    let events = job.events_after(&mut 0).ok()?;
    let last = events.iter().filter_map(|event| event.time).reduce(f64::max)?;
    let now = std::time::UNIX_EPOCH.elapsed().ok()?.as_secs_f64();
    Some((marker.ctime() as f64 - CLOCK_SKEW_S..now + CLOCK_SKEW_S).contains(&last))
}

/// Whether the Python `name`, as in `module.Class`, is of a module in `zoo`, and not an installed one.
fn is_in_zoo(name: &str, zoo: &Path) -> bool {
    let top = name.split('.').next().unwrap_or_default();
    // A look that fails shows nothing, and so lets no code run.
    let looks = [store::is_dir(&zoo.join(top)), store::is_file(&zoo.join(format!("{top}.py")))];
    !top.is_empty() && looks.contains(&Ok(true))
}

/// `folder`, if it is a job's. The folders above a model may hold anything, or be closed to this user.
fn as_job(folder: JobFolder) -> Result<Option<JobFolder>> {
    match folder.is_job() {
        Err(error) if error.kind == ErrorKind::Failed => Err(error),
        is_job => Ok((is_job == Ok(true)).then_some(folder)),
    }
}

/// What the user has said of the code that scores a model.
#[derive(Clone, Copy, Debug)]
pub struct Consent<'a> {
    /// `--model-zoo`, whose code may run.
    pub model_zoo: Option<&'a Path>,
    /// Whether `--data-reader` replaces the model's own.
    pub names_reader: bool,
    /// `--trust-code`.
    pub trusts_code: bool,
}

/// The `--model-zoo` to score `weights` with. Fails if code would run that only their folder chose.
pub fn zoo_to_score(weights: &Saved, consent: Consent) -> Result<Option<PathBuf>> {
    let plugin = &weights.model().plugin;
    let mut folders = weights.folder().ancestors().skip(1).take(2).map(JobFolder::new);
    let job = folders.find_map(|folder| as_job(folder).transpose()).transpose()?;
    let stored = match job.as_ref().filter(|_| consent.model_zoo.is_none()) {
        Some(job) => job.settings()?,
        // The job is then needed only to show that it is the user's own.
        None => job.as_ref().and_then(|job| job.settings().ok()?),
    };
    let run = PluginRun {
        model_zoo: stored
            .filter(|job| job.model_def == plugin.model_def)
            .and_then(|job| job.model_zoo),
        model_def: plugin.model_def.clone(),
        data_reader: plugin.data_reader.clone(),
        code: plugin.code.clone(),
    };
    let stored_zoo = match run.model_zoo.as_deref().filter(|_| consent.model_zoo.is_none()) {
        Some(zoo) if store::exists(zoo)? => Some(zoo),
        _ => None,
    };
    // A notebook's class has a copy in the job's folder, which anyone may have put other code beside.
    let copy = match job.as_ref().map(JobFolder::notebook) {
        Some(copy) if stored_zoo.is_none() && run.is_from_notebook() && store::is_dir(&copy)? => {
            Some(copy)
        }
        _ => None,
    };
    let own_zoo = stored_zoo.or(copy.as_deref());
    let is_trusted = || copy.is_none() && is_users_own(&run, job.as_ref());
    let reader = plugin.data_reader.as_ref().filter(|_| !consent.names_reader);
    let mut imported = [&plugin.model_def].into_iter().chain(reader).filter(|name| is_python(name));
    let unasked = match (consent.model_zoo, own_zoo) {
        (Some(zoo), _) => imported
            .find(|name| !is_in_zoo(name, zoo))
            .map(|name| format!("{}, which is not in {}", quoted(name), zoo.display())),
        (None, Some(zoo)) => Some(format!("the code in {}", zoo.display())),
        (None, None) => imported.next().map(|name| quoted(name)),
    };
    match unasked.filter(|_| !consent.trusts_code && !is_trusted()) {
        Some(code) => Err(Error::input(format!(
            "scoring {} would run {code}, and gradhive has no record that you trained with that; \
             name the plugin with --model-zoo, or add --trust-code if you trust the model's folder",
            weights.folder().display()
        ))),
        None => Ok(consent.model_zoo.or(own_zoo).map(Path::to_owned)),
    }
}

/// Fails if the job `file` is the `job.toml` of a job's folder from elsewhere, and the `settings`
/// that were made from it would run code that it chose. A user's own job file is their word.
pub fn check_job_file(file: &Path, settings: &Settings, names_zoo: bool) -> Result<()> {
    let file = anchored(&gradhive_process::working_dir()?, file);
    let runs_code = settings.model_zoo.is_some() || is_python(&settings.model_def);
    let job = file.parent().filter(|_| runs_code && file.ends_with(JOB_FILE)).map(JobFolder::new);
    let Some(job) = job.map(as_job).transpose()?.flatten() else { return Ok(()) };
    let Some(stored) = job.settings()? else { return Ok(()) };
    let run = PluginRun {
        data_reader: stored.data_reader().map(str::to_owned),
        code: job.code()?.unwrap_or_default().run.code,
        model_zoo: stored.model_zoo,
        model_def: stored.model_def,
    };
    let names = [Some(settings.model_def.as_str()), settings.data_reader()];
    let is_asked = settings.model_zoo.as_deref().filter(|_| names_zoo).is_some_and(|zoo| {
        names.into_iter().flatten().all(|name| !is_python(name) || is_in_zoo(name, zoo))
    });
    if is_asked || is_users_own(&run, Some(&job)) {
        return Ok(());
    }
    Err(Error::input(format!(
        "{} names code to run, and gradhive has no record that you trained with that; name the \
         plugin with --model-zoo, or if you trust the file, give a copy of it under another name",
        file.display()
    )))
}
