//! What a second copy and the tracking of changes cost a job that loses nothing.

use std::time::Instant;

use gradhive_benches::{median, memory_bytes};
use gradhive_core::PARTITIONS;
use gradhive_core::random::{Purpose, Rng};
use gradhive_harness::{Cluster, Launcher, Result};
use gradhive_model::Table;
use gradhive_model::partition::partition_of;
use gradhive_params::{TableShard, Tracker};
use gradhive_storage::JobFolder;

const ROUNDS: usize = 3;
/// Of ctr: its records and distinct rows in a minibatch, and their width.
const MINIBATCH: f64 = 512.0;
const MINIBATCH_ROWS: usize = 7150;
const WIDTH: usize = 16;
const LARGE_TABLE: usize = 20_000_000;

pub fn measure(job_file: &str, data: &str) -> Result<()> {
    let (mut fastest, mut rows) = (0.0f64, 0);
    for mode in crate::MODES {
        let mut speed = |copies: u32| -> Result<f64> {
            let flags =
                [job_file, mode, "--training-data", data, &format!("--ps-replicas={copies}")];
            let job = Cluster::builder().launcher(Launcher::Train).args(flags);
            let cluster = job.workers(2).servers(2).start()?;
            cluster.wait()?;
            let summary = JobFolder::new(cluster.job_dir()).summary()?;
            rows = summary.iter().flat_map(|own| own.table_rows.values()).sum::<u64>() as usize;
            Ok(summary.and_then(|own| own.samples_per_s).ok_or_else(|| cluster.logs())?)
        };
        let pairs = (0..ROUNDS).map(|_| Ok((speed(1)?, speed(2)?)));
        let (one, two) = pairs.collect::<Result<(Vec<_>, Vec<_>)>>()?;
        let (one, two) = (median(one), median(two));
        println!(
            "{job_file}, {mode}: {one:.0} samples/s with one copy, {two:.0} with two: {:.0}%",
            100.0 * two / one
        );
        fastest = fastest.max(one);
    }
    [rows, LARGE_TABLE].into_iter().try_for_each(|rows| tracking(rows, MINIBATCH / fastest))
}

/// The cost is far less than two jobs differ by. So one table is updated with and without a tracker in
/// turn, and the difference is set against the time that a job takes for a minibatch.
fn tracking(rows: usize, seconds_a_minibatch: f64) -> Result<()> {
    let spec = Table::new("rows", WIDTH, ["feature"]).with_optimizer("adagrad".parse()?);
    let (table, gradients) = (TableShard::new(&spec, 0), vec![0.5; MINIBATCH_ROWS * WIDTH]);
    let minibatches = |seed| {
        let order = Rng::new(seed, Purpose::Minibatch, &[]).permutation(rows);
        Vec::from_iter(order.chunks_exact(MINIBATCH_ROWS).map(|ids| {
            let mut ids = Vec::from_iter(ids.iter().map(|&id| u64::from(id)));
            ids.sort_by_key(|&id| partition_of(id));
            ids
        }))
    };
    let update = |minibatches: &[Vec<u64>]| {
        gradhive_process::advise_huge_pages();
        let start = Instant::now();
        minibatches.iter().for_each(|ids| table.apply(ids, &gradients, 1.0, 1));
        start.elapsed().as_secs_f64() / minibatches.len() as f64
    };
    minibatches(0).chunks(10).for_each(|some| _ = update(some));
    let later = Vec::from_iter((1..).flat_map(minibatches).take(6000));
    let added = median(later.chunks_exact(100).map(|turns| {
        table.untrack(0..PARTITIONS, |_| true);
        let without = update(&turns[..50]);
        table.track(Tracker::Checkpoint, 0..PARTITIONS);
        update(&turns[50..]) - without
    }));

    // One tracker's memory would fit in the heap's gaps, and not show.
    const TRACKERS: u32 = 1000;
    let before = memory_bytes(std::process::id(), "VmRSS:")?;
    (0..TRACKERS)
        .for_each(|server| table.track(Tracker::Copy { attempt: 0, server }, 0..PARTITIONS));
    update(&later[..10]);
    let bytes =
        (memory_bytes(std::process::id(), "VmRSS:")? - before) / f64::from(TRACKERS) / rows as f64;
    println!(
        "tracking the changes to {rows} rows takes {bytes:.2} bytes a row, and {:.0} µs a minibatch: {:.1}% of the job's time for one",
        1e6 * added,
        100.0 * added / seconds_a_minibatch
    );
    Ok(())
}
