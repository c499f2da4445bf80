//! The roles that columns get when the job names none.

use gradhive_core::random::mix;
use gradhive_data::fit_after;
use gradhive_model::warm_start::inherit_schema;

use super::*;

fn table(header: &str, rows: u64, row: impl Fn(u64) -> String) -> String {
    (0..rows).fold(format!("{header}\n"), |text, n| text + &row(n) + "\n")
}

/// The label follows `sku`, and `cents` is noise.
fn sales(rows: u64) -> String {
    table("sku,cents,flag,y", rows, |n| {
        format!("{},{},{},{}", n % 300, mix(n) % 5000, n / 7 % 2, mix(n % 300 + 1) % 2)
    })
}

#[test]
fn whole_numbers_are_a_category_too_if_they_may_be_codes() {
    assert_eq!(read(&sales(3000), "").features(), ["sku cents flag", "sku"]);
    assert_eq!(read(&sales(3000), "dense_features = 'sku'").features(), ["sku", ""]);
}

#[test]
fn a_warm_start_keeps_each_role_whatever_its_own_rows_suggest() {
    let (saved, dir) = (read(&sales(3000), "").schema, tempfile::tempdir().unwrap());
    std::fs::write(dir.path().join("today.csv"), "sku,cents,flag,y\n7,,1,true\n").unwrap();
    let file = JobFile { path: "job.toml".as_ref(), text: "training_data = 'today.csv'" };
    let settings = Settings::resolve(Some(file), Default::default(), dir.path()).unwrap();
    let (bad, notes) = (&mut BadRecords::new(0), &mut Notes::default());
    let (mut today, _) = fit_after(Some(&saved), (&settings, bad), notes).unwrap();
    assert_eq!(inherit_schema(&mut today, &saved), [""; 0]);
    assert_eq!((&today.labels, &today.sparse[0].recipe), (&saved.labels, &saved.sparse[0].recipe));
}

