//! libsvm and libffm.

use gradhive_model::value_id;

use super::*;

#[test]
fn libsvm_pairs_become_fields_numbers_or_a_list() {
    let id = |index| value_id("features", Some(index));
    let fields = read("# libFM\n-1 3:1 07:1\n+1 qid:4 4:1 9:1 # note\n", "").batch(0);
    assert_eq!(
        (fields.ids("F2").unwrap().values(), fields.labels()),
        (&[id("7"), id("9")][..], &[0.0, 1.0][..])
    );

    let (schema, dir) = (read("1 3:1\n0 4:1\n", "").schema, tempfile::tempdir().unwrap());
    std::fs::write(dir.path().join("v"), "1 4:1 3:1\n").unwrap();
    let error = index_to_evaluate(dir.path(), &schema).unwrap_err();
    assert!(error.message.contains("v:1: `4:1` is in F1, which needs at most one pair"), "{error}");

    let numbers = read("1 5:4 2:0.5\n0 2:1.5\n", "[features.'X2,X5']\ntransform = 'none'").batch(0);
    assert_eq!(numbers.dense(), [0.5, 4.0, 1.5, 0.0]);

    let list = read("0\n1 3:1 8:1\n", "").batch(0);
    let list = list.ids("features").unwrap();
    assert_eq!((list.of(0), list.of(1)), (&[][..], &[id("3"), id("8")][..]));
}

#[test]
fn pairs_go_by_their_index_and_never_by_their_position() {
    let id = |index| value_id("features", index);
    // The fields' indices lie apart, or mixed as they were first met.
    for (known, user) in [("1 1:1 7:1\n0 2:1 8:1\n", "2"), ("1 1:1 7:1\n0 9:1 8:1\n", "9")] {
        let batch =
            read(known, "").scored(format!("1 7:1 {user}:1\n0 8:1\n0 99:1 7:1\n"), "").unwrap();
        assert_eq!(batch.ids("F1").unwrap().values(), [Some(user), None, None].map(id));
        assert_eq!(batch.ids("F2").unwrap().values(), ["7", "8", "7"].map(Some).map(id));
    }
    for rows in ["1 1:1 7:1\n0 2:1 8:1\n", "1 1:1 7:1 9:1\n0 2:1 8:1\n", "1 1:5 7:1\n0 2:1 8:1\n"] {
        let reordered = rows.replace("2:1 8:1", "8:1 2:1");
        assert_eq!(read(&reordered, "").batch(0), read(rows, "").batch(0));
        assert_refused(
            try_read(&format!("{rows}1 7:1 07:1\n"), ""),
            &["a.csv:3: index 7 comes twice"],
        );
    }
}

#[test]
fn each_field_of_libffm_is_a_category_a_number_or_a_list() {
    let data = read("1 0:3:1 1:9:10 2:4:1 2:5:0.5\n0 2:4:1 1:9:30 0:2:1\n", "");
    assert_eq!(data.features(), ["F1", "F0 F2"]);
    let batch = data.scored("1 2:5:1 1:9:20\n", "").unwrap();
    assert_eq!((data.batch(0).dense(), batch.dense()), (&[-1.0, 1.0][..], &[0.0][..]));
    assert_eq!(batch.ids("F0").unwrap().values(), [value_id("F0", None)]);
    assert_eq!(batch.ids("F2").unwrap().values(), [value_id("F2", Some("5"))]);
    assert_refused(
        data.scored("1 0:3:1\n1 3:1\n", ""),
        &["new.csv:2: `3:1` is not a pair like 3:12:0.5"],
    );
}
