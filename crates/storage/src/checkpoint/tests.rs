use std::fs;
use std::path::PathBuf;

use gradhive_core::{Generation, ServerId};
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
    let folder = store.begin(id).unwrap();
    let mut writer = ShardWriter::new(&store.location(id), ServerId(0)).unwrap();
    writer.add(Part::Dense { tensor: 0, range: 0..dense.len(), updates: 3 }, &[], dense).unwrap();
    let rows = Part::Rows { table: 0, partition: 7, rows: ids.len(), stride: 3 };
    writer.add(rows, ids, &rows_of(ids)).unwrap();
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
    Checkpoint::commit(&store.location(id), contents, vec![writer.finish().unwrap()]).unwrap();
    folder
}

type Numbers = (Vec<u64>, Vec<f32>);

fn read(folder: &Path) -> Result<Vec<Numbers>, Unusable> {
    let shard = Checkpoint::open(folder)?.shards().next().unwrap()?;
    shard.blocks().iter().map(|block| shard.read(block)).collect()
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

    store.clean(Generation(0), Some(Retention { latest: 1, best: None }), None).unwrap();
    assert!(
        store.list().unwrap().len() == 6
            && unfinished.iter().all(|path| path.try_exists().unwrap()),
        "a superseded master removes nothing"
    );
    let retention = Some(Retention { latest: 2, best: Some(2) });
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
    assert!(store.clean(Generation(1), Some(Retention { latest: 1, best: None }), None).is_err());
    assert!(folders.iter().all(|folder| folder.join("shard-00000.bin").try_exists().unwrap()));
}
