//! The master's gRPC service. It turns each call into an event, and answers from the coordinator's state.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_control::{
    Action, Activity, Applicant, Event, Heartbeat, Identity, Instance, Refusal, TaskResult,
};
use gradhive_core::{Error, Generation, Holder, LeaseId, MinibatchId, Role, Task, WorkerId};
use gradhive_launch::LoadedCode;
use gradhive_model::spec::ModelSpec;
use gradhive_rpc::proto::master_server;
use gradhive_rpc::proto::report_request::done;
use gradhive_rpc::proto::report_request::{Done, Failure, Leave, Outcome};
use gradhive_rpc::{Wire, proto, to_json};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use crate::master::Master;
use crate::{calls, status};

/// The longest that a call is held. A worker's next one is its heartbeat.
const HOLD: Duration = Duration::from_millis(500);

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct Service {
    master: Arc<Master>,
    /// The workers that have been told that the job has ended.
    notified: watch::Sender<BTreeSet<WorkerId>>,
}

fn identity(worker: Option<proto::Worker>) -> Result<Identity, Status> {
    let worker = worker.ok_or_else(|| Status::invalid_argument("the call names no worker"))?;
    Ok(Identity { id: WorkerId(worker.id), incarnation: worker.incarnation })
}

/// The caller's address, unless it is on this machine.
fn other_machine<T>(request: &Request<T>) -> Option<IpAddr> {
    let own = request.local_addr().map(|addr| addr.ip().to_canonical());
    request
        .remote_addr()
        .map(|addr| addr.ip().to_canonical())
        .filter(|&ip| !ip.is_loopback() && Some(ip) != own)
}

/// A process on this machine keeps its unspecified host, for which workers use the master's.
fn reachable(addr: &str, machine: Option<IpAddr>) -> Result<String, Status> {
    let mut addr: SocketAddr =
        addr.parse().map_err(|_| Status::invalid_argument("the address is not ip:port"))?;
    if let Some(ip) = machine.filter(|_| addr.ip().is_unspecified()) {
        addr.set_ip(ip);
    }
    Ok(addr.to_string())
}

fn refused(refusal: Refusal) -> Status {
    match refusal {
        Refusal::UnknownWorker => Status::not_found("this worker must join again"),
        Refusal::ReplacedWorker | Refusal::Taken => {
            Status::already_exists("another process has joined with this --worker-id")
        }
        Refusal::NotReady => Status::unavailable("it is reading the data"),
        Refusal::Dismissed => Status::unavailable("this worker has left the job"),
        Refusal::Invalid(error) => Status::out_of_range(error.message),
    }
}

#[tonic::async_trait]
impl master_server::Master for Service {
    async fn register_server(
        &self,
        request: Request<proto::RegisterServerRequest>,
    ) -> Answer<proto::RegisterServerResponse> {
        let machine = other_machine(&request);
        let proto::RegisterServerRequest { id, addr, state } = request.into_inner();
        let proto::ServerState { incarnation, pid, leaving, .. } =
            state.ok_or_else(|| Status::invalid_argument("the call describes no server"))?;
        let instance = Instance { addr: reachable(&addr, machine)?, incarnation, pid };
        let refusal = self.master.handle(Event::ServerRegistered { id, instance, leaving }).err();
        if let Some(invalid @ Refusal::Invalid(_)) = refusal {
            return Err(refused(invalid));
        }
        Ok(Response::new(proto::RegisterServerResponse {
            job_ended: self.master.has_ended() || refusal == Some(Refusal::Dismissed),
            taken: refusal == Some(Refusal::Taken),
        }))
    }

    async fn describe(
        &self,
        request: Request<proto::DescribeRequest>,
    ) -> Answer<proto::DescribeResponse> {
        let (master, wants_data) = (&self.master, request.into_inner().wait_for_data);
        if wants_data {
            let mut description = master.description.subscribe();
            self.hold(async { drop(description.wait_for(Option::is_some).await) }).await;
        }
        let description = master.description.borrow().clone().filter(|_| wants_data);
        let (data_json, digest) = description.unwrap_or_default();
        let (job_ended, settings_json) = (master.has_ended(), to_json(master.settings()));
        Ok(Response::new(proto::DescribeResponse { job_ended, settings_json, data_json, digest }))
    }

