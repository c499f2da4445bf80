//! `--validation-split`, at random and by time.

use gradhive_tests::{CLICKS, Sandbox, clicks, weights, with_clicks};

const FEATURES: &str = "--model-def deepfm --model-params dim=2,hidden=[4] --num-epochs 2";

/// The clicks with a column `when`, which is out of order, and which `spell` writes for a day of March.
fn dated(rows: u32, keeps: impl Fn(usize) -> bool, spell: impl Fn(usize) -> String) -> String {
    let text = clicks(rows, 1);
    let (header, rows) = text.split_once('\n').unwrap();
    let days = rows.lines().enumerate().map(|(number, row)| (1 + number * 7 % 20, row));
    let kept =
        days.filter(|&(day, _)| keeps(day)).map(|(day, row)| format!("{},{row}\n", spell(day)));
    format!("when,{header}\n{}", String::from_iter(kept))
}

#[test]
fn a_split_by_time_equals_files_that_were_split_beforehand_in_any_spelling_of_the_time() {
    let (sandbox, iso) = (Sandbox::default(), |day| format!("2026-03-{day:02} 08:30"));
    sandbox.write("train.csv", dated(6000, |day| day <= 15, iso));
    sandbox.write("test.csv", dated(6000, |day| day > 15, iso));
    let apart = sandbox.train("apart", &format!("{FEATURES} {CLICKS} --validation-data test.csv"));
    let spellings: [(&dyn Fn(usize) -> String, _); 3] = [
        (&iso, "2026-03-16 08:30:00"),
        (&|day| format!("{day:02}/03/2026"), "2026-03-16"),
        (&|day| (1_772_323_200 + 86_400 * day).to_string(), "1773705600"),
    ];
    for (number, (spell, first)) in spellings.into_iter().enumerate() {
        sandbox.write("train.csv", dated(6000, |_| true, spell));
        let split = format!("--validation-split 0.26 --split-by WHEN --job-dir job{number}");
        sandbox
            .run(&format!("gradhive train {FEATURES} {CLICKS} {split}"))
            .expect(0, &format!("is {first} or later"));
        let job = format!("job{number}");
        assert_eq!(sandbox.summary(&job).metrics, apart.metrics);
        assert!(weights(&sandbox.path(&job)) == weights(&sandbox.path("apart")), "{first}");
    }
    sandbox
        .run("gradhive train --model-def lr --training-data train.csv --validation-split 0.2 --split-by when")
        .expect(0, "left out: `when` (the time that --split-by names)");
}

#[test]
fn each_record_is_on_one_side_of_a_random_split_however_the_file_is_saved_or_the_job_is_run() {
    let sandbox = with_clicks(9000);
    let flags = "--model-def lr --sparse-features row_id,user --validation-split 0.2 --export last";
    let clean =
        sandbox.train("clean", &format!("{flags} --training-data train.csv --num-epochs 2"));
    assert_eq!(clean.records_trained, 2 * 7200);
    assert_eq!(sandbox.metrics("clean", "evaluation")[0]["records"], 1800);
    assert_eq!(clean.skew.unseen_ids["row_id"].share, 1.0);
    let rows = &sandbox.metrics("clean", "train").pop().unwrap()["table_rows"];
    assert_eq!(rows.as_object().unwrap().values().next().unwrap(), 7200 + 40);

    let untidy = clicks(9000, 1).replace(',', ";").replace(";1\n", ";1\n\n");
    sandbox.write("untidy.csv", format!("Clicks in March\n\n{untidy}"));
    let other = "--training-data untidy.csv --num-workers 2 --grads-to-wait 1 --num-ps-pods 2";
    for epochs in [1, 2] {
        sandbox.train("untidy", &format!("{flags} {other} --num-epochs {epochs}"));
        // So that the resumed job has to split the data again.
        std::fs::remove_file(sandbox.path("untidy/index.json")).unwrap();
    }
    assert_eq!(sandbox.summary("untidy").metrics, clean.metrics);
    assert!(weights(&sandbox.path("untidy")) == weights(&sandbox.path("clean")));
}

