use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use gradhive_core::{Generation, ShardId};
use gradhive_model::spec::{ModelSpec, TensorSpec};
use gradhive_model::{Label, LabelKind, Schema, Table};
use proptest::prelude::*;

use super::*;
use crate::Plugin;

fn id(version: u64, serial: u64) -> CheckpointId {
    CheckpointId { version, generation: Generation(1), serial }
}

fn rows_of(ids: &[u64]) -> Vec<f32> {
    ids.iter().flat_map(|&id| [id as f32, 1.0, 2.0]).collect()
}

fn write(store: &CheckpointStore, id: CheckpointId, dense: &[f32], ids: &[u64]) -> PathBuf {
    write_link(store, (id, None), dense, (&[], ids, &rows_of(ids)))
}

fn write_link(
    store: &CheckpointStore,
    (id, parent): (CheckpointId, Option<CheckpointId>),
    dense: &[f32],
    (removed, ids, rows): (&[u64], &[u64], &[f32]),
) -> PathBuf {
    let folder = store.begin(id).unwrap();
    let mut writer = ShardWriter::new(&store.location(id), ShardId(0)).unwrap();
    writer.add(Part::Dense { tensor: 0, range: 0..dense.len(), updates: 3 }, &[], dense).unwrap();
    if !removed.is_empty() {
        let part = Part::Removed { table: 0, partition: 7, rows: removed.len(), candidates: false };
        writer.add(part, removed, &[]).unwrap();
    }
    writer
        .add(Part::Rows { table: 0, partition: 7, rows: ids.len(), stride: 3 }, ids, rows)
        .unwrap();
    let model = Manifest {
        plugin: Plugin { model_def: "m".into(), ..Plugin::default() },
        model_version: id.version,
        epochs: 1,
        seed: 0,
        minibatch_size: 1,
        column_names: vec![],
        inputs: Schema::new(vec![], vec![], Label::new("y", LabelKind::Regression, vec![])),
        spec: ModelSpec {
            tensors: vec![TensorSpec {
                name: "w".into(),
                aliases: vec![],
                shape: vec![dense.len()],
                optimizer: None,
            }],
            tables: vec![Table::new("t", 1, ["f"]).with_optimizer("sgd".parse().unwrap())],
            ..ModelSpec::default()
        },
    };
    let contents = Contents {
        model,
        applied: Applied::default(),
        prior_steps: 0,
        decisions: Decisions::default(),
    };
    let parent = parent.map(|own| Checkpoint::open(store.location(own)).unwrap());
    Checkpoint::commit(&store.location(id), (contents, vec![writer.finish().unwrap()]), parent)
        .unwrap();
    folder
}

type Numbers = (Vec<u64>, Vec<f32>);

fn read(folder: &Path) -> Result<Vec<Numbers>, Unusable> {
    let checkpoint = Checkpoint::open(folder)?;
    let blocks = checkpoint.blocks(0..8)?;
    (0..blocks.parts().count()).map(|number| blocks.read(number)).collect()
}

