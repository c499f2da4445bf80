//! Measures how cost grows with the data, the table, the dense model and the number of workers.

mod crowd;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use gradhive_benches::{clocked_job, gaps, memory_bytes, now, run_parts};
use gradhive_harness::{Builder, Cluster, Launcher, Result, Role};
use gradhive_storage::{Breakdown, JobFolder, Summary};

const SERVERS: u32 = 2;
/// Of the jobs that fill a table: the new ids in a record, and the records in a minibatch.
const IDS: u64 = 100;
const MINIBATCH: u64 = 50;
const PARTS: [&str; 5] = ["data", "table", "export", "dense", "crowd"];

/// Runs a job to its end. Gives its summary, and in words each role's greatest peak of memory.
fn complete(job: Builder, workers: u32) -> Result<(Summary, String)> {
    let cluster = job.workers(workers).servers(SERVERS).start()?;
    let has_all =
        |status: &gradhive_harness::Status| status.members.len() as u32 > workers + SERVERS;
    let mut pids = Vec::new();
    for role in cluster.wait_until("all have joined", has_all)?.members {
        let name = match role {
            Role::Master => "master",
            Role::Server(_) => "server",
            Role::Worker(_) => "worker",
        };
        pids.push((name, cluster.pid(role).ok_or("a process has ended")?));
    }
    let mut peaks = BTreeMap::<_, f64>::new();
    while !cluster.has_ended() {
        for &(name, pid) in &pids {
            let peak = peaks.entry(name).or_default();
            *peak = peak.max(memory_bytes(pid, "VmHWM:").unwrap_or(0.0));
        }
        sleep(Duration::from_millis(100));
    }
    let summary = JobFolder::new(cluster.job_dir()).summary()?;
    let is_sound =
        |summary: &Summary| summary.exported_version.is_some() && summary.recoveries.is_empty();
    let peaks = peaks.iter().map(|(name, bytes)| format!("{name} {:.0} MB", bytes / 1e6));
    Ok((
        summary.filter(is_sound).ok_or_else(|| cluster.logs())?,
        peaks.collect::<Vec<_>>().join(", "),
    ))
}

/// The same rows `copies` times over, so that the table's size stays the same.
fn data(job_file: &str, rows: &str, copies: usize) -> Result<()> {
    let (scratch, text) = (tempfile::tempdir()?, fs::read_to_string(rows)?);
    let (header, rows) = text.split_once('\n').ok_or("the data has no rows")?;
    let path = scratch.path().join("data.csv");
    let mut file = File::create(&path)?;
    writeln!(file, "{header}")?;
    (0..copies).try_for_each(|_| file.write_all(rows.as_bytes()))?;
    file.sync_all()?;
    let job = Cluster::builder().launcher(Launcher::Train).args([
        job_file,
        "--use-async",
        "--training-data",
    ]);
    let (summary, peaks) = complete(job.args([path]), 2)?;
    println!(
        "data of {} records: start-up {:.1} s, {:.0} samples/s; peaks: {peaks}",
        summary.records_trained,
        summary.startup_s.unwrap_or(f64::NAN),
        summary.samples_per_s.unwrap_or(f64::NAN),
    );
    Ok(())
}

/// Every step creates all of its rows. The job is synchronous, so a pause of one server stops it.
fn table((rows, optimizer): (u64, &str)) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    // With records to spare, so that no checkpoint begins.
    let (job, clock) = clocked_job(scratch.path(), 2 * rows / IDS, IDS)?;
    let flags = [
        "--min-workers=2".to_owned(),
        "--checkpoint-interval=1h".to_owned(),
        format!("--minibatch-size={MINIBATCH}"),
        format!("--optimizer={optimizer}"),
    ];
    let cluster = job.args(flags).workers(2).servers(SERVERS).start()?;
    let (first, start) = (cluster.wait_for_version(1)?, now());
    cluster.wait_until("the table is full", |status| status.records_trained * IDS >= rows)?;
    let end = now();
    // The count of rows stands still, and catches up with the memory.
    (0..2).for_each(|worker| _ = cluster.freeze(Role::Worker(worker)));
    sleep(Duration::from_secs(1));
    let records = cluster.status().ok_or("the master doesn't answer")?.records_trained;
    let peak =
        |server| memory_bytes(cluster.pid(Role::Server(server)).ok_or("no server")?, "VmHWM:");
    let (bytes, gaps) = ((0..SERVERS).map(peak).sum::<Result<f64>>()?, gaps(&clock, (start, end))?);
    println!(
        "table of {} rows with {optimizer}: {:.1} bytes a row, {:.2} M new rows/s, longest pause {:.0} ms",
        records * IDS,
        bytes / (records * IDS) as f64,
        ((records - first.records_trained) * IDS) as f64 / (end - start) / 1e6,
        1e3 * gaps[gaps.len() - 1],
    );
    Ok(())
}

/// An export begins by making its folder, and ends by writing `model.json` there.
fn export(rows: u64) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let one_epoch = (rows / IDS).div_ceil(2 * MINIBATCH);
    let flags = [
        format!("--minibatch-size={MINIBATCH}"),
        "--grads-to-wait=2".to_owned(),
        format!("--max-steps={one_epoch}"),
    ];
    let job = clocked_job(scratch.path(), rows / IDS, IDS)?.0.args(flags);
    let cluster = job.workers(2).servers(SERVERS).start()?;
    while !cluster.has_ended() {
        sleep(Duration::from_millis(100));
    }
    let model = cluster.job_dir().join("model");
    let written = fs::metadata(model.join("model.json")).map_err(|_| cluster.logs())?;
    let took = written.modified()?.duration_since(fs::metadata(&model)?.created()?)?;
    println!("export of {rows} rows: {:.2} s", took.as_secs_f64());
    Ok(())
}

/// Each of `layers` has 25 MB.
fn dense(layers: u32) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let job = clocked_job(scratch.path(), 64, 0)?.0.args([
        format!("--model-params=layers={layers}"),
        "--minibatch-size=8".to_owned(),
        "--max-steps=7".to_owned(),
    ]);
    let (summary, peaks) = complete(job, 1)?;
    let Breakdown { pull, compute, push, .. } = summary.step_ms.ok_or("no step was timed")?;
    println!(
        "dense model of {} MB: pull {pull:.0} ms, compute {compute:.0} ms, push {push:.0} ms; start-up {:.1} s; peaks: {peaks}",
        25 * layers,
        summary.startup_s.unwrap_or(f64::NAN),
    );
    Ok(())
}

fn main() -> Result<()> {
    let [_, job_file, rows, parts @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a job file and its training data, as `make bench-growth` does".into());
    };
    run_parts(parts, &PARTS, |part| match part {
        "data" => [1, 10].into_iter().try_for_each(|copies| data(job_file, rows, copies)),
        "table" => {
            [(5_000_000, "adagrad"), (50_000_000, "adagrad"), (50_000_000, "rowwise_adagrad")]
                .into_iter()
                .try_for_each(table)
        }
        "export" => export(20_000_000),
        "dense" => [10, 100].into_iter().try_for_each(dense),
        _ => [true, false].into_iter().try_for_each(crowd::measure),
    })
}
