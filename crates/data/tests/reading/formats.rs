//! The formats with types, folders and globs, and damage to any format.

use gradhive_model::value_id;
use proptest::prelude::*;

use super::writers::*;
use super::*;

type Writer = fn(&[Click]) -> Vec<u8>;
const WRITERS: [Writer; 5] = [csv, jsonl, parquet, tfrecord, recordio];

fn click() -> impl Strategy<Value = Click> {
    let parts = (
        prop::option::of(-1e6..1e6f32),
        prop::option::of("[a-c0-9é]([ ,\"\n\\\\]?[a-c]){0,3}"),
        prop::collection::vec(any::<i64>(), 0..4),
        0..2,
    );
    parts.prop_map(|(price, city, history, label)| Click { price, city, history, label })
}

fn sample(rows: i32) -> Vec<Click> {
    (0..rows)
        .map(|n| Click {
            price: Some(n as f32 / 4.0),
            city: Some(format!("c{}", n % 3)),
            history: vec![7; n as usize % 3],
            label: n % 2,
        })
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_same_rows_give_the_same_batches_in_every_format(rows in prop::collection::vec(click(), 2..400), is_streamed: bool) {
        let streamed = if is_streamed { "shuffle_block_records = 23" } else { "" };
        let job = format!("shuffle = true\nminibatch_size = 300\n{streamed}\n{CLICKS}");
        let (first, second) = rows.split_at(rows.len() / 3 + 1);
        let read = |first: Vec<u8>, second: Vec<u8>| open(&[("a", &first), ("b", &second)], &job).unwrap().batch(0);
        let expected = read(csv(first), csv(second));
        for write in WRITERS {
            prop_assert_eq!(&read(write(first), write(second)), &expected);
        }
        prop_assert_eq!(&read(gzip(&tfrecord(first)), zstd::encode_all(&*jsonl(second), 1).unwrap()), &expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn damage_is_refused_by_name_or_read_in_full_and_never_passes_a_checksum(
        format in 0..WRITERS.len(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), 1..=255u8), 1..4),
        is_cut: bool,
    ) {
        let whole = WRITERS[format](&sample(12));
        let mut bytes = whole.clone();
        edits.iter().for_each(|(at, flipped)| *at.get_mut(&mut bytes) ^= flipped);
        bytes.truncate(if is_cut { bytes.len() - 3 } else { bytes.len() });
        match open(&[("file", &bytes)], CLICKS) {
            Ok(data) => {
                prop_assert_eq!(data.batch(0).records() as u64, data.split.dataset.records());
                prop_assert!(format < 3 || bytes == whole);
            }
            Err(error) => prop_assert!(error.message.contains("file"), "{error}"),
        }
    }
}

#[test]
fn a_damaged_length_is_refused_and_a_damaged_record_may_be_skipped() {
    let huge = [tfrecord(&sample(2)), with_checksum(&(1u64 << 60).to_le_bytes())].concat();
    assert!(
        refusal(&[("a", &huge)], "max_bad_records = 5")
            .contains("a, record 3: this record claims 1152921504606846976 bytes")
    );
    let mut flipped = tfrecord(&sample(5));
    flipped[20] ^= 1;
    assert!(
        refusal(&[("a", &flipped)], CLICKS)
            .contains("a, record 1: this record doesn't match its checksum")
    );
    assert_eq!(open(&[("a", &flipped)], "max_bad_records = 1").unwrap().batch(0).records(), 4);
    let mut chunk = recordio(&sample(5));
    chunk[15] = 0xff;
    assert!(refusal(&[("a", &chunk)], "").contains("claims over 1 GiB"));
    assert!(
        refusal(&[("a.npy", &npy("'<f4'", false, "(9, 99999999999)", &[]))], "")
            .contains("over 16 MiB")
    );
    assert!(
        refusal(&[("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{")], "")
            .contains("header is too long")
    );
    let line = format!("{{\"x\":1,\"y\":1}}\n{{\"x\":\"{}\"}}", "a".repeat(17 << 20));
    assert!(refusal(&[("a", line.as_bytes())], "").contains("a:2: this line is over 16 MiB"));
}

#[test]
fn json_has_inner_objects_late_keys_and_nan_and_its_mistakes_are_named() {
    let text = format!(
        "{}{{\"user\": {{\"age\": NaN}}, \"rare\": \"a NaN\", \"Y\": true}}",
        "{\"user\":{\"age\":3},\"y\":false}\r\n\n".repeat(2000)
    );
    let batch = read(&text, "minibatch_size = 9999\ndense_features = 'user.age'\nsparse_features = 'rare'\nfeatures.'user.age'.transform = 'none'").batch(0);
    assert_eq!(
        (&batch.dense()[1999..], &batch.labels()[1999..]),
        (&[3.0, 0.0][..], &[0.0, 1.0][..])
    );
    assert_eq!(
        batch.ids("rare").unwrap().values()[1999..],
        [None, Some("a NaN")].map(|value| value_id("rare", value))
    );
    for (text, job, expected) in [
        ("# clicks\n{\"x\":1,\"y\":0}", "", "a:1: this is not JSON"),
        ("[{\"x\": 1}]", "", "is one JSON array"),
        ("{\n \"x\": 1\n}", "", "a:1: this is not JSON"),
        ("{\"x\":1,\"y\":0}\n{\"x\":1,\"x\":2,\"y\":1}", "", "a:2: `x` comes twice"),
        ("{\"x\":[{}],\"y\":0}", "sparse_features = 'x'", "column `x` is of type nested object"),
        (
            "{\"x\":[1.5,2],\"y\":0}\n{\"x\":[1,2,3],\"y\":0}",
            "dense_features = 'x'",
            "a:2: column `x` has 3 numbers",
        ),
    ] {
        let message = refusal(&[("a", text.as_bytes())], job);
        assert!(message.contains(expected), "{text}: {message}");
    }
}

