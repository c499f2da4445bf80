//! What `make fuzz-requests` checks, and a test does briefly: any body is refused with a status from
//! 400 to 499, or else gives whole records.

use std::sync::LazyLock;

use gradhive_core::settings::Settings;
use gradhive_data::request::{Request, RequestReader};
use gradhive_model::Schema;
use prost::Message;

use super::proto::{Contents, ModelInferRequest, Tensor};
use super::{grpc, v1, v2};
use crate::refusal::Refusal;

/// It has a feature of each kind.
const SCHEMA: &str = r#"{
  "dense": [
    {"name": "x", "shape": [], "mean": 0, "std": 1,
     "scalers": [{"low": -9, "high": 9, "outside": 0, "mean": 0, "std": 2}]},
    {"name": "p", "shape": [2, 2], "mean": 0, "std": 1}
  ],
  "sparse": [
    {"name": "u.id", "namespace": "u", "multi_valued": false, "holds": "numbers"},
    {"name": "d", "namespace": "d", "multi_valued": false, "holds": "dates"},
    {"name": "b", "namespace": "b", "multi_valued": false, "column": "x", "boundaries": [0, 1]},
    {"name": "h", "namespace": "h", "multi_valued": true, "pooling": "mean", "weights": "w"},
    {"name": "c", "namespace": "c", "multi_valued": true, "pooling": "sum", "cross": ["h", "d"]}
  ],
  "labels": [{"name": "y", "kind": "binary", "classes": ["0", "1"]}],
  "weight": null, "libsvm_fields": null, "id_hash": "xxh3-v2"
}"#;
const DENSE_WIDTH: usize = 5;

static READER: LazyLock<RequestReader> = LazyLock::new(|| {
    let schema: Schema = serde_json::from_str(SCHEMA).expect("it is a schema");
    RequestReader::new(schema.into(), &Settings::default(), 100).expect("it has its own columns")
});

/// The first byte picks the protocol. In `v2`, the first zero byte ends the JSON.
fn parse(input: &[u8]) -> Result<Request, Refusal> {
    let (choice, body) = input.split_first().unwrap_or((&0, &[]));
    Ok(match choice % 3 {
        0 => v1::parse(&READER, body)?.request,
        1 => {
            let mut parts = body.splitn(2, |&byte| byte == 0);
            v2::parse(&READER, [(); 2].map(|()| parts.next().unwrap_or_default()).into())?.request
        }
        _ => {
            // As it is, and with the prefix that few mutations would keep right.
            let _ = grpc::unframe(body.to_vec().into());
            let framed = [&[0][..], &(body.len() as u32).to_be_bytes(), body].concat();
            grpc::parse(&READER, &grpc::unframe(framed.into())?)?.request
        }
    })
}

/// Says whether `input` is taken, and panics if it is handled wrongly.
pub fn check(input: &[u8]) -> bool {
    match parse(input).and_then(|request| Ok(READER.decode(request)?)) {
        Ok(records) => {
            let (columns, count) = (&records.columns, records.size.records);
            assert!(
                count > 0
                    && columns.records() == count
                    && columns.dense.len() == count * DENSE_WIDTH
            );
            assert!(columns.sparse.iter().all(|ids| ids.records() == count));
            assert!(columns.dense.iter().all(|value| value.is_finite()));
            true
        }
        Err(refusal) => {
            assert!(refusal.status.is_client_error() && !refusal.message.is_empty(), "{refusal:?}");
            false
        }
    }
}

/// A sound input in each protocol and form.
pub fn seeds() -> Vec<Vec<u8>> {
    let objects = br#"{"context": {"u": {"id": 7}, "h": ["a", "b"], "w": "1|2"}, "outputs": ["user"], "instances": [
        {"x": 1.5, "d": "2026-01-31", "p": [[1, 2], [3, null]]}, {"X": NaN, "d": null, "p": {"b64": "MSAyIDMgNA=="}}]}"#;
    let tensors = br#"{"id": "1", "outputs": [{"name": "probability", "parameters": {"binary_data": true}}], "inputs": [
        {"name": "x", "datatype": "FP32", "shape": [2], "data": [0.5, null]},
        {"name": "p", "datatype": "UINT8", "shape": [1, 2, 2], "data": [[[1, 2], [3, 4]]]},
        {"name": "u.id", "datatype": "INT16", "shape": [2, 1], "parameters": {"binary_data_size": 4}},
        {"name": "d", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 12}},
        {"name": "h", "datatype": "BYTES", "shape": [2, 2], "data": ["a", "b", "c", ""]},
        {"name": "w", "datatype": "FP64", "shape": [2, 2], "data": [1, 2, 3, NaN]}]}"#;
    let tensor = |name: &str, datatype: &str, shape: &[i64], contents| Tensor {
        name: name.into(),
        datatype: datatype.into(),
        shape: shape.into(),
        contents: Some(contents),
    };
    let none = Contents::default;
    let inputs = vec![
        tensor("x", "FP64", &[2], Contents { fp64_contents: vec![1.0, 2.0], ..none() }),
        tensor("p", "INT32", &[1, 4], Contents { int_contents: vec![1, 2, 3, 4], ..none() }),
        tensor("u.id", "UINT64", &[], Contents { uint64_contents: vec![u64::MAX], ..none() }),
        tensor("d", "BYTES", &[1], Contents { bytes_contents: vec!["20260131".into()], ..none() }),
        tensor("h", "BOOL", &[1, 2], Contents { bool_contents: vec![true, false], ..none() }),
        tensor("w", "FP32", &[1, 2], Contents { fp32_contents: vec![1.0, 2.0], ..none() }),
    ];
    let typed = ModelInferRequest { inputs, ..ModelInferRequest::default() };
    let raws = [&[0; 16][..], &[1; 16], &[2; 8], b"\x08\0\0\x0020260131", &[0, 1], &[3; 8]];
    let raw = ModelInferRequest {
        raw_input_contents: raws.map(|own| own.to_vec().into()).into(),
        ..typed.clone()
    };
    vec![
        [&[0], &objects[..]].concat(),
        [&[1], &tensors[..], b"\0\x01\0\x02\0\x08\0\0\x0020260131"].concat(),
        [vec![2], typed.encode_to_vec()].concat(),
        [vec![2], raw.encode_to_vec()].concat(),
    ]
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[test]
    fn a_damaged_request_is_refused_or_read_whole() {
        let (mut rng, mut taken) = (Rng::new(0, Purpose::Minibatch, &[]), 0);
        for seed in seeds() {
            assert!(
                check(&seed),
                "{:?}",
                parse(&seed).and_then(|request| Ok(READER.decode(request)?))
            );
            for _ in 0..10_000 {
                let mut input = seed.clone();
                for _ in 0..=rng.below(3) {
                    let (at, from) = (1 + rng.below(input.len() - 1), rng.below(seed.len()));
                    match rng.below(4) {
                        0 => input[at] = rng.bits() as u8,
                        1 => input[at] = seed[from],
                        2 => drop(
                            input.splice(at..at, seed[from..].iter().take(rng.below(20)).copied()),
                        ),
                        _ => drop(input.drain(at..input.len().min(at + rng.below(8)))),
                    }
                    input.resize(input.len().max(2), 0);
                }
                taken += usize::from(check(&input));
            }
        }
        assert!((1000..39_000).contains(&taken), "{taken}");
    }
}
