//! Every job ends, with a truthful status and a named cause, and leaves no process.

use gradhive_storage::JobStatus;
use gradhive_tests::{CLICKS, Process, Sandbox, signal, wait_until, with_clicks};
use rustix::process::Signal;

const ENDLESS: &str = "--model-def lr --num-epochs 4000000000 --num-workers 2 --num-ps-pods 2";

fn running(flags: &str) -> (Sandbox, Process) {
    let sandbox = with_clicks(2000);
    let job = sandbox.spawn(&format!("gradhive train --job-dir job {CLICKS} {ENDLESS} {flags}"));
    sandbox.await_training("job");
    (sandbox, job)
}

#[track_caller]
fn assert_ended(sandbox: &Sandbox, status: JobStatus, cause: &str) {
    sandbox.await_no_process();
    let summary = sandbox.summary("job");
    assert!(summary.status == status && summary.cause.contains(cause), "{summary:?}");
}

#[test]
fn a_signal_stops_the_job_after_a_checkpoint() {
    for (sent, code, cause) in
        [(Signal::INT, 130, "stopped by SIGINT"), (Signal::TERM, 143, "stopped by SIGTERM")]
    {
        let (sandbox, job) = running("");
        signal(job.pid(), sent);
        job.wait().expect(code, cause);
        assert_ended(&sandbox, JobStatus::Stopped, cause);
        assert_eq!(
            sandbox.checkpoints("job").pop().unwrap().0,
            sandbox.summary("job").model_version
        );
    }
}

#[test]
fn sigterm_to_every_process_at_once_still_takes_a_checkpoint() {
    let join = "gradhive join --job-dir job --num-workers 2 --train --";
    for starts in [["gradhive train --job-dir job --num-workers 2"].as_slice(), &[join; 2]] {
        let sandbox = with_clicks(2000);
        let job = "--model-def lr --num-epochs 4000000000 --num-ps-pods 2";
        let commands = Vec::from_iter(
            starts.iter().map(|start| sandbox.spawn(&format!("{start} {CLICKS} {job}"))),
        );
        sandbox.await_training("job");
        // As Slurm does. Frozen first, so that none has ended before its turn comes.
        let everyone = sandbox.processes();
        for sent in [Signal::STOP, Signal::TERM, Signal::CONT] {
            everyone.iter().for_each(|&(pid, _)| signal(pid, sent));
        }
        commands.into_iter().for_each(|own| drop(own.wait().expect(143, "stopped by SIGTERM")));
        assert_ended(&sandbox, JobStatus::Stopped, "SIGTERM");
        assert_eq!(
            sandbox.checkpoints("job").pop().unwrap().0,
            sandbox.summary("job").model_version
        );
    }
}

#[test]
fn a_signal_stops_the_job_even_if_the_master_is_frozen() {
    let (sandbox, job) = running("--silence-timeout 3");
    signal(sandbox.pid_of("gradhive-master"), Signal::STOP);
    signal(job.pid(), Signal::INT);
    job.wait().expect(130, "stopped by SIGINT");
    assert_ended(&sandbox, JobStatus::Stopped, "SIGINT");
}

#[test]
fn with_no_relaunch_the_loss_of_a_server_or_the_master_fails_the_job_by_name() {
    // With no relaunch to spare, any process that a busy machine stalls for that long ends the job.
    for (victim, sent, silence, cause) in [
        ("--ps-id=1", Signal::KILL, "1h", "ps 1 was killed by SIGKILL"),
        ("--ps-id=0", Signal::STOP, "10s", "ps 0 was silent for 10s"),
        ("gradhive-master", Signal::KILL, "1h", "the master was killed by SIGKILL"),
        ("gradhive-master", Signal::STOP, "10s", "the master was silent for 5s"),
    ] {
        let (sandbox, job) = running(&format!("--silence-timeout {silence} --max-relaunches 0"));
        signal(sandbox.pid_of(victim), sent);
        job.wait().expect(1, &format!("has used up --max-relaunches 0; the last time, {cause}"));
        assert_ended(&sandbox, JobStatus::Failed, cause);
    }
}

#[test]
fn nothing_outlives_the_command_and_the_master_and_the_same_command_resumes() {
    let sandbox = with_clicks(2000);
    let flags = format!(
        "{CLICKS} --model-def wide_deep --minibatch-size 10 --num-epochs 8 --num-workers 2 --num-ps-pods 2"
    );
    let command = format!("gradhive train --job-dir job {flags} --silence-timeout 3");
    let job = sandbox.spawn(&command);
    wait_until("an epoch is saved", || {
        sandbox.checkpoints("job").into_iter().find(|saved| saved.0 > 0)
    });
    // Frozen first, so that neither can clean up after the other.
    let both = [job.pid(), sandbox.pid_of("gradhive-master")];
    both.into_iter().for_each(|pid| signal(pid, Signal::STOP));
    both.into_iter().rev().for_each(|pid| signal(pid, Signal::KILL));
    job.wait();
    sandbox.await_no_process();
    let log = std::fs::read_to_string(sandbox.path("job/logs/ps-0.log")).unwrap();
    assert!(log.contains("gave up on the master"), "{log}");
    assert_eq!(sandbox.status("job")["status"], "interrupted");

    sandbox.run(&command).expect(0, "resuming from the checkpoint of step");
    sandbox.train("calm", &flags);
    assert!(sandbox.export_files("job") == sandbox.export_files("calm"));
}

#[test]
fn a_worker_that_dies_before_it_joins_fails_the_job_by_name() {
    let sandbox = with_clicks(100);
    sandbox
        .run(&format!(
            "gradhive train --job-dir job {CLICKS} --model-def lr --model-zoo /bin/false"
        ))
        .expect(1, "worker 0 exited with status 1");
    assert_ended(&sandbox, JobStatus::Failed, "worker-0.log");
}

#[test]
fn a_process_that_starts_after_the_end_exits() {
    let sandbox = with_clicks(100);
    sandbox.train("job", &format!("{CLICKS} --model-def lr"));
    let late = [
        "gradhive-worker --worker-id 5",
        "GRADHIVE_TOKEN=old gradhive-ps --ps-id 0 --master-addr 127.0.0.1:PORT",
    ];
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port().to_string();
    let late = late.map(|role| {
        sandbox
            .spawn(&format!("{} --job-dir job --connect-timeout 1h", role.replace("PORT", &port)))
    });
    late.into_iter().for_each(|role| drop(role.wait().expect(0, "")));
}

#[test]
fn a_timeout_fails_the_job() {
    let sandbox = with_clicks(2000);
    sandbox
        .run(&format!("gradhive train --job-dir job {CLICKS} {ENDLESS} --timeout 1s"))
        .expect(1, "--timeout of 1s");
    assert_ended(&sandbox, JobStatus::Failed, "--timeout");
}

#[test]
fn a_running_jobs_folder_is_refused_to_another_job_and_to_a_second_master() {
    let (sandbox, _job) = running("");
    let start = |program: &str| {
        sandbox.spawn(&format!("{program} --job-dir job {CLICKS} {ENDLESS}")).wait()
    };
    start("gradhive train --seed 4").expect(2, "seed was 0 and is now 4");
    start("gradhive-master").expect(2, "holds a running job");
}
