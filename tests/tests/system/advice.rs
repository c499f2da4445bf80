//! Jobs that are made slow or greedy on purpose. They mostly sleep, so they run side by side.

use std::time::Duration;

use gradhive_harness::Role;
use gradhive_tests::{Sandbox, wait_until};

use crate::{ZOO, harnessed, with_zoo};

const SLEEPY: &str = "--model-def sleepy --num-epochs 1000000000";

/// Waits until the job's only advice is of these kinds and says these things, in JSON and in words.
fn await_advice(sandbox: &Sandbox, job: &str, expected: &[(&str, &str)]) {
    wait_until(&format!("the advice is {expected:?}"), || {
        std::thread::sleep(Duration::from_millis(300));
        let found = sandbox.status(job)["advice"].take();
        let kinds = found.as_array().unwrap().iter().map(|advice| advice["kind"].as_str().unwrap());
        kinds.eq(expected.iter().map(|(kind, _)| *kind)).then_some(())?;
        let words = sandbox.spawn(&format!("gradhive status {job}")).wait().expect(0, "").stdout;
        expected.iter().all(|(_, text)| words.contains(&format!("advice: {text}"))).then_some(())
    });
}

#[test]
fn a_slow_worker_reader_or_server_spares_and_a_growing_table_each_get_their_advice() {
    let sandbox = with_zoo(600);
    let cases: [(_, _, &[_]); 3] = [
        (
            "compute_ms=50,more_ms=300",
            "--num-workers 2",
            &[("straggler", "Worker 1 is a straggler")],
        ),
        (
            "compute_ms=10,read_ms=200",
            "--num-workers 2 --grads-to-wait 1",
            &[("data", "The job waits on data"), ("spares", "The job has spares")],
        ),
        (
            "compute_ms=50,new_rows=10",
            "--use-async",
            &[("memory", "At this rate ps 0 runs out of memory")],
        ),
    ];
    let jobs = cases.map(|(params, flags, _)| {
        sandbox.spawn(&format!(
            "gradhive train {ZOO} {SLEEPY} --job-dir {params} --model-params {params} {flags}"
        ))
    });
    let flags = format!("{ZOO} {SLEEPY} --model-params compute_ms=50");
    let far = harnessed(&sandbox, &flags)
        .workers(1)
        .servers(2)
        .job_dir(sandbox.path("far"))
        .start()
        .unwrap();
    far.wait_for_version(1).unwrap();
    far.delay(Role::Server(1), Duration::from_millis(50)).unwrap();

    // The last grows for as long as it runs.
    for (job, (folder, _, expected)) in jobs.into_iter().zip(cases).rev() {
        job.await_output("sleepy:");
        await_advice(&sandbox, folder, expected);
        sandbox.spawn(&format!("gradhive stop {folder}")).wait().expect(0, "");
        job.wait().expect(3, "");
    }
    await_advice(&sandbox, "far", &[("servers", "The job waits on ps 1")]);
    assert_eq!(sandbox.status(cases[0].0)["advice"][0]["kind"], "straggler", "it outlasts the job");
}
