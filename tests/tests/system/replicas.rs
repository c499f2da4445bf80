//! Jobs with several copies of each shard, and jobs that change their servers as they train.

use std::fs;
use std::sync::LazyLock;

use gradhive_harness::{Builder, Cluster, Launcher, Outcome, Role, Status};
use gradhive_storage::{JobFolder, Recovery};
use gradhive_tests::{CLICKS, Sandbox, assert_visits, http, wait_until, with_clicks};

use crate::{NEVER, NOISY, ZOO, harnessed, with_zoo};

const ROWS: u32 = 4001;
const EPOCHS: u32 = 10;
const TWO_COPIES: &str = "--ps-replicas=2";

/// Its table admits, expires and evicts rows, which every copy must do alike.
fn bounded(sandbox: &Sandbox) -> Builder {
    sandbox
        .write("job.toml", "tables.embedding = { min_count = 2, max_age = 25, max_rows = 2500 }");
    let flags = format!("{} {NOISY} --num-epochs {EPOCHS}", CLICKS.replace("item", "item,row_id"));
    harnessed(sandbox, &flags).args([sandbox.path("job.toml")])
}

fn assert_same_bits(cluster: &Cluster) {
    static CALM: LazyLock<Outcome> =
        LazyLock::new(|| bounded(&with_clicks(ROWS)).start().unwrap().wait().unwrap());
    let outcome = cluster.wait().unwrap();
    assert_eq!(outcome.exit_code, Some(0), "{}", outcome.cause);
    assert!(outcome.export == CALM.export && outcome.metrics == CALM.metrics);
}

/// Starts a job that trains only as far as [`train_on`] lets it, so that it can't end before its faults.
fn start(job: Builder, servers: u32) -> Cluster {
    let job = job.workers(1).servers(servers).silence_timeout(NEVER);
    let cluster = job.start().unwrap();
    cluster.wait_for_version(5).unwrap();
    assert!(cluster.freeze(WORKER));
    cluster
}

const WORKER: Role = Role::Worker(0);

/// Lets the worker run in short turns, until `holds` and the job has taken a step more.
fn train_on(cluster: &Cluster, what: &str, holds: impl Fn(&Status) -> bool) {
    let mut held_at = None;
    let take_turn = |status: &Status| {
        cluster.thaw(WORKER);
        std::thread::sleep(std::time::Duration::from_millis(1));
        cluster.freeze(WORKER);
        holds(status) && status.model_version > *held_at.get_or_insert(status.model_version)
    };
    cluster.wait_until(what, take_turn).unwrap();
}

fn events(cluster: &Cluster) -> String {
    fs::read_to_string(cluster.job_dir().join("events.jsonl")).unwrap()
}

fn recoveries(cluster: &Cluster) -> Vec<Recovery> {
    JobFolder::new(cluster.job_dir()).summary().unwrap().unwrap().recoveries
}

#[track_caller]
fn assert_nothing_was_redone(cluster: &Cluster, losses: usize) {
    let redone = Vec::from_iter(recoveries(cluster).iter().map(|own| own.steps_redone));
    assert_eq!(redone, vec![0; losses], "{}", events(cluster));
    assert!(!events(cluster).contains("loaded the checkpoint"), "{}", events(cluster));
}

/// Each loss comes once the last one's copies have been made again, so in the end no first copy is left.
fn lose_each_server(cluster: &Cluster, servers: u32, lose: impl Fn(Role) -> bool) {
    for id in 0..servers {
        assert!(lose(Role::Server(id)));
        train_on(cluster, "the copies are back", |status| {
            status.recoveries > id.into() && status.shard_copies == vec![2; servers as usize]
        });
    }
    cluster.thaw(WORKER);
}

#[test]
fn losing_every_server_in_turn_redoes_no_step_and_changes_no_bit() {
    for (servers, with_notice) in [(2, false), (3, false), (2, true)] {
        let sandbox = with_clicks(ROWS);
        let cluster =
            start(bounded(&sandbox).launcher(Launcher::Train).args([TWO_COPIES]), servers);
        lose_each_server(&cluster, servers, |role| match with_notice {
            true => cluster.terminate(role),
            false => cluster.kill(role),
        });
        assert_same_bits(&cluster);
        assert_nothing_was_redone(&cluster, servers as usize);
    }
}

#[test]
fn an_asynchronous_job_counts_each_record_once_on_every_copy() {
    let sandbox = with_zoo(ROWS);
    for mode in ["--use-async", "--use-async --prefetch"] {
        let flags = format!("{ZOO} --model-def visits --num-epochs 4 {mode} {TWO_COPIES}");
        let cluster = start(harnessed(&sandbox, &flags).launcher(Launcher::Train), 3);
        lose_each_server(&cluster, 3, |role| cluster.kill(role));
        assert_eq!(cluster.wait().unwrap().exit_code, Some(0));
        assert_visits(cluster.job_dir(), (ROWS, 4));
        assert_nothing_was_redone(&cluster, 3);
    }
}

