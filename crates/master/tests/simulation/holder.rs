//! Puts a real [`Server`] on the simulated network: a parameter server, or a worker's copy of the model.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_control::{Answer, Call, RestoreStatus};
use gradhive_core::{Placement, Role, ServerId, ShardRef};
use gradhive_master::{holding, observation, snapshot_size};
use gradhive_params::Contribution;
use gradhive_ps::{
    Accepted, CopyReceiver, PublishRequest, Round, SaveOrder, Server, Sources, Storage, send_copy,
};
use gradhive_rpc::proto::exchange_request::{Confirmation, Header};
use gradhive_rpc::proto::exchange_response::Outcome;
use gradhive_rpc::proto::{Chunk, CopyRequest, CopyResponse};
use gradhive_rpc::{Values, Wire};
use gradhive_storage::store::Location;
use parking_lot::Mutex;
use tonic::{Code, Status};

use crate::network::{Body, Input, Network, Pid, Reply, Rpc, pid_of};
use crate::scenario::Sabotage;
use crate::store::MemoryStore;

/// The longest that a call is held while what it asks for isn't there yet.
const HOLD: Duration = Duration::from_millis(200);

/// Keeps background work for the simulation to run when it chooses.
struct Backlog(MemoryStore, Mutex<Vec<Box<dyn FnOnce() + Send>>>);

impl Storage for Backlog {
    fn locate(&self, path: &Path) -> Location {
        self.0.at(path)
    }

    fn spawn(&self, work: Box<dyn FnOnce() + Send>) {
        self.1.lock().push(work);
    }
}

/// What background work can reach as it runs.
#[derive(Default)]
struct Reachable(Mutex<Routes>);

/// The servers that answer, and after how many messages a connection breaks.
type Routes = (BTreeMap<Pid, Arc<Server>>, Option<usize>);

impl Sources for Reachable {
    fn fetch(
        &self,
        from: &gradhive_core::Holder,
        (request, _): (CopyRequest, bool),
        take: &mut dyn FnMut(CopyResponse) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let (servers, breaks_after) = &*self.0.lock();
        let source =
            servers.get(&pid_of(from)).ok_or(Status::internal("the source doesn't answer"))?;
        let messages = send_copy(source.clone(), request)?;
        messages.take(breaks_after.unwrap_or(usize::MAX)).try_for_each(|message| take(message?))?;
        breaks_after.map_or(Ok(()), |_| Err(Status::internal("the connection broke")))
    }
}

/// A worker's part in an all-reduce.
struct Group {
    placement: Placement,
    round: Round,
    /// The calls that are fetching other ranks' sums.
    gathers: BTreeMap<u64, ServerId>,
}

pub struct Holder {
    pid: Pid,
    pub server: Arc<Server>,
    backlog: Arc<Backlog>,
    reachable: Arc<Reachable>,
    /// The calls that are waiting for something, each until when.
    held: Vec<(Rc<Rpc>, Instant)>,
    group: Option<Group>,
    sabotage: Option<Sabotage>,
}

/// Finds the server of another process, if that can answer just now.
pub type Peers<'a> = &'a dyn Fn(Pid) -> Option<Arc<Server>>;

impl Holder {
    pub fn new(pid: Pid, role: Role, store: &MemoryStore, sabotage: Option<Sabotage>) -> Self {
        let backlog = Arc::new(Backlog(store.clone(), Mutex::default()));
        let server = match role {
            Role::Server(id) => Server::new(ServerId(id), backlog.clone()),
            _ => Server::replica(backlog.clone()),
        };
        let (reachable, held, group) = Default::default();
        Self { pid, server: server.into(), backlog, reachable, held, group, sabotage }
    }

    /// Does background `work`, which can read from the `servers` that are awake.
    pub fn run(&self, work: impl FnOnce(), servers: BTreeMap<Pid, Arc<Server>>, net: &mut Network) {
        *self.reachable.0.lock() = (servers, net.happens().then(|| net.rng.below(12)));
        work();
        *self.reachable.0.lock() = Default::default();
    }

    pub fn take_request(&mut self, rpc: Rc<Rpc>, net: &mut Network, peers: Peers) {
        if !self.try_to_answer(&rpc, false, net, peers) {
            net.after(HOLD, self.pid, Input::HoldEnds(rpc.id));
            self.held.push((rpc, net.now + HOLD));
        }
    }

