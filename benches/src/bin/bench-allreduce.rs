//! Measures how long an all-reduce job stands still after a worker's SIGKILL, and what each worker sends.

use std::process::Command;

use gradhive_benches::{clocked_job, gaps, now};
use gradhive_harness::{Cluster, Launcher, Result, Role, Status};

const ROUNDS: usize = 9;
const ALLREDUCE: &str = "--distribution-strategy=allreduce";

/// Waits until `workers` have trained for `steps` together.
fn train(cluster: &Cluster, workers: u32, recoveries: u64, steps: u64) -> Result<Status> {
    let whole = |status: &Status| {
        status.members.len() == 1 + workers as usize
            && status.recoveries >= recoveries
            && status.activity == "training"
    };
    cluster.wait_for_version(cluster.wait_until("all have joined", whole)?.model_version + steps)
}

/// The pause includes that for the replacement, which copies the model.
fn kills(workers: u32) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (job, clock) = clocked_job(scratch.path(), 5120, 0)?;
    let flags = [ALLREDUCE, "--model-params=layers=1", "--minibatch-size=8", "--optimizer=adam"];
    let cluster = job.args(flags).workers(workers).servers(0).start()?;
    let (mut pauses, mut before) = (Vec::new(), train(&cluster, workers, 0, 10)?);
    for round in 0..ROUNDS as u32 {
        let start = now();
        cluster.kill(Role::Worker(round % workers));
        before = train(&cluster, workers, before.recoveries + 1, 10)?;
        pauses.extend(gaps(&clock, (start, now()))?.last());
    }
    pauses.sort_by(f64::total_cmp);
    let (median, worst): (f64, f64) = (pauses[ROUNDS / 2], pauses[ROUNDS - 1]);
    println!(
        "25 MB with Adam, {workers} workers: a SIGKILL pauses training {median:.2} s (at worst {worst:.2} s)"
    );
    Ok(())
}

/// Over all of a process's TCP connections, as the kernel counts it.
fn bytes_sent(pid: u32) -> Result<f64> {
    let output = Command::new("ss").args(["--tcp", "--info", "--processes", "--oneline"]).output();
    let sockets =
        String::from_utf8(output.map_err(|e| format!("can't run iproute2's ss: {e}"))?.stdout)?;
    let sent =
        |line: &str| line.split("bytes_sent:").nth(1)?.split(' ').next()?.parse::<f64>().ok();
    Ok(sockets.lines().filter(|line| line.contains(&format!("pid={pid},"))).filter_map(sent).sum())
}

fn traffic(job_file: &str, workers: u32) -> Result<()> {
    let flags =
        [job_file, ALLREDUCE, "--use-async=false", "--minibatch-size=4", "--num-epochs=1000"];
    let job = Cluster::builder()
        .launcher(Launcher::Train)
        .args(flags)
        .args([format!("--min-workers={workers}")]);
    let cluster = job.workers(workers).servers(0).start()?;
    let read = || {
        (0..workers)
            .map(|id| bytes_sent(cluster.pid(Role::Worker(id)).ok_or("a worker has ended")?))
            .collect::<Result<Vec<f64>>>()
    };
    // Many steps, since the master's count of them lags by a moment.
    let first = train(&cluster, workers, 0, 10)?.model_version;
    let (before, last) = (read()?, train(&cluster, workers, 0, 1500)?.model_version);
    let most = read()?.iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
    let log = std::fs::read_to_string(cluster.job_dir().join("logs/worker-0.log"))?;
    let values = log.split("dense_values=").nth(1).and_then(|rest| rest.split_whitespace().next());
    let (model, step) =
        (4.0 * values.ok_or("the log has no size")?.parse::<f64>()?, most / (last - first) as f64);
    println!(
        "{job_file}, {workers} workers: the busiest sends {step:.0} bytes a step, {:.2} times the model's {model}",
        step / model
    );
    Ok(())
}

fn main() -> Result<()> {
    let job_file =
        std::env::args().nth(1).ok_or("give a job file, as `make bench-allreduce` does")?;
    [2, 4].into_iter().try_for_each(kills)?;
    [2, 4, 8].into_iter().try_for_each(|workers| traffic(&job_file, workers))
}
