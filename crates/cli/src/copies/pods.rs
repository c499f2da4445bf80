//! `gradhive run --launcher kubernetes`: each pod is a `gradhive join`, and this follows them.

use std::collections::BTreeMap;
use std::time::Duration;

use gradhive_core::settings::Settings;
use gradhive_core::{BROKEN_TIMEOUT, Error, ErrorKind, Result, Role, Stage, printable};
use gradhive_kube::{ClusterJob, Copies, CopyPod, JobName};
use gradhive_process::{Signals, say};
use gradhive_rendezvous::internal::total_slots;
use tokio::time::{Instant, sleep_until};

use super::args::{CommonArgs, PodArgs, RunArgs};
use crate::cluster::{Logs, POLL};

/// Beyond `--stop-timeout`, for the other pods to hear of a failure and end.
const END_WAIT: Duration = Duration::from_secs(15);

fn copies(args: &RunArgs) -> Result<Copies> {
    let CommonArgs { interface, advertise_addr, tls_dir, .. } = &args.common;
    if interface.is_some() || advertise_addr.is_some() || tls_dir.is_some() {
        return Err(Error::input(
            "on Kubernetes a job has its own certificates and addresses; drop --tls-dir, --interface and --advertise-addr",
        ));
    }
    let PodArgs {
        image_name,
        image_pull_policy,
        volume,
        worker_resource_request,
        worker_resource_limit,
        worker_pod_priority,
        worker_pod_template,
        ..
    } = args.pods.clone();
    let settings = Settings {
        job_name: args.job_name.clone(),
        job_dir: args.common.job_dir.clone(),
        image_name,
        image_pull_policy,
        volume,
        worker_resource_request,
        worker_resource_limit,
        worker_pod_priority,
        worker_pod_template,
        ..Settings::default()
    };
    let common = &args.common;
    let flags = [
        ("num-workers", Some(args.num_workers.to_string())),
        ("roles", common.roles.clone()),
        ("job-dir", common.job_dir.as_ref().map(|folder| folder.to_string_lossy().into_owned())),
        ("procs-per-host", common.procs_per_host.map(|count| count.to_string())),
        ("gpus-per-worker", common.gpus_per_worker.map(|count| count.to_string())),
        ("max-restarts", Some(common.max_restarts.to_string())),
        ("timeout", common.timeout.map(|span| span.to_string())),
        ("connect-timeout", Some(common.connect_timeout.to_string())),
        ("silence-timeout", Some(common.silence_timeout.to_string())),
        ("stop-timeout", Some(common.stop_timeout.to_string())),
        ("helper-linger", common.helper_linger.map(|span| span.to_string())),
    ];
    let flags = flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
    let command = common.command.iter().map(|word| word.to_str().map(str::to_owned));
    let words: Option<Vec<String>> =
        flags.chain(["--".to_owned()]).map(Some).chain(command).collect();
    let words = words.ok_or_else(|| {
        Error::input("Kubernetes takes only UTF-8 in a command; check what follows `--`")
    })?;
    Copies::new(
        &settings,
        total_slots(&common.terms(args.num_workers)?),
        &words,
        !common.allow_plaintext,
        common.stop_timeout.0 + END_WAIT,
    )
}

pub async fn run(args: &RunArgs) -> Result<()> {
    let (copies, pods) = (copies(args)?, &args.pods);
    let job = ClusterJob::new(
        JobName::new(&args.job_name)?,
        pods.kube_context.as_deref(),
        pods.namespace.as_deref(),
    )
    .await?;
    // Before, so that a signal can't cut a submission in half.
    let mut signals = Signals::new()?;
    let uid = job.submit_copies(&copies).await?;
    say(&format!("submitted {} to the namespace {}", job.name(), job.namespace()));
    let mut follower =
        Follower { job: &job, args: &args.common, logs: Logs::default(), errors: BTreeMap::new() };
    let outcome = tokio::select! {
        outcome = follower.follow(&uid) => outcome,
        signal = signals.next() => Err(signal),
    };
    let deleted = tokio::select! {
        deleted = job.delete_copies(&uid) => deleted,
        signal = signals.next() => Err(signal),
    };
    let lines = follower.logs.take(Instant::now() + POLL).await;
    follower.show(lines);
    deleted.unwrap_or_else(|error| say(&format!("warning: some pods may be left. {error}")));
    outcome.map(|()| say("Every worker succeeded"))
}

