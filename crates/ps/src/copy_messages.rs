//! The messages in which a part of a shard, with its optimizer state, goes to a new copy: on another
//! server, or in an all-reduce job on another worker.

use std::ops::Range;

use gradhive_model::floats::Floats;
use gradhive_params::{ChangeSet, DensePiece, PartitionChanges, USAGE_VALUES};
use gradhive_rpc::proto::copy_response::Rows;
use gradhive_rpc::proto::{Chunk, CopyResponse};
use gradhive_rpc::{CHUNK_BYTES, Payload};
use tonic::Status;

use crate::refusal::{Refusal, require};
use crate::shard::Shard;

/// Those that have a part in `range` of the flat vector.
pub(crate) fn dense_pieces(shard: &Shard, range: &Range<usize>) -> Vec<DensePiece> {
    if range.is_empty() {
        return Vec::new();
    }
    let (tensors, mut pieces) = (shard.config().spec.tensor_ranges(), shard.dense().snapshot());
    pieces.retain(|piece| {
        let start = tensors[piece.tensor].start;
        start + piece.range.start < range.end && range.start < start + piece.range.end
    });
    pieces
}

pub(crate) fn dense_message(
    DensePiece { tensor, range, updates, cell }: DensePiece,
) -> CopyResponse {
    CopyResponse {
        tensor: tensor as u32,
        start: range.start as u64,
        end: range.end as u64,
        updates,
        chunk: Some(Chunk::of_values(Floats::new(cell.to_vec()))),
        ..Default::default()
    }
}

/// Each has about a chunk's worth, in whole rows.
pub(crate) fn row_messages(
    (table, partition): (usize, usize),
    changes: PartitionChanges,
) -> Vec<CopyResponse> {
    let (table, partition, mut messages) = (table as u32, partition as u32, Vec::new());
    for (candidates, set) in [(false, changes.rows), (true, changes.candidates)] {
        let mut add = |removed, chunk| {
            let rows = Some(Rows { table, partition, candidates, removed });
            messages.push(CopyResponse { rows, chunk: Some(chunk), ..Default::default() });
        };
        for ids in set.removed.chunks(CHUNK_BYTES / size_of::<u64>()) {
            add(true, Chunk::of_ids(ids.to_vec()));
        }
        let (stride, values) = (set.rows.len() / set.ids.len().max(1), Floats::new(set.rows));
        let each = (CHUNK_BYTES / size_of::<f32>() / stride.max(1)).max(1);
        for (start, ids) in (0..).step_by(each * stride.max(1)).zip(set.ids.chunks(each)) {
            let rows = Chunk::of_values(values.part(start..start + ids.len() * stride));
            add(false, Chunk { ids: Chunk::of_ids(ids.to_vec()).ids, ..rows });
        }
    }
    messages
}

/// Puts what `message` has in `shard`, and says how many rows of each table that was.
pub(crate) fn receive(shard: &Shard, message: CopyResponse) -> Result<Vec<u32>, Status> {
    let CopyResponse { tensor, start, end, updates, chunk, rows, .. } = message;
    let (mut payload, mut counts) = (Payload::default(), vec![0; shard.tables().len()]);
    let Some(chunk) = chunk else { return Ok(counts) };
    payload.add(&chunk)?;
    match rows {
        Some(rows) => {
            let count = payload.ids.len() as u32;
            receive_rows(shard, rows, payload)?;
            counts[rows.table as usize] = count;
        }
        None => {
            let (range, cell) = (start as usize..end as usize, payload.values.into());
            receive_dense(shard, &DensePiece { tensor: tensor as usize, range, updates, cell })?;
        }
    }
    Ok(counts)
}

fn receive_dense(shard: &Shard, piece: &DensePiece) -> Result<(), Refusal> {
    let DensePiece { tensor, range, cell, .. } = piece;
    let fits = shard.config().spec.tensors.get(*tensor).is_some_and(|own| {
        let slots = 1 + own.optimizer.as_ref().map_or(0, |optimizer| optimizer.state_slots());
        !range.is_empty() && range.end <= own.values() && cell.len() == slots * range.len()
    });
    require(fits, "a piece of the copy fits no tensor")?;
    shard.dense().restore(piece);
    Ok(())
}

fn receive_rows(
    shard: &Shard,
    rows: Rows,
    Payload { ids, values }: Payload,
) -> Result<(), Refusal> {
    let (table, partition) = (shard.table(rows.table as usize)?, rows.partition as usize);
    let stride = if rows.candidates { USAGE_VALUES } else { table.stride() };
    require(
        shard.config().range.partitions.contains(&partition)
            && (rows.removed || values.len() == ids.len() * stride),
        "rows of the copy don't fit the shard",
    )?;
    let mut changes = PartitionChanges::default();
    *(if rows.candidates { &mut changes.candidates } else { &mut changes.rows }) =
        match rows.removed {
            true => ChangeSet { removed: ids, ..ChangeSet::default() },
            false => ChangeSet { removed: Vec::new(), ids, rows: values },
        };
    table.apply_changes(partition, &changes);
    Ok(())
}
