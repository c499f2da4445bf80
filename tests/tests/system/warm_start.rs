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
        let [before, mut after] = ["monday", job]
            .map(|job| Export::open(&sandbox.path(job)).unwrap().manifest().inputs.clone());
        // The range that values are clamped to grows to cover both days.
        for (old, new) in before.dense.iter().zip(&mut after.dense) {
            let (old, new) = (old.scalers[0], &mut new.scalers[0]);
            assert!(new.low <= old.low && new.high >= old.high);
            (new.low, new.high) = (old.low, old.high);
        }
        // The share of new ids to expect is no transform, and goes by the latest data.
        for (old, new) in before.sparse.iter().zip(&mut after.sparse) {
            new.expected_unseen = old.expected_unseen;
        }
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

const FROZEN: &str = "--optimizer sgd(lr=0) --max-steps 1 --allow-partial-init";

#[test]
fn a_new_feature_starts_with_no_effect_in_every_model() {
    let sandbox = with_clicks(1001);
    let history = "features.history = { column = 'item', separator = '|', namespace = 'item' }";
    sandbox.write("test.csv", clicks(500, 2));
    sandbox.write("din.toml", history);
    let (fewer, more) = (
        "--dense-features x2 --sparse-features user,item",
        "--dense-features x1,x2 --sparse-features w,user,item",
    );
    let plain = ["lr", "dnn", "wide_deep", "fm", "deepfm", "dcn_v2", "xdeepfm", "dlrm", "mmoe"];
    let plain = plain.map(|model| (format!("{model} {fewer}"), format!("{model} {more}")));
    let others = [
        (format!("din din.toml {fewer},history"), format!("din din.toml {more},history")),
        ("dlrm --sparse-features user,item".to_owned(), format!("dlrm {more}")),
        (
            format!("final_mlp {fewer} --model-params context1=user"),
            format!("final_mlp {more} --model-params context1=[w,user]"),
        ),
        (
            format!("two_tower {fewer} --model-params item=item"),
            format!("two_tower {more} --model-params item=[x1,item]"),
        ),
    ];
    for (number, (before, after)) in plain.into_iter().chain(others).enumerate() {
        let data = "--training-data train.csv --validation-data test.csv --minibatch-size 50";
        let (first, second) = (format!("first{number}"), format!("second{number}"));
        let then =
            sandbox.train(&first, &format!("--model-def {before} {data} --learning-rate 0.005"));
        let source = if number % 2 == 0 { first } else { first + "/model" };
        let flags = format!("--model-def {after} {data} {FROZEN} --num-ps-pods 2");
        let now = sandbox.train(&second, &format!("{flags} --checkpoint-dir-for-init {source}"));
        let [then, now] = [then, now].map(|summary| summary.metrics["logloss"]);
        // The one step makes rows for the new ids, which start near zero. Knowing nothing costs 0.693.
        assert!(then < 0.69 && (now - then).abs() < 1e-3, "{after}: {then}, and then {now}");
    }
}

#[test]
fn kept_weights_move_to_their_new_places_and_train_alike_on_any_servers() {
    let sandbox = with_clicks(1001);
    let model = "--model-def dnn --model-params dim=2,hidden=[3] --training-data train.csv";
    sandbox.train("monday", &format!("{model} --dense-features x1,w --sparse-features user,item"));
    // `user` goes, and `x2` takes the place of `x1`.
    let tuesday = format!(
        "{model} --dense-features w,x2 --sparse-features item --checkpoint-dir-for-init monday"
    );
    sandbox
        .run(&format!("gradhive train --job-dir frozen {tuesday} {FROZEN}"))
        .expect(0, "the others keep their weights in `mlp.0.weight`");
    let [before, after] = ["monday", "frozen"].map(|job| sandbox.weights(job));
    let moved = before["mlp.0.weight"].chunks(6).flat_map(|row| [row[2], row[3], 0.0, row[5]]);
    assert_eq!(after["mlp.0.weight"], Vec::from_iter(moved));

    for (job, servers) in [("one", 1), ("five", 5)] {
        sandbox.train(job, &format!("{tuesday} --allow-partial-init --num-ps-pods {servers}"));
    }
    assert_eq!(sandbox.export_files("one"), sandbox.export_files("five"));
    assert!(sandbox.weights("one")["mlp.0.weight"].chunks(4).any(|row| row[2] != 0.0));
}

#[test]
fn ftrl_learns_as_adagrad_does_and_keeps_weights_whose_state_is_missing_or_of_other_settings() {
    let sandbox = with_clicks(3000);
    let flags = format!("{CLICKS} --model-def lr --validation-data test.csv --minibatch-size 200");
    let logloss =
        |job, more: &str| sandbox.train(job, &format!("{flags} {more}")).metrics["logloss"];
    let [adagrad, ftrl] = [logloss("adagrad", ""), logloss("ftrl", "--optimizer ftrl")];
    assert!(ftrl < adagrad + 0.005, "{ftrl} against {adagrad}");
    for (job, source) in [("a", "ftrl/model"), ("b", "ftrl"), ("c", "adagrad")] {
        let gentle = "--optimizer ftrl(lr=0.001,beta=1,l1=1e-5) --max-steps 2";
        let now = logloss(job, &format!("{gentle} --checkpoint-dir-for-init {source}"));
        let then = if source == "adagrad" { adagrad } else { ftrl };
        assert!((now - then).abs() < 1e-3, "{source}: {then}, and then {now}");
    }
}

#[test]
fn a_job_that_began_with_the_first_releases_ftrl_resumes_with_it() {
    let sandbox = with_clicks(500);
    let flags = format!("{CLICKS} --model-def lr --minibatch-size 50");
    sandbox.train("straight", &format!("{flags} --optimizer ftrl(beta=1) --num-epochs 2"));
    sandbox.train("resumed", &format!("{flags} --optimizer ftrl(beta=1)"));
    sandbox.train("resumed", &format!("{flags} --optimizer ftrl --num-epochs 2"));
    assert_eq!(sandbox.export_files("resumed"), sandbox.export_files("straight"));
}
