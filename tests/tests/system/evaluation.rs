//! Evaluation at cuts, what it decides, and `gradhive evaluate`.

use gradhive_tests::{CLICKS, Sandbox, with_clicks};

const OVERFITTING: &str = "--model-def deepfm --model-params dim=8,hidden=[32],batch_norm=true,dropout=0.1 \
                           --validation-data test.csv --minibatch-size 32 --learning-rate 0.02";

#[test]
fn the_best_model_is_kept_the_rate_falls_on_a_plateau_and_the_job_stops_early() {
    let sandbox = with_clicks(600);
    let flags =
        "--num-epochs 50 --early-stop-patience 3 --learning-rate-scheduler plateau(factor=0.5)";
    let summary = sandbox.train("job", &format!("{CLICKS} {OVERFITTING} {flags}"));
    let evaluations = sandbox.metrics("job", "evaluation");
    let best = &evaluations[evaluations.len() - 4];
    assert!(
        evaluations.iter().all(|e| e["metrics"]["auc"].as_f64() <= best["metrics"]["auc"].as_f64())
    );
    assert_eq!(summary.exported_version, best["model_version"].as_u64());
    assert_eq!(summary.metrics["auc"], best["metrics"]["auc"]);
    assert!(summary.cause.contains("stopped early"), "{summary:?}");

    let factors: Vec<f64> = sandbox
        .metrics("job", "train")
        .iter()
        .map(|line| line["learning_rate_factor"].as_f64().unwrap())
        .collect();
    assert!(factors[factors.len() - 1] <= factors[0] / 4.0, "{factors:?}");

    // Fresh processes score the export, BatchNorm's statistics and all, as the job did.
    let scored = sandbox
        .evaluate("--model job/model --validation-data test.csv --num-workers 2 --num-ps-pods 3");
    assert_eq!(scored, summary.metrics);
}

#[test]
fn evaluation_steps_place_the_cuts_in_an_asynchronous_job_too() {
    let sandbox = with_clicks(600);
    let flags = "--use-async --num-workers 2 --num-epochs 2 --evaluation-steps 15 --export last";
    let summary = sandbox.train("job", &format!("{CLICKS} {OVERFITTING} {flags}"));
    let evaluations = sandbox.metrics("job", "evaluation");
    assert_eq!(
        evaluations.iter().map(|line| line["model_version"].clone()).collect::<Vec<_>>(),
        [15, 30, 38]
    );
    assert_eq!(sandbox.evaluate("--model job --validation-data test.csv"), summary.metrics);
}

#[test]
fn ids_that_training_never_saw_read_as_zeros() {
    let sandbox = with_clicks(600);
    sandbox.train(
        "job",
        &format!("{CLICKS} --model-def wide_deep --model-params crosses=[[user,item]]"),
    );
    let score = |user: &str| {
        sandbox.write("new.csv", format!("x1,x2,user,item,label\n0.5,50,{user},i1,1\n"));
        sandbox.evaluate("--model job --validation-data new.csv")["logloss"]
    };
    assert_eq!(score("stranger"), score("another"));
    assert_ne!(score("stranger"), score("u1"));
}

#[test]
fn roles_are_inferred_and_printed_and_regression_and_classes_are_learnt() {
    let sandbox = Sandbox::default();
    let row = |n: u32| {
        format!(
            "{}\t{}\t{}\t{}\n",
            n % 10,
            ["a", "b", "c"][n as usize % 3],
            n % 10 + 5 * (n % 3) + 1,
            ["x", "y", "z"][n as usize % 3]
        )
    };
    sandbox.write(
        "d.tsv",
        (0..3000).fold("size\tshop\tprice\tkind\n".to_owned(), |text, n| text + &row(n)),
    );
    let train = "gradhive train --model-def lr --training-data d.tsv --validation-data d.tsv --minibatch-size 16 --learning-rate 1";
    let roles =
        "label: price (regression)\ndense features: size\nsparse features: shop, kind, size\n";
    sandbox
        .run(&format!("{train} --job-dir price --label price --label-type regression"))
        .expect(0, roles);
    assert!(
        sandbox.summary("price").metrics["rmse"] < 0.2
            && sandbox.summary("price").metrics["mae"] < 0.2
    );
    sandbox
        .run(&format!("{train} --job-dir kind --label kind"))
        .expect(0, "label: kind (3 classes)");
    assert_eq!(sandbox.summary("kind").metrics["accuracy"], 1.0);
}

#[test]
fn the_resolved_job_file_trains_the_same_model() {
    let sandbox = with_clicks(600);
    sandbox.train("first", &format!("{CLICKS} {OVERFITTING} --optimizer ftrl(l1=0.001) --seed 5"));
    sandbox.train("second", "first/job.toml");
    assert!(sandbox.export_files("first") == sandbox.export_files("second"));
}
