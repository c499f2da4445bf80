//! Synchronous steps on two servers against PyTorch in one process.

use gradhive_model::value_id;
use gradhive_tests::{CLICKS, in_repo, with_clicks};

/// Trains 50 steps, and has `pytorch_reference.py` do the same under the name `recipe`.
fn assert_matches(recipe: &str, job_file: &str) {
    // Not a whole number of steps, so that each epoch ends with a short one.
    let sandbox = with_clicks(1210);
    sandbox.write("job.toml", job_file);
    let flags = format!(
        "job.toml {CLICKS} --model-def deepfm --model-params dim=4,hidden=[16,8] --weight w --shuffle false \
         --minibatch-size 32 --num-epochs 9 --max-steps 50 --num-workers 2 --min-workers 2 --num-ps-pods 2"
    );
    assert_eq!(sandbox.train("trained", &flags).model_version, 50);
    // With a rate of zero, the export is the start.
    sandbox.train(
        "start",
        &format!("{flags} --learning-rate-scheduler piecewise(steps=[0],factors=[0])"),
    );
    let values = (0..300).flat_map(|n| [("user", format!("u{n}")), ("item", format!("i{n}"))]);
    let ids = values.map(|(column, value)| {
        (value.clone(), value_id(column, Some(&value)).cast_signed().into())
    });
    sandbox.write("ids.json", serde_json::Value::Object(ids.collect()).to_string());

    let python =
        std::env::var("GRADHIVE_TORCH_PYTHON").expect("`make test` names a Python with torch");
    let mut command = std::process::Command::new(python);
    command.arg(in_repo("tests/pytorch_reference.py")).arg(recipe).current_dir(sandbox.path(""));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let [difference, moved]: [f64; 2] = serde_json::from_slice(&output.stdout).unwrap();
    println!("{recipe}: the weights moved by up to {moved:e}, and differ by up to {difference:e}");
    assert!(difference < 1e-4 && moved > 0.05);
}

#[test]
fn three_lanes_equal_one_large_batch() {
    let job = "grads_to_wait = 3\noptimizer = 'adam(lr=0.005)'\nlearning_rate_scheduler = 'cosine'\n\
               [tables.embedding]\noptimizer = 'adagrad(lr=0.1,initial_accumulator=0.01)'\n";
    assert_matches("lanes", job);
}

#[test]
fn clipping_equals_clip_grad_norm() {
    assert_matches("clipped", "grads_to_wait = 1\noptimizer = 'sgd(lr=0.5)'\nclip_norm = 0.2");
}
