//! What earlier releases stored. Nothing under `tests/stored` may ever change: a new format gets a
//! new folder.

use std::process::Command;

use gradhive_tests::{Sandbox, in_repo, page_state, signal};
use rustix::process::Signal;

/// Where the job was made. Its files name that place, and the tests put their own in its stead.
const ORIGIN: &str = "/tmp/gradhive-stored";

const FORMATS: [u32; 3] = [1, 2, 3];

fn stored(format: impl std::fmt::Display) -> Sandbox {
    let sandbox = Sandbox::default();
    assert!(
        Command::new("cp")
            .arg("-r")
            .arg(in_repo(&format!("tests/stored/format-{format}/.")))
            .arg(sandbox.path(""))
            .status()
            .unwrap()
            .success()
    );
    for name in ["job/job.toml", "job/data.json", "job/index.json"] {
        let text = std::fs::read_to_string(sandbox.path(name)).unwrap();
        sandbox.write(
            name,
            text.replace(ORIGIN, sandbox.path("").to_str().unwrap().trim_end_matches('/')),
        );
    }
    sandbox
}

#[test]
fn a_stored_export_and_checkpoint_score_as_they_did() {
    FORMATS.map(stored).iter().for_each(assert_scores_as_it_did);
}

fn assert_scores_as_it_did(sandbox: &Sandbox) {
    let then = sandbox.summary("job").metrics;
    for saved in ["job/model", "job/checkpoints"] {
        let now = sandbox
            .evaluate(&format!("--model {saved} --validation-data data.csv --num-ps-pods 3"));
        assert!(
            then.len() >= 4 && then.iter().all(|(name, value)| (now[name] - value).abs() < 1e-5),
            "{now:?}"
        );
    }
}

#[test]
fn a_stored_job_resumes_with_its_optimizer_state() {
    FORMATS.map(stored).iter().for_each(assert_resumes);
}

fn assert_resumes(sandbox: &Sandbox) {
    assert_eq!(sandbox.status("job")["status"], "succeeded");
    let dashboard = sandbox.spawn("gradhive dashboard job");
    let history = page_state(&dashboard.url(""))["details"]["history"].take();
    let events = std::fs::read_to_string(sandbox.path("job/events.jsonl")).unwrap();
    // The page lists only the last evaluation, since the curves have the others.
    let earlier = events.matches(r#""kind":"evaluation""#).count().saturating_sub(1);
    assert_eq!(history["events"].as_array().unwrap().len(), events.lines().count() - earlier);
    assert_eq!([&history["training"]["seen"], &history["evaluations"]["seen"]], [2, 2]);
    signal(dashboard.pid(), Signal::TERM);
    sandbox.run("gradhive train job/job.toml").expect(0, "already succeeded");
    sandbox
        .run("gradhive train job/job.toml --num-epochs 3 --num-ps-pods 1")
        .expect(0, "resuming from the checkpoint of step 8");
    assert_eq!(sandbox.metrics("job", "evaluation").len(), 3);
    sandbox.train("straight", "job/job.toml --num-epochs 3");
    // Not the bits: the stored steps may have been computed on another kind of CPU.
    let (resumed, straight) = (sandbox.weights("job"), sandbox.weights("straight"));
    assert!(
        resumed
            .values()
            .flatten()
            .zip(straight.values().flatten())
            .all(|(a, b)| (a - b).abs() < 1e-3)
    );
}

/// Its data has booleans, dates, `36.0`, a decomposed accent and a regression label. `model` is
/// what the release exported when it resumed the job, and `predictions.csv` has its scores.
const STOPPED: &str = "2-stopped";

fn assert_close(now: impl Iterator<Item = f64>, then: impl Iterator<Item = f64>) {
    let (now, then) = (Vec::from_iter(now), Vec::from_iter(then));
    // Not the bits: the stored numbers may have been computed on another kind of CPU.
    let is_close = now.iter().zip(&then).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_close && now.len() == then.len() && !now.is_empty(), "{now:?} {then:?}");
}

fn predictions(sandbox: &Sandbox, name: &str) -> impl Iterator<Item = f64> + use<> {
    let text = std::fs::read_to_string(sandbox.path(name)).unwrap();
    Vec::from_iter(text.lines().skip(1).map(|line| line.parse().unwrap())).into_iter()
}

#[test]
fn a_model_with_the_first_id_hash_scores_and_warm_starts_as_it_did() {
    let sandbox = stored(STOPPED);
    sandbox.train(
        "warm",
        "job/job.toml --checkpoint-dir-for-init model --max-steps 1 --learning-rate 1e-9",
    );
    for model in ["model", "warm"] {
        let line =
            format!("gradhive predict --model {model} --prediction-data data.csv --output now.csv");
        sandbox.run(&line).expect(0, "");
        assert_close(predictions(&sandbox, "now.csv"), predictions(&sandbox, "predictions.csv"));
    }
}

#[test]
fn a_stopped_job_with_the_first_id_hash_resumes_to_the_export_that_it_would_have_had() {
    let sandbox = stored(STOPPED);
    sandbox.run("gradhive train job/job.toml").expect(0, "resuming from the checkpoint of step 4");
    let (now, then) = (sandbox.weights("job"), gradhive_tests::weights(&sandbox.path("")));
    assert!(now.keys().eq(then.keys()));
    let values = |weights: std::collections::BTreeMap<_, Vec<f32>>| {
        weights.into_values().flatten().map(f64::from)
    };
    assert_close(values(now), values(then));
    let manifest = std::fs::read_to_string(sandbox.path("job/model/model.json")).unwrap();
    assert!(manifest.contains("\"format_version\": 3") && manifest.contains("xxh3-v1"));
}

#[test]
fn a_stored_chain_of_increments_scores_as_it_did_and_resumes() {
    let sandbox = stored("3-chain");
    let (_, last) = sandbox.checkpoints("job").pop().unwrap();
    assert!(gradhive_storage::Checkpoint::open(&last).unwrap().size().increments > 0);
    assert_scores_as_it_did(&sandbox);
    sandbox
        .run("gradhive train job/job.toml --max-steps 30")
        .expect(0, "resuming from the checkpoint");
    sandbox.train("straight", "job/job.toml --max-steps 30");
    let values = |job| sandbox.weights(job).into_values().flatten().map(f64::from);
    assert_close(values("job"), values("straight"));
}
