//! Folders in which a log says which files count. `tests/python/test_tables.py` has the Delta tables
//! that `deltalake` writes.

use super::*;

type Files = Vec<(String, String)>;

/// A file whose one record is told apart by its `id`.
fn part(path: &str, id: u32) -> (String, String) {
    (path.to_owned(), format!("id,x,y\n{id},0.5,1\n"))
}

fn file(path: &str, text: &str) -> (String, String) {
    (path.to_owned(), text.to_owned())
}

/// The ids that `path` leads to.
fn ids(files: &Files, path: &str) -> Result<Vec<u32>> {
    let files = Vec::from_iter(files.iter().map(|(name, text)| (name.as_str(), text.as_bytes())));
    let job = "weight = 'id'\ndense_features = 'x'\nlabel_type = 'regression'";
    let batch = open(&files, &format!("training_data = '{path}'\n{job}"))?.batch(0);
    Ok(batch.weights().unwrap().iter().map(|&id| id as u32).collect())
}

#[test]
fn only_what_databricks_committed_and_has_not_replaced_is_read() {
    let name = |write: u32, task: u32| format!("part-0-tid-{write}-a-{task}-c000.csv");
    let at = |name: &str| format!("lake/t/d=1/{name}");
    let commit = serde_json::json!({"added": [name(3, 1)], "removed": [name(1, 1)]});
    let mut files = vec![
        // Replaced, never committed, committed, a task's second attempt, and older than its markers.
        part(&at(&name(1, 1)), 1),
        part(&at(&name(2, 1)), 2),
        part(&at(&name(3, 1)), 3),
        part(&at(&name(3, 2)), 4),
        part(&at(&name(4, 1)), 5),
        file(&at("_started_2"), ""),
        file(&at("_started_3"), ""),
        file(&at("_committed_3"), &commit.to_string()),
    ];
    for path in ["lake", "lake/t", "lake/t/d=1", "lake/*/*/*.csv"] {
        assert_eq!(ids(&files, path).unwrap(), [3, 5], "{path}");
    }
    assert!(ids(&files, &at(&name(2, 1))).unwrap_err().message.contains("was never committed"));
    files.push(file(&at("_committed_2"), "{\"add"));
    assert!(ids(&files, "lake").unwrap_err().message.contains("_committed_2 doesn't say"));
}

#[test]
fn only_what_a_spark_stream_committed_is_read_though_the_folder_has_moved() {
    let log = |ids: &[u32]| {
        let line =
            |id| format!("\n{{\"path\":\"s3a://b/out/d=1/part-{id}.csv\",\"action\":\"add\"}}");
        format!("v1{}", String::from_iter(ids.iter().map(line)))
    };
    let mut files = Vec::from_iter((1..5).map(|id| part(&format!("t/d=1/part-{id}.csv"), id)));
    files.push(file("t/_spark_metadata/9.compact", &log(&[1, 2])));
    files.push(file("t/_spark_metadata/10", &log(&[4])));
    files.push(file("t/_spark_metadata/.11.tmp", &log(&[3])));
    for path in [".", "t", "t/d=1", "t/**/part-*"] {
        assert_eq!(ids(&files, path).unwrap(), [1, 2, 4], "{path}");
    }
    files.push(file("t/_spark_metadata/12", &log(&[])));
    assert!(ids(&files, "t").unwrap_err().message.contains("11 doesn't say"));
}

#[test]
fn iceberg_and_hudi_tables_are_refused_from_above_and_from_inside() {
    for (log, kind) in [
        ("metadata/00001-6c3f.metadata.json", "is an Iceberg table"),
        ("metadata/v2.metadata.json", "is an Iceberg table"),
        (".hoodie/hoodie.properties", "is a Hudi table"),
        ("_delta_log/_commit_1.tmp", "has no commit"),
    ] {
        let files = vec![part("lake/t/data/us/a.parquet", 1), file(&format!("lake/t/{log}"), "{}")];
        let inside = ["lake/t/data", "lake/t/data/us/a.parquet", "lake/t/data/us/../us"];
        for path in ["lake", "lake/t", "lake/**/*.parquet"].into_iter().chain(inside) {
            let message = ids(&files, path).unwrap_err().message;
            assert!(message.contains(kind), "{path}: {message}");
        }
    }
}

#[test]
fn a_folder_called_metadata_makes_no_table() {
    let files = vec![part("t/data/a", 1), file("t/metadata/clicks.metadata.json", "{}")];
    assert_eq!(ids(&files, "t/data").unwrap(), [1]);
}
