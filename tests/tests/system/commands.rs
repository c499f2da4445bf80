//! `status`, `scale`, `stop`, `logs`, `--detach`, and running `train` again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gradhive_tests::{CLICKS, Sandbox, signal, wait_until, with_clicks};
use rustix::process::Signal;
use serde_json::Value;

use crate::NOISY;

fn count(status: &Value, role: &str) -> usize {
    let processes = status["processes"].as_array().unwrap();
    processes.iter().filter(|process| process["role"] == role && process["addr"] != "").count()
}

fn await_status(sandbox: &Sandbox, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    wait_until(what, || Some(sandbox.live_status("job")).filter(&holds))
}

fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                [(path.clone(), std::fs::read(path).unwrap())].into()
            }
        })
        .collect()
}

#[test]
fn a_detached_job_is_watched_scaled_joined_stopped_and_resumed_without_changing_a_bit() {
    let sandbox = with_clicks(3001);
    let flags = format!("{CLICKS} {NOISY} --export last");
    let say = |line: &str| sandbox.spawn(&format!("gradhive {line}")).wait();
    let endless = format!("train --job-dir job {flags} --num-epochs 4000000000 --num-ps-pods 2");
    assert!(say(&format!("{endless} --detach")).expect(0, "").stdout.ends_with("/job\n"));
    let status =
        await_status(&sandbox, "it trains", |status| status["model_version"].as_u64() > Some(0));
    assert_eq!(
        (&status["status"], status["records_total"].as_u64()),
        (&"running".into(), Some(3001 * 4_000_000_000))
    );
    assert_eq!(status["processes"][1]["pid"], sandbox.pid_of("--ps-id=0"));

    assert!(
        say("scale job --num-workers 5 --num-ps-pods 3")
            .expect(0, "")
            .stdout
            .contains("1 worker will stand by")
    );
    sandbox.await_event("job", "on 3 servers: no step is redone");
    await_status(&sandbox, "five workers have joined", |status| count(status, "worker") == 5);
    let words = wait_until("the master answers", || {
        Some(say("status job").expect(0, "").stdout)
            .filter(|said| !said.contains("isn't answering"))
    });
    assert!(words.contains("note: --grads-to-wait is 4"), "{words}");
    say("scale job --num-workers 1 --num-ps-pods 1").expect(0, "");
    say("scale job --num-ps-pods 0").expect(2, "--num-ps-pods is 0; it must be at least 1");
    await_status(&sandbox, "the rest have gone", |status| {
        status["processes"].as_array().unwrap().len() == 3
    });
    let by_hand = sandbox.spawn("gradhive-worker --worker-id 7 --job-dir job");
    await_status(&sandbox, "it has joined", |status| count(status, "worker") == 2);

    let (attached, following) = (
        sandbox.spawn(&format!("gradhive {endless}")),
        sandbox.spawn("gradhive logs job --follow --role master"),
    );
    attached.await_output("following it");
    assert!(say("stop job").expect(0, "").stdout.contains("resumes it from step"));
    attached.wait().expect(3, "stopped by `gradhive stop`");
    by_hand.wait().expect(0, "");
    assert!(following.wait().expect(0, "").stdout.contains("the job has ended"));
    sandbox.await_no_process();
    let stopped = sandbox.summary("job");
    assert!(
        sandbox.status("job")["status"] == "stopped" && stopped.recoveries.is_empty(),
        "{stopped:?}"
    );
    assert_eq!(
        say("logs job --role worker --id 4 --tail 1").expect(0, "").stdout.lines().count(),
        1
    );
    say("scale job --num-workers 2").expect(2, "isn't running");
    say("status train.csv").expect(2, "is not a job folder");

    let steps = format!("{flags} --max-steps {} --num-epochs 4000000000", stopped.model_version);
    sandbox.train("calm", &steps);
    assert_eq!(
        sandbox.evaluate("--model job --validation-data test.csv"),
        sandbox.summary("calm").metrics
    );
}

