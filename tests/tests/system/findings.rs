//! What a job says about its scores: skew, a model that is no better than a constant, a metric that
//! can't vary, and a record that can't be scored.

use gradhive_tests::{CLICKS, Sandbox, clicks, with_clicks};
use serde_json::{Value, json};

use crate::with_zoo;

const X1: usize = 1;
const X2: usize = 2;
const USER: usize = 3;
const LABEL: usize = 6;

/// `rows` of [`clicks`], after `change` has had each one's number, from 1, and its cells.
fn changed(rows: u32, change: impl Fn(usize, &mut [String])) -> String {
    let row = |(number, line): (usize, &str)| {
        let mut cells = Vec::from_iter(line.split(',').map(str::to_owned));
        if number > 0 {
            change(number, &mut cells);
        }
        cells.join(",") + "\n"
    };
    clicks(rows, 3).lines().enumerate().map(row).collect()
}

fn json_of(sandbox: &Sandbox, line: &str) -> (Value, String) {
    let ended = sandbox.run(&format!("gradhive {line} --json")).expect(0, "");
    (serde_json::from_str(&ended.stdout).unwrap(), ended.stderr)
}

#[test]
fn validation_evaluate_and_predict_give_the_same_skew_on_any_cluster() {
    let sandbox = with_clicks(3000);
    let skewed = changed(5000, |number, cells| {
        if number % 4 == 0 {
            cells[USER] += "-new";
        }
        if number % 5 == 0 {
            cells[X2] = "1e7".into();
        }
    });
    sandbox.write("skewed.csv", skewed);
    // The penalty leaves every row at zero, and such a row is still not an unseen id.
    let flags =
        "--model-def lr --optimizer ftrl(l1=1e9) --validation-data skewed.csv --num-epochs 2";
    let (summary, said) = json_of(&sandbox, &format!("train --job-dir job {CLICKS} {flags}"));
    let skew = &summary["skew"];
    let share =
        |kind: &str, name: &str| json!([skew[kind][name]["share"], skew[kind][name]["is_high"]]);
    assert_eq!(share("unseen_ids", "user"), json!([0.25, true]));
    assert_eq!(share("unseen_ids", "item"), json!([0.0, false]));
    assert_eq!(said.matches("warning: 25.0% of the ids of `user` are unseen").count(), 1, "{said}");
    assert_eq!(share("out_of_range", "x2"), json!([0.2, true]));
    assert!(said.contains("warning: 20.0% of the values of `x2` are out of range"), "{said}");
    assert!(!said.contains("of `item`") && !said.contains("of `x1`"), "{said}");

    for line in [
        "evaluate --model job --validation-data skewed.csv --num-workers 2 --num-ps-pods 3",
        "predict --model job --prediction-data skewed.csv --output out.csv --minibatch-size 999",
    ] {
        let (result, said) = json_of(&sandbox, line);
        assert_eq!(result["skew"], *skew, "{line}");
        assert!(said.contains("warning: 25.0% of the ids of `user`"), "{said}");
    }
}

#[test]
fn a_job_says_when_its_model_is_no_better_than_a_constant_with_or_without_validation_data() {
    let sandbox = with_clicks(4000);
    let noise = |number: usize| (gradhive_core::random::mix(number as u64) % 2).to_string();
    sandbox.write("noise.csv", changed(4000, |number, cells| cells[LABEL] = noise(number)));
    // With a row for each record, a model fits any labels once it has trained on them.
    let features = "--model-def lr --dense-features x1,x2 --sparse-features user,item,row_id";
    for (job, data, is_beaten) in [
        ("signal", "train.csv", true),
        ("noise", "noise.csv", false),
        ("validated-signal", "train.csv --validation-data test.csv", true),
        ("validated-noise", "train.csv --validation-data noise.csv", false),
    ] {
        let line = format!("train --job-dir {job} {features} --training-data {data}");
        let (summary, said) = json_of(&sandbox, &line);
        assert_eq!(summary["baselines"]["label"]["is_beaten"], is_beaten, "{job}: {summary}");
        assert_eq!(said.contains("`label` no better than a constant"), !is_beaten, "{job}: {said}");
    }
}

#[test]
fn a_metric_that_cant_vary_is_refused_if_it_matters_and_otherwise_left_out() {
    let sandbox = with_clicks(500);
    sandbox.write("ones.csv", changed(600, |_, cells| cells[LABEL] = "1".into()));
    let train = format!("gradhive train --job-dir job {CLICKS} --model-def lr --validation-data");
    for (flags, why) in [
        ("ones.csv", "every record is of one class, so it can't pick the best model"),
        ("test.csv --group row_id --metrics auc,gauc", "no group of `row_id` has both"),
        ("ones.csv --group user --metrics recall@3", "`recall@3` can't vary"),
    ] {
        sandbox.run(&format!("{train} {flags}")).expect(2, why);
        assert_eq!(sandbox.summary("job").model_version, 0);
    }
    sandbox.run(&format!("{train} ones.csv --monitor loss")).expect(0, "so it is left out");

    let evaluate = "--model job --validation-data";
    assert!(!sandbox.evaluate(&format!("{evaluate} ones.csv")).contains_key("auc"));
    sandbox
        .run(&format!("gradhive evaluate {evaluate} ones.csv --metrics auc"))
        .expect(2, "can't vary");
}

#[test]
fn evaluate_takes_a_group_that_training_didnt_have() {
    let sandbox = with_clicks(1000);
    sandbox.train("plain", &format!("{CLICKS} --model-def lr"));
    let flags = "--model-def lr --validation-data test.csv --group w";
    let grouped = sandbox.train("grouped", &format!("{CLICKS} {flags}")).metrics;
    assert!(grouped.contains_key("gauc"));
    assert_eq!(sandbox.evaluate("--model plain --validation-data test.csv --group w"), grouped);
}

#[test]
fn a_record_that_scores_nan_is_named_by_file_row_and_column() {
    let sandbox = with_zoo(500);
    sandbox.write("job.toml", "features.x1.transform = 'none'\nfeatures.x2.transform = 'none'");
    let train = "job.toml --model-zoo zoo --model-def roots --training-data train.csv --dense-features x1,x2";
    sandbox.train("job", train);
    let rows = changed(400, |number, cells| match number {
        7 => cells[X2] = "malformed".into(),
        333 => cells[X1] = "-0.5".into(),
        _ => {}
    });
    sandbox.write("bad.csv", rows);
    for line in [
        "predict --model job --output out.csv --prediction-data",
        "evaluate --model job --validation-data",
        &format!("train {train} --job-dir other --validation-data"),
    ] {
        let ended = sandbox
            .run(&format!("gradhive {line} test.csv,bad.csv --max-bad-records 1"))
            .expect(2, "bad.csv, row 333: the value in column `x1` makes");
        assert!(!ended.stderr.contains("lower --learning-rate"), "{ended:?}");
    }
}
