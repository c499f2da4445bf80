//! Carries out the coordinator's actions, and brings their outcomes back to it as events.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gradhive_control::{Action, Answer, Bulk, Event, Ping, PingAnswer, Request, RequestId};
use gradhive_core::{Error, Generation, Holder, Placement, Result, Role};
use gradhive_data::JobData;
use gradhive_rpc::{Peer, ServerClient, Servers, proto};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::master::{ExitOnPanic, Master, Queued};
use crate::{calls, describe, export, indexing};

const TICK: Duration = Duration::from_millis(50);
/// Between checks that no other master has taken over, where a check costs next to nothing.
const LEASE_CHECK: Duration = Duration::from_millis(100);

/// Tells the coordinator that time passes, for as long as the process lives.
pub(crate) async fn keep_ticking(master: Arc<Master>) {
    loop {
        master.notify(Event::Tick);
        let warning = master.monitor.event_files.take_warning();
        warning.into_iter().for_each(|warning| master.tell(warning));
        tokio::time::sleep(TICK).await;
    }
}

/// Ends the job if another master takes over. It has a thread of its own, since storage may be slow.
pub(crate) fn keep_checking_lease(master: Arc<Master>) {
    std::thread::spawn(move || {
        while !master.has_ended() {
            std::thread::sleep(master.lease.check_interval().max(LEASE_CHECK));
            if let Err(error) = master.lease.confirm() {
                return master.fail(error);
            }
        }
    });
}

/// Begins each action in turn. None of them is waited for here.
pub(crate) async fn carry_out(master: Arc<Master>, mut queue: mpsc::UnboundedReceiver<Queued>) {
    let (data, under_way, connections, ping_connections) = Default::default();
    let mut executor = Executor {
        master,
        data,
        under_way,
        connections,
        ping_connections,
        generation: Generation(0),
    };
    let _guard = ExitOnPanic;
    while let Some(queued) = queue.recv().await {
        match queued {
            Queued::Action(action) => executor.begin(action),
            Queued::Barrier(waiter) => drop(waiter.send(())),
        }
    }
}

struct Executor {
    master: Arc<Master>,
    /// The job's data, once it has been read.
    data: Arc<OnceLock<JobData>>,
    /// The tasks of requests that may still be cancelled.
    under_way: BTreeMap<RequestId, AbortHandle>,
    /// Connections to holders. They are made anew in each `generation`.
    connections: BTreeMap<Holder, Peer<ServerClient>>,
    generation: Generation,
    /// Connections for pings. One is kept only if its last ping was answered.
    ping_connections: Arc<Mutex<BTreeMap<Role, Peer<ServerClient>>>>,
}

impl Executor {
    fn begin(&mut self, action: Action) {
        match action {
            Action::Send(id, request) => {
                let (master, answer) = (self.master.clone(), self.start(request));
                let task = tokio::spawn(async move {
                    let _guard = ExitOnPanic;
                    master.notify(Event::Answered(id, answer.await));
                });
                self.under_way.retain(|_, task| !task.is_finished());
                self.under_way.insert(id, task.abort_handle());
            }
            Action::Cancel(number) => {
                let parts =
                    RequestId { number, part: 0 }..RequestId { number: number + 1, part: 0 };
                self.under_way.range(parts).for_each(|(_, task)| task.abort());
            }
            Action::Ping(ping) => drop(tokio::spawn(self.ping(ping))),
            Action::Dismiss(server, incarnation) => {
                tokio::spawn(calls::dismiss(
                    (server, incarnation),
                    self.master.token.clone(),
                    false,
                ));
            }
            // `launching` carries out `Process`, and `Master::handle` the others.
            Action::Process(..)
            | Action::Wake(_)
            | Action::Tell(..)
            | Action::Forget(_)
            | Action::Commit(_) => {}
        }
    }

