//! The data of a job that recommends items: its catalogue, its users' histories, and the records of a
//! model that predicts the next item.
//!
//! A log is read once and sorted by user and time. Only the items, and one user's events, are in memory at once.

mod catalogue;
mod entities;
mod reading;
mod records;
mod scoring;
mod sort;
mod timeline;
mod training;

use std::path::PathBuf;

use gradhive_core::Result;
use gradhive_core::settings::Settings;
use gradhive_model::item_counts::ItemCounts;
use gradhive_model::{Retrieval, Schema};
use gradhive_storage::Saved;
use gradhive_storage::assets::{self, Asset, Catalogue};
use gradhive_storage::store::Location;
use reading::{Source, retrieval};
pub(crate) use records::schema;
pub use scoring::Users;
use serde::{Deserialize, Serialize};
pub(crate) use training::Trained;

use crate::{BadRecords, Notes, Pinned};

const TRAINING_RECORDS: &str = "training.records";
const VALIDATION_RECORDS: &str = "validation.records";
/// A catalogue that is given to a saved model, in place of its own.
const GIVEN_CATALOGUE: &str = "candidates.safetensors";

/// What ranking the catalogue for a user takes, beside the model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct RankingFiles {
    pub catalogue: Asset,
    pub histories: Asset,
}

impl RankingFiles {
    /// Those of a saved model, if it recommends items.
    pub fn of(saved: &Saved) -> Option<Self> {
        Some(Self {
            catalogue: saved.asset(assets::CATALOGUE)?,
            histories: saved.asset(assets::HISTORIES)?,
        })
    }
}

/// The work of getting a job's data ready.
pub struct Preparing<'a> {
    /// The job's.
    pub settings: &'a Settings,
    /// An existing folder, for what is made of the data.
    pub folder: &'a Location,
    /// The records that are skipped.
    pub bad: &'a mut BadRecords,
    /// What to tell the user.
    pub notes: &'a mut Notes,
    /// The files that were read for that, and that workers don't read themselves.
    pub pinned: &'a mut Pinned,
}

impl Preparing<'_> {
    fn open_log(
        &mut self,
        paths: &[PathBuf],
        schema: &Schema,
        settings: &Settings,
    ) -> Result<Source> {
        let read = schema.with_only(|name| name != Retrieval::HISTORY);
        Source::open(paths, (read, retrieval(schema).time.as_deref()), settings, self.notes)
    }

    /// The catalogue of `--candidates`, if the job has any.
    fn candidates(&mut self, schema: &Schema, counts: &ItemCounts) -> Result<Option<Catalogue>> {
        if self.settings.candidates.0.is_empty() {
            return Ok(None);
        }
        let (catalogue, pinned) =
            catalogue::of_candidates((schema, counts.clone()), self.settings, self.notes)?;
        self.pinned.add(pinned);
        Ok(Some(catalogue))
    }

    /// Puts any `--candidates` in the place of the catalogue among a saved model's `files`.
    pub fn replace_catalogue(&mut self, schema: &Schema, files: &mut RankingFiles) -> Result<()> {
        if !self.settings.candidates.0.is_empty()
            && let Some(own) =
                self.candidates(schema, &Catalogue::read_counts(&files.catalogue)?)?
        {
            files.catalogue = own.write(&self.folder.join(GIVEN_CATALOGUE))?;
        }
        Ok(())
    }
}
