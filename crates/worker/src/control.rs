//! The worker's link to the master: heartbeats and reports go out, and assignments come in.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, ErrorKind, Generation, Lease, LeaseId, Placement, Result, Role};
use gradhive_data::JobData;
use gradhive_launch::LoadedCode;
use gradhive_model::metrics::MetricState;
use gradhive_model::spec::ModelSpec;
use gradhive_model::warm_start::Reshaping;
use gradhive_process::{Probe, RoleArgs};
use gradhive_rpc::proto::report_request::{Done, Failure, Leave, Outcome, done};
use gradhive_rpc::{CallError, MasterClient, Peer, Wire, from_json, proto};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tonic::Code;

use crate::link::LinkStatus;

/// The master answers a waiting call within a second.
const DEADLINE: Duration = Duration::from_secs(10);
/// How long a worker that is ending tries to say why.
const TERMINATION_LOG: Duration = Duration::from_secs(3);
/// The description holds the index of the data.
const DESCRIBE_DEADLINE: Duration = Duration::from_secs(60);

/// The result of an evaluation's task.
#[derive(Debug, Default)]
pub(crate) struct Score {
    pub metrics: MetricState,
    /// Only for data to predict.
    pub outputs: Vec<f32>,
}

/// What a lease has given, for its report.
pub(crate) enum TaskResult {
    /// The servers have its result.
    None,
    Score(Box<Score>),
    Reshapings(Vec<Reshaping>),
}

/// What the master wants of this worker now.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    pub ended: bool,
    /// 0 while the servers are being loaded.
    pub generation: Generation,
    /// Absent while there are no leases.
    pub placement: Option<Placement>,
    pub leases: Vec<Lease>,
}

#[derive(Default)]
struct Activity {
    progress: AtomicU64,
    waiting: AtomicBool,
    pace_us: AtomicU64,
    times: Mutex<proto::StepTimes>,
    link: LinkStatus,
    probe: Probe,
}

/// The compute thread's end of the link.
pub(crate) struct Control {
    assignment: RefCell<watch::Receiver<Assignment>>,
    /// Holds at most one report for each lease.
    reports: mpsc::UnboundedSender<(Generation, Done)>,
    generation: Cell<Generation>,
    activity: Arc<Activity>,
}

impl Control {
    /// The assignment, if it has changed since the last call.
    pub(crate) fn new_assignment(&self) -> Option<Assignment> {
        let mut assignment = self.assignment.borrow_mut();
        assignment.has_changed().unwrap_or(true).then(|| assignment.borrow_and_update().clone())
    }

    /// Waits until [`Self::new_assignment`] has something.
    pub(crate) fn assignment_changes(&self) -> impl Future<Output = ()> + use<> {
        let mut assignment = self.assignment.borrow().clone();
        async move { drop(assignment.changed().await) }
    }

    /// Waits until the job has ended, or has moved on from the generation of this worker's work.
    pub(crate) fn generation_ends(&self) -> impl Future<Output = ()> + use<> {
        let (mut assignment, own) = (self.assignment.borrow().clone(), self.generation());
        async move {
            drop(
                assignment
                    .wait_for(|assignment| assignment.ended || assignment.generation != own)
                    .await,
            )
        }
    }

    /// The generation that this worker's work began in.
    pub(crate) fn generation(&self) -> Generation {
        self.generation.get()
    }

    pub(crate) fn enter(&self, generation: Generation) {
        self.generation.set(generation);
    }

    pub(crate) fn report_done(&self, lease: LeaseId, result: TaskResult) {
        let mut done =
            Done { lease: lease.0, times: Some(*self.activity.times.lock()), ..Done::default() };
        match result {
            TaskResult::None => {}
            TaskResult::Score(score) => {
                done.result = Some(done::Result::Metrics(score.metrics.to_wire()));
                done.outputs = score.outputs.iter().flat_map(|value| value.to_le_bytes()).collect();
            }
            TaskResult::Reshapings(reshapings) => {
                done.result = Some(done::Result::Reshapings(done::Reshapings {
                    tensors: reshapings.to_wire(),
                }));
            }
        }
        // The other end is gone only once the job has ended.
        let _ = self.reports.send((self.generation(), done));
    }

