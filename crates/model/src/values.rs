//! How the values in a file become a batch's columns: spelled one way, then hashed or scaled.

pub use crate::batch::Columns;
pub use crate::dates::{DateText, Moment, read as read_date};
pub use crate::hash::{IdHash, Namespace};
pub use crate::scaler::Scaler;
pub use crate::schema::{AssetStamp, Holds, IndexRun, Recipe};
pub use crate::spelling::{InexactFloat, is_plain, spell_category, spell_float};
