//! One loss at a time, through the harness: what it costs, and that it changes nothing.

use std::sync::LazyLock;
use std::time::Duration;

use gradhive_harness::{Builder, Cluster, Launcher, Outcome, Role};
use gradhive_storage::{JobFolder, Recovery};
use gradhive_tests::{CLICKS, Sandbox, assert_visits, wait_until, with_clicks};

use crate::{NEVER, NOISY, ZOO, harnessed, with_zoo};

const EPOCH_STEPS: u64 = 101;

fn noisy(sandbox: &Sandbox) -> Builder {
    harnessed(sandbox, &format!("{CLICKS} {NOISY} --num-epochs 4 --learning-rate 0.02"))
        .workers(2)
        .servers(2)
}

/// Starts a job, and returns in its second epoch.
fn under_way(adjust: impl Fn(Builder) -> Builder) -> (Sandbox, Cluster) {
    let sandbox = with_clicks(20_001);
    // Otherwise one worker might finish the job before the other has started.
    let cluster = adjust(noisy(&sandbox).args(["--min-workers=2"])).start().unwrap();
    cluster
        .wait_until("it is in its second epoch", |status| {
            status.model_version > EPOCH_STEPS && status.members.len() == 5
        })
        .unwrap();
    (sandbox, cluster)
}

/// Checks the bits, and that no step was evaluated or reported twice.
#[track_caller]
fn assert_unharmed(cluster: &Cluster) -> Vec<Recovery> {
    static CALM: LazyLock<Outcome> =
        LazyLock::new(|| noisy(&with_clicks(20_001)).start().unwrap().wait().unwrap());
    let outcome = cluster.wait().unwrap();
    assert_eq!(
        (outcome.exit_code, outcome.records_trained),
        (Some(0), 4 * 20_001),
        "{}",
        outcome.cause
    );
    assert!(outcome.export == CALM.export && outcome.metrics == CALM.metrics);
    let lines = std::fs::read_to_string(cluster.job_dir().join("metrics.jsonl")).unwrap();
    let place =
        |line: serde_json::Value| (line["model_version"].as_u64(), line["kind"] == "evaluation");
    let places: Vec<_> =
        lines.lines().map(|line| place(serde_json::from_str(line).unwrap())).collect();
    assert!(
        places.is_sorted_by(|a, b| a < b) && places.iter().filter(|place| place.1).count() == 4,
        "{places:?}"
    );
    JobFolder::new(cluster.job_dir()).summary().unwrap().unwrap().recoveries
}

fn events(cluster: &Cluster) -> String {
    std::fs::read_to_string(cluster.job_dir().join("events.jsonl")).unwrap()
}

fn await_event(cluster: &Cluster, text: &str) {
    wait_until(text, || events(cluster).contains(text).then_some(()));
}

#[test]
fn a_killed_server_is_found_at_its_new_address_and_the_job_goes_back_to_a_checkpoint() {
    let (_sandbox, cluster) = under_way(|job| job.silence_timeout(NEVER));
    cluster.restart(Role::Server(1)).unwrap();
    let [recovery] = &assert_unharmed(&cluster)[..] else { panic!("one recovery") };
    assert_eq!(
        (recovery.role.as_str(), recovery.id, recovery.model_version % EPOCH_STEPS),
        ("ps", 1, 0)
    );
    assert!(events(&cluster).contains(&format!(
        "loaded the checkpoint of step {} on 2 servers",
        recovery.model_version
    )));
}

#[test]
fn a_server_with_notice_costs_no_step() {
    let (_sandbox, cluster) = under_way(|job| {
        job.launcher(Launcher::Train).silence_timeout(NEVER).args(["--max-relaunches=0"])
    });
    assert!(cluster.terminate(Role::Server(0)) && cluster.terminate(Role::Worker(1)));
    let recoveries = assert_unharmed(&cluster);
    assert!(
        recoveries.len() == 2 && recoveries.iter().all(|recovery| recovery.steps_redone == 0),
        "{recoveries:?}"
    );
    assert!(events(&cluster).contains("ps 0 was asked to end, and has handed over its share"));
}

#[test]
fn a_new_master_adopts_the_living_in_mid_epoch() {
    for (launcher, with_notice) in
        [(Launcher::Manual, false), (Launcher::Train, false), (Launcher::Train, true)]
    {
        let (_sandbox, cluster) = under_way(|job| job.launcher(launcher).silence_timeout(NEVER));
        if with_notice {
            assert!(cluster.terminate(Role::Master))
        } else {
            cluster.restart(Role::Master).unwrap()
        }
        let [recovery] = &assert_unharmed(&cluster)[..] else { panic!("one recovery") };
        assert_eq!((recovery.role.as_str(), recovery.steps_redone), ("master", 0));
        assert!(events(&cluster).contains("with the same servers"));
        let worker_log =
            std::fs::read_to_string(cluster.job_dir().join("logs/worker-0.log")).unwrap();
        assert_eq!(worker_log.matches("libtorch is ready").count(), 1);
    }
}

