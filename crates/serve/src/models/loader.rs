//! Loads the first model, and with `--follow` each newer one. A model is taken only when it has been
//! checked and its workers are ready, so the earlier one serves until then.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::{Error, Result, quoted};
use gradhive_process::{say_without_waiting, spawn_yielding};
use gradhive_score::{Program, Weights};
use gradhive_storage::{Checkpoint, JobFolder, Publication, Saved, store};

use super::follower::Follower;
use super::{Models, Pool};

const POLL: Duration = Duration::from_millis(200);
/// A stream's scores should be seconds old at most.
const STREAM_POLL: Duration = Duration::from_millis(50);
/// A model that was refused is tried again after this, since it may only have been half copied.
const RETRY: Duration = Duration::from_secs(1);
/// While another is being served, the wait is also at least so many times as long as the try took.
const RETRY_FACTOR: u32 = 5;

type FindProgram = Box<dyn Fn(&Saved) -> Result<Program> + Send>;

pub(crate) struct Loader {
    folder: PathBuf,
    models: Arc<Models>,
    find_program: FindProgram,
    /// Present while the model is one that a stream has published.
    follower: Option<Follower>,
    refused: Option<Refused>,
    /// It is not repeated.
    last_warning: Option<Error>,
}

/// Weights that could not be taken.
struct Refused {
    /// Their folder and their digest.
    which: (PathBuf, String),
    retry_at: Instant,
}

/// The model that a folder has to serve.
struct Found {
    saved: Saved,
    /// What a stream has published, with the job's folder. The saved model is its checkpoint.
    published: Option<(PathBuf, Publication)>,
}

impl Found {
    fn digest(&self) -> String {
        self.published
            .as_ref()
            .map_or_else(|| self.saved.digest(), |(_, own)| own.series.digest(own.version()))
    }

    /// Checks its weights, on no more than `threads` if it is given.
    fn open(&self, threads: Option<usize>) -> Result<(Weights, Option<Follower>)> {
        let Some((folder, publication)) = &self.published else {
            let open = |threads| Weights::open_with_threads(&self.saved, threads);
            return Ok((threads.map_or_else(|| Weights::open(&self.saved), open)?, None));
        };
        let follower = Follower::open(folder.clone(), publication, &self.saved)?;
        Ok((follower.weights(), Some(follower)))
    }
}

impl Loader {
    pub(crate) fn new(folder: PathBuf, models: Arc<Models>, find_program: FindProgram) -> Self {
        Self { folder, models, find_program, follower: None, refused: None, last_warning: None }
    }

    /// Returns only if the first model can't be served.
    pub(crate) fn run(mut self) -> Error {
        let pause = JobFolder::new(&self.folder).poll_interval(POLL);
        if let Err(error) = self.load_first(pause) {
            return error;
        }
        loop {
            let is_stream = self.follower.is_some();
            std::thread::sleep(if is_stream {
                JobFolder::new(&self.folder).poll_interval(STREAM_POLL)
            } else {
                pause
            });
            let pool = self.models.current().expect("the first model has been loaded");
            if let Err(error) = self.look_again(&pool) {
                let outcome = match pool.is_sound() {
                    true => format!("still serving version {}", pool.model_version()),
                    false => "no model is being served".to_owned(),
                };
                self.warn(error.within(outcome));
            }
        }
    }

    fn warn(&mut self, error: Error) {
        if self.last_warning.as_ref() != Some(&error) {
            say_without_waiting(&format!("warning: {error}"));
            self.last_warning = Some(error);
        }
    }

    /// A link may be pointed elsewhere while its model is read, and what is above its target says who trained that.
    fn target(&self) -> Result<PathBuf> {
        Ok(store::named(&self.folder, self.folder.canonicalize())?.unwrap_or(self.folder.clone()))
    }

    fn find(&self) -> Result<Found> {
        let folder = self.target()?;
        if !self.models.options.follow {
            return Ok(Found { saved: Saved::to_score(&folder)?, published: None });
        }
        let job = JobFolder::new(&folder);
        if let Some(publication) = job.published().to_serve()? {
            let checkpoint = Checkpoint::open(job.checkpoints().location(publication.checkpoint))?;
            return Ok(Found {
                saved: Saved::Checkpoint(checkpoint),
                published: Some((folder, publication)),
            });
        }
        let saved = Saved::to_follow(&folder)?.ok_or_else(|| {
            Error::input(format!("{} has no export or checkpoint yet", self.folder.display()))
        })?;
        Ok(Found { saved, published: None })
    }

