//! One side of a `--validation-split`: the records that are trained on, or those that are held out.
//!
//! No file is copied. The training data and the validation data are two indexes of the same files,
//! and a reader of either one passes over the rows of the other.

mod time;

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::{Error, Result};
use serde::{Deserialize, Serialize};
pub(crate) use time::{Time, TimeColumn};

use crate::format::{DataFile, Row};
use crate::histogram::Sortable;

const MILLION: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Rule {
    /// So many in a million, drawn by their places in their files.
    Random { per_million: u64 },
    /// Those whose time has this [`Sortable::key`] or a later one.
    Latest { column: String, from: u64 },
}

/// One side of a split.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Subset {
    rule: Rule,
    pub is_held_out: bool,
}

impl Subset {
    /// The training side, when `share` of the records are held out at random.
    pub(crate) fn all_but(share: f64) -> Self {
        let per_million = (share * MILLION as f64).round() as u64;
        Self { rule: Rule::Random { per_million }, is_held_out: false }
    }

    /// The training side, when the records are held out from the time `first` on.
    pub(crate) fn before(column: &str, first: Time) -> Self {
        let rule = Rule::Latest { column: column.to_owned(), from: first.key() };
        Self { rule, is_held_out: false }
    }

    /// The side that is held out.
    pub(crate) fn held_out(&self) -> Self {
        Self { rule: self.rule.clone(), is_held_out: true }
    }

    /// Tells its rows from the others in `file`, which is the data's file of this `number`.
    pub(crate) fn filter(&self, number: usize, file: &DataFile) -> Result<Filter> {
        let test = match &self.rule {
            &Rule::Random { per_million } => Test::Random { per_million, file: number as u64 },
            Rule::Latest { column, from } => Test::Latest(TimeColumn::new(column, file)?, *from),
        };
        Ok(Filter { test, is_held_out: self.is_held_out })
    }

    /// The error for a side that got no record.
    pub(crate) fn has_no_records(&self) -> Error {
        let (side, size) =
            if self.is_held_out { ("evaluate", "larger") } else { ("train", "smaller") };
        Error::input(format!(
            "--validation-split leaves no record to {side} on; give more data, or a {size} share"
        ))
    }
}

#[derive(Debug)]
enum Test {
    Random { per_million: u64, file: u64 },
    Latest(TimeColumn, u64),
}

/// A [`Subset`] for one file.
#[derive(Debug)]
pub(crate) struct Filter {
    test: Test,
    is_held_out: bool,
}

impl Filter {
    /// The column that it looks at, if any.
    pub(crate) fn column(&self) -> Option<usize> {
        if let Test::Latest(column, _) = &self.test { Some(column.place) } else { None }
    }

    /// Whether the file's row of this `number`, from 0, is on this side. A bad row is on one side too,
    /// so that it is reported once. One with no sound time is on the training side, and fails there.
    pub(crate) fn has(&mut self, number: u64, row: Option<&Row>) -> Result<bool, String> {
        let is_held_out = match &mut self.test {
            &mut Test::Random { per_million, file } => is_drawn(per_million, file, number),
            Test::Latest(column, from) => match row.map(|row| column.read(row)) {
                Some(Ok(time)) => time.key() >= *from,
                Some(Err(why)) if !self.is_held_out => return Err(why),
                _ => false,
            },
        };
        Ok(is_held_out == self.is_held_out)
    }
}

/// Cuts a file into runs of equal length, and draws one row from each. So the share is exact, and is
/// the same in every part of a sorted file. The job's seed has no part in it, so that jobs with
/// different seeds are compared on the same records.
fn is_drawn(per_million: u64, file: u64, row: u64) -> bool {
    if per_million > MILLION / 2 {
        return !is_drawn(MILLION - per_million, file, row);
    }
    let run = row * per_million / MILLION;
    let [start, end] = [run, run + 1].map(|run| (run * MILLION).div_ceil(per_million));
    let drawn = Rng::new(0, Purpose::Holdout, &[file, run]).below((end - start) as usize);
    row == start + drawn as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_share_of_any_file_is_exact_to_one_row_and_favours_no_place_in_a_run() {
        for seed in 0..200 {
            let mut rng = Rng::new(seed, Purpose::Holdout, &[]);
            let (per_million, rows) = (1 + rng.below(999_999) as u64, rng.below(3000) as u64);
            let drawn = (0..rows).filter(|&row| is_drawn(per_million, seed, row)).count();
            let exact = (rows * per_million) as f64 / 1e6;
            assert!((drawn as f64 - exact).abs() < 1.0 + 1e-9, "seed {seed}: {drawn} for {exact}");
        }
        let mut by_place = [0; 5];
        for row in (0..50_000).filter(|&row| is_drawn(200_000, 0, row)) {
            by_place[row as usize % 5] += 1;
        }
        assert!(by_place.iter().all(|count| (1850..2150).contains(count)), "{by_place:?}");
    }
}