#[test]
fn globs_pick_files_and_hive_partitions_are_columns() {
    let files: [(_, &[u8]); 7] = [
        ("day=1/land=a%2Fb/part-0", b"x,y\n1,0\n"),
        ("day=1/land=a%2Fb/.part-0.crc", b"\0crc"),
        ("day=1/land=a%2Fb/part-1", b""),
        ("day=1/_SUCCESS", b""),
        ("day=1/_temporary/part-0", b"x,y\n9,0\n"),
        ("day=2/land=__HIVE_DEFAULT_PARTITION__/part-0", b"x,y\n2,1\n"),
        ("day=3/land=c/part-0", b"x,y\n3,1\n"),
    ];
    for path in ["day=[12]", "day=?/land=[!c]*/part-*", "**/land=[!c]*", "day=1,day=2"] {
        let job =
            format!("training_data = '{path}'\ndense_features = 'day'\nsparse_features = 'land'");
        let batch = open(&files, &job).unwrap().batch(0);
        assert_eq!(batch.dense(), [-1.0, 1.0], "{path}");
        assert_eq!(
            batch.ids("land").unwrap().values(),
            [Some("a/b"), None].map(|land| value_id("land", land))
        );
    }
    assert_eq!(open(&files, "").unwrap().features(), ["x", "land"]);
    assert!(refusal(&files, "training_data = 'day=9*'").contains("holds no data files"));
    assert!(refusal(&files, "training_data = 'day=1/land=a%2Fb/part-1'").contains("is empty"));
}

#[test]
fn numpy_arrays_are_read_in_either_order_and_endianness() {
    let labels = npy("'|u1'", false, "(2,)", &[1, 0]);
    let little = npy(
        "'<f4'",
        false,
        "(2, 3)",
        &[1f32, 2.0, 3.0, -4.0, 5.0, 6.0].map(f32::to_le_bytes).concat(),
    );
    let big = npy("'>i2'", true, "(2, 3)", &[1i16, -4, 2, 5, 3, 6].map(i16::to_be_bytes).concat());
    for x in [&little, &big] {
        let batch =
            open(&[("x_train.npy", x), ("y_train.npy", &labels)], "features.x.transform = 'none'")
                .unwrap()
                .batch(0);
        assert_eq!(
            (batch.dense(), batch.labels()),
            (&[1.0, 2.0, 3.0, -4.0, 5.0, 6.0][..], &[1.0, 0.0][..])
        );
    }
    assert_eq!(
        open(&[("a.npy", &big)], "column_names = 'a,y,b'\nlabel_type = 'regression'")
            .unwrap()
            .batch(0)
            .labels(),
        [2.0, 5.0]
    );
    let longer = npy("'|u1'", false, "(3,)", &[1, 0, 1]);
    assert!(
        refusal(&[("x.npy", &little), ("y.npy", &longer)], "")
            .contains("`y` has 3 records, but `x` has 2")
    );
    assert!(
        refusal(&[("x.npy", &npy("'|O'", false, "(2,)", b"pickle"))], "")
            .contains("Python objects")
    );
}

#[test]
fn class_folders_are_labelled_and_resized_and_a_bad_image_is_named() {
    let (red, blue, wide) = (png(2, [255, 0, 0]), png(2, [0, 0, 255]), png(6, [0, 9, 0]));
    let mut files: Vec<(_, &[u8])> = vec![
        ("cat/1.png", &red),
        ("dog/1.PNG", &blue),
        ("dog/deep/2.jpg", &blue),
        ("README", b"pets"),
    ];
    let data = open(&files, "positive_label = 'dog'\nfeatures.image.transform = 'none'").unwrap();
    assert_eq!(
        (&data.schema.dense[0].shape[..], data.batch(0).labels()),
        (&[1, 2, 3][..], &[0.0, 1.0, 1.0][..])
    );
    assert_eq!(data.batch(0).dense()[3..9], [255.0, 0.0, 0.0, 0.0, 0.0, 255.0]);
    assert!(data.schema.sparse.is_empty() && data.notes[0].contains("README"));

    files.push(("ant/wide.png", &wide));
    assert!(refusal(&files, "").contains("images of several sizes"));
    let job =
        "label_type = 'multiclass'\nfeatures.image = { transform = 'none', shape = [1, 1, 3] }";
    assert_eq!(open(&files, job).unwrap().batch(0).dense()[..3], [0.0, 9.0, 0.0]);
    files.push(("cat/cut.png", &red[..40]));
    assert!(
        refusal(&files, job)
            .contains("cat/cut.png: column `image` holds an image that can't be read")
    );
}
