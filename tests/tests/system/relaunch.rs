//! What `gradhive train` relaunches, and when it gives up.

use std::os::unix::fs::PermissionsExt;

use gradhive_harness::{Launcher, Role};
use gradhive_tests::{CLICKS, signal, wait_until};
use rustix::process::Signal;

use crate::{NEVER, ZOO, harnessed, with_zoo};

#[test]
fn a_minibatch_that_kills_every_worker_fails_the_job_with_its_file_and_rows() {
    let sandbox = with_zoo(1);
    let row = |number: u32| {
        format!("{number},{}\n", if number == 137 { 666.0 } else { f64::from(number) + 0.5 })
    };
    sandbox.write(
        "train.csv",
        (1..=400).fold("x,label\n".to_owned(), |text, number| text + &row(number)),
    );
    for (job, flags) in ["--grads-to-wait 3", "--use-async --num-workers 2", "--shuffle false"]
        .into_iter()
        .enumerate()
    {
        let ended = sandbox
            .run(&format!("gradhive train --job-dir job{job} {ZOO} --model-def poisoned {flags}"))
            .expect(1, "3 workers died on minibatch");
        let cause = sandbox.summary(&format!("job{job}")).cause;
        let (rows, file) =
            cause.split_once("which is rows ").unwrap().1.split_once(" of ").unwrap();
        let number = |text: Option<&str>| text.unwrap().parse::<u32>().unwrap();
        let has_it = rows.split(", ").any(|run| {
            (number(run.split(" to ").next())..=number(run.split(" to ").last())).contains(&137)
        });
        assert!(has_it && file.contains("train.csv") && cause.contains("SIGABRT"), "{ended:?}");
    }
}

#[test]
fn a_worker_that_keeps_running_out_of_memory_uses_up_its_budget_and_the_cause_is_named() {
    let sandbox = with_zoo(1000);
    let ended = sandbox
        .run(&format!("gradhive train --job-dir job {ZOO} --model-def leaky --max-relaunches 3"));
    ended.expect(1, "worker 0 has used up --max-relaunches 3; the last time, worker 0 was killed by SIGKILL, perhaps for lack of memory");
    let summary = sandbox.summary("job");
    assert_eq!((summary.recoveries.len(), summary.model_version), (4, 8), "{summary:?}");
    assert_eq!(sandbox.checkpoints("job").pop().unwrap().0, 8);
}

#[test]
fn three_rollbacks_with_no_progress_fail_the_job() {
    let sandbox = with_zoo(2000);
    let job = harnessed(&sandbox, &format!("{CLICKS} --model-def lr --num-epochs 4000000000"));
    let cluster = job.launcher(Launcher::Train).silence_timeout(NEVER).start().unwrap();
    cluster.wait_for_version(20).unwrap();
    // With no checkpoint to go back to, the job would wait for the frozen worker's first weights.
    cluster.wait_until("it is saved", |status| status.checkpoint_version.is_some()).unwrap();
    assert!(cluster.freeze(Role::Worker(0)));
    for recoveries in 0..3 {
        cluster.wait_until("it has recovered", |status| status.recoveries == recoveries).unwrap();
        assert!(cluster.kill(Role::Server(0)));
    }
    let outcome = cluster.wait().unwrap();
    assert!(
        outcome.exit_code == Some(1)
            && outcome
                .cause
                .contains("3 times with no progress between them; the last time, ps 0 was killed"),
        "{outcome:?}"
    );
}

#[test]
fn a_worker_that_hangs_before_it_joins_is_replaced() {
    let sandbox = with_zoo(100);
    sandbox.write(
        "hangs",
        "#!/bin/sh\n[ -e once ] || { touch once; sleep 1000; }\nexec ./zoo \"$@\"\n",
    );
    std::fs::set_permissions(sandbox.path("hangs"), PermissionsExt::from_mode(0o755)).unwrap();
    let flags =
        "--model-zoo hangs --model-def visits --training-data train.csv --connect-timeout 20";
    sandbox
        .run(&format!("gradhive train --job-dir job {flags}"))
        .expect(0, "worker 0 didn't join in 10s");
}

#[test]
fn replacements_are_started_together() {
    let sandbox = with_zoo(2000);
    // While the file `hold` exists, no worker gets past its start.
    sandbox.write("held", "#!/bin/sh\nwhile [ -e hold ]; do sleep 0.05; done\nexec ./zoo \"$@\"\n");
    std::fs::set_permissions(sandbox.path("held"), PermissionsExt::from_mode(0o755)).unwrap();
    let flags =
        "--model-zoo held --model-def visits --training-data train.csv --num-epochs 4000000000";
    let _job = sandbox
        .spawn(&format!("gradhive train --job-dir job {flags} --num-workers 4 --min-workers 4"));
    sandbox.await_training("job");
    sandbox.write("hold", "");
    let matching = |text: &str| {
        sandbox.processes().into_iter().filter(|(_, line)| line.contains(text)).collect::<Vec<_>>()
    };
    matching("./zoo --worker-id").into_iter().for_each(|(pid, _)| signal(pid, Signal::KILL));
    wait_until("all four are starting", || {
        (0..4).all(|id| !matching(&format!("held --worker-id={id}")).is_empty()).then_some(())
    });
}
