//! `gradhive join --train`: gradhive's own roles, in one of a scheduler's slots.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use gradhive_core::settings::{Launcher, normalize_args};
use gradhive_core::{Error, Result, Role, quoted};
use gradhive_launch::{JobArgs, JobSpec, ResumeState, describe_exit, sibling_program};
use gradhive_process::say;
use gradhive_rendezvous::internal::{Request, RoleClaims, places};
use gradhive_rpc::proto::Terms;
use gradhive_storage::{JobFolder, JobStatus, Summary};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Interruptions;
use super::args::CommonArgs;
use super::child::{Group, Nursery};
use crate::supervise::{Failure, end_without_master};

const POLL: Duration = Duration::from_millis(100);
/// For a slot that is waiting to take the master's place, and resume a job that has just stopped.
const SUCCESSION_WAIT: Duration = Duration::from_secs(2);
const RELAUNCH_PAUSE: Duration = Duration::from_millis(500);
/// For processes that were told of the job's end to copy their logs and exit.
const EXIT_GRACE: Duration = Duration::from_secs(2);

fn count(terms: &Terms, role: &str) -> u32 {
    places(terms).filter(|(own, _)| *own == role).count() as u32
}

/// What the slot of a place runs. Roles that have no slots of their own go with the workers.
fn duties(terms: &Terms, servers: u32, (role, rank): (&str, u32)) -> Vec<Role> {
    match role {
        "master" => vec![Role::Master],
        "ps" => vec![Role::Server(rank)],
        _ => {
            let master = (rank == 0 && count(terms, "master") == 0).then_some(Role::Master);
            let servers = (rank..servers)
                .step_by(count(terms, role) as usize)
                .filter(|_| count(terms, "ps") == 0);
            let workers = (0..terms.procs_per_host)
                .map(|local| Role::Worker(rank * terms.procs_per_host + local));
            master.into_iter().chain(servers.map(Role::Server)).chain(workers).collect()
        }
    }
}

/// The arguments of `gradhive-master`, and the job spec that they make.
fn master_args(args: &CommonArgs, request: &Request) -> Result<(Vec<OsString>, JobSpec)> {
    #[derive(clap::Parser)]
    #[command(name = "gradhive join --train --", no_binary_name = true)]
    struct CommandLine {
        #[command(flatten)]
        job: JobArgs,
    }
    let (terms, network) = (&request.terms, &request.network);
    let mut roles = terms.roles.iter().map(|counted| &counted.role).chain(&request.role);
    if let Some(role) = roles.find(|role| {
        count(terms, role) == 0 || !["master", "ps", "worker"].contains(&role.as_str())
    }) {
        return Err(Error::input(format!(
            "with --train, {} is no role; give `master` or `ps` slots with --roles",
            quoted(role)
        )));
    }
    if count(terms, "master") > 1 {
        return Err(Error::input("a job has one master; give --roles master=1"));
    }
    if network.ip.is_unspecified() {
        return Err(Error::input(
            "with --train, --advertise-addr must be an address of this machine",
        ));
    }
    let flag = |name: &str, value: &dyn ToString| {
        (format!("--{name}"), Some(OsString::from(value.to_string())))
    };
    let path = |name: &str, value: &Option<std::path::PathBuf>| {
        (format!("--{name}"), value.clone().map(Into::into))
    };
    let mut own = vec![
        path("job-dir", &request.job_dir),
        path("tls-dir", &network.tls_dir),
        flag("num-workers", &terms.num_workers),
        flag("launcher", &"none"),
        flag("host", &network.ip),
        flag("connect-timeout", &args.connect_timeout),
        flag("silence-timeout", &args.silence_timeout),
    ];
    own.extend(
        Some(count(terms, "ps"))
            .filter(|&servers| servers > 0)
            .map(|servers| flag("num-ps-pods", &servers)),
    );
    own.extend(args.timeout.map(|limit| flag("timeout", &limit)));
    let given = normalize_args(args.command.iter().cloned());
    let is_given = |name: &str| {
        given.iter().any(|word| word.to_string_lossy().split('=').next() == Some(name))
    };
    if let Some(name) = own
        .iter()
        .map(|(name, _)| name.as_str())
        .chain(["--allow-plaintext"])
        .find(|name| is_given(name))
    {
        return Err(Error::input(format!(
            "with --train, {name} follows from the flags of `join`; drop it from those after `--`"
        )));
    }
    let own = own.into_iter().filter_map(|(name, value)| Some([name.into(), value?])).flatten();
    let words = Vec::from_iter(
        own.chain(args.allow_plaintext.then(|| "--allow-plaintext".into())).chain(given),
    );
    let CommandLine { job } =
        clap::Parser::try_parse_from(&words).unwrap_or_else(|error| error.exit());
    Ok((words, job.into_job_spec(Launcher::None)?))
}