    pub(crate) fn note_progress(&self) {
        self.activity.progress.fetch_add(1, Relaxed);
    }

    /// A minibatch took `own_time` to read and compute, and brought the step times to these `totals`.
    pub(crate) fn note_minibatch(&self, totals: proto::StepTimes, own_time: Duration) {
        *self.activity.times.lock() = totals;
        let (latest, before) = (own_time.as_micros() as u64, self.activity.pace_us.load(Relaxed));
        self.activity
            .pace_us
            .store(if before == 0 { latest } else { (3 * before + latest) / 4 }, Relaxed);
    }

    pub(crate) fn link_status(&self) -> LinkStatus {
        self.activity.link.clone()
    }

    /// Runs `wait`, whose time doesn't count against this worker's leases.
    pub(crate) fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.activity.waiting.store(true, Relaxed);
        let outcome = wait();
        self.activity.waiting.store(false, Relaxed);
        outcome
    }
}

/// The other end, which runs on its own thread so that a long minibatch isn't taken for a death.
pub(crate) struct Heartbeat {
    assignment: watch::Sender<Assignment>,
    reports: mpsc::UnboundedReceiver<(Generation, Done)>,
    activity: Arc<Activity>,
}

pub(crate) fn channel() -> (Control, Heartbeat) {
    let none =
        Assignment { ended: false, generation: Generation(0), placement: None, leases: vec![] };
    let (assignment, receiver) = watch::channel(none);
    let (reports_in, reports) = mpsc::unbounded_channel();
    let activity = Arc::<Activity>::default();
    let control = Control {
        assignment: receiver.into(),
        reports: reports_in,
        generation: Generation(0).into(),
        activity: activity.clone(),
    };
    (control, Heartbeat { assignment, reports, activity })
}

impl Heartbeat {
    /// Must be called inside a runtime.
    pub(crate) fn serve_metrics(&self, args: &RoleArgs, role: Role) {
        let activity = self.activity.clone();
        args.serve_metrics((role, &self.activity.probe), move |snapshot| {
            let times = *activity.times.lock();
            crate::metrics::fill(snapshot, times, &activity.link.seconds());
        });
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.assignment.send_modify(|assignment| assignment.ended = true);
    }
}

/// What a model is built from.
pub(crate) struct Description {
    pub settings: Settings,
    pub data: JobData,
    pub digest: u64,
}

/// The master, as one worker calls it.
#[derive(Clone)]
pub(crate) struct Master {
    pub peer: Peer<MasterClient>,
    pub worker: proto::Worker,
}

impl Master {
    /// The job's settings, or `None` if it has ended.
    pub(crate) async fn settings(&self) -> Result<Option<Settings>> {
        let answer = self.describe(false).await?;
        (!answer.job_ended).then(|| from_json(&answer.settings_json).map_err(garbled)).transpose()
    }

    /// The job once the master has indexed its data, or `None` if it has ended.
    pub(crate) async fn description(&self) -> Result<Option<Description>> {
        loop {
            match self.describe(true).await? {
                answer if answer.job_ended => return Ok(None),
                answer if answer.data_json.is_empty() => {}
                answer => {
                    let settings = from_json(&answer.settings_json).map_err(garbled)?;
                    let data = from_json(&answer.data_json).map_err(garbled)?;
                    return Ok(Some(Description { settings, data, digest: answer.digest }));
                }
            }
        }
    }

    async fn describe(&self, wait_for_data: bool) -> Result<proto::DescribeResponse> {
        let request = proto::DescribeRequest { wait_for_data };
        let attempt = |mut client: MasterClient| async move { client.describe(request).await };
        Ok(self
            .peer
            .call(if wait_for_data { DESCRIBE_DEADLINE } else { DEADLINE }, attempt)
            .await?
            .into_inner())
    }

    /// Fails the job with `error`, if the master can be reached.
    pub(crate) async fn report_failure(&self, generation: Generation, error: &Error) {
        let failure =
            Failure { message: error.message.clone(), bad_input: error.kind == ErrorKind::Input };
        self.report_briefly(generation, Outcome::Failure(failure)).await;
    }

