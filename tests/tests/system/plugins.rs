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
        // Last, since it trains for an epoch, after which the folder is that job's.
        ("clamping --num-epochs 2", "changed `weight` in place"),
    ] {
        sandbox
            .run(&format!("gradhive train --job-dir job {FLAGS} --model-def {model}"))
            .expect(1, cause);
        let told = sandbox.summary("job").cause;
        assert!(told.contains(cause) && told.len() < 3000 && !sandbox.path("job/model").exists());
    }
}

#[test]
fn a_data_reader_runs_once_and_its_files_are_pinned() {
    let sandbox = sandbox(1);
    let lines = |ids: std::ops::Range<u32>| {
        String::from_iter(ids.map(|id| format!("row_id=r{id} label={}\n", id % 2)))
    };
    std::fs::create_dir(sandbox.path("logs")).unwrap();
    sandbox.write("logs/a.odd", lines(0..30));
    sandbox.write("logs/b.odd", lines(30..41));
    let flags = "--model-zoo zoo --model-def visits --data-reader pairs --training-data logs";
    sandbox.train("first", flags);
    std::fs::rename(sandbox.path("first"), sandbox.path("job")).unwrap();
    sandbox.train("job", &format!("{flags} --num-epochs 2"));
    assert_visits(&sandbox.path("job"), (41, 2));
    // The reader and the plugin are those of training.
    assert!(sandbox.evaluate("--model job --validation-data logs/b.odd").contains_key("loss"));

    let train =
        |job| sandbox.run(&format!("gradhive train --job-dir {job} {flags} --num-epochs 3"));
    sandbox.write("logs/c.odd", "oops\n");
    train("job").expect(2, "c.odd is new");
    let told = train("other").expect(2, "c.odd: it panicked: a pair has `=`").stderr;
    assert!(
        told.contains("at tests/src/bin/test-zoo.rs:") && told.matches("panicked").count() == 1
    );
}

#[test]
fn another_program_is_another_job_and_scores_only_with_a_flag() {
    let sandbox = sandbox(40);
    let flags = format!("{FLAGS} --model-def visits");
    sandbox.train("job", &flags);
    // A program still runs with more bytes after its end.
    std::fs::copy(sandbox.path("zoo"), sandbox.path("other")).unwrap();
    let mut other = std::fs::File::options().append(true).open(sandbox.path("other")).unwrap();
    std::io::Write::write_all(&mut other, b"changed").unwrap();
    drop(other);
    // Only the worker can tell which program a script starts.
    sandbox.write("script", "#!/bin/sh\nexec ./other \"$@\"\n");
    let runnable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    std::fs::set_permissions(sandbox.path("script"), runnable).unwrap();

    let train = |zoo: &str, more: &str| {
        let flags = flags.replace("--model-zoo zoo", &format!("--model-zoo {zoo}"));
        sandbox.run(&format!("gradhive train --job-dir job {flags} {more}"))
    };
    train("other", "").expect(2, "holds a job of other code");
    train("script", "--num-epochs 2").expect(2, "holds a job of other code");
    let evaluate = "gradhive evaluate --model job --validation-data train.csv --model-zoo";
    for zoo in ["other", "script"] {
        sandbox.run(&format!("{evaluate} {zoo}")).expect(2, "it is another program");
    }
    sandbox.run(&format!("{evaluate} other --allow-changed-code")).expect(0, "");

    train("other", "--num-epochs 2 --allow-changed-code").expect(0, "resuming");
    assert_visits(&sandbox.path("job"), (40, 2));
    sandbox.run(&format!("{evaluate} zoo")).expect(2, "it is another program");
}

#[test]
fn a_crate_is_the_same_code_while_its_sources_are_whatever_program_they_give() {
    let sandbox = sandbox(40);
    std::fs::create_dir_all(sandbox.path("crate/target/release")).unwrap();
    sandbox.write("crate/Cargo.toml", "");
    sandbox.write("crate/helper.rs", "// one");
    // It stands in for Cargo, which takes minutes, and like it gives other bytes on each build.
    let cargo = r#"#!/bin/sh
        PATH=/usr/bin:/bin program=$PWD/target/release/zoo
        { cat ../zoo; echo $$; } > new && chmod +x new && mv new "$program"
        echo "$program: $PWD/helper.rs" > "$program.d"
        echo "{\"executable\": \"$program\"}""#;
    sandbox.write("cargo", cargo);
    let runnable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    std::fs::set_permissions(sandbox.path("cargo"), runnable).unwrap();
    let run = |line: &str| sandbox.run(&format!("PATH={} {line}", sandbox.path("").display()));
    let train = "gradhive train --job-dir job --model-zoo crate --model-def visits --training-data train.csv";
    let evaluate = "gradhive evaluate --model job --validation-data train.csv";

    run(train).expect(0, "");
    run(evaluate).expect(0, "");
    sandbox.write("crate/helper.rs", "// two");
    for line in [train, evaluate] {
        run(line).expect(2, "helper.rs changed");
    }
}

#[test]
fn zoo_check_and_zoo_list_run_a_rust_plugin_with_no_job() {
    let sandbox = sandbox(40);
    let check = |model: &str, code| {
        sandbox
            .run(&format!("gradhive zoo check {FLAGS} --model-def {model}"))
            .expect(code, "")
            .stdout
    };
    assert!(check("visits", 0).contains("two runs agree"));
    assert!(check("part_time", 1).contains("no gradient reached `idle`"));
    assert!(check("wrong_shape", 1).contains("shapes cannot be multiplied"));
    assert!(check("infinite_gradient", 1).contains("`root` is NaN or infinite"));
    assert!(check("clamping", 1).contains("changed `weight` in place"));
    assert!(check("line --dense-features x1", 0).contains("two runs agree"));
    let squashed = check("line --dense-features x1 --model-params sigmoid=true", 1);
    assert!(squashed.contains("ended in a sigmoid"), "{squashed}");
    let wide = check("unmeasured --dense-features x1 --model-params outputs=3,own_loss=true", 1);
    assert!(wide.contains("`gradhive predict` can't write") && wide.contains("[10, 3]"), "{wide}");
    let list = |flags| sandbox.run(&format!("gradhive zoo list {flags}")).expect(0, "").stdout;
    assert!(list("--model-zoo zoo").starts_with("visits\n") && list("").contains("\ndeepfm\n"));
}
