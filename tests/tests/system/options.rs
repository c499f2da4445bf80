//! The options that trade precision or staleness for speed.

use gradhive_storage::Breakdown;
use gradhive_tests::{CLICKS, with_clicks};

use crate::NOISY;
use crate::same_bits::assert_same_on_any_cluster;

const DEEPFM: &str = "--model-def deepfm --model-params dim=8,hidden=[32] --validation-data test.csv \
                      --minibatch-size 50 --num-epochs 3 --learning-rate 0.01";

#[test]
fn rounding_on_the_wire_gives_the_same_bits_on_any_cluster_and_leaves_buffers_exact() {
    for flags in ["bf16", "int8 --optimizer rowwise_adagrad"] {
        let sandbox = with_clicks(1001);
        assert_same_on_any_cluster(&sandbox, &format!("{CLICKS} {NOISY} --wire-precision {flags}"));
        let variance = &sandbox.weights("job-1-1")["mlp.0.norm.running_var"];
        // The mean of four rounded values would end in zeros.
        assert!(variance.iter().any(|value| value.to_bits() % 256 != 0), "{variance:?}");
    }
}

#[test]
fn a_lower_precision_changes_the_weights_but_hardly_the_score() {
    let sandbox = with_clicks(5000);
    let exact = sandbox.train("exact", &format!("{CLICKS} {DEEPFM}")).metrics["auc"];
    for flag in ["wire-precision=bf16", "wire-precision=int8", "compute-precision=bf16"] {
        let auc = sandbox.train(flag, &format!("{CLICKS} {DEEPFM} --{flag}")).metrics["auc"];
        assert!(exact > 0.8 && (auc - exact).abs() < 0.003, "{flag}: {auc} against {exact}");
        assert!(sandbox.weights(flag) != sandbox.weights("exact"), "{flag}");
        let flags = format!("--model {flag} --validation-data test.csv --minibatch-size 50");
        assert_eq!(sandbox.evaluate(&flags)["auc"], auc, "{flag}");
    }
}

/// A minibatch that got the rows of its neighbour would learn little.
#[test]
fn prefetch_learns_as_well() {
    let sandbox = with_clicks(5000);
    let flags = format!("{CLICKS} {DEEPFM} --use-async --num-ps-pods 2");
    let plain = sandbox.train("plain", &flags).metrics["auc"];
    let auc = sandbox.train("prefetch", &format!("{flags} --prefetch")).metrics["auc"];
    assert!(plain > 0.8 && (auc - plain).abs() < 0.01, "{auc} against {plain}");
}

#[test]
fn prefetch_is_refused_where_it_cannot_act() {
    let sandbox = with_clicks(10);
    for flags in ["", "--use-async --get-model-steps 2"] {
        sandbox
            .run(&format!(
                "gradhive train --job-dir job {CLICKS} --model-def lr --prefetch {flags}"
            ))
            .expect(2, "--prefetch");
    }
}

#[test]
fn the_summary_and_the_command_say_where_a_minibatchs_time_went() {
    let sandbox = with_clicks(2000);
    let ended = sandbox
        .run(&format!("gradhive train --job-dir job {CLICKS} {DEEPFM} --num-workers 2"))
        .expect(0, "");
    let Breakdown { read, pull, compute, push, wait } = sandbox.summary("job").step_ms.unwrap();
    assert!([pull, compute, push].iter().all(|&ms| ms > 0.0) && read >= 0.0 && wait >= 0.0);
    assert!(ended.stdout.contains(&format!("compute {compute:.2}")), "{}", ended.stdout);
}
