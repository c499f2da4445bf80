use std::fs;
use std::path::Path;

use gradhive_model::spec::TensorSpec;
use gradhive_model::{Label, Table};
use proptest::prelude::*;

use super::*;

fn write(folder: &Path, dense: &[f32], ids: &[u64]) -> gradhive_core::Result<()> {
    let tensor =
        TensorSpec { name: "w".into(), aliases: vec![], shape: vec![dense.len()], optimizer: None };
    let table = Table::new("t", 1, ["f"]).with_optimizer("sgd".parse().unwrap());
    let mut writer = ExportWriter::new(folder.into())?;
    writer.add_dense(&[(&tensor, dense)])?;
    writer.add_rows(&table, ids.to_vec(), ids.iter().map(|&id| id as f32).collect())?;
    writer.finish(Manifest {
        plugin: Plugin { model_def: "m".into(), ..Plugin::default() },
        model_version: 1,
        epochs: 1,
        seed: 0,
        minibatch_size: 1,
        column_names: vec![],
        inputs: Schema::new(vec![], vec![], Label::new("y", LabelKind::Regression, vec![])),
        spec: ModelSpec { tensors: vec![tensor], tables: vec![table], ..ModelSpec::default() },
    })
}

fn read(folder: &Path) -> gradhive_core::Result<(Vec<f32>, TablePart)> {
    let export = Export::open(folder)?;
    let dense = export.dense().next().unwrap()?.remove(0).1;
    Ok((dense, export.rows(0).next().unwrap()?))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_export_reads_back_sorted_and_any_flipped_bit_is_caught(
        dense in prop::collection::vec(-1e9f32..1e9, 0..20),
        ids in prop::collection::hash_set(any::<u64>(), 0..20),
        flipped in any::<prop::sample::Index>(),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let (folder, mut ids) = (dir.path().join("model"), Vec::from_iter(ids));
        write(&folder, &dense, &ids).unwrap();
        let (read_dense, part) = read(&folder).unwrap();
        ids.sort_by_key(|id| id.cast_signed());
        prop_assert_eq!(read_dense, dense);
        prop_assert_eq!(part.rows, ids.iter().map(|&id| id as f32).collect::<Vec<_>>());
        prop_assert_eq!(part.ids, ids);

        let file = folder.join("table-t-00000.safetensors");
        let mut bytes = fs::read(&file).unwrap();
        let bit = flipped.index(bytes.len() * 8);
        bytes[bit / 8] ^= 1 << (bit % 8);
        fs::write(&file, bytes).unwrap();
        prop_assert!(read(&folder).unwrap_err().message.contains("table-t-00000.safetensors is damaged"));
    }
}

#[test]
fn a_new_export_replaces_the_old_only_when_it_is_whole() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("model");
    write(&folder, &[1.0], &[]).unwrap();
    assert!(write(&folder, &[f32::NAN], &[]).unwrap_err().message.contains("NaN"));
    assert_eq!(read(&folder).unwrap().0, [1.0]);
    fs::write(folder.join("card.md"), "mine").unwrap();
    write(&folder, &[2.0], &[]).unwrap();
    assert!(folder.join("card.md").try_exists().unwrap());
    assert_eq!(read(&folder).unwrap().0, [2.0]);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn a_newer_format_is_refused_with_both_versions() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(MANIFEST), r#"{"format_version": 4}"#).unwrap();
    let message = Export::open(dir.path()).unwrap_err().message;
    assert!(message.contains("format version 4, but this gradhive reads 3"), "{message}");
}
