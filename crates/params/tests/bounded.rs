//! Admission, expiry and eviction, against what must hold of them at every step.

use std::collections::{BTreeMap, BTreeSet};

use gradhive_core::random::{Purpose, Rng};
use gradhive_model::Table;
use gradhive_model::partition::{PARTITIONS, partition_of};
use gradhive_model::spec::Bounds;
use gradhive_params::{Missing, PartitionChanges, Scope, TableShard, Tracker};

type Contents = BTreeMap<(bool, u64), Vec<u32>>;

fn table(bounds: Bounds) -> TableShard {
    let mut table = Table::new("t", 1, ["f"]).with_optimizer("adagrad(lr=0.1)".parse().unwrap());
    table.bounds = bounds;
    TableShard::new(&table, 0)
}

/// The rows and candidates of a frozen table, which also go `into` another in reverse order.
fn snapshot_of(table: &TableShard, into: &TableShard) -> Contents {
    let mut all = Contents::new();
    let bits = |row: &[f32]| row.iter().map(|value| value.to_bits()).collect();
    for partition in 0..PARTITIONS {
        let PartitionChanges { rows, candidates } = table.read_snapshot(partition);
        for (&id, row) in rows.ids.iter().zip(rows.rows.chunks(table.stride())).rev() {
            into.restore(&[id], row, table.stride(), true);
            all.insert((true, id), bits(row));
        }
        into.restore_candidates(&candidates.ids, &candidates.rows);
        let counts = candidates.ids.iter().zip(candidates.rows.chunks(2));
        all.extend(counts.map(|(&id, row)| ((false, id), bits(row))));
    }
    all
}

/// Common ids, rare ones, and ones that never come again.
fn step(table: &TableShard, seed: u64, step: u64) -> BTreeSet<u64> {
    let mut rng = Rng::new(seed, Purpose::Minibatch, &[step]);
    let distinct: BTreeSet<u64> = (0..300)
        .map(|n| [50, 3000, usize::MAX][n % 3])
        .map(|bound| rng.below(bound) as u64)
        .collect();
    step_with(table, &Vec::from_iter(distinct.iter().copied()), seed, step);
    distinct
}

fn step_with(table: &TableShard, ids: &[u64], seed: u64, step: u64) {
    let mut ids = ids.to_vec();
    ids.sort_by_key(|&id| partition_of(id));
    let mut pulled = Vec::new();
    table.read(&ids, Missing::Initial, &mut pulled);
    // As in an asynchronous job, rows move between a pull and its push.
    table.evict(step.saturating_sub(1) + seed % 2);
    table.apply(
        &ids,
        &Vec::from_iter(pulled.iter().zip(&ids).map(|(value, id)| value + (id % 7) as f32)),
        1.0,
        step,
    );
    table.evict(step);
}

#[test]
fn limits_hold_at_every_step_and_a_checkpoint_taken_meanwhile_leads_to_the_same_table() {
    for seed in 0..24u64 {
        let some = |bit: u64| seed >> bit & 1 == 1;
        let bounds = Bounds {
            min_count: some(1).then_some(3),
            max_age: some(2).then_some(16),
            max_rows: some(3).then_some(700 + seed),
        };
        let (live, restored) = (table(bounds), table(bounds));
        let mut seen: BTreeMap<u64, (u32, u64)> = BTreeMap::new();
        for number in 0..60 {
            if number == 35 {
                live.freeze(0..PARTITIONS, Scope::Whole);
            }
            for id in step(&live, seed, number) {
                seen.insert(id, (seen.get(&id).map_or(1, |own| own.0 + 1), number));
            }
            assert!(live.rows() <= bounds.max_rows.unwrap_or(u64::MAX));
            for (&id, &(count, last)) in seen.iter().filter(|_| number % 10 == 9) {
                let (has_row, age) = (live.usage(id).is_some(), number - last);
                assert!(
                    !has_row
                        || (count >= bounds.min_count.unwrap_or(1)
                            && age <= bounds.max_age.map_or(u64::MAX, |_| 18)),
                    "seed {seed}"
                );
                let is_safe = bounds.max_rows.is_none()
                    && bounds.max_age.is_none_or(|_| bounds.min_count.is_none() && age <= 16);
                assert!(
                    has_row || !is_safe || count < bounds.min_count.unwrap_or(1),
                    "seed {seed}"
                );
            }
        }
        snapshot_of(&live, &restored);
        assert_eq!(live.kept_bytes(), 0);
        (35..60).for_each(|number| drop(step(&restored, seed, number)));
        let [a, b] = [live, restored].map(|own| {
            own.freeze(0..PARTITIONS, Scope::Whole);
            snapshot_of(&own, &table(bounds))
        });
        assert!(a == b, "seed {seed}");
        assert!(
            a.keys().filter(|(is_row, _)| !is_row).count() as u64
                <= bounds.max_rows.map_or(u64::MAX, |rows| 2 * rows)
        );
    }
}

/// All that a table holds, read by a tracker that is used only once.
fn contents(table: &TableShard) -> (Contents, u64) {
    let (tracker, mut all) = (Tracker::Copy { attempt: 0, server: 9 }, Contents::new());
    for partition in 0..PARTITIONS {
        let PartitionChanges { rows, candidates } = table.take_changes(tracker, partition);
        for (is_row, set, stride) in [(true, rows, table.stride()), (false, candidates, 2)] {
            let bits =
                set.rows.chunks(stride).map(|row| row.iter().map(|own| own.to_bits()).collect());
            all.extend(set.ids.iter().map(|&id| (is_row, id)).zip(bits));
        }
    }
    table.untrack(0..PARTITIONS, |own| own == tracker);
    (all, table.waiting_ids())
}

