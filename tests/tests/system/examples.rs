//! The example jobs reach their scores on real data.

use std::collections::BTreeMap;
use std::io::Write;

use gradhive_tests::{Sandbox, in_repo, optional_data};

/// Shows a score although the test passes, which `eprintln!` would not.
pub fn show(job: &str, metrics: &BTreeMap<String, f64>) {
    std::io::stderr().write_all(format!("{job}: {metrics:.4?}\n").as_bytes()).unwrap();
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.link("examples", &in_repo("examples"));
    sandbox
}

#[test]
fn census_reaches_its_scores_and_says_where_the_model_is() {
    let sandbox = sandbox();
    let ended = sandbox
        .run("gradhive train examples/census.toml --job-dir job")
        .expect(0, "epoch 5, step 640");
    assert!(
        ended.stdout.contains("auc") && ended.stdout.trim_end().ends_with("job/model"),
        "{ended:?}"
    );
    let summary = sandbox.summary("job");
    show("census", &summary.metrics);
    assert!(summary.metrics["auc"] >= 0.905 && summary.metrics["accuracy"] >= 0.85, "{summary:?}");
    assert_eq!((summary.records_trained, summary.records_evaluated), (5 * 32_561, 16_281));
    for name in ["master", "ps-0", "ps-1", "worker-0", "worker-1"] {
        assert!(sandbox.path(&format!("job/logs/{name}.log")).metadata().unwrap().len() > 0);
    }
}

#[test]
fn census_learns_from_stale_gradients() {
    let sandbox = sandbox();
    for (job, flags) in [
        "--use-async --num-workers 1",
        "--use-async --num-workers 4 --min-workers 4",
        "--use-async --num-workers 8 --min-workers 8",
        "--use-async --num-workers 4 --min-workers 4 --lr-staleness-modulation --get-model-steps 4",
        "--min-workers 2 --sync-version-tolerance 2 --get-model-steps 2",
    ]
    .into_iter()
    .enumerate()
    {
        let summary = sandbox.train(&format!("job{job}"), &format!("examples/census.toml {flags}"));
        show(&format!("census {flags}"), &summary.metrics);
        assert!(summary.metrics["auc"] >= 0.90, "{flags}: {summary:?}");
    }
}

fn assert_frappe_reaches(job_file: &str, auc: f64) {
    let Some(data) = optional_data(in_repo("../shared/data/frappe")) else { return };
    let sandbox = sandbox();
    sandbox.link("data", &data);
    let data = "--training-data data/frappe.train-rebuilt.libfm.gz --validation-data data/frappe.validation.libfm.gz";
    sandbox.train("job", &format!("examples/{job_file} {data}"));
    let metrics = sandbox.evaluate("--model job/model --validation-data data/frappe.test.libfm.gz");
    show(job_file, &metrics);
    assert!(metrics["auc"] >= auc, "{metrics:?}");
}

#[test]
fn frappe_reaches_its_test_auc() {
    assert_frappe_reaches("frappe.toml", 0.982);
}

#[test]
fn frappe_does_with_dcn_v2_and_xdeepfm() {
    assert_frappe_reaches("frappe/dcn_v2.toml", 0.982);
    assert_frappe_reaches("frappe/xdeepfm.toml", 0.982);
}

#[test]
fn frappe_reaches_deepfms_published_auc_with_final_mlp() {
    assert_frappe_reaches("frappe/final_mlp.toml", 0.9842);
}

#[test]
fn fashion_mnist_reaches_its_accuracy() {
    if optional_data("/usr/share/datasets/fashion-mnist".into()).is_some() {
        let summary = sandbox().train("job", "examples/fashion_mnist.toml");
        show("fashion_mnist", &summary.metrics);
        assert!(summary.metrics["accuracy"] >= 0.89, "{summary:?}");
    }
}

#[test]
fn logistic_regression_learns_a_libsvm_file() {
    let Some(data) = optional_data(in_repo("../shared/data/formats/libsvm")) else { return };
    let sandbox = sandbox();
    let a9a = std::fs::read_dir(data).unwrap().map(|file| file.unwrap().path());
    sandbox.link("a9a", &a9a.filter(|path| path.to_string_lossy().contains("a9a")).min().unwrap());
    let summary = sandbox.train("job", "--model-def lr --training-data a9a --validation-data a9a");
    assert!(summary.records_trained == 32_561 && summary.metrics["auc"] >= 0.90, "{summary:?}");
}
