use gradhive_core::{Optimizer, Schedule};
use gradhive_model::Table;
use gradhive_model::metrics::{Auc, Bin, Head, IdCounts, LabelSums, Metric, MetricState, Ranked};
use gradhive_model::spec::{Bounds, ModelSpec, TensorSpec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::Message;
use tonic::Code;

use super::Wire;
use crate::proto;

fn sent<M: Message + Default, T: Wire<M>>(value: &T) -> T {
    T::from_wire(M::decode(&value.to_wire().encode_to_vec()[..]).unwrap()).unwrap()
}

const OPTIMIZERS: [&str; 8] =
    ["sgd", "adam", "adamw", "amsgrad", "adagrad", "rowwise_adagrad", "rmsprop", "ftrl"];
const SCHEDULES: [&str; 5] = [
    "constant",
    "warmup(steps=7)",
    "piecewise(steps=[3,9],factors=[1,0.25])",
    "cosine(steps=40,min_factor=0.1)",
    "plateau(factor=0.7,patience=2)",
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_model_arrives_as_it_was_declared(
        name in prop::sample::select(&OPTIMIZERS[..]),
        schedule in prop::sample::select(&SCHEDULES[..]),
        initializer in prop::sample::select(&["zeros", "uniform(low=-1,high=2)", "normal(std=3)"][..]),
        rate in 0.0..10.0,
        (min_count, max_age, max_rows) in any::<(Option<u32>, Option<u32>, Option<u64>)>(),
        shape in prop::collection::vec(0..99usize, 0..4),
    ) {
        let optimizer: Optimizer = format!("{name}(lr={rate})").parse().unwrap();
        let mut table = Table::new("rows", 4, ["user"]).with_initializer(initializer.parse().unwrap());
        table.bounds = Bounds { min_count, max_age, max_rows };
        let tensor = |optimizer| {
            TensorSpec { name: "w".into(), aliases: vec!["tied".into()], shape: shape.clone(), optimizer }
        };
        let spec = ModelSpec {
            tensors: vec![tensor(None), tensor(Some(optimizer.clone()))],
            tables: vec![table.with_optimizer(optimizer)],
            schedule: schedule.parse::<Schedule>().unwrap(),
            metrics: vec![Metric::Recall(3), Metric::Own { name: "gain".into(), rises: true }],
            standard_units: true,
        };
        prop_assert_eq!(sent::<proto::ModelSpec, _>(&spec), spec);
    }

    #[test]
    fn sums_arrive_with_every_bit((key, id, a, b, c) in any::<(u32, u64, f64, f64, f32)>()) {
        let head = Head {
            labels: LabelSums { classes: vec![a, b], powers: [b, a, b] },
            auc: Auc { bins: vec![Bin(key, [a, b])], dropped_bits: 3 },
            ranked: vec![Ranked(id, c, true, 2.0)],
            in_top: vec![(key, a)],
            log_loss: b,
            ..Head::default()
        };
        let state = MetricState {
            ids: IdCounts([("user".to_owned(), (id, 1))].into()),
            others: vec![head],
            own_sums: vec![vec![], vec![a]],
            own_values: vec![None, Some(0.0), Some(b)],
            ..MetricState::default()
        };
        prop_assert_eq!(sent::<proto::MetricState, _>(&state), state);
    }
}

#[test]
fn a_message_that_is_incomplete_or_out_of_range_is_refused() {
    let refusal = ModelSpec::from_wire(proto::ModelSpec::default()).unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
    assert_eq!(refusal.message(), "the message has no valid Schedule");

    let mut call: proto::Call = "adam".parse::<Optimizer>().unwrap().to_wire();
    call.arguments.get_mut("beta1").unwrap().value = Some(proto::call::argument::Value::Whole(2));
    assert!(Optimizer::from_wire(call).unwrap_err().message().contains("beta1"));
}