    /// Hands back this worker's leases, if the master can be reached.
    pub(crate) async fn take_leave(&self, why: &Error) {
        let preempted = matches!(why.kind, ErrorKind::Signal(_));
        self.report_briefly(
            Generation(0),
            Outcome::Leave(Leave { cause: why.message.clone(), preempted }),
        )
        .await;
    }

    async fn report_briefly(&self, generation: Generation, outcome: Outcome) {
        let reported =
            tokio::time::timeout(TERMINATION_LOG, self.report(generation, outcome)).await;
        if !matches!(reported, Ok(Ok(()))) {
            tracing::warn!("the master didn't hear why this worker ends");
        }
    }

    async fn report(&self, generation: Generation, outcome: Outcome) -> Result<(), CallError> {
        let request = &proto::ReportRequest {
            worker: Some(self.worker),
            generation: generation.0,
            outcome: Some(outcome),
        };
        let attempt =
            |mut client: MasterClient| async move { client.report(request.clone()).await };
        self.peer.call(DEADLINE, attempt).await.map(drop)
    }

    pub(crate) fn join_request(
        &self,
        (spec, code, processor): (&ModelSpec, &LoadedCode, &crate::Processor),
        digest: u64,
        replica: Option<SocketAddr>,
    ) -> proto::JoinRequest {
        proto::JoinRequest {
            worker: Some(self.worker),
            spec: spec.to_wire(),
            code: code.to_wire(),
            digest,
            pid: std::process::id(),
            processor: Some(proto::Processor {
                gpu: processor.gpu.map(|gpu| gpu as u32),
                kind: processor.kind.clone(),
                why_no_gpu: processor.why_no_gpu.clone(),
            }),
            replica_addr: replica.map(|addr| addr.to_string()).unwrap_or_default(),
        }
    }

    /// Joins, and keeps `heartbeat` going until the job ends.
    pub(crate) async fn attend(
        &self,
        join: &proto::JoinRequest,
        heartbeat: &mut Heartbeat,
    ) -> Result<()> {
        let Heartbeat { assignment, reports, activity } = heartbeat;
        let reporting = async {
            while let Some((generation, done)) = reports.recv().await {
                self.report(generation, Outcome::Done(done)).await?;
            }
            Ok(())
        };
        tokio::select! {
            outcome = self.watch(join, assignment, activity) => outcome,
            outcome = reporting => outcome,
            never = activity.link.keep_testing() => match never {},
        }
    }

    async fn watch(
        &self,
        join: &proto::JoinRequest,
        assignment: &watch::Sender<Assignment>,
        activity: &Activity,
    ) -> Result<()> {
        loop {
            let attempt = |mut client: MasterClient| async move { client.join(join.clone()).await };
            self.peer.call(DEADLINE, attempt).await?;
            tracing::info!("joined the job");
            let mut revision = 0;
            loop {
                let times = Some(*activity.times.lock());
                let request = &proto::WatchRequest {
                    worker: Some(self.worker),
                    revision,
                    progress: activity.progress.load(Relaxed),
                    waiting: activity.waiting.load(Relaxed),
                    pace_us: activity.pace_us.load(Relaxed),
                    times,
                    usage: Some(activity.probe.usage()),
                    server_s: activity.link.seconds(),
                    unreachable_servers: activity.link.unreachable(),
                };
                let attempt =
                    |mut client: MasterClient| async move { client.watch(request.clone()).await };
                let answer = match self.peer.call(DEADLINE, attempt).await {
                    Err(error) if error.code() == Some(Code::NotFound) => break,
                    answer => answer?.into_inner(),
                };
                if answer.job_ended {
                    return Ok(());
                }
                if std::mem::replace(&mut revision, answer.revision) != revision {
                    let leases = answer.leases.into_iter().map(Lease::try_from);
                    let leases = leases.collect::<Result<_, _>>().map_err(garbled)?;
                    tracing::debug!(?leases, "new assignment");
                    let placement =
                        answer.placement.map(Placement::try_from).transpose().map_err(garbled)?;
                    let generation = Generation(answer.generation);
                    assignment.send_replace(Assignment {
                        ended: false,
                        generation,
                        placement,
                        leases,
                    });
                }
            }
        }
    }
}

fn garbled(status: tonic::Status) -> Error {
    Error::failed(format!("the master's answer is garbled: {}", status.message()))
}
