//! Loads the first model, and with `--follow` each newer one. A model is taken only when it has been
//! checked and its workers are ready, so the earlier one serves until then.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::{Error, Result, quoted};
use gradhive_process::{say_without_waiting, spawn_yielding};
use gradhive_score::{Program, Weights};
use gradhive_storage::{JobFolder, Saved, store};

use super::{Models, Pool};

const POLL: Duration = Duration::from_millis(200);
/// A model that was refused is tried again after this, since it may only have been half copied.
const RETRY: Duration = Duration::from_secs(1);
/// While another is being served, the wait is also at least so many times as long as the try took.
const RETRY_FACTOR: u32 = 5;

type FindProgram = Box<dyn Fn(&Saved) -> Result<Program> + Send>;

pub(crate) struct Loader {
    folder: PathBuf,
    models: Arc<Models>,
    find_program: FindProgram,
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

impl Loader {
    pub(crate) fn new(folder: PathBuf, models: Arc<Models>, find_program: FindProgram) -> Self {
        Self { folder, models, find_program, refused: None, last_warning: None }
    }

    /// Returns only if the first model can't be served.
    pub(crate) fn run(mut self) -> Error {
        let pause = JobFolder::new(&self.folder).poll_interval(POLL);
        if let Err(error) = self.load_first(pause) {
            return error;
        }
        loop {
            std::thread::sleep(pause);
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

    fn find(&self) -> Result<Saved> {
        // A link may be pointed elsewhere while its model is read, and what is above its target says who trained that.
        let target = store::named(&self.folder, self.folder.canonicalize())?;
        let folder = target.as_ref().unwrap_or(&self.folder);
        match self.models.options.follow {
            true => Saved::to_follow(folder)?.ok_or_else(|| {
                Error::input(format!("{} has no export or checkpoint yet", self.folder.display()))
            }),
            false => Saved::to_score(folder),
        }
    }

    fn load_first(&mut self, pause: Duration) -> Result<()> {
        let mut wait = pause;
        loop {
            let why = match self.find() {
                Ok(saved) => {
                    let program = (self.find_program)(&saved)?;
                    // It builds its model while the weights are checked.
                    let first = program.start(0)?;
                    match Weights::open(&saved) {
                        Ok(weights) => {
                            self.begin(Pool::start(&self.models, program, first, weights)?);
                            self.announce(&saved);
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
        let is_whole = pool.weights().files.check_unchanged().is_ok();
        if is_whole && !self.models.options.follow {
            return Ok(());
        }
        let (saved, start) = (self.find()?, Instant::now());
        let which = (saved.folder().to_owned(), saved.digest());
        if is_whole && pool.weights().digest == which.1 {
            self.last_warning = None;
            return Ok(());
        }
        if self.refused.as_ref().is_some_and(|own| own.which == which && start < own.retry_at) {
            return Ok(());
        }
        self.replace(pool, saved.into()).inspect_err(|_| {
            self.models.metrics.refused_models.inc();
            let wait = if is_whole { RETRY.max(RETRY_FACTOR * start.elapsed()) } else { RETRY };
            self.refused = Some(Refused { which, retry_at: Instant::now() + wait });
        })
    }

    fn replace(&mut self, pool: &Pool, saved: Arc<Saved>) -> Result<()> {
        let weights = if pool.is_sound() {
            let saved = saved.clone();
            spawn_yielding(move || Weights::open_with_threads(&saved, 1))
                .join()
                .expect("a check doesn't panic")?
        } else {
            Weights::open(&saved)?
        };
        let earlier =
            if pool.program().fits(saved.model()) && weights.epochs >= pool.weights().epochs {
                pool.warm(&weights)?;
                pool.switch_to(weights)
            } else {
                let program = (self.find_program)(&saved)?;
                let first = program.start(0)?;
                let next = Pool::start(&self.models, program, first, weights)?;
                next.warm(&next.weights())?;
                self.begin(next);
                pool.weights()
            };
        self.announce(&saved);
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

    fn announce(&mut self, saved: &Saved) {
        (self.refused, self.last_warning) = (None, None);
        self.models.metrics.note_new_weights();
        let (version, name) = (saved.model().model_version, quoted(&self.models.options.name));
        say_without_waiting(&format!(
            "serving version {version} as {name}, with digest {}, from {}",
            saved.digest(),
            saved.folder().display()
        ));
    }
}
