//! Moves a model between the servers and an export, one file at a time.
//!
//! Which file holds what depends only on the model, so any number of servers gives the same bytes.

use std::path::Path;

use gradhive_core::{Error, Result, quoted};
use gradhive_model::internal::{ModelSpec, PARTITIONS};
use gradhive_rpc::{Payload, Servers};
use gradhive_storage::{Export, ExportWriter, Manifest};

use crate::cluster;

/// The master holds a few times this in memory. A single dense tensor may be larger.
const FILE_BYTES: usize = 256 << 20;

/// Writes the servers' model to `folder`. They must be at a cut.
pub(crate) async fn save(servers: &Servers, manifest: Manifest, folder: &Path) -> Result<()> {
    let (spec, mut writer) = (&manifest.spec, ExportWriter::new(folder)?);
    let tensors: Vec<_> = spec.tensors.iter().zip(spec.tensor_ranges()).collect();
    let mut rest = tensors.as_slice();
    while let Some((_, first)) = rest.first() {
        let fitting = rest.partition_point(|(_, range)| {
            (range.end - first.start) * size_of::<f32>() <= FILE_BYTES
        });
        let (group, later) = rest.split_at(fitting.max(1));
        let values =
            servers.read_dense(spec.dense_len(), first.start..group[group.len() - 1].1.end).await?;
        let parts = group
            .iter()
            .map(|(tensor, range)| (*tensor, &values[range.start - first.start..][..range.len()]));
        writer.add_dense(&parts.collect::<Vec<_>>())?;
        rest = later;
    }

    let row_counts = cluster::observe(servers, 0).await?.rows;
    for (index, (table, rows)) in spec.tables.iter().zip(row_counts).enumerate() {
        let bytes = rows as usize * (size_of::<u64>() + table.width * size_of::<f32>());
        let files = bytes.div_ceil(FILE_BYTES).next_power_of_two().min(PARTITIONS);
        for first in (0..PARTITIONS).step_by(PARTITIONS / files) {
            let reads = (first..first + PARTITIONS / files)
                .map(|partition| servers.read_partition(index, partition));
            let mut file = Payload::default();
            for part in futures_util::future::try_join_all(reads).await? {
                file.ids.extend(part.ids);
                file.values.extend(part.values);
            }
            writer.add_rows(table, &file.ids, &file.values)?;
        }
    }
    writer.finish(manifest)
}

/// Writes an export's weights to servers that were loaded with `spec`.
pub(crate) async fn restore(servers: &Servers, export: &Export, spec: &ModelSpec) -> Result<()> {
    check_same_layout(&export.manifest().spec, spec)?;
    let ranges = spec.tensor_ranges();
    for file in export.dense() {
        for (tensor, values) in file? {
            servers.write_dense(spec.dense_len(), ranges[tensor].start, &values).await?;
        }
    }
    for (index, table) in spec.tables.iter().enumerate() {
        for part in export.rows(index) {
            let part = part?;
            servers.write_rows(index, table.width, &part.ids, &part.rows).await?;
        }
    }
    Ok(())
}

fn check_same_layout(saved: &ModelSpec, built: &ModelSpec) -> Result<()> {
    let layout = |spec: &ModelSpec| -> Vec<String> {
        let tensors = spec
            .tensors
            .iter()
            .map(|t| format!("tensor {} of shape {:?}", quoted(&t.name), t.shape));
        tensors
            .chain(
                spec.tables
                    .iter()
                    .map(|t| format!("table {} of width {}", quoted(&t.name), t.width)),
            )
            .collect()
    };
    let (saved, built) = (layout(saved), layout(built));
    let Some(at) = (0..saved.len().max(built.len())).find(|&at| saved.get(at) != built.get(at))
    else {
        return Ok(());
    };
    let [saved, built] =
        [&saved, &built].map(|side| side.get(at).map_or("nothing", String::as_str));
    Err(Error::input(format!(
        "the export has {saved} where the model has {built}; give the --model-zoo that trained it"
    )))
}
