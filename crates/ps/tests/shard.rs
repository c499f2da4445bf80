//! The rules by which a server takes pushes.

use gradhive_core::{Plan, ServerId, ShardRange, StepSet};
use gradhive_model::spec::{ModelSpec, ShardConfig, TensorSpec};
use gradhive_ps::{Confirmation, Exchange, Readiness, Received, Refusal, Shard};
use gradhive_rpc::Payload;
use gradhive_rpc::proto::exchange_request::{Header, Pull, Push};
use proptest::prelude::*;

/// One weight under plain SGD with a rate of 1, and 8 minibatches.
fn shard(lanes: u32, sync_tolerance: Option<u32>, staleness_modulation: bool) -> Shard {
    let tensor = TensorSpec {
        name: "w".into(),
        aliases: vec![],
        shape: vec![1],
        optimizer: "sgd(lr=1)".parse().ok(),
    };
    let spec = ModelSpec { tensors: vec![tensor], tables: vec![], ..ModelSpec::default() };
    let plan = Plan::new(8, 1, lanes, 1);
    let config = ShardConfig {
        server: ServerId(0),
        range: ShardRange::whole(spec.dense_len()),
        spec,
        plan,
        seed: 0,
        sync_tolerance,
        staleness_modulation,
        start: Default::default(),
        prior_steps: 0,
    };
    Shard::new(config).unwrap()
}

fn at(step: u64, lane: u32) -> Push {
    Push { step, lane, base_version: step, denominator: 1.0, records: 1, ..Push::default() }
}

fn push(shard: &Shard, push: Push, gradient: f32) -> Result<(), Refusal> {
    let header = Header { push: Some(push), ..Header::default() };
    let chunks = Payload { ids: vec![], values: vec![gradient] }.into_chunks();
    let received = Received::of_chunks(&header, shard.config(), chunks).unwrap();
    shard.accept(Exchange::new(header, received, shard.config())?.push, &[]).map(drop)
}

fn weight(shard: &Shard) -> f32 {
    shard.read_dense(0..1).unwrap().values[0]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_asynchronous_push_counts_once_however_often_it_arrives(steps in prop::collection::vec(0..8u64, 0..30)) {
        let shard = shard(1, None, false);
        shard.advance(8, 1.0).unwrap();
        for &step in &steps {
            push(&shard, at(step, 0), (1 << step) as f32).unwrap();
        }
        let seen = steps.iter().fold(0u32, |bits, step| bits | 1 << step);
        prop_assert_eq!((-weight(&shard), shard.applied().records), (seen as f32, seen.count_ones().into()));
    }

    #[test]
    fn lanes_are_added_in_lane_order_whichever_arrives_first(order in Just(vec![0u32, 1, 2, 3]).prop_shuffle()) {
        let shard = shard(4, Some(0), false);
        shard.advance(1, 1.0).unwrap();
        for lane in order {
            prop_assert_eq!(shard.version(), 0);
            push(&shard, at(0, lane), [4e8, 4.0, -4e8, 8.0][lane as usize]).unwrap();
            shard.accept(None, &[Confirmation { lane, until: 1 }]).unwrap();
        }
        // In this order, and in few others, the second lane is rounded away.
        prop_assert_eq!(weight(&shard), -2.0);
    }
}

#[test]
fn staleness_and_the_masters_scale_divide_the_rate() {
    let shard = shard(1, None, true);
    shard.advance(8, 0.5).unwrap();
    (0..4).for_each(|step| push(&shard, at(step, 0), 2.0).unwrap());
    assert_eq!(weight(&shard), -4.0);
    push(&shard, Push { base_version: 0, ..at(4, 0) }, 2.0).unwrap();
    assert_eq!(weight(&shard), -4.25);
}

#[test]
fn nothing_passes_a_cut_and_weights_are_written_only_before_training() {
    let shard = shard(1, None, false);
    shard.write_dense(0, &[3.0]).unwrap();
    shard.advance(2, 1.0).unwrap();
    assert_eq!(push(&shard, at(2, 0), 1.0), Err(Refusal::BeyondCut { step: 2, limit: 2 }));
    assert_eq!(shard.write_dense(0, &[9.0]), Err(Refusal::Training));
    assert_eq!(weight(&shard), 3.0);
}

#[test]
fn a_pull_waits_for_its_step_less_the_tolerance_and_an_evaluation_for_its_exact_version() {
    use Readiness::*;
    for (tolerance, evaluation, expected) in [
        (Some(0), false, [Needs(2), Needs(2), Ready, Past]),
        (Some(1), false, [Needs(1), Ready, Ready, Past]),
        (None, false, [Ready; 4]),
        (Some(1), true, [Needs(2), Needs(2), Ready, Past]),
        (None, true, [Needs(2), Needs(2), Ready, Past]),
    ] {
        let shard = shard(1, tolerance, false);
        let header = Header {
            pull: Some(Pull { step: 2, evaluation, ..Pull::default() }),
            ..Header::default()
        };
        let received = Received::new(&header, shard.config()).unwrap();
        let pull = Exchange::new(header, received, shard.config()).unwrap().pull.unwrap();
        assert_eq!([0, 1, 2, 3].map(|version| shard.readiness(&pull, version)), expected);
    }
}

#[test]
fn a_paused_synchronous_server_catches_up_with_no_worker_and_goes_no_further() {
    let shard = shard(1, Some(1), false);
    shard.advance(8, 1.0).unwrap();
    shard.pause(1);
    push(&shard, at(0, 0), 1.0).unwrap();
    push(&shard, at(1, 0), 2.0).unwrap();
    shard.align(1, StepSet::below(1)).unwrap();
    shard.accept(None, &[Confirmation { lane: 0, until: 2 }]).unwrap();
    assert_eq!(shard.while_paused(1, || weight(&shard)), Ok(-1.0));
    shard.resume(1);
    assert_eq!((weight(&shard), shard.version()), (-3.0, 2));
}

#[test]
fn a_paused_asynchronous_server_takes_only_what_the_others_have() {
    let shard = shard(1, None, false);
    shard.advance(8, 1.0).unwrap();
    shard.pause(1);
    shard.align(1, vec![(5, 6)].into()).unwrap();
    assert_eq!([4, 5].map(|step| push(&shard, at(step, 0), 1.0)), [Err(Refusal::Paused), Ok(())]);
    shard.resume(1);
    // A copy of the first call, delayed.
    shard.pause(1);
    assert_eq!((push(&shard, at(4, 0), 1.0), weight(&shard)), (Ok(()), -2.0));
}
