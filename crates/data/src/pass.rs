//! Reads every record once, on all cores, and builds the index.
//!
//! Files are read side by side. Within one, a thread finds where records end, others parse the runs
//! that it cuts, and their results are joined in order.

use std::io::{self, BufRead, Read};
use std::ops::ControlFlow;

use gradhive_core::{Error, Result};
use rayon::prelude::*;

use crate::Dataset;
use crate::dataset::{FileIndex, Skipped};
use crate::format::{DataFile, Fault, Parsing, Position, Row};
use crate::stamp::Stamp;
use crate::subset::{Filter, Subset};

const RUN_RECORDS: usize = 2048;
/// Also bounds the numbers that a run of compressed images unpacks to.
const RUN_BYTES: usize = 1 << 20;
const RUN_VALUES: usize = 1 << 22;
/// More would only hold more row groups in memory.
const MAX_THREADS: usize = 16;

/// What a pass does with rows.
pub(crate) trait Visitor: Sync {
    /// Of a run of rows.
    type Part: Send;
    /// Of a file.
    type Total: Send;

    /// Numbers that a part keeps for each row.
    fn row_values(&self) -> usize;
    fn part(&self, file: &DataFile) -> Result<Self::Part>;
    /// Fails with what is wrong with the row.
    fn visit(&self, part: &mut Self::Part, row: &Row) -> Result<(), String>;
    /// Sees a row that is on the other side of a split.
    fn pass_over(&self, _part: &mut Self::Part, _row: &Row) {}
    fn total(&self) -> Self::Total;
    /// Adds the next part of file number `file`, whose sound rows begin at `starts`.
    fn add(
        &self,
        total: &mut Self::Total,
        part: Self::Part,
        place: (usize, &[Position]),
    ) -> Result<(), (Position, String)>;
    fn merge(&self, total: &mut Self::Total, later: Self::Total);
}

/// The malformed records that a job may skip, and those that it has.
#[derive(Clone, Debug)]
pub struct BadRecords {
    allowed: usize,
    /// Whether `--max-bad-records` applies to the data.
    is_skippable: bool,
    /// Each with its file and line.
    pub found: Vec<Error>,
}

impl BadRecords {
    /// For `--max-bad-records`.
    pub fn new(allowed: u32) -> Self {
        Self { allowed: allowed as usize, is_skippable: true, found: Vec::new() }
    }

    /// For a file that must be whole.
    pub(crate) fn strict() -> Self {
        Self { is_skippable: false, ..Self::new(0) }
    }

    /// Lines that name the first few, and give their number. `rest` says where any others are named.
    pub fn describe(&self, rest: &str) -> Vec<String> {
        const MOST: usize = 10;
        let (found, number) =
            (&self.found, gradhive_core::count(self.found.len() as u64, "bad record"));
        let rest = if found.len() > MOST { format!("; {rest}") } else { String::new() };
        let total = (!found.is_empty()).then(|| format!("warning: skipped {number}{rest}"));
        found.iter().take(MOST).map(|record| format!("skipped {record}")).chain(total).collect()
    }

    pub(crate) fn room(&self) -> u64 {
        (self.allowed - self.found.len()) as u64
    }

    fn add(&mut self, mut error: Error) -> Result<()> {
        if self.room() > 0 {
            self.found.push(error);
            return Ok(());
        }
        error.message += &match self.found.first() {
            _ if !self.is_skippable => String::new(),
            None => ". --max-bad-records N skips such records".to_owned(),
            Some(first) => format!(
                ". That is more than --max-bad-records {}; the first was {first}",
                self.allowed
            ),
        };
        Err(error)
    }
}

