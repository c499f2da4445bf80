//! What losses, moves and checkpoints cost a synchronous job with a table of 20 M rows.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use gradhive_benches::{clocked_job, gaps, median, now};
use gradhive_harness::{Builder, Cluster, Result, Role};
use gradhive_storage::{Checkpoint, JobFolder};

const ROWS: u64 = 20_000_000;
/// A step has 2 minibatches of 100 records with 100 rows each, so it changes a thousandth of the table.
const STEPS_TO_FILL: u64 = 1000;
const ROUNDS: u64 = 3;

/// A job that goes through the rows in order, again and again, and takes no checkpoint unasked.
struct Large {
    job: Builder,
    clock: PathBuf,
    folder: JobFolder,
    _scratch: tempfile::TempDir,
}

/// What a disturbance cost.
struct Cost {
    longest_pause: f64,
    /// Until the job was as it should be again.
    seconds: f64,
    /// In that time, as a share of the speed before.
    speed: f64,
    steps_redone: u64,
}

impl Large {
    fn new() -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let (job, clock) = clocked_job(scratch.path(), 50 * ROWS / 100, 100)?;
        let folder = JobFolder::new(&scratch.path().join("job"));
        let flags = "--shuffle=false --minibatch-size=100 --grads-to-wait=2 --min-workers=2 --checkpoint-interval=1h";
        let job = job.args(flags.split(' ')).args([format!("--model-params=rows={ROWS}")]);
        let job = job.workers(2).servers(2).job_dir(folder.path());
        Ok(Self { job, clock, folder, _scratch: scratch })
    }

    fn start(&self, flags: &str) -> Result<Cluster> {
        self.job.clone().args(flags.split_whitespace()).start()
    }

    /// Trains up to `step`, and gives the folder of that step's checkpoint.
    fn train_to(&self, step: u64, flags: &str) -> Result<PathBuf> {
        let cluster = self.start(&format!("--max-steps={step} {flags}"))?;
        while !cluster.has_ended() {
            sleep(Duration::from_millis(100));
        }
        let checkpoints = self.folder.checkpoints();
        let last = checkpoints.list()?.pop().filter(|id| id.version == step);
        Ok(checkpoints.path(last.ok_or_else(|| cluster.logs())?))
    }

    /// Measures from `disturb` until the job trains with the `copies` of each shard that it should have.
    fn cost(
        &self,
        cluster: &Cluster,
        copies: &[u32],
        disturb: impl FnOnce() -> Result<u64>,
    ) -> Result<Cost> {
        cluster.wait_until("it trains", |status| status.activity == "training")?;
        sleep(Duration::from_secs(1));
        let calm = now();
        sleep(Duration::from_secs(2));
        let (before, start) = (cluster.status().ok_or("the master doesn't answer")?, now());
        let losses = disturb()?;
        let after = cluster.wait_until("it is whole again", |status| {
            status.recoveries == before.recoveries + losses
                && status.shard_copies == copies
                && status.activity == "training"
        })?;
        let end = now();
        // What the servers have let go of is freed after that.
        cluster.wait_for_version(after.model_version + 100)?;
        let rate = |span: (f64, f64)| {
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(
                gaps(&self.clock, span)?.len() as f64 / (span.1 - span.0),
            )
        };
        Ok(Cost {
            longest_pause: *gaps(&self.clock, (start, now()))?.last().ok_or("no minibatch")?,
            seconds: end - start,
            speed: rate((start, end))? / rate((calm, start))?,
            steps_redone: before.model_version.saturating_sub(after.model_version),
        })
    }

    /// Kills a server several times over, and prints what that costs.
    fn kills(&self, what: &str, cluster: &Cluster, copies: u32) -> Result<f64> {
        let kill = |round| {
            let victim = Role::Server(round as u32 % 2);
            self.cost(cluster, &[copies; 2], || Ok(cluster.kill(victim).into()))
        };
        Ok(report(what, (0..ROUNDS).map(kill).collect::<Result<_>>()?))
    }
}

/// Prints the medians, and gives that of the pauses.
fn report(what: &str, costs: Vec<Cost>) -> f64 {
    let of = |figure: fn(&Cost) -> f64| median(costs.iter().map(figure));
    println!(
        "{what}: longest pause {:.3} s (single rounds: {:.3?}); over after {:.1} s, at {:.0}% of its speed; at most {} steps redone",
        of(|own| own.longest_pause),
        Vec::from_iter(costs.iter().map(|own| own.longest_pause)),
        of(|own| own.seconds),
        100.0 * of(|own| own.speed),
        costs.iter().map(|own| own.steps_redone).max().unwrap_or(0),
    );
    of(|own| own.longest_pause)
}

fn bytes(folder: &Path) -> Result<u64> {
    fs::read_dir(folder)?.map(|file| Ok(file?.metadata()?.len())).sum()
}

/// The size of an increment, and the time that a whole checkpoint and the longest chain take to load.
pub fn increments() -> Result<()> {
    const WHOLE_AT: u64 = STEPS_TO_FILL + 10;
    let large = Large::new()?;
    large.train_to(WHOLE_AT, "")?;
    let whole = large.kills("SIGKILL, one copy, whole checkpoint", &large.start("")?, 1)?;

    // Another job, since a job's last step can't be lowered again.
    let large = Large::new()?;
    let whole_bytes = bytes(&large.train_to(WHOLE_AT, "")?)?;
    let increment_bytes = bytes(&large.train_to(WHOLE_AT + 10, "")?)?;
    println!(
        "with 1% of the rows changed, a checkpoint has {increment_bytes} bytes: {:.2}% of a whole one's {whole_bytes}",
        100.0 * increment_bytes as f64 / whole_bytes as f64
    );
    // With 1.5% of the rows in each, the chain comes to both its limits at once.
    let last = large.train_to(WHOLE_AT + 10 + 31 * 15, "--checkpoint-steps=15")?;
    let size = Checkpoint::open(&last).map_err(|flaw| flaw.to_string())?.size();
    let chain = large.kills("SIGKILL, one copy, longest chain", &large.start("")?, 1)?;
    println!(
        "a chain of {} increments, with {:.2} times a whole checkpoint's bytes, loads in {:.2} times its time",
        size.increments,
        size.bytes as f64 / whole_bytes as f64,
        chain / whole
    );
    Ok(())
}

pub fn failover() -> Result<()> {
    let large = Large::new()?;
    let cluster = large.start("--ps-replicas=2")?;
    cluster.wait_for_version(STEPS_TO_FILL)?;
    large.kills("SIGKILL, two copies", &cluster, 2).map(drop)
}

/// A move while the job trains, beside one through a whole checkpoint, which is how a server with the
/// only copy of a shard hands over.
pub fn moves() -> Result<()> {
    let large = Large::new()?;
    let cluster = large.start("--checkpoint-increments=0")?;
    cluster.wait_for_version(STEPS_TO_FILL)?;
    let scale = |servers: u32| {
        large.cost(&cluster, &vec![1; servers as usize], || cluster.scale(2, servers).map(|()| 0))
    };
    let there_and_back = (0..ROUNDS).map(|_| Ok((scale(3)?, scale(2)?)));
    let (up, down) = there_and_back.collect::<Result<(Vec<_>, Vec<_>)>>()?;
    report("2 to 3 servers", up);
    report("3 to 2 servers", down);
    let hand_over =
        |_| large.cost(&cluster, &[1; 2], || Ok(cluster.terminate(Role::Server(0)).into()));
    report("through a whole checkpoint", (0..ROUNDS).map(hand_over).collect::<Result<_>>()?);
    Ok(())
}
