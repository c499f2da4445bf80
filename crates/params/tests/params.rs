//! Optimizers against PyTorch's numbers, and the rules of dense shares and tables.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use gradhive_core::ShardRange;
use gradhive_core::random::{Purpose, Rng};
use gradhive_model::Table;
use gradhive_model::floats::unaligned;
use gradhive_model::partition::partition_of;
use gradhive_model::spec::{ModelSpec, TensorSpec};
use gradhive_params::{
    ChangeSet, Contribution, DensePiece, DenseShard, Missing, RowContribution, Scope, TableShard,
};
use proptest::prelude::*;

/// Written by `optimizer_reference.py`.
#[derive(serde::Deserialize)]
struct Reference {
    start: Vec<f32>,
    gradients: Vec<Vec<f32>>,
    factors: Vec<f64>,
    results: BTreeMap<String, Vec<f32>>,
}

fn reference() -> Reference {
    serde_json::from_str(include_str!("optimizer_reference.json")).unwrap()
}

/// An empty name makes a buffer.
fn spec(tensors: &[(usize, &str)]) -> ModelSpec {
    let tensor = |&(len, optimizer): &(usize, &str)| TensorSpec {
        name: String::new(),
        aliases: vec![],
        shape: vec![len],
        optimizer: (!optimizer.is_empty()).then(|| optimizer.parse().unwrap()),
    };
    ModelSpec {
        tensors: tensors.iter().map(tensor).collect(),
        tables: vec![],
        ..ModelSpec::default()
    }
}

fn table(width: usize, optimizer: &str, seed: u64) -> TableShard {
    TableShard::new(&Table::new("t", width, ["f"]).with_optimizer(optimizer.parse().unwrap()), seed)
}

fn values(shard: &DenseShard) -> Vec<f32> {
    let mut out = Vec::new();
    shard.read(0..shard.values(), &mut out);
    out
}

fn rows(table: &TableShard, ids: &[u64], missing: Missing) -> Vec<f32> {
    let mut out = Vec::new();
    table.read(ids, missing, &mut out);
    out
}

fn whole(values: &[f32]) -> [Contribution<'_>; 1] {
    [Contribution { values, absent: &[], weight: 1.0 }]
}

#[test]
fn every_optimizer_matches_its_reference_on_dense_tensors_and_on_rows() {
    let Reference { start, gradients, factors, results } = reference();
    assert_eq!(results.len(), 15);
    for (optimizer, expected) in &results {
        let dense = DenseShard::new(&spec(&[(start.len(), optimizer)]), 0..start.len());
        let table = table(start.len(), optimizer, 0);
        dense.write(0, &start);
        table.write(&[7], &start);
        for ((gradient, &factor), step) in gradients.iter().zip(&factors).zip(0..) {
            dense.apply(&whole(gradient), factor);
            table.apply(&[7], gradient, factor, step);
        }
        let found = values(&dense);
        assert_eq!(found, rows(&table, &[7], Missing::Zeros), "{optimizer}");
        for (found, expected) in found.iter().zip(expected) {
            assert!((found - expected).abs() < 2e-6, "{optimizer}: {found} is not {expected}");
        }
    }
}

