//! Reads any minibatch of a dataset.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io::BufRead;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use gradhive_core::{Error, ErrorKind, MinibatchId, Result};
use gradhive_model::{Batch, Schema};

use crate::blocks::{Access, OpenFiles, is_fetched};
use crate::columnar::{self, FileParts};
use crate::decode::{Decoded, Decoder};
use crate::format::parquet::Parquet;
use crate::format::{Format, Parsing, Row};
use crate::order::{WindowId, most_streamed_block_records};
use crate::{Dataset, RecordOrder};

const MAX_CACHED_PARSERS: usize = 256;
/// Of blocks that are slow to fetch.
const FETCHES_AT_ONCE: usize = 8;

/// One block in an epoch's sequence.
#[derive(Clone, Copy, Debug)]
struct Block {
    file: usize,
    number: usize,
    records: u64,
    /// Records before it in the sequence.
    start: u64,
}

struct Window {
    id: WindowId,
    decoded: Decoded,
    /// Its records, as they are shuffled.
    order: Vec<u32>,
}

/// Reads minibatches, keeping the last few windows decoded.
pub struct BatchReader {
    dataset: Arc<Dataset>,
    schema: Arc<Schema>,
    order: RecordOrder,
    /// An epoch and its blocks.
    sequence: Option<(u64, Vec<Block>)>,
    /// The least recently used first.
    windows: VecDeque<Window>,
    files: OpenFiles,
    parsers: HashMap<usize, (Parsing, Decoder)>,
    /// Blocks that were fetched together.
    fetched: [Vec<u8>; FETCHES_AT_ONCE],
    /// All the records of each Parquet file that has been touched, unless the data is streamed.
    held: HashMap<usize, Decoded>,
}

impl BatchReader {
    /// Reads nothing until asked.
    pub fn new(dataset: Arc<Dataset>, schema: Arc<Schema>, order: RecordOrder) -> Self {
        let can_hold = dataset.can_hold_parquet(most_streamed_block_records(&schema));
        Self {
            files: OpenFiles::new(can_hold && !dataset.is_streamed),
            held: HashMap::new(),
            dataset,
            schema,
            order,
            sequence: None,
            windows: VecDeque::new(),
            parsers: HashMap::new(),
            fetched: Default::default(),
        }
    }

    /// Reads minibatch `id`. The caller is going through `lanes` lanes in turn, so that many
    /// windows are kept.
    pub fn read(&mut self, id: MinibatchId, lanes: usize) -> Result<Batch> {
        let (window_id, part) = self.order.locate(id);
        let cached = self.windows.iter().position(|window| window.id == window_id);
        let window = match cached.and_then(|position| self.windows.remove(position)) {
            Some(window) => window,
            None => {
                // One more than the lanes, since a lane may lag its neighbour by a window.
                let surplus = self.windows.len().saturating_sub(lanes);
                let spent = self.windows.drain(..surplus).next().map(|window| window.decoded);
                self.load(window_id, spent.unwrap_or_else(|| Decoded::new(&self.schema)))?
            }
        };
        let batch = window.decoded.select(&self.schema, &window.order[part]);
        self.windows.push_back(window);
        Ok(batch)
    }

    /// The files and rows of minibatch `id`, in words, with at most `most` runs of rows named.
    /// Rows count from 1, after any header.
    pub fn describe(&mut self, id: MinibatchId, most: usize) -> String {
        let (window, part) = self.order.locate(id);
        let mut in_window: Vec<(usize, u64)> = Vec::new();
        for (block, part) in self.parts(window) {
            match self.row_numbers(block, part) {
                Ok(rows) => in_window.extend(rows.into_iter().map(|row| (block.file, row + 1))),
                Err(error) => return format!("rows that can't be named ({error})"),
            }
        }
        let chosen = &self.order.record_order(window, in_window.len())[part];
        let mut chosen: Vec<_> = chosen.iter().map(|&at| in_window[at as usize]).collect();
        chosen.sort_unstable();

        let mut runs = chosen.chunk_by(|a, b| (a.0, a.1 + 1) == *b);
        let mut named = BTreeMap::<usize, Vec<String>>::new();
        for run in runs.by_ref().take(most) {
            let ((file, first), (_, last)) = (run[0], run[run.len() - 1]);
            named.entry(file).or_default().push(if first == last {
                first.to_string()
            } else {
                format!("{first} to {last}")
            });
        }
        let files = named.iter().map(|(&file, runs)| {
            format!("rows {} of {}", runs.join(", "), self.dataset.files[file].file.path.display())
        });
        let rest = runs.flatten().count();
        files.chain((rest > 0).then(|| format!("and {rest} more"))).collect::<Vec<_>>().join(", ")
    }

