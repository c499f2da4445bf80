//! The page's server, JSON logs and `status --watch`. `tests/python` has those that need a browser,
//! TensorBoard or Prometheus.

use std::net::TcpListener;

use gradhive_tests::{CLICKS, http, page_state, signal, wait_until, with_clicks};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{ZOO, with_zoo};

#[test]
fn the_page_needs_the_token_changes_nothing_and_outlives_its_master_and_the_job() {
    let sandbox = with_zoo(100);
    let flags =
        "--model-def sleepy --model-params compute_ms=20 --num-epochs 1000000 --job-dir job";
    let job = sandbox.spawn(&format!("gradhive train {ZOO} {flags}"));
    let url = job.url("live page: ");
    let (root, key) = url.split_once("?token=").unwrap();
    let (secret, state) =
        (std::fs::read_to_string(sandbox.path("job/token")).unwrap(), format!("{root}state"));
    let bearer = format!("Authorization: Bearer {secret}");
    for (address, flags, expected) in [
        (root, &[][..], 401),
        (&state, &[], 401),
        (&format!("{state}?token="), &[], 401),
        (&url[..url.len() - 1], &[], 401),
        (&url, &[], 200),
        (&state, &["--header", &bearer], 200),
        (&state, &["--header", &bearer, "--request", "POST"], 405),
    ] {
        assert_eq!(http(address, flags).0, expected, "{address} {flags:?}");
    }
    // What is printed opens the page alone.
    let master = sandbox.live_status("job")["processes"][0]["addr"].take();
    let stranger = format!(
        "GRADHIVE_TOKEN={key} gradhive-ps --ps-id 0 --master-addr {}",
        master.as_str().unwrap()
    );
    sandbox.spawn(&stranger).wait().expect(2, "not this job's");

    sandbox.await_training("job");
    let watch = sandbox.spawn("gradhive status job --watch --json");
    watch.await_output("running");
    sandbox.spawn("gradhive scale job --num-workers 2").wait().expect(0, "");
    signal(sandbox.pid_of("gradhive-master"), Signal::KILL);
    job.await_output("with the same servers");
    wait_until("the same address shows it", || (page_state(&url)["recoveries"] == 1).then_some(()));
    sandbox.spawn("gradhive stop job").wait().expect(0, "");
    assert_eq!(job.wait().expect(3, "").stderr.matches("live page").count(), 1);
    let looks = watch.wait().expect(0, "").stdout;
    let statuses = Vec::from_iter(
        looks.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["status"].take()),
    );
    assert_eq!(
        [statuses.first(), statuses.last()],
        [Some(&json!("running")), Some(&json!("stopped"))]
    );
    for file in ["events.jsonl", "job.toml", "logs/master.log"] {
        assert!(
            !std::fs::read_to_string(sandbox.path("job").join(file)).unwrap().contains(key),
            "{file}"
        );
    }

    let dashboard = sandbox.spawn("gradhive dashboard job");
    let ended = page_state(&dashboard.url(""));
    let (details, history) = (&ended["details"], &ended["details"]["history"]);
    assert_eq!(
        json!([
            ended["status"],
            details["recoveries"][0]["role"],
            history["scalings"][0]["message"],
            details["checkup"]["processes"][1]["role"]
        ]),
        json!(["stopped", "master", "scaling to 2 workers and 1 server", "ps"])
    );
    assert_eq!(history["training"]["seen"], sandbox.metrics("job", "train").len());
    signal(dashboard.pid(), Signal::INT);
    dashboard.wait().expect(0, "");
}

#[test]
fn busy_ports_an_unwritable_folder_and_a_missing_tensorboard_only_warn() {
    let (sandbox, taken) = (with_clicks(500), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port();
    let flags = format!(
        "--dashboard-port {port} --metrics-port {port} --tensorboard-dir test.csv/below --tensorboard"
    );
    let ended = sandbox.run(&format!(
        "PATH=/none GRADHIVE_PYTHON= gradhive train --model-def lr {CLICKS} {flags}"
    ));
    let said = ended.expect(0, "live page: http").stderr;
    for warning in [
        "stands in for --dashboard-port",
        "stands in for --metrics-port",
        "check --tensorboard-dir",
        "`pip install tensorboard`",
    ] {
        assert_eq!(
            said.lines()
                .filter(|line| line.starts_with("warning: ") && line.contains(warning))
                .count(),
            1,
            "{said}"
        );
    }
}

#[test]
fn a_tensorboard_folder_in_another_cloud_is_warned_of_and_one_in_the_data_refused() {
    let sandbox = with_clicks(500);
    let train = format!("gradhive train --model-def lr {CLICKS} --tensorboard-dir");
    sandbox
        .run(&format!("{train} gs://bucket/runs"))
        .expect(0, "neither a folder nor an s3:// or hdfs:// URL");
    assert!(!sandbox.path("gs:").exists());
    sandbox
        .run(&format!("{train} data/runs --validation-data data"))
        .expect(2, "give a --tensorboard-dir elsewhere");
}

#[test]
fn json_logs_are_objects_in_order_of_time_and_no_escape_reaches_the_terminal() {
    let (sandbox, escape) = (with_clicks(0), "\x1b]0;x\x07");
    sandbox.write("train.csv", gradhive_tests::clicks(500, 1).replacen("x1", escape, 1));
    let train = format!(
        "gradhive train --model-def lr --training-data train.csv --job-name {escape} --job-dir"
    );
    let json = sandbox.run(&format!("{train} job --log-format json")).expect(0, "").stderr;
    let refusal =
        sandbox.run(&format!("{train} job --log-format json --seed 1")).expect(2, "").stderr;
    let logs = sandbox.run("gradhive logs job").expect(0, "").stdout;
    let parse = |text: &str| {
        Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).expect(line)))
    };
    assert!(parse(&json).iter().any(|line| line["message"].as_str().unwrap().starts_with("lr: ")));
    assert_eq!(parse(&refusal)[0]["level"], "ERROR");
    let lines = parse(&logs);
    for process in ["master", "ps-0", "worker-0"] {
        assert!(
            lines.iter().any(|line| line["process"] == process && line["level"] == "INFO"),
            "{logs}"
        );
    }
    let place = |start: &str| {
        lines.iter().position(|line| line["message"].as_str().unwrap().starts_with(start)).unwrap()
    };
    assert!(
        place("the master listens") < place("built lr")
            && place("built lr") < place("the job has ended")
    );

    for line in [
        format!("{train} {escape}"),
        format!("gradhive status {escape}"),
        format!("gradhive logs {escape}"),
        format!("gradhive status {escape}x"),
    ] {
        let ended = sandbox.run(&line);
        let said = ended.stdout + &ended.stderr;
        assert!(!said.is_empty() && !said.contains(['\x1b', '\x07']), "{said:?}");
    }
}
