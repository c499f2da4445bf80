//! `gradhive run` and `gradhive join`, around shell scripts. `tests/integrations` has real frameworks.

use std::collections::BTreeMap;
use std::fs;

use gradhive_tests::{Process, S3Server, Sandbox, http, signal, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

/// Never ends by itself, and nor does its child.
const IDLE: &str = "sleep 100000 & echo ready; wait";
const SAVE: &str = "env -0 > $GRADHIVE_ROLE-$GRADHIVE_INDEX.env";

fn with_script(script: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.write("script", script);
    sandbox
}

fn join(sandbox: &Sandbox, flags: &str) -> Process {
    sandbox.spawn(&format!("gradhive join --job-dir job {flags} -- sh script"))
}

fn summary(sandbox: &Sandbox) -> Value {
    serde_json::from_slice(&fs::read(sandbox.path("job/summary.json")).unwrap()).unwrap()
}

fn saved(sandbox: &Sandbox, copy: &str) -> BTreeMap<String, String> {
    let text = fs::read_to_string(sandbox.path(&format!("{copy}.env"))).unwrap();
    text.split('\0')
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

#[track_caller]
fn all_end(sandbox: &Sandbox, copies: impl IntoIterator<Item = Process>, code: i32, text: &str) {
    copies.into_iter().for_each(|copy| drop(copy.wait().expect(code, text)));
    sandbox.await_no_process();
}

#[test]
fn slots_on_two_hosts_get_every_frameworks_variables() {
    let sandbox = with_script(SAVE);
    let slots = [("--rank 1", 1, "4,5,6"), ("--rank 0", 2, "a,b"), ("--role chief", 1, "4,5,6"), ("--role ps", 2, "a,b")].map(|(place, host, gpus)| {
        sandbox.spawn(&format!(
            "CUDA_VISIBLE_DEVICES={gpus} no_proxy=mine RANK=9 gradhive join --job-dir job --num-workers 4 --procs-per-host 2 --roles ps=1,chief=1 \
             --gpus-per-worker 1 --helper-linger 1h --advertise-addr 127.0.0.{host} {place} -- sh script"
        ))
    });
    all_end(&sandbox, slots, 0, "");
    let names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_RANK HOROVOD_LOCAL_SIZE \
                 HOROVOD_CROSS_RANK HOROVOD_CROSS_SIZE GROUP_RANK GROUP_WORLD_SIZE CUDA_VISIBLE_DEVICES";
    let addrs = Vec::from_iter(
        summary(&sandbox)["ranks"].as_array().unwrap().iter().map(|rank| rank["addr"].clone()),
    );
    for (copy, values) in [
        ("chief-0", "0 5 0 3 0 5 0 3 0 2 0 2 4"),
        ("worker-0", "1 5 0 2 1 5 0 2 1 2 1 2 a"),
        ("worker-1", "2 5 1 2 2 5 1 2 0 2 1 2 b"),
        ("worker-2", "3 5 1 3 3 5 1 3 1 2 0 2 5"),
        ("worker-3", "4 5 2 3 4 5 2 3 0 1 0 2 6"),
        ("ps-0", "- - - - - - - - - - - - "),
    ] {
        let (found, (role, index)) = (saved(&sandbox, copy), copy.split_once('-').unwrap());
        assert_eq!(
            Vec::from_iter(
                names.split_whitespace().map(|name| found.get(name).map_or("-", String::as_str))
            )
            .join(" "),
            values
        );
        assert_eq!(addrs[0], format!("{}:{}", found["MASTER_ADDR"], found["MASTER_PORT"]));
        assert_eq!(found["no_proxy"], "127.0.0.1,127.0.0.2,mine");
        let cluster = json!({"chief": addrs[..1], "worker": addrs[1..5], "ps": addrs[5..]});
        assert_eq!(
            found["TF_CONFIG"].parse::<Value>().unwrap(),
            json!({"cluster": cluster, "task": {"type": role, "index": index.parse::<u32>().unwrap()}})
        );
    }
}

#[test]
fn copies_get_what_torchrun_sets_and_share_the_cores_unless_told_otherwise() {
    let sandbox = with_script(SAVE);
    let variables = |start: &str, flags: &str| {
        sandbox.run(&format!("{start} gradhive run {flags} -- sh script")).expect(0, "");
        saved(&sandbox, "worker-0")
    };
    let found = variables("TORCHELASTIC_USE_AGENT_STORE=True", "--num-workers 2 --max-restarts 3");
    let share = (std::thread::available_parallelism().unwrap().get() / 2).max(1).to_string();
    for (name, value) in [
        ("ROLE_RANK", "0"),
        ("ROLE_WORLD_SIZE", "2"),
        ("TORCHELASTIC_RESTART_COUNT", "0"),
        ("TORCHELASTIC_MAX_RESTARTS", "3"),
        ("TORCHELASTIC_USE_AGENT_STORE", "False"),
        ("TORCHELASTIC_RUN_ID", &saved(&sandbox, "worker-1")["TORCHELASTIC_RUN_ID"]),
        ("OMP_NUM_THREADS", &std::env::var("OMP_NUM_THREADS").unwrap_or(share)),
    ] {
        assert_eq!(found[name], value, "{name}");
    }
    let next = variables("OMP_NUM_THREADS=7", "--num-workers 2");
    assert_eq!(next["OMP_NUM_THREADS"], "7");
    assert_ne!(next["TORCHELASTIC_RUN_ID"], found["TORCHELASTIC_RUN_ID"]);
}

#[test]
fn arguments_arrive_as_given_output_is_prefixed_and_helpers_end_with_the_workers() {
    let sandbox =
        with_script(&format!(r#"[ "$RANK" ] || {{ {IDLE}; }}; printf '<%s>' "$@"; echo oh >&2"#));
    let ended = sandbox.run("gradhive run --job-dir job --num-workers 2 --roles evaluator=1 -- sh script $(x);* --a_b --help").expect(0, "[worker 1] oh\n");
    assert!(ended.stdout.contains("[worker 0] <$(x);*><--a_b><--help>\n"), "{}", ended.stdout);
    assert!(
        fs::read_to_string(sandbox.path("job/logs/worker-1.log")).unwrap().contains("<--help>")
    );
    let end = summary(&sandbox);
    let ranks = end["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| json!([rank["role"], rank["rank"], rank["exit_code"]]));
    assert_eq!(
        json!([end["status"], Vec::from_iter(ranks)]),
        json!(["succeeded", [["worker", 0, 0], ["worker", 1, 0], ["evaluator", null, null]]])
    );
}

#[test]
fn one_failure_ends_all_even_those_that_ignore_sigterm_and_a_restart_is_counted() {
    let sandbox = with_script(&format!(
        r#"[ $GRADHIVE_ATTEMPT = 2 ] && exit; [ $RANK = 1 ] && until [ -e deaf ]; do sleep 0.01; done && exit 7; trap '' TERM; touch deaf; {IDLE}"#
    ));
    let line = |restarts| {
        format!(
            "gradhive run --job-dir job --num-workers 2 --stop-timeout 0.1 --max-restarts {restarts} -- sh script"
        )
    };
    sandbox.run(&line(1)).expect(1, "error: worker 1 exited with status 7");
    let end = summary(&sandbox);
    assert_eq!(
        json!([
            end["status"],
            end["attempts"],
            end["ranks"][0]["outcome"],
            end["ranks"][1]["exit_code"]
        ]),
        json!(["failed", 2, "was ended with the job", 7])
    );
    sandbox.run(&line(5)).expect(0, "warning: worker 1 exited with status 7");
    assert_eq!(summary(&sandbox)["attempts"], 3);
}

#[test]
fn what_a_wrapper_started_has_time_to_finish_and_then_is_ended() {
    let sandbox = with_script("sh trainer; echo unreached");
    sandbox.write("trainer", format!("trap 'sleep 0.3; echo saved; exit' TERM; {IDLE}"));
    let line = "gradhive run --job-dir job --num-workers 1 --stop-timeout 1h -- sh script";
    let run = sandbox.spawn(line);
    run.await_output("ready");
    signal(run.pid(), Signal::TERM);
    assert!(run.wait().expect(143, "").stdout.contains("saved"));

    sandbox.write("script", "sh trainer > said & until grep -qs ready said; do sleep 0.01; done");
    sandbox.run(line).expect(0, "");
    assert_eq!(fs::read_to_string(sandbox.path("said")).unwrap(), "ready\nsaved\n");
}

#[test]
fn a_signal_reaches_the_command_while_the_host_is_frozen_and_a_timeout_cuts_a_linger() {
    let sandbox = with_script(&format!("trap 'echo saved; exit' TERM; {IDLE}"));
    let start =
        |rank| join(&sandbox, &format!("--num-workers 2 --rank {rank} --silence-timeout 1h"));
    let host = start(0);
    wait_until("it hosts", || {
        sandbox.path("job/meeting/generations/1.json").exists().then_some(())
    });
    let guest = start(1);
    [&host, &guest].iter().for_each(|slot| slot.await_output("ready"));
    signal(host.pid(), Signal::STOP);
    signal(guest.pid(), Signal::TERM);
    guest.await_output("saved");
    signal(host.pid(), Signal::CONT);
    guest.wait().expect(143, "");
    all_end(&sandbox, [host], 3, "stopped by SIGTERM");

    sandbox.write("script", format!(r#"[ "$RANK" ] || {{ {IDLE}; }}"#));
    sandbox.run("gradhive run --job-dir job --num-workers 1 --roles ps=1 --helper-linger 1h --timeout 5 -- sh script").expect(0, "");
}

#[test]
fn a_command_gets_one_sigterm_whether_or_not_its_scheduler_signals_every_process() {
    // It counts for longer than `join` would wait to pass a signal on.
    let count =
        "trap 'echo term' TERM; sleep 100000 & echo ready; wait; kill $!; sleep 3 & wait; wait";
    let sandbox = with_script(count);
    for signals_all in [false, true] {
        let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
        let slot = sandbox.spawn(&format!(
            "{slurm} gradhive join --job-dir job{signals_all} --num-workers 1 -- sh script"
        ));
        slot.await_output("ready");
        let mut pids = Vec::from_iter(sandbox.processes().into_iter().map(|(pid, _)| pid));
        pids.retain(|&pid| signals_all || pid == slot.pid());
        pids.into_iter().for_each(|pid| signal(pid, Signal::TERM));
        assert_eq!(slot.wait().stdout.matches("term").count(), 1);
        sandbox.await_no_process();
    }
}

#[test]
fn a_rank_that_is_missing_doubled_or_of_another_size_is_named_by_all() {
    for (flags, code, text) in [
        (["3 --rank 0 --connect-timeout 5", "3 --rank 2 --connect-timeout 5"], 1, "rank 1"),
        (["3 --rank 1", "3 --rank 1"], 2, "arrived twice"),
        (["3 --rank 0", "4 --rank 1"], 2, "--num-workers 4"),
    ] {
        let sandbox = with_script("touch ran");
        all_end(
            &sandbox,
            flags.map(|flags| join(&sandbox, &format!("--num-workers {flags}"))),
            code,
            text,
        );
        assert!(summary(&sandbox)["status"] == "failed" && !sandbox.path("ran").exists());
    }
}

#[test]
fn a_lost_slot_is_named_and_leaves_nothing_whether_or_not_it_hosts() {
    for (victim, harm, code, text) in [
        (0, Signal::KILL, 1, "worker 0, where the meeting was held, was lost"),
        (2, Signal::KILL, 1, "worker 2 was lost"),
        (2, Signal::STOP, 1, "worker 2 was lost: it has been silent"),
        (1, Signal::TERM, 3, "worker 1: stopped by SIGTERM"),
    ] {
        let sandbox = with_script(IDLE);
        let silence = if harm == Signal::STOP { "6s" } else { "1h" };
        let start = |rank| {
            join(&sandbox, &format!("--num-workers 3 --rank {rank} --silence-timeout {silence}"))
        };
        let mut slots = vec![start(0)];
        wait_until("it hosts", || {
            sandbox.path("job/meeting/generations/1.json").exists().then_some(())
        });
        slots.extend([start(1), start(2)]);
        slots.iter().for_each(|slot| slot.await_output("ready"));
        let victim = slots.remove(victim);
        signal(victim.pid(), harm);
        slots.into_iter().for_each(|slot| drop(slot.wait().expect(code, text)));
        signal(victim.pid(), Signal::CONT);
        assert_eq!(
            victim.wait().code,
            [(Signal::TERM, 143), (Signal::STOP, 1)]
                .iter()
                .find(|(own, _)| *own == harm)
                .map(|(_, code)| *code)
        );
        sandbox.await_no_process();
        assert!(summary(&sandbox)["cause"].as_str().unwrap().contains(text));

        sandbox.write("script", "");
        all_end(&sandbox, [2, 1, 0].map(start), 0, "");
    }
}

#[test]
fn copies_meet_at_an_address_over_tls_and_a_stranger_is_refused_without_harm() {
    let sandbox = with_script("echo ready; until [ -e go ]; do sleep 0.01; done");
    sandbox.run("gradhive certs tls").expect(0, "");
    let port = (24_000..25_000)
        .find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap();
    let start = |token: &str| {
        sandbox.spawn(&format!("GRADHIVE_TOKEN={token} gradhive join --master-addr localhost:{port} --tls-dir tls --num-workers 2 -- sh script"))
    };
    let slots = [start("right"), start("right")];
    slots[0].await_output("ready");
    start("wrong").wait().expect(2, "the token is not this job's");
    start("").wait().expect(2, "GRADHIVE_TOKEN");
    sandbox.write("go", "");
    all_end(&sandbox, slots, 0, "");
}

#[test]
fn the_summary_is_written_when_the_host_at_an_address_is_lost() {
    let sandbox = with_script(IDLE);
    let port = (25_000..26_000)
        .find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap();
    let start = || {
        let place = format!("--master-addr localhost:{port} --job-dir job");
        sandbox
            .spawn(&format!("GRADHIVE_TOKEN=t gradhive join {place} --num-workers 2 -- sh script"))
    };
    let host = start();
    wait_until("it hosts", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
    let guest = start();
    guest.await_output("ready");
    signal(host.pid(), Signal::KILL);
    guest.wait().expect(1, "where the meeting was held, was lost");
    let summary = summary(&sandbox);
    assert_eq!(summary["status"], "failed");
    assert!(summary["cause"].as_str().unwrap().contains("was lost"), "{summary}");
}

#[test]
fn a_signal_ends_a_run_whose_output_nobody_reads() {
    let sandbox = with_script("exec yes");
    // The pipe stays open, and is never read.
    let start = "mkfifo pipe; exec 3<> pipe; exec gradhive run --num-workers 1 --job-dir job -- sh script > pipe 2>&1";
    sandbox.write("start", start);
    let run = sandbox.spawn("/bin/sh start");
    let logged = || fs::metadata(sandbox.path("job/logs/worker-0.log")).map_or(0, |log| log.len());
    let thread_waits = || {
        let threads = fs::read_dir(format!("/proc/{}/task", run.pid())).unwrap().flatten();
        let mut calls =
            threads.filter_map(|own| fs::read_to_string(own.path().join("syscall")).ok());
        calls.any(|call| call.starts_with(&format!("{} 0x1 ", libc::SYS_write)))
    };
    wait_until("the pipe is full", || (logged() > 0 && thread_waits()).then_some(()));
    signal(run.pid(), Signal::TERM);
    all_end(&sandbox, [run], 143, "");
}

#[test]
fn copies_meet_in_s3() {
    let sandbox = with_script("echo rank $RANK");
    let Some(server) = S3Server::start() else { return };
    let line = format!(
        "{} gradhive join --job-dir s3://bucket/run --num-workers 2 -- sh script",
        server.variables()
    );
    let mut said =
        [sandbox.spawn(&line), sandbox.spawn(&line)].map(|slot| slot.wait().expect(0, "").stdout);
    said.sort();
    assert_eq!(said, ["[worker 0] rank 0\n", "[worker 1] rank 1\n"]);
}

#[test]
fn horovods_store_keeps_what_is_put() {
    let sandbox = with_script(&format!("{SAVE}; {IDLE}"));
    let run = sandbox.spawn("gradhive run --job-dir job --num-workers 1 -- sh script");
    run.await_output("ready");
    let found = saved(&sandbox, "worker-0");
    let url = format!(
        "http://{}:{}/global/0",
        found["HOROVOD_GLOO_RENDEZVOUS_ADDR"], found["HOROVOD_GLOO_RENDEZVOUS_PORT"]
    );
    assert_eq!([http(&url, &[]).0, http(&url, &["-X", "PUT", "-d", "here"]).0], [404, 200]);
    assert_eq!(http(&url, &[]), (200, "here".into()));
    sandbox
        .spawn("gradhive run --job-dir job --num-workers 1 -- true")
        .wait()
        .expect(2, "holds a running job");
    signal(run.pid(), Signal::INT);
    all_end(&sandbox, [run], 130, "stopped by SIGINT");
    assert_eq!(summary(&sandbox)["status"], "stopped");
}

#[test]
fn bad_flags_are_refused_with_their_remedy() {
    let sandbox = with_script(IDLE);
    sandbox.write("summary.json", "mine");
    for (line, code, text) in [
        ("run --num-workers 2 -- no-such-program", 2, "can't start `no-such-program`"),
        ("run --num-workers 0 -- true", 2, "1 or more"),
        ("run --num-workers 1 --roles ps=two -- true", 2, "ps=2,evaluator=1"),
        ("run --num-workers 1 --roles ../x=1 -- true", 2, "can't name a role"),
        ("run --num-workers 1 --gpus-per-worker 1 -- true", 2, "worker 0 has no GPUs left"),
        ("run --num-workers 1 --interface l0 -- true", 2, "did you mean `lo`"),
        ("run --num-workers 1 --image-name x -- true", 2, "--launcher kubernetes"),
        ("run --num-workers 1 --launcher kubernetes -- true", 2, "--image-name"),
        ("run --num-workers 1 --job-dir . -- true", 2, "summary.json that a run would overwrite"),
        ("run --num-workers 1 --timeout 3 -- sh script", 1, "--timeout 3s"),
        ("join --num-workers 2 -- true", 2, "no meeting place"),
        ("join --job-dir job --num-workers 2 --rank 2 -- true", 2, "from 0 to 1"),
        ("join --job-dir job --num-workers 3 --procs-per-host 2 -- true", 2, "multiple of"),
        ("join --job-dir job --num-workers 2 --role wroker -- true", 2, "did you mean `worker`?"),
        (
            "join --job-dir job --num-workers 2 --roles loader=1 --role loaders -- true",
            2,
            "did you mean `loader`?",
        ),
        ("join --job-dir job --num-workers 1 --role ps -- true", 2, "every copy is a helper"),
        (
            "join --job-dir job --num-workers 1 --advertise-addr 192.0.2.1 -- true",
            2,
            "--allow-plaintext",
        ),
    ] {
        sandbox.run(&format!("gradhive {line}")).expect(code, text);
    }
    assert_eq!(fs::read(sandbox.path("summary.json")).unwrap(), b"mine");
}
