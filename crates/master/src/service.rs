//! The master's gRPC service.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::{Error, LeaseId, Task, WorkerId};
use gradhive_model::internal::{MetricState, ModelSpec};
use gradhive_rpc::proto::master_server::Master;
use gradhive_rpc::proto::report_request::{Done, Failure, Outcome};
use gradhive_rpc::{from_json, proto, to_json};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use crate::job::{Job, State};
use crate::scheduler::{Identity, Stranger};

/// The longest that a call is held. A worker's next one is its heartbeat.
const HOLD: Duration = Duration::from_millis(500);
const MAX_FAILURE_CHARS: usize = 2000;

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct Service(pub Arc<Job>);

fn identity(worker: Option<proto::Worker>) -> Result<Identity, Status> {
    let worker = worker.ok_or_else(|| Status::invalid_argument("the call names no worker"))?;
    Ok(Identity { id: WorkerId(worker.id), incarnation: worker.incarnation })
}

fn refusal(stranger: Stranger) -> Status {
    match stranger {
        Stranger::Unknown => Status::not_found("this worker must join again"),
        Stranger::Replaced => {
            Status::already_exists("another process has joined with this --worker-id")
        }
    }
}

#[tonic::async_trait]
impl Master for Service {
    async fn register_server(
        &self,
        request: Request<proto::RegisterServerRequest>,
    ) -> Answer<proto::RegisterServerResponse> {
        let caller = request.remote_addr();
        let proto::RegisterServerRequest { id, addr } = request.into_inner();
        let mut addr: SocketAddr =
            addr.parse().map_err(|_| Status::invalid_argument("the address is not ip:port"))?;
        // A server on this machine keeps its unspecified host, for which workers use the master's.
        if let Some(caller) =
            caller.filter(|caller| addr.ip().is_unspecified() && !caller.ip().is_loopback())
        {
            addr.set_ip(caller.ip());
        }
        self.0.update(|state| {
            let count = state.server_addrs.len();
            let known = state.server_addrs.get_mut(id as usize).ok_or_else(|| {
                Status::out_of_range(format!(
                    "--ps-id is {id}, but the job has {count} servers, numbered from 0"
                ))
            })?;
            let named_by_flag = !self.0.order.ps_addrs.is_empty();
            if *known.get_or_insert(addr.to_string()) != addr.to_string() && !named_by_flag {
                return Err(Status::out_of_range(format!(
                    "the job already has a server with --ps-id {id}"
                )));
            }
            Ok(Response::new(proto::RegisterServerResponse { job_ended: state.ended }))
        })
    }

    async fn describe(
        &self,
        request: Request<proto::DescribeRequest>,
    ) -> Answer<proto::DescribeResponse> {
        let wants_data = request.into_inner().wait_for_data;
        let ready =
            |state: &State| (!wants_data || state.ended || state.data_json.is_some()).then_some(());
        let _ = timeout(HOLD, self.0.until(ready)).await;
        Ok(Response::new(self.0.read(|state| proto::DescribeResponse {
            job_ended: state.ended,
            settings_json: to_json(self.0.settings()),
            data_json: state.data_json.clone().filter(|_| wants_data).unwrap_or_default(),
        })))
    }

    async fn join(&self, request: Request<proto::JoinRequest>) -> Answer<proto::JoinResponse> {
        let request = request.into_inner();
        let (worker, spec) =
            (identity(request.worker)?, from_json::<ModelSpec>(&request.spec_json)?);
        spec.check().map_err(|error| Status::invalid_argument(error.message))?;
        self.0.update(|state| {
            if **state.spec.get_or_insert_with(|| Arc::new(spec.clone())) != spec {
                return Err(Status::out_of_range(
                    "this worker's model is not the others'; run one program on all",
                ));
            }
            state.scheduler.join(worker, Instant::now());
            state.untold.insert(worker.id);
            Ok(())
        })?;
        tracing::info!("worker {} joined", worker.id);
        Ok(Response::new(proto::JoinResponse {}))
    }