pub async fn fill_slot(
    args: &CommonArgs,
    request: Request,
    nursery: &Nursery,
    mut signals: Interruptions,
) -> Result<(), Failure> {
    let (master_args, mut job_spec) = master_args(args, &request)?;
    let folder = job_spec.folder();
    let (mut watch, resume_state) = (EndWatch::new(&folder)?, job_spec.clone().examine()?);
    if matches!(resume_state, ResumeState::Succeeded(_)) {
        say("this job has already succeeded");
        return Ok(());
    }
    let claims = RoleClaims::new(folder.path(), &request)?;
    let (role, rank, _lease) = tokio::select! {
        claimed = await_claim(&claims, args) => claimed?,
        Ok(signal) = signals.wait_for(Option::is_some) => return Err(signal.clone().expect("it was waited for").0.into()),
    };
    let servers = if job_spec.settings.is_allreduce() { 0 } else { job_spec.settings.num_ps_pods };
    let duties = duties(&request.terms, servers, (&role, rank));
    if role == "worker" {
        job_spec.plugin = Some(job_spec.plugin()?);
    }
    say(&format!(
        "this slot runs {}",
        Vec::from_iter(duties.iter().map(Role::to_string)).join(", ")
    ));

    let leads = duties.contains(&Role::Master);
    let masters_place = (if count(&request.terms, "master") > 0 { "master" } else { "worker" }, 0);
    let waiting = duties.into_iter().map(|role| (role, Instant::now())).collect();
    let (groups, exits, deaths) = Default::default();
    let mut crew = Crew { nursery, job_spec, master_args, waiting, groups, exits, deaths };
    let (outcome, grace) = loop {
        let step = tokio::select! {
            Ok(signal) = signals.wait_for(Option::is_some) => {
                crew.groups.values().for_each(|group| group.terminate());
                // A server waits that long for its checkpoint.
                break (Err(signal.clone().expect("it was waited for").0.into()), args.silence_timeout.0 + args.stop_timeout.0);
            }
            Some(Ok((role, status))) = crew.exits.join_next() => crew.note_exit(role, status),
            () = sleep(folder.poll_interval(POLL)) => {
                let look = || claims.is_taken(masters_place).and_then(|is_taken| watch.outcome(is_taken, args));
                let ended = (!leads).then(look).and_then(|look| look.unwrap_or_else(|error| Some(Err(error))));
                ended.or_else(|| crew.start_waiting().err().map(Err)).map(|outcome| Ok(outcome?))
            }
        };
        if let Some(outcome) = step {
            break (outcome, EXIT_GRACE);
        }
    };
    tokio::select! {
        _ = timeout(grace, async { while crew.exits.join_next().await.is_some() {} }) => {}
        _ = signals.wait_for(|signal| matches!(signal, Some((_, true)))) => {}
    }
    crew.exits.shutdown().await;
    if let (Err(Failure::Own(error)), true) =
        (&outcome, leads && !folder.is_running()? && folder.is_job()?)
    {
        // So that the other slots end too. The first error is the one to report.
        let _ = end_without_master(&folder, error);
    }
    outcome
}

/// A place may still be held by the slot that this one replaces.
async fn await_claim(
    claims: &RoleClaims,
    args: &CommonArgs,
) -> Result<(String, u32, gradhive_storage::LeaderLease)> {
    let (start, mut has_warned) = (Instant::now(), false);
    loop {
        match claims.take()? {
            Err(refusal) if start.elapsed() < args.connect_timeout.0 => {
                if start.elapsed() > SUCCESSION_WAIT && !std::mem::replace(&mut has_warned, true) {
                    say(&format!(
                        "warning: {refusal}. Waiting for up to {} in case the other is ending",
                        args.connect_timeout
                    ));
                }
                sleep(2 * POLL).await;
            }
            claimed => return claimed,
        }
    }
}

/// How a slot with no master learns of the job's end.
struct EndWatch {
    folder: JobFolder,
    /// That of an earlier attempt, until this one has been seen to run.
    stale: Option<Summary>,
    masters_slot_seen: Instant,
}

impl EndWatch {
    fn new(folder: &JobFolder) -> Result<Self> {
        let stale = folder.summary()?;
        Ok(Self { folder: folder.clone(), stale, masters_slot_seen: Instant::now() })
    }

    /// How the job ended, once it has. The outer error is that of a failed look.
    fn outcome(&mut self, has_masters_slot: bool, args: &CommonArgs) -> Result<Option<Result<()>>> {
        let (is_running, summary) = (self.folder.is_running()?, self.folder.summary()?);
        if is_running || has_masters_slot {
            self.masters_slot_seen = Instant::now();
        }
        self.stale = self.stale.take().filter(|_| summary.is_some());
        let absence = self.masters_slot_seen.elapsed();
        Ok(match summary.filter(|summary| !is_running && Some(summary) != self.stale.as_ref()) {
            Some(end) if end.had_bad_input && absence >= SUCCESSION_WAIT => {
                Some(Err(Error::input(end.cause)))
            }
            Some(end) if end.status == JobStatus::Succeeded || absence >= SUCCESSION_WAIT => {
                Some(end.outcome().map(drop))
            }
            _ if absence >= args.connect_timeout.0 => {
                let last = self.stale.as_ref().map_or(String::new(), |end| {
                    format!(" (the job last ended so: {})", end.cause)
                });
                Some(Err(Error::failed(format!(
                    "the master's slot has been missing for {}{last}; check that all slots start, and share --job-dir",
                    args.connect_timeout
                ))))
            }
            _ => None,
        })
    }
}

