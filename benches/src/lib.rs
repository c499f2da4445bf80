//! What the benchmarks of whole jobs share.
//!
//! Every worker notes when each of its minibatches begins. A pause is the longest gap between two
//! such times, so it includes everything that a user would wait for.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use gradhive_harness::{Builder, Cluster, Launcher, Result};

/// Seconds, on the clock that `bench-zoo` reads.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// A job of `records` with `ids` rows each, which notes its minibatches in the returned file.
pub fn clocked_job(scratch: &Path, records: u64, ids: u64) -> Result<(Builder, PathBuf)> {
    let (data, clock) = (scratch.join("data.csv"), scratch.join("clock"));
    fs::write(
        &data,
        (0..records)
            .fold("x,label\n".to_owned(), |text, number| text + &format!("{number},{number}\n")),
    )?;
    let job = Cluster::builder()
        .launcher(Launcher::Train)
        .silence_timeout(Duration::from_secs(25))
        .worker_program(std::env::current_exe()?.with_file_name("bench-zoo"))
        .args([
            "--model-def=clocked",
            "--label-type=regression",
            "--num-epochs=1000000",
            "--max-relaunches=100",
        ])
        .args([
            format!("--training-data={}", data.display()),
            format!("--model-params=ids={ids},clock='{}'", clock.display()),
        ]);
    Ok((job, clock))
}

/// The gaps between minibatches, of those that end from `start` to `end`, longest last.
pub fn gaps(clock: &Path, (start, end): (f64, f64)) -> Result<Vec<f64>> {
    let mut times: Vec<f64> =
        fs::read(clock)?.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes)).collect();
    times.sort_by(f64::total_cmp);
    let mut gaps: Vec<f64> = times
        .windows(2)
        .filter(|pair| pair[1] >= start && pair[0] <= end)
        .map(|pair| pair[1] - pair[0])
        .collect();
    gaps.sort_by(f64::total_cmp);
    Ok(gaps)
}

/// A figure in a process's `status` file: `VmRSS:` for now, or `VmHWM:` for its peak.
pub fn memory_bytes(pid: u32, key: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let figure = status.split(key).nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok(1024.0 * figure.ok_or("the process has ended")?.parse::<f64>()?)
}

/// The middle one of some figures, of which there is at least one.
pub fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Runs the parts of a benchmark that are `asked` for, or else `all` of them.
pub fn run_parts(
    asked: &[String],
    all: &[&str],
    run: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    if let Some(part) = asked.iter().find(|part| !all.contains(&part.as_str())) {
        return Err(format!("there is no part called {part:?}; choose from {all:?}").into());
    }
    let is_wanted = |part: &&str| asked.is_empty() || asked.iter().any(|own| own == part);
    all.iter().copied().filter(is_wanted).try_for_each(run)
}
