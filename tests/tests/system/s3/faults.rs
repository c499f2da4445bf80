//! A real S3 server behind a proxy that is slow, refuses, or fails.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gradhive_tests::{CLICKS, S3Server, Sandbox, clicks, in_repo, signal, wait_until, with_clicks};
use rustix::process::Signal;

use super::json;

const JOB: &str = "gradhive train --job-dir s3://bucket/job --model-def lr";
const FOR_EVER: &str = "--num-epochs 4000000000";

/// A switch that a test and its proxy share.
fn switch() -> (Arc<AtomicBool>, Arc<AtomicBool>) {
    let switch = Arc::<AtomicBool>::default();
    (switch.clone(), switch)
}

fn events(s3: &S3Server) -> String {
    String::from_utf8(s3.get("job/events.jsonl").unwrap_or_default()).unwrap()
}

fn await_event(s3: &S3Server, text: &str) {
    wait_until(text, || events(s3).contains(text).then_some(()));
}

fn await_training(s3: &S3Server) {
    wait_until("it trains", || s3.get("job/metrics.jsonl"));
}

fn stop(sandbox: &Sandbox, s3: &S3Server) {
    sandbox
        .spawn(&format!("{} gradhive stop s3://bucket/job", s3.variables()))
        .wait()
        .expect(0, "");
}

#[test]
fn a_frozen_worker_is_given_up_on_while_every_request_is_slow() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, (is_slow, seen)) = (with_clicks(2000), switch());
    let variables = s3.behind_proxy(move |_| {
        sleep(Duration::from_millis(if seen.load(SeqCst) { 700 } else { 0 }));
        None
    });
    let job =
        sandbox.spawn(&format!("{variables} {JOB} {CLICKS} {FOR_EVER} --silence-timeout 10s"));
    await_training(&s3);
    is_slow.store(true, SeqCst);
    signal(sandbox.pid_of("--worker-id=0"), Signal::STOP);
    await_event(&s3, "worker 0 was silent for 10s");
    is_slow.store(false, SeqCst);
    stop(&sandbox, &s3);
    job.wait().expect(3, "");
}

#[test]
fn a_master_whose_requests_hang_goes_on_answering() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, (hangs, seen), (has_hung, noted)) = (with_clicks(2000), switch(), switch());
    // This is the master's check that no other has taken over.
    let variables = s3.behind_proxy(move |request| {
        if request.starts_with("HEAD /bucket/job/generations/") && seen.swap(false, SeqCst) {
            sleep(Duration::from_secs(25));
            noted.store(true, SeqCst);
        }
        None
    });
    let job =
        sandbox.spawn(&format!("{variables} {JOB} {CLICKS} {FOR_EVER} --silence-timeout 20s"));
    await_training(&s3);
    hangs.store(true, SeqCst);
    wait_until("the request has ended", || has_hung.load(SeqCst).then_some(()));
    stop(&sandbox, &s3);
    job.wait().expect(3, "");
    assert_eq!(json(&s3, "job/summary.json")["recoveries"], serde_json::json!([]));
}

#[test]
fn a_master_is_not_replaced_while_a_request_hangs_at_its_start() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, (hangs, seen)) = (with_clicks(200), switch());
    hangs.store(true, SeqCst);
    let variables = s3.behind_proxy(move |request| {
        if request.starts_with("PUT /bucket/job/master.json") && seen.swap(false, SeqCst) {
            sleep(Duration::from_secs(15));
        }
        None
    });
    let flags = "--silence-timeout 12s --max-relaunches 0";
    sandbox.run(&format!("{variables} {JOB} {CLICKS} {flags}")).expect(0, "");
    assert!(!hangs.load(SeqCst));
}

#[test]
fn scale_waits_for_a_slow_store_and_is_carried_out_once() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, (is_slow, seen)) = (with_clicks(2000), switch());
    let variables = s3.behind_proxy(move |request| {
        if request.starts_with("PUT /bucket/job/job.toml") && seen.load(SeqCst) {
            sleep(Duration::from_secs(3));
        }
        None
    });
    let job = sandbox.spawn(&format!("{variables} {JOB} {CLICKS} {FOR_EVER}"));
    await_training(&s3);
    is_slow.store(true, SeqCst);
    let scale = format!("{variables} gradhive scale s3://bucket/job --num-workers 2");
    sandbox.spawn(&scale).wait().expect(0, "");
    stop(&sandbox, &s3);
    job.wait().expect(3, "");
    assert_eq!(events(&s3).matches("scaling to").count(), 1);
}