    async fn watch(&self, request: Request<proto::WatchRequest>) -> Answer<proto::WatchResponse> {
        let proto::WatchRequest { worker, revision, progress, waiting } = request.into_inner();
        let (job, worker) = (&self.0, identity(worker)?);
        job.update(|state| state.scheduler.hear(worker, progress, waiting, Instant::now()))
            .map_err(refusal)?;
        let has_news = |state: &State| {
            let unchanged =
                state.scheduler.leases(worker).is_ok_and(|(current, _)| current == revision);
            (state.ended || !unchanged).then_some(())
        };
        let _ = timeout(HOLD, job.until_for(worker.id, has_news)).await;
        job.update(|state| {
            if state.ended {
                state.untold.remove(&worker.id);
            }
            let (revision, leases) = state.scheduler.leases(worker).map_err(refusal)?;
            Ok(Response::new(proto::WatchResponse {
                job_ended: state.ended,
                revision,
                generation: job.generation.0,
                server_addrs: if leases.is_empty() {
                    Vec::new()
                } else {
                    state.loaded_addrs.clone()
                },
                leases: leases.iter().cloned().map(Into::into).collect(),
            }))
        })
    }

    async fn report(
        &self,
        request: Request<proto::ReportRequest>,
    ) -> Answer<proto::ReportResponse> {
        let request = request.into_inner();
        let worker = identity(request.worker)?;
        let is_current = request.generation == self.0.generation.0;
        match request
            .outcome
            .ok_or_else(|| Status::invalid_argument("the report has no outcome"))?
        {
            Outcome::Done(done) if is_current => self.complete(worker, &done)?,
            // A worker that was given up on may fail for that very reason.
            Outcome::Failure(failure)
                if request.generation == 0
                    || (is_current && self.0.read(|s| s.scheduler.leases(worker).is_ok())) =>
            {
                self.fail(worker, request.generation == 0, &failure);
            }
            _ => tracing::info!("dropped a stale report of worker {}", worker.id),
        }
        Ok(Response::new(proto::ReportResponse {}))
    }

    async fn progress(
        &self,
        _: Request<proto::ProgressRequest>,
    ) -> Answer<proto::ProgressResponse> {
        Ok(Response::new(self.0.read(|state| state.progress.clone())))
    }
}

impl Service {
    fn complete(&self, worker: Identity, done: &Done) -> Result<(), Status> {
        let score = (!done.metrics_json.is_empty())
            .then(|| from_json::<MetricState>(&done.metrics_json))
            .transpose()?;
        self.0.update(|state| {
            let held = state.scheduler.leases(worker).map_or(&[][..], |(_, leases)| leases);
            let task =
                held.iter().find(|lease| lease.id.0 == done.lease).map(|lease| lease.task.clone());
            if let Some(Task::Evaluate { minibatches, .. }) = task {
                let score = score
                    .ok_or_else(|| Status::invalid_argument("the evaluation has no result"))?;
                state.scores.add(minibatches, score);
            }
            state.scheduler.complete(worker, LeaseId(done.lease), Instant::now());
            Ok(())
        })
    }

    fn fail(&self, worker: Identity, while_starting: bool, failure: &Failure) {
        let printable = |c: char| if c.is_control() && c != '\n' { ' ' } else { c };
        let message: String =
            failure.message.chars().take(MAX_FAILURE_CHARS).map(printable).collect();
        let job_has_begun = self.0.update(|state| {
            if state.scheduler.leases(worker).is_ok() {
                state.untold.remove(&worker.id);
                state.scheduler.leave(worker.id, Instant::now());
            }
            !state.loaded_addrs.is_empty()
        });
        let worker = worker.id;
        // Others have built the model, so the fault is this worker's alone.
        if while_starting && job_has_begun {
            return self
                .0
                .tell(format!("worker {worker} could not start: {message}"))
                .unwrap_or_else(|e| self.0.fail(e));
        }
        self.0.fail(match failure.bad_input {
            true => Error::input(message),
            false => Error::failed(message).within(format!("worker {worker}")),
        });
    }
}
