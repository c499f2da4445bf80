//! The options that trade precision or staleness for speed, and the GPU's path on the CPU.

use gradhive_storage::Breakdown;
use gradhive_tests::{CLICKS, in_repo, with_clicks};

use crate::same_bits::assert_same_on_any_cluster;
use crate::{NOISY, ZOO, with_zoo};

const DEEPFM: &str = "--model-def deepfm --model-params dim=8,hidden=[32] --validation-data test.csv \
                      --minibatch-size 50 --num-epochs 3 --learning-rate 0.01";

#[test]
fn bf16_on_the_wire_gives_the_same_bits_on_any_cluster_and_leaves_buffers_exact() {
    let sandbox = with_clicks(1001);
    assert_same_on_any_cluster(&sandbox, &format!("{CLICKS} {NOISY} --wire-precision bf16"));
    let variance = &sandbox.weights("job-1-1")["mlp.0.norm.running_var"];
    // The mean of four bfloat16 values would end in zeros.
    assert!(variance.iter().any(|value| value.to_bits() % 256 != 0), "{variance:?}");
}

#[test]
fn bf16_changes_the_weights_but_hardly_the_score() {
    let sandbox = with_clicks(5000);
    let exact = sandbox.train("exact", &format!("{CLICKS} {DEEPFM}")).metrics["auc"];
    for flag in ["wire", "compute"] {
        let auc = sandbox
            .train(flag, &format!("{CLICKS} {DEEPFM} --{flag}-precision bf16"))
            .metrics["auc"];
        assert!(exact > 0.8 && (auc - exact).abs() < 0.003, "{flag}: {auc} against {exact}");
        assert!(sandbox.weights(flag) != sandbox.weights("exact"), "{flag}");
        let flags = format!("--model {flag} --validation-data test.csv --minibatch-size 50");
        assert_eq!(sandbox.evaluate(&flags)["auc"], auc, "{flag}");
    }
}

/// A minibatch that got the rows of its neighbour would learn little.
#[test]
fn prefetch_learns_as_well_and_alike_on_both_paths() {
    let sandbox = with_clicks(5000);
    let flags = format!("{CLICKS} {DEEPFM} --use-async --num-ps-pods 2");
    let plain = sandbox.train("plain", &flags).metrics["auc"];
    for (job, variable) in [("host", ""), ("device", "GRADHIVE_GPU_PATH=1")] {
        sandbox
            .run(&format!("{variable} gradhive train --job-dir {job} {flags} --prefetch"))
            .expect(0, "");
        let auc = sandbox.summary(job).metrics["auc"];
        assert!(plain > 0.8 && (auc - plain).abs() < 0.01, "{job}: {auc} against {plain}");
    }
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
fn the_gpu_check_passes_on_the_cpu() {
    let python =
        std::env::var("GRADHIVE_TORCH_PYTHON").expect("`make test` names a Python with torch");
    let programs = std::path::Path::new(env!("CARGO_BIN_EXE_test-zoo")).parent().unwrap();
    let mut command = std::process::Command::new(python);
    command.arg(in_repo("benches/gpu_check.py")).arg(programs).args(["--device=cpu", "--rounds=0"]);
    let output = command.output().unwrap();
    let [said, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && said.matches("| ok |").count() == 6, "{said}{errors}");
}

/// Unused rows and tensors, padded sequences, and rows that count their visits.
#[test]
fn the_gpu_path_keeps_the_model_contract() {
    let sandbox = with_zoo(40);
    for model in ["part_time", "history", "visits"] {
        let flags = format!("{ZOO} --model-def {model} --num-epochs 2 --num-ps-pods 2");
        let (host, device) = (format!("{model}-host"), format!("{model}-device"));
        sandbox.train(&host, &flags);
        sandbox
            .run(&format!("GRADHIVE_GPU_PATH=1 gradhive train --job-dir {device} {flags}"))
            .expect(0, "");
        for ((name, a), (_, b)) in sandbox.weights(&host).into_iter().zip(sandbox.weights(&device))
        {
            let is_close =
                a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| (a - b).abs() < 1e-5);
            assert!(is_close, "{model}, {name}: {a:?} and {b:?}");
        }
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
