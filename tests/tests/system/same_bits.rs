//! A synchronous job's export doesn't depend on who computed it.

use gradhive_tests::{CLICKS, Sandbox, in_repo, with_clicks};

use crate::NOISY;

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