#[test]
fn detach_reports_a_mistake() {
    let sandbox = with_clicks(100);
    sandbox
        .run(&format!("gradhive train --detach --job-dir job {CLICKS} --model-def deep_fm"))
        .expect(2, "did you mean `deepfm`");
}

#[test]
fn a_retry_attaches_to_the_job_of_a_killed_command_and_takes_over_its_care() {
    let sandbox = with_clicks(20_001);
    let flags = format!("{CLICKS} {NOISY} --num-epochs 6");
    let first = sandbox.spawn(&format!("gradhive train --job-dir job {flags}"));
    sandbox.await_training("job");
    let worker = sandbox.pid_of("--worker-id=0");
    signal(worker, Signal::STOP);
    signal(first.pid(), Signal::KILL);
    first.wait();

    let retry = sandbox.spawn(&format!("gradhive train --job-dir job {flags}"));
    retry.await_output("following it");
    signal(sandbox.pid_of("gradhive-master"), Signal::KILL);
    signal(worker, Signal::CONT);
    retry.wait().expect(0, "A new master takes over");
    sandbox.train("calm", &flags);
    assert!(sandbox.export_files("job") == sandbox.export_files("calm"));
}

#[test]
fn a_finished_job_is_left_alone_unless_it_is_given_more_epochs() {
    let sandbox = with_clicks(1001);
    let flags =
        format!("{CLICKS} --model-def deepfm --validation-data test.csv --minibatch-size 50");
    sandbox.train("job", &format!("{flags} --num-epochs 2 --num-workers 3"));
    let (before, again) = (files(&sandbox.path("job")), |more: &str| {
        sandbox.run(&format!("gradhive train --job-dir job {flags} {more}"))
    });
    again("--num-epochs 2 --num-ps-pods 2 --log-level debug").expect(0, "already succeeded");
    again("--num-epochs 1").expect(2, "num_epochs was 2 and is now 1");
    again("--num-epochs 3 --grads-to-wait 2").expect(2, "grads_to_wait was 3 and is now 2");
    let data = std::fs::read_to_string(sandbox.path("train.csv")).unwrap();
    sandbox.write("train.csv", data.replacen(",u1,", ",u2,", 1));
    again("--num-epochs 3").expect(2, "train.csv has other contents");
    assert!(files(&sandbox.path("job")) == before);

    // Written anew, with the first contents.
    sandbox.write("train.csv", data);
    again("--num-epochs 4 --num-ps-pods 3").expect(0, "resuming from the checkpoint of step 14");
    sandbox.train("straight", &format!("{flags} --num-epochs 4 --grads-to-wait 3"));
    assert!(sandbox.export_files("job") == sandbox.export_files("straight"));
}

#[test]
fn data_that_changes_under_a_running_job_fails_it() {
    let sandbox = with_clicks(2000);
    let job = sandbox.spawn(&format!(
        "gradhive train --job-dir job {CLICKS} --model-def lr --num-epochs 4000000000"
    ));
    sandbox.await_training("job");
    let data = std::fs::read_to_string(sandbox.path("train.csv")).unwrap();
    sandbox.write("new.csv", data.replacen(",u1,", ",u2,", 1));
    std::fs::rename(sandbox.path("new.csv"), sandbox.path("train.csv")).unwrap();
    job.wait().expect(2, "train.csv has other contents");
}

#[test]
fn a_job_that_timed_out_resumes_where_it_was() {
    let sandbox = with_clicks(20_000);
    let line = format!(
        "gradhive train --job-dir job {CLICKS} --model-def lr --use-async --num-workers 2 --num-ps-pods 2 --num-epochs 4000000000"
    );
    let version = (1..).find_map(|seconds| {
        sandbox.run(&format!("{line} --timeout {}", 2 * seconds)).expect(1, "--timeout");
        Some(sandbox.summary("job").model_version).filter(|&version| version > 0)
    });
    sandbox
        .spawn(&line)
        .await_output(&format!("resuming from the checkpoint of step {}:", version.unwrap()));
}
