//! Jobs with no servers. `chaos` has those under random faults.

use std::fs;

use gradhive_harness::{Cluster, Launcher, Role};
use gradhive_tests::{CLICKS, Sandbox, optional_data, signal, with_clicks};
use rustix::process::Signal;

use crate::{ALLREDUCE, DENSE, NEVER, ZOO, harnessed, with_zoo};

#[track_caller]
fn assert_same_as_with_servers(sandbox: &Sandbox, flags: &str, teams: &[u32]) {
    sandbox.train("servers", &format!("{flags} --num-ps-pods 2"));
    let (expected, summary) = (sandbox.export_files("servers"), sandbox.summary("servers"));
    for workers in teams {
        let job = format!("job-{workers}");
        let own = sandbox.train(
            &job,
            &format!("{flags} {ALLREDUCE} --num-workers {workers} --min-workers {workers}"),
        );
        assert!(expected.len() >= 2 && sandbox.export_files(&job) == expected, "{workers} workers");
        assert_eq!(
            (own.records_trained, &own.metrics),
            (summary.records_trained, &summary.metrics)
        );
        assert!(!sandbox.path(&job).join("logs/ps-0.log").exists());
    }
}

#[test]
fn the_cnn_has_the_bytes_of_a_job_with_servers_on_one_to_four_workers() {
    let Some(images) =
        optional_data("/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz".into())
    else {
        return;
    };
    let flags = format!(
        "--model-def cnn --training-data {} --minibatch-size 16 --grads-to-wait 4 --max-steps 12",
        images.display()
    );
    assert_same_as_with_servers(&Sandbox::default(), &flags, &[1, 2, 3, 4]);
}

/// Each epoch ends with a step of one lane, and the best model is not the last.
#[test]
fn so_has_a_model_with_batch_norm_dropout_weights_clipping_and_a_plateau() {
    let flags = "--num-epochs 4 --clip-norm 0.5 --weight w --evaluation-steps 5 --learning-rate 0.05 \
                 --learning-rate-scheduler plateau(factor=0.5)";
    let sandbox = with_clicks(3001);
    assert_same_as_with_servers(&sandbox, &format!("{DENSE} {flags}"), &[1, 2, 3, 4]);
    assert!(sandbox.weights("job-3")["mlp.0.norm.running_var"].iter().all(|&value| value != 1.0));
}

#[test]
fn so_has_a_job_with_spares_tls_and_bf16_on_the_wire_and_one_of_48_mb() {
    let sandbox = with_zoo(400);
    sandbox.run("gradhive certs tls").expect(0, "");
    let flags =
        format!("{} --tls-dir tls --wire-precision bf16", DENSE.replace("wait 4", "wait 2"));
    assert_same_as_with_servers(&sandbox, &flags, &[3]);
    let flags =
        format!("{ZOO} --model-def large --dense-features x1,x2,w --grads-to-wait 2 --max-steps 2");
    assert_same_as_with_servers(&with_zoo(400), &flags, &[2]);
}

#[test]
fn checkpoints_move_between_the_strategies_and_either_starts_from_the_others_export() {
    let sandbox = with_clicks(1000);
    let job = format!("{DENSE} --export last --num-epochs");
    sandbox.train("straight", &format!("{job} 3"));
    sandbox.train("moved", &format!("{job} 1 --num-ps-pods 3"));
    sandbox.train("moved", &format!("{job} 2 {ALLREDUCE} --num-workers 2"));
    sandbox.train("moved", &format!("{job} 3 --num-ps-pods 2"));
    assert!(sandbox.export_files("moved") == sandbox.export_files("straight"));

    let warm = format!("{job} 1 --checkpoint-dir-for-init moved/model");
    assert_same_as_with_servers(&sandbox, &warm, &[2]);
}

fn await_group(cluster: &Cluster, workers: usize) -> u64 {
    let is_whole = |status: &gradhive_harness::Status| {
        status.members.len() == 1 + workers && status.activity == "training"
    };
    let version = cluster.wait_until("the group trains", is_whole).unwrap().model_version;
    cluster.wait_for_version(version + 20).unwrap().model_version
}

#[test]
fn survivors_go_on_a_newcomer_copies_from_them_and_only_the_loss_of_all_needs_a_checkpoint() {
    // One epoch that never ends here, so that there is no checkpoint but the first.
    let sandbox = with_clicks(400_000);
    let flags =
        format!("{} {ALLREDUCE} --checkpoint-interval 1h", DENSE.replace("size 50", "size 2"));
    // A dead worker's port is closed, so no loss here waits for a silence.
    let job = harnessed(&sandbox, &flags).silence_timeout(NEVER);
    let cluster = job.workers(3).servers(0).start().unwrap();
    let (events, survivor) =
        (|| fs::read_to_string(cluster.job_dir().join("events.jsonl")).unwrap(), Role::Worker(2));
    // That is of step 0, unless a worker joined late and took over the writing of it.
    await_group(&cluster, 3);
    let is_saved = |status: &gradhive_harness::Status| status.checkpoint_version.is_some();
    let first = cluster.wait_until("it is saved", is_saved).unwrap().checkpoint_version.unwrap();
    let (mut version, pid) = (await_group(&cluster, 3), cluster.pid(survivor));
    let mut then = |harm: &dyn Fn(), workers| {
        harm();
        let before = std::mem::replace(&mut version, await_group(&cluster, workers));
        assert!(version > before && !events().contains("checkpoint"), "{}", events());
    };
    // The first writes the checkpoints.
    then(&|| assert!(cluster.kill(Role::Worker(0))), 2);
    then(&|| assert!(cluster.terminate(Role::Worker(1))), 1);
    assert_eq!(cluster.pid(survivor), pid);
    then(&|| cluster.restart(Role::Worker(0)).unwrap(), 2);
    then(&|| cluster.restart(Role::Master).unwrap(), 2);
    then(&|| assert!(cluster.kill(survivor)), 1);

    cluster.restart(Role::Worker(0)).unwrap();
    gradhive_tests::wait_until("it goes back", || {
        events()
            .contains(&format!("loaded the checkpoint of step {first} on 1 worker"))
            .then_some(())
    });
    sandbox.spawn(&format!("gradhive stop {}", cluster.job_dir().display())).wait().expect(0, "");
    let summary = gradhive_storage::JobFolder::new(cluster.job_dir()).summary().unwrap().unwrap();
    let (last, earlier) = summary.recoveries.split_last().unwrap();
    assert!(
        first + last.steps_redone >= version
            && earlier.len() == 4
            && earlier.iter().all(|one| one.steps_redone == 0),
        "{summary:?}"
    );
}

