//! Keeps TensorBoard's event files equal to `metrics.jsonl`, on a thread that training never waits for.
//!
//! After each recovery, a new file gets every line that stands, and the earlier files
//! are emptied. So no reader finds a step twice, whether or not it knows of restarts.

mod format;
mod hparams;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use gradhive_core::Generation;
use gradhive_core::paths::{has_other_scheme, is_remote};
use gradhive_core::settings::Settings;
use gradhive_storage::store::{self, Writer};
use gradhive_storage::{JobFolder, MetricsLine};
use parking_lot::Mutex;

const PREFIX: &str = "events.out.tfevents.";
/// A TensorBoard that is reading a file never gets past it once it is removed.
const EMPTIED_KEPT: usize = 8;
const QUEUE: usize = 4096;
/// An object can't grow, so it is written again this often.
const UPLOAD_INTERVAL: Duration = Duration::from_secs(15);
const FLUSH_WAIT: Duration = Duration::from_secs(5);

enum Command {
    Begin(Generation, Vec<MetricsLine>),
    Add(MetricsLine),
    Flush(mpsc::SyncSender<()>),
}

/// The first trouble, until it has been told, and whether there has been any.
type Trouble = Arc<Mutex<(Option<String>, bool)>>;

fn complain(trouble: &Trouble, folder: &Path, why: impl std::fmt::Display) {
    let (unreported, has_had) = &mut *trouble.lock();
    if !std::mem::replace(has_had, true) {
        *unreported = Some(format!(
            "warning: can't write TensorBoard's events in {}: {why}; check --tensorboard-dir. \
             Training goes on, and metrics.jsonl has the same figures",
            folder.display()
        ));
    }
}

/// One master's writer.
pub struct EventFiles {
    folder: PathBuf,
    commands: mpsc::SyncSender<Command>,
    trouble: Trouble,
}

impl EventFiles {
    /// For the `job`'s own folder, unless its `settings` name another. Writes nothing yet, and replaces
    /// no file once `is_leading` says that another master has taken over.
    pub fn new(
        job: &JobFolder,
        settings: &Settings,
        is_leading: impl Fn() -> bool + Send + 'static,
    ) -> Self {
        let folder = settings.tensorboard_dir.clone().unwrap_or(job.tensorboard());
        // A job's own folder may be moved, and any other may hold the files of other jobs.
        let owner = xxhash_rust::xxh3::xxh3_64(job.path().as_os_str().as_encoded_bytes());
        let suffix = match folder == job.tensorboard() {
            true => ".gradhive".to_owned(),
            false => format!(".gradhive-{owner:016x}"),
        };
        let ((commands, inbox), trouble) = (mpsc::sync_channel(QUEUE), Trouble::default());
        let scribe = Scribe {
            folder: folder.clone(),
            suffix,
            hparams: hparams::of(settings),
            is_leading: Box::new(is_leading),
            last: None,
            target: None,
        };
        let noted = trouble.clone();
        std::thread::spawn(move || scribe.run(&inbox, &noted));
        Self { folder, commands, trouble }
    }

    /// Replaces all that was written with `lines`.
    pub fn begin(&self, generation: Generation, lines: Vec<MetricsLine>) {
        self.send(Command::Begin(generation, lines));
    }

    /// Adds a line.
    pub fn add(&self, line: MetricsLine) {
        self.send(Command::Add(line));
    }

    /// Waits a moment for all to be written.
    pub fn flush(&self) {
        let (done, answer) = mpsc::sync_channel(1);
        self.send(Command::Flush(done));
        if answer.recv_timeout(FLUSH_WAIT).is_err() {
            complain(&self.trouble, &self.folder, "it doesn't answer");
        }
    }

    /// The first trouble, once.
    pub fn take_warning(&self) -> Option<String> {
        self.trouble.lock().0.take()
    }

    fn send(&self, command: Command) {
        if self.commands.try_send(command).is_err() {
            complain(&self.trouble, &self.folder, "it is too slow");
        }
    }
}

enum Target {
    File(File),
    /// With all its contents, and since when some have been waiting.
    Object(PathBuf, Vec<u8>, Option<Instant>),
}

struct Scribe {
    folder: PathBuf,
    /// Ends the names of this job's files.
    suffix: String,
    hparams: Vec<u8>,
    /// The generation of the last file, and how many it had before that one.
    last: Option<(Generation, u32)>,
    is_leading: Box<dyn Fn() -> bool + Send>,
    /// Absent after a write that failed, since nothing that follows half a record can be read.
    target: Option<Target>,
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut writer = Writer::new(path)?;
    writer.write_all(bytes).and_then(|()| writer.finish())
}

