//! `gradhive join --train`: gradhive's own roles in a scheduler's slots.

use gradhive_tests::{CLICKS, Process, Sandbox, signal, with_clicks};
use rustix::process::Signal;

const JOB: &str = "--model-def wide_deep --grads-to-wait 2 --minibatch-size 50";

fn slot(sandbox: &Sandbox, flags: &str, job: &str) -> Process {
    sandbox.spawn(&format!(
        "gradhive join --job-dir job --num-workers 2 {flags} --train -- {CLICKS} {JOB} {job}"
    ))
}

#[test]
fn slots_outlive_lost_processes_and_lost_slots_with_the_bytes_of_a_local_job() {
    let sandbox = with_clicks(2000);
    let start = |job: &str| {
        slot(&sandbox, "--roles master=1", &format!("--num-ps-pods 3 --checkpoint-steps 20 {job}"))
    };
    let (mut slots, version) = (Vec::new(), || sandbox.status("job")["model_version"].as_u64());
    for role in ["ps 0, ps 2, worker 0", "ps 1, worker 1", "the master"] {
        slots.push(start("--num-epochs 1000000"));
        slots.last().unwrap().await_output(&format!("this slot runs {role}"));
    }
    let go_on = || {
        let before = version();
        gradhive_tests::wait_until("it goes on", || {
            (version() > before.map(|step| step + 20)).then_some(())
        });
    };
    sandbox.await_training("job");
    signal(sandbox.pid_of("--ps-id=2"), Signal::KILL);
    go_on();
    for lost in [1, 2] {
        signal(slots[lost].pid(), Signal::KILL);
        std::mem::replace(&mut slots[lost], start("--num-epochs 1000000")).wait();
        go_on();
    }
    signal(slots[2].pid(), Signal::TERM);
    slots
        .into_iter()
        .zip([3, 3, 143])
        .for_each(|(slot, code)| drop(slot.wait().expect(code, "stopped by SIGTERM")));
    sandbox.await_no_process();

    let stopped = sandbox.checkpoints("job").pop().unwrap();
    let steps = stopped.0;
    sandbox.train("local", &format!("{CLICKS} {JOB} --num-epochs 1000000 --max-steps {steps}"));
    assert_eq!(
        sandbox.evaluate("--model local --validation-data test.csv"),
        sandbox.evaluate(&format!("--model {} --validation-data test.csv", stopped.1.display()))
    );
}

#[test]
fn slots_end_with_the_job_and_the_same_command_goes_on_with_it() {
    let sandbox = with_clicks(2000);
    for epochs in [1, 1, 2] {
        let slots = ["--role ps", "--rank 1", "--rank 0"].map(|place| {
            slot(
                &sandbox,
                &format!("--roles ps=1 {place}"),
                &format!("--min-workers 2 --num-epochs {epochs}"),
            )
        });
        slots.into_iter().for_each(|slot| drop(slot.wait().expect(0, "")));
        sandbox.await_no_process();
    }
    sandbox.train("local", &format!("{CLICKS} {JOB} --num-epochs 2"));
    assert!(sandbox.export_files("job") == sandbox.export_files("local"));
    slot(&sandbox, "--rank 1", "--seed 5").wait().expect(2, "holds another job");
    sandbox
        .run("gradhive run --job-dir job --num-workers 1 -- true")
        .expect(2, "holds a job of `gradhive train`");
}

#[test]
fn a_slot_that_cannot_take_part_says_why() {
    let sandbox = with_clicks(100);
    slot(&sandbox, "", "--num-workers 3")
        .wait()
        .expect(2, "--num-workers follows from the flags of `join`");
    slot(&sandbox, "--role chief", "").wait().expect(2, "`chief` is no role");
    slot(&sandbox, "--rank 1 --connect-timeout 0.2", "")
        .wait()
        .expect(1, "the master's slot has been missing");
    let waiting = slot(&sandbox, "--rank 1", "--label nothing");
    waiting.await_output("this slot runs");
    slot(&sandbox, "--rank 1 --connect-timeout 0.2", "").wait().expect(2, "arrived twice");
    slot(&sandbox, "--roles ps=1 --connect-timeout 0.2", "")
        .wait()
        .expect(2, "has --roles ps=1, but rank 1");
    slot(&sandbox, "--rank 0", "--label nothing").wait().expect(2, "`nothing`");
    waiting.wait().expect(2, "`nothing`");
    sandbox.await_no_process();
}
