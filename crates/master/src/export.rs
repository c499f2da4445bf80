//! Moves a model between the servers and an export, one file at a time.
//!
//! Which file holds what depends only on the model, so any number of servers gives the same bytes.

use futures_util::{StreamExt, TryStreamExt, stream};
use gradhive_core::Result;
use gradhive_model::internal::{Inheritance, ModelSpec, PARTITIONS, Reshaping};
use gradhive_rpc::Servers;
use gradhive_storage::{Export, ExportWriter, Manifest};

use crate::cluster;
use crate::job::Job;

/// The master holds a little more than this in memory. A single dense tensor may be larger.
const FILE_BYTES: usize = 256 << 20;
/// Each is a copy of a partition, on its server and here.
const READS_AT_ONCE: usize = 4;

/// Writes the servers' model to the job's folder. They must be at a cut.
pub(crate) async fn save(job: &Job, servers: &Servers, manifest: Manifest) -> Result<()> {
    job.check_tenure()?;
    let (spec, mut writer) = (&manifest.spec, ExportWriter::new(&job.folder.model())?);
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
    let names = spec.tables.iter().map(|table| table.name.clone());
    job.update(|state| state.summary.table_rows = names.zip(row_counts.iter().copied()).collect());
    for (index, (table, rows)) in spec.tables.iter().zip(row_counts).enumerate() {
        let bytes = rows as usize * (size_of::<u64>() + table.width * size_of::<f32>());
        let files = bytes.div_ceil(FILE_BYTES).next_power_of_two().min(PARTITIONS);
        for first in (0..PARTITIONS).step_by(PARTITIONS / files) {
            let reads = (first..first + PARTITIONS / files)
                .map(|partition| servers.read_partition(index, partition));
            // With room for a partition that is fuller than its share.
            let room = rows as usize / files * 9 / 8;
            let (mut ids, mut values) =
                (Vec::with_capacity(room), Vec::with_capacity(room * table.width));
            let mut parts = stream::iter(reads).buffered(READS_AT_ONCE);
            while let Some(part) = parts.try_next().await? {
                ids.extend(part.ids);
                values.extend(part.values);
            }
            writer.add_rows(table, ids, values)?;
        }
    }
    writer.finish(manifest, || job.check_tenure())
}

/// Writes an export's weights to servers that were loaded with `spec`, as far as the two match.
pub(crate) async fn restore(
    servers: &Servers,
    export: &Export,
    (spec, reshapings): (&ModelSpec, &[Reshaping]),
) -> Result<()> {
    let saved = &export.manifest().spec;
    let (heirs, ranges) = (Inheritance::reshaped(saved, spec, reshapings), spec.tensor_ranges());
    for file in export.dense() {
        for (tensor, mut values) in file? {
            if let Some(reshaping) = Reshaping::find(reshapings, &saved.tensors[tensor]) {
                values = reshaping.apply(&values, reshaping.new_weight);
            }
            if let Some(heir) = heirs.tensors[tensor] {
                servers.write_dense(spec.dense_len(), ranges[heir.index].start, &values).await?;
            }
        }
    }
    for (table, heir) in heirs.tables.iter().enumerate() {
        let Some(heir) = heir else { continue };
        for part in export.rows(table) {
            let part = part?;
            servers
                .write_rows(heir.index, spec.tables[heir.index].width, &part.ids, &part.rows)
                .await?;
        }
    }
    Ok(())
}
