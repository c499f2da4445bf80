//! How a file writes its text, numbers and dates, where the same characters could mean two things.

use gradhive_core::settings::{DateOrder, DecimalMark, Settings};
use gradhive_model::Schema;
use gradhive_model::values::IdHash;
use serde::{Deserialize, Serialize};

/// Which version of the parsing rules applies. A model that was stored before format 3 keeps the old
/// rules, so that it sees the inputs that it was trained on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Rules {
    #[default]
    Current,
    /// The model's ids are hashes of its values' bytes, as they were written.
    StoredModel,
    /// Such a model's own job is resumed, so just the same records must be found sound as before.
    StoredJob,
}

impl Rules {
    /// Those for data that a model of `schema` scores.
    pub(crate) fn of(schema: &Schema) -> Self {
        if schema.id_hash == IdHash::V1 { Self::StoredModel } else { Self::Current }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Conventions {
    /// From `--encoding`, if the file is text and that isn't UTF-8.
    pub encoding: Option<String>,
    /// If nothing shows it, a point is a decimal point, and a number with a comma is refused.
    pub decimal_mark: Option<DecimalMark>,
    pub date_order: Option<DateOrder>,
    /// Whether a count that is a whole number of days in milliseconds is that, however short. pandas
    /// writes dates so in JSON, and near 1970 they look like seconds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_days_in_milliseconds: bool,
    pub rules: Rules,
}

impl Conventions {
    /// For records that come one at a time. Unlike a file's, the others have no say in how each is read.
    pub(crate) fn of_lone_records(schema: &Schema, settings: &Settings) -> Self {
        Self {
            decimal_mark: settings.decimal_mark,
            date_order: settings.date_order.or(schema.date_order),
            rules: Rules::of(schema),
            ..Self::default()
        }
    }
}
