use std::fs;
use std::path::Path;

use gradhive_core::random::{Purpose, Rng};
use gradhive_model::lookup::Deduplicator;
use gradhive_model::spec::{ModelSpec, TensorSpec};
use gradhive_model::values::Columns;
use gradhive_model::{Label, LabelKind, Schema, SparseFeature, Table};

use super::*;
use crate::{Export, ExportWriter, Manifest, Plugin};

const FILE: &str = "table-t-00000.safetensors";

fn row(id: u64) -> [f32; 2] {
    [(id % 1000) as f32, 1.0]
}

/// Each of the `parts` is a file, whose ids are of any partitions.
fn export(folder: &Path, parts: &[Vec<u64>]) -> Export {
    let tensor =
        TensorSpec { name: "w".into(), aliases: vec!["v".into()], shape: vec![3], optimizer: None };
    let table = Table::new("t", 2, ["f"]).with_optimizer("sgd".parse().unwrap());
    let mut writer = ExportWriter::new(folder.into()).unwrap();
    writer.add_dense(&[(&tensor, &[1.0, 2.0, 3.0])]).unwrap();
    for ids in parts {
        writer.add_rows(&table, ids.clone(), ids.iter().copied().flat_map(row).collect()).unwrap();
    }
    let (sparse, label) =
        (SparseFeature::new("f", "f", false), Label::new("y", LabelKind::Regression, vec![]));
    let model = Manifest {
        plugin: Plugin::default(),
        model_version: 1,
        epochs: 1,
        seed: 0,
        minibatch_size: 1,
        column_names: vec![],
        inputs: Schema::new(vec![], vec![sparse], label),
        spec: ModelSpec { tensors: vec![tensor], tables: vec![table], ..ModelSpec::default() },
    };
    writer.finish(model).unwrap();
    Export::open(folder).unwrap()
}

/// Checks that of the `wanted` ids, just those that are `stored` get their rows.
fn assert_reads(weights: &MappedWeights, model: &Manifest, stored: &[u64], wanted: Vec<u64>) {
    let columns = Columns { sparse: vec![wanted.into_iter().collect()], ..Columns::default() };
    let batch = columns.into_batch(model.inputs.clone().into());
    let lookup = Deduplicator::default().lookup(&batch, &model.spec.tables[0]).unwrap();
    let mut rows = vec![f32::NAN; 2 * lookup.ids.len()];
    let found = read_rows([weights], (0, &lookup), &mut rows);
    for ((&id, found), own) in lookup.ids.iter().zip(found).zip(rows.chunks(2)) {
        assert_eq!(
            (found, own),
            (stored.contains(&id), &if found { row(id) } else { [0.0; 2] }[..])
        );
    }
}

#[test]
fn rows_are_found_in_whichever_file_holds_them() {
    for seed in 0..20 {
        let (dir, mut rng) = (tempfile::tempdir().unwrap(), Rng::new(seed, Purpose::Row, &[]));
        let parts = Vec::from_iter(
            (0..=rng.below(3))
                .map(|_| Vec::from_iter((0..rng.below(400) >> rng.below(9)).map(|_| rng.bits()))),
        );
        let export = export(&dir.path().join("model"), &parts);
        let files = WeightFiles::of_export(&export, seed % 2 == 0, 2).unwrap();
        let (weights, stored) =
            (MappedWeights::new(files.layout().clone()).unwrap(), parts.concat());
        let wanted = stored.iter().copied().chain((0..50).map(|_| rng.bits())).collect();
        assert_reads(&weights, export.manifest(), &stored, wanted);
        let mut flat = [0.0; 5];
        weights.read_dense(&[1], &mut flat);
        assert_eq!(flat, [0.0, 1.0, 2.0, 3.0, 0.0]);
    }
}

