//! CSV, TSV and IDX, and the order of records.

use gradhive_model::value_id;
use proptest::prelude::*;

use super::*;

const CLEAN: &str = "age,city,label\n10,New York,1\n30,,0\n,007,1\n";

#[test]
fn roles_are_inferred_and_numbers_standardised() {
    let data = read(CLEAN, "");
    let batch = data.batch(0);
    assert_eq!((data.schema.dense[0].mean, data.schema.dense[0].std), (20.0, 10.0));
    assert_eq!((batch.dense(), batch.labels()), (&[-1.0, 1.0, 0.0][..], &[1.0, 0.0, 1.0][..]));
    let ids = [Some("New York"), None, Some("007")].map(|city| value_id("city", city));
    assert_eq!(batch.ids("city").unwrap().values(), ids);

    let codes = read("user_id,zip,n,y\n1,01234,1,0\n2,56789,2,1\n", "").schema;
    assert_eq!(
        (codes.sparse_names(), codes.dense.len()),
        (vec!["user_id".into(), "zip".into()], 1)
    );
}

#[test]
fn other_spellings_give_the_same_batch() {
    let expected = read(CLEAN, "").batch(0);
    for text in [
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', " , "),
        CLEAN.replace(',', "::"),
        CLEAN.replace("30,", "AGE,City,label\n30,"),
        CLEAN.replace("30,", "\u{feff}\"age\",\"city\",\"label\"\n30,"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n,,\n"),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace("New York", "\"New York\""),
        CLEAN.replace("New York", " \"New York\""),
        CLEAN.replace(',', ";").replace("10;", "10,0;"),
        CLEAN.replace("\n,", "\nNA,"),
        CLEAN.replace(",1\n", ",+1.0\n"),
        format!("\u{feff}{CLEAN}"),
        format!("Exported on Monday\n\n{CLEAN}"),
        format!("Report,,\n{CLEAN}"),
    ] {
        assert_eq!(read(&text, "").batch(0), expected, "{text:?}");
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [gzip(&utf16), zstd::encode_all(CLEAN.as_bytes(), 1).unwrap(), utf16] {
        assert_eq!(open(&[("a", &bytes)], "").unwrap().batch(0), expected);
    }
    let members = [gzip(&CLEAN.as_bytes()[..20]), gzip(&CLEAN.as_bytes()[20..])].concat();
    assert_eq!(open(&[("a.gz", &members)], "").unwrap().batch(0), expected);
    let parts: [(_, &[u8]); 3] = [
        ("1", b"age,city,label\n10,New York,1\n"),
        ("2", b"LABEL\tAge\tcity\n0\t30\t\n1\t\t007"),
        ("_SUCCESS", b""),
    ];
    assert_eq!(open(&parts, "").unwrap().batch(0), expected);

    let names = "column_names = 'age,city,label'";
    assert_eq!(read(CLEAN, names).batch(0), expected);
    let titled = read(&CLEAN.replace("age,city,label", "|1x3 Cross validator"), names);
    assert_eq!(titled.batch(0), expected);
    assert!(titled.notes[0].ends_with("a.csv:1: passed over the title `|1x3 Cross validator`"));
}

#[test]
fn bad_data_is_refused_with_its_file_line_and_cause() {
    for (text, job, expected) in [
        ("", "", "a.csv is empty"),
        ("x,y\n", "", "a.csv has a header and no rows"),
        ("x,y\n1,0\n\n2,1,3\n", "", "a.csv:4: this row has 3 fields, but there are 2 columns"),
        ("x,y\r\n\"a\r\nb\",0\r\nc\r\n", "", "a.csv:4: this row has 1 fields"),
        ("x,y\na,0\n\"b,1\nc,0\n", "", "a.csv:3: a quote opens"),
        (
            "x,y\n1,0\n2,1\n3,1\nfour,0\n",
            "",
            "a.csv:5: `four` in column `x` is not a finite number",
        ),
        ("y\tx\n1\t\"a\n0\tb\n1\t\"c\n", "", "a.csv:2: a stray quote"),
        (
            "x,y\n1,yes\n2,NA\n3,no\n4,NA\n",
            "",
            "a.csv:3: `NA` in the label `y` looks like a missing value",
        ),
        ("x,y\na,1.5\nb,2\nTotal,3.5\n", "", "a.csv:4: the last row looks like a row of totals"),
        ("x,y\n1,0\ninf,1\n", "", "a.csv:3: `inf` in column `x`"),
        ("x;y\n1,500;0\n2,500;1\n", "", "a.csv:2: `1,500` in column `x` may have a thousands mark"),
        ("x;y\n1,5;0\n2.5;1\n", "", "a.csv:3: `2.5` in column `x` has a decimal point, but"),
        (
            "x,y\na,0\ny,x\n1,b\n",
            "",
            "a.csv:3: this row is a header with the columns in another order",
        ),
        ("x,y\n1,0\n2,\n", "", "a.csv:3: the label `y` is missing"),
        ("x,y\n1,0\n2,1\n3,oops\n", "", "a.csv:4: `oops` in the label `y` is not a number"),
        (
            "x,y\n1,0\n1,0\n2,1\n2,1\n3,7\n",
            "",
            "a.csv:6: `7` in the label `y` is a rare third value",
        ),
        ("x,w,y\n1,-1,0\n", "weight = 'w'", "a.csv:2: the weight `-1`"),
        ("x,x,y\n1,2,0\n", "", "a.csv:1: two columns are called `x`"),
        ("1,2,0\n3,4,1\n", "", "give --column-names"),
        ("a,b\n1,2\n", "", "with --label"),
        (
            "1,2,0\n",
            "column_names = 'x,y'",
            "a.csv:1: this row has 3 fields, but --column-names has 2",
        ),
        (CLEAN, "dense_features = 'aeg'", "unknown column `aeg`; did you mean `age`?"),
        (
            CLEAN,
            "sparse_features = 'label'",
            "`label` is in --label and again in --sparse-features",
        ),
        (CLEAN, "[features.town]", "unknown feature `town`"),
        ("1 3:1\n0 3:1 x\n", "", "a.csv:2: `x` is not a pair"),
        ("PAR1\0\0", "", "the file is cut short or damaged"),
        ("\0\0\0\0", "", "a.csv is in no format that gradhive reads"),
    ] {
        let message = open(&[("a.csv", text.as_bytes())], job).expect_err(text).message;
        assert!(message.contains(expected), "{text:?} gave: {message}");
    }
    let cut = gzip(CLEAN.as_bytes());
    assert!(
        open(&[("a.gz", &cut[..cut.len() - 9])], "").err().unwrap().message.contains("cut short")
    );
}

#[test]
fn validation_data_is_read_with_the_training_transforms() {
    let (data, dir) = (read(CLEAN, ""), tempfile::tempdir().unwrap());
    let indexed = |text: &str| {
        std::fs::write(dir.path().join("v.csv"), text).unwrap();
        index_to_evaluate(dir.path(), &data.schema)
    };
    let split = Split::validation(
        indexed("label,extra,city,age\n0,x,Oslo,35\n").unwrap(),
        &Settings::default(),
    );
    assert_eq!(split.reader(&data.schema).read(MinibatchId(0), 1).unwrap().dense(), [1.5]);
    assert!(
        indexed("age,city,label\n1,a,2\n")
            .unwrap_err()
            .message
            .contains("v.csv:2: `2` in the label")
    );
    assert!(indexed("age,label\n1,1\n").unwrap_err().message.contains("unknown column `city`"));
}

#[test]
fn idx_images_find_their_labels_and_damage_is_named() {
    let images = [0, 0, 8, 3, 0, 0, 0, 3, 0, 0, 0, 1, 0, 0, 0, 2, 0, 32, 10, 13, 255, 9];
    let labels = gzip(&[0, 0, 8, 1, 0, 0, 0, 3, 7, 2, 5]);
    let pair = |images: &[u8]| {
        let files = [("t-images-idx3-ubyte", images), ("t-labels-idx1-ubyte.gz", &labels)];
        open(&files, "[features.image]\ntransform = 'none'")
    };
    let data = pair(&images).unwrap();
    assert_eq!(data.schema.dense[0].shape, [1, 2]);
    assert_eq!(data.batch(0).dense(), [0.0, 32.0, 10.0, 13.0, 255.0, 9.0]);
    assert_eq!(data.batch(0).labels(), [2.0, 0.0, 1.0]);
    assert!(pair(&images[..21]).err().unwrap().message.contains("record 3: the file is shorter"));
    assert!(
        open(&[("t-images-idx3-ubyte", &images)], "")
            .err()
            .unwrap()
            .message
            .contains("no labels file")
    );
}

/// Files whose labels number their records from 0.
fn numbered(sizes: &[u32], job: &str) -> Data {
    let mut next = 0..;
    let file = |&size: &u32| {
        next.by_ref().take(size as usize).map(|n| format!("a,{n}\n")).collect::<String>()
    };
    let texts: Vec<String> = sizes.iter().map(file).map(|rows| format!("x,y\n{rows}")).collect();
    let files: Vec<_> =
        ["a", "b", "c"].into_iter().zip(texts.iter().map(String::as_bytes)).collect();
    open(&files, &format!("label_type = 'regression'\n{job}")).unwrap()
}

#[test]
fn a_shuffled_minibatch_draws_on_the_whole_file_and_each_epoch_and_seed_differs() {
    let data = numbered(&[100_000], "shuffle = true\nnum_epochs = 2");
    let first = data.batch(0);
    let in_tenth = |tenth| first.labels().iter().filter(|&&n| n as u32 / 10_000 == tenth).count();
    assert!((0..10).all(|tenth| (10..45).contains(&in_tenth(tenth))));
    assert_ne!(first, data.batch(data.split.plan.epoch_minibatches()));
    assert_ne!(first, numbered(&[100_000], "shuffle = true\nseed = 1").batch(0));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_epoch_holds_every_record_once_whatever_was_read_before(
        sizes in [1..40_000u32, 0..50u32, 0..20_000u32],
        size in 50..3000u32,
        lanes in 1..5u32,
        shuffle: bool,
        picked in any::<prop::sample::Index>(),
    ) {
        let job = format!("shuffle = {shuffle}\nminibatch_size = {size}\ngrads_to_wait = {lanes}\nnum_epochs = 2");
        let data = numbered(&sizes, &job);
        let (mut reader, count) = (data.split.reader(&data.schema), data.split.plan.epoch_minibatches());
        let batches: Vec<Batch> = (0..2 * count).map(|id| reader.read(MinibatchId(id), lanes as usize).unwrap()).collect();
        for epoch in batches.chunks(count as usize) {
            let mut seen: Vec<u32> = epoch.iter().flat_map(Batch::labels).map(|&n| n as u32).collect();
            if shuffle {
                seen.sort();
            }
            prop_assert!(seen.into_iter().eq(0..sizes.iter().sum()));
        }
        let id = picked.index(batches.len());
        prop_assert_eq!(&data.batch(id as u64), &batches[id]);
    }

    #[test]
    fn any_quoted_text_is_read_back_as_itself(cells in prop::collection::vec("[a-c][a-c,;\t\"\r\né]{0,6}[a-c]", 1..90)) {
        let rows: String = cells.iter().map(|cell| format!("\"{}\",1\r\n", cell.replace('"', "\"\""))).collect();
        let batch = read(&format!("x,y\r\n{rows}"), "").batch(0);
        let ids: Vec<u64> = cells.iter().map(|cell| value_id("x", Some(cell))).collect();
        prop_assert_eq!(batch.ids("x").unwrap().values(), ids);
    }

    #[test]
    fn a_damaged_file_is_refused_or_else_read_in_full(
        sample in prop::sample::select(vec![CLEAN, "1 1:1 2:1\n0 3:1 4:1\n", "1 1:.5\n0 2:3 # c\n"]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(b",;\"\r\n :#0a\xff".to_vec())), 1..4),
    ) {
        let mut bytes = sample.repeat(2).into_bytes();
        for (at, byte) in edits {
            *at.get_mut(&mut bytes) = byte;
        }
        match open(&[("a.csv", &bytes)], "") {
            Ok(data) => prop_assert_eq!(data.batch(0).records() as u64, data.split.dataset.records()),
            Err(error) => prop_assert!(error.message.contains("a.csv"), "{error}"),
        }
    }
}

