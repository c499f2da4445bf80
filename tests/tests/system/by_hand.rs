//! Roles that are started one by one.

use std::net::TcpListener;

use gradhive_rpc::proto::DescribeRequest;
use gradhive_rpc::proto::master_client::MasterClient;
use gradhive_tests::{CLICKS, Sandbox, signal, wait_until, with_clicks};
use rustix::process::Signal;
use tonic::transport::Channel;

const JOB: &str = "--model-def wide_deep --grads-to-wait 2 --num-epochs 2 --num-workers 2 --min-workers 2 --num-ps-pods 2";
const TOKEN: &str = "GRADHIVE_TOKEN=secret";

/// Below the range that the kernel hands out, so that no other test can take it by chance.
fn free_port(from: u16) -> u16 {
    (from..from + 1000).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

fn assert_same_as_launched(sandbox: &Sandbox) {
    sandbox.train("launched", &format!("{CLICKS} {JOB}"));
    assert!(sandbox.export_files("job") == sandbox.export_files("launched"));
}

#[test]
fn the_master_may_start_last_and_the_token_may_come_from_its_folder() {
    let (sandbox, port) = (with_clicks(2000), free_port(21_000));
    let roles = ["worker --worker-id 0", "ps --ps-id 1", "ps --ps_id 0", "worker --worker_id 1"];
    let roles = roles.map(|role| {
        sandbox.spawn(&format!("gradhive-{role} --master-addr localhost:{port} --job-dir job"))
    });
    sandbox
        .spawn(&format!("gradhive-master --job-dir job --port {port} {CLICKS} {JOB}"))
        .wait()
        .expect(0, "");
    roles.into_iter().for_each(|role| drop(role.wait().expect(0, "")));
    for role in ["master", "ps-1", "worker-1"] {
        let log = std::fs::read_to_string(sandbox.path(&format!("job/logs/{role}.log"))).unwrap();
        assert!(log.contains("Z  INFO ") && !log.contains('\x1b'), "{log}");
    }
    assert_same_as_launched(&sandbox);
}

#[test]
fn servers_may_start_last_and_be_named_by_address() {
    let (sandbox, ports) = (with_clicks(2000), [free_port(22_000), free_port(23_000)]);
    let addrs = format!("--ps-addrs 127.0.0.1:{},127.0.0.1:{}", ports[0], ports[1]);
    let master =
        sandbox.spawn(&format!("{TOKEN} gradhive-master --job-dir job {addrs} {CLICKS} {JOB}"));
    let worker = |id| {
        sandbox.spawn(&format!(
            "{TOKEN} gradhive-worker --worker-id {id} --master-addr {} {addrs}",
            master.addr()
        ))
    };
    let workers = [0, 1].map(worker);
    let log = || std::fs::read_to_string(sandbox.path("job/logs/master.log")).ok();
    gradhive_tests::wait_until("both workers have joined", || {
        log().filter(|log| log.matches("joined").count() == 2)
    });
    let servers = [0, 1]
        .map(|id| sandbox.spawn(&format!("{TOKEN} gradhive-ps --ps-id {id} --port {}", ports[id])));
    [master]
        .into_iter()
        .chain(workers)
        .chain(servers)
        .for_each(|role| drop(role.wait().expect(0, "")));
    assert_same_as_launched(&sandbox);
}

#[test]
fn a_new_master_does_not_adopt_servers_that_are_listed_in_another_order() {
    let (sandbox, ports) = (with_clicks(2000), [free_port(24_000), free_port(25_000)]);
    let timeout = "--silence-timeout 600s";
    let _servers = [0, 1].map(|id| {
        sandbox.spawn(&format!("{TOKEN} gradhive-ps --ps-id {id} --port {} {timeout}", ports[id]))
    });
    let _worker =
        sandbox.spawn(&format!("{TOKEN} gradhive-worker --worker-id 0 --job-dir job {timeout}"));
    let master = |[first, second]: [u16; 2]| {
        let job = format!("--job-dir job {CLICKS} --model-def lr --num-epochs 4000000000");
        sandbox.spawn(&format!(
            "{TOKEN} gradhive-master {job} --ps-addrs 127.0.0.1:{first},127.0.0.1:{second}"
        ))
    };
    let first = master(ports);
    sandbox.await_training("job");
    gradhive_tests::signal(first.pid(), rustix::process::Signal::KILL);
    first.wait();
    let ended = master([ports[1], ports[0]]).wait().expect(2, "list --ps-addrs in order of id");
    assert!(!ended.stderr.contains("with the same servers"), "{}", ended.stderr);
}

#[test]
fn a_role_gives_up_on_a_peer_by_name() {
    let sandbox = with_clicks(10);
    // It accepts connections, and never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = silent.local_addr().unwrap();
    for role in ["worker --worker-id 0", "ps --ps-id 0"] {
        let line = format!("{TOKEN} gradhive-{role} --master-addr {addr} --connect-timeout 1s");
        sandbox.run(&line).expect(1, &format!("gave up on the master at {addr}"));
    }
    let master =
        format!("gradhive-master --job-dir job {CLICKS} --model-def lr --connect-timeout 1s");
    sandbox.run(&master).expect(1, "gave up on workers (0 of 1 joined) after 1s");
    let master = sandbox.spawn(&format!("{TOKEN} {}", master.replace("1s", "10s")));
    let _worker = sandbox
        .spawn(&format!("{TOKEN} gradhive-worker --worker-id 0 --master-addr {}", master.addr()));
    master.wait().expect(1, "gave up on ps 0 after 10s");
}

#[test]
fn a_role_with_the_wrong_token_id_or_port_is_refused_and_the_job_goes_on() {
    let sandbox = with_clicks(100);
    let master =
        sandbox.spawn(&format!("{TOKEN} gradhive-master --job-dir job {CLICKS} --model-def lr"));
    let addr = master.addr();
    let start = |line: &str| sandbox.spawn(&format!("{line} --master-addr {addr}"));
    start("GRADHIVE_TOKEN=other gradhive-worker --worker-id 0")
        .wait()
        .expect(2, "the token is not this job's");
    start("GRADHIVE_TOKEN=other gradhive-ps --ps-id 0")
        .wait()
        .expect(2, "the token is not this job's");
    start("gradhive-worker --worker-id 0").wait().expect(2, "set GRADHIVE_TOKEN");
    start(&format!("{TOKEN} gradhive-ps --ps-id 1"))
        .wait()
        .expect(2, "--ps-id is 1, but the job has 1 servers");
    start(&format!("{TOKEN} gradhive-ps --ps-id 0 --port {}", addr.replace("127.0.0.1:", "")))
        .wait()
        .expect(2, "is in use");

    let roles = ["ps --ps-id 0", "worker --worker-id 0"]
        .map(|role| start(&format!("{TOKEN} gradhive-{role}")));
    [master].into_iter().chain(roles).for_each(|role| drop(role.wait().expect(0, "")));
}

#[test]
fn a_late_worker_that_cannot_start_does_not_fail_the_job() {
    let sandbox = with_clicks(2000);
    let job = sandbox.spawn(&format!(
        "gradhive train --job-dir job {CLICKS} --model-def lr --num-epochs 4000000000"
    ));
    sandbox.await_training("job");
    let addr =
        gradhive_storage::JobFolder::new(&sandbox.path("job")).contact().unwrap().unwrap().addr;
    // This program has other models.
    sandbox
        .spawn(&format!("test-zoo --worker-id 9 --master-addr {addr} --job-dir job"))
        .wait()
        .expect(2, "unknown model");
    gradhive_tests::signal(job.pid(), rustix::process::Signal::TERM);
    job.wait().expect(143, "worker 9 could not start");
}

#[tokio::test]
async fn a_worker_of_another_release_is_told_to_be_rebuilt() {
    let sandbox = with_clicks(100);
    let master = sandbox.spawn(&format!("{TOKEN} gradhive-master {CLICKS} --model-def lr"));
    let channel = Channel::from_shared(format!("http://{}", master.addr())).unwrap().connect_lazy();
    let mut request = tonic::Request::new(DescribeRequest { wait_for_data: true });
    request.metadata_mut().insert("authorization", "Bearer secret".parse().unwrap());
    request.metadata_mut().insert("gradhive-protocol", "1".parse().unwrap());
    let refusal = MasterClient::new(channel).describe(request).await.unwrap_err();
    assert!(refusal.message().contains("rebuild your plugin"), "{refusal}");

    sandbox.write("chore.json", r#"["999", "a later kind of chore", {}]"#);
    sandbox.spawn("test-zoo --chore chore.json").wait().expect(2, "rebuild your plugin");
}

/// Two network namespaces, joined by a cable and to nothing else, stand for two machines.
const TWO_MACHINES: &str = r#"
set -e
unshare -n sleep 900 & other=$!
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
far() { nsenter -t $other -n "$@"; }
ip link add near type veth peer far netns $other
ip addr add 10.9.0.1/24 dev near; ip link set near up; ip link set lo up
far sh -c 'ip addr add 10.9.0.2/24 dev far; ip link set far up; ip link set lo up'
touch joined

everywhere='--job-dir job --host 0.0.0.0 --allow-plaintext'
gradhive-master $everywhere --model-def lr --num-ps-pods 2 --num-epochs 4000000000 "$@" &
gradhive-ps $everywhere --ps-id 0 &
far gradhive-ps $everywhere --ps-id 1 &
far gradhive-worker --job-dir job --worker-id 0 &
until [ -s job/metrics.jsonl ]; do kill -0 $!; sleep 0.05; done
cp job/master.json .
until far gradhive status job | grep -q 10.9.0.2; do sleep 0.05; done
far gradhive scale job --num-ps-pods 1
far gradhive stop job
kill $other
"#;

#[test]
fn another_machine_finds_a_master_that_listens_on_every_address() {
    let sandbox = with_clicks(500);
    sandbox.write("script", format!("PATH=$PATH:/usr/sbin{TWO_MACHINES}"));
    let ended = sandbox.spawn(&format!("/usr/bin/unshare -rn sh script {CLICKS}")).wait();
    if gradhive_tests::optional_data(sandbox.path("joined")).is_some() {
        ended.expect(0, "");
        let contact = std::fs::read_to_string(sandbox.path("master.json")).unwrap();
        assert!(contact.contains("10.9.0.1:"), "{contact}");
        assert_eq!(sandbox.summary("job").status, gradhive_storage::JobStatus::Stopped);
    }
}

#[test]
fn a_master_goes_on_while_nobody_reads_what_it_says() {
    let sandbox = with_clicks(500);
    // The pipe is filled first. It stays open, and is never read.
    let fill = "mkfifo pipe; exec 3<> pipe; head -c 65536 /dev/zero >&3";
    let master = "gradhive-master --job-dir job --launcher local --model-def lr";
    sandbox.write("start", format!("{fill}; exec {master} {CLICKS} 2> pipe"));
    sandbox.spawn("/bin/sh start").wait().expect(0, "");
    assert_eq!(sandbox.summary("job").records_trained, 500);
}

#[test]
fn a_master_whose_disk_hangs_still_ends() {
    let sandbox = with_clicks(500);
    let flags = "--model-def lr --num-epochs 4000000000 --connect-timeout 30s";
    let master = sandbox.spawn(&format!("gradhive-master --job-dir job {CLICKS} {flags}"));
    let _roles = ["ps --ps-id", "worker --worker-id"]
        .map(|role| sandbox.spawn(&format!("gradhive-{role} 0 --job-dir job")));
    sandbox.await_training("job");
    // Opening a pipe that has no reader never returns.
    sandbox.write("hang", "mkfifo pipe; mv pipe job/metrics.jsonl");
    sandbox.spawn("/bin/sh hang").wait().expect(0, "");
    wait_until("the master's next write hangs", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", master.pid())).unwrap();
        let waits = |own: std::fs::DirEntry| std::fs::read_to_string(own.path().join("syscall"));
        let opening = format!("{} ", libc::SYS_openat);
        threads.flatten().flat_map(waits).find(|call| call.starts_with(&opening))
    });
    // The second doesn't wait for a checkpoint.
    [Signal::TERM, Signal::INT].into_iter().for_each(|own| signal(master.pid(), own));
    master.wait().expect(1, "didn't end in 30s; check that storage");
}

#[test]
fn a_worker_reads_past_blank_lines_without_holding_them() {
    const BLANK_KB: u64 = 400_000;
    let (sandbox, spaces) = (Sandbox::default(), " ".repeat(1023));
    let rows =
        format!("printf 'label,x\\n1,0.5\\n'; yes '{spaces}' | head -{BLANK_KB}; echo 0,1.5");
    sandbox.write("make", format!("({rows}) | gzip -1 > train.csv.gz"));
    sandbox.run("/bin/sh make").expect(0, "");
    let flags = "--model-def lr --training-data train.csv.gz --num-epochs 4000000000";
    let _job = sandbox.spawn(&format!("gradhive train --job-dir job {flags}"));
    sandbox.await_training("job");
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", sandbox.pid_of("--worker-id=0")));
    let status = status.unwrap();
    let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    // About 160 MB of it are libtorch's.
    assert!(peak.parse::<u64>().unwrap() < BLANK_KB * 3 / 4, "{peak} KB");
}