    fn load_first(&mut self, pause: Duration) -> Result<()> {
        let mut wait = pause;
        loop {
            let why = match self.find() {
                Ok(found) => {
                    let program = (self.find_program)(&found.saved)?;
                    // It builds its model while the weights are checked.
                    let first = program.start(0)?;
                    match found.open(None) {
                        Ok((weights, follower)) => {
                            self.begin(Pool::start(
                                &self.models,
                                (program, &found.saved),
                                first,
                                weights,
                            )?);
                            self.announce(&found.saved, follower);
                            return Ok(());
                        }
                        Err(error) => {
                            wait = RETRY.min(2 * wait);
                            error
                        }
                    }
                }
                Err(error) => error,
            };
            // A job that is followed may yet save a sound model.
            if !self.models.options.follow {
                return Err(why);
            }
            self.warn(why.within("waiting for a model"));
            std::thread::sleep(wait);
        }
    }

    /// Takes the folder's model if it is another than the `pool` has, or if that one's files have been written to.
    fn look_again(&mut self, pool: &Pool) -> Result<()> {
        let is_whole = pool.weights().check_unchanged().is_ok();
        if is_whole && !self.models.options.follow {
            return Ok(());
        }
        if is_whole && self.follow(pool)? {
            return Ok(());
        }
        let (found, start) = (self.find()?, Instant::now());
        let which = (found.saved.folder().to_owned(), found.digest());
        if is_whole && pool.weights().digest == which.1 {
            self.last_warning = None;
            return Ok(());
        }
        if self.refused.as_ref().is_some_and(|own| own.which == which && start < own.retry_at) {
            return Ok(());
        }
        self.replace(pool, found.into()).inspect_err(|_| {
            self.models.metrics.refused_models.inc();
            let wait = if is_whole { RETRY.max(RETRY_FACTOR * start.elapsed()) } else { RETRY };
            self.refused = Some(Refused { which, retry_at: Instant::now() + wait });
        })
    }

    /// Takes a stream's latest change sets. False if the model has to be loaded anew.
    fn follow(&mut self, pool: &Pool) -> Result<bool> {
        let Some(follower) = &mut self.follower else { return Ok(false) };
        let latest = JobFolder::new(&self.folder).published().to_serve()?;
        let Some(publication) = latest.filter(|own| follower.can_follow(own)) else {
            return Ok(false);
        };
        let caught_up = follower.catch_up(&publication);
        if caught_up == Ok(true) || follower.version() != pool.model_version() {
            let weights = follower.weights();
            pool.warm(&weights)?;
            drop(pool.switch_to(weights));
            self.models.metrics.note_new_weights();
        }
        match caught_up {
            // A later checkpoint has what the change set that can't be read had.
            Err(_) if publication.checkpoint.version > follower.version() => Ok(false),
            caught_up => caught_up.map(|_| true),
        }
    }

    fn replace(&mut self, pool: &Pool, found: Arc<Found>) -> Result<()> {
        // A thread that yields may get no time at all on a busy machine, which a stream can't wait out.
        let (weights, follower) = if pool.is_sound() && found.published.is_none() {
            let found = found.clone();
            spawn_yielding(move || found.open(Some(1))).join().expect("a check doesn't panic")?
        } else {
            found.open(None)?
        };
        let saved = &found.saved;
        let earlier = if pool.program().fits(saved.model()) && has_epochs_for(pool, &weights) {
            pool.warm(&weights)?;
            pool.switch_to(weights)
        } else {
            let program = (self.find_program)(saved)?;
            let first = program.start(0)?;
            let next = Pool::start(&self.models, (program, saved), first, weights)?;
            next.warm(&next.weights())?;
            self.begin(next);
            pool.weights()
        };
        self.announce(saved, follower);
        // Closing a large file that has been removed frees all its pages, which takes long.
        spawn_yielding(move || drop(earlier));
        Ok(())
    }

    fn begin(&self, pool: Pool) {
        if !pool.behaviour().scores_records_apart {
            say_without_waiting(
                "note: each request is scored by itself, since the model was not seen to give a record \
                 the same score whichever others are in its batch",
            );
        }
        *self.models.current.lock() = Some(pool.into());
    }

    fn announce(&mut self, saved: &Saved, follower: Option<Follower>) {
        (self.follower, self.refused, self.last_warning) = (follower, None, None);
        self.models.metrics.note_new_weights();
        let weights = self.models.current().expect("it has just been loaded").weights();
        say_without_waiting(&format!(
            "serving version {} as {}, with digest {}, from {}",
            weights.model_version,
            quoted(&self.models.options.name),
            weights.digest,
            saved.folder().display()
        ));
    }
}

/// Nothing undoes a model's end-of-epoch hook, so a scorer can't go back to fewer epochs. The one that
/// makes the vectors of a catalogue does go back, to the weights in use.
fn has_epochs_for(pool: &Pool, weights: &Weights) -> bool {
    let in_use = pool.weights().epochs;
    weights.epochs == in_use || (weights.epochs > in_use && pool.recommender.is_none())
}