/// The formula is that of FBGEMM's `EXACT_ROWWISE_ADAGRAD`.
#[test]
fn rowwise_adagrad_keeps_one_sum_for_a_row_and_is_plain_adagrad_on_a_dense_tensor() {
    let Reference { start, gradients, factors, results } = reference();
    let settings = "(lr=0.1,initial_accumulator=0.5,eps=0.01,weight_decay=0.1)";
    let optimizer = format!("rowwise_adagrad{settings}");
    for width in [1, 16, 17, start.len()] {
        let table = table(width, &optimizer, 0);
        table.write(&[7], &start[..width]);
        let (mut expected, mut sum) =
            (Vec::from_iter(start[..width].iter().map(|&w| f64::from(w))), 0.5);
        for ((gradient, &factor), step) in gradients.iter().zip(&factors).zip(0..) {
            table.apply(&[7], &gradient[..width], factor, step);
            let decayed =
                Vec::from_iter(expected.iter().zip(gradient).map(|(w, &g)| f64::from(g) + 0.1 * w));
            sum += decayed.iter().map(|g| g * g).sum::<f64>() / width as f64;
            expected
                .iter_mut()
                .zip(decayed)
                .for_each(|(w, g)| *w -= 0.1 * factor * g / (sum.sqrt() + 0.01));
        }
        let found = rows(&table, &[7], Missing::Zeros);
        assert!(
            found.iter().zip(expected).all(|(&a, b)| (f64::from(a) - b).abs() < 2e-6),
            "{width}"
        );
        assert_eq!((table.stride(), table.usage(7)), (width + 3, Some((12, 11))));
    }
    let dense = DenseShard::new(&spec(&[(start.len(), &optimizer)]), 0..start.len());
    dense.write(0, &start);
    gradients
        .iter()
        .zip(&factors)
        .for_each(|(gradient, &factor)| dense.apply(&whole(gradient), factor));
    let expected = &results[&format!("adagrad{settings}")];
    assert!(values(&dense).iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-6));
}

#[test]
fn a_falling_schedule_slows_ftrl_and_does_not_undo_what_it_learnt() {
    let dense = DenseShard::new(&spec(&[(1, "ftrl")]), 0..1);
    let mut weights = Vec::new();
    for factor in [1.0, 1.0, 1e-3] {
        dense.apply(&[Contribution { values: &[1.0], absent: &[], weight: 1.0 }], factor);
        dense.read(0..1, &mut weights);
    }
    assert!((-1e-4..0.0).contains(&(weights[2] - weights[1])), "{weights:?}");
}

#[test]
fn ftrl_goes_on_from_weights_that_were_set_from_outside() {
    let start = [0.5, -2.0, 0.0];
    for optimizer in ["ftrl", "ftrl(lr=0.5,beta=1,l1=0.01,l2=3)"] {
        let (dense, table) =
            (DenseShard::new(&spec(&[(3, optimizer)]), 0..3), table(3, optimizer, 0));
        dense.write(0, &start);
        table.write(&[7], &start);
        dense.apply(&whole(&[0.0; 3]), 1.0);
        table.apply(&[7], &[0.0; 3], 1.0, 0);
        let found = values(&dense);
        assert_eq!(found, rows(&table, &[7], Missing::Zeros));
        assert!(found.iter().zip(start).all(|(a, b)| (a - b).abs() < 1e-6), "{found:?}");
    }
}