#[test]
fn change_sets_that_are_read_while_a_table_trains_rebuild_it_for_each_reader() {
    const COPY: Tracker = Tracker::Copy { attempt: 1, server: 0 };
    for seed in 0..16u64 {
        let some = |bit: u64| seed >> bit & 1 == 1;
        let bounds = Bounds {
            min_count: some(1).then_some(2),
            max_age: some(2).then_some(8),
            max_rows: some(3).then_some(600),
        };
        let [live, saved, copied, moved] = [(); 4].map(|()| table(bounds));
        let (mut rng, mut steps) = (Rng::new(seed, Purpose::Row, &[]), 0..);
        let mut train = |chance: usize, rng: &mut Rng| {
            if rng.below(chance) == 0 {
                step(&live, seed, steps.next().unwrap());
            }
        };
        for round in 0..8 {
            (0..3).for_each(|_| train(1, &mut rng));
            let (whole, changed) = live.snapshot_bytes(0..PARTITIONS);
            live.freeze(0..PARTITIONS, if round == 0 { Scope::Whole } else { Scope::Changed });
            let (then, mut bytes) = (contents(&live), 0);
            for partition in 0..PARTITIONS {
                train(100, &mut rng);
                let snapshot = live.read_snapshot(partition);
                for set in [&snapshot.rows, &snapshot.candidates] {
                    bytes += 8 * (set.removed.len() + set.ids.len()) + 4 * set.rows.len();
                }
                saved.apply_changes(partition, &snapshot);
                copied.apply_changes(partition, &live.take_changes(COPY, partition));
            }
            assert!(
                contents(&saved) == then && live.kept_bytes() == 0,
                "seed {seed}, round {round}"
            );
            assert!(bytes as u64 == changed && (seed > 1 || round < 4 || changed < whole / 2));
        }
        (0..PARTITIONS).for_each(|own| copied.apply_changes(own, &live.take_changes(COPY, own)));
        moved.take_partitions(&copied, 0..PARTITIONS);
        assert!(contents(&moved) == contents(&live), "seed {seed}");
        assert_eq!(contents(&copied), Default::default());
    }
}

#[test]
fn a_full_partition_keeps_its_latest_rows_and_then_its_most_used() {
    let table = table(Bounds { max_rows: Some(2 * PARTITIONS as u64), ..Bounds::default() });
    let ids: Vec<u64> = (0..).filter(|&id| partition_of(id) == 0).take(4).collect();
    for (step, (used, kept)) in
        [(&[0, 3][..], [0, 3]), (&[1, 2, 3], [1, 3]), (&[0], [0, 3])].into_iter().enumerate()
    {
        table.apply(
            &Vec::from_iter(used.iter().map(|&at| ids[at])),
            &vec![1.0; used.len()],
            1.0,
            step as u64,
        );
        table.evict(step as u64);
        assert_eq!(Vec::from_iter((0..4).filter(|&at| table.usage(ids[at]).is_some())), kept);
    }
}

#[test]
fn ids_that_never_come_again_are_forgotten_even_with_no_other_bound() {
    const SHARE: u64 = (1 << 23) / PARTITIONS as u64;
    let table = table(Bounds { min_count: Some(2), ..Bounds::default() });
    let mut rng = Rng::new(1, Purpose::Minibatch, &[]);
    let mut new_ids = std::iter::repeat_with(|| rng.bits()).filter(|&id| partition_of(id) == 0);
    let (common, mut most) = (new_ids.next().unwrap(), 0);
    for step in 0..100 {
        let mut ids = Vec::from_iter(new_ids.by_ref().take(1000));
        ids.extend((step % 70 == 0 || step == 99).then_some(common));
        table.apply(&ids, &vec![1.0; ids.len()], 1.0, step);
        table.evict(step);
        most = most.max(table.waiting_ids());
        // By step 70 its first visit has been forgotten.
        assert_eq!(table.rows(), u64::from(step == 99));
    }
    assert!((SHARE - 1000..=SHARE).contains(&most), "{most}");
}

#[test]
fn published_weights_rebuild_a_table_whose_steps_pass_2_to_the_32() {
    for seed in 0..8u64 {
        let bounds = Bounds {
            min_count: (seed & 1 == 1).then_some(2),
            max_age: (seed & 2 == 2).then_some(8),
            max_rows: Some(600),
        };
        let (old, young, mut served) = (table(bounds), table(bounds), BTreeMap::new());
        assert_eq!(old.take_weights_to_publish(0..PARTITIONS), Default::default());
        for number in 0..40 {
            let ids = Vec::from_iter(step(&young, seed, number));
            step_with(&old, &ids, seed, (1 << 32) - 16 + number);
            if number % 3 != 0 {
                continue;
            }
            let changes = old.take_weights_to_publish(0..PARTITIONS);
            served.retain(|id, _| !changes.removed.contains(id));
            served.extend(changes.ids.into_iter().zip(changes.rows.into_iter().map(f32::to_bits)));
            let rows = contents(&old).0.into_iter().filter(|((is_row, _), _)| *is_row);
            let weights = BTreeMap::from_iter(rows.map(|((_, id), row)| (id, row[0])));
            assert!(served == weights, "seed {seed}, step {number}");
            assert_eq!(old.rows(), young.rows(), "seed {seed}, step {number}");
        }
    }
}
