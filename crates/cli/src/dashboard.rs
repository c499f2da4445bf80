//! `gradhive dashboard`: a job's page, served from here.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use gradhive_core::{Error, Result};
use gradhive_monitor::{Report, page};
use gradhive_process::{HttpPort, Signals, say};
use gradhive_rpc::Token;
use tokio::sync::{Notify, watch};

use crate::display::print;
use crate::observer::Observer;
use crate::remote;
use crate::target::{Target, TargetArgs};

const INTERVAL: Duration = Duration::from_secs(1);
/// A job that has ended is read from its files, and changes only if it is resumed.
const ENDED_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// The page's port [default: any free one]
    #[arg(
        long,
        alias = "port",
        value_name = "PORT",
        default_value_t = 0,
        hide_default_value = true
    )]
    dashboard_port: u16,
    /// The page's address. It is plain HTTP, wherever it listens
    #[arg(long, alias = "host", value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    dashboard_host: IpAddr,
}

/// Serves until a signal comes.
pub fn run(args: Args) -> Result<()> {
    let (target, runtime) = args.target.resolve()?;
    // A job that has succeeded has no token any more, and a pod's is for its Secret alone.
    let secret = if let Target::Folder(folder) = &target { remote::secret(folder)? } else { None };
    let token = Token::new(&secret.map_or_else(gradhive_storage::random_token, Ok)?)?;
    let is_on_cluster = matches!(target, Target::Cluster(_));
    let mut observer = Observer::new(target, true);
    runtime.block_on(async {
        let mut signals = Signals::new()?;
        let first = completed(observer.look().await?, &Report::default(), is_on_cluster);
        let (latest, wanted) = (watch::Sender::new(first), std::sync::Arc::new(Notify::new()));
        let (reports, asking) = (latest.subscribe(), wanted.clone());
        let look = move |waits: bool| {
            let mut reports = reports.clone();
            reports.mark_unchanged();
            asking.notify_one();
            async move {
                let _ = tokio::time::timeout(
                    if waits { ENDED_INTERVAL } else { INTERVAL },
                    reports.changed(),
                )
                .await;
                reports.borrow().clone()
            }
        };
        let (port, warning) = HttpPort::bind_near(
            SocketAddr::new(args.dashboard_host, args.dashboard_port),
            "dashboard",
        );
        let port = port.ok_or_else(|| {
            Error::input(format!("can't listen on {}; check --dashboard-host", args.dashboard_host))
        })?;
        warning.iter().for_each(|warning| say(warning));
        print(&format!("{}\n", page::address(port.addr, &token)))?;
        say("Open that address. Ctrl-C ends the page, and leaves the job as it is.");
        port.serve(page::routes(token, look));

        // The job is left in peace while no page is open.
        let keep_looking = async {
            loop {
                wanted.notified().await;
                let (found, before) = (observer.look().await, latest.borrow().clone());
                let report = match found {
                    Ok(report) => completed(report, &before, is_on_cluster),
                    Err(error) => outdated(before, &error),
                };
                let pause = if report.is_running { INTERVAL } else { ENDED_INTERVAL };
                latest.send_replace(report);
                tokio::time::sleep(pause).await;
            }
        };
        tokio::select! {
            never = keep_looking => never,
            _ = signals.next() => Ok(()),
        }
    })
}

/// Only a pod's master can tell of its job's folder. Without one, the page keeps what it had.
fn completed(mut report: Report, before: &Report, is_on_cluster: bool) -> Report {
    if is_on_cluster && report.details.elapsed_s.is_none() {
        if !before.details.job_name.is_empty() {
            report.details = before.details.clone();
        }
        let note =
            "The job has no master to give its history. For all of it, name its --job-dir instead.";
        report.progress.notes.push(note.to_owned());
    }
    report
}

fn outdated(mut report: Report, error: &Error) -> Report {
    report.progress.notes = vec![format!("This page is out of date: {error}")];
    report
}
