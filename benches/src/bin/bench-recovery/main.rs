//! Measures what losses, checkpoints, copies of shards and moves cost a job.

mod large;
mod overheads;

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use gradhive_benches::{clocked_job, gaps, memory_bytes, now, run_parts};
use gradhive_harness::{Cluster, Launcher, Result, Role};

const PARTS: [&str; 7] =
    ["interval", "kills", "checkpoint", "increments", "failover", "moves", "overheads"];
const MODES: [&str; 2] = ["--use-async=false", "--use-async=true"];
const ROUNDS: usize = 7;
/// A row of width 16 with its Adagrad state and usage.
const ROW_BYTES: u64 = 136;

fn kills(mode: &str, workers: u32) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    // Epochs of a few milliseconds, so that nothing gets far without a master.
    let (job, clock) = clocked_job(scratch.path(), 5120, 4)?;
    let cluster = job.args([mode]).workers(workers).servers(2).start()?;
    for role in [Role::Worker(0), Role::Server(0), Role::Master] {
        let mut pauses = Vec::new();
        for _ in 0..ROUNDS {
            let whole = |status: &gradhive_harness::Status| {
                status.members.len() == 3 + workers as usize && status.activity == "training"
            };
            let before = cluster.wait_until("all have joined", whole)?;
            cluster.wait_for_version(before.model_version + 200)?;
            let start = now();
            cluster.kill(role);
            let after = cluster.wait_until("it has recovered", |status| {
                status.recoveries > before.recoveries && whole(status)
            })?;
            cluster.wait_for_version(after.model_version + 200)?;
            pauses.extend(gaps(&clock, (start, now()))?.last());
        }
        pauses.sort_by(f64::total_cmp);
        let (median, worst): (f64, f64) = (pauses[ROUNDS / 2], pauses[ROUNDS - 1]);
        println!(
            "{mode}, {workers} worker(s): SIGKILL of {role} pauses training {median:.2} s (at worst {worst:.2} s)"
        );
    }
    Ok(())
}

/// Watches the checkpoint after the first epoch, which is written while every row is updated again.
fn large_checkpoint(mode: &str) -> Result<()> {
    const RECORDS: u64 = 256 * 1024;
    let (scratch, ids) = (tempfile::tempdir()?, (2u64 << 30).div_ceil(RECORDS * ROW_BYTES));
    let (job, clock) = clocked_job(scratch.path(), RECORDS, ids)?;
    let cluster = job
        .args([mode, "--keep-checkpoint-max=1", "--checkpoint-interval=1h"])
        .workers(2)
        .start()?;
    let full = cluster
        .wait_until("the table is full", |status| status.records_trained >= RECORDS * 19 / 20)?;
    // Read just before the checkpoint can begin, and scaled up for the rows still to come.
    let server = cluster.pid(Role::Server(0)).ok_or("no server")?;
    let before = memory_bytes(server, "VmRSS:")? * RECORDS as f64 / full.records_trained as f64;
    let start = now();
    cluster.wait_until("it is saved", |status| status.checkpoint_version > Some(0))?;
    let end = now();
    sleep(Duration::from_secs(1));
    let (gaps, peak) = (gaps(&clock, (start, end))?, memory_bytes(server, "VmHWM:")?);
    println!(
        "{mode}: a checkpoint of {:.2} GiB of rows took {:.1} s and paused training {:.0} ms (median gap {:.0} ms); \
         the server's peak rose {:.1}% from {:.2} GiB",
        (RECORDS * ids * ROW_BYTES) as f64 / f64::from(1 << 30),
        end - start,
        1e3 * gaps[gaps.len() - 1],
        1e3 * gaps[gaps.len() / 2],
        100.0 * (peak / before - 1.0),
        before / f64::from(1 << 30),
    );
    Ok(())
}

/// What the default checkpoints cost the job in `job_file`: one an epoch, or one every 10 s if that is more.
///
/// That is far less than two runs differ by. So one run takes them often, and its speed around
/// them is compared with its speed between them.
fn default_cost(job_file: &str, data: &str) -> Result<()> {
    const SECONDS: f64 = 120.0;
    let flags =
        ["--use-async", "--num-epochs=1000", "--checkpoint-interval=3", "--training-data", data];
    let cluster = Cluster::builder()
        .launcher(Launcher::Train)
        .args([job_file])
        .args(flags)
        .workers(2)
        .servers(2)
        .start()?;
    let is_saving = || {
        let mut folders =
            fs::read_dir(cluster.job_dir().join("checkpoints")).into_iter().flatten().flatten();
        folders.any(|folder| {
            gradhive_storage::store::exists(&folder.path().join("checkpoint.json")) == Ok(false)
        })
    };
    // From the second epoch on, when the table has its full size.
    let mut last = cluster.wait_until("an epoch has ended", |status| {
        status.records_total > 0 && status.records_trained > status.records_total / 1000
    })?;
    let (start, mut at, mut touched, mut checkpoints) = (now(), now(), true, 0.0);
    // Records and seconds: between checkpoints, and around them.
    let mut sums = [(0.0, 0.0); 2];
    while at < start + SECONDS {
        sleep(Duration::from_millis(20));
        touched |= is_saving();
        let Some(status) =
            cluster.status().filter(|status| status.model_version != last.model_version)
        else {
            continue;
        };
        let is_completed = status.checkpoint_version != last.checkpoint_version;
        let (records, seconds) = &mut sums[usize::from(touched || is_completed)];
        *records += (status.records_trained - last.records_trained) as f64;
        *seconds += now() - at;
        checkpoints += f64::from(is_completed);
        (last, at, touched) = (status, now(), is_saving());
    }
    let rate = sums[0].0 / sums[0].1;
    let (lost, epoch) =
        ((sums[1].1 - sums[1].0 / rate) / checkpoints, (last.records_total / 1000) as f64 / rate);
    println!(
        "{job_file}: each of {checkpoints} checkpoints cost {lost:.3} s of training, which is {:.1}% of the time between two; an epoch takes {epoch:.1} s",
        100.0 * lost / (epoch / (epoch / 10.0).ceil())
    );
    Ok(())
}

fn main() -> Result<()> {
    let [_, job_file, data, parts @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a job file and its training data, as `make bench-recovery` does".into());
    };
    run_parts(parts, &PARTS, |part| match part {
        "interval" => default_cost(job_file, data),
        "kills" => [(MODES[0], 2), (MODES[1], 2), (MODES[0], 1)]
            .into_iter()
            .try_for_each(|(mode, workers)| kills(mode, workers)),
        "checkpoint" => MODES.into_iter().try_for_each(large_checkpoint),
        "increments" => large::increments(),
        "failover" => large::failover(),
        "moves" => large::moves(),
        _ => overheads::measure(job_file, data),
    })
}
