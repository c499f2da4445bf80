//! Decodes the blocks of Parquet files, by columns.
//!
//! A shuffle's blocks of 32 records are far smaller than a page, so a worker decodes small data once and
//! keeps it. Large data has large blocks, which it decodes as it needs them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use gradhive_core::Result;
use gradhive_model::Schema;

use crate::Dataset;
use crate::dataset::IndexedFile;
use crate::decode::{Decoded, Decoder};
use crate::format::Position;
use crate::format::parquet::Parquet;
use crate::source::unreadable;

/// Their values stay in the cache while one column after another is filled in.
const TILE_RECORDS: usize = 256;
/// Each is decoded into memory of its own, so more would only take more of that.
const MOST_FILES_AT_ONCE: usize = 8;

/// What a window takes from one file.
pub(crate) struct FileParts {
    /// Its number in the dataset.
    pub file: usize,
    pub parquet: Arc<Parquet>,
    /// Ascending, each with the records that are taken from it.
    pub blocks: Vec<(usize, Range<u64>)>,
}

/// Appends the `wanted` records to `out`, from the files that are `held`. It adds any that are not yet.
pub(crate) fn copy_held(
    (dataset, schema): (&Dataset, &Arc<Schema>),
    wanted: &[FileParts],
    held: &mut HashMap<usize, Decoded>,
    out: &mut Decoded,
) -> Result<()> {
    for &FileParts { file, ref parquet, ref blocks } in wanted {
        let all = match held.entry(file) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (indexed, mut all) = (&dataset.files[file], Decoded::new(schema));
                let whole =
                    Run::new((dataset, file), 0..indexed.bounds.len() - 1, 0..indexed.records);
                decode(parquet, (dataset, file), (schema, &[whole]), &mut all)?;
                entry.insert(all)
            }
        };
        for (block, part) in blocks {
            let first = *block as u64 * dataset.block_records;
            out.extend_from(
                schema,
                all,
                (first + part.start) as usize..(first + part.end) as usize,
            );
        }
    }
    Ok(())
}

/// Appends the `wanted` records to `out`, from the files themselves.
pub(crate) fn stream(
    (dataset, schema): (&Dataset, &Arc<Schema>),
    wanted: &[FileParts],
    out: &mut Decoded,
) -> Result<()> {
    let read = |&FileParts { file, ref parquet, ref blocks }: &FileParts, out: &mut Decoded| {
        let run = |(block, part): &(usize, Range<u64>)| {
            Run::new((dataset, file), *block..block + 1, part.clone())
        };
        decode(parquet, (dataset, file), (schema, &Vec::from_iter(blocks.iter().map(run))), out)
    };
    // Threads that wait for an object store need no cores.
    let at_once = match wanted.iter().any(|parts| parts.parquet.is_remote()) {
        true => MOST_FILES_AT_ONCE,
        false => {
            std::thread::available_parallelism().map_or(1, usize::from).min(MOST_FILES_AT_ONCE)
        }
    };
    for files in wanted.chunks(at_once) {
        std::thread::scope(|scope| {
            let apart = |parts| {
                let mut own = Decoded::new(schema);
                scope.spawn(move || read(parts, &mut own).map(|()| own))
            };
            let others = Vec::from_iter(files[1..].iter().map(apart));
            read(&files[0], out)?;
            others.into_iter().try_for_each(|thread| {
                let own = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                out.extend_from(schema, &own, 0..own.records());
                Result::<()>::Ok(())
            })
        })?;
    }
    Ok(())
}

/// Some of a dataset's records that follow one another in a file.
#[derive(Clone, Debug)]
struct Run {
    /// The file's rows that they are among. A bad row is none of them, nor is one on the other side of a split.
    rows: Range<u64>,
    /// Which they are, counted from the first of the dataset's records in those rows.
    records: Range<u64>,
}

impl Run {
    /// `records` of the `blocks` of a file.
    fn new((dataset, file): (&Dataset, usize), blocks: Range<usize>, records: Range<u64>) -> Self {
        let indexed = &dataset.files[file];
        let [start, end] = [blocks.start, blocks.end].map(|block| indexed.bounds[block].lines);
        if dataset.subset.is_none() && indexed.skipped.is_empty() {
            return Self {
                rows: start + records.start..start + records.end,
                records: 0..records.end - records.start,
            };
        }
        Self { rows: start..end, records }
    }
}

/// Appends the records of `runs`, which are in the file's order, to `out`. One call decodes each row
/// group's dictionaries once, so give it as many runs as there are.
fn decode(
    parquet: &Parquet,
    (dataset, file): (&Dataset, usize),
    (schema, runs): (&Arc<Schema>, &[Run]),
    out: &mut Decoded,
) -> Result<()> {
    let indexed @ IndexedFile { file: own, .. } = &dataset.files[file];
    let (mut decoder, (_, mut row)) =
        (Decoder::new(schema, own, dataset.is_unlabelled)?, own.parser()?);
    let mut filter = dataset.subset.as_ref().map(|subset| subset.filter(file, own)).transpose()?;
    let filter_column = filter.as_ref().and_then(|filter| filter.column());
    let wanted = out.records()
        + runs.iter().map(|run| (run.records.end - run.records.start) as usize).sum::<usize>();
    out.reserve(schema, wanted - out.records());
    let mut places = runs
        .iter()
        .flat_map(|run| run.rows.clone().map(move |lines| (run, Position { offset: 0, lines })));
    let (mut chosen, mut starts, mut seen) = (Vec::new(), Vec::new(), 0);
    let unreadable = |error| unreadable(&own.path, &error);

    for batch in parquet.batches(runs.iter().map(|run| run.rows.clone())).map_err(unreadable)? {
        let (batch, live_rows) = batch.map_err(unreadable)?;
        let batch = decoder.arrange((parquet.columns(), &batch), filter_column);
        chosen.clear();
        starts.clear();
        for (at, (run, start)) in live_rows.into_iter().zip(&mut places) {
            if start.lines == run.rows.start {
                seen = 0;
            }
            let is_own = match &mut filter {
                _ if indexed.skips(start) => false,
                Some(filter) => {
                    let cells = filter_column.map(|_| {
                        batch.fill(&mut row, at, start);
                        &row
                    });
                    filter.has(start.lines, cells).map_err(|why| own.malformed(start, why))?
                }
                None => true,
            };
            if is_own && run.records.contains(&seen) {
                chosen.push(at);
                starts.push(start);
            }
            seen += u64::from(is_own);
        }
        for (chosen, starts) in chosen.chunks(TILE_RECORDS).zip(starts.chunks(TILE_RECORDS)) {
            let decoded = decoder.decode_batch((&batch, chosen), &mut row, out);
            decoded.map_err(|(record, why)| own.malformed(starts[record], why))?;
        }
    }
    if out.records() != wanted {
        return Err(
            own.malformed(Position { offset: 0, lines: runs[0].rows.start }, "records are missing")
        );
    }
    Ok(())
}