#[test]
fn what_could_be_read_two_ways_is_refused_or_remarked_on() {
    for (name, text, expected) in [
        ("a.jsonl", "{\"id\":1,\"ID\":2,\"y\":0}", "a.jsonl:1: `ID` comes twice"),
        ("a.jsonl", "{\"id\":1,\"y\":0}\n{\"id\":{\"a\":1},\"y\":1}", "nested object"),
        ("y=2026/a.csv", "id,click\n1,0\n2,1\n", "no column called label, target or y"),
    ] {
        let message = refusal(&[(name, text.as_bytes())], "sparse_features = 'id'");
        assert!(message.contains(expected), "{message}");
    }
    let gaps = "a,b,w,y\n\"p,q\",,0,0\nr,,0,1\n";
    for (job, expected) in [
        ("", "left out: `b` (no value in any record)"),
        ("dense_features = 'b'", "`b` has no value in any training record"),
    ] {
        assert!(read(gaps, job).notes[0].contains(expected), "{job}");
    }
    assert!(
        refusal(&[("a.csv", gaps.as_bytes())], "weight = 'w'")
            .contains("every record has weight 0")
    );
}

#[test]
fn column_names_tell_the_separator_from_that_of_lists() {
    let data = read("0,a|b|c\n1,d|e|f\n", "column_names = 'y,h'\nfeatures.h.pooling = 'sum'");
    assert_eq!(data.batch(0).ids("h").unwrap().values().len(), 6);
}

