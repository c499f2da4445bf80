//! Waits for enough of a new stream's records to fit a schema to.

use std::time::{Duration, Instant};

use gradhive_core::settings::Settings;
use gradhive_core::stream::Offsets;
use gradhive_core::{Error, Result};
use gradhive_data::stream::Sample;

use crate::source::{Sampled, Source, Tell};

const POLL: Duration = Duration::from_millis(200);
/// From a backlog it takes this many.
const MOST_RECORDS: u64 = 10_000;
/// So many will do if no more are there.
const ENOUGH_RECORDS: u64 = 1000;
/// So many will do for a quiet stream, this long after its first came.
const FEWEST_RECORDS: u64 = 100;
const QUIET_WAIT: Duration = Duration::from_secs(10);

/// The first records from `offsets`, with their number.
pub fn await_sample(
    source: &mut dyn Source,
    (offsets, settings): (&Offsets, &Settings),
    tell: Tell,
) -> Result<(Sample, u64)> {
    let (began, mut first_came, mut before) = (Instant::now(), None, 0);
    let (mut idle_since, mut has_told) = (began, false);
    loop {
        let Sampled { sample, records, is_all } = source.sample(offsets, MOST_RECORDS)?;
        if records != std::mem::replace(&mut before, records) || !is_all {
            idle_since = Instant::now();
        }
        let waited = (records > 0).then(|| first_came.get_or_insert_with(Instant::now).elapsed());
        let idle = settings.idle_timeout.filter(|limit| idle_since.elapsed() >= limit.0);
        let fewest = match () {
            () if idle.is_some() => 1,
            () if waited.is_some_and(|time| time >= QUIET_WAIT) => FEWEST_RECORDS,
            () if is_all => ENOUGH_RECORDS,
            () => MOST_RECORDS,
        };
        if records >= fewest {
            return Ok((sample, records));
        }
        if let Some(limit) = idle {
            return Err(Error::input(format!(
                "no record came in --idle-timeout {limit}, so there is no model; check --training-data and --start-from"
            )));
        }
        if began.elapsed() >= QUIET_WAIT / 5 && !std::mem::replace(&mut has_told, true) {
            tell(format!(
                "waiting for the first records, and at least {FEWEST_RECORDS}, to learn the columns from"
            ));
        }
        std::thread::sleep(POLL);
    }
}