    /// The numbers in their file of `part` of a block's records.
    fn row_numbers(&mut self, block: Block, part: Range<u64>) -> Result<Vec<u64>> {
        if self.dataset.subset.is_none() {
            let first = block.number as u64 * self.dataset.block_records;
            return Ok(part.map(|record| first + record).collect());
        }
        let mut rows = Vec::new();
        self.fetch(&[block])?;
        self.visit((&block, 0), part, |_, _, number| {
            rows.push(number);
            Ok(())
        })?;
        Ok(rows)
    }

    fn load(&mut self, id: WindowId, mut decoded: Decoded) -> Result<Window> {
        decoded.clear();
        let parts = self.parts(id);
        let sizes = Vec::from_iter(parts.iter().map(|(_, part)| (part.end - part.start) as u32));
        decoded.reserve(&self.schema, sizes.iter().sum::<u32>() as usize);
        let starts = self.decode(&parts, &mut decoded);
        // Afterwards, so that a change while they were being read is seen too.
        for file in parts.iter().map(|(block, _)| block.file).collect::<BTreeSet<_>>() {
            self.files.verify(&self.dataset, file)?;
        }
        let places = starts?.into_iter().zip(sizes).flat_map(|(start, size)| start..start + size);
        let (places, mut order) =
            (Vec::from_iter(places), self.order.record_order(id, decoded.records()));
        order.iter_mut().for_each(|record| *record = places[*record as usize]);
        Ok(Window { id, order, decoded })
    }

    /// Appends `parts` to `out` in whichever order is fastest, and says where each of them starts.
    fn decode(&mut self, parts: &[(Block, Range<u64>)], out: &mut Decoded) -> Result<Vec<u32>> {
        let (mut starts, mut by_row) = (vec![0; parts.len()], Vec::new());
        let mut by_file = BTreeMap::<usize, (Arc<Parquet>, Vec<usize>)>::new();
        for (number, (block, _)) in parts.iter().enumerate() {
            let is_parquet = self.dataset.files[block.file].file.format == Format::Parquet;
            match is_parquet.then(|| self.files.get(&self.dataset, block.file)).transpose()? {
                Some(Access::Parquet(file)) => {
                    by_file.entry(block.file).or_insert((file, Vec::new())).1.push(number)
                }
                _ => by_row.push(number),
            }
        }
        for numbers in by_row.chunks(FETCHES_AT_ONCE) {
            self.fetch(&Vec::from_iter(numbers.iter().map(|&number| parts[number].0)))?;
            for (slot, &number) in numbers.iter().enumerate() {
                let (block, part) = &parts[number];
                starts[number] = out.records() as u32;
                self.visit((block, slot), part.clone(), |decoder, row, _| {
                    decoder.decode(row, out)
                })?;
            }
        }
        let (mut wanted, mut end) = (Vec::new(), out.records() as u32);
        for (file, (parquet, mut numbers)) in by_file {
            numbers.sort_by_key(|&number| parts[number].0.number);
            let mut blocks = Vec::new();
            for number in numbers {
                let (block, part) = &parts[number];
                starts[number] = end;
                end += (part.end - part.start) as u32;
                blocks.push((block.number, part.clone()));
            }
            wanted.push(FileParts { file, parquet, blocks });
        }
        let data = (&*self.dataset, &self.schema);
        match self.dataset.is_streamed {
            true => columnar::stream(data, &wanted, out),
            false => columnar::copy_held(data, &wanted, &mut self.held, out),
        }
        .map_err(changed)?;
        Ok(starts)
    }

