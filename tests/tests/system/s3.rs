//! Data and job folders in a real S3 server.

mod access;
mod faults;

use std::io::{BufRead, BufReader, Read, Write};

use gradhive_tests::{
    CLICKS, S3Server, Sandbox, clicks, in_repo, s3_variables, signal, test_tool, wait_until,
    with_clicks,
};
use rustix::process::Signal;
use serde_json::Value;

use crate::NOISY;

fn json(s3: &S3Server, key: &str) -> Value {
    serde_json::from_slice(&s3.get(key).expect(key)).unwrap()
}

#[test]
fn the_daily_job_runs_twice_through_a_lost_server_and_scikit_learn_agrees_with_evaluate() {
    let Some((s3, python)) = S3Server::start().zip(test_tool("python/bin/python")) else { return };
    let (sandbox, variables, example) =
        (Sandbox::default(), s3.variables(), in_repo("examples/daily"));
    let (python, example, mut scores) = (python.display(), example.display(), Vec::new());
    for (day, before) in [("2026-01-01", ""), ("2026-01-02", "2026-01-01")] {
        sandbox
            .run(&format!("{variables} {python} {example}/make_day.py s3://bucket {day}"))
            .expect(0, "");
        let script =
            sandbox.spawn(&format!("{variables} {example}/run.sh s3://bucket {day} {before}"));
        script.await_output("step 100:");
        signal(sandbox.pid_of("--ps-id=1"), Signal::KILL);
        let ended = script
            .wait()
            .expect(0, if before.is_empty() { "" } else { "with their optimizer state" });
        sandbox.await_no_process();
        assert_eq!(json(&s3, &format!("jobs/{day}/summary.json"))["recoveries"][0]["role"], "ps");

        sandbox
            .write("predictions.parquet", s3.get(&format!("predictions-{day}.parquet")).unwrap());
        let theirs: Value = serde_json::from_str(
            &sandbox.reference("auc predictions.parquet click purchase").unwrap(),
        )
        .unwrap();
        let ours = serde_json::from_str::<Value>(&ended.stdout).unwrap()["metrics"].take();
        crate::examples::show(day, &serde_json::from_value(ours.clone()).unwrap());
        // The probabilities that made the data score 0.84 and 0.75.
        for (name, least) in [("click/auc", 0.78), ("purchase/auc", 0.70)] {
            let (ours, theirs) = (ours[name].as_f64().unwrap(), theirs[name].as_f64().unwrap());
            assert!((ours - theirs).abs() < 1e-9 && ours > least, "{name}: {ours} and {theirs}");
        }
        let evaluations =
            String::from_utf8(s3.get(&format!("jobs/{day}/metrics.jsonl")).unwrap()).unwrap();
        let first: Value = serde_json::from_str(
            evaluations.lines().find(|line| line.contains("evaluation")).unwrap(),
        )
        .unwrap();
        scores.push(first["metrics"]["click/auc"].as_f64().unwrap());
    }
    assert!(scores[1] > scores[0] + 0.02, "the second day starts ahead: {scores:?}");
}

#[test]
fn a_delta_table_in_s3_gives_its_live_rows_and_other_tables_are_refused() {
    let Some(s3) = S3Server::start() else { return };
    let sandbox = with_clicks(10);
    // Any Parquet file will do as a table's.
    sandbox.train("job", &format!("{CLICKS} --model-def lr"));
    let predict = "gradhive predict --model job --prediction-data train.csv --keep-columns row_id";
    sandbox.run(&format!("{predict} --output part.parquet")).expect(0, "");
    let part = std::fs::read(sandbox.path("part.parquet")).unwrap();
    let field = |name, kind| serde_json::json!({"name": name, "type": kind, "nullable": true, "metadata": {}});
    let fields = [field("row_id", "long"), field("day", "string")];
    let add = |day: &str, name: &str| {
        // curl signs the key as it is given, so `=` must be escaped.
        s3.put(&format!("lake/t/day%3D{day}/{name}"), &part);
        serde_json::json!({"add": {
            "path": format!("day={day}/{name}"), "partitionValues": {"day": day},
            "size": part.len(), "modificationTime": 0, "dataChange": true,
        }})
    };
    let commits = [
        vec![
            serde_json::json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}),
            serde_json::json!({"metaData": {
                "id": "t", "format": {"provider": "parquet", "options": {}},
                "schemaString": serde_json::json!({"type": "struct", "fields": fields}).to_string(),
                "partitionColumns": ["day"], "configuration": {},
            }}),
            add("mon", "old.parquet"),
            add("tue", "kept.parquet"),
        ],
        vec![
            serde_json::json!({"remove": {"path": "day=mon/old.parquet", "dataChange": true}}),
            add("mon", "new.parquet"),
        ],
    ];
    for (version, actions) in commits.iter().enumerate() {
        let lines = String::from_iter(actions.iter().map(|action| format!("{action}\n")));
        s3.put(&format!("lake/t/_delta_log/{version:020}.json"), lines);
    }
    let inspect = |path: &str| {
        sandbox.run(&format!("{} gradhive inspect s3://bucket/{path}", s3.variables()))
    };
    for (path, rows) in [("lake", 20), ("lake/t", 20), ("lake/t/day=mon", 10), ("lake/*/*=tue", 10)]
    {
        let said = inspect(path).expect(0, "").stdout;
        assert!(said.contains(&format!("rows: {rows}\n")), "{path}: {said}");
    }
    inspect("lake/t/day=mon/old.parquet").expect(2, "has no live rows");

    s3.put("ice/data/a.parquet", &part);
    s3.put("ice/metadata/v1.metadata.json", "{}");
    inspect("ice/data").expect(2, "is an Iceberg table");
}

