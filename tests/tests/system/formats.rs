//! Data as other libraries write and read it.

use gradhive_tests::{Sandbox, in_repo, optional_data};

#[test]
fn every_sample_reads_to_the_values_of_pyarrow_tensorflow_or_its_expected_file() {
    let Some(data) = optional_data(in_repo("../shared/data")) else { return };
    let sandbox = Sandbox::default();
    sandbox.link("data", &data);
    if let Some(compared) = sandbox.reference("samples data/") {
        assert!(compared.trim().parse::<u32>().unwrap() >= 64);
    }
}

#[test]
fn the_same_rows_in_any_format_give_the_same_export() {
    let sandbox = Sandbox::default();
    if sandbox.reference("copies").is_none() {
        return;
    }
    let export = |(number, file): (usize, &String)| {
        let flags = "--model-def deepfm --dense-features price --sparse-features user_id,city --grads-to-wait 2";
        sandbox.train(
            &format!("job{number}"),
            &format!("{flags} --training-data {file} --validation-data {file}"),
        );
        (file.clone(), sandbox.export_files(&format!("job{number}")))
    };
    let names = std::fs::read_dir(sandbox.path(""))
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap());
    let files: Vec<String> = names.filter(|name| name.starts_with("rows.")).collect();
    let exports: Vec<_> = files.iter().enumerate().map(export).collect();
    assert_eq!(exports.len(), 14);
    for (file, export) in &exports {
        assert!(*export == exports[0].1, "{file} differs from {}", exports[0].0);
    }
}

#[test]
fn a_file_from_pyrecordio_is_read() {
    let sandbox = Sandbox::default();
    sandbox.link("data", &in_repo("tests/data/pyrecordio.recordio"));
    let found: serde_json::Value = serde_json::from_str(
        &sandbox.run("gradhive inspect data --json --head 99").expect(0, "").stdout,
    )
    .unwrap();
    assert_eq!((&found["format"], &found["rows"]), (&"recordio".into(), &20.into()));
    assert_eq!(found["head"][19], serde_json::json!([[9.5, 19.0, 0.25, -19.0], 1]));
    assert_eq!(
        (&found["columns"][0]["type"], &found["columns"][1]["role"]),
        (&"number [4]".into(), &"label".into())
    );
}

#[test]
fn criteos_tsv_trains_as_it_is_and_its_unlabelled_file_is_predicted() {
    let Some(data) = optional_data(in_repo("../shared/data/criteo")) else { return };
    let sandbox = Sandbox::default();
    sandbox.link("data", &data);
    sandbox.write(
        "job.toml",
        "column_names = 'label,I1..I13,C1..C26'\nfeatures.'I1..I13'.transform = 'log'",
    );
    let summary = sandbox.train("job", "job.toml --model-def dlrm --training-data data/labelled.tsv.gz --validation-data data/labelled.tsv.gz");
    sandbox.await_event("job", "sparse features: C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13, C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26");
    assert!(summary.records_trained == 24_583 && summary.metrics["auc"] > 0.72, "{summary:?}");
    let ended = sandbox.run("gradhive predict --model job --prediction-data data/unlabelled.tsv.gz --output out.csv").expect(0, "");
    assert!(ended.stdout.contains("10,000 rows"), "{ended:?}");
}

#[test]
fn adult_sorted_by_label_trains_as_well_as_adult_shuffled() {
    let sandbox = Sandbox::default();
    sandbox.link("examples", &in_repo("examples"));
    let unzipped = std::process::Command::new("zcat")
        .arg(in_repo("examples/data/adult/adult.data.gz"))
        .output()
        .unwrap();
    let mut rows: Vec<&str> =
        str::from_utf8(&unzipped.stdout).unwrap().split_inclusive('\n').collect();
    rows.sort_by_key(|row| row.contains(">50K"));
    sandbox.write("sorted.csv", rows.concat());
    let [shuffled, sorted] = [("a", ""), ("b", "--training-data sorted.csv")]
        .map(|(job, flags)| sandbox.train(job, &format!("examples/census.toml {flags}")).metrics);
    crate::examples::show("census sorted by label", &sorted);
    assert!((shuffled["auc"] - sorted["auc"]).abs() <= 0.003, "{shuffled:?} {sorted:?}");
}

#[test]
fn inspect_shows_types_roles_and_what_training_would_refuse() {
    let sandbox = Sandbox::default();
    sandbox.write("a.csv", "age;user_id;y\n1,5;7;no\n2,5;8;yes\n");
    let shown = sandbox.run("gradhive inspect a.csv").expect(0, "").stdout;
    for line in [
        "format: csv",
        "rows: 2",
        "age      number   dense   mean 2, std 0.5",
        "user_id  integer  sparse",
        "binary, with `yes` as positive",
    ] {
        assert!(shown.contains(line), "{shown}");
    }
    sandbox.write("b.csv", "x,y\n1,0\n2,1\n3,1\nfour,0\n");
    assert!(
        sandbox
            .run("gradhive inspect b.csv")
            .expect(2, "b.csv:5: `four`")
            .stdout
            .contains("rows: 4")
    );
    sandbox
        .run(
            "gradhive train --job-dir job --model-def lr --training-data b.csv --max-bad-records 1",
        )
        .expect(0, "b.csv:5: `four`");
    assert_eq!(
        (sandbox.summary("job").records_trained, sandbox.summary("job").records_skipped),
        (3, 1)
    );
}