#[test]
fn a_job_that_loses_both_copies_of_a_shard_goes_back_to_a_checkpoint() {
    let sandbox = with_clicks(ROWS);
    let cluster = start(bounded(&sandbox).args([TWO_COPIES]), 3);
    let both = [Role::Server(0), Role::Server(1)];
    both.iter().for_each(|&role| assert!(cluster.kill(role)));
    both.iter().for_each(|&role| cluster.restart(role).unwrap());
    cluster.thaw(WORKER);
    assert_same_bits(&cluster);
    assert!(events(&cluster).contains("loaded the checkpoint"));
}

#[test]
fn a_job_moves_to_more_servers_and_to_fewer_with_no_checkpoint() {
    for copies in [1, 2] {
        let sandbox = with_clicks(ROWS);
        let job = bounded(&sandbox).args([format!("--ps-replicas={copies}")]);
        let cluster = start(job.launcher(Launcher::Train), 2);
        for servers in [3, 4, copies] {
            cluster.scale(1, servers).unwrap();
            train_on(&cluster, "it has moved", |status| {
                status.shard_copies == vec![copies; servers as usize]
            });
        }
        wait_until("the spare servers end", || {
            cluster.pid(Role::Server(3)).is_none().then_some(())
        });
        cluster.thaw(WORKER);
        assert_same_bits(&cluster);
        assert_nothing_was_redone(&cluster, 0);
    }
}

#[test]
fn servers_that_cannot_reach_each_other_move_through_a_checkpoint() {
    let sandbox = with_clicks(ROWS);
    let cluster = start(bounded(&sandbox), 2);
    (0..2).for_each(|id| cluster.cut_link(Role::Server(id), Role::Server(2)).unwrap());
    cluster.scale(1, 3).unwrap();
    wait_until("it gives up copying", || {
        events(&cluster).contains("moves through a checkpoint instead").then_some(())
    });
    train_on(&cluster, "it has moved", |status| status.shard_copies == [1; 3]);
    cluster.thaw(WORKER);
    assert_same_bits(&cluster);
    assert!(recoveries(&cluster).iter().all(|own| own.steps_redone == 0), "{}", events(&cluster));
}

#[test]
fn the_shards_that_lack_a_copy_are_shown_while_the_job_trains_on() {
    let sandbox = with_clicks(ROWS);
    let job = bounded(&sandbox).job_dir(sandbox.path("job"));
    let cluster = start(job.args([TWO_COPIES, "--metrics-port=0"]), 3);
    assert!(cluster.kill(Role::Server(1)));
    train_on(&cluster, "it has failed over", |status| status.shard_copies == [1, 1, 2]);

    const NOTE: &str = "shards 0, 1 are short of a copy until ps 1 is back";
    assert_eq!(sandbox.status("job")["short_shards"], serde_json::json!([0, 1]));
    let shown = sandbox.spawn("gradhive status job").wait().stdout;
    assert!(shown.contains(NOTE), "{shown}");
    let page = shown.lines().find_map(|line| line.strip_prefix("live page: ")).unwrap();
    assert!(gradhive_tests::page_state(page).to_string().contains(NOTE));
    let port = sandbox.live_status("job")["processes"][0]["metrics_port"].take();
    let (_, metrics) = http(&format!("http://127.0.0.1:{port}/metrics"), &[]);
    let missing = metrics.lines().filter(|line| line.starts_with("gradhive_shard_missing_copies"));
    assert_eq!(
        Vec::from_iter(missing.map(|line| line.rsplit(' ').next().unwrap())),
        ["1", "1", "0"]
    );

    // It also ends without that server.
    cluster.thaw(WORKER);
    assert_same_bits(&cluster);
}

#[test]
fn more_copies_than_servers_are_refused() {
    let sandbox = with_clicks(ROWS);
    let train = format!("gradhive train {CLICKS} --model-def lr --job-dir job {TWO_COPIES}");
    sandbox.run(&train).expect(2, "give at least 2 servers, or fewer replicas");
    sandbox.run(&format!("{train} {}", crate::ALLREDUCE)).expect(2, "--ps-replicas needs servers");
    sandbox
        .spawn(&format!("{train} --num-ps-pods 2 --num-epochs 100000 --detach"))
        .wait()
        .expect(0, "");
    sandbox.spawn("gradhive scale job --num-ps-pods 1").wait().expect(2, "give at least 2 servers");
    sandbox.run("gradhive stop job").expect(0, "");
}