#[test]
fn a_job_that_is_scaled_below_its_min_workers_while_it_reads_its_data_starts() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, (has_scaled, seen)) = (with_clicks(200), switch());
    let variables = s3.behind_proxy(move |request| {
        if request.starts_with("PUT /bucket/job/index.json") {
            wait_until("it has been scaled", || seen.load(SeqCst).then_some(()));
        }
        None
    });
    let job = sandbox.spawn(&format!("{variables} {JOB} {CLICKS} --num-workers 2 --min-workers 2"));
    job.await_output("live page");
    let scale = format!("{variables} gradhive scale s3://bucket/job --num-workers 1");
    sandbox.spawn(&scale).wait().expect(0, "");
    has_scaled.store(true, SeqCst);
    job.wait().expect(0, "");
}

#[test]
fn workers_wait_for_servers_that_are_paused_for_a_slow_checkpoint() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, (is_slow, seen)) = (with_clicks(400_000), switch());
    // Longer than the twice --silence-timeout for which a worker calls a server that doesn't answer.
    let variables = s3.behind_proxy(move |request| {
        if request.starts_with("PUT") && request.contains("/shard-") && seen.load(SeqCst) {
            sleep(Duration::from_secs(22));
        }
        None
    });
    // An epoch of such small minibatches is long, so few other checkpoints get in the way.
    let flags = "--use-async --minibatch-size 1 --silence-timeout 8s";
    let job = sandbox.spawn(&format!("{variables} {JOB} {CLICKS} {FOR_EVER} {flags}"));
    await_training(&s3);
    is_slow.store(true, SeqCst);
    sandbox
        .spawn(&format!("{variables} gradhive scale s3://bucket/job --num-ps-pods 2"))
        .wait()
        .expect(0, "");
    await_event(&s3, "on 2 servers: no step is redone");
    is_slow.store(false, SeqCst);
    stop(&sandbox, &s3);
    job.wait().expect(3, "");
    assert_eq!(json(&s3, "job/summary.json")["recoveries"], serde_json::json!([]));
}

#[test]
fn an_outage_gives_status_1_and_expired_keys_are_named() {
    let Some(s3) = S3Server::start() else { return };
    let sandbox = Sandbox::default();
    s3.put("data/train.csv", clicks(100, 1));
    let train = |variables: String| {
        sandbox.run(&format!(
            "{variables} gradhive train --model-def lr --training-data s3://bucket/data/train.csv"
        ))
    };
    let is_data = |request: &str| request.starts_with("GET /bucket/data/train.csv");
    train(s3.behind_proxy(move |request| is_data(request).then_some((503, "SlowDown"))))
        .expect(1, "503")
        .expect(1, "run the same command again once the store answers");
    train(s3.behind_proxy(|_| Some((400, "ExpiredToken"))))
        .expect(2, "the S3 credentials have expired");
}

#[test]
fn an_object_is_read_with_no_right_to_list_its_bucket_and_empty_variables_are_unset() {
    let Some(s3) = S3Server::start() else { return };
    let sandbox = Sandbox::default();
    let variables =
        s3.behind_proxy(|request| request.contains("list-type").then_some((403, "AccessDenied")));
    for key in ["data/train.csv", "data/part-0"] {
        s3.put(key, clicks(100, 1));
        let empty = "AWS_ENDPOINT_URL_S3= AWS_ENDPOINT= AWS_SESSION_TOKEN=";
        let inspected =
            sandbox.run(&format!("{variables} {empty} gradhive inspect s3://bucket/{key}"));
        assert!(inspected.expect(0, "").stdout.contains("rows: 100\n"));
    }
    let moved = variables.replace("AWS_ENDPOINT_URL=", "AWS_ENDPOINT_URL= AWS_ENDPOINT=");
    assert_ne!(moved, variables);
    sandbox.run(&format!("{moved} gradhive inspect s3://bucket/data/train.csv")).expect(0, "");
    sandbox
        .run(&format!("{variables} gradhive inspect s3://bucket/data"))
        .expect(2, "S3 denies access");
}

