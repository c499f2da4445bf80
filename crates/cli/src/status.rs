//! `gradhive status`.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use gradhive_core::{ErrorKind, Result, printable, sanitize};
use gradhive_monitor::{Report, Vitals};
use gradhive_rpc::proto::Process;
use gradhive_storage::Breakdown;
use indicatif::{HumanBytes, HumanCount};

use crate::display::{self, metrics_table, try_print};
use crate::observer::Observer;
use crate::remote;
use crate::target::{Target, TargetArgs};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
/// How long a job that was running may be out of sight, or without a master, before the watch ends.
const WATCH_TIMEOUT: Duration = Duration::from_secs(60);
/// Moves the cursor to the top, and erases what is below it.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// Print it as JSON, on one line
    #[arg(long)]
    json: bool,
    /// Show it again every 2 s, until the job ends
    // `train` has a switch of this name, so a bare one comes here as `--watch=true`.
    #[arg(long, short, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_name = "BOOL", hide_possible_values = true)]
    watch: bool,
}

pub fn run(args: Args) -> Result<()> {
    let (target, runtime) = args.target.resolve()?;
    let folder = if let Target::Folder(folder) = &target { Some(folder.clone()) } else { None };
    let mut observer = Observer::new(target, false);
    let redraws = args.watch && std::io::stdout().is_terminal();
    // Not the thread's sleep: a tunnel to a pod lives in the runtime.
    let pause = || runtime.block_on(async { tokio::time::sleep(WATCH_INTERVAL).await });
    let mut last_running = None::<Instant>;
    loop {
        let may_wait = last_running.is_some_and(|at| at.elapsed() < WATCH_TIMEOUT);
        let report = match runtime.block_on(observer.look()) {
            Err(error) if may_wait && error.kind == ErrorKind::Failed => {
                gradhive_process::say(&format!("warning: {error}"));
                pause();
                continue;
            }
            found => found?,
        };
        last_running = report.is_running.then(Instant::now).or(last_running);
        let goes_on = args.watch && (report.is_running || (may_wait && report.summary.is_none()));
        let text = if args.json {
            format!("{}\n", report.to_json())
        } else {
            let page = folder
                .as_ref()
                .filter(|_| report.is_running && !report.lacks_token)
                .map_or(Ok(None), remote::page_address)?;
            let (start, end) = (if redraws { CLEAR } else { "" }, if goes_on { "\n" } else { "" });
            format!("{start}{}{end}", sanitize(&in_words(&report, page)))
        };
        if !(try_print(&text)? && goes_on) {
            return Ok(());
        }
        pause();
    }
}

fn in_words(report: &Report, page: Option<String>) -> String {
    let (Report { progress, details, summary, .. }, (status, cause)) = (report, report.status());
    let mut text = match &details.stall {
        Some(why) if cause.is_none() => format!("{status}, but stalled: {why}\n"),
        _ => format!("{status}: {}\n", cause.map_or_else(|| display::status(progress), printable)),
    };
    let (steps, records) = report.trained();
    // Otherwise no master has said how far the job is, and its folder is out of reach or has no index yet.
    if progress.records_total > 0 || steps > 0 {
        let (trained, total) = (HumanCount(records), HumanCount(progress.records_total));
        let of_total =
            if progress.stream.is_some() { String::new() } else { format!(" of {total}") };
        let saved =
            progress.checkpoint_version.map_or("none".to_owned(), |step| format!("step {step}"));
        text += &format!(
            "step {steps}, {trained}{of_total} records\nlatest checkpoint: {saved}\nrecoveries: {}\n",
            progress.recoveries
        );
    }
    let published = progress.stream.as_ref().and_then(|stream| stream.published_version);
    text.extend(published.map(|step| format!("published: step {step}\n")));
    if let Some(Breakdown { read, pull, compute, push, wait }) = details.checkup.step_ms {
        text += &format!(
            "ms a minibatch: read {read:.2}, pull {pull:.2}, compute {compute:.2}, push {push:.2}, wait {wait:.2}\n"
        );
    }
    if let Some(latest) = &details.evaluation {
        let scores = latest.metrics.iter().map(|(name, value)| format!("{name} {value:.4}"));
        let scored = match progress.stream {
            Some(_) => format!("the last {} records", HumanCount(latest.records)),
            None => "validation".to_owned(),
        };
        text += &format!(
            "{scored} at step {}: {}\n",
            latest.model_version,
            Vec::from_iter(scores).join(", ")
        );
    }
    text.extend(page.map(|address| format!("live page: {address}\n")));
    text.extend(progress.notes.iter().map(|note| format!("note: {note}\n")));
    text.extend(
        details.checkup.advice.iter().map(|advice| format!("advice: {}\n", advice.message)),
    );
    text += &process_table(report);
    text + &summary.as_ref().map_or(String::new(), |summary| metrics_table(&summary.metrics))
}

fn process_table(report: &Report) -> String {
    let cells = |(Process { role, id, addr, pid }, vitals): (&Process, Option<&Vitals>)| {
        let pod = report.pods.get(&(role.clone(), *id));
        let Vitals { state, cpu_cores, memory_bytes, samples_per_s, rows, .. } =
            vitals.cloned().unwrap_or_default();
        let speed = samples_per_s.map(|rate| format!("{} samples/s", HumanCount(rate as u64)));
        [
            format!("{role:<6} {id:<3}"),
            pod.map_or(format!("pid {pid}"), |pod| format!("pod {pod}")),
            addr.clone(),
            state,
            cpu_cores.map(|cores| format!("{:>3.0}% CPU", 100.0 * cores)).unwrap_or_default(),
            memory_bytes.map(|bytes| HumanBytes(bytes).to_string()).unwrap_or_default(),
            speed.or(rows.map(|rows| format!("{} rows", HumanCount(rows)))).unwrap_or_default(),
        ]
    };
    let rows = Vec::from_iter(report.processes().map(cells));
    let widths: [usize; 7] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
    let line = |row: &[String; 7]| {
        let padded = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}"));
        format!("  {}\n", Vec::from_iter(padded).join(" ").trim_end())
    };
    rows.iter().map(line).collect()
}