    /// The blocks that make a window, each with the records that are taken from it.
    fn parts(&mut self, id: WindowId) -> Vec<(Block, Range<u64>)> {
        let wanted = self.order.window_records(id);
        let blocks = match self.sequence.take() {
            Some((epoch, blocks)) if epoch == id.epoch => blocks,
            _ => self.blocks(id.epoch),
        };
        let first = blocks.partition_point(|block| block.start + block.records <= wanted.start);
        let touched = blocks[first..].iter().take_while(|block| block.start < wanted.end);
        let part = |block: &Block| {
            wanted.start.saturating_sub(block.start)..block.records.min(wanted.end - block.start)
        };
        let parts = touched.map(|block| (*block, part(block))).collect();
        self.sequence = Some((id.epoch, blocks));
        parts
    }

    fn blocks(&self, epoch: u64) -> Vec<Block> {
        let size = self.dataset.block_records;
        let mut in_files = Vec::new();
        for (file, indexed) in self.dataset.files.iter().enumerate() {
            for (number, before) in (0..indexed.records).step_by(size as usize).enumerate() {
                in_files.push(Block {
                    file,
                    number,
                    records: size.min(indexed.records - before),
                    start: 0,
                });
            }
        }
        let mut end = 0;
        let place = |position: u32| {
            let block = Block { start: end, ..in_files[position as usize] };
            end += block.records;
            block
        };
        self.order.block_order(epoch, in_files.len()).into_iter().map(place).collect()
    }

    fn fetch(&mut self, blocks: &[Block]) -> Result<()> {
        let (dataset, files) = (&*self.dataset, &mut self.files);
        std::thread::scope(|scope| {
            let mut slow = Vec::new();
            for (block, out) in blocks.iter().zip(&mut self.fetched) {
                if !is_fetched(&dataset.files[block.file], block.number) {
                    continue;
                }
                let access = files.get(dataset, block.file)?;
                let is_slow = access.is_slow();
                let mut fetch = move || access.fetch(&dataset.files[block.file], block.number, out);
                if is_slow { slow.push(scope.spawn(fetch)) } else { fetch()? }
            }
            slow.into_iter().try_for_each(|fetch| {
                fetch.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }

    /// Gives `part` of the records of a block to `take`, each with its file's decoder. In one side of a
    /// split, the number is the row's in its file. A small block was fetched into `slot`.
    fn visit(
        &mut self,
        (block, slot): (&Block, usize),
        part: Range<u64>,
        mut take: impl FnMut(&mut Decoder, &Row, u64) -> Result<(), String>,
    ) -> Result<()> {
        let indexed = &self.dataset.files[block.file];
        let (file, start) = (&indexed.file, indexed.bounds[block.number]);
        if self.parsers.len() > MAX_CACHED_PARSERS {
            self.parsers.clear();
        }
        let (parser, decoder) = match self.parsers.entry(block.file) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((
                file.parser()?,
                Decoder::new(&self.schema, file, self.dataset.is_unlabelled)?,
            )),
        };
        let subset = self.dataset.subset.as_ref();
        let mut filter = subset.map(|subset| subset.filter(block.file, file)).transpose()?;
        let (mut seen, mut next) = (0, indexed.first_rows.get(block.number).copied().unwrap_or(0));
        let visit = |at, row: Result<&Row, String>| {
            let number = next;
            next += 1;
            let is_own = match &mut filter {
                _ if indexed.skips(at) => Ok(false),
                Some(filter) => filter.has(number, row.as_ref().ok().copied()),
                None => Ok(true),
            };
            if is_own != Ok(false) {
                let taken = is_own.and(row).and_then(|row| {
                    if seen < part.start { Ok(()) } else { take(decoder, row, number) }
                });
                taken.map_err(|why| file.malformed(at, why))?;
                seen += 1;
            }
            Ok(if seen < part.end { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        };
        let mut bytes: Box<dyn BufRead> = match is_fetched(indexed, block.number) {
            true => Box::new(self.fetched[slot].as_slice()),
            false => {
                Box::new(self.files.get(&self.dataset, block.file)?.stream(indexed, block.number)?)
            }
        };
        file.parse(parser, (&mut *bytes, start), visit).map_err(changed)?;
        if seen < part.end {
            return Err(changed(file.malformed(start, "records are missing")));
        }
        Ok(())
    }
}

/// The master checked every row, so only a change to the file can make one fail.
fn changed(error: Error) -> Error {
    match error.kind {
        ErrorKind::Input => error.within("the data changed after the job indexed it"),
        _ => error,
    }
}
