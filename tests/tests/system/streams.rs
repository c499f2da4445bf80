//! Streams in S3, and very long ones. `tests/python` has the other tests of streams, since Kafka's
//! own client is there.

use std::fs;

use gradhive_storage::store::Location;
use gradhive_storage::{Checkpoint, Contents, ShardFile};
use gradhive_tests::{CLICKS, S3Server, Sandbox, clicks, signal, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

#[test]
fn a_watched_bucket_is_trained_on_once_through_a_lost_server() {
    let Some(s3) = S3Server::start() else { return };
    let (sandbox, variables) = (Sandbox::default(), s3.variables());
    s3.put("in/day-1/a.csv", clicks(1500, 1));
    let flags = "--training-data s3://bucket/in --watch --job-dir s3://bucket/job --model-def lr";
    let flags = format!("{} {flags}", columns());
    let job = sandbox.spawn(&format!("{variables} gradhive train {flags}"));
    let await_records = |records: u64| {
        let command = format!("{variables} gradhive status s3://bucket/job --json");
        wait_until("the records", || {
            let status =
                serde_json::from_str::<Value>(&sandbox.spawn(&command).wait().stdout).ok()?;
            (status["records_trained"] == records).then_some(())
        });
    };
    await_records(1500);
    s3.put("in/day-2/a.csv", clicks(700, 2));
    signal(sandbox.pid_of("--ps-id=0"), Signal::KILL);
    await_records(2200);
    sandbox.spawn(&format!("{variables} gradhive stop s3://bucket/job")).wait().expect(0, "");
    job.wait().expect(3, "");

    let read = |key| serde_json::from_slice::<Value>(&s3.get(key).expect(key)).unwrap();
    let (summary, latest) = (read("job/summary.json"), read("job/published/latest.json"));
    assert_eq!(summary["records_trained"], 2200);
    assert_eq!(summary["exported_version"], summary["model_version"]);
    assert_eq!(latest["checkpoint"]["version"], summary["model_version"]);
}

/// The flags that name the columns of [`clicks`].
fn columns() -> String {
    CLICKS.replace("--training-data train.csv", "")
}

#[test]
fn a_stream_that_passes_step_2_to_the_32_learns_as_a_young_one_does() {
    const FIRST: u64 = (1 << 32) - 20;
    let sandbox = Sandbox::default();
    fs::create_dir(sandbox.path("in")).unwrap();
    sandbox.write("in/a.csv", clicks(2048, 1));
    // Rows keep only the low 32 bits of their last step, by which a full table evicts them.
    sandbox.write("job.toml", "[tables.linear]\nmax_rows = 256\n");
    // The step seeds the shuffle.
    let flags = format!(
        "job.toml {} --model-def lr --training-data in --watch --idle-timeout 1s \
         --minibatch-size 32 --shuffle=false --num-ps-pods 2",
        columns()
    );
    let [young, _] = ["young", "old"].map(|job| sandbox.train(job, &flags));

    // All that is left of `old` is its first checkpoint, as if so many steps had led to it.
    let first = sandbox.path("first");
    fs::rename(sandbox.checkpoints("old").remove(0).1, &first).unwrap();
    sandbox.run("/bin/rm -r old/checkpoints old/model old/published").expect(0, "");
    sandbox.run("/bin/rm old/summary.json old/generations/2.json").expect(0, "");
    let folder = sandbox.path(&format!("old/checkpoints/step-{FIRST}-2-1"));
    fs::create_dir(folder.parent().unwrap()).unwrap();
    fs::rename(first, &folder).unwrap();
    let manifest = fs::read(folder.join("checkpoint.json")).unwrap();
    let mut body = serde_json::from_slice::<Value>(&manifest).unwrap()["checkpoint"].take();
    body["applied"]["steps"] = json!([[0, FIRST]]);
    body["decisions"]["stream"]["first_step"] = json!(FIRST);
    let files: Vec<ShardFile> = serde_json::from_value(body["files"].take()).unwrap();
    let contents: Contents = serde_json::from_value(body).unwrap();
    Checkpoint::commit(&Location::from(&*folder), (contents, files), None).unwrap();

    let old = sandbox.train("old", &flags);
    assert_eq!((young.model_version, old.model_version), (64, FIRST + 64));
    assert_eq!(sandbox.weights("old"), sandbox.weights("young"));
    assert_eq!(sandbox.checkpoints("old").pop().unwrap().0, FIRST + 64);
}