#[test]
fn a_class_that_is_only_held_out_is_known_and_a_bad_record_counts_once() {
    let sandbox = Sandbox::default();
    let row = |time: usize| format!("{time},{},{}\n", time % 3, ["cat", "dog", "fox"][time % 3]);
    let rows = String::from_iter((0..100).map(row));
    sandbox
        .write("data.csv", format!("time,x,label\n,1,cat\n{rows}100,1,owl\n101,1\n102,oops,cat\n"));
    let flags = "--model-def lr --training-data data.csv --dense-features x --validation-split 0.1";
    let summary = sandbox.train("job", &format!("{flags} --split-by time --max-bad-records 3"));
    assert_eq!((summary.records_skipped, summary.records_trained), (3, 92));
    assert_eq!(sandbox.metrics("job", "evaluation")[0]["records"], 9);
    sandbox
        .run(&format!("gradhive train {flags} --split-by time"))
        .expect(2, "data.csv:2: --split-by `time` is missing; give each record a time");
}

#[test]
fn a_split_that_cannot_be_made_is_refused_and_leaves_no_folder() {
    let sandbox = with_clicks(50);
    sandbox.write(
        "days.csv",
        "day,same,mixed,x,label\n01/02/2026,7,5,1,0\n03/04/2026,7,2026-01-01,2,1\n",
    );
    let days = "--training-data days.csv --dense-features x --validation-split 0.5 --split-by";
    for (flags, told) in [
        (format!("{CLICKS} --validation-split 20"), "as in 0.2 for a fifth"),
        (format!("{CLICKS} --validation-split 0.2 --validation-data test.csv"), "drop one"),
        (format!("{CLICKS} --split-by x1"), "--split-by needs the share"),
        (format!("{CLICKS} --validation-split 0.000001"), "leaves no record to evaluate on"),
        (format!("{CLICKS} --validation-split 0.2 --split-by usr"), "did you mean `user`"),
        (format!("{days} day"), "give --date-order dmy"),
        (format!("{days} same"), "fewer than two different times"),
        (format!("{days} mixed"), "holds both dates"),
    ] {
        sandbox.run(&format!("gradhive train --model-def lr {flags}")).expect(2, told);
        assert!(!sandbox.path("jobs").exists(), "{flags}");
    }
    std::fs::create_dir(sandbox.path("jobs")).unwrap();
    sandbox.run(&format!("gradhive train --detach --model-def lr {days} same")).expect(2, "fewer");
    assert_eq!(std::fs::read_dir(sandbox.path("jobs")).unwrap().count(), 0);

    let job = "training_data = 'days.csv'\ndense_features = 'x'\nvalidation_split = 0.5\nsplit_by = 'same'";
    sandbox.write("job.toml", job);
    sandbox.run("gradhive inspect job.toml").expect(2, "fewer than two different times");
}

#[test]
fn a_job_of_a_moment_has_a_loss_curve() {
    let sandbox = with_clicks(20_000);
    sandbox.train("job", &format!("--model-def dnn {CLICKS} --minibatch-size 8"));
    let lines = sandbox.metrics("job", "train");
    assert!((5..=51).contains(&lines.len()), "{}", lines.len());
    assert_eq!(lines.last().unwrap()["model_version"], 2500);
}

#[test]
fn a_stop_leaves_no_hole_in_the_curve() {
    let sandbox = with_clicks(50_000);
    let job = sandbox.spawn(&format!(
        "gradhive train --job-dir job --model-def dnn {CLICKS} --minibatch-size 1"
    ));
    sandbox.await_training("job");
    let version = || sandbox.live_status("job")["model_version"].as_u64();
    let seen =
        gradhive_tests::wait_until("it is under way", || version().filter(|&step| step > 2500));
    sandbox.spawn("gradhive stop job").wait().expect(0, "");
    job.wait().expect(3, "");
    // A line is due every 1,000 steps.
    let last = sandbox.metrics("job", "train").pop().unwrap()["model_version"].as_u64().unwrap();
    assert!(last + 1000 > seen, "{last} and {seen}");
}
