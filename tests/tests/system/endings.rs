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
    wait_until("no process is left", || sandbox.processes().is_empty().then_some(()));
    let summary = sandbox.summary("job");
    assert!(summary.status == status && summary.cause.contains(cause), "{summary:?}");
}

#[test]
fn a_signal_stops_the_job() {
    for (sent, code, cause) in
        [(Signal::INT, 130, "stopped by SIGINT"), (Signal::TERM, 143, "stopped by SIGTERM")]
    {
        let (sandbox, job) = running("");
        signal(job.pid(), sent);
        job.wait().expect(code, cause);
        assert_ended(&sandbox, JobStatus::Stopped, cause);
    }
}

#[test]
fn a_signal_stops_the_job_even_if_the_master_is_frozen() {
    let (sandbox, job) = running("");
    signal(sandbox.pid_of("gradhive-master"), Signal::STOP);
    signal(job.pid(), Signal::INT);
    job.wait().expect(130, "stopped by SIGINT");
    assert_ended(&sandbox, JobStatus::Stopped, "SIGINT");
}

#[test]
fn the_death_of_the_command_stops_the_job() {
    let (sandbox, job) = running("");
    signal(job.pid(), Signal::KILL);
    job.wait();
    assert_ended(&sandbox, JobStatus::Stopped, "SIGTERM");
}

#[test]
fn the_loss_of_a_server_or_the_master_fails_the_job_by_name() {
    for (victim, sent, cause) in [
        ("--ps-id=1", Signal::KILL, "ps 1 was killed by SIGKILL"),
        ("--ps-id=0", Signal::STOP, "gave up on ps 0 at 127.0.0.1:"),
        ("gradhive-master", Signal::KILL, "the master was killed by SIGKILL"),
        ("gradhive-master", Signal::STOP, "the master was silent for 3s"),
    ] {
        let (sandbox, job) = running("--silence-timeout 3");
        signal(sandbox.pid_of(victim), sent);
        job.wait().expect(1, cause);
        assert_ended(&sandbox, JobStatus::Failed, cause);
    }
}

#[test]
fn servers_and_workers_end_by_themselves_when_the_command_and_the_master_are_both_gone() {
    let (sandbox, job) = running("--silence-timeout 3");
    // Frozen first, so that neither can clean up after the other.
    let both = [job.pid(), sandbox.pid_of("gradhive-master")];
    both.into_iter().for_each(|pid| signal(pid, Signal::STOP));
    both.into_iter().rev().for_each(|pid| signal(pid, Signal::KILL));
    job.wait();
    wait_until("no process is left", || sandbox.processes().is_empty().then_some(()));
    let log = std::fs::read_to_string(sandbox.path("job/logs/ps-0.log")).unwrap();
    assert!(log.contains("gave up on the master"), "{log}");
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
fn a_running_jobs_folder_is_refused_to_another() {
    let (sandbox, _job) = running("");
    sandbox
        .spawn(&format!("gradhive train --job-dir job {CLICKS} {ENDLESS}"))
        .wait()
        .expect(2, "holds a running job");
}
