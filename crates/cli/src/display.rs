//! Progress on standard error: a bar on a terminal, and plain lines elsewhere.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, Instant};

use gradhive_core::count;
use gradhive_launch::JobSpec;
use gradhive_model::metrics::Skew;
use gradhive_monitor::{clock, seconds_left};
use gradhive_process::{logs_json, say};
use gradhive_rpc::proto::ProgressResponse;
use gradhive_rpc::proto::progress_response::Phase;
use indicatif::{HumanCount, ProgressBar, ProgressStyle};

const PLAIN_INTERVAL: Duration = Duration::from_secs(5);

pub struct Display {
    bar: ProgressBar,
    last_plain: Option<Instant>,
    /// Whether a program runs this command, and shows the progress itself.
    has_caller: bool,
}

impl Display {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{bar:20.cyan/blue} {percent:>3}% {wide_msg}");
        let bar = if logs_json() { ProgressBar::hidden() } else { ProgressBar::new(1) };
        let bar = bar.with_style(style.expect("the template is valid"));
        Self { bar, last_plain: None, has_caller: false }
    }

    /// For the command that runs `job_spec`.
    pub fn of(job_spec: &JobSpec) -> Self {
        let mut display = Self::new();
        display.has_caller = job_spec.caller.is_some();
        display
    }

    pub fn line(&self, text: &str) {
        self.bar.suspend(|| say(text));
    }

    /// Shows that `records` of `total` have been scored.
    pub fn scored(&self, records: u64, total: u64) {
        self.bar.set_length(total);
        self.bar.set_position(records);
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }

    pub fn progress(&mut self, progress: &ProgressResponse) {
        if self.has_caller {
            crate::caller::show_progress(progress, &status(progress));
        } else if !self.bar.is_hidden() && progress.stream.is_some() {
            self.bar.set_style(
                ProgressStyle::with_template("{wide_msg}").expect("the template is valid"),
            );
            self.bar.set_message(status(progress));
        } else if !self.bar.is_hidden() {
            self.bar.set_length(progress.records_total.max(1));
            self.bar.set_position(progress.records_trained);
            self.bar.set_message(status(progress));
        } else if progress.samples_per_s.is_some()
            && progress.phase() == Phase::Training
            && self.last_plain.is_none_or(|at| at.elapsed() >= PLAIN_INTERVAL)
        {
            let percent = 100 * u128::from(progress.records_trained)
                / u128::from(progress.records_total.max(1));
            let share =
                if progress.stream.is_some() { String::new() } else { format!("{percent}%, ") };
            self.line(&format!("{share}{}", status(progress)));
            self.last_plain = Some(Instant::now());
        }
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.clear();
    }
}

pub fn status(progress: &ProgressResponse) -> String {
    let ProgressResponse { activity, epoch, epochs, .. } = progress;
    let Some((loss, rate)) = progress.loss.zip(progress.samples_per_s) else {
        return activity.clone();
    };
    if let Some(stream) = &progress.stream {
        let lag = stream
            .lag_records
            .map(|lag| format!("{} record{}", HumanCount(lag), if lag == 1 { "" } else { "s" }))
            .or(stream.lag_files.map(|lag| count(lag, "file")));
        let lag = lag.map_or(String::new(), |lag| format!(", {lag} behind"));
        return format!(
            "{activity}, {} records so far, loss {loss:.4}{lag}",
            HumanCount(progress.records_trained)
        );
    }
    let place = if progress.phase() == Phase::Training {
        format!("epoch {epoch}/{epochs}")
    } else {
        activity.clone()
    };
    let left = seconds_left(progress).unwrap_or_default();
    format!("{place}, loss {loss:.4}, {} samples/s, {} left", HumanCount(rate as u64), clock(left))
}

/// One metric to a line.
pub fn metrics_table(metrics: &BTreeMap<String, f64>) -> String {
    let width = metrics.keys().map(|name| name.chars().count()).fold(9, usize::max);
    metrics
        .iter()
        .map(|(name, value)| {
            format!("  {:<width$} {value:.4}\n", name.replace(char::is_control, " "))
        })
        .collect()
}

/// A line for each feature with unseen ids or values out of range, the worst first.
pub fn skew_lines(skew: &Skew) -> String {
    const MOST: usize = 20;
    let all = skew.findings();
    if all.is_empty() {
        return String::new();
    }
    let lines = all.iter().take(MOST).map(|found| format!("  {found}\n"));
    let rest = (all.len() > MOST)
        .then(|| format!("  and {} more, which --json lists\n", all.len() - MOST));
    format!("Compared with the training data:\n{}", lines.chain(rest).collect::<String>())
}

/// Writes a command's result to standard output.
pub fn print(text: &str) -> gradhive_core::Result<()> {
    try_print(text).map(drop)
}

/// The same. False if the reader has gone.
pub fn try_print(text: &str) -> gradhive_core::Result<bool> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(gradhive_core::Error::failed(format!("can't write the result: {error}")))
        }
        written => Ok(written.is_ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_gives_loss_speed_and_time_left() {
        let progress = ProgressResponse {
            phase: Phase::Training.into(),
            records_trained: 1000,
            records_total: 7_451_000,
            epoch: 1,
            epochs: 3,
            loss: Some(0.25),
            samples_per_s: Some(2000.0),
            ..Default::default()
        };
        assert_eq!(status(&progress), "epoch 1/3, loss 0.2500, 2,000 samples/s, 1:02:05 left");
    }
}