#[test]
fn a_job_in_s3_outlives_its_master_a_stop_and_a_damaged_checkpoint_with_the_bits_of_a_local_one() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, variables) = (with_clicks(6000), s3.variables());
    let flags = format!(
        "{NOISY} --dense-features x1,x2 --sparse-features user,item --num-epochs 30 --shuffle-block-records 100"
    );
    sandbox.train("local", &format!("{flags} --training-data train.csv"));
    s3.put("data/a/train.csv", clicks(6000, 1));
    s3.put("data/a/_SUCCESS", "done");
    let gradhive = |line: &str| sandbox.spawn(&format!("{variables} gradhive {line}"));
    let train = format!(
        "train --job-dir s3://bucket/job {flags} --training-data s3://bucket/data/* --num-ps-pods 2"
    );

    let (other, elsewhere) = (with_clicks(100), S3Server::start().unwrap());
    let first = gradhive(&train);
    first.await_output("epoch 2,");
    signal(sandbox.pid_of("gradhive-master"), Signal::KILL);
    first.await_output("with the same servers");
    // A job of the same URL in another store must leave this one's logs and processes alone.
    let twin = format!("gradhive train --job-dir s3://bucket/job --model-def lr {CLICKS}");
    let worker = sandbox.pid_of("--worker-id=0");
    signal(worker, Signal::STOP);
    other.run(&format!("{} {twin}", elsewhere.variables())).expect(0, "");
    signal(worker, Signal::CONT);
    assert!(gradhive("status s3://bucket/job").wait().expect(0, "").stdout.starts_with("running"));
    gradhive("stop s3://bucket/job").wait().expect(0, "");
    first.wait().expect(3, "");

    let logs = gradhive("logs s3://bucket/job").wait().expect(0, "").stdout;
    assert!(logs.contains("worker-0") && logs.contains("ps-1"), "{logs}");
    assert!(!logs.contains("built lr"), "{logs}");
    let latest =
        logs.rsplit("completed checkpoint ").next().unwrap().split_whitespace().next().unwrap();
    s3.put(&format!("job/checkpoints/{latest}/shard-00001.bin"), "damaged");
    gradhive(&train).wait().expect(0, "is damaged");
    for (name, bytes) in sandbox.export_files("local") {
        assert!(s3.get(&format!("job/model/{name}")) == Some(bytes), "{name}");
    }
    let keys =
        (1..20).map(|number| format!("job/tensorboard/events.out.tfevents.{number:010}.gradhive"));
    let events = keys.filter_map(|key| s3.get(&key)).filter(|bytes| !bytes.is_empty());
    let evaluations =
        |bytes: Vec<u8>| bytes.windows(14).filter(|tag| tag == b"validation/auc").count();
    assert_eq!(Vec::from_iter(events.map(evaluations)), [30]);
    assert!(s3.get(&format!("job/checkpoints/damaged-{latest}/checkpoint.json")).is_some());
    // Its shards are not moved, since S3 can't copy one of more than 5 GB.
    assert!(s3.get(&format!("job/checkpoints/{latest}/shard-00000.bin")).is_some());

    gradhive(&train).wait().expect(0, "already succeeded");
    s3.put("data/a/train.csv", clicks(6000, 2));
    gradhive(&train).wait().expect(2, "s3://bucket/data/a/train.csv has other contents");
    sandbox.await_no_process();
    assert!(!sandbox.path("s3:").exists());
}