#[test]
fn a_frozen_table_reads_as_it_was_and_keeps_only_the_rows_that_change() {
    let (rows, ids): (_, Vec<u64>) = (table(2, "adagrad", 1), (0..5000).collect());
    let dump = |rows: &TableShard| {
        let mut all = BTreeMap::new();
        for partition in 0..gradhive_model::partition::PARTITIONS {
            let ChangeSet { ids, rows: values, .. } = rows.read_snapshot(partition).rows;
            all.extend(ids.into_iter().zip(values.chunks(rows.stride()).map(<[f32]>::to_vec)));
        }
        all
    };
    rows.apply(&ids[..4000], &[1.0; 8000], 1.0, 0);
    rows.freeze(0..gradhive_model::partition::PARTITIONS, Scope::Whole);
    let before = dump(&rows);
    rows.freeze(0..gradhive_model::partition::PARTITIONS, Scope::Whole);
    (1..4).for_each(|step| rows.apply(&ids[3000..], &[1.0; 4000], 1.0, step));
    assert_eq!(rows.kept_bytes(), 1000 * 4 * rows.stride());
    assert!(before.len() == 4000 && dump(&rows) == before && rows.kept_bytes() == 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    /// Some widths have loops of their own.
    #[test]
    fn rows_of_any_width_are_updated_as_dense_tensors_are(
        optimizer in prop::sample::select(reference().results.into_keys().collect::<Vec<_>>()),
        width in 15..19usize,
        gradients in prop::collection::vec(-2f32..2.0, 18 * 60),
    ) {
        let (table, ids) = (table(width, &optimizer, 0), Vec::from_iter(0..60));
        let (start, gradients) = (rows(&table, &ids, Missing::Initial), &gradients[..60 * width]);
        let dense = DenseShard::new(&spec(&[(start.len(), &optimizer)]), 0..start.len());
        // With no state, as a new row has. Writing the weights would give FTRL some.
        dense.restore(&DensePiece { tensor: 0, range: 0..start.len(), updates: 0, cell: start.into() });
        for step in 0..3 {
            dense.apply(&whole(gradients), 1.0);
            table.apply(&ids, gradients, 1.0, step);
            prop_assert_eq!(rows(&table, &ids, Missing::Initial), values(&dense));
        }
        prop_assert_eq!(table.usage(59), Some((3, 2)));
    }

    /// A split moves values between the kernels' vector bodies and their tails.
    #[test]
    fn how_the_dense_vector_is_split_does_not_change_a_bit(
        optimizer in prop::sample::select(reference().results.into_keys().collect::<Vec<_>>()),
        lens in [0..70usize, 0..70usize],
        servers in 2..9u32,
        gradients in prop::collection::vec(prop::collection::vec(-2f32..2.0, 160), 1..5),
    ) {
        let spec = spec(&lens.map(|len| (len, optimizer.as_str())));
        let trained = |servers: u32| -> Vec<u32> {
            let shares = ShardRange::whole(spec.dense_len()).split(servers as usize).into_iter().map(|own| own.dense);
            let train = |share: std::ops::Range<usize>| {
                let shard = DenseShard::new(&spec, share.clone());
                gradients.iter().for_each(|gradient| shard.apply(&whole(&gradient[share.clone()]), 1.0));
                values(&shard)
            };
            shares.flat_map(train).map(f32::to_bits).collect()
        };
        prop_assert_eq!(trained(servers), trained(1));
    }

    #[test]
    fn reducing_in_slices_and_applying_the_whole_changes_no_bit(
        lens in [0..40usize, 0..40usize, 0..40usize],
        slices in 1..9u32,
        lanes in prop::collection::vec(
            (prop::collection::vec(-2f32..2.0, 160), prop::sample::subsequence(vec![0u32, 1, 2], 0..3), prop::sample::select(vec![1.0, 0.3, 0.0f32])),
            1..4,
        ),
    ) {
        let spec = spec(&[(lens[0], "adam"), (lens[1], ""), (lens[2], "sgd(momentum=0.9)")]);
        let (all, [server, replica]) = (0..spec.dense_len(), [(); 2].map(|()| DenseShard::new(&spec, 0..spec.dense_len())));
        let parts = |range: std::ops::Range<usize>| {
            Vec::from_iter(lanes.iter().map(|(values, absent, weight)| Contribution { values: &values[range.clone()], absent, weight: *weight }))
        };
        let shares = ShardRange::whole(all.end).split(slices as usize).into_iter().map(|own| own.dense);
        let sum = Vec::from_iter(shares.flat_map(|share| replica.reduce(&parts(share.clone()), share)));
        let absent = Vec::from_iter((0..3).filter(|tensor| lanes.iter().all(|lane| lane.1.contains(tensor))));
        server.apply(&parts(all), 1.0);
        replica.apply(&[Contribution { values: &sum, absent: &absent, weight: 1.0 }], 1.0);
        let bits = |shard: &DenseShard| Vec::from_iter(shard.snapshot().iter().map(|piece| (piece.updates, Vec::from_iter(piece.cell.iter().map(|value| value.to_bits())))));
        prop_assert_eq!(bits(&replica), bits(&server));
    }

    #[test]
    fn a_table_of_any_size_behaves_as_a_map(
        steps in prop::collection::vec([
            prop::collection::btree_set(0..40_000u64, 0..300),
            prop::collection::btree_set(0..200u64, 0..100),
        ], 1..4),
    ) {
        let (table, mut plain) = (table(2, "sgd(lr=1)", 0), BTreeMap::new());
        for (step, lanes) in (0..).zip(steps) {
            let lanes = lanes.map(|ids| {
                let mut ids = Vec::from_iter(ids);
                ids.sort_by_key(|&id| partition_of(id));
                (vec![4.0; 2 * ids.len()], ids)
            });
            let mut sums = BTreeMap::new();
            let parts = lanes.iter().zip([0.25, 0.75]).map(|((gradients, ids), weight)| {
                ids.iter().for_each(|&id| *sums.entry(id).or_insert(0.0) += 4.0 * weight);
                RowContribution { ids, gradients: unaligned(gradients), weight }
            });
            let parts: Vec<_> = parts.collect();
            for (id, sum) in sums {
                let (row, count, last) = plain.entry(id).or_insert_with(|| (rows(&table, &[id], Missing::Initial), 0, 0));
                row.iter_mut().for_each(|value| *value -= sum);
                (*count, *last) = (*count + 1, step);
            }
            table.apply_sum(&parts, 1.0, step.into());
        }
        prop_assert_eq!(table.rows(), plain.len() as u64);
        for (id, (row, count, last)) in plain {
            prop_assert_eq!((rows(&table, &[id], Missing::Zeros), table.usage(id)), (row, Some((count, last))));
        }
    }
}

#[test]
fn an_absent_gradient_is_not_a_zero_one() {
    let after = |absent: &[u32]| {
        let dense = DenseShard::new(&spec(&[(1, "sgd(lr=1,momentum=0.5)")]), 0..1);
        dense.apply(&whole(&[1.0]), 1.0);
        dense.apply(&[Contribution { values: &[0.0], absent, weight: 1.0 }], 1.0);
        values(&dense)
    };
    assert_eq!((after(&[0]), after(&[])), (vec![-1.0], vec![-1.5]));
}

#[test]
fn lanes_weigh_in_on_parameters_and_are_averaged_in_buffers() {
    let dense = DenseShard::new(&spec(&[(16, "sgd(lr=1)"), (1, "")]), 15..17);
    let lane = |values, weight| Contribution { values, absent: &[], weight };
    dense.apply(&[lane(&[4.0, 4.0], 0.75), lane(&[8.0, 8.0], 0.25)], 1.0);
    assert_eq!(values(&dense), [-5.0, 6.0]);
}

#[test]
fn a_read_stores_nothing_and_a_first_value_depends_on_seed_and_id_alone() {
    let (first, second) = (table(3, "adam", 1), table(3, "adam", 1));
    let row = rows(&first, &[5], Missing::Initial);
    assert_eq!((first.rows(), rows(&first, &[5], Missing::Zeros)), (0, vec![0.0; 3]));
    assert_eq!(rows(&second, &[9, 5], Missing::Initial)[3..], row);
    assert_ne!(rows(&second, &[9], Missing::Initial), row);
    assert_ne!(rows(&table(3, "adam", 2), &[5], Missing::Initial), row);
}

#[test]
fn rows_keep_their_values_as_a_table_grows() {
    let (table, ids) = (table(1, "adagrad", 0), Vec::from_iter(0..200_000u64));
    let written: Vec<f32> = ids.iter().map(|&id| id as f32).collect();
    table.write(&ids, &written);
    assert!(rows(&table, &ids, Missing::Zeros) == written);
}

fn in_partition_order(ids: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut ids = Vec::from_iter(ids);
    ids.sort_by_key(|&id| partition_of(id));
    ids
}

/// A push takes the places that its pull found, which other pushes may have outdated.
#[test]
fn a_row_that_was_created_or_moved_after_its_pull_is_updated_once() {
    let (table, ids) = (table(1, "sgd(lr=1)", 0), in_partition_order(0..1000));
    table.write(&ids[..500], &[0.0; 500]);
    rows(&table, &ids, Missing::Initial);
    let more = Vec::from_iter(0..100_000);
    table.write(&more, &vec![5.0; more.len()]);
    table.apply(&ids, &[1.0; 1000], 1.0, 0);
    assert_eq!((table.rows(), rows(&table, &ids, Missing::Zeros)), (100_000, vec![4.0; 1000]));
}

#[test]
fn an_update_that_is_spread_over_the_cores_has_the_bits_of_small_ones() {
    const WIDTH: usize = 64;
    let ids = [in_partition_order(0..30_000), in_partition_order(20_000..50_000)];
    let gradients = [0.3, -0.7]
        .map(|scale| Vec::from_iter((0..30_000 * WIDTH).map(|at| scale * (at % 1021) as f32)));
    let trained = |together: usize| {
        let table = table(WIDTH, "adam", 0);
        for first in (0..gradhive_model::partition::PARTITIONS).step_by(together) {
            let lanes = [0, 1].map(|lane| {
                let [start, end] = [first, first + together]
                    .map(|bound| ids[lane].partition_point(|&id| partition_of(id) < bound));
                RowContribution {
                    ids: &ids[lane][start..end],
                    gradients: unaligned(&gradients[lane][start * WIDTH..end * WIDTH]),
                    weight: 0.5,
                }
            });
            table.apply_sum(&lanes, 1.0, 0);
        }
        rows(&table, &Vec::from_iter(0..50_000), Missing::Zeros)
    };
    assert!(trained(1) == trained(gradhive_model::partition::PARTITIONS));

    let spec = spec(&[(gradients[0].len(), "adam")]);
    let dense = |len: usize| -> Vec<f32> {
        let share = |start: usize| {
            let shard = DenseShard::new(&spec, start..start + len);
            shard.apply(
                &gradients.each_ref().map(|all| Contribution {
                    values: &all[start..][..len],
                    absent: &[],
                    weight: 0.5,
                }),
                1.0,
            );
            values(&shard)
        };
        (0..spec.dense_len()).step_by(len).flat_map(share).collect()
    };
    assert!(dense(30_000) == dense(spec.dense_len()));
}

#[test]
fn pulls_in_any_order_see_whole_rows_while_other_threads_update_add_and_remove_them() {
    let work = |table: &TableShard, step: u64| {
        let mut rng = Rng::new(step, Purpose::Row, &[]);
        let ids = Vec::from_iter((0..rng.below(900)).map(|_| rng.below(20_000) as u64));
        let ids = if step.is_multiple_of(3) { ids } else { in_partition_order(ids) };
        for (&id, row) in ids.iter().zip(rows(table, &ids, Missing::Initial).chunks(16)) {
            let is_whole = row.iter().all(|&value| value == row[0]);
            assert!(is_whole && row[0] % (id + 1) as f32 == 0.0, "{id}: {row:?}");
        }
        let gradients = ids.iter().flat_map(|&id| [-((id + 1) as f32); 16]);
        table.apply(&ids, &Vec::from_iter(gradients), 1.0, step);
        table.evict(step);
    };
    for max_rows in [None, Some(3000)] {
        let mut spec = Table::new("t", 16, ["f"]).with_optimizer("sgd(lr=1)".parse().unwrap());
        (spec.initializer, spec.bounds.max_rows) = ("zeros".parse().unwrap(), max_rows);
        let (table, (done, finished)) = (Arc::new(TableShard::new(&spec, 0)), mpsc::channel());
        for thread in 0..12 {
            let (table, done) = (table.clone(), done.clone());
            std::thread::spawn(move || {
                (1000 * thread..1000 * thread + 300).for_each(|step| work(&table, step));
                done.send(())
            });
        }
        drop(done);
        for _ in 0..12 {
            finished.recv_timeout(Duration::from_secs(120)).expect("no deadlock and no panic");
        }
    }
}
