//! The model contract and the exactly-once promise, through the models of `test-zoo`.

use gradhive_tests::assert_visits;

use crate::{ZOO as FLAGS, with_zoo as sandbox};

#[test]
fn every_record_is_visited_once_an_epoch_in_every_mode() {
    let sandbox = sandbox(1003);
    for (job, flags) in [
        ("few-workers", "--grads-to-wait 7"),
        ("spares", "--grads-to-wait 2"),
        ("more-lanes-than-minibatches", "--grads-to-wait 4 --minibatch-size 400"),
        (
            "tolerant",
            "--sync-version-tolerance 3 --validation-data test.csv --evaluation-steps 25 --export last",
        ),
        ("async", "--use-async --records-per-task 35"),
        ("async-prefetching", "--use-async --prefetch --records-per-task 35"),
        ("async-reusing", "--use-async --get-model-steps 3"),
    ] {
        let flags = format!(
            "{flags} --model-def visits --num-epochs 3 --num-workers 3 --min-workers 3 --num-ps-pods 3"
        );
        let base = if flags.contains("--minibatch-size") {
            FLAGS.replace("--minibatch-size 10", "")
        } else {
            FLAGS.into()
        };
        sandbox.train(job, &format!("{base} {flags}"));
        assert_visits(&sandbox.path(job), (1003, 3));
    }
}

#[test]
fn what_the_loss_does_not_use_is_not_updated_and_the_epoch_hook_runs_on_every_worker() {
    let sandbox = sandbox(40);
    sandbox.train(
        "job",
        &format!("{FLAGS} --model-def part_time --num-epochs 3 --num-workers 2 --min-workers 2"),
    );
    let weights = sandbox.weights("job");
    // Two steps with momentum, which a zero gradient would have kept rolling.
    assert_eq!(
        (&weights["early"], &weights["always"], &weights["idle"]),
        (&vec![2.5], &vec![6.0], &vec![])
    );
}

#[test]
fn a_transform_adds_a_weighted_sequence_whose_padding_has_no_gradient() {
    let sandbox = sandbox(1);
    sandbox.write("train.csv", "x,label\na,1\nb,0\nc,1\nd,1\n");
    sandbox.train("job", &format!("{FLAGS} --model-def history --num-ps-pods 2"));
    let rows = &sandbox.weights("job")["history"];
    assert!(
        rows.len() == 3 && rows.iter().zip([1.0, 2.0, 3.0]).all(|(a, b)| (a - b).abs() < 1e-6),
        "{rows:?}"
    );
}

#[test]
fn a_tensor_of_many_messages_is_pulled_pushed_saved_and_loaded() {
    let sandbox = sandbox(40);
    sandbox.write("few.csv", gradhive_tests::clicks(5, 3));
    let summary = sandbox.train(
        "job",
        &format!(
            "{FLAGS} --model-def large --grads-to-wait 2 --num-ps-pods 2 --validation-data few.csv"
        ),
    );
    let weights = &sandbox.weights("job")["weights"];
    assert!(
        weights.len() == 12_000_000
            && weights.iter().zip(0..).all(|(&w, at)| w == (3 * (at % 1021)) as f32)
    );
    for saved in ["job/model", "job/checkpoints"] {
        let flags =
            format!("--model {saved} --model-zoo zoo --validation-data few.csv --num-ps-pods 3");
        assert_eq!(sandbox.evaluate(&flags), summary.metrics);
    }
}

#[test]
fn a_fault_in_a_model_fails_the_job_with_its_cause() {
    let sandbox = sandbox(40);
    for (model, cause) in [
        (
            "wrong_shape",
            "step 1 (minibatch 0): the model: it panicked: mat1 and mat2 shapes cannot be multiplied",
        ),
        ("infinite_gradient", "the update of `root` is NaN or infinite"),
        ("crash", "3 workers died on minibatch 0"),
        ("verbose", "the model: blah blah"),
    ] {
        sandbox
            .run(&format!("gradhive train --job-dir job {FLAGS} --model-def {model}"))
            .expect(1, cause);
        let told = sandbox.summary("job").cause;
        assert!(told.contains(cause) && told.len() < 3000 && !sandbox.path("job/model").exists());
    }
}