#[test]
fn weights_outlive_their_folder_and_a_write_to_them_is_seen() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("model");
    let first = export(&folder, &[vec![5, 6]]);
    let [copied, in_place] =
        [true, false].map(|copies| WeightFiles::of_export(&first, copies, 1).unwrap());
    let file = fs::File::options().append(true).open(folder.join(FILE)).unwrap();
    export(&folder, &[vec![7]]);
    for files in [&copied, &in_place] {
        assert_reads(
            &MappedWeights::new(files.layout().clone()).unwrap(),
            first.manifest(),
            &[5, 6],
            vec![5, 6, 7],
        );
    }

    std::io::Write::write_all(&mut &file, b"more").unwrap();
    assert_eq!(copied.check_unchanged(), Ok(()));
    assert!(in_place.check_unchanged().unwrap_err().message.contains("was overwritten"));
    assert!(MappedWeights::new(in_place.layout().clone()).is_err());
}

#[test]
fn any_flipped_bit_is_caught_before_a_weight_is_read() {
    let dir = tempfile::tempdir().unwrap();
    let export = export(&dir.path().join("model"), &[vec![5, 6]]);
    let path = export.folder().join(FILE);
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut bytes = whole.clone();
        bytes[at] ^= 1 << (at % 8);
        fs::write(&path, bytes).unwrap();
        let error = WeightFiles::of_export(&export, at % 2 == 0, 1).unwrap_err();
        assert!(error.message.contains("is damaged"), "{error}");
    }
}

#[test]
fn layers_of_change_sets_read_as_the_latest_rows_however_they_are_merged() {
    let dir = tempfile::tempdir().unwrap();
    let model = export(&dir.path().join("model"), &[vec![1]]).manifest().clone();
    for seed in 0..20 {
        let mut rng = Rng::new(seed, Purpose::Row, &[]);
        let mut all = Vec::from_iter((0..600).map(|_| rng.bits()));
        all.sort_by_key(|&id| (gradhive_model::partition::partition_of(id), id.cast_signed()));
        let (mut expected, mut layers) = (std::collections::BTreeMap::new(), Vec::new());
        for version in 0..12 {
            let mut own = crate::TableChanges::default();
            for &id in &all {
                match rng.below(12) {
                    0 | 1 => {
                        own.ids.push(id);
                        own.rows.extend([row(id)[0], version as f32]);
                        expected.insert(id, [row(id)[0], version as f32]);
                    }
                    2 => own.removed.extend(expected.remove(&id).map(|_| id)),
                    _ => {}
                }
            }
            let dense = vec![version as f32; 3];
            let changes = [crate::ShardChanges { dense_start: 0, dense, tables: vec![own] }];
            layers.push(WeightFiles::of_changes(&changes, &model.spec, dir.path()).unwrap());
            if rng.below(3) == 0 {
                let start = rng.below(layers.len());
                let run = start..start + 1 + rng.below(layers.len() - start);
                let merged = WeightFiles::merged(&Vec::from_iter(&layers[run.clone()]), start == 0);
                layers.splice(run, [merged.unwrap()]);
            }

            let map = |own: &WeightFiles| MappedWeights::new(own.layout().clone()).unwrap();
            let maps = Vec::from_iter(layers.iter().map(map));
            let sparse = vec![all.iter().copied().collect()];
            let batch =
                Columns { sparse, ..Columns::default() }.into_batch(model.inputs.clone().into());
            let lookup = Deduplicator::default().lookup(&batch, &model.spec.tables[0]).unwrap();
            let (mut rows, mut dense) = (vec![f32::NAN; 2 * all.len()], [f32::NAN; 3]);
            let found = read_rows(&maps, (0, &lookup), &mut rows);
            for ((id, found), own) in lookup.ids.iter().zip(found).zip(rows.chunks(2)) {
                assert_eq!(
                    found.then_some(own),
                    expected.get(id).map(|row| &row[..]),
                    "seed {seed}"
                );
            }
            maps.last().unwrap().read_dense(&[0], &mut dense);
            assert_eq!(dense, [version as f32; 3]);
        }
    }
}