#[test]
fn a_master_and_a_worker_that_are_lost_together_cost_no_step() {
    let sandbox = with_clicks(400_000);
    let flags =
        format!("{} {ALLREDUCE} --checkpoint-interval 1h", DENSE.replace("size 50", "size 2"));
    let job = harnessed(&sandbox, &flags).silence_timeout(std::time::Duration::from_secs(10));
    let cluster = job.workers(3).servers(0).start().unwrap();
    let (version, survivor) = (await_group(&cluster, 3), cluster.pid(Role::Worker(2)));
    // Frozen first, so that it never hears of the worker's end.
    assert!(cluster.freeze(Role::Master) && cluster.kill(Role::Worker(0)));
    cluster.restart(Role::Master).unwrap();

    assert!(await_group(&cluster, 2) > version && cluster.pid(Role::Worker(2)) == survivor);
    let events = fs::read_to_string(cluster.job_dir().join("events.jsonl")).unwrap();
    assert!(!events.contains("loaded the checkpoint"), "{events}");
}

#[test]
fn a_record_that_kills_workers_is_named_and_one_that_kills_them_all_ends_the_job() {
    let sandbox = with_zoo(0);
    sandbox.write("train.csv", "x,label\n1,1\n2,2\n3,3\n4,666\n");
    let flags = format!(
        "--model-zoo zoo --training-data train.csv --model-def poisoned --label-type regression --shuffle false \
         --shuffle-block-records 1 --minibatch-size 1 --grads-to-wait 4 {ALLREDUCE}"
    );
    let job = |more: &str| harnessed(&sandbox, &format!("{flags} {more}")).servers(0);
    let team = job("--min-workers 5").workers(5).start().unwrap().wait().unwrap();
    assert!(
        team.cause.starts_with("3 workers died on minibatch 3") && team.cause.contains("rows 4 of"),
        "{}",
        team.cause
    );
    let alone =
        job("--max-relaunches 3").launcher(Launcher::Relaunching).start().unwrap().wait().unwrap();
    assert!(alone.cause.contains("went back to step 0 4 times"), "{}", alone.cause);
}

#[test]
fn a_worker_that_cannot_be_called_is_kept_out_and_a_stop_saves_past_a_frozen_one() {
    let sandbox = with_clicks(3000);
    let flags = format!(
        "{DENSE} {ALLREDUCE} --num-workers 3 --min-workers 3 --num-epochs 1000000 --silence-timeout 1h"
    );
    let job = sandbox.spawn(&format!("gradhive train --job-dir job {flags}"));
    sandbox.await_training("job");
    // A port of this test's own, which closes every connection.
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let wrong = format!("--silence-timeout 2 --advertise-addr {}", closed.local_addr().unwrap());
    std::thread::spawn(move || closed.incoming().for_each(drop));
    sandbox
        .spawn(&format!("gradhive-worker --worker-id 9 --job-dir job {wrong}"))
        .wait()
        .expect(1, "give it --host or --advertise-addr");
    let log = fs::read_to_string(sandbox.path("job/logs/worker-0.log")).unwrap();
    let taken =
        log.split("its replica listens on ").nth(1).unwrap().split_whitespace().next().unwrap();
    sandbox
        .spawn(&format!("gradhive-worker --worker-id 9 --job-dir job --silence-timeout 2 --advertise-addr {taken}"))
        .wait()
        .expect(1, "another process answers at");

    signal(sandbox.pid_of("--worker-id=0"), Signal::STOP);
    signal(sandbox.pid_of("--worker-id=1"), Signal::KILL);
    job.await_output("worker 1 was killed");
    sandbox.spawn("gradhive stop job").wait().expect(0, "");
    job.wait().expect(3, "saved a checkpoint");
}

#[test]
fn what_needs_servers_is_refused_with_the_alternative() {
    let sandbox = with_clicks(100);
    sandbox.write("job.toml", "num_ps_pods = 1");
    for (flags, expected) in [
        ("--use-async", "--use-async needs servers"),
        ("--sync-version-tolerance 1", "--sync-version-tolerance needs servers"),
        ("--prefetch", "--prefetch needs servers"),
        ("--num-ps-pods 1", "give --num-ps-pods 0"),
        ("job.toml", "give --num-ps-pods 0"),
        ("job.toml --num-ps-pods 0", "has the embedding table"),
    ] {
        let ended = sandbox.run(&format!(
            "gradhive train --model-def lr {CLICKS} {ALLREDUCE} --job-dir job {flags}"
        ));
        assert!(ended.expect(2, expected).stderr.contains("parameter-server"));
        assert!(sandbox.checkpoints("job").is_empty());
    }
}
