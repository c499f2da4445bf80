//! Which features are the user's and which the item's, in a job that recommends items.

use serde::{Deserialize, Serialize};

/// The roles of a retrieval job's features.
///
/// Its model has two outputs, `user` and `item`, with a vector for each record. An item's score for a user
/// is their dot product.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Retrieval {
    /// The sparse feature that names the user, if there is one.
    pub user: Option<String>,
    /// The sparse feature that names the item.
    pub item: String,
    /// All the features that describe the item, with [`Self::item`] among them.
    pub item_features: Vec<String>,
    /// The log's column of times, if each record has the feature [`Self::HISTORY`].
    pub time: Option<String>,
    /// False if the data has no label. Every record is then a positive, with the label 1.
    pub has_label: bool,
    /// Whether the model is trained to rank the catalogue, and not only to predict a label.
    pub ranks: bool,
    /// Whether an item that a user has seen may be recommended again.
    pub includes_seen: bool,
}

impl Retrieval {
    /// The list of a user's items before the record's own, the oldest first.
    pub const HISTORY: &str = "history";
    /// The feature that [`Batch::sample_negatives`](crate::Batch::sample_negatives) adds.
    pub const NEGATIVES: &str = "negatives";
    /// The output with the users' vectors.
    pub const USER_VECTORS: &str = "user";
    /// The output with the items' vectors.
    pub const ITEM_VECTORS: &str = "item";

    #[doc(hidden)]
    pub fn new(user: Option<String>, item: &str, item_features: Vec<String>) -> Self {
        let (item, time) = (item.to_owned(), None);
        Self {
            user,
            item,
            item_features,
            time,
            has_label: false,
            ranks: true,
            includes_seen: false,
        }
    }

    /// Whether each record has the feature [`Self::HISTORY`].
    pub fn has_histories(&self) -> bool {
        self.time.is_some()
    }
}
