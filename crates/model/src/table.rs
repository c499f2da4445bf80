//! The declaration of an embedding table.

use serde::{Deserialize, Serialize};

use crate::{Initializer, Optimizer};

/// An embedding table that lives on the servers and grows as ids are trained on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Table {
    /// Letters, digits, `_`, `-` and `.`.
    pub name: String,
    /// Numbers in a row.
    pub width: usize,
    /// The sparse features whose ids are looked up here.
    pub features: Vec<String>,
    /// Draws a row's first value.
    pub initializer: Initializer,
    /// The model's optimizer, if absent.
    pub optimizer: Option<Optimizer>,
    /// Whether its rows stay as they were loaded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_frozen: bool,
    #[doc(hidden)]
    #[serde(flatten)]
    pub bounds: Bounds,
}

/// What keeps a table from growing for ever. docs/features.md describes each field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Bounds {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_count: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_age: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_rows: Option<u64>,
}

impl Table {
    /// A table whose rows start uniform in ±0.01.
    pub fn new(
        name: &str,
        width: usize,
        features: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let features = features.into_iter().map(Into::into).collect();
        let initializer = Initializer::default();
        Self {
            name: name.to_owned(),
            width,
            features,
            initializer,
            optimizer: None,
            is_frozen: false,
            bounds: Bounds::default(),
        }
    }

    /// Sets how rows start.
    #[must_use]
    pub fn with_initializer(self, initializer: Initializer) -> Self {
        Self { initializer, ..self }
    }

    /// Keeps its rows as the job's `init_from` or its warm start gave them.
    #[must_use]
    pub fn frozen(self) -> Self {
        Self { is_frozen: true, ..self }
    }

    /// Gives the table an optimizer of its own.
    #[must_use]
    pub fn with_optimizer(self, optimizer: Optimizer) -> Self {
        Self { optimizer: Some(optimizer), ..self }
    }
}