#[test]
fn a_frozen_master_is_replaced_while_the_servers_still_wait() {
    let (_sandbox, cluster) =
        under_way(|job| job.launcher(Launcher::Train).silence_timeout(Duration::from_secs(16)));
    assert!(cluster.freeze(Role::Master));
    assert_eq!(assert_unharmed(&cluster)[0].cause, "the master was silent for 8s");
    assert!(events(&cluster).contains("with the same servers"));
}

#[test]
fn a_frozen_server_that_wakes_after_it_was_replaced_changes_nothing() {
    let (sandbox, cluster) = under_way(|job| job);
    assert!(cluster.freeze(Role::Server(0)));
    await_event(&cluster, "ps 0 was silent for 5s");
    let other =
        sandbox.spawn(&format!("gradhive-ps --ps-id 0 --job-dir {}", cluster.job_dir().display()));
    await_event(&cluster, "loaded the checkpoint");
    assert!(cluster.thaw(Role::Server(0)));
    assert_unharmed(&cluster);
    other.wait().expect(0, "");
}

#[test]
fn a_frozen_master_that_wakes_after_it_was_superseded_exits_and_touches_nothing() {
    let sandbox = with_clicks(20_001);
    let flags = format!("{CLICKS} {NOISY} --num-epochs 4 --num-workers 2 --num-ps-pods 2");
    let master =
        format!("gradhive-master --launcher local --job-dir job {flags} --silence-timeout 4");
    let first = sandbox.spawn(&master);
    sandbox.await_training("job");
    gradhive_tests::signal(first.pid(), rustix::process::Signal::STOP);
    let second = sandbox.spawn(&master);
    // An event, since the second may train for too short a time for `status` to catch it.
    wait_until("the second has taken the job up", || {
        let events = std::fs::read_to_string(sandbox.path("job/events.jsonl")).unwrap();
        ["going on from step", "resuming from the checkpoint", "starts from step 0"]
            .into_iter()
            .find(|text| events.contains(text))
    });
    gradhive_tests::signal(first.pid(), rustix::process::Signal::CONT);
    first.wait().expect(1, "another master has taken over");
    second.wait().expect(0, "");
    sandbox.train("calm", &flags);
    assert!(sandbox.export_files("job") == sandbox.export_files("calm"));
}

#[test]
fn a_frozen_worker_that_wakes_after_it_was_given_up_on_changes_nothing() {
    let (_sandbox, cluster) = under_way(|job| job.silence_timeout(Duration::from_secs(3)));
    // Both, so that the job can't end meanwhile.
    assert!(cluster.freeze(Role::Worker(0)) && cluster.kill(Role::Worker(1)));
    await_event(&cluster, "worker 0 was silent for 3s");
    cluster.restart(Role::Worker(1)).unwrap();
    let version = cluster.wait_until("the master answers", |_| true).unwrap().model_version;
    cluster.wait_for_version(version + 2).unwrap();
    assert!(cluster.thaw(Role::Worker(0)));
    assert_unharmed(&cluster);
}

#[test]
fn nothing_exits_while_the_master_is_cut_off() {
    let (_sandbox, cluster) = under_way(|job| job.silence_timeout(NEVER));
    let pids = || {
        [Role::Server(0), Role::Server(1), Role::Worker(0), Role::Worker(1)]
            .map(|role| cluster.pid(role))
    };
    let before = pids();
    cluster.cut(Role::Master).unwrap();
    // The length of the outage, which no condition marks.
    std::thread::sleep(Duration::from_secs(3));
    assert!(pids() == before && !cluster.has_ended());
    cluster.heal(Role::Master);
    assert_eq!(assert_unharmed(&cluster), []);
}

#[test]
fn calls_fail_over_from_connections_that_drop_every_packet() {
    for role in [Role::Server(0), Role::Master] {
        let (_sandbox, cluster) = under_way(|job| job.silence_timeout(NEVER));
        cluster.drop_packets(role).unwrap();
        std::thread::sleep(Duration::from_millis(300));
        cluster.heal(role);
        assert_eq!(assert_unharmed(&cluster), []);
    }
}

