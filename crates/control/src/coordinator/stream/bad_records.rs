//! Holds a stream's malformed records against `--max-bad-records`.

use std::time::{Duration, Instant};

use gradhive_core::settings::BadRecordLimit;
use gradhive_core::stream::Segment;
use gradhive_core::{Error, count};

use super::state;
use crate::coordinator::job::Job;

/// So many are named as they come. After that, one is named now and then.
const NAMED: usize = 10;
const REMINDER: Duration = Duration::from_secs(60);
/// They may come in bursts. Over any stretch, a share may be passed by this many records, or by as many
/// as it allows among a thousand.
const BURST: f64 = 10.0;

#[derive(Debug, Default)]
pub(super) struct BadRecords {
    named: usize,
    told_at: Option<Instant>,
}

/// How far the records are beyond `percent` after `segment`, if they were so far `before`. `None` if too far.
fn excess(before: f64, segment: &Segment, percent: f64) -> Option<f64> {
    let allowed = percent / 100.0 * (segment.records + segment.skipped) as f64;
    let after = (before + segment.skipped as f64 - allowed).max(0.0);
    let most = if percent > 0.0 { BURST.max(10.0 * percent) } else { 0.0 };
    (after <= most || segment.skipped == 0).then_some(after)
}

impl BadRecords {
    /// Counts those of `segment`, of which the first are `named`. If they are too many, it stops the job instead.
    pub(super) fn admit(&mut self, job: &mut Job, segment: &Segment, named: &[String]) -> bool {
        let (limit, now, state) = (job.config.settings.max_bad_records, job.now(), state(job));
        let (room, excess) = match limit {
            BadRecordLimit::Count(most) => {
                let room = u64::from(most).saturating_sub(state.skipped);
                (room as usize, (segment.skipped <= room).then_some(0.0))
            }
            BadRecordLimit::Percent(percent) => (0, excess(state.excess_skipped, segment, percent)),
        };
        let Some(excess) = excess else {
            let record =
                named.get(room).or(named.last()).map_or("a record is malformed", String::as_str);
            job.request_stop(Error::input(match limit {
                BadRecordLimit::Count(0) => format!(
                    "{record}. To skip such records, run the job again with --max-bad-records N, or a share such as 0.1%"
                ),
                _ => format!("{record}. That is more than --max-bad-records {limit}; raise it, and run the job again"),
            }));
            return false;
        };
        (state.skipped, state.excess_skipped) = (state.skipped + segment.skipped, excess);
        let so_far = count(state.skipped, "bad record");
        for record in named {
            tracing::warn!("skipped {record}");
            if self.named < NAMED {
                job.outbox.tell(format!("skipped {record}"));
            } else if self.told_at.is_none_or(|at| now - at >= REMINDER) {
                job.outbox.tell(format!("warning: skipped {so_far} so far, such as {record}"));
                self.told_at = Some(now);
            }
            self.named += 1;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many segments of 200 records pass, after a million sound records, if each has so many bad ones.
    fn passing(skipped: u64, percent: f64) -> usize {
        let clean = excess(0.0, &Segment { records: 1_000_000, ..Segment::default() }, percent);
        let segment = Segment { records: 200 - skipped, skipped, ..Segment::default() };
        std::iter::successors(clean, |&before| excess(before, &segment, percent))
            .skip(1)
            .take(1000)
            .count()
    }

    #[test]
    fn a_share_allows_a_burst_and_a_long_clean_past_buys_nothing() {
        assert_eq!(
            [passing(2, 1.0), passing(4, 1.0), passing(20, 1.0), passing(1, 0.0)],
            [1000, 5, 0, 0]
        );
    }
}