#[test]
fn a_column_that_starts_empty_has_the_role_of_its_later_values() {
    let csv =
        table(
            "a,price,y",
            11_000,
            |n| if n < 10_500 { "u,,0".into() } else { format!("u,{n}.5,1") },
        );
    let json = table("", 11_000, |n| match n < 10_500 {
        true => r#"{"a":"u","y":0}"#.into(),
        false => format!(r#"{{"a":"u","price":{n}.5,"y":1}}"#),
    });
    for text in [csv, json] {
        assert_eq!(read(&text, "").features(), ["price", "a"]);
    }
}

#[test]
fn a_column_that_is_plainly_of_lists_is_read_as_one() {
    let items = |n: u64| Vec::from_iter((0..=n % 3).map(|at| (n + at) % 7));
    let spelt = |open: &str, item: fn(u64) -> String, between: &str, close: &str| {
        let list = |n| Vec::from_iter(items(n).into_iter().map(item)).join(between);
        read(&table("h\ty", 30, |n| format!("{open}{}{close}\t0", list(n))), "")
            .batch(0)
            .ids("h")
            .unwrap()
            .clone()
    };
    let json = read(&table("", 30, |n| format!(r#"{{"h":{:?},"y":0}}"#, items(n))), "").batch(0);
    for ids in [
        spelt("[", |id| id.to_string(), ", ", "]"),
        spelt("[", |id| format!("{id}."), " ", "]"),
        spelt("[", |id| format!("np.int64({id})"), ", ", "]"),
        spelt("[", |id| format!("'{id}'"), " ", "]"),
        spelt("", |id| id.to_string(), "|", ""),
    ] {
        assert_eq!(&ids, json.ids("h").unwrap());
    }
    let rare = read(&table("h,y", 30, |n| format!("{n}1|{n}2|{n}3,0")), "");
    assert!(rare.schema.sparse[0].multi_valued);
    let commas = read("h,y\n\"p,q\",0\nr,1\n", "features.h.pooling = 'sum'").batch(0);
    assert_eq!(commas.ids("h").unwrap().values().len(), 3);
    assert_refused(try_read("h,y\n[1 2],0\n[1 2 ... 8 9],1\n", ""), &["a.csv:3", "shortened"]);
}

#[test]
fn titles_and_keys_of_two_parts_are_no_lists() {
    let text = table("title,route,status,y", 60, |n| {
        format!(
            "Story {n} | Part {n},{}|{},{},0",
            n % 3,
            n % 2,
            ["[deleted]", "kept"][n as usize % 2]
        )
    });
    assert!(read(&text, "").schema.sparse.iter().all(|feature| !feature.multi_valued));
}

#[test]
fn a_vector_of_spark_s_is_its_numbers() {
    let expected =
        read("{\"v\":[0.0,2.5,0.0],\"y\":0}\n{\"v\":[1.0,0.0,4.0],\"y\":1}", "").batch(0);
    for text in [
        "v\ty\n(3,[1],[2.5])\t0\n[1.0,0.0,4.0]\t1\n",
        "{\"v\":{\"type\":0,\"size\":3,\"indices\":[1],\"values\":[2.5]},\"y\":0}\n{\"v\":{\"type\":1,\"values\":[1.0,0.0,4.0]},\"y\":1}",
    ] {
        assert_eq!(read(text, "").batch(0).dense(), expected.dense(), "{text}");
    }
    let words = read("v\ty\n(262144,[7,9],[2.0,1.0])\t0\n", "").batch(0);
    let ids = ["7", "9"].map(|index| gradhive_model::value_id("v", Some(index)));
    assert_eq!(words.ids("v").unwrap().values(), ids);
}

#[test]
fn partitions_are_features_unless_they_are_dates_and_what_is_left_out_is_listed() {
    let rows = &b"Unnamed: 0,x\n0,1\n1,2\n"[..];
    let files = [
        ("run=3/year=2025/month=12/at=2025-12-31/land=de/label=0/a.csv", rows),
        ("run=3/year=2026/month=1/at=2026-01-01/land=fr/label=1/a.csv", rows),
    ];
    let data = open(&files, "").unwrap();
    assert_eq!(
        (data.features(), data.batch(0).labels()),
        (["x".into(), "land".into()], &[0.0, 0.0, 1.0, 1.0][..])
    );
    assert_eq!(
        data.notes,
        [
            "left out: `Unnamed: 0` (row numbers)",
            "left out: `at`, `month`, `year` (a partition by date)",
            "left out: `run` (a partition with one value)"
        ]
    );
    assert!(
        read(&sales(9), "dense_features = 'sku'").notes[0]
            .starts_with("left out: `cents`, `flag` (not named")
    );
}

#[test]
fn a_category_that_never_recurs_is_pointed_out() {
    let data = read(
        &table("at,x,y", 1000, |n| {
            format!("2026-01-01 00:{:02}:{:02},u,{}", n / 60, n % 60, n % 2)
        }),
        "",
    );
    assert!(
        matches!(&data.notes[..], [only] if only.contains("`at` is a category whose values hardly"))
    );
}

#[test]
fn fractions_with_a_leading_zero_are_refused_until_their_role_is_named() {
    let text = "t,zip,y\n63.28,01234,0\n05.50,99501,1\n12.75,10001,0\n";
    assert_refused(try_read(text, ""), &["a.csv", "`t`", "--dense-features", "--sparse-features"]);
    let named = read(text, "dense_features = 't'\nsparse_features = 'zip'");
    assert_eq!(named.features(), ["t", "zip"]);
}

#[test]
fn a_list_is_one_feature_however_its_items_are_joined_but_a_number_or_a_phrase_is_not() {
    let table = |write: &dyn Fn(Vec<String>) -> String, first: u64| {
        let row = |row: u64| {
            let items = (0..=row % 4).map(|at| (first + (7 * row + at) % 40).to_string());
            format!("{}\t{}\n", write(items.collect()), row % 2)
        };
        read(&String::from_iter(["v\ty\n".to_owned()].into_iter().chain((0..200).map(row))), "")
    };
    // Ids of three digits look like groups of thousands.
    for first in [1, 100] {
        let expected = table(&|items| format!("[{}]", items.join(", ")), first).batch(0);
        for (start, separator, end) in
            [("", ",", ""), ("", "; ", ""), ("", " ", ""), ("{", ",", "}"), ("(", ", ", ",)")]
        {
            let data = table(&|items| format!("{start}{}{end}", items.join(separator)), first);
            assert_eq!(data.features(), ["", "v"], "{start}{separator}");
            assert_eq!(data.batch(0).ids("v").unwrap(), expected.ids("v").unwrap());
        }
    }
    let amounts = table(&|items| format!("{},{}.50", items.len(), items.join(",")), 100);
    assert_eq!(amounts.features(), ["v", ""]);
    let phrases = table(&|items| format!("flat {}", items.join(", floor ")), 1);
    assert!(!phrases.schema.sparse[0].multi_valued);
}

#[test]
fn codes_that_have_been_through_floats_are_refused_with_no_flag_too() {
    let rows = (0..1200).map(|row| format!("{:e},{}\n", 1e17 + 64.0 * f64::from(row % 4), row % 2));
    let text = String::from_iter(["sku,y\n".to_owned()].into_iter().chain(rows));
    assert_refused(try_read(&text, ""), &["a.csv", "`sku`", "integers or text"]);
    assert_eq!(read(&text, "dense_features = 'sku'").features(), ["sku", ""]);
}

#[test]
fn the_inferred_roles_can_be_given_back_with_a_column_in_both_lists() {
    let rows = (0..600).map(|row| format!("{},c{},{}\n", row % 3, row % 5, row % 2));
    let text = format!("age,city,y\n{}", String::from_iter(rows));
    let inferred = read(&text, "");
    assert_eq!(inferred.features(), ["age", "city age"]);
    let named = read(&text, "dense_features = 'age'\nsparse_features = 'city,age'");
    assert_eq!(named.batch(0), inferred.batch(0));
}
