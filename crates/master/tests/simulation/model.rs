//! A model whose gradient depends on every weight, and which counts each record's visits.

use gradhive_core::random::mix;
use gradhive_core::{MinibatchId, Plan};
use gradhive_model::internal::{ModelSpec, TensorSpec};
use gradhive_params::{Contribution, DenseShard};

pub const EPOCHS: u64 = 2;
/// One to a minibatch. With three lanes, each epoch's last step is short.
const RECORDS: usize = 8;
const LANES: u32 = 3;

pub fn plan(is_async: bool) -> Plan {
    Plan::new(RECORDS as u64, 1, if is_async { 1 } else { LANES }, EPOCHS)
}

/// The counts lie between two learnt tensors, so that every server has weights that matter.
pub fn spec() -> ModelSpec {
    let tensor = |name: &str, len, optimizer: &str| TensorSpec {
        name: name.into(),
        aliases: vec![],
        shape: vec![len],
        optimizer: optimizer.parse().ok(),
    };
    let tensors = vec![
        tensor("first", 16, "adam(lr=0.1)"),
        tensor("visits", 16, "rmsprop(learning_rate=1,alpha=0,eps=1e-20)"),
        tensor("last", 16, "sgd(lr=0.1,momentum=0.9)"),
    ];
    ModelSpec { tensors, tables: vec![], ..ModelSpec::default() }
}

pub fn visits(weights: &[f32]) -> &[f32] {
    &weights[16..][..RECORDS]
}

pub fn gradient(weights: &[f32], minibatch: MinibatchId) -> Vec<f32> {
    let digest = weights
        .iter()
        .fold(minibatch.0, |digest, weight| mix(digest ^ u64::from(weight.to_bits())));
    let value = |at: usize| match at {
        16..32 => -f32::from(at - 16 == minibatch.0 as usize % RECORDS),
        _ => (mix(digest ^ at as u64) % 1000) as f32 / 500.0 - 1.0,
    };
    (0..weights.len()).map(value).collect()
}

/// The synchronous job's weights, with no protocol at all.
pub fn alone() -> Vec<f32> {
    let (plan, dense) = (plan(false), DenseShard::new(&spec(), 0..48));
    let read = || {
        let mut weights = Vec::new();
        dense.read(0..48, &mut weights);
        weights
    };
    for step in 0..plan.steps() {
        let gradients: Vec<_> = (0..LANES)
            .filter_map(|lane| Some(gradient(&read(), plan.minibatch(step, lane)?)))
            .collect();
        let weight = (1.0 / gradients.len() as f64) as f32;
        dense.apply(
            &gradients
                .iter()
                .map(|values| Contribution { values, absent: &[], weight })
                .collect::<Vec<_>>(),
            1.0,
        );
    }
    read()
}
