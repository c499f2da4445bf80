//! The master's gRPC service.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::{Error, ErrorKind, LeaseId, Role, Task, WorkerId, printable};
use gradhive_model::internal::{MetricState, ModelSpec};
use gradhive_rpc::proto::master_server::Master;
use gradhive_rpc::proto::report_request::{Done, Failure, Leave, Outcome};
use gradhive_rpc::{from_json, proto, to_json};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use crate::job::{Departure, Job, State};
use crate::roster::{Seat, Seating};
use crate::scheduler::{Beat, Identity, Stranger};
use crate::{operations, reach};

/// The longest that a call is held. A worker's next one is its heartbeat.
const HOLD: Duration = Duration::from_millis(500);

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct Service(pub Arc<Job>);

fn identity(worker: Option<proto::Worker>) -> Result<Identity, Status> {
    let worker = worker.ok_or_else(|| Status::invalid_argument("the call names no worker"))?;
    Ok(Identity { id: WorkerId(worker.id), incarnation: worker.incarnation })
}

/// A process on this machine keeps its unspecified host, for which workers use the master's.
fn reachable(addr: &str, caller: Option<SocketAddr>) -> Result<String, Status> {
    let mut addr: SocketAddr =
        addr.parse().map_err(|_| Status::invalid_argument("the address is not ip:port"))?;
    if let Some(caller) =
        caller.filter(|caller| addr.ip().is_unspecified() && !caller.ip().is_loopback())
    {
        addr.set_ip(caller.ip());
    }
    Ok(addr.to_string())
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
        let proto::RegisterServerRequest { id, addr, state } = request.into_inner();
        let server =
            state.ok_or_else(|| Status::invalid_argument("the call describes no server"))?;
        let addr = reachable(&addr, caller)?;
        let (job, seat) =
            (&self.0, Seat { addr, incarnation: server.incarnation, pid: server.pid });
        let (seating, job_ended) = job.update(|state| {
            let count = state.server_places();
            if id >= count {
                return Err(Status::out_of_range(format!(
                    "--ps-id is {id}, but the job has {count} servers, numbered from 0"
                )));
            }
            // Servers in --ps-addrs are known by their answers at those addresses.
            let seating = job
                .order
                .ps_addrs
                .is_empty()
                .then(|| state.roster.offer(id, seat, server.leaving, Instant::now()));
            Ok((seating, state.ended))
        })?;
        if seating == Some(Seating::Replaced) {
            job.report_server(
                id,
                Departure::unasked(format!(
                    "ps {id} stopped answering, and another took its place"
                )),
            );
        }
        let job_ended = job_ended || seating == Some(Seating::Dismissed);
        Ok(Response::new(proto::RegisterServerResponse {
            job_ended,
            taken: seating == Some(Seating::Taken),
        }))
    }

    async fn describe(
        &self,
        request: Request<proto::DescribeRequest>,
    ) -> Answer<proto::DescribeResponse> {
        let wants_data = request.into_inner().wait_for_data;
        let ready = |state: &State| {
            (!wants_data || state.ended || state.description.is_some()).then_some(())
        };
        let _ = timeout(HOLD, self.0.until(ready)).await;
        let (job_ended, description) =
            self.0.read(|state| (state.ended, state.description.clone()));
        let (data_json, digest) = description.filter(|_| wants_data).unwrap_or_default();
        Ok(Response::new(proto::DescribeResponse {
            job_ended,
            settings_json: to_json(self.0.settings()),
            data_json,
            digest,
        }))
    }

    async fn join(&self, request: Request<proto::JoinRequest>) -> Answer<proto::JoinResponse> {
        let (job, caller) = (&self.0, request.remote_addr());
        let request = request.into_inner();
        let (worker, spec) =
            (identity(request.worker)?, from_json::<ModelSpec>(&request.spec_json)?);
        spec.check().map_err(|error| Status::invalid_argument(error.message))?;
        let replica = job
            .settings()
            .is_allreduce()
            .then(|| reachable(&request.replica_addr, caller))
            .transpose()?;
        let replica =
            replica.map(|addr| Seat { addr, incarnation: worker.incarnation, pid: request.pid });
        // A worker of an earlier master may call before this one has its data.
        let described = timeout(HOLD, job.until(|state| Some(state.description.as_ref()?.1))).await;
        if described.map_err(|_| Status::unavailable("it is reading the data"))? != request.digest {
            return Err(Status::out_of_range(
                "the job has changed since this worker started; start it again",
            ));
        }
        let code = (!request.code_json.is_empty()).then(|| from_json(&request.code_json));
        crate::code::admit(job, code.transpose()?.unwrap_or_default())
            .map_err(|error| Status::out_of_range(error.message))?;
        let line = replica.as_ref().map(|seat| reach::Line::new(job, seat)).transpose();
        let line = line.map_err(|error| Status::invalid_argument(error.message))?;
        // One that can't be reached would hold up all the others.
        if let Some(line) = &line {
            line.ping().await.map_err(|error| {
                Status::unavailable(format!(
                    "it can't call this worker ({error}); give it --host or --advertise-addr"
                ))
            })?;
        }
        let is_restart = job.update(|state| {
            if **state.spec.get_or_insert_with(|| Arc::new(spec.clone())) != spec {
                return Err(Status::out_of_range(
                    "this worker's model is not the others'; run one program on all",
                ));
            }
            Ok(state.scheduler.leases(worker) == Err(Stranger::Replaced))
        })?;
        if is_restart {
            job.lose_worker(
                worker.id,
                Departure::unasked(format!("worker {} was restarted", worker.id)),
            );
        }
        job.update(|state| {
            state.scheduler.join(worker, Instant::now());
            state.untold.insert(worker.id);
            state.callers.insert(
                worker.id,
                (caller.map(|addr| addr.to_string()).unwrap_or_default(), request.pid),
            );
            state.replicas.extend(replica.clone().map(|seat| (worker.id, seat)));
            state.mourned.remove(&Role::Worker(worker.id.0));
            state.last_crash = None;
        });
        if let Some((seat, line)) = replica.zip(line) {
            tokio::spawn(reach::watch(job.clone(), worker.id, seat, line));
        }
        tracing::info!("worker {} joined", worker.id);
        Ok(Response::new(proto::JoinResponse {}))
    }

    async fn watch(&self, request: Request<proto::WatchRequest>) -> Answer<proto::WatchResponse> {
        let request = request.into_inner();
        let proto::WatchRequest { worker, revision, progress, waiting, pace_us, times, .. } =
            request;
        let (job, worker) = (&self.0, identity(worker)?);
        let beat =
            Beat { progress, waiting, pace: Duration::from_micros(pace_us.min(u32::MAX.into())) };
        job.update(|state| {
            state.scheduler.hear(worker, beat, Instant::now()).map_err(refusal)?;
            state.timesheet.note(worker, times);
            job.monitor.tracker.lock().hear_worker(&request, state.is_training(), Instant::now());
            Ok::<_, Status>(())
        })?;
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
                generation: state.serving.as_ref().map_or(0, |(generation, _)| generation.0),
                server_addrs: state
                    .serving
                    .iter()
                    .filter(|_| !leases.is_empty())
                    .flat_map(|(_, addrs)| addrs.clone())
                    .collect(),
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
        let (is_member, is_current) = self.0.read(|state| {
            let serving = state.serving.as_ref().map(|(generation, _)| generation.0);
            (state.scheduler.leases(worker).is_ok(), serving == Some(request.generation))
        });
        match request
            .outcome
            .ok_or_else(|| Status::invalid_argument("the report has no outcome"))?
        {
            Outcome::Done(done) if is_current => self.complete(worker, &done)?,
            // A worker that was given up on may fail for that very reason.
            Outcome::Failure(failure) if request.generation == 0 || (is_current && is_member) => {
                self.fail(worker, request.generation == 0, &failure);
            }
            Outcome::Leave(Leave { cause, preempted }) if is_member => {
                let cause = match preempted {
                    true => format!("worker {} was {}", worker.id, printable(&cause)),
                    false => format!("worker {} left: {}", worker.id, printable(&cause)),
                };
                // No minibatch is to blame for a network.
                self.0.update(|state| state.scheduler.leave(worker.id, Instant::now()));
                self.0.report_worker(
                    worker.id,
                    Departure { preempted, ..Departure::unasked(cause) },
                    Vec::new(),
                );
            }
            _ => tracing::debug!("dropped a stale report of worker {}", worker.id),
        }
        Ok(Response::new(proto::ReportResponse {}))
    }

    async fn progress(
        &self,
        _: Request<proto::ProgressRequest>,
    ) -> Answer<proto::ProgressResponse> {
        Ok(Response::new(operations::progress(&self.0)))
    }

    async fn details(
        &self,
        request: Request<proto::DetailsRequest>,
    ) -> Answer<proto::DetailsResponse> {
        let details = crate::monitor::details(&self.0, request.into_inner().history);
        Ok(Response::new(proto::DetailsResponse { details_json: to_json(&details) }))
    }

    async fn scale(&self, request: Request<proto::ScaleRequest>) -> Answer<proto::ScaleResponse> {
        let notes =
            operations::scale(&self.0, request.into_inner()).map_err(|error| match error.kind {
                ErrorKind::Input => Status::out_of_range(error.message),
                _ => Status::internal(error.message),
            })?;
        Ok(Response::new(proto::ScaleResponse { notes }))
    }

    async fn stop(&self, request: Request<proto::StopRequest>) -> Answer<proto::StopResponse> {
        let signal = u8::try_from(request.into_inner().signal)
            .ok()
            .filter(|signal| (1..64).contains(signal));
        self.0.stop(Error::stopped(signal));
        Ok(Response::new(proto::StopResponse {}))
    }
}

