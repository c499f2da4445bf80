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
        Self { name: name.to_owned(), width, features, initializer, optimizer: None }
    }

    /// Sets how rows start.
    #[must_use]
    pub fn with_initializer(self, initializer: Initializer) -> Self {
        Self { initializer, ..self }
    }

    /// Gives the table an optimizer of its own.
    #[must_use]
    pub fn with_optimizer(self, optimizer: Optimizer) -> Self {
        Self { optimizer: Some(optimizer), ..self }
    }
}
