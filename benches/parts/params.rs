//! The optimizers' kernels, and a table that is far larger than the cache.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use gradhive_core::Optimizer;
use gradhive_core::random::{Purpose, Rng};
use gradhive_model::Table;
use gradhive_model::partition::partition_of;
use gradhive_params::{Missing, RowContribution, Rule, TableShard};

const VALUES: usize = 1 << 14;
const ROWS: usize = 5_000_000;
const WIDTH: usize = 16;
const MINIBATCH_ROWS: usize = 7150;

pub fn kernels(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("kernel");
    group.throughput(Throughput::Elements(VALUES as u64));
    let gradient: Vec<f32> = (0..VALUES).map(|at| (at % 17) as f32 - 8.5).collect();
    for name in ["sgd", "adagrad", "adam", "rmsprop", "ftrl"] {
        let optimizer: Optimizer = name.parse().unwrap();
        let (rule, mut cell) =
            (Rule::new(&optimizer, 1.0, 1), vec![0.0; VALUES * (1 + optimizer.state_slots())]);
        group.bench_function(name, |bencher| {
            bencher.iter(|| rule.apply(black_box(&mut cell), &gradient))
        });
    }
}

pub fn table(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("table");
    group.throughput(Throughput::Elements(MINIBATCH_ROWS as u64));
    let spec = Table::new("rows", WIDTH, ["feature"]).with_optimizer("adagrad".parse().unwrap());
    let (table, gradients) = (TableShard::new(&spec, 0), vec![0.5; MINIBATCH_ROWS * WIDTH]);
    let order = Rng::new(0, Purpose::Minibatch, &[]).permutation(ROWS);
    let minibatch = |ids: &[u32]| {
        let mut ids: Vec<u64> = ids.iter().map(|&id| id.into()).collect();
        ids.sort_by_key(|&id| partition_of(id));
        ids
    };
    let minibatches: Vec<_> = order.chunks_exact(MINIBATCH_ROWS).map(minibatch).collect();
    // In another order than they are used in, so that a minibatch's rows are far apart.
    for ids in Vec::from_iter(0..ROWS as u64).chunks(MINIBATCH_ROWS) {
        gradhive_process::advise_huge_pages();
        table.apply(ids, &gradients[..ids.len() * WIDTH], 1.0, 0);
    }
    let (mut minibatches, mut rows) = (minibatches.iter().cycle(), Vec::new());
    let mut pull = || {
        let ids = minibatches.next().unwrap();
        rows.clear();
        table.read(ids, Missing::Initial, black_box(&mut rows));
        ids
    };
    group.bench_function("pull", |bencher| bencher.iter(&mut pull));
    group.bench_function("pull and push", |bencher| {
        bencher.iter(|| table.apply(pull(), &gradients, 1.0, 1))
    });
    group.throughput(Throughput::Elements(2 * MINIBATCH_ROWS as u64));
    group.bench_function("pull and push two lanes", |bencher| {
        let lane = |ids| RowContribution {
            ids,
            gradients: gradhive_model::floats::unaligned(&gradients),
            weight: 0.5,
        };
        bencher.iter(|| table.apply_sum(&[lane(pull()), lane(pull())], 1.0, 1));
    });
}
