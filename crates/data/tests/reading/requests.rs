//! Records in a request get the ids and numbers that they get in a file.

use gradhive_data::request::{BadRequest, Element, RequestReader};
use gradhive_model::values::Columns;
use serde_json::value::RawValue;

use super::*;

fn reader(data: &Data) -> RequestReader {
    RequestReader::new(data.schema.clone(), &Settings::default(), 1000).unwrap()
}

fn objects(data: &Data, context: Option<&str>, instances: &str) -> Result<Columns, BadRequest> {
    let (reader, instances) =
        (reader(data), serde_json::from_str::<Vec<&RawValue>>(instances).unwrap());
    let context = context.map(|json| serde_json::from_str(json).unwrap());
    Ok(reader.decode(reader.objects(context, &instances)?)?.columns)
}

#[track_caller]
fn assert_same_features(found: &Columns, file: &Batch) {
    assert_eq!((&found.dense, &found.sparse), (&file.columns().dense, &file.columns().sparse));
}

const FILE: &str = "user.id,seen,day,item,price,label\n\
                    7,a|b,31/01/2026,36,1.5,1\n7,a|b,01/02/2026,,,0\n7,a|b,02/02/2026,x y,2,1\n";
const JOB: &str = "dense_features = 'price'\nsparse_features = 'user.id,seen,day,item,both'\n\
                   features.seen.pooling = 'mean'\nfeatures.both.cross = 'seen,item'";

#[test]
fn objects_and_tensors_are_read_as_the_file_is_whichever_columns_they_share() {
    let data = read(FILE, JOB);
    let own = r#"[{"day": "2026-01-31", "ITEM": 36.0, "price": "1.5", "other": {"a": [1]}},
        {"price": null, "item": null, "day": "01/02/2026"}, {"day": 20260202, "item": " x y", "price": 2}]"#;
    for shared in
        [r#"{"user": {"id": 7}, "seen": ["a", "b"]}"#, r#"{"user.id": "7", "seen": "a|b"}"#]
    {
        assert_same_features(&objects(&data, Some(shared), own).unwrap(), &data.batch(0));
    }

    let (reader, text) =
        (reader(&data), |text: &'static str| Element::Bytes(text.as_bytes().into()));
    let mut tensors = reader.tensors();
    for (name, shape, elements) in [
        ("user.id", &[][..], vec![Element::Unsigned(7)]),
        ("seen", &[1, 3], vec![text("a"), text("b"), text("")]),
        ("day", &[3], vec![text("2026-01-31"), text("2026-02-01"), text("2026-02-02")]),
        ("item", &[3, 1], vec![text("36"), text(""), text("x y")]),
        ("price", &[3], [1.5, f32::NAN, 2.0].map(Element::Single).into()),
    ] {
        tensors.add((name, shape), elements.into_iter().map(Ok)).unwrap();
    }
    assert_same_features(
        &reader.decode(tensors.finish().unwrap()).unwrap().columns,
        &data.batch(0),
    );
}

#[test]
fn a_null_object_has_its_columns_missing() {
    let data = read(&FILE.replacen("7,", ",", 1), JOB);
    let instance =
        r#"[{"user": null, "seen": "a|b", "day": "31/01/2026", "item": 36, "price": 1.5}]"#;
    let found = objects(&data, None, instance).unwrap();
    assert_eq!(found.sparse[0].of(0), data.batch(0).columns().sparse[0].of(0));
}

#[test]
fn a_model_of_libsvm_pairs_takes_them_as_text() {
    // With fewer indices, each would be a dense feature.
    let many = Vec::from_iter((1..2000).map(|index| format!("{index}:1"))).join(" ");
    let file = format!("1 3:0.5 70000:1\n0 5:2\n1 {many}\n");
    let data = open(&[("a.libsvm", file.as_bytes())], "").unwrap();
    let instances = &format!(
        r#"[{{"features": "3:0.5 70000:1"}}, {{"features": "5:2"}}, {{"features": "{many}"}}]"#
    );
    assert_same_features(&objects(&data, None, instances).unwrap(), &data.batch(0));
}

#[test]
fn a_small_request_that_would_grow_large_is_refused() {
    let data = read(FILE, JOB);
    let many = format!("[{}]", [r#"{"day": null, "item": 1, "price": 1}"#; 1000].join(","));
    let context = format!(r#"{{"user.id": 1, "seen": "{}"}}"#, "a|".repeat(5000));
    assert!(matches!(objects(&data, Some(&context), &many), Err(BadRequest::TooLarge(_))));
}