/// Checkpoints of these versions, each with one row. The first is whole, and each other builds on the last.
fn write_chain(store: &CheckpointStore, versions: std::ops::Range<u64>) {
    for version in versions.clone() {
        let parent = (version > versions.start).then(|| id(version - 1, 1));
        write_link(store, (id(version, 1), parent), &[1.0], (&[], &[version], &[0.0; 3]));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_checkpoint_reads_back_and_any_flipped_bit_or_lost_tail_is_caught(
        dense in prop::collection::vec(-1e9f32..1e9, 1..20),
        ids in prop::collection::vec(any::<u64>(), 0..20),
        harms in prop::collection::vec((any::<bool>(), any::<bool>(), any::<prop::sample::Index>()), 20),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let folder = write(&CheckpointStore::new(dir.path()), id(1, 1), &dense, &ids);
        prop_assert_eq!(read(&folder).unwrap(), [(vec![], dense), (ids.clone(), rows_of(&ids))]);

        for (in_manifest, truncates, place) in harms {
            let path = folder.join(if in_manifest { MANIFEST } else { "shard-00000.bin" });
            let whole = fs::read(&path).unwrap();
            // The manifest's last byte is a newline, which it can do without.
            let (mut harmed, bit) = (whole.clone(), place.index(8 * (whole.len() - 1)));
            if truncates { harmed.truncate(bit / 8) } else { harmed[bit / 8] ^= 1 << (bit % 8) }
            fs::write(&path, harmed).unwrap();
            prop_assert!(read(&folder).is_err(), "bit {bit} of {path:?}");
            fs::write(&path, whole).unwrap();
        }
    }

    #[test]
    fn each_link_of_a_chain_reads_as_a_map_that_had_the_same_changes(
        links in prop::collection::vec(
            (prop::collection::btree_set(0..12u64, 0..5), prop::collection::btree_set(0..12u64, 0..8)),
            1..6,
        ),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let (store, mut expected) = (CheckpointStore::new(dir.path()), BTreeMap::new());
        for (version, (removed, changed)) in (0..).zip(links) {
            let removed = Vec::from_iter(removed.into_iter().filter(|id| expected.remove(id).is_some()));
            let ids = Vec::from_iter(changed);
            let row = |id: u64| vec![id as f32, version as f32, 0.0];
            expected.extend(ids.iter().map(|&id| (id, row(id))));
            let rows = Vec::from_iter(ids.iter().flat_map(|&id| row(id)));
            let link = (id(version, 1), version.checked_sub(1).map(|last| id(last, 1)));
            let found = read(&write_link(&store, link, &[version as f32], (&removed, &ids, &rows))).unwrap();

            let [(_, dense), (ids, rows)] = &found[..] else { panic!("{found:?}") };
            prop_assert_eq!((dense, ids.len()), (&vec![version as f32], expected.len()));
            prop_assert_eq!(&BTreeMap::from_iter(ids.iter().copied().zip(rows.chunks(3).map(Vec::from))), &expected);
        }
    }
}

#[test]
fn a_newer_format_is_refused_and_not_taken_for_damage() {
    let dir = tempfile::tempdir().unwrap();
    let folder = write(&CheckpointStore::new(dir.path()), id(1, 1), &[1.0], &[]);
    fs::write(folder.join(MANIFEST), r#"{"format_version": 4, "other": []}"#).unwrap();
    let Err(Unusable::Refused(error)) = read(&folder) else { panic!("it must be refused") };
    assert!(error.message.contains("format version 4, but this gradhive reads 3"), "{error}");
}

#[test]
fn pruning_keeps_the_latest_the_best_and_whatever_is_not_ours() {
    let dir = tempfile::tempdir().unwrap();
    let store = CheckpointStore::new(dir.path());
    for (version, serial) in [(1, 1), (2, 2), (3, 3), (4, 4), (10, 5), (10, 6)] {
        write(&store, id(version, serial), &[1.0], &[]);
    }
    let unfinished = [store.begin(id(11, 7)).unwrap(), store.begin(id(12, 8)).unwrap()];
    let theirs = [store.path(id(1, 1)).join("notes.txt"), dir.path().join("step-1-copy")];
    theirs.iter().for_each(|path| fs::write(path, "mine").unwrap());

    store
        .clean(Generation(0), Some(Retention { latest: 1, ..Retention::default() }), None)
        .unwrap();
    assert!(
        store.list().unwrap().len() == 6
            && unfinished.iter().all(|path| path.try_exists().unwrap()),
        "a superseded master removes nothing"
    );
    let retention = Some(Retention { latest: 2, best: Some(2), pinned: vec![] });
    let kept = store.clean(Generation(1), retention, Some(id(12, 8)));
    assert_eq!(kept, store.list());
    assert_eq!(store.list().unwrap(), [id(2, 2), id(4, 4), id(10, 6)]);
    assert!(
        theirs.iter().all(|path| path.try_exists().unwrap())
            && !store.path(id(3, 3)).try_exists().unwrap()
    );
    assert_eq!(unfinished.map(|path| path.try_exists().unwrap()), [false, true]);
}

#[test]
fn nothing_is_removed_or_passed_over_while_a_manifest_cannot_be_looked_at() {
    let dir = tempfile::tempdir().unwrap();
    let store = CheckpointStore::new(dir.path());
    let folders = [1, 2].map(|version| write(&store, id(version, version), &[1.0], &[]));
    // Every look at a link to itself fails.
    fs::remove_file(folders[1].join(MANIFEST)).unwrap();
    std::os::unix::fs::symlink(MANIFEST, folders[1].join(MANIFEST)).unwrap();

    assert!(store.list().unwrap_err().message.contains("step-000000002-1-2/checkpoint.json"));
    assert!(store.latest_sound().is_err());
    assert!(store.clean(Generation(1), None, None).is_err());
    assert!(
        store
            .clean(Generation(1), Some(Retention { latest: 1, ..Retention::default() }), None)
            .is_err()
    );
    assert!(folders.iter().all(|folder| folder.join("shard-00000.bin").try_exists().unwrap()));
}

#[test]
fn pruning_keeps_every_link_that_is_needed_and_one_chain_that_shares_none_with_the_latest() {
    let dir = tempfile::tempdir().unwrap();
    let store = CheckpointStore::new(dir.path());
    [1..4, 4..6, 6..8, 8..12].into_iter().for_each(|versions| write_chain(&store, versions));
    // Its files are still needed, although it now looks like one that was never completed.
    fs::remove_file(store.path(id(9, 1)).join(MANIFEST)).unwrap();
    let prune = |latest, best| {
        let kept = store
            .clean(Generation(1), Some(Retention { latest, best, pinned: vec![] }), None)
            .unwrap();
        assert!(
            kept.iter().all(|&id| read(&store.path(id)).is_ok())
                && Ok(&kept) == store.list().as_ref()
        );
        Vec::from_iter(kept.into_iter().map(|id| id.version))
    };
    assert_eq!(prune(2, Some(2)), [1, 2, 6, 7, 8, 10, 11]);
    assert_eq!(prune(1, None), [8, 10, 11]);
}

#[test]
fn a_missing_or_damaged_link_is_named_and_one_that_is_set_aside_still_serves_the_next() {
    let dir = tempfile::tempdir().unwrap();
    let store = CheckpointStore::new(dir.path());
    write_chain(&store, 1..4);
    let (last, file) = (store.path(id(3, 1)), store.path(id(2, 1)).join("shard-00000.bin"));
    let flip = |at: usize| {
        let mut bytes = fs::read(&file).unwrap();
        bytes[at] ^= 1;
        fs::write(&file, bytes).unwrap();
    };
    // Only its dense weights, which no later link reads.
    flip(0);
    assert!(read(&store.path(id(2, 1))).is_err());
    store.set_aside(id(2, 1)).unwrap();
    store
        .clean(Generation(1), Some(Retention { latest: 1, ..Retention::default() }), None)
        .unwrap();
    std::os::unix::fs::symlink(&last, dir.path().join("latest")).unwrap();
    assert_eq!(read(&dir.path().join("latest")).unwrap()[1].0, [1, 3, 2]);

    let is_named = || {
        let Err(Unusable::Damaged(why)) = read(&last) else { return false };
        why.contains(&format!("{} is damaged", file.display())) && why.contains("`builds_on`")
    };
    flip(5);
    assert!(is_named());
    fs::remove_file(&file).unwrap();
    assert!(is_named());
    assert_eq!(store.latest_sound().unwrap().unwrap().folder(), store.path(id(1, 1)));
}