    /// Takes a reply if it is to a gather, and otherwise gives it back.
    pub fn take_reply(&mut self, rpc: &Rpc, reply: Reply) -> Option<Reply> {
        let Body::Exchange(Header { gather: Some(step), .. }, _) = rpc.body else {
            return Some(reply);
        };
        let group = self.group.as_mut()?;
        let (rank, slice) =
            (group.gathers.remove(&rpc.id)?, self.server.slice(group.placement.generation));
        if let (Reply::Exchange(Ok(sum)), Ok(slice)) = (reply, slice)
            && sum.header.outcome() == Outcome::Done
        {
            assert_eq!(step, group.round.step());
            group.round.add(&slice, rank, sum.values);
        }
        None
    }

    /// Does whatever has become possible. It is called after everything that happens to the process.
    pub fn settle(&mut self, net: &mut Network, peers: Peers) {
        self.take_steps(net);
        for (rpc, until) in std::mem::take(&mut self.held) {
            if !self.try_to_answer(&rpc, net.now >= until, net, peers) {
                self.held.push((rpc, until));
            }
        }
        for work in self.backlog.1.lock().drain(..) {
            let latency = 5 * net.store_latency();
            net.after(latency, self.pid, Input::Background(work));
        }
    }

    fn take_steps(&mut self, net: &mut Network) {
        let Some(Group { placement, round, gathers }) = &mut self.group else { return };
        let generation = placement.generation;
        let (Ok(slice), Ok(loaded)) =
            (self.server.slice(generation), self.server.loaded(ShardRef::first(generation)))
        else {
            gathers.keys().for_each(|&id| _ = net.close(id));
            return self.group = None;
        };
        while round.reduce(&slice, &loaded.shard)
            && self.server.apply_round(generation, round).unwrap()
        {}
        for (rank, _) in round.missing(&slice) {
            if round.step() < loaded.shard.config().plan.steps()
                && !gathers.values().any(|&other| other == rank)
            {
                let gather = Some(round.step());
                let header = Header {
                    generation: generation.0,
                    server: rank.0,
                    gather,
                    ..Header::default()
                };
                let to = pid_of(&placement.shards[0].copies[rank.0 as usize]);
                gathers.insert(net.call(self.pid, to, Body::Exchange(header, Vec::new())), rank);
            }
        }
    }

    /// False if the call should be held. It can't be once `must_answer`.
    fn try_to_answer(
        &mut self,
        rpc: &Rc<Rpc>,
        must_answer: bool,
        net: &mut Network,
        peers: Peers,
    ) -> bool {
        let current = self.server.generations().0;
        let believed = |given: ShardRef| match self.sabotage {
            Some(Sabotage::NoFencing) => {
                ShardRef { generation: given.generation.max(current), ..given }
            }
            _ => given,
        };
        // As in the real service, the counters are added up only once the wait is over.
        if let Body::Control(at, Call::Observe { await_version }) = &rpc.body
            && let Ok(loaded) = self.server.loaded(believed(*at))
            && loaded.shard.version() < *await_version
            && !must_answer
        {
            return false;
        }
        let (reply, is_final) = match &rpc.body {
            Body::Control(at, call) => {
                let answer = self.control(believed(*at), call, peers);
                let is_final = answer.as_ref().map_or(true, |answer| satisfies(call, answer));
                (Reply::Control(answer), is_final)
            }
            Body::WriteDense(at, values) => {
                let loaded = self.server.loaded(believed(*at));
                let written = loaded.and_then(|loaded| Ok(loaded.shard.write_dense(0, values)?));
                (Reply::Control(written.map(|()| Answer::Done)), true)
            }
            Body::Exchange(header, chunks) => {
                let reply = self.exchange(
                    believed(ShardRef::new(header.generation, header.shard)),
                    header.clone(),
                    chunks,
                );
                let is_final =
                    !reply.as_ref().is_ok_and(|own| own.header.outcome() == Outcome::NotYet);
                (Reply::Exchange(reply), is_final)
            }
            other => unreachable!("{other:?}"),
        };
        let is_gather = matches!(&rpc.body, Body::Exchange(header, _) if header.gather.is_some());
        match &reply {
            Reply::Control(Err(status)) | Reply::Exchange(Err(status))
                if status.code() == Code::Unavailable || is_gather =>
            {
                net.retry(rpc.clone());
            }
            _ if is_final || must_answer => net.reply(rpc.clone(), reply),
            _ => return false,
        }
        true
    }

