//! The flags that say how data writes its text, numbers and dates.

use gradhive_core::settings::{DateOrder, DecimalMark, JobFlags};

/// `train` has the same three. They describe files, so a model doesn't pass them on.
#[derive(Clone, Debug, clap::Args)]
pub struct SpellingArgs {
    /// The encoding of text files, such as windows-1252 or shift_jis [default: UTF-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// Whether 1.234 has a decimal point, or 1,234 a decimal comma [default: as each file shows]
    #[arg(long, value_name = "MARK")]
    decimal_mark: Option<DecimalMark>,
    /// Whether 01/02/2026 has the day or the month first [default: as each file shows]
    #[arg(long, value_name = "ORDER")]
    date_order: Option<DateOrder>,
}

impl SpellingArgs {
    /// These flags, and no others.
    pub fn into_flags(self) -> JobFlags {
        let Self { encoding, decimal_mark, date_order } = self;
        JobFlags { encoding, decimal_mark, date_order, ..JobFlags::default() }
    }
}

/// The same for requests, which are in UTF-8 and too short to show how they are written.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Values")]
pub struct ValueSpellingArgs {
    /// Whether a string like "1,234" has a thousands mark or a decimal comma [default: it is refused]
    #[arg(long, value_name = "MARK")]
    decimal_mark: Option<DecimalMark>,
    /// Whether 01/02/2026 has the day or the month first [default: as in training]
    #[arg(long, value_name = "ORDER")]
    date_order: Option<DateOrder>,
}

impl ValueSpellingArgs {
    /// These flags, and no others.
    pub fn into_flags(self) -> JobFlags {
        JobFlags {
            decimal_mark: self.decimal_mark,
            date_order: self.date_order,
            ..JobFlags::default()
        }
    }
}
