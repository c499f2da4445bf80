//! One value is one category, however it is spelt.

use super::*;

/// A column `v` with these values, whose labels are all 0.
fn column(values: &str) -> String {
    values.split('|').fold("v\ty\n".to_owned(), |text, value| text + value + "\t0\n")
}

fn trained(values: &str) -> Data {
    read(&column(values), "sparse_features = 'v'")
}

#[test]
fn each_spelling_of_a_value_has_the_id_that_training_gave_it() {
    for (known, spellings) in [
        ("36|4.5|", &["36.0|4.50|NA", "3.6e1|+4.5|nan", "36,0|4,5|\\N"][..]),
        ("36|x|", &["36.0|x|NULL"]),
        ("true|false", &["True|FALSE", "1|0", "1.0|0.0", "t|f", "Yes|No"]),
        ("Yes|No|", &["true|false|NA", "1|0|", "y|N|", "YES|no|null"]),
        ("Y|N", &["True|False", "yes|no", "1.0|0.0"]),
        ("yes|no|YES|false", &["1|0|1|0"]),
        ("caf\u{e9}|tea", &["cafe\u{301}|\u{a0}tea"]),
        (
            "2026-02-01|2026-02-13",
            &[
                "01/02/2026|13/02/2026",
                "2/1/2026|2/13/2026",
                "1.2.2026|13 Feb 2026",
                "20260201|1770940800000",
                "2026-02-01T00:00:00Z|2026-02-13 01:00:00+01:00",
            ],
        ),
    ] {
        let data = trained(known);
        for text in spellings {
            assert_eq!(data.scored(column(text), "").unwrap(), data.batch(0), "{text}");
        }
    }
}

#[test]
fn words_are_booleans_only_in_a_column_of_nothing_else() {
    let ids = |values| trained(values).batch(0).ids("v").unwrap().clone();
    let as_written = |values: &str| {
        let mut ids = gradhive_model::Ids::default();
        values.split('|').for_each(|value| ids.push(gradhive_model::value_id("v", Some(value))));
        ids
    };
    for values in ["Yes|No", "N|F|O", "Y|F|y", "NO|N|SE"] {
        assert_eq!(ids(values), as_written(values), "{values}");
    }
}

#[test]
fn a_model_that_was_trained_on_joined_lists_reads_them_in_brackets_too() {
    let data = trained("1,2,3|4,5|6|x,y,z,w|[UNK]|");
    for text in [
        "[1, 2, 3]|[4, 5]|[6]|['x', 'y', 'z', 'w']|[UNK]|[]",
        "[1 2 3]|4,5|6|[x, y, z, w]|['[UNK]']|NULL",
    ] {
        assert_eq!(data.scored(column(text), "").unwrap(), data.batch(0), "{text}");
    }
}

#[test]
fn values_that_only_look_alike_stay_apart() {
    for values in ["7|007", "1.1|1.10", "NA|US|", "9007199254740992|9007199254740993"] {
        let mut ids = trained(values).batch(0).ids("v").unwrap().values().to_vec();
        ids.sort_unstable();
        assert!(ids.is_sorted_by(|a, b| a < b), "{values}");
    }
}

#[test]
fn a_date_with_two_readings_goes_by_the_training_data_or_is_refused() {
    let (data, open) = (trained("2026-02-01|2026-01-02"), column("01/02/2026|02/01/2026"));
    assert_refused(
        data.scored(&open, ""),
        &["new.csv:2", "`v`", "2026-02-01", "2026-01-02", "--date-order"],
    );
    assert_eq!(data.scored(&open, "date_order = 'dmy'").unwrap(), data.batch(0));
    assert_refused(data.scored(column("1/2/26"), ""), &["new.csv:2", "four digits"]);
    assert_refused(data.scored(column("13/01/2026|01/13/2026"), ""), &["new.csv:3", "day first"]);
    assert_eq!(
        data.scored(column("02.01.2026|01.02.2026"), "date_order = 'mdy'").unwrap(),
        data.batch(0)
    );
    let american = trained("2/1/2026|2/13/2026");
    let first = |batch: Batch| batch.ids("v").unwrap().values()[0];
    assert_eq!(first(american.scored(column("02/01/2026"), "").unwrap()), first(data.batch(0)));
}

#[test]
fn a_float_id_that_may_have_lost_digits_is_refused() {
    for text in [
        "user_id,y\n1,0\n1.2345678901234567e+18,1\n",
        "{\"user_id\":1,\"y\":0}\n\n{\"user_id\":9007199254740992.0,\"y\":1}",
    ] {
        assert_refused(try_read(text, ""), &["a.csv:3: column `user_id`", "as a float"]);
    }
}

#[test]
fn text_that_is_not_utf8_is_refused_with_its_line_until_its_encoding_is_named() {
    let data = trained("caf\u{e9}|tea");
    let windows = b"v\ty\ncaf\xe9\t0\ntea\t0\n";
    assert_refused(data.scored(windows, ""), &["new.csv:2", "not UTF-8", "--encoding"]);
    for bytes in [
        windows.to_vec(),
        gzip(windows),
        b"{\"v\":\"caf\xe9\",\"y\":0}\n{\"v\":\"tea\",\"y\":0}".to_vec(),
    ] {
        assert_eq!(data.scored(bytes, "encoding = 'cp1252'").unwrap(), data.batch(0));
    }
    assert_refused(
        data.scored(windows, "encoding = 'klingon'"),
        &["--encoding `klingon` is unknown"],
    );
    let late = [b"v\ty\n".to_vec(), b"tea\t0\n".repeat(200_000), b"caf\xe9\t0\n".to_vec()].concat();
    assert_refused(data.scored(late, ""), &["new.csv:200002", "not UTF-8"]);
}

#[test]
fn a_numpy_date_is_the_category_that_its_text_is() {
    let days =
        writers::npy("'<M8[D]'", false, "(2,)", &[20485, i64::MIN].map(i64::to_le_bytes).concat());
    let labels = writers::npy("'|u1'", false, "(2,)", &[0, 0]);
    let data = open(&[("x.npy", &days), ("y.npy", &labels)], "").unwrap();
    assert_eq!(data.scored("x,y\n2026-02-01,0\n,0\n", "").unwrap(), data.batch(0));
}

#[test]
fn dates_near_1970_in_pandas_json_are_not_taken_for_seconds() {
    let dates = "1970-02-01|1969-12-31|1970-01-01|2024-10-04|2024-10-05";
    let json = |counts: &[i64]| {
        String::from_iter(counts.iter().map(|count| format!("{{\"v\":{count},\"y\":0}}\n")))
    };
    let (data, dir) = (trained(dates), tempfile::tempdir().unwrap());
    let ids = |batch: Batch| batch.ids("v").unwrap().values().to_vec();
    let known = ids(data.batch(0));
    for (counts, expected) in [
        (&[2_678_400_000, -86_400_000, 0, 1_728_000_000_000][..], &known[..4]),
        (&[1_728_000_000, 1_728_086_400], &known[3..]),
    ] {
        std::fs::write(dir.path().join("new.jsonl"), json(counts)).unwrap();
        let dataset = index_to_evaluate(dir.path(), &data.schema).unwrap();
        let split = Split::validation(dataset, &Settings::default());
        assert_eq!(ids(split.reader(&data.schema).read(MinibatchId(0), 1).unwrap()), expected);
    }
}
