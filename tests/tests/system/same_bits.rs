//! A synchronous job's export doesn't depend on who computed it.

use gradhive_tests::{CLICKS, Sandbox, in_repo, signal, wait_until, with_clicks};
use rustix::process::Signal;

const NOISY: &str = "--model-def deepfm --model-params dim=5,hidden=[24,9],dropout=0.3,batch_norm=true \
                     --validation-data test.csv --minibatch-size 50 --grads-to-wait 4";

#[track_caller]
fn assert_same_on_any_cluster(sandbox: &Sandbox, flags: &str) {
    let exports = [(1, 1), (2, 3), (4, 2)].map(|(workers, servers)| {
        let job = format!("job-{workers}-{servers}");
        sandbox.train(
            &job,
            &format!(
                "{flags} --num-workers {workers} --min-workers {workers} --num-ps-pods {servers}"
            ),
        );
        sandbox.export_files(&job)
    });
    assert!(exports[0].len() >= 3 && exports.iter().all(|export| *export == exports[0]));
}

#[test]
fn census_is_the_same_on_any_cluster() {
    let sandbox = Sandbox::default();
    sandbox.link("examples", &in_repo("examples"));
    assert_same_on_any_cluster(&sandbox, "examples/census.toml --grads-to-wait 4");
}

/// Each epoch ends with a step of one lane, and one minibatch has a single record.
#[test]
fn so_is_a_model_with_dropout_batch_norm_clipping_and_a_plateau() {
    let sandbox = with_clicks(3001);
    let flags = "--num-epochs 4 --clip-norm 0.5 --weight w --evaluation-steps 5 --learning-rate 0.05 \
                 --learning-rate-scheduler plateau(factor=0.5)";
    assert_same_on_any_cluster(&sandbox, &format!("{CLICKS} {NOISY} {flags}"));
    let variance = &sandbox.weights("job-1-1")["mlp.0.norm.running_var"];
    assert!(variance.iter().all(|&value| value != 1.0), "the statistics reach the export");
}

#[test]
fn another_seed_gives_other_bits() {
    let sandbox = with_clicks(500);
    sandbox.train("a", &format!("{CLICKS} {NOISY}"));
    sandbox.train("b", &format!("{CLICKS} {NOISY} --seed 1"));
    assert!(sandbox.weights("a").iter().zip(sandbox.weights("b")).all(|((_, a), (_, b))| *a != b));
}

#[test]
fn the_lanes_of_a_killed_or_frozen_and_thawed_worker_are_taken_over_without_changing_a_bit() {
    let sandbox = with_clicks(3001);
    let flags = format!("{CLICKS} {NOISY} --num-epochs 20 --export last --num-ps-pods 2");
    sandbox.train("calm", &flags);
    let job = sandbox.spawn(&format!(
        "gradhive train --job-dir rough {flags} --num-workers 3 --min-workers 3 --silence-timeout 5"
    ));
    sandbox.await_training("rough");
    let frozen = sandbox.pid_of("--worker-id=0");
    signal(frozen, Signal::STOP);
    signal(sandbox.pid_of("--worker-id=1"), Signal::KILL);
    let events = || std::fs::read_to_string(sandbox.path("rough/events.jsonl")).ok();
    wait_until("it is given up on", || events().filter(|text| text.contains("silent")));
    signal(frozen, Signal::CONT);
    let ended = job.wait().expect(0, "worker 1 was killed by SIGKILL");
    ended.expect(0, "worker 0 was silent for 5s");
    assert!(sandbox.export_files("calm") == sandbox.export_files("rough"));
}