pub(crate) fn run<V: Visitor>(
    files: &[DataFile],
    mut dataset: Dataset,
    visitor: &V,
    bad: &mut BadRecords,
) -> Result<(Dataset, V::Total)> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    let (pool, mut total) =
        (pool.map_err(|e| Error::failed(format!("can't start threads: {e}")))?, visitor.total());
    for wave in
        (0..files.len()).step_by(threads).map(|first| first..files.len().min(first + threads))
    {
        let (block_records, room) = (dataset.block_records, bad.room());
        let subset = dataset.subset.clone();
        let read = |number: usize| {
            let file = &files[number];
            let mut pass = FilePass {
                number,
                file,
                visitor,
                subset: subset.as_ref(),
                rows: 0,
                index: FileIndex::new(block_records),
                total: visitor.total(),
                bad: Vec::new(),
            };
            // Before, so that a change while it is read is seen later.
            let outcome = Stamp::all_of(file).and_then(|stamps| {
                pass.read(2 * threads.div_ceil(wave.len()), room).map(|end| (stamps, end))
            });
            (pass, outcome)
        };
        for (pass, outcome) in
            pool.install(|| wave.clone().into_par_iter().map(read).collect::<Vec<_>>())
        {
            let skipped = pass.bad.iter().map(|(skipped, _)| *skipped).collect();
            for (Skipped { lines, .. }, why) in pass.bad {
                bad.add(pass.file.malformed(Position { offset: 0, lines }, why))?;
            }
            let (stamps, end) = outcome?;
            dataset.add_file(pass.file, stamps, (pass.index, end), skipped);
            visitor.merge(&mut total, pass.total);
        }
    }
    Ok((dataset, total))
}

/// Whole records.
struct Run {
    bytes: Vec<u8>,
    start: Position,
}

struct Parsed<P> {
    part: P,
    starts: Vec<Position>,
    /// In one side of a split, the number of each of those rows in the file.
    rows: Vec<u64>,
    /// Counted within the run.
    bad: Vec<(Skipped, String)>,
}

struct FilePass<'a, V: Visitor> {
    number: usize,
    file: &'a DataFile,
    visitor: &'a V,
    subset: Option<&'a Subset>,
    /// Rows so far, on either side. They are counted only if there is a `subset`.
    rows: u64,
    index: FileIndex,
    total: V::Total,
    bad: Vec<(Skipped, String)>,
}

impl<V: Visitor> FilePass<'_, V> {
    /// Returns where the file ends. Gives up early once it has more bad records than there is `room` for.
    fn read(&mut self, runs_at_once: usize, room: u64) -> Result<Position> {
        let (file, visitor) = (self.file, self.visitor);
        // A missing column is an error even in a file with no rows.
        visitor.part(file)?;
        let most = RUN_RECORDS.min(RUN_VALUES / visitor.row_values().max(1)).max(1);
        let mut cutter = Cutter {
            input: Recorder { inner: file.body()?, bytes: Vec::new() },
            parser: file.parser()?,
            at: file.start,
            ending: None,
        };
        let mut runs: Vec<Run> = Vec::new();
        loop {
            let filters = self.filters(&runs)?;
            let parse_run = |(run, filter)| parse(file, visitor, run, filter);
            let (parsed, next) = rayon::join(
                || runs.par_iter().zip(filters).map(parse_run).collect::<Vec<_>>(),
                || std::iter::from_fn(|| cutter.next(file, most)).take(runs_at_once).collect(),
            );
            for parsed in parsed {
                let Parsed { part, starts, rows, bad } = parsed?;
                let before = self.index.records;
                self.bad.extend(
                    bad.into_iter()
                        .map(|(own, why)| (Skipped { after: before + own.after, ..own }, why)),
                );
                if self.bad.len() as u64 > room {
                    return Ok(cutter.at);
                }
                for (record, &start) in starts.iter().enumerate() {
                    self.index.add_record(start, rows.get(record).copied());
                }
                visitor
                    .add(&mut self.total, part, (self.number, &starts))
                    .map_err(|(at, why)| file.malformed(at, why))?;
            }
            runs = next;
            if runs.is_empty() {
                return cutter.ending.unwrap_or(Ok(())).map(|()| cutter.at);
            }
        }
    }

    /// For each of the next `runs`, if the data is split: its filter, and the number of its first row.
    fn filters(&mut self, runs: &[Run]) -> Result<Vec<Option<(Filter, u64)>>> {
        let Some(subset) = self.subset else { return Ok(runs.iter().map(|_| None).collect()) };
        let file = self.file;
        let counts: Vec<_> = runs.par_iter().map(|run| count_rows(file, run)).collect();
        let filter = |count: Result<u64>| {
            let first = self.rows;
            self.rows += count?;
            Ok(Some((subset.filter(self.number, file)?, first)))
        };
        counts.into_iter().map(filter).collect()
    }
}

