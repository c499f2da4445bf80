//! The columns that are no feature unless the job names them, and why.

use std::collections::BTreeMap;

use gradhive_core::quoted;

use crate::Notes;
use crate::decode::speller::date_in;
use crate::format::{DataFile, Format, libsvm, position_of};
use crate::lists::VECTOR_FIELDS;

/// A partition of numbers with such a name is a date, or the start of one.
const DATE_NAMES: [&str; 6] = ["date", "dt", "ds", "day", "year", "yyyy"];
/// These are parts of a date where there is a partition of the former kind too.
const DATE_PARTS: [&str; 7] = ["month", "mm", "dd", "week", "hour", "hh", "minute"];
const MOST_LISTED: usize = 50;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reason {
    NotNamed,
    NotSaved,
    RowNumbers,
    Identifier,
    Empty,
    /// With the name of its type.
    Unusable(String),
    PartOfVector,
    DatePartition,
    OnePartition,
    NotInAllFiles,
    /// Every time that is held out, or is to be predicted, is later than any that was trained on.
    SplitBy,
    Time,
}

impl Reason {
    fn words(&self) -> String {
        match self {
            Self::NotNamed => "not named in --dense-features or --sparse-features",
            Self::NotSaved => "a partition that the saved model doesn't use",
            Self::RowNumbers => "row numbers",
            Self::Identifier => "only names its record or group",
            Self::Empty => "no value in any record",
            Self::Unusable(kind) => return format!("no model can use the type {kind}"),
            Self::PartOfVector => "read as part of a vector",
            Self::DatePartition => "a partition by date",
            Self::OnePartition => "a partition with one value",
            Self::NotInAllFiles => "missing from some files",
            Self::SplitBy => "the time that --split-by names",
            Self::Time => "the time of each record",
        }
        .to_owned()
    }
}

/// pandas writes its row numbers under the first two of these names, and reads them back under the third.
pub(crate) fn holds_row_numbers(name: &str) -> bool {
    name.is_empty() || name.starts_with("__index_level_") || name.starts_with("Unnamed: 0")
}

/// Whether a column's name says that it has the time of its record, and not some other time such as a birthday.
pub(crate) fn names_a_time(name: &str) -> bool {
    const OF: [&str; 10] = [
        "",
        "event",
        "unix",
        "log",
        "click",
        "request",
        "impression",
        "rating",
        "review",
        "unixreview",
    ];
    const TIMES: [&str; 5] = ["timestamp", "datetime", "time", "date", "ts"];
    let name = name.to_lowercase().replace(['_', '-', ' '], "");
    name == "createdat"
        || TIMES.iter().filter_map(|time| name.strip_suffix(time)).any(|rest| OF.contains(&rest))
}

/// Why a column of `file` is no feature, if it isn't.
pub(super) fn column(file: &DataFile, name: &str) -> Option<Reason> {
    let is_field = |(vector, field): (&str, &str)| {
        VECTOR_FIELDS.contains(&field) && file.columns.iter().any(|other| other == vector)
    };
    match (&file.format, name) {
        _ if holds_row_numbers(name) => Some(Reason::RowNumbers),
        (Format::Images, "path") | (Format::Libsvm(_), libsvm::QID) => Some(Reason::Identifier),
        _ if name.rsplit_once('.').is_some_and(is_field) => Some(Reason::PartOfVector),
        _ => None,
    }
}

/// Why a Hive partition is no feature, if it isn't. New data always has new dates, and a folder
/// that all the files are under may be no part of the table.
pub(super) fn partition(files: &[DataFile], name: &str) -> Option<Reason> {
    let Some(values) = values(files, name) else { return Some(Reason::NotInAllFiles) };
    let is_part_of_date = DATE_PARTS.contains(&name.to_lowercase().as_str())
        && files[0].partitions.iter().any(|(other, _)| is_date(files, other));
    if is_part_of_date || is_date(files, name) {
        return Some(Reason::DatePartition);
    }
    values.iter().all(|value| *value == values[0]).then_some(Reason::OnePartition)
}

/// Its value for each file, if each has one.
fn values<'a>(files: &'a [DataFile], name: &str) -> Option<Vec<&'a str>> {
    let value = |file: &'a DataFile| {
        let at = position_of(file.partitions.iter().map(|(name, _)| name), name)?;
        Some(file.partitions[at].1.as_str())
    };
    files.iter().map(value).collect()
}

fn is_date(files: &[DataFile], name: &str) -> bool {
    let has_date_name = DATE_NAMES.contains(&name.to_lowercase().as_str());
    let reads = |text: &str| date_in(text.as_bytes()).is_some();
    let is_date = |value: &&str| match value.parse::<u64>() {
        // Such as 20260131, or with the hour 2026013123, or the month 202601.
        Ok(_) => {
            let day = format!("{value}01");
            has_date_name
                || (matches!(value.len(), 6 | 8 | 10) && day.starts_with("20") && reads(&day[..8]))
        }
        // Such as 2026-01-31, or the month 2026-01, or with the hour 2026-01-31-23.
        Err(_) => {
            value.is_empty()
                || reads(value)
                || reads(&format!("{value}-01"))
                || value.get(..10).is_some_and(reads)
        }
    };
    values(files, name).is_some_and(|values| values.iter().all(is_date))
}

/// The columns that a job leaves out, by reason.
#[derive(Debug, Default)]
pub(super) struct LeftOut(BTreeMap<Reason, Vec<String>>);

impl LeftOut {
    pub(super) fn add(&mut self, name: &str, reason: Reason) {
        self.0.entry(reason).or_default().push(name.to_owned());
    }

    /// Lists them, and the columns that only later files have. Those that are `used` in another
    /// way, such as in a cross, are not left out.
    pub(super) fn tell(mut self, files: &[DataFile], used: &[&str], notes: &mut Notes) {
        let later = files
            .iter()
            .filter(|file| file.columns != files[0].columns)
            .flat_map(|file| &file.columns);
        let later = later.filter(|name| position_of(files[0].names(), name).is_none());
        for name in std::collections::BTreeSet::from_iter(later) {
            self.add(name, Reason::NotInAllFiles);
        }
        for (reason, mut names) in self.0 {
            names.retain(|name| !used.iter().any(|other| other.eq_ignore_ascii_case(name)));
            let mut listed =
                Vec::from_iter(names.iter().take(MOST_LISTED).map(|name| quoted(name))).join(", ");
            if names.len() > MOST_LISTED {
                listed += &format!(" and {} more", names.len() - MOST_LISTED);
            }
            if !names.is_empty() {
                notes.add_always(format!("left out: {listed} ({})", reason.words()));
            }
        }
    }
}
