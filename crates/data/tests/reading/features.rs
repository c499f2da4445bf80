//! The keys of `[features.NAME]`, and several labels.

use gradhive_model::gather::Gather;
use gradhive_model::lookup::Deduplicator;
use gradhive_model::values::Namespace;
use gradhive_model::warm_start::inherit_schema;
use gradhive_model::{LabelKind, Table, cross_id, value_id};

use super::*;

fn lists(batch: &Batch, feature: &str) -> Vec<Vec<u64>> {
    (0..batch.records()).map(|record| batch.ids(feature).unwrap().of(record).to_vec()).collect()
}

fn ids(namespace: &str, values: &[&str]) -> Vec<u64> {
    values
        .iter()
        .map(|value| value_id(namespace, Some(*value).filter(|value| !value.is_empty())))
        .collect()
}

#[test]
fn a_column_is_logged_bucketed_and_crossed_at_once() {
    let data = read(
        "n,city,y\n-9,a,0\n0,b,1\n,a,1\n99,b,0\n5,a,1\n",
        "features.n.transform = 'log'\n\
         features.half = { column = 'n', quantiles = 2 }\n\
         features.band = { column = 'n', boundaries = [0, 10] }\n\
         features.both.cross = ['band', 'city']",
    );
    let (batch, n) = (data.batch(0), &data.schema.dense[0]);
    let mean = (100f32.ln() + 6f32.ln() - 10f32.ln()) / 4.0;
    assert!(
        (n.mean - mean).abs() < 1e-6 && (batch.dense()[0] * n.std + mean + 10f32.ln()).abs() < 1e-5
    );
    assert_eq!(batch.dense()[2], 0.0);
    assert_eq!(batch.ids("half").unwrap().values(), ids("half", &["0", "0", "", "1", "1"]));
    assert_eq!(batch.ids("band").unwrap().values(), ids("band", &["0", "1", "", "2", "1"]));
    let crossed = cross_id(
        cross_id(Namespace::new("both").0, value_id("band", Some("2"))),
        value_id("city", Some("b")),
    );
    assert_eq!(batch.ids("both").unwrap().of(3), [crossed]);
}

#[test]
fn a_list_has_many_spellings_and_keeps_its_latest_items() {
    let keys = "namespace = 'item'\nmax_length = 2";
    let expected = [ids("item", &["b c", "7"]), vec![], ids("item", &["d"])];
    for (text, more) in [
        ("h,y\na|b c|7,0\n,1\nd,1\n", ""),
        ("{\"h\":\"a|b c|7\",\"y\":0}\n{\"y\":1}\n{\"h\":\"d\",\"y\":1}", ""),
        ("h,y\na::b c::7,0\n,1\nd,1\n", "separator = '::'"),
        ("h,y\n\"['a', 'b c', 7]\",0\n[],1\n['d'],1\n", ""),
        ("h,y\n['a' 'b c' '7'],0\n[],1\n['d'],1\n", ""),
        ("{\"h\":[\"a\",\"b c\",7.0],\"y\":0}\n{\"y\":1}\n{\"h\":\"d\",\"y\":1}", ""),
    ] {
        assert_eq!(
            lists(&read(text, &format!("[features.h]\n{keys}\n{more}")).batch(0), "h"),
            expected,
            "{text}"
        );
    }
    let crossed =
        read("h,c,y\na|b,x,0\n,x,1\n", "features.h.pooling = 'sum'\nfeatures.hc.cross = 'h,c'")
            .batch(0);
    assert_eq!(Vec::from_iter(lists(&crossed, "hc").iter().map(Vec::len)), [2, 0]);
}

#[test]
fn pooling_weighs_a_lists_rows() {
    for (keys, expected) in [
        ("pooling = 'sum'", 2.0),
        ("pooling = 'mean'", 1.0),
        ("pooling = 'sqrtn'", 2f32.sqrt()),
        ("weights = 'w'", 7.0),
        ("weights = 'w'\npooling = 'sqrtn'", 1.4),
    ] {
        let batch =
            read("h,w,y\na|b,3|4,0\n", &format!("sparse_features = 'h'\n[features.h]\n{keys}"))
                .batch(0);
        let lookup = Deduplicator::default().lookup(&batch, &Table::new("t", 1, ["h"])).unwrap();
        let mut pooled = [0.0];
        Gather::pooled(vec![(batch.ids("h").unwrap(), &lookup.positions[0])], 1, 0..1).forward(
            0,
            &[1.0, 1.0],
            &mut pooled,
        );
        assert!((pooled[0] - expected).abs() < 1e-6, "{keys}: {pooled:?}");
    }
}