impl Service {
    fn complete(&self, worker: Identity, done: &Done) -> Result<(), Status> {
        let score = (!done.metrics_json.is_empty())
            .then(|| from_json::<MetricState>(&done.metrics_json))
            .transpose()?;
        self.0.update(|state| {
            let Ok((_, held)) = state.scheduler.leases(worker) else { return Ok(()) };
            state.timesheet.note(worker, done.times);
            let task =
                held.iter().find(|lease| lease.id.0 == done.lease).map(|lease| lease.task.clone());
            if let Some(Task::Conclude { .. }) = task {
                state.scores.add(0..1, score.unwrap_or_default());
            } else if let Some(Task::Compare { .. }) = task {
                state.reshapings = from_json(&done.reshapings_json)?;
            } else if let Some(Task::Evaluate { minibatches, .. }) = task {
                let score = score
                    .ok_or_else(|| Status::invalid_argument("the evaluation has no result"))?;
                if let Some(Err(error)) = state
                    .predictions
                    .as_ref()
                    .map(|all| all.put(minibatches.clone(), &done.outputs))
                {
                    state.failure.get_or_insert(error);
                    return Ok(());
                }
                state.scores.add(minibatches, score);
            }
            state.scheduler.complete(worker, LeaseId(done.lease), Instant::now());
            Ok(())
        })
    }

    fn fail(&self, worker: Identity, while_starting: bool, failure: &Failure) {
        let message = printable(&failure.message);
        let job_has_begun = self.0.update(|state| {
            if state.scheduler.leases(worker).is_ok() {
                state.untold.remove(&worker.id);
                state.scheduler.leave(worker.id, Instant::now());
            }
            state.progress.started
        });
        let worker = worker.id;
        // Others have built the model, so the fault is this worker's alone.
        if while_starting && job_has_begun {
            return self.0.tell(format!("worker {worker} could not start: {message}"));
        }
        self.0.fail(match failure.bad_input {
            true => Error::input(message),
            false => Error::failed(message).within(format!("worker {worker}")),
        });
    }
}
