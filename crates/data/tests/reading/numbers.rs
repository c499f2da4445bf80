//! Numbers as people write them, and numbers that could wreck a model.

use super::*;

const CLEAN: &str = "price,age,y\n1234,0.5,0\n987,12.25,1\n1234567,-3,1\n";

#[test]
fn thousands_marks_are_read_where_the_file_shows_its_decimal_mark() {
    let data = read(CLEAN, "");
    for text in [
        "price;age;y\n1.234;0,5;0\n987;12,25;1\n1.234.567;-3;1\n",
        "price,age,y\n\"1,234\",0.5,0\n987,12.25,1\n\"12,34,567\",\u{2212}3,1\n",
        "price\tage\ty\n1\u{a0}234\t0,50\t0,0\n987,0\t12,25\t1,0\n1 234 567\t-3\t1\n",
        "price;age;y\n1'234;0.5;0\n987;12.25;1\n1'234'567;-3;1\n",
    ] {
        assert_eq!(data.scored(text, "").unwrap(), data.batch(0), "{text}");
        assert_eq!(read(text, "").batch(0), data.batch(0), "{text}");
    }
    let late = format!("price;age;y\n{}1;0,5;0\n", "1.234;1;0\n".repeat(2500));
    assert_eq!(data.scored(late, "").unwrap().dense()[0], data.batch(0).dense()[0]);
}

#[test]
fn a_number_with_two_readings_is_refused_until_a_flag_picks_one() {
    let data = read(CLEAN, "");
    for (text, mark) in [
        ("price;age;y\n1.234;1;0\n", "comma"),
        ("price\tage\ty\n1.234\t1\t0\n987\t1\t0\n", "comma"),
        ("price,age,y\n\"1,234\",1,0\n", "point"),
    ] {
        let parts = ["new.csv:2", "`price`", "thousands", "as 1234", "as 1.234", "--decimal-mark"];
        assert_refused(data.scored(text, ""), &parts);
        let batch = data.scored(text, &format!("decimal_mark = '{mark}'")).unwrap();
        assert_eq!(batch.dense()[0], data.batch(0).dense()[0]);
    }
}

/// The values of `x` that the model sees, in a column of 200 rows.
fn seen(value: impl Fn(u32) -> f64) -> Vec<f32> {
    let rows: String = (0..200).map(|n| format!("{},{}\n", value(n), n % 2)).collect();
    read(&format!("x,y\n{rows}"), "").batch(0).dense().to_vec()
}

#[test]
fn neither_an_offset_nor_a_sentinel_erases_a_feature() {
    let value = |n| f64::from(n) / 8.0;
    let plain = seen(value);
    let is_close = |other: Vec<f32>, within| {
        plain[1..].iter().zip(&other[1..]).all(|(a, b)| (a - b).abs() < within)
    };
    assert!(is_close(seen(|n| value(n) + 2026010100.0), 1e-5));
    assert!(is_close(seen(|n| if n == 0 { 2147483647.0 } else { value(n) }), 0.06));
}

#[test]
fn a_constant_column_has_no_effect_and_a_far_value_is_clamped_and_counted() {
    let (data, dir) = (
        read("x,hour,site,y\n10,14102100,a,0\n30,14102100,a,1\n", ""),
        tempfile::tempdir().unwrap(),
    );
    let text = "x,hour,site,y\n1e30,14102200,b,0\n30,,,1\n";
    let batch = data.scored(text, "").unwrap();
    assert_eq!(batch.dense(), [2.0, 0.0, 1.0, 0.0]);
    assert_eq!(batch.ids("site").unwrap(), data.batch(0).ids("site").unwrap());
    std::fs::write(dir.path().join("v.csv"), text).unwrap();
    let dataset = index_to_evaluate(dir.path(), &data.schema).unwrap();
    assert_eq!(Vec::from_iter(dataset.out_of_range().values().copied()), [0.5, 0.5]);
    assert_refused(
        data.scored("x,hour,site,y\n1e39,1,a,0\n", ""),
        &["new.csv:2: column `x`", "float32"],
    );
}

#[test]
fn a_column_of_one_value_or_none_tells_the_two_apart() {
    assert_eq!(read("box,y\n1,0\n,1\n", "").batch(0).dense(), [1.0, 0.0]);
}

#[test]
fn measurements_are_not_hashed_or_multiplied_for_the_sake_of_other_cells() {
    assert_refused(try_read("x,y\n1.5,0\n-,1\n-,0\n", ""), &["a.csv:3: `-` in column `x`"]);
    let stray = format!("x,z,y\n{}1.234,\"1,5\",1\n", "1.234,1,0\n".repeat(20));
    assert_refused(try_read(&stray, ""), &["a.csv:2: `1.234`", "--decimal-mark"]);
}

#[test]
fn a_huge_number_among_one_hots_is_a_modest_weight() {
    let weights = |batch: Batch| [0, 1].map(|at| batch.ids("v").unwrap().weight(at));
    let huge = "v\ty\n(9999,[7,9],[1.0,300000.0])\t0\n";
    let found = weights(read(huge, "").batch(0));
    assert!(found[0] == 1.0 && (found[1] - 13.6).abs() < 0.1, "{found:?}");
    assert_eq!(
        weights(read(&huge.replace("300000", "3"), "").scored(huge, "").unwrap()),
        [1.0, 100.0]
    );
}
