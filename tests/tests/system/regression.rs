//! Regression labels are scaled inside a model, and come out in their own units.

use gradhive_core::random::{Purpose, Rng};
use gradhive_storage::Export;
use gradhive_tests::Sandbox;

use crate::with_zoo;

/// `price` is near 3 times `unit`, with a deviation of 0.58 times it.
fn with_prices(unit: f32) -> Sandbox {
    let (sandbox, mut rng) = (with_zoo(1), Rng::new(0, Purpose::Minibatch, &[]));
    let rows = (0..1000).map(|_| {
        let x = rng.unit();
        format!("{x},{},{}\n", unit * (2.0 + 2.0 * x), u8::from(x > 0.5))
    });
    sandbox.write("train.csv", "x,price,sold\n".to_owned() + &String::from_iter(rows));
    sandbox
}

const DATA: &str =
    "--training-data train.csv --validation-data train.csv --dense-features x --minibatch-size 20";

#[test]
fn labels_of_any_size_are_learnt_and_predicted_in_their_own_units() {
    for unit in [1e-4, 1e5] {
        let sandbox = with_prices(unit);
        let metrics =
            sandbox.train("job", &format!("--model-def mmoe --label sold,price {DATA}")).metrics;
        let rmse = metrics["price/rmse"] / f64::from(unit);
        assert!(rmse < 0.1 && metrics["sold/auc"] > 0.99, "{metrics:?}");

        sandbox.write("new.csv", "x\n0.75\n");
        sandbox
            .run("gradhive predict --model job --prediction-data new.csv --output out.csv")
            .expect(0, "");
        let written = std::fs::read_to_string(sandbox.path("out.csv")).unwrap();
        let price: f32 = written.trim().rsplit(',').next().unwrap().parse().unwrap();
        assert!((price / unit - 3.5).abs() < 0.15, "{written}");
    }
}

#[test]
fn a_plugin_with_its_own_loss_or_a_bounded_output_predicts_in_the_labels_units() {
    let sandbox = with_prices(0.2);
    for (job, params, is_standard) in [
        ("plain", "own_loss=false", true),
        ("own", "own_loss=true", false),
        ("bounded", "sigmoid=true", false),
    ] {
        let model = format!("--model-zoo zoo --model-def line --model-params {params}");
        let metrics =
            sandbox.train(job, &format!("{model} --label price {DATA} --num-epochs 2")).metrics;
        let export = Export::open(&sandbox.path(job)).unwrap();
        assert_eq!(export.manifest().spec.standard_units, is_standard, "{job}");
        // The label's deviation is 0.115.
        assert!(metrics["rmse"] < 0.05, "{job}: {metrics:?}");
        assert_eq!(
            sandbox.evaluate(&format!("--model {job} --validation-data train.csv")),
            metrics
        );
    }
}