    async fn join(&self, request: Request<proto::JoinRequest>) -> Answer<proto::JoinResponse> {
        let (caller, machine) = (request.remote_addr(), other_machine(&request));
        let request = request.into_inner();
        let (identity, spec) = (identity(request.worker)?, ModelSpec::from_wire(request.spec)?);
        spec.check().map_err(|error| Status::invalid_argument(error.message))?;
        let code = request.code.map(LoadedCode::from_wire);
        let LoadedCode { code, places: code_places } = code.transpose()?.unwrap_or_default();
        let mut replica_addr = None;
        if self.master.settings().is_allreduce() {
            let addr = replica_addr.insert(reachable(&request.replica_addr, machine)?);
            self.check_replica(identity, addr).await?;
        }
        let addr = caller.map(|addr| addr.to_string()).unwrap_or_default();
        let proto::JoinRequest { pid, digest, .. } = request;
        let proto::Processor { gpu, kind, why_no_gpu } = request.processor.unwrap_or_default();
        let processor = gradhive_control::Processor { gpu, kind, why_no_gpu };
        let applicant = Applicant {
            identity,
            addr,
            pid,
            replica_addr,
            spec,
            digest,
            code,
            code_places,
            processor,
        };
        self.master.handle(Event::WorkerJoined(applicant.into())).map_err(refused)?;
        Ok(Response::new(proto::JoinResponse {}))
    }

    async fn watch(&self, request: Request<proto::WatchRequest>) -> Answer<proto::WatchResponse> {
        let (master, request) = (&self.master, request.into_inner());
        let worker = identity(request.worker)?;
        let waker = master.waker(worker.id);
        // Made before the heartbeat is handled, so that no change after it is missed.
        let changed = waker.notified();
        let beat = Heartbeat {
            progress: request.progress,
            waiting: request.waiting,
            pace: Duration::from_micros(request.pace_us.min(u32::MAX.into())),
            unreachable: request.unreachable_servers.clone(),
        };
        master.handle(Event::Heartbeat(worker, beat)).map_err(refused)?;
        master.step_times.lock().note(worker, request.times);
        let is_up_to_date = master.read(|coordinator| {
            let Ok(assignment) = coordinator.assignment(worker) else { return false };
            let is_training = coordinator.progress().activity == Activity::Training;
            master.monitor.tracker.lock().hear_worker(&request, is_training, Instant::now());
            assignment.revision == request.revision
        });
        if is_up_to_date {
            self.hold(changed).await;
        }
        let job_ended = master.has_ended();
        if job_ended {
            self.notified.send_modify(|workers| _ = workers.insert(worker.id));
        }
        master.read(|coordinator| {
            let assignment = coordinator.assignment(worker).map_err(refused)?;
            Ok(Response::new(proto::WatchResponse {
                job_ended,
                revision: assignment.revision,
                generation: assignment.generation().0,
                placement: assignment
                    .placement
                    .filter(|_| !assignment.leases.is_empty())
                    .map(Into::into),
                leases: assignment.leases.iter().cloned().map(Into::into).collect(),
            }))
        })
    }

    async fn minibatch(&self, request: Request<proto::MinibatchRequest>) -> Answer<proto::Records> {
        let proto::MinibatchRequest { generation, minibatch } = request.into_inner();
        // In another generation the same minibatch may have other records.
        let is_current = self
            .master
            .read(|coordinator| coordinator.generation() == Some(Generation(generation)));
        let stream = self.master.stream.get().filter(|_| is_current);
        let records = stream.and_then(|own| own.held.minibatch(MinibatchId(minibatch)));
        let records = records.ok_or_else(|| Status::failed_precondition("that lease has ended"))?;
        Ok(Response::new(records.to_wire()))
    }

    async fn report(
        &self,
        request: Request<proto::ReportRequest>,
    ) -> Answer<proto::ReportResponse> {
        let request = request.into_inner();
        let (worker, generation) = (identity(request.worker)?, Generation(request.generation));
        let outcome =
            request.outcome.ok_or_else(|| Status::invalid_argument("the report has no outcome"));
        let event = match outcome? {
            Outcome::Done(done) => self.task_done(worker, generation, done)?,
            Outcome::Failure(Failure { message, bad_input }) => {
                let error = if bad_input { Error::input(message) } else { Error::failed(message) };
                Event::WorkerFailed { worker, generation, error }
            }
            Outcome::Leave(Leave { cause, preempted }) => {
                Event::WorkerLeft { worker, cause, preempted }
            }
        };
        self.master.handle(event).map_err(refused)?;
        Ok(Response::new(proto::ReportResponse {}))
    }

    async fn progress(
        &self,
        _: Request<proto::ProgressRequest>,
    ) -> Answer<proto::ProgressResponse> {
        Ok(Response::new(status::progress(&self.master)))
    }

