//! A duration is its number of milliseconds in every format, as pandas writes it in JSON.

use arrow_schema::TimeUnit;

const MINUTE_S: f64 = 60.0;
const HOUR_S: f64 = 60.0 * MINUTE_S;
const DAY_S: f64 = 24.0 * HOUR_S;

/// The milliseconds in so many `ticks` of an Arrow duration.
pub(crate) fn of_ticks(ticks: f64, unit: TimeUnit) -> f64 {
    match unit {
        TimeUnit::Second => ticks * 1e3,
        TimeUnit::Millisecond => ticks,
        TimeUnit::Microsecond => ticks / 1e3,
        TimeUnit::Nanosecond => ticks / 1e6,
    }
}

/// The milliseconds in `2 days 00:04:04.5` or `P2DT0H4M4.5S`, which are how pandas writes a duration.
pub(crate) fn of_text(text: &str) -> Option<f64> {
    let (days, clock) = match text.strip_prefix('P') {
        Some(iso) => iso.strip_suffix('S')?.split_once("DT")?,
        None => text.split_once(" days")?,
    };
    let parts = clock.split([':', 'H', 'M']).map(|part| part.trim().parse::<f64>().ok());
    let seconds = match parts.collect::<Vec<_>>()[..] {
        // Where all of a column's durations are whole days, pandas leaves the time out.
        _ if clock.is_empty() => 0.0,
        [Some(hours), Some(minutes), Some(seconds)] => {
            hours * HOUR_S + minutes * MINUTE_S + seconds
        }
        _ => return None,
    };
    let milliseconds = (days.parse::<i32>().ok()? as f64 * DAY_S + seconds) * 1e3;
    milliseconds.is_finite().then_some(milliseconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_of_a_duration_gives_its_milliseconds() {
        for text in ["0 days 00:04:04.500000", "P0DT0H4M4.5S"] {
            assert_eq!(of_text(text), Some(of_ticks(244_500_000.0, TimeUnit::Microsecond)));
        }
        assert_eq!(of_text("-1 days +23:59:59"), Some(-1000.0));
        assert_eq!(of_text("2 days"), Some(172_800_000.0));
        assert_eq!([of_text("2 days ago"), of_text("PARIS"), of_text("3-5 days")], [None; 3]);
    }
}