#[test]
fn the_job_ends_although_the_holder_of_its_last_task_is_stuck_frozen_or_killed() {
    let sandbox = with_zoo(1003);
    for (number, (mode, harm)) in [
        ("--use-async", None),
        ("--grads-to-wait 2", None),
        ("--use-async", Some(Cluster::freeze as fn(&Cluster, Role) -> bool)),
        ("--grads-to-wait 2", Some(Cluster::kill)),
    ]
    .into_iter()
    .enumerate()
    {
        let sign = sandbox.path(&format!("stuck-{number}"));
        let flags = format!(
            "{ZOO} --model-def straggler --model-params sign='{}' --min-workers 2 {mode}",
            sign.display()
        );
        // Nobody is ever given up on, so only sharing its work can end the job.
        let cluster = harnessed(&sandbox, &flags)
            .workers(2)
            .servers(2)
            .silence_timeout(NEVER)
            .start()
            .unwrap();
        wait_until("worker 0 holds work", || sign.exists().then_some(()));
        harm.inspect(|harm| _ = harm(&cluster, Role::Worker(0)));
        assert_eq!(cluster.wait().unwrap().exit_code, Some(0));
        assert_visits(cluster.job_dir(), (1003, 1));
    }
}

#[test]
fn going_back_over_the_end_of_an_epoch_undoes_the_models_hook() {
    let sandbox = with_zoo(20_000);
    let cluster = harnessed(&sandbox, &format!("{ZOO} --model-def part_time --num-epochs 3"))
        .silence_timeout(NEVER)
        .start()
        .unwrap();
    cluster
        .wait_until("an epoch is saved", |status| {
            status.checkpoint_version > Some(0) && status.model_version > 2000
        })
        .unwrap();
    assert!(cluster.kill(Role::Server(0)));
    // With no checkpoint left, the same worker must give the first weights again too.
    std::fs::remove_dir_all(cluster.job_dir().join("checkpoints")).unwrap();
    cluster.restart(Role::Server(0)).unwrap();
    assert_eq!(cluster.wait().unwrap().exit_code, Some(0));
    let weights = gradhive_tests::weights(cluster.job_dir());
    assert_eq!((weights["early"][0].round(), weights["always"][0]), (3998.0, 6000.0));
}

#[test]
fn the_harness_leaves_nothing_and_says_why_a_wait_failed() {
    let (_sandbox, cluster) = under_way(|job| job.patience(Duration::from_secs(600)));
    let (pid, folder) = (cluster.pid(Role::Worker(0)).unwrap(), cluster.job_dir().to_owned());
    assert!(cluster.freeze(Role::Worker(0)) && cluster.logs().contains("---- ps-1 ----"));
    assert!(cluster.kill(Role::Master) && !cluster.kill(Role::Master));
    assert_eq!(
        cluster.wait_for_version(9999).unwrap_err().to_string(),
        "the job ended before it reached step 9999"
    );
    drop(cluster);
    assert!(!folder.exists() && !std::path::Path::new(&format!("/proc/{pid}")).exists());
}

#[test]
fn the_lanes_of_a_worker_that_cannot_reach_a_server_move_and_the_link_is_named() {
    let (sandbox, flags) = (with_clicks(2000), format!("{CLICKS} {NOISY} --num-epochs 2"));
    let master = sandbox.spawn(&format!("gradhive-master --job-dir job {flags}"));
    let _server = sandbox.spawn("gradhive-ps --ps-id 0 --job-dir job");
    // This one closes every connection, as a firewall between the two might.
    let wall = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!(
        "gradhive-worker --worker-id 0 --job-dir job --ps-addrs {}",
        wall.local_addr().unwrap()
    );
    std::thread::spawn(move || wall.incoming().for_each(drop));
    let _cut_off = sandbox.spawn(&line);
    sandbox.await_event("job", "worker 0 can't reach ps 0 at");
    let _other = sandbox.spawn("gradhive-worker --worker-id 1 --job-dir job");
    master.wait().expect(0, "");

    sandbox.train("calm", &flags);
    assert!(sandbox.export_files("job") == sandbox.export_files("calm"));
}

#[test]
fn a_job_whose_workers_are_all_cut_off_blames_the_network() {
    let sandbox = with_clicks(2000);
    let flags = "--model-def lr --connect-timeout 20s";
    let _server = sandbox.spawn("gradhive-ps --ps-id 0 --job-dir job");
    let wall = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = wall.local_addr().unwrap();
    std::thread::spawn(move || wall.incoming().for_each(drop));
    let _cut_off =
        sandbox.spawn(&format!("gradhive-worker --worker-id 0 --job-dir job --ps-addrs {addr}"));
    let master = sandbox.spawn(&format!("gradhive-master --job-dir job {CLICKS} {flags}"));
    master
        .wait()
        .expect(1, "worker 0 can't reach ps 0 at")
        .expect(1, "none can reach all the servers");
}