#[test]
fn a_quote_may_be_escaped_with_a_backslash_as_spark_does() {
    let doubled = read("x,y\n\"5\"\", \"\"tall\"\"\",0\n\"C:\\a,\\\",1\n", "").batch(0);
    assert_eq!(doubled.ids("x").unwrap().values()[1], value_id("x", Some("C:\\a,\\")));
    let spark = "\"5\\\", \\\"tall\\\"\",0\n\"C:\\\\a,\\\\\",1\n";
    assert_eq!(read(&format!("x,y\n{spark}"), "").batch(0), doubled);
    let late = format!("x,y\n{}\"a \\\"b\\\" c\",1\n", "abcdefgh,0\n".repeat(100_000));
    assert_refused(try_read(&late, ""), &["a.csv:100002", "with a backslash"]);
}

#[test]
fn a_block_that_is_too_large_to_hold_reads_the_same() {
    let (head, tail) = ("label,x,u\n1,0.5,a\n0,1.5,b\n", "1,2.5,c\n0,3.5,a\n");
    let spaced = format!("{head}{}{tail}", "\n".repeat(33 << 20));
    let expected = read(&format!("{head}{tail}"), "").batch(0);
    for bytes in [gzip(spaced.as_bytes()), spaced.into_bytes()] {
        assert_eq!(open(&[("a.csv", &bytes)], "").unwrap().batch(0), expected);
    }
}

#[test]
fn a_header_that_is_too_long_is_refused_with_the_limit() {
    let header: String = (0..300_000).map(|number| format!(",column{number}")).collect();
    let text = format!("label{header}\n1{}\n", ",0".repeat(300_000));
    assert_refused(try_read(&text, ""), &["a.csv:1", "1 MiB"]);
}

#[test]
fn quotes_that_join_whole_rows_of_a_tsv_file_are_refused() {
    let table = |rows: &str| open(&[("a.tsv", format!("name\ty\nd\t1\n{rows}").as_bytes())], "");
    assert_refused(table("\"Big\t1\nb\t0\n12\"\t0\n"), &["a.tsv:3:", "stray quote"]);
    assert_eq!(table("\"two\nlines\"\t0\n").unwrap().batch(0).records(), 2);
}
