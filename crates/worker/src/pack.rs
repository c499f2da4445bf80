//! Cuts a minibatch's gradients into a push for each server, without copying them.

use std::ops::Range;
use std::sync::LazyLock;

use gradhive_core::settings::Precision;
use gradhive_model::engine::RowGradients;
use gradhive_model::floats::Floats;
use gradhive_model::spec::ModelSpec;
use gradhive_rpc::proto::Chunk;

/// Stands for absent gradients, and for the gaps between tensors.
static ZEROS: LazyLock<Floats> = LazyLock::new(|| Floats::new(vec![0.0; 1 << 14]));

/// Adds the `share` of the flat vector in which the tensors have `values`.
pub(crate) fn dense(
    (spec, ranges): (&ModelSpec, &[Range<usize>]),
    values: &[Option<Floats>],
    (share, precision): (Range<usize>, Precision),
    chunks: &mut Vec<Chunk>,
) {
    let zeros = |gap: Range<usize>| {
        let part = move |start| ZEROS.part(0..ZEROS.len().min(gap.end - start));
        let parts = (gap.start..gap.end).step_by(ZEROS.len()).map(part);
        parts.map(|zeros| Chunk::of_values(zeros, precision))
    };
    let mut done = share.start;
    for ((tensor, range), values) in spec.tensors.iter().zip(ranges).zip(values) {
        let held = range.start.max(share.start)..range.end.min(share.end);
        if let Some(values) = values.as_ref().filter(|_| !held.is_empty()) {
            // A buffer's value replaces the server's, so rounding would lose its small changes.
            let precision = if tensor.optimizer.is_some() { precision } else { Precision::Float32 };
            let part = values.part(held.start - range.start..held.end - range.start);
            chunks.extend(zeros(done..held.start).chain([Chunk::of_values(part, precision)]));
            done = held.end;
        }
    }
    chunks.extend(zeros(done..share.end));
}

/// The ids and gradients of the rows in `span` that are present.
pub(crate) fn rows(
    ids: &[u64],
    gradients: &RowGradients,
    span: Range<usize>,
    width: usize,
) -> (Vec<u64>, Floats) {
    if !span.is_empty() && !gradients.present[span.clone()].contains(&false) {
        let values = gradients.values.part(span.start * width..span.end * width);
        return (ids[span].to_vec(), values);
    }
    let (mut kept, mut values, all) = (Vec::new(), Vec::new(), &*gradients.values);
    for row in span.filter(|&row| gradients.present[row]) {
        kept.push(ids[row]);
        values.extend_from_slice(&all[row * width..][..width]);
    }
    (kept, Floats::new(values))
}

#[cfg(test)]
mod tests {
    use gradhive_model::spec::TensorSpec;
    use gradhive_rpc::Payload;

    use super::*;

    #[test]
    fn shares_join_to_the_flat_vector_and_only_gradients_are_rounded() {
        const THIRD: f32 = 1.0 / 3.0;
        let tensor = |len, optimizer: &str| TensorSpec {
            name: String::new(),
            aliases: vec![],
            shape: vec![len],
            optimizer: optimizer.parse().ok(),
        };
        let tensors =
            vec![tensor(3, "sgd"), tensor(40_000, "sgd"), tensor(5, ""), tensor(2, "sgd")];
        let spec = ModelSpec { tensors, tables: vec![], ..ModelSpec::default() };
        let values = [Some(3), None, Some(5), None].map(|len| Some(Floats::new(vec![THIRD; len?])));
        let (ranges, mut expected) = (spec.tensor_ranges(), vec![0.0; spec.dense_len()]);
        expected[ranges[0].clone()].fill(171.0 / 512.0);
        expected[ranges[2].clone()].fill(THIRD);
        for servers in [1, 2, 7] {
            let (mut chunks, mut sent) = (Vec::new(), Payload::default());
            for share in gradhive_core::ShardRange::whole(spec.dense_len()).split(servers) {
                dense((&spec, &ranges), &values, (share.dense, Precision::Bf16), &mut chunks);
            }
            chunks.iter().for_each(|chunk| sent.add(chunk).unwrap());
            assert!(sent.values == expected);
        }
    }
}