struct Follower<'a> {
    job: &'a ClusterJob,
    args: &'a CommonArgs,
    logs: Logs,
    /// What each pod's `join` ended with.
    errors: BTreeMap<Role, String>,
}

impl Follower<'_> {
    async fn follow(&mut self, uid: &str) -> Result<()> {
        let (mut heard, mut hindered, mut ending) =
            (Instant::now(), None::<Instant>, None::<Instant>);
        // A pod that is deleted is soon out of the list.
        let mut pods = BTreeMap::<Role, CopyPod>::new();
        loop {
            let next = Instant::now() + POLL;
            let state = match self.job.look_at_copies(uid).await {
                Ok(state) => state.ok_or(Error {
                    kind: ErrorKind::Stopped,
                    message: "the Job was deleted".into(),
                })?,
                Err(error) if heard.elapsed() >= self.args.connect_timeout.0 => return Err(error),
                Err(_) => {
                    sleep_until(next).await;
                    continue;
                }
            };
            heard = Instant::now();
            self.logs.open(self.job, state.pods.iter().map(|own| &own.pod), true, None).await;
            let stuck =
                state.pods.iter().filter(|own| !own.pod.has_ended).find_map(|own| {
                    Some((own.pod.member.stage, own.pod.member.hindrance.clone()?))
                });
            let stuck = stuck.or(state.hindrance.map(|why| (Stage::Unplaced, why)));
            pods.extend(state.pods.into_iter().map(|own| (own.pod.role, own)));
            if let Some((stage, why)) = &stuck {
                let since = *hindered.get_or_insert_with(|| {
                    say(why);
                    heard
                });
                if *stage == Stage::Broken
                    && since.elapsed() >= BROKEN_TIMEOUT.min(self.args.connect_timeout.0)
                {
                    return Err(Error::input(why));
                }
                if since.elapsed() >= self.args.connect_timeout.0 {
                    return Err(Error::failed(why));
                }
            } else if pods.values().all(|own| own.pod.has_ended || own.pod.is_running()) {
                hindered = None;
            }
            ending = ending.or(pods
                .values()
                .any(|own| own.exit.as_ref().is_some_and(|exit| exit.code != Some(0)))
                .then_some(heard));
            if state.has_ended
                || ending
                    .is_some_and(|since| since.elapsed() >= self.args.stop_timeout.0 + END_WAIT)
            {
                let lines = if state.has_ended {
                    self.logs.rest().await
                } else {
                    self.logs.take(next).await
                };
                self.show(lines);
                return if state.has_succeeded {
                    Ok(())
                } else {
                    Err(self.cause(&pods, stuck.map(|(_, why)| why)))
                };
            }
            let lines = self.logs.take(next).await;
            self.show(lines);
            sleep_until(next).await;
        }
    }

    /// What the meeting said, and what Kubernetes knows of a pod that had no last word.
    fn cause(&self, pods: &BTreeMap<Role, CopyPod>, stuck: Option<String>) -> Error {
        let exits =
            Vec::from_iter(pods.iter().filter_map(|(role, own)| Some((role, own.exit.as_ref()?))));
        let silent = exits.iter().find(|(role, exit)| {
            exit.preempted || (exit.code != Some(0) && !self.errors.contains_key(role))
        });
        let silent = silent.map(|(_, exit)| format!("the pod of {}", exit.description));
        let told =
            exits.iter().find_map(|(role, exit)| self.errors.get(role).filter(|_| !exit.preempted));
        let causes = Vec::from_iter(
            told.or(self.errors.values().next()).cloned().into_iter().chain(silent).chain(stuck),
        );
        let message = if causes.is_empty() {
            "a pod was lost; see `kubectl get events`".to_owned()
        } else {
            causes.join("; ")
        };
        if exits.iter().any(|(_, exit)| exit.code == Some(2)) {
            Error::input(message)
        } else {
            Error::failed(message)
        }
    }

    fn show(&mut self, lines: Vec<(Role, String)>) {
        for (role, line) in lines {
            match line.strip_prefix("error: ") {
                Some(error) => drop(self.errors.insert(role, printable(error))),
                // Every pod says the same.
                None if line.starts_with("warning: ") && role != Role::Worker(0) => {}
                None if line.starts_with("warning: ") => say(&line),
                // The job goes on if nobody reads.
                None => drop(crate::display::print(&(line + "\n"))),
            }
        }
    }
}
