//! What a scorer and its parent say to each other, over a socket that is the scorer's standard input.
//!
//! The parent sends a [`Start`] and then any number of [`Call`]s. Each gets one answer, which is a `Result`.

use std::borrow::Cow;
use std::path::PathBuf;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, MinibatchId, quoted};
use gradhive_data::Split;
use gradhive_model::engine::{NamedOutput, Scored, Wanted};
use gradhive_model::item_counts::ItemCounts;
use gradhive_model::metrics::{IdCounts, Metric};
use gradhive_model::values::Columns;
use gradhive_storage::{Layout, Manifest};
use serde::{Deserialize, Serialize};

/// The flag that makes a worker program a scorer.
pub const FLAG: &str = "scorer";

/// Which model to build. Its answer is a [`Built`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// They name its code, its device and its metrics.
    pub settings: Settings,
    /// What was saved.
    pub model: Manifest,
    /// Where that is, for errors.
    pub folder: PathBuf,
    /// Which scorer this is, from 0. It picks the GPU.
    pub number: u32,
}

/// What a scorer has built.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Built {
    /// Those that the settings picked.
    pub metrics: Vec<Metric>,
}

/// Something for a scorer to do, with the type of its answer.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call<'a> {
    /// Maps some weights, and goes on using those that it has. Gives `()`.
    Stage {
        /// Their layers, the lowest first. Each has a number, and a layout unless it is in use already.
        layers: Vec<(u64, Option<Cow<'a, Layout>>)>,
        /// That they were trained for.
        epochs: u64,
        /// Whether to bring their pages in, in the background.
        warms: bool,
    },
    /// Gives a `bool`: whether those pages are in.
    IsWarm,
    /// Uses the staged weights from now on. Gives `()`.
    Switch,
    /// Tries the model on made-up records. Gives its [`Behaviour`].
    Probe,
    /// Has every later loss go by these counts of the training items. Gives `()`.
    CountItems(Cow<'a, ItemCounts>),
    /// Gives [`Scores`].
    Score {
        /// After the job's feature transforms, and before the model's own.
        records: Cow<'a, Columns>,
        /// Seeds any random numbers.
        minibatch: MinibatchId,
        /// What to work out.
        wanted: Wanted,
        /// The named outputs to keep, in order.
        outputs: Cow<'a, [String]>,
    },
    /// Makes the model's own metrics of the totals of their sums. Gives a `Vec<f64>`.
    Conclude(Vec<Vec<f64>>),
}

/// What a model does that it doesn't declare.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Behaviour {
    /// Its outputs beside the prediction, with no values.
    pub outputs: Vec<NamedOutput>,
    /// Whether a record was seen to get the same score whichever others are in its minibatch.
    pub scores_records_apart: bool,
}

/// What a scorer found in one minibatch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scores {
    /// What the model gave.
    pub scored: Scored,
    /// The ids, and those among them that have no row.
    pub ids: IdCounts,
    /// If there is one, the scores are of no use.
    pub culprit: Option<Culprit>,
}

/// A record whose prediction or loss is not finite.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Culprit {
    /// Its place in the minibatch.
    pub record: usize,
    /// The column whose value is to blame, if one was found.
    pub column: Option<String>,
    /// Whether most of the minibatch is like it, which points at the weights instead.
    pub is_typical: bool,
}

impl Culprit {
    /// What is wrong with the record, and the remedy.
    pub fn explain(&self) -> String {
        match (&self.column, self.is_typical) {
            (Some(column), _) => format!(
                "the value in column {} makes the model's score NaN or infinite; mend or remove the row",
                quoted(column)
            ),
            (None, false) => "the model's score for this record is NaN or infinite; \
                              look for a value in it that the model can't take"
                .to_owned(),
            (None, true) => "the model's score for this record and most others is NaN or infinite; \
                             check that the data is like its training data, or use an earlier checkpoint"
                .to_owned(),
        }
    }

    /// The error for a record in a file. Scored data is read in order, so its number follows from its `minibatch`.
    pub fn blame(&self, split: &Split, minibatch: MinibatchId) -> Error {
        let record = minibatch.0 * split.plan.minibatch_size + self.record as u64;
        Error::input(self.explain()).within(split.dataset.place_of(record))
    }
}
