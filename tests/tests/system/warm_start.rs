//! `--checkpoint-dir-for-init`.

use gradhive_storage::Export;
use gradhive_tests::{CLICKS, clicks, with_clicks};

const MODEL: &str = "--model-def deepfm --validation-data test.csv --minibatch-size 50 --shuffle false --export last";

#[test]
fn a_warm_start_keeps_the_optimizers_state_so_two_jobs_are_two_epochs() {
    let sandbox = with_clicks(1001);
    let flags = format!("{CLICKS} {MODEL}");
    sandbox.train("both", &format!("{flags} --num-epochs 2"));
    sandbox.train("monday", &format!("{flags} --num-ps-pods 2"));
    let checkpoint = sandbox.checkpoints("monday").pop().unwrap().1;
    for (job, source) in
        [("a", "monday"), ("b", checkpoint.to_str().unwrap()), ("c", "monday/model")]
    {
        let summary = sandbox
            .train(job, &format!("{flags} --checkpoint-dir-for-init {source} --num-ps-pods 3"));
        assert_eq!((summary.model_version, summary.records_trained), (21, 1001));
        // An export has no state.
        assert_eq!(sandbox.weights(job) == sandbox.weights("both"), job != "c", "{job}");
    }
}

#[test]
fn a_warm_start_keeps_the_fitted_transforms_on_other_data() {
    let sandbox = with_clicks(1001);
    let monday = sandbox.train("monday", &format!("{CLICKS} {MODEL}"));
    sandbox.write("tuesday.csv", clicks(30, 9));
    let flags = "--training-data tuesday.csv --dense-features x2,x1 --sparse-features item,user --optimizer sgd(lr=0)";
    for (job, source) in [("a", "monday"), ("b", "monday/model")] {
        let tuesday = sandbox
            .train(job, &format!("{flags} {MODEL} --checkpoint-dir-for-init {source} --seed 1"));
        let [before, after] = ["monday", job]
            .map(|job| Export::open(&sandbox.path(job)).unwrap().manifest().inputs.clone());
        assert_eq!(before, after);
        // A few rows are new, and start near zero where they had read as zero.
        assert!((tuesday.metrics["logloss"] - monday.metrics["logloss"]).abs() < 1e-3);
    }
}

#[test]
fn a_mismatch_is_refused_unless_a_partial_start_is_allowed() {
    let sandbox = with_clicks(1001);
    sandbox.train("monday", &format!("{CLICKS} {MODEL}"));
    let line = format!(
        "gradhive train --job-dir job {MODEL} --checkpoint-dir-for-init monday --optimizer sgd(lr=0)"
    );
    let fewer = "--training-data train.csv --dense-features x1 --sparse-features user,item";
    sandbox
        .run(&format!("{line} {fewer}"))
        .expect(2, "dense feature `x2` is saved, but not in the data");
    let narrower = format!("{line} {CLICKS} --model-params hidden=[256,7]");
    sandbox
        .run(&narrower)
        .expect(2, "is saved with shape [128], but has shape [7] in the model")
        .expect(2, "--allow-partial-init");

    sandbox.run(&format!("{narrower} --allow-partial-init")).expect(0, "the warm start is partial");
    let (before, after) = (sandbox.weights("monday"), sandbox.weights("job"));
    let kept: Vec<_> = after
        .iter()
        .filter(|(name, values)| before[*name] == **values)
        .map(|(name, _)| name)
        .collect();
    assert!(
        kept == ["embedding", "mlp.0.bias", "mlp.0.weight", "mlp.output.bias"]
            && after["mlp.1.weight"].iter().all(|&drawn| drawn != 0.0),
        "{kept:?}"
    );
}
