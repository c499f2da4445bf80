//! The worker's link to the master: heartbeats and reports go out, orders come in.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, ErrorKind, Generation, Lease, LeaseId, Result};
use gradhive_data::JobData;
use gradhive_model::internal::{MetricState, ModelSpec};
use gradhive_rpc::proto::report_request::{Done, Failure, Outcome};
use gradhive_rpc::{CallError, MasterClient, Peer, from_json, proto, to_json};
use tokio::sync::{mpsc, watch};
use tonic::Code;

/// The master answers a waiting call within a second.
const DEADLINE: Duration = Duration::from_secs(10);
/// The description holds the index of the data.
const DESCRIBE_DEADLINE: Duration = Duration::from_secs(60);

/// What the master wants of this worker now.
#[derive(Clone, Debug)]
pub(crate) struct Orders {
    pub ended: bool,
    pub generation: Generation,
    /// Empty while there are no leases.
    pub server_addrs: Vec<String>,
    pub leases: Vec<Lease>,
}

#[derive(Debug, Default)]
struct Activity {
    progress: AtomicU64,
    waiting: AtomicBool,
}

/// The compute thread's end of the link.
pub(crate) struct Control {
    orders: RefCell<watch::Receiver<Orders>>,
    /// Holds at most one report for each lease.
    reports: mpsc::UnboundedSender<(Generation, Done)>,
    generation: Cell<Generation>,
    activity: Arc<Activity>,
}

impl Control {
    /// The orders, if they changed since the last call.
    pub(crate) fn new_orders(&self) -> Option<Orders> {
        let mut orders = self.orders.borrow_mut();
        orders.has_changed().unwrap_or(true).then(|| orders.borrow_and_update().clone())
    }

    /// Waits until [`Self::new_orders`] has something.
    pub(crate) fn orders_change(&self) -> impl Future<Output = ()> + use<> {
        let mut orders = self.orders.borrow().clone();
        async move { drop(orders.changed().await) }
    }

    /// The generation that this worker's work began in.
    pub(crate) fn generation(&self) -> Generation {
        self.generation.get()
    }

    pub(crate) fn enter(&self, generation: Generation) {
        self.generation.set(generation);
    }

    pub(crate) fn report_done(&self, lease: LeaseId, score: Option<&MetricState>) {
        let done = Done { lease: lease.0, metrics_json: score.map(to_json).unwrap_or_default() };
        // The other end is gone only once the job has ended.
        let _ = self.reports.send((self.generation(), done));
    }

    pub(crate) fn note_progress(&self) {
        self.activity.progress.fetch_add(1, Relaxed);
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
    orders: watch::Sender<Orders>,
    reports: mpsc::UnboundedReceiver<(Generation, Done)>,
    activity: Arc<Activity>,
}

pub(crate) fn channel() -> (Control, Heartbeat) {
    let none =
        Orders { ended: false, generation: Generation(0), server_addrs: vec![], leases: vec![] };
    let (orders, orders_out) = watch::channel(none);
    let (reports_in, reports) = mpsc::unbounded_channel();
    let activity = Arc::<Activity>::default();
    let control = Control {
        orders: orders_out.into(),
        reports: reports_in,
        generation: Generation(0).into(),
        activity: activity.clone(),
    };
    (control, Heartbeat { orders, reports, activity })
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.orders.send_modify(|orders| orders.ended = true);
    }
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

    /// The job's data, once the master has indexed it, or `None` if the job has ended.
    pub(crate) async fn data(&self) -> Result<Option<JobData>> {
        loop {
            match self.describe(true).await? {
                answer if answer.job_ended => return Ok(None),
                answer if answer.data_json.is_empty() => {}
                answer => return from_json(&answer.data_json).map(Some).map_err(garbled),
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
        let brief = Self { peer: self.peer.with_patience(Duration::from_secs(1)), ..*self };
        if let Err(error) = brief.report(generation, Outcome::Failure(failure)).await {
            tracing::warn!("the failure was not reported: {error}");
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

    /// Joins, and keeps `heartbeat` going until the job ends.
    pub(crate) async fn attend(&self, spec: &ModelSpec, mut heartbeat: Heartbeat) -> Result<()> {
        let Heartbeat { orders, reports, activity } = &mut heartbeat;
        let reporting = async {
            while let Some((generation, done)) = reports.recv().await {
                self.report(generation, Outcome::Done(done)).await?;
            }
            Ok(())
        };
        tokio::select! {
            outcome = self.watch(spec, orders, activity) => outcome,
            outcome = reporting => outcome,
        }
    }

    async fn watch(
        &self,
        spec: &ModelSpec,
        orders: &watch::Sender<Orders>,
        activity: &Activity,
    ) -> Result<()> {
        let join = &proto::JoinRequest { worker: Some(self.worker), spec_json: to_json(spec) };
        loop {
            let attempt = |mut client: MasterClient| async move { client.join(join.clone()).await };
            self.peer.call(DEADLINE, attempt).await?;
            tracing::info!("joined the job");
            let mut revision = 0;
            loop {
                let (progress, waiting) =
                    (activity.progress.load(Relaxed), activity.waiting.load(Relaxed));
                let request =
                    proto::WatchRequest { worker: Some(self.worker), revision, progress, waiting };
                let attempt = |mut client: MasterClient| async move { client.watch(request).await };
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
                    tracing::debug!(?leases, "new orders");
                    let (generation, server_addrs) =
                        (Generation(answer.generation), answer.server_addrs);
                    orders.send_replace(Orders { ended: false, generation, server_addrs, leases });
                }
            }
        }
    }
}

fn garbled(status: tonic::Status) -> Error {
    Error::failed(format!("the master's answer is garbled: {}", status.message()))
}