/// Blank lines and repeated headers are no rows, so only parsing can count them.
fn count_rows(file: &DataFile, run: &Run) -> Result<u64> {
    let mut count = 0;
    file.parse(&mut file.parser()?, (&mut run.bytes.as_slice(), run.start), |_, _| {
        count += 1;
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(count)
}

fn parse<V: Visitor>(
    file: &DataFile,
    visitor: &V,
    run: &Run,
    filter: Option<(Filter, u64)>,
) -> Result<Parsed<V::Part>> {
    file.check_utf8(&run.bytes, run.start)?;
    let (starts, rows, bad) = Default::default();
    let mut parsed = Parsed { part: visitor.part(file)?, starts, rows, bad };
    let mut filter = filter.map(|(filter, first)| (filter, first..));
    file.parse(&mut file.parser()?, (&mut run.bytes.as_slice(), run.start), |at, row| {
        let (mut number, mut is_own) = (None, Ok(true));
        if let Some((filter, numbers)) = &mut filter {
            number = numbers.next();
            is_own = filter.has(number.unwrap_or_default(), row.as_ref().ok().copied());
        }
        if is_own == Ok(false) {
            row.into_iter().for_each(|row| visitor.pass_over(&mut parsed.part, row));
            return Ok(ControlFlow::Continue(()));
        }
        match is_own.and(row).and_then(|row| visitor.visit(&mut parsed.part, row)) {
            Ok(()) => {
                parsed.starts.push(at);
                parsed.rows.extend(number);
            }
            Err(why) => parsed
                .bad
                .push((Skipped { lines: at.lines, after: parsed.starts.len() as u64 }, why)),
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(parsed)
}

/// Cuts a file into runs.
struct Cutter {
    input: Recorder,
    parser: Parsing,
    at: Position,
    /// An error waits for the runs before it, which may hold an earlier one.
    ending: Option<Result<()>>,
}

impl Cutter {
    fn next(&mut self, file: &DataFile, most_records: usize) -> Option<Run> {
        let (start, (parser, row), mut whole) = (self.at, &mut self.parser, 0);
        for _ in 0..most_records {
            if self.ending.is_some() || whole >= RUN_BYTES {
                break;
            }
            match parser.skip(&mut self.input, &mut self.at, row) {
                Ok(true) | Err(Fault::Malformed(_)) => whole = self.input.bytes.len(),
                Ok(false) => self.ending = Some(Ok(())),
                Err(fault) => self.ending = Some(Err(file.explain(row.start, fault))),
            }
        }
        let mut bytes = std::mem::replace(&mut self.input.bytes, Vec::with_capacity(whole));
        bytes.truncate(whole);
        (whole > 0).then_some(Run { bytes, start })
    }
}

/// Keeps what is consumed.
struct Recorder {
    inner: Box<dyn BufRead + Send>,
    bytes: Vec<u8>,
}

impl BufRead for Recorder {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.inner.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        // What is consumed is in the buffer, so this reads nothing.
        if let Some(Ok(buffer)) = (count > 0).then(|| self.inner.fill_buf()) {
            self.bytes.extend_from_slice(&buffer[..count]);
        }
        self.inner.consume(count);
    }
}

impl Read for Recorder {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.inner.read(out).inspect(|&count| self.bytes.extend_from_slice(&out[..count]))
    }
}
