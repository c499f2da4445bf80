//! A request means the same however it is cut into chunks.

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::WirePrecision;
use gradhive_core::{Plan, ServerId, ShardRange};
use gradhive_model::Table;
use gradhive_model::floats::Floats;
use gradhive_model::partition::partition_of;
use gradhive_model::spec::{ModelSpec, ShardConfig, TensorSpec};
use gradhive_params::Missing;
use gradhive_ps::{Exchange, Received, ReplyChunks, Shard};
use gradhive_rpc::Payload;
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::{Header, Pull, Push};

const DENSE: usize = 5;
const WIDTHS: [usize; 3] = [3, 1, 16];

/// Zeros under plain SGD with a rate of 1.
fn shard() -> Shard {
    let optimizer = || "sgd(lr=1)".parse().unwrap();
    let table = |width: usize| {
        let table = Table::new(&format!("t{width}"), width, ["f"]).with_optimizer(optimizer());
        table.with_initializer("zeros".parse().unwrap())
    };
    let tensor = TensorSpec {
        name: "w".into(),
        aliases: vec![],
        shape: vec![DENSE],
        optimizer: Some(optimizer()),
    };
    let spec = ModelSpec {
        tensors: vec![tensor],
        tables: WIDTHS.map(table).into(),
        ..ModelSpec::default()
    };
    let config = ShardConfig {
        server: ServerId(0),
        range: ShardRange::whole(spec.dense_len()),
        spec,
        plan: Plan::new(8, 1, 1, 1),
        seed: 0,
        sync_tolerance: None,
        staleness_modulation: false,
        start: Default::default(),
        prior_steps: 0,
    };
    let shard = Shard::new(config).unwrap();
    shard.advance(1, 1.0).unwrap();
    shard
}

/// Some are empty, and their floats lie at any address.
fn cut(mut ids: &[u64], mut values: &[f32], rng: &mut Rng) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    while !ids.is_empty() || !values.is_empty() {
        let own = ids.split_off(..rng.below(3).min(ids.len())).unwrap();
        let [exact, rounded] = [60, 6].map(|most| {
            let count = rng.below(2) * rng.below(most);
            values.split_off(..count.min(values.len())).unwrap()
        });
        let offset = rng.below(4);
        let bytes = std::iter::repeat_n(0, offset)
            .chain(exact.iter().flat_map(|value| value.to_le_bytes()));
        chunks.push(Chunk {
            values: bytes::Bytes::from_iter(bytes).slice(offset..),
            ids: Chunk::of_ids(own.to_vec()).ids,
            ..Chunk::of_weights(Floats::new(rounded.to_vec()), WirePrecision::Bf16, 1)
        });
    }
    chunks
}

#[test]
fn a_sound_request_is_applied_exactly_and_a_damaged_one_is_refused_wherever_its_chunks_end() {
    for seed in 0..2000 {
        let (shard, mut rng) = (shard(), Rng::new(seed, Purpose::Minibatch, &[]));
        let [pushed, pulled] = [(); 2].map(|()| {
            WIDTHS.map(|_| {
                let mut ids = Vec::from_iter((0..5).filter(|_| rng.below(2) == 0));
                ids.sort_by_key(|&id| partition_of(id));
                ids
            })
        });
        let in_rows: usize = pushed.iter().zip(WIDTHS).map(|(ids, width)| ids.len() * width).sum();
        // Small whole numbers, which bfloat16 holds exactly.
        let mut values = Vec::from_iter((1..=DENSE + in_rows).map(|value| value as f32));
        let mut ids = [pushed.concat(), pulled.concat()].concat();
        let (damage, place) = (rng.below(12), rng.below(values.len()));
        match damage {
            0 => _ = values.pop(),
            1 => values.push(1.0),
            2 if !ids.is_empty() => _ = ids.pop(),
            2 | 3 => ids.push(0),
            4 => values[place] = f32::NAN,
            5 => values[place] = f32::NEG_INFINITY,
            _ => {}
        }
        let counts = |ids: &[Vec<u64>]| ids.iter().map(|ids| ids.len() as u32).collect();
        let header = Header {
            push: Some(Push { denominator: 1.0, rows: counts(&pushed), ..Push::default() }),
            pull: Some(Pull { rows: counts(&pulled), ..Pull::default() }),
            ..Header::default()
        };
        let exchange = Received::of_chunks(&header, shard.config(), cut(&ids, &values, &mut rng))
            .and_then(|received| Ok(Exchange::new(header, received, shard.config())?));
        assert_eq!(exchange.is_err(), damage < 6, "seed {seed}");
        let Ok(Exchange { push, pull, .. }) = exchange else { continue };
        shard.accept(push, &[]).unwrap();

        let rows = |ids: &[Vec<u64>], mut out| {
            (shard.tables().iter().zip(ids))
                .for_each(|(table, ids)| table.read(ids, Missing::Zeros, &mut out));
            out
        };
        let weights = rows(&pushed, shard.read_dense(0..DENSE).unwrap().values);
        assert!(weights.into_iter().eq(values.iter().map(|value| -value)), "seed {seed}");
        let (mut reading, mut answer) =
            (ReplyChunks::new(pull.unwrap(), None, &shard), Payload::default());
        while let Some(chunk) = reading.next(&shard) {
            answer.add(&chunk).unwrap();
        }
        assert_eq!(answer.values, rows(&pulled, Vec::new()), "seed {seed}");
    }
}