#[test]
fn an_export_that_fails_at_any_write_leaves_a_whole_model() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, allowed) = (with_clicks(200), Arc::new(AtomicU32::new(u32::MAX)));
    let left = allowed.clone();
    let variables = s3.behind_proxy(move |request| {
        let is_refused = request.starts_with("PUT /bucket/job/model/")
            && left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_err();
        is_refused.then_some((403, "AccessDenied"))
    });
    let flags = "--training-data train.csv --sparse-features user --dense-features x1";
    let train = |epochs| sandbox.run(&format!("{variables} {JOB} {flags} --num-epochs {epochs}"));
    train(1).expect(0, "");
    // An export of two files replaces another in six writes. The third is the one that switches.
    for writes in 0..=6 {
        let before = json(&s3, "job/model/model.json")["model_version"].clone();
        allowed.store(writes, SeqCst);
        train(2 + writes).expect(i32::from(writes < 3), "");
        let manifest = json(&s3, "job/model/model.json");
        assert_eq!(manifest["model_version"] == before, writes < 3);
        let evaluate =
            "gradhive evaluate --model s3://bucket/job/model --validation-data train.csv";
        sandbox.run(&format!("{variables} {evaluate}")).expect(0, "");
    }
    sandbox.train("local", &format!("--model-def lr {flags} --num-epochs 8"));
    for (name, bytes) in sandbox.export_files("local") {
        assert!(s3.get(&format!("job/model/{name}")) == Some(bytes), "{name}");
    }
}

/// Trains a model whose one shard has layers of `width`, and holds up the first of its uploads.
fn uploads_with_one_slow(width: u32) -> Option<Vec<String>> {
    let s3 = S3Server::start()?;
    let (sandbox, uploads) = (with_clicks(200), Arc::<Mutex<Vec<String>>>::default());
    let noted = uploads.clone();
    let variables = s3.behind_proxy(move |request| {
        if request.starts_with("PUT") && request.contains("/shard-") {
            let mut noted = noted.lock().unwrap();
            noted.push(request.to_owned());
            let is_first = noted.len() == 1;
            drop(noted);
            sleep(Duration::from_secs(if is_first { 35 } else { 0 }));
        }
        None
    });
    let job = "gradhive train --job-dir s3://bucket/job --model-def dnn --num-ps-pods 1";
    sandbox
        .run(&format!("{variables} {job} {CLICKS} --model-params hidden=[{width},{width}]"))
        .expect(0, "");
    Some(uploads.lock().unwrap().clone())
}

#[test]
fn an_upload_may_take_longer_than_a_download_may_stall() {
    let Some(uploads) = uploads_with_one_slow(600) else { return };
    // The first weights and the last, and neither was sent again.
    assert_eq!(uploads.len(), 2);
}

#[test]
fn a_part_of_an_upload_may_take_longer_than_a_download_may_stall() {
    let Some(uploads) = uploads_with_one_slow(2200) else { return };
    assert!(uploads.iter().all(|request| request.contains("partNumber")), "{uploads:?}");
    assert_eq!(BTreeSet::from_iter(&uploads).len(), uploads.len(), "{uploads:?}");
}

/// Run alone with `--nocapture`, it prints each request, and the times that docs/performance.md gives.
#[test]
fn a_job_asks_a_distant_store_a_few_times_for_each_epoch_and_each_second() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, census) = (Sandbox::default(), in_repo("examples/census.toml"));
    // The server's own first writes take seconds, so the first job's time says nothing.
    for (number, delay_ms) in [0, 0, 50].into_iter().enumerate() {
        let (requests, start) = (Arc::new(AtomicU32::new(0)), Instant::now());
        let counted = requests.clone();
        let variables = s3.behind_proxy(move |request| {
            if delay_ms > 0 {
                eprintln!("{:5} ms: {request}", start.elapsed().as_millis());
            }
            counted.fetch_add(1, SeqCst);
            sleep(Duration::from_millis(delay_ms));
            None
        });
        let train = format!("train {} --job-dir s3://bucket/{number}", census.display());
        sandbox.run(&format!("{variables} gradhive {train}")).expect(0, "");
        let (requests, seconds) = (requests.load(SeqCst), start.elapsed().as_secs_f64());
        eprintln!("with {delay_ms} ms for each request: {seconds:.1} s, {requests} requests");
        assert!(f64::from(requests) < 220.0 + 12.0 * seconds, "{requests} in {seconds} s");
    }
}