    async fn details(
        &self,
        request: Request<proto::DetailsRequest>,
    ) -> Answer<proto::DetailsResponse> {
        let details = status::details(&self.master, request.into_inner().history);
        Ok(Response::new(proto::DetailsResponse { details: details.to_wire() }))
    }

    async fn review(
        &self,
        request: Request<proto::ReviewRequest>,
    ) -> Answer<proto::ReviewResponse> {
        let proto::ReviewRequest { seen_until, stop_at } = request.into_inner();
        self.master.notify(Event::Reviewed(gradhive_control::Review { seen_until, stop_at }));
        let awaited = self.master.read(|coordinator| coordinator.awaited_evaluation().cloned());
        Ok(Response::new(proto::ReviewResponse { awaited: awaited.to_wire() }))
    }

    async fn scale(&self, request: Request<proto::ScaleRequest>) -> Answer<proto::ScaleResponse> {
        let (proto::ScaleRequest { workers, servers }, mut notes) =
            (request.into_inner(), Vec::new());
        let keep_notes = |action: &Action| {
            if let Action::Tell(_, note) = action {
                notes.push(note.clone());
            }
        };
        self.master
            .handle_watching(Event::Scale { workers, servers }, keep_notes)
            .map_err(refused)?;
        // The user is told that the job is scaling only once a master that takes over would know it too.
        self.master.flush_store().await.map_err(|error| Status::internal(error.message))?;
        Ok(Response::new(proto::ScaleResponse { notes }))
    }

    async fn stop(&self, request: Request<proto::StopRequest>) -> Answer<proto::StopResponse> {
        let signal = u8::try_from(request.into_inner().signal).ok();
        self.master
            .notify(Event::Stop(Error::stopped(signal.filter(|signal| (1..64).contains(signal)))));
        Ok(Response::new(proto::StopResponse {}))
    }
}

impl Service {
    pub(crate) fn new(master: Arc<Master>) -> Self {
        Self { master, notified: watch::Sender::default() }
    }

    /// Waits until every worker has been told that the job has ended.
    pub(crate) async fn all_workers_know_of_end(&self) {
        let workers = self.master.read(|coordinator| BTreeSet::from_iter(coordinator.workers()));
        let _ = self.notified.subscribe().wait_for(|notified| notified.is_superset(&workers)).await;
    }

    /// Holds a call for a moment, unless there is `news` sooner or the job ends.
    async fn hold(&self, news: impl Future<Output = ()>) {
        tokio::select! {
            _ = timeout(HOLD, news) => {}
            () = self.master.ends() => {}
        }
    }

    /// Refuses a worker whose copy of the model can't be reached, since it would hold up all the others.
    async fn check_replica(&self, worker: Identity, addr: &str) -> Result<(), Status> {
        let holder = Holder { role: Role::Worker(worker.id.0), addr: addr.to_owned() };
        let peer = calls::connect_to_ping(&holder, &self.master.token);
        let peer = peer.map_err(|error| Status::invalid_argument(error.message))?;
        let why = match calls::ping(&peer, proto::PingRequest::default()).await {
            Ok(state) if state.incarnation == worker.incarnation => return Ok(()),
            Ok(_) => format!("another process answers at {addr}"),
            Err(error) => error.message,
        };
        Err(Status::unavailable(format!(
            "it can't call this worker ({why}); give it --host or --advertise-addr"
        )))
    }

    /// The event for a worker's report. Any predictions in it are written first.
    fn task_done(
        &self,
        worker: Identity,
        generation: Generation,
        done: Done,
    ) -> Result<Event, Status> {
        let lease = LeaseId(done.lease);
        let task = self.master.read(|coordinator| {
            let assignment =
                coordinator.assignment(worker).ok().filter(|own| own.generation() == generation)?;
            self.master.step_times.lock().note(worker, done.times);
            assignment.leases.iter().find(|held| held.id == lease).map(|held| held.task.clone())
        });
        if let (Some(predictions), Some(Task::Evaluate { minibatches, .. })) =
            (self.master.predictions.get(), task)
            && let Err(error) =
                tokio::task::block_in_place(|| predictions.put(minibatches, &done.outputs))
        {
            return Ok(Event::Fail(error));
        }
        let result = match done.result {
            None => TaskResult::None,
            Some(done::Result::Metrics(sums)) => {
                TaskResult::Scores(Box::new(Wire::from_wire(sums)?))
            }
            Some(done::Result::Reshapings(all)) => {
                TaskResult::Reshapings(Wire::from_wire(all.tensors)?)
            }
        };
        Ok(Event::TaskDone { worker, generation, lease, result })
    }
}
