//! A synchronous job's export doesn't depend on who computed it.

use gradhive_tests::{CLICKS, Sandbox, in_repo, with_clicks};

use crate::{NOISY, ZOO, with_zoo};

/// Has 20 MB of rows, in a sandbox with 5,000 clicks.
pub const LARGE_TABLE: &str = "--training-data train.csv --sparse-features row_id --model-def dnn --model-params dim=1000,hidden=[2] --num-epochs 1";

#[track_caller]
pub fn assert_same_on_any_cluster(sandbox: &Sandbox, flags: &str) {
    let exports = [(1, 1), (2, 3), (4, 2)].map(|(workers, servers)| {
        let job = format!("job-{workers}-{servers}");
        sandbox.train(
            &job,
            &format!(
                "{flags} --num-workers {workers} --min-workers {workers} --num-ps-pods {servers}"
            ),
        );
        sandbox.export_files(&job)
    });
    assert!(exports[0].len() >= 3 && exports.iter().all(|export| *export == exports[0]));
}

#[test]
fn census_is_the_same_on_any_cluster() {
    let sandbox = Sandbox::default();
    sandbox.link("examples", &in_repo("examples"));
    assert_same_on_any_cluster(&sandbox, "examples/census.toml --grads-to-wait 4");
}

/// Each epoch ends with a step of one lane, and one minibatch has a single record.
#[test]
fn so_is_a_model_with_dropout_batch_norm_clipping_and_a_plateau() {
    let sandbox = with_clicks(3001);
    let flags = "--num-epochs 4 --clip-norm 0.5 --weight w --evaluation-steps 5 --learning-rate 0.05 \
                 --learning-rate-scheduler plateau(factor=0.5)";
    assert_same_on_any_cluster(&sandbox, &format!("{CLICKS} {NOISY} {flags}"));
    let variance = &sandbox.weights("job-1-1")["mlp.0.norm.running_var"];
    assert!(variance.iter().all(|&value| value != 1.0), "the statistics reach the export");
}

/// A mean of three equal values may differ from them, so it must not be pushed at all.
#[test]
fn a_frozen_tensor_stays_exactly_as_it_was() {
    let sandbox = with_zoo(300);
    sandbox.train("job", &format!("{ZOO} --model-def frozen --grads-to-wait 3 --num-ps-pods 3"));
    let weights = sandbox.weights("job");
    assert!(
        weights["backbone"].iter().zip(0..).all(|(&value, at)| value == at as f32 / 1_000_003.0)
    );
    assert!(weights["weight"][0] > 0.0 && weights["calls"][0] > 1.0);
}

/// One server writes the table's file itself. Two have half of it each, so the master does.
#[test]
fn a_large_table_has_the_same_file_whoever_writes_it() {
    let sandbox = with_clicks(5000);
    let [by_server, by_master] = [1, 2].map(|servers| {
        let job = format!("job-{servers}");
        sandbox.train(&job, &format!("{LARGE_TABLE} --num-ps-pods {servers}"));
        let log = std::fs::read_to_string(sandbox.path(&format!("{job}/logs/ps-0.log"))).unwrap();
        assert_eq!(log.contains("exported 5000 rows"), servers == 1, "{log}");
        sandbox.export_files(&job)
    });
    assert!(by_server == by_master);
}

#[test]
fn another_seed_gives_other_bits() {
    let sandbox = with_clicks(500);
    sandbox.train("a", &format!("{CLICKS} {NOISY}"));
    sandbox.train("b", &format!("{CLICKS} {NOISY} --seed 1"));
    assert!(sandbox.weights("a").iter().zip(sandbox.weights("b")).all(|((_, a), (_, b))| *a != b));
}

#[test]
fn with_no_minibatch_size_more_workers_learn_as_much_as_one_and_lanes_fix_the_bits() {
    let sandbox = with_clicks(8000);
    let train = |job, flags| {
        let model = "--model-def wide_deep --validation-data test.csv";
        sandbox.train(job, &format!("{CLICKS} {model} {flags}"))
    };
    let (one, four) = (train("one", ""), train("four", "--num-workers 4"));
    assert_eq!(four.model_version, one.model_version);
    assert!(four.metrics["auc"] > one.metrics["auc"] - 0.01, "{four:?} {one:?}");
    train("lanes", "--grads-to-wait 4");
    assert!(sandbox.export_files("lanes") == sandbox.export_files("four"));
}
