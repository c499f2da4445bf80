//! The tables of a job file: `[features.NAME]`, `[labels.NAME]` and `[tables.NAME]`.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{LabelType, NameList};
use crate::{Initializer, Optimizer};

/// What is done to a dense feature's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Scaling {
    #[serde(alias = "standardise")]
    Standardize,
    Log,
    None,
}

/// How the rows of a list are joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Pooling {
    Sum,
    Mean,
    Sqrtn,
}

/// Declares a table whose keys are all optional. One that is unset isn't written, so that a
/// plugin from before it still reads the rest.
macro_rules! section {
    ($(#[$meta:meta])* $name:ident { $($key:ident: $type:ty),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        #[allow(missing_docs)]
        pub struct $name {
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $key: Option<$type>),*
        }

        impl $name {
            /// The keys that are set.
            pub fn given(&self) -> Vec<&'static str> {
                [$(self.$key.as_ref().map(|_| stringify!($key))),*].into_iter().flatten().collect()
            }
        }
    };
}

section! {
    /// One `[features.NAME]` table. docs/features.md describes each key.
    FeatureSettings {
        column: String,
        transform: Scaling,
        shape: Vec<NonZeroU32>,
        namespace: String,
        quantiles: NonZeroU16,
        boundaries: Vec<f64>,
        cross: NameList,
        separator: String,
        pooling: Pooling,
        max_length: NonZeroU32,
        weights: String,
        keep_values: bool,
        dropout: f64,
    }
}

section! {
    /// One `[labels.NAME]` table. It beats the flags of the same names.
    LabelSettings { label_type: LabelType, positive_label: String, transform: Scaling }
}

section! {
    /// One `[tables.NAME]` table. It beats the job-wide settings, and those beat the model's.
    TableSettings {
        initializer: Initializer,
        optimizer: Optimizer,
        learning_rate: f64,
        weight_decay: f64,
        min_count: u32,
        max_age: u32,
        max_rows: u64,
        init_from: PathBuf,
        frozen: bool,
    }
}
