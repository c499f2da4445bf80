//! `gradhive run` and `gradhive join`: copies of a command that know of each other.

mod args;
mod attend;
mod child;
mod output;
mod pods;
mod roles;
mod slurm;

use std::io::Read;

pub use args::{JoinArgs, RunArgs};
pub use child::reap_orphans;
use futures_util::future::join_all;
use gradhive_core::settings::Launcher;
use gradhive_core::{Error, ErrorKind, Result};
use gradhive_launch::default_job_dir;
use gradhive_process::{Signals, say};
use gradhive_rendezvous::internal::{Request, total_slots};
use tokio::sync::watch;

use crate::supervise::Failure;
use attend::Task;
use child::Nursery;

/// The first signal that this process got, and whether another has followed.
type Interruptions = watch::Receiver<Option<(Error, bool)>>;

/// Must be called inside a runtime.
fn interruptions(ends_with_stdin: bool) -> Result<Interruptions> {
    let (mut signals, (sender, receiver)) = (Signals::new()?, watch::channel(None));
    if ends_with_stdin {
        let sender = sender.clone();
        std::thread::spawn(move || {
            let _ = std::io::stdin().read_to_end(&mut Vec::new());
            sender.send_if_modified(|known| {
                known.is_none() && known.replace((Error::stopped(Some(15)), false)).is_none()
            });
        });
    }
    tokio::spawn(async move {
        loop {
            let signal = signals.next().await;
            sender.send_modify(|known| {
                *known = Some(known.take().map_or((signal, false), |(first, _)| (first, true)))
            });
        }
    });
    Ok(receiver)
}

/// Only a process that got the signal ends with its status.
fn as_own(outcome: Result<()>, signals: &Interruptions) -> Result<()> {
    outcome.map_err(|error| match (error.kind, signals.borrow().clone()) {
        (ErrorKind::Signal(_), Some((signal, _))) => signal,
        (ErrorKind::Signal(_), None) => Error { kind: ErrorKind::Stopped, ..error },
        _ => error,
    })
}

pub fn join(args: JoinArgs) -> Result<(), Failure> {
    let request = args.request()?;
    gradhive_process::runtime(0)?.block_on(async {
        let (signals, nursery) = (interruptions(args.end_with_stdin)?, Nursery::new()?);
        if args.train {
            return roles::fill_slot(&args.common, request, &nursery, signals).await;
        }
        let task = Task { args: &args.common, nursery: &nursery, is_narrator: true };
        Ok(as_own(task.attend(request, None, signals.clone()).await, &signals)?)
    })
}

pub fn run(mut args: RunArgs) -> Result<(), Failure> {
    if args.launcher == Launcher::Kubernetes {
        return Ok(gradhive_process::runtime(0)?.block_on(pods::run(&args))?);
    }
    args.check_local()?;
    args.common.job_dir.get_or_insert_with(|| default_job_dir(&args.job_name));
    let mut request = args.common.request(args.num_workers)?;
    request.terms.procs_per_host = 1;
    let outcome = gradhive_process::runtime(0)?.block_on(async {
        let (signals, nursery) = (interruptions(false)?, Nursery::new()?);
        let (entry, host) = request.host_alone()?;
        let slots = (0..total_slots(&request.terms)).map(async |rank| {
            let task = Task { args: &args.common, nursery: &nursery, is_narrator: rank == 0 };
            let own = Request { rank: Some(rank), ..request.clone() };
            task.attend(own, Some(entry.clone()), signals.clone()).await
        });
        let outcome = join_all(slots).await.into_iter().collect();
        drop(host);
        as_own(outcome, &signals)
    });
    let folder = request.job_dir.unwrap_or_default();
    Ok(outcome.map(|()| {
        say(&format!("Every worker succeeded. The summary is in {}", folder.display()))
    })?)
}
