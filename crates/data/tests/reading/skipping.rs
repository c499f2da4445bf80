//! `--max-bad-records`.

use proptest::prelude::*;

use super::*;

fn all(data: &Data) -> Vec<Batch> {
    let mut reader = data.split.reader(&data.schema);
    (0..data.split.plan.epoch_minibatches())
        .map(|id| reader.read(MinibatchId(id), 1).unwrap())
        .collect()
}

#[test]
fn one_too_many_names_itself_and_the_first() {
    let files = [("a.csv", &b"x,y\n1,0\n2\n3,1\n"[..]), ("b.csv", b"x,y\n1,0\n4,1\n5,\n")];
    let message = refusal(&files, "max_bad_records = 1");
    assert!(
        message.contains("b.csv:4: the label")
            && message.contains("--max-bad-records 1; the first was")
            && message.contains("a.csv:3"),
        "{message}"
    );
    assert!(refusal(&files, "").contains("--max-bad-records N skips"));
    assert_eq!(open(&files, "max_bad_records = 2").unwrap().split.dataset.records(), 4);
}

#[test]
fn damage_that_hides_where_records_start_is_never_skipped() {
    let message = refusal(&[("a.csv", b"x,y\na,0\n\"b,1\nc,0\n")], "max_bad_records = 9");
    assert!(message.contains("a.csv:3: a quote opens"), "{message}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_file_with_skipped_rows_trains_as_the_clean_file_does(
        rows in 1000..9000usize,
        spoilt in prop::collection::vec((any::<prop::sample::Index>(), 0..5usize), 1..6),
    ) {
        let mut lines: Vec<String> = (0..rows).map(|n| format!("{},\"u\n{}\",{}\n", n * n % 97, n % 13, n % 2)).collect();
        let job = "shuffle = true\nmax_bad_records = 5";
        let clean = read(&format!("x,u,y\n{}", lines.concat()), job);
        for (at, kind) in &spoilt {
            lines.insert(at.index(lines.len() + 1), ["1,2\n", "oops,u,1\n", "1e9,u,\n", "1e9,u,7\n", "1e9,u,maybe\n"][*kind].into());
        }
        let dirty = read(&format!("x,u,y\n{}", lines.concat()), job);
        prop_assert_eq!(dirty.skipped.len(), spoilt.len());
        let line = 2 + 2 * lines.iter().position(|line| !line.contains('"')).unwrap();
        prop_assert!(dirty.skipped[0].contains(&format!("a.csv:{line}: ")), "{:?}", dirty.skipped);
        prop_assert!(all(&dirty) == all(&clean));
    }
}

#[test]
fn a_skipped_row_decides_neither_the_layout_nor_the_kind_of_label() {
    let data = read("1 1:1 5:1\noops 2:0.5\n0 2:1 6:1\n", "max_bad_records = 1");
    assert_eq!((data.schema.sparse.len(), data.skipped.len()), (2, 1));
    let rows: String = (0..100_010).map(|n| format!("1,{n}.5\n")).collect();
    assert_eq!(read(&format!("x,y\n{rows}1,oops\n"), "max_bad_records = 1").skipped.len(), 1);
}

#[test]
fn a_stray_object_or_a_broken_line_of_json_is_a_bad_record_and_changes_no_feature() {
    let line = |at: usize| format!("{{\"x\":{at}.5,\"c\":\"k{}\",\"y\":{}}}\n", at % 3, at % 2);
    let clean = String::from_iter((0..20).map(line));
    for (bad, why) in [
        (r#"{"x":{"a":1},"c":"k1","y":0}"#, "nested object"),
        (r#"{"junk":1,"#, "not JSON"),
        (r#"{"x":1e999,"c":"k1","y":0}"#, "not a finite float32"),
    ] {
        let files = [("a.jsonl", format!("{clean}{bad}\n"))];
        let files = files.each_ref().map(|(name, text)| (*name, text.as_bytes()));
        crate::assert_refused(crate::open(&files, ""), &["a.jsonl:21", why]);
        let data = crate::open(&files, "max_bad_records = 1").unwrap();
        assert_eq!((data.features(), data.skipped.len()), (["x", "c"].map(String::from), 1));
    }
}