impl Scribe {
    fn run(mut self, inbox: &mpsc::Receiver<Command>, trouble: &Trouble) {
        loop {
            let (outcome, waiter) = match inbox.recv_timeout(UPLOAD_INTERVAL) {
                Ok(Command::Begin(generation, lines)) => (self.begin(generation, &lines), None),
                Ok(Command::Add(line)) => (self.add(&line), None),
                Ok(Command::Flush(done)) => (self.upload(Duration::ZERO), Some(done)),
                Err(mpsc::RecvTimeoutError::Timeout) => (self.upload(Duration::ZERO), None),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            };
            outcome.unwrap_or_else(|error| complain(trouble, &self.folder, error));
            let _ = waiter.map(|done| done.send(()));
        }
    }

    fn begin(&mut self, generation: Generation, lines: &[MetricsLine]) -> io::Result<()> {
        self.target = None;
        if has_other_scheme(&self.folder) {
            return Err(io::Error::other("it is neither a folder nor an s3:// or hdfs:// URL"));
        }
        if !(self.is_leading)() {
            return Ok(());
        }
        // TensorBoard reads files in the order of their names.
        let again =
            self.last.filter(|(own, _)| *own == generation).map_or(0, |(_, before)| before + 1);
        self.last = Some((generation, again));
        // A stream begins again within a generation, when its old lines are thinned out.
        let mark = if again > 0 { format!("_{again:06}") } else { String::new() };
        let name = format!("{PREFIX}{:010}{mark}{}", generation.0, self.suffix);
        let (path, bytes) = (self.folder.join(&name), format::file(&self.hparams, lines));
        store::make_folder(&self.folder)?;
        replace(&path, &bytes)?;
        self.target = Some(match is_remote(&path) {
            true => Target::Object(path, bytes, None),
            false => Target::File(File::options().append(true).open(path)?),
        });
        let mut others = store::names(&self.folder)?;
        others.retain(|other| {
            other.starts_with(PREFIX) && other.ends_with(&self.suffix) && *other != name
        });
        others.sort();
        for (age, other) in others.iter().rev().enumerate() {
            let path = self.folder.join(other);
            // A later name is of a job folder that has since been removed and begun again.
            if age >= EMPTIED_KEPT || *other > name {
                store::remove(&path)?;
            } else if store::size(&path)? > 0 {
                replace(&path, &[])?;
            }
        }
        Ok(())
    }

    fn add(&mut self, line: &MetricsLine) -> io::Result<()> {
        let mut record = Vec::new();
        format::add(line, &mut record);
        match &mut self.target {
            Some(Target::File(file)) => file.write_all(&record).inspect_err(|_| self.target = None),
            Some(Target::Object(_, bytes, waiting)) => {
                bytes.extend(record);
                waiting.get_or_insert_with(Instant::now);
                self.upload(UPLOAD_INTERVAL)
            }
            None => Ok(()),
        }
    }

    /// Writes an object again, if some of it has been waiting for `least`.
    fn upload(&mut self, least: Duration) -> io::Result<()> {
        if let Some(Target::Object(path, bytes, waiting)) = &mut self.target
            && waiting.is_some_and(|since| since.elapsed() >= least)
            && (self.is_leading)()
        {
            replace(path, bytes)?;
            *waiting = None;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_leave_few_files_one_with_contents_and_other_jobs_files_alone() {
        let dir = tempfile::tempdir().unwrap();
        let settings = Settings { tensorboard_dir: Some(dir.path().into()), ..Settings::default() };
        let writer =
            |job: &str, leads| EventFiles::new(&JobFolder::new(job), &settings, move || leads);
        let (own, other, superseded) =
            (writer("/a", true), writer("/b", true), writer("/c", false));
        superseded.begin(Generation(1), Vec::new());
        std::fs::write(dir.path().join("events.out.tfevents.1.host"), "theirs").unwrap();
        other.begin(Generation(1), Vec::new());
        (1..30).for_each(|generation| own.begin(Generation(generation), Vec::new()));
        for writer in [own, other, superseded] {
            // However slow the disk is.
            let (done, answer) = mpsc::sync_channel(1);
            writer.send(Command::Flush(done));
            assert_eq!((answer.recv(), writer.take_warning()), (Ok(()), None));
        }
        let sizes = std::fs::read_dir(dir.path())
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap().len());
        let (empty, full): (Vec<u64>, Vec<u64>) = sizes.partition(|&size| size == 0);
        assert_eq!((empty.len(), full.len()), (EMPTIED_KEPT, 3));
    }
}
