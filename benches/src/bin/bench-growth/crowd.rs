//! A real master with 1,000 simulated workers. Each has its own connection, and makes a real
//! worker's calls to the master, but sleeps in place of its tasks and never calls a server.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gradhive_benches::{clocked_job, memory_bytes};
use gradhive_harness::{Launcher, Result, Role};
use gradhive_model::Table;
use gradhive_model::spec::ModelSpec;
use gradhive_rpc::proto::report_request::{Done, Outcome};
use gradhive_rpc::proto::{self, lease::Task};
use gradhive_rpc::{MasterClient, Peer, Token, Wire};
use gradhive_storage::JobFolder;
use tokio::sync::watch;
use tokio::task::JoinSet;

const WORKERS: u32 = 1000;
/// A task has one minibatch, which lasts as long as a default task of the ctr workload.
const MINIBATCH: Duration = Duration::from_millis(333);
const RECORDS: u64 = 400_000;
const WINDOW: Duration = Duration::from_secs(30);
const DEADLINE: Duration = Duration::from_secs(30);
/// `USER_HZ`, which is the same on every Linux.
const TICKS_PER_S: f64 = 100.0;

struct Simulated {
    master: Peer<MasterClient>,
    worker: Option<proto::Worker>,
    orders: watch::Sender<proto::WatchResponse>,
    tasks_done: Arc<AtomicU64>,
}

impl Simulated {
    async fn join(&self) -> Result<()> {
        let request = proto::DescribeRequest { wait_for_data: true };
        let digest = loop {
            let describe = |mut client: MasterClient| async move { client.describe(request).await };
            let answer = self.master.call(DEADLINE, describe).await?.into_inner();
            if !answer.data_json.is_empty() {
                break answer.digest;
            }
        };
        let tables = vec![Table::new("rows", 16, ["own"]).with_optimizer("adagrad".parse()?)];
        let spec = ModelSpec { tensors: vec![], tables, ..ModelSpec::default() };
        let request = &proto::JoinRequest {
            replica_addr: String::new(),
            worker: self.worker,
            spec: spec.to_wire(),
            digest,
            ..Default::default()
        };
        let join = |mut client: MasterClient| async move { client.join(request.clone()).await };
        Ok(self.master.call(DEADLINE, join).await.map(drop)?)
    }

    async fn watch(&self) -> Result<()> {
        for progress in 0.. {
            let request = proto::WatchRequest {
                worker: self.worker,
                revision: self.orders.borrow().revision,
                progress,
                waiting: false,
                pace_us: MINIBATCH.as_micros() as u64,
                times: Some(Default::default()),
                ..Default::default()
            };
            let request = &request;
            let watch =
                |mut client: MasterClient| async move { client.watch(request.clone()).await };
            self.orders.send_replace(self.master.call(DEADLINE, watch).await?.into_inner());
        }
        Ok(())
    }

    async fn work(&self) -> Result<()> {
        let (mut orders, mut last) = (self.orders.subscribe(), 0);
        loop {
            let next = |orders: &proto::WatchResponse| {
                orders.leases.iter().find(|lease| lease.id > last).cloned()
            };
            let held = orders.wait_for(|orders| next(orders).is_some()).await?.clone();
            let lease = next(&held).ok_or("the lease is gone")?;
            if let Some(Task::Train(steps)) = lease.task {
                let is_withdrawn = |orders: &proto::WatchResponse| !orders.leases.contains(&lease);
                let length = MINIBATCH * (steps.end - steps.start) as u32;
                if tokio::time::timeout(length, orders.wait_for(is_withdrawn)).await.is_ok() {
                    continue;
                }
            }
            let done = Done { lease: lease.id, times: Some(Default::default()), ..Done::default() };
            let request = &proto::ReportRequest {
                worker: self.worker,
                generation: held.generation,
                outcome: Some(Outcome::Done(done)),
            };
            let report =
                |mut client: MasterClient| async move { client.report(request.clone()).await };
            self.master.call(DEADLINE, report).await?;
            self.tasks_done.fetch_add(1, Relaxed);
            last = lease.id;
        }
    }
}

fn cpu_s(pid: u32) -> Result<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_PER_S)
}

pub fn measure(is_async: bool) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mode = if is_async {
        "--use-async --records-per-task=1".into()
    } else {
        format!("--grads-to-wait={WORKERS}")
    };
    let job = clocked_job(scratch.path(), RECORDS, 1)?.0.launcher(Launcher::Manual);
    // The harness's own worker ends at once.
    let job = job.worker_program("/bin/true").args(mode.split(' ')).args(["--minibatch-size=1"]);
    let cluster = job.servers(8).start()?;
    cluster.wait_until("the master answers", |_| true)?;
    let (folder, pid) =
        (JobFolder::new(cluster.job_dir()), cluster.pid(Role::Master).ok_or("no master")?);
    let (addr, token) = (
        folder.contact()?.ok_or("no master")?.addr,
        Token::new(&folder.token()?.ok_or("no token")?)?,
    );

    gradhive_rpc::allow_many_connections();
    let runtime = gradhive_process::runtime(1)?;
    let (_context, mut workers, tasks_done) =
        (runtime.enter(), JoinSet::new(), Arc::<AtomicU64>::default());
    for id in 1..=WORKERS {
        let simulated = Simulated {
            master: Peer::master(&addr, &token, DEADLINE)?,
            worker: Some(proto::Worker { id, incarnation: 1 }),
            orders: watch::Sender::default(),
            tasks_done: tasks_done.clone(),
        };
        workers.spawn(async move {
            simulated.join().await?;
            tokio::try_join!(simulated.watch(), simulated.work())
        });
    }
    let launched = Instant::now();
    cluster.wait_until("all have joined", |status| {
        status.members.len() > 8 + WORKERS as usize && status.activity == "training"
    })?;
    let (joined_s, start, before) =
        (launched.elapsed().as_secs_f64(), Instant::now(), (cpu_s(pid)?, tasks_done.load(Relaxed)));
    std::thread::sleep(WINDOW);
    let seconds = start.elapsed().as_secs_f64();
    if let Some(ended) = workers.try_join_next() {
        return Err(format!("a simulated worker ended: {ended:?}").into());
    }
    println!(
        "{WORKERS} workers, {mode}: joined in {joined_s:.1} s, {:.0} tasks/s; the master uses {:.2} cores and {:.0} MB",
        (tasks_done.load(Relaxed) - before.1) as f64 / seconds,
        (cpu_s(pid)? - before.0) / seconds,
        memory_bytes(pid, "VmHWM:")? / 1e6,
    );
    Ok(())
}
