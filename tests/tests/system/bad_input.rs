//! Bad input gets a clear error and the right exit status, and leaves no process.

use gradhive_storage::JobStatus;
use gradhive_tests::{CLICKS, clicks, with_clicks};

#[test]
fn each_mistake_is_named() {
    let sandbox = with_clicks(200);
    sandbox.write("empty.csv", "");
    sandbox.write("torn.csv", clicks(50, 1) + "1,2\n");
    sandbox.write("typo.toml", "seed = 1\nminibach_size = 4\n");
    sandbox.write("table.toml", "[tables.nope]\nlearning_rate = 1\n");
    let busy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let busy_port = format!("--port {}", busy.local_addr().unwrap().port());
    for (flags, cause) in [
        ("--training-data gone.csv", "gone.csv: No such file"),
        ("--training-data empty.csv", "empty.csv is empty"),
        ("--training-data torn.csv", "torn.csv:52: this row has 2 fields"),
        ("--validation-data torn.csv", "torn.csv:52"),
        ("--label lable", "unknown column `lable`; did you mean `label`?"),
        ("--model-def deep_fm", "unknown model `deep_fm`; did you mean `deepfm`?"),
        ("--model-def cnn", "cnn: it needs one feature of images"),
        (
            "--model-def wide_deep --model-params dims=4",
            "unknown parameter `dims`; did you mean `dim`?",
        ),
        (
            "--model-def wide_deep --model-params crosses=[[user,shop]]",
            "unknown sparse feature `shop`",
        ),
        ("--model-zoo nowhere", "is not a program"),
        ("typo.toml", "typo.toml:2: unknown key `minibach_size`; did you mean `minibatch_size`?"),
        ("table.toml", "unknown table `nope`"),
        ("gone.toml", "can't read the job file gone.toml"),
        ("--num-epoch 2", "--num-epochs"),
        ("--optimizer adan", "did you mean `adam`?"),
        ("--metrics auc,f1", "unknown metric `f1`"),
        ("--use-async --grads-to-wait 2", "--grads-to-wait is for synchronous jobs"),
        ("--get-model-steps 4", "add --use-async"),
        ("--learning-rate-scheduler plateau", "give --validation-data"),
        ("--allow-partial-init", "give --checkpoint-dir-for-init"),
        ("--checkpoint-dir-for-init nowhere", "nowhere has no model.json and no checkpoint"),
        ("--checkpoint-steps 0", "--checkpoint-steps is 0"),
        ("--device cuda", "--device cuda: "),
        ("--host 0.0.0.0", "add --allow-plaintext"),
        (&busy_port, "is in use"),
    ] {
        let defaults = [("--training-data", "train.csv"), ("--model-def", "lr")];
        let defaults = defaults
            .iter()
            .filter(|(flag, _)| !flags.contains(flag))
            .map(|(flag, value)| format!(" {flag} {value}"));
        let line = format!(
            "gradhive train --job-dir job --num-workers 2 {flags}{}",
            defaults.collect::<String>()
        );
        let ended = sandbox.run(&line).expect(2, cause);
        assert_eq!(ended.stderr.matches("error:").count(), 1, "{ended:?}");
    }
    // The folder of a failed job can be used again.
    sandbox.train("job", "--model-def lr --training-data train.csv");
}

#[test]
fn a_loss_that_turns_nan_fails_the_job_and_exports_nothing() {
    let sandbox = with_clicks(2000);
    for mode in ["", "--use-async"] {
        let flags = "--model-def deepfm --optimizer sgd --learning-rate 1e12 --num-workers 2 --num-ps-pods 2";
        sandbox
            .run(&format!("gradhive train --job-dir job {CLICKS} {flags} {mode}"))
            .expect(1, "lower --learning-rate");
        let summary = sandbox.summary("job");
        assert!(
            summary.status == JobStatus::Failed && summary.cause.contains("step"),
            "{summary:?}"
        );
        assert!(!sandbox.path("job/model").exists());
    }
}

#[test]
fn a_trained_model_is_never_overwritten_and_a_damaged_one_is_refused() {
    let sandbox = with_clicks(200);
    let flags = format!("{CLICKS} --model-def lr");
    let (summary, files) = (sandbox.train("job", &flags), sandbox.export_files("job"));
    sandbox
        .run(&format!("gradhive train --job-dir job {flags} --seed 1"))
        .expect(2, "seed was 0 and is now 1");
    assert!(sandbox.summary("job") == summary && sandbox.export_files("job") == files);

    let evaluate = |model: &str| {
        sandbox.run(&format!("gradhive evaluate --model {model} --validation-data test.csv"))
    };
    evaluate("nowhere").expect(2, "nowhere has no model.json");
    sandbox.write("job/model/dense-00000.safetensors", &files["dense-00000.safetensors"][..20]);
    evaluate("job").expect(2, "dense-00000.safetensors is damaged");
}