#[test]
fn wrong_keys_buckets_and_paths_are_named() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, variables) = (with_clicks(100), s3.variables());
    for (more, flags, expected) in [
        ("AWS_SECRET_ACCESS_KEY=wrong", "--training-data s3://bucket/ready", "S3 denies access"),
        ("AWS_ACCESS_KEY_ID=", "--training-data s3://bucket/ready", "there are no S3 credentials"),
        ("", "--training-data s3://bucket/nothing", "no such object; check the path"),
        ("", "--training-data s3://nowhere/a", "no such bucket"),
        ("", "--training-data train.csv --job-dir s3://nowhere/job", "no such bucket"),
        (
            "",
            "--training-data train.csv --job-dir gs://bucket/job",
            "neither a folder nor an s3:// or hdfs:// URL",
        ),
    ] {
        sandbox
            .run(&format!("{variables} {more} gradhive train --model-def lr {flags}"))
            .expect(2, expected);
    }
}

/// An empty bucket that takes every write, whatever its conditions.
fn serve_carelessly(listener: std::net::TcpListener) {
    for stream in listener.incoming() {
        let mut stream = BufReader::new(stream.unwrap());
        let head: Vec<String> = stream
            .by_ref()
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect();
        let length = head
            .iter()
            .find_map(|line| line.strip_prefix("content-length: "))
            .map_or(0, |length| length.parse().unwrap());
        let mut sent = String::new();
        stream.by_ref().take(length).read_to_string(&mut sent).unwrap();
        let (status, body) = match &head[0] {
            line if line.contains("list-type") => {
                ("200 OK", "<ListBucketResult></ListBucketResult>".to_owned())
            }
            line if line.starts_with("POST") => (
                "200 OK",
                sent.replace("Object>", "Deleted>")
                    .replace("<Delete ", "<DeleteResult ")
                    .replace("</Delete>", "</DeleteResult>"),
            ),
            line if line.starts_with("PUT") || line.starts_with("DELETE") => {
                ("200 OK", String::new())
            }
            _ => ("404 Not Found", String::new()),
        };
        write!(stream.get_mut(), "HTTP/1.1 {status}\r\netag: \"1\"\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
    }
}

#[test]
fn a_server_writes_its_file_of_an_export_to_a_bucket() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, flags) = (with_clicks(5000), crate::same_bits::LARGE_TABLE);
    sandbox.train("local", flags);
    sandbox
        .run(&format!("{} gradhive train --job-dir s3://bucket/job {flags}", s3.variables()))
        .expect(0, "");
    let log = String::from_utf8(s3.get("job/logs/ps-0.log").unwrap()).unwrap();
    assert!(log.contains("exported 5000 rows"), "{log}");
    for (name, bytes) in sandbox.export_files("local") {
        assert!(s3.get(&format!("job/model/{name}")) == Some(bytes), "{name}");
    }
}

#[test]
fn a_store_that_ignores_create_if_absent_is_refused() {
    let (sandbox, listener) =
        (with_clicks(100), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let variables = s3_variables(listener.local_addr().unwrap().port());
    std::thread::spawn(move || serve_carelessly(listener));
    sandbox
        .run(&format!(
            "{variables} gradhive train --model-def lr {CLICKS} --job-dir s3://bucket/job"
        ))
        .expect(2, "doesn't honour create-if-absent");
}

#[test]
fn roles_started_by_hand_meet_in_s3() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, variables) =
        (with_clicks(1000), s3.variables() + " GRADHIVE_TOKEN=0123456789abcdef0123");
    let roles = ["gradhive-ps --ps-id 0", "gradhive-worker --worker-id 0"]
        .map(|role| sandbox.spawn(&format!("{variables} {role} --job-dir s3://bucket/job")));
    let master = sandbox.spawn(&format!("{variables} gradhive-master --job-dir s3://bucket/job --model-def lr {CLICKS} --num-epochs 1000000"));
    wait_until("it trains", || s3.get("job/metrics.jsonl"));
    assert_eq!(s3.get("job/token"), None);
    sandbox.spawn(&format!("{variables} gradhive stop s3://bucket/job")).wait().expect(0, "");
    master.wait().expect(3, "");
    roles.into_iter().for_each(|role| drop(role.wait().expect(0, "")));
}