    fn control(&mut self, at: ShardRef, call: &Call, peers: Peers) -> Result<Answer, Status> {
        let (server, done) = (&self.server, |()| Answer::Done);
        match call.clone() {
            Call::Adopt { moved_in, keeps_checkpoint } => {
                let adopted = server.adopt((at.generation, moved_in), keeps_checkpoint);
                adopted.map(holding).map(Answer::Holding)
            }
            Call::Fill(round) => {
                let task = server.fill(*round, &(self.reachable.clone() as Arc<dyn Sources>))?;
                Ok(Answer::Found(task.outcome()?.is_some()))
            }
            Call::Measure { parent } => {
                server.measure(at, &parent).map(snapshot_size).map(Answer::Size)
            }
            Call::Load(config) => server.load(at, *config).map(done),
            Call::Restore { folder, reshapings } => {
                Ok(Answer::Restore(match server.restore(at, folder, reshapings)?.outcome() {
                    Ok(Some(())) => RestoreStatus::Done,
                    Ok(None) => RestoreStatus::Reading,
                    Err(why) if why.code() == Code::DataLoss => {
                        RestoreStatus::Damaged(why.message().into())
                    }
                    Err(other) => return Err(other),
                }))
            }
            Call::Regroup { placement, rank, copy } => {
                self.regroup(placement, (rank, copy), peers).map(done)
            }
            Call::Advance { limit, rate_scale } => server.advance(at, limit, rate_scale).map(done),
            Call::Observe { .. } => server.observe(at).map(observation).map(Answer::Observation),
            Call::Pause { serial } => server.pause(at, serial).map(Answer::Applied),
            Call::Align { serial, steps } => server.align(at, serial, steps).map(Answer::Applied),
            Call::Save { serial, folder, parent, stay_paused } => {
                server.save(at, SaveOrder { serial, folder, parent, stay_paused }).map(done)
            }
            Call::Saved { folder } => server.saving(at, &folder)?.outcome().map(Answer::Saved),
            Call::Publish { serial, tracks, file } => {
                let writing = server.publish(at, PublishRequest { serial, tracks, file })?;
                writing.map_or(Ok(None), |task| task.outcome()).map(Answer::Written)
            }
        }
    }

    fn regroup(
        &mut self,
        placement: Placement,
        (rank, copy): (u32, bool),
        peers: Peers,
    ) -> Result<(), Status> {
        let generation = placement.generation;
        if self.server.slice(generation).is_ok() {
            return Ok(());
        }
        if copy {
            let source = peers(pid_of(&placement.shards[0].copies[0]));
            let source = source.ok_or_else(|| Status::unavailable("the source doesn't answer"))?;
            let range = placement.shards[0].range.to_wire();
            let request = CopyRequest { generation: generation.0, range, ..Default::default() };
            let mut messages = send_copy(source, request)?;
            let mut receiver = CopyReceiver::new(&messages.next().unwrap()?)?;
            messages.try_for_each(|message| receiver.add(message?))?;
            receiver.install(&self.server, generation)?;
        }
        self.server.join_group((&placement, ServerId(rank)), |_| Default::default())?;
        let round = Round::new(
            &*self.server.slice(generation)?,
            &self.server.loaded(ShardRef::first(generation))?.shard,
        );
        self.group = Some(Group { placement, round, gathers: BTreeMap::new() });
        Ok(())
    }

    fn exchange(
        &self,
        at: ShardRef,
        mut header: Header,
        chunks: &[Chunk],
    ) -> Result<gradhive_rpc::Reply, Status> {
        let loaded = self.server.loaded(at)?;
        header.generation = at.generation.0;
        match (self.sabotage, &header.push) {
            (Some(Sabotage::NoConfirmation), Some(push)) => {
                header.confirmations.push(Confirmation { lane: push.lane, until: push.step + 1 });
            }
            (Some(Sabotage::NoLedger), Some(push)) if loaded.shard.has_applied(push.step) => {
                let (mut pushed, mut dense) =
                    (Values::default(), vec![0.0; loaded.shard.dense_values()]);
                chunks.iter().try_for_each(|chunk| pushed.add(chunk.clone()))?;
                pushed.take(&mut dense);
                loaded
                    .shard
                    .dense()
                    .apply(&[Contribution { values: &dense, absent: &[], weight: 1.0 }], 1.0);
            }
            _ => {}
        }
        Accepted::whole(&self.server, header, chunks.to_vec())?.whole_reply()
    }
}

/// Whether `answer` is what `call` was waiting for.
fn satisfies(call: &Call, answer: &Answer) -> bool {
    match (call, answer) {
        (Call::Align { steps, .. }, Answer::Applied(applied)) => applied.steps == *steps,
        (
            _,
            Answer::Restore(RestoreStatus::Reading) | Answer::Saved(None) | Answer::Found(false),
        ) => false,
        _ => true,
    }
}