    fn start(&mut self, request: Request) -> BoxFuture<'static, Result<Answer>> {
        match request {
            Request::Store(operation) => self.master.store.carry_out(operation),
            Request::Bulk(work) => bulk(self.master.clone(), self.data.clone(), work).boxed(),
            Request::Stream(operation) => self
                .master
                .stream
                .get()
                .expect("the data is read first")
                .carry_out(operation)
                .boxed(),
            Request::Call(at, to, call) => {
                let peer = self.connect(at.generation, to);
                async move { calls::call(&peer?, at, &call).await }.boxed()
            }
        }
    }

    fn connect(&mut self, generation: Generation, to: Holder) -> Result<Peer<ServerClient>> {
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.connections.clear();
        }
        if let Some(peer) = self.connections.get(&to) {
            return Ok(peer.clone());
        }
        let silence = self.master.job_spec.timeouts.silence_timeout.0;
        let peer = Peer::holder(&to, &self.master.token, silence)?
            .retried_for(calls::retry_time(to.role, silence));
        self.connections.insert(to, peer.clone());
        Ok(peer)
    }

    fn ping(&self, ping: Ping) -> impl Future<Output = ()> + use<> {
        let (master, connections, role) =
            (self.master.clone(), self.ping_connections.clone(), ping.to.role);
        let kept = connections.lock().remove(&role).filter(|peer| peer.addr() == ping.to.addr);
        let peer = kept.map_or_else(|| calls::connect_to_ping(&ping.to, &master.token), Ok);
        async move {
            let answer = async {
                let peer = peer?;
                let state = calls::ping(&peer, proto::PingRequest::default()).await?;
                connections.lock().insert(role, peer);
                if let (Role::Server(id), true) = (role, state.incarnation == ping.incarnation) {
                    let is_loading = master.read(|coordinator| coordinator.is_loading());
                    master.monitor.tracker.lock().hear_server(
                        id,
                        &state,
                        is_loading,
                        Instant::now(),
                    );
                }
                Ok(PingAnswer {
                    incarnation: state.incarnation,
                    pid: state.pid,
                    leaving: state.leaving,
                })
            };
            let answer = answer.await;
            master.notify(Event::Pinged(ping, answer));
        }
    }
}

async fn bulk(master: Arc<Master>, data: Arc<OnceLock<JobData>>, work: Bulk) -> Result<Answer> {
    let connect = |placement: &Placement| {
        let (silence, role) =
            (master.job_spec.timeouts.silence_timeout.0, placement.shards[0].copies[0].role);
        Ok::<_, Error>(
            Servers::new(placement, &master.token, silence)?
                .retried_for(calls::retry_time(role, silence)),
        )
    };
    let read = |data: &OnceLock<JobData>| data.get().cloned().expect("the data is read first");
    match work {
        Bulk::ReadData => {
            let own = master.clone();
            let (indexed, info) = on_a_thread(move || indexing::index(&own)).await?;
            data.get_or_init(|| indexed);
            Ok(Answer::Data(info.into()))
        }
        Bulk::CheckMetrics(metrics) => {
            on_a_thread(move || read(&data).fixed_metrics(&metrics)).await.map(Answer::FixedMetrics)
        }
        Bulk::DescribeTask(task) => {
            let stream = master.read(|coordinator| coordinator.journal().decisions.stream.clone());
            on_a_thread(move || {
                Ok(Answer::Text(describe::task(&read(&data), stream.as_ref(), &task)))
            })
            .await
        }
        Bulk::Import { to, folder, spec, reshapings } => {
            export::import(&connect(&to)?, folder, spec, reshapings).await.map(|()| Answer::Done)
        }
        Bulk::Pretrained { to, spec, table } => {
            let (own, job) =
                (spec.tables[table].clone(), (master.settings().clone(), read(&data).schema));
            let rows = crate::pretrained::load(&connect(&to)?, (table, own), job).await?;
            let (name, rows) = (
                gradhive_core::quoted(&spec.tables[table].name),
                gradhive_core::count(rows, "vector"),
            );
            Ok(Answer::Text(format!("table {name} starts from {rows}")))
        }
        Bulk::Export { from, spec, table_rows, .. } => {
            export::export(&master.store, &connect(&from)?, &spec, table_rows)
                .await
                .map(|()| Answer::Done)
        }
    }
}

/// Runs `work` on a thread that is not the runtime's, since the runtime would wait for that after a signal.
async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(work()).is_ok());
    outcome.await.map_err(|_| Error::failed("reading the data panicked"))?
}