/// A slot's processes.
struct Crew<'a> {
    nursery: &'a Nursery,
    job_spec: JobSpec,
    master_args: Vec<OsString>,
    /// Those to start, and from when.
    waiting: BTreeMap<Role, Instant>,
    groups: BTreeMap<Role, Group>,
    exits: JoinSet<(Role, ExitStatus)>,
    /// Deaths since the checkpoint of this version.
    deaths: (BTreeMap<Role, u32>, Option<u64>),
}

impl Crew<'_> {
    fn start_waiting(&mut self) -> Result<()> {
        let folder = self.job_spec.folder();
        // Servers and workers would take an earlier attempt's summary for the end.
        let is_open = || -> Result<bool> {
            Ok(folder.is_running()? && folder.summary()?.is_none() && folder.contact()?.is_some())
        };
        for (role, from) in self.waiting.clone() {
            if from > Instant::now() || (role != Role::Master && !is_open()?) {
                continue;
            }
            self.waiting.remove(&role);
            let command = self.command(role)?;
            let program = command.get_program().to_owned();
            let mut child = self
                .nursery
                .spawn(command)
                .map_err(|e| Error::input(format!("can't start {}: {e}", program.display())))?;
            self.groups.insert(role, child.group.clone());
            self.exits.spawn(async move { (role, child.wait().await) });
        }
        Ok(())
    }

    fn command(&self, role: Role) -> Result<Command> {
        if role == Role::Master {
            let mut command = Command::new(sibling_program("gradhive-master")?);
            command.args(&self.master_args);
            return Ok(command);
        }
        let (mut command, logs) =
            (self.job_spec.role_command(role)?, self.job_spec.folder().logs());
        command.arg(format!("--master-timeout={}", self.job_spec.timeouts.connect_timeout));
        command.stdout(logs.open(role)?).stderr(logs.open(role)?);
        Ok(command)
    }

    /// The slot's outcome, if this ends it.
    fn note_exit(&mut self, role: Role, status: ExitStatus) -> Option<Result<(), Failure>> {
        self.groups.remove(&role);
        match (role, status.code()) {
            (Role::Master, Some(0)) => return Some(Ok(())),
            (Role::Master, Some(code @ (1..=3 | 130 | 143))) => {
                return Some(Err(Failure::Told(code as u8)));
            }
            _ => {}
        }
        self.waiting.insert(role, Instant::now() + RELAUNCH_PAUSE);
        if matches!(status.code(), Some(0 | 130 | 143)) {
            return None;
        }
        self.count_death(role, status).err().map(|error| Err(error.into()))
    }

    /// Fails if `role` has died too often since the last checkpoint.
    fn count_death(&mut self, role: Role, status: ExitStatus) -> Result<()> {
        let folder = self.job_spec.folder();
        if role != Role::Master && folder.summary()?.is_some() {
            return Ok(());
        }
        let saved = folder.checkpoints().latest_version()?;
        if saved > self.deaths.1 {
            self.deaths = (BTreeMap::new(), saved);
        }
        let (deaths, allowed) =
            (self.deaths.0.entry(role).or_default(), self.job_spec.settings.max_relaunches);
        *deaths += 1;
        let cause = format!(
            "{role} {} (see {})",
            describe_exit(status),
            folder.logs().path(role).display()
        );
        if *deaths > allowed {
            return Err(Error::failed(format!(
                "{role} has used up --max-relaunches {allowed}; the last time, {cause}"
            )));
        }
        say(&format!("warning: {cause}"));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gradhive_rendezvous::internal::parse_roles;

    use super::*;

    #[test]
    fn every_role_has_one_slot() {
        for roles in ["", "master=1", "ps=5", "master=1,ps=5"] {
            let terms = Terms {
                num_workers: 6,
                procs_per_host: 2,
                roles: parse_roles(roles).unwrap(),
                ..Terms::default()
            };
            let mut all = Vec::from_iter(places(&terms).flat_map(|place| duties(&terms, 5, place)));
            let mut expected = Vec::from_iter(
                [Role::Master]
                    .into_iter()
                    .chain((0..5).map(Role::Server))
                    .chain((0..6).map(Role::Worker)),
            );
            all.sort();
            expected.sort();
            assert_eq!(all, expected, "{roles}");
        }
    }
}