#[test]
fn a_vector_is_standardised_place_by_place() {
    let data = read("{\"v\":[1.0,100.5],\"y\":0}\n{\"v\":[3.0,300.5],\"y\":1}\n{\"y\":1}", "");
    assert_eq!(data.batch(0).dense(), [-1.0, -1.0, 1.0, 1.0, 0.0, 0.0]);
    assert_eq!(
        read("v,y\n1 100.5,0\n[3 300.5],1\n,1\n", "features.v.shape = [2]").batch(0),
        data.batch(0)
    );
}

#[test]
fn several_labels_each_get_their_own_type() {
    let data =
        read("x,a,b\n1,no,0\n2,yes,1\n", "label = ['a', 'b']\nlabels.b.label_type = 'regression'");
    assert_eq!(
        Vec::from_iter(data.schema.labels.iter().map(|label| label.kind)),
        [LabelKind::Binary, LabelKind::Regression]
    );
    assert_eq!((data.batch(0).label("a").unwrap(), data.schema.dense.len()), (&[0.0, 1.0][..], 1));
}

#[test]
fn a_warm_start_keeps_yesterdays_quantiles_and_order_of_labels() {
    let schema =
        |rows: &str, keys: &str| Schema::clone(&read(&format!("n,a,b\n{rows}"), keys).schema);
    let yesterday = schema("1,0,0\n2,1,1\n", "label = 'a,b'\nfeatures.n.quantiles = 2");
    let mut today = schema("5,0,0\n9,1,1\n", "label = 'b,a'\nfeatures.n.quantiles = 2");
    assert!(
        today != yesterday
            && inherit_schema(&mut today, &yesterday).is_empty()
            && today == yesterday
    );
    let mut other = schema("5,0,0\n9,1,1\n", "label = 'a,b'\nfeatures.n.boundaries = [2]");
    assert_eq!(inherit_schema(&mut other, &yesterday).len(), 2);
}

#[test]
fn keys_that_make_no_sense_together_are_refused() {
    for (keys, expected) in [
        (
            "features.n = { quantiles = 4, transform = 'log' }",
            "`n` has `quantiles`, so it takes no `transform`",
        ),
        ("features.n.boundaries = [2, 1]", "finite and ascending"),
        ("features.n.quantiles = 0", "a whole number from 1"),
        ("features.x.cross = ['n', 'c']", "`x` crosses `n`, which is dense"),
        ("features.x.cross = ['c', 'y']", "which is a label"),
        ("features.x.cross = ['c', 'nope']", "unknown column `nope`"),
        ("features.x.column = 'y'", "`y` is a label, so no feature"),
        ("features.x.column = 'nope'", "unknown column `nope`"),
        ("dense_features = 'n'\nfeatures.n.pooling = 'mean'", "is dense, so it takes no `pooling`"),
        ("features.n.shape = [3]", "a.csv:2: column `n` has 1 numbers, but its shape [3] needs 3"),
        ("features.n.shape = [100000, 100000]", "give it a smaller `shape`"),
        ("features.c.weights = 'n'", "a.csv:3: column `n` needs a number for each of the 2 ids"),
        ("labels.z.label_type = 'binary'", "[labels]: unknown label `z`"),
    ] {
        let message = refusal(&[("a.csv", b"n,c,y\n1,a,0\n2,a|b,1\n")], keys);
        assert!(message.contains(expected), "{keys}: {message}");
    }
    let long = format!("h,y\n{},1\n", "a|".repeat(1100));
    let message = refusal(
        &[("a.csv", long.as_bytes())],
        "features.h.pooling = 'sum'\nfeatures.hh.cross = 'h,h'",
    );
    assert!(message.contains("a.csv:2: `hh` has 1210000 ids, over the limit"), "{message}");
}
