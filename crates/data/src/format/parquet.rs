//! Parquet. Only the wanted columns are read, and of those only the wanted pages. In an object store it
//! takes a page index to find these.

use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema, TimeUnit};
use bytes::Bytes;
use gradhive_storage::store::{Reader, Stream};
use parquet::DecodeResult;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::arrow::push_decoder::ParquetPushDecoderBuilder;
use parquet::basic::Type;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataPushDecoder};
use parquet::file::reader::{ChunkReader, Length};

use super::DataFile;
use super::arrow::{self, Column};
use super::packed::{self, Records};
use crate::conventions::Rules;
use crate::source::{damage, guarded};
use crate::tables::{DeletedRows, DeltaFile, TablePart};
use crate::value::framed;

/// A column's dictionary has to be brought into the cache for each batch, so a batch is as long as these allow.
const BATCH_RECORDS: RangeInclusive<usize> = 256..=16_384;
const BATCH_BYTES: usize = 2 << 20;
/// Room for most.
const PAGE_HEADER_BYTES: usize = 512;
/// A row group up to this size is cheap to read whole.
const SMALL_GROUP_RECORDS: i64 = 1 << 16;

pub(super) fn recognizes(head: &[u8]) -> bool {
    head.starts_with(b"PAR1") || head.starts_with(b"PARE")
}

pub(crate) fn read_metadata(file: &Reader) -> io::Result<ArrowReaderMetadata> {
    let mut decoder = ParquetMetaDataPushDecoder::try_new(file.size())
        .map_err(damage)?
        .with_column_index_policy(PageIndexPolicy::Skip)
        .with_offset_index_policy(PageIndexPolicy::Optional);
    let metadata: Arc<ParquetMetaData> = loop {
        match decoder.try_decode().map_err(damage)? {
            DecodeResult::NeedsData(ranges) => {
                decoder.push_ranges(ranges.clone(), file.ranges(&ranges)?).map_err(damage)?
            }
            DecodeResult::Data(metadata) => break metadata.into(),
            DecodeResult::Finished => return Err(damage("it has no footer")),
        }
    };
    // Without the writer's Arrow schema, every file has the same few types.
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let plain = ArrowReaderMetadata::try_new(metadata.clone(), options).map_err(damage)?;
    // Spark's INT96 times run past the year 2262, where nanoseconds overflow.
    let stored = plain.parquet_schema().root_schema().get_fields();
    let widened = plain.schema().fields().iter().zip(stored).map(|(field, stored)| {
        let is_int96 = stored.is_primitive() && stored.get_physical_type() == Type::INT96;
        match field.data_type() {
            DataType::Timestamp(..) if is_int96 => Arc::new(
                Field::clone(field)
                    .with_data_type(DataType::Timestamp(TimeUnit::Microsecond, None)),
            ),
            _ => field.clone(),
        }
    });
    let schema = Schema::new(widened.collect::<Vec<_>>());
    if schema.fields() == plain.schema().fields() {
        return Ok(plain);
    }
    ArrowReaderMetadata::try_new(metadata, ArrowReaderOptions::new().with_schema(schema.into()))
        .map_err(damage)
}

/// The columns of the table that `file` is in, and how to find them in the file.
pub(super) fn columns_in_table(file: &DeltaFile) -> io::Result<(Vec<String>, TablePart)> {
    let own = Parquet::open(&file.path)?;
    let (names, stored_names) =
        file.columns.in_file(own.metadata.schema().fields(), &own.names())?;
    Ok((names, file.part.with_stored_names(stored_names)))
}

pub(crate) struct Parquet {
    file: Reader,
    metadata: ArrowReaderMetadata,
    columns: Arc<[Column]>,
    /// They are no records: records are numbered as if these were not in the file.
    deleted: Arc<DeletedRows>,
}

impl Parquet {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = Reader::open(path)?;
        let metadata = guarded(|| read_metadata(&file))?;
        let columns = arrow::columns(metadata.schema().fields()).into();
        Ok(Self { file, metadata, columns, deleted: Arc::default() })
    }

    /// Reads only the columns that `file` has kept, and in a table, only its live rows.
    pub(crate) fn of(file: &DataFile) -> io::Result<Self> {
        let mut whole = Self::open(&file.path)?;
        // A model from before format 3 learnt from the ticks, whatever their unit was.
        if file.conventions.rules == Rules::Current {
            whole.find_durations();
        }
        let find = |name: &String| match file.stored_name(name) {
            Some(stored) => whole.columns.iter().find(|column| column.name == stored).cloned(),
            None => Some(Column::absent(name)),
        };
        let columns = file.columns.iter().map(find).collect::<Option<_>>();
        let columns = columns.ok_or_else(|| damage("a column is gone"))?;
        Ok(Self { columns, deleted: file.deleted_rows()?.into(), ..whole })
    }

    /// Parquet has no type for a duration, so only the writer's Arrow schema gives its unit.
    fn find_durations(&mut self) {
        let metadata = self.metadata.metadata().clone();
        let written = guarded(|| {
            ArrowReaderMetadata::try_new(metadata, ArrowReaderOptions::new()).map_err(damage)
        });
        // An Arrow schema that this library can't use is no reason to refuse the file.
        let Ok(written) = written else { return };
        for column in Arc::make_mut(&mut self.columns) {
            let field = written.schema().field_with_name(&column.name);
            if let Ok(DataType::Duration(unit)) = field.map(Field::data_type) {
                column.duration_unit = Some(*unit);
            }
        }
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// Those that are read.
    pub(crate) fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// Whether it is in an object store.
    pub(crate) fn is_remote(&self) -> bool {
        self.file.etag().is_some()
    }

    /// Whether a short run of records costs little more than its share of the whole.
    pub(crate) fn seeks_cheaply(&self) -> bool {
        !self.is_remote()
            || self.metadata.metadata().row_groups().iter().all(|group| {
                group.num_rows() <= SMALL_GROUP_RECORDS
                    || group.columns().iter().all(|chunk| chunk.offset_index_offset().is_some())
            })
    }

    /// The row groups that have any of the ascending `ranges` of stored rows, and those rows within them.
    /// The ranges are cut off at the file's end.
    fn select(&self, ranges: &mut [Range<u64>]) -> io::Result<(Vec<usize>, RowSelection)> {
        let (mut groups, mut chosen, mut first, mut covered) = (Vec::new(), Vec::new(), 0, 0);
        for (number, group) in self.metadata.metadata().row_groups().iter().enumerate() {
            let (rows, before) = (u32::try_from(group.num_rows()).map_err(damage)?, chosen.len());
            let place =
                |row: u64| covered + (row.clamp(first, first + u64::from(rows)) - first) as usize;
            let parts = ranges.iter().map(|range| place(range.start)..place(range.end));
            chosen.extend(parts.filter(|part| !part.is_empty()));
            if chosen.len() > before {
                groups.push(number);
                covered += rows as usize;
            }
            first += u64::from(rows);
        }
        ranges.iter_mut().for_each(|range| range.end = range.end.min(first));
        Ok((groups, RowSelection::from_consecutive_ranges(chosen.into_iter(), covered)))
    }

    fn projection(&self) -> io::Result<ProjectionMask> {
        let mut leaves: Vec<usize> =
            self.columns.iter().flat_map(|column| column.leaves.clone()).collect();
        // Something is always read, so that a count of rows has data behind it.
        if leaves.is_empty() {
            let usable = arrow::columns(self.metadata.schema().fields())
                .iter()
                .find_map(|column| column.leaves.clone().next());
            leaves
                .extend(usable.map_or(0..self.metadata.parquet_schema().num_columns(), |leaf| {
                    leaf..leaf + 1
                }));
        }
        if leaves.is_empty() {
            return Err(damage("it has no columns"));
        }
        Ok(ProjectionMask::leaves(self.metadata.parquet_schema(), leaves))
    }

    fn batch_records(&self) -> usize {
        let groups = self.metadata.metadata().row_groups().iter();
        let row_bytes =
            groups.filter_map(|group| group.total_byte_size().checked_div(group.num_rows())).max();
        let row_bytes = usize::try_from(row_bytes.unwrap_or(0)).unwrap_or(0).max(1);
        (BATCH_BYTES / row_bytes).clamp(*BATCH_RECORDS.start(), *BATCH_RECORDS.end())
    }

    /// What gives each next batch of the chosen rows.
    fn reader(&self, (groups, rows): (Vec<usize>, RowSelection)) -> io::Result<NextBatch> {
        let (file, metadata, columns) =
            (self.file.clone(), self.metadata.clone(), self.projection()?);
        if !self.is_remote() {
            let builder =
                ParquetRecordBatchReaderBuilder::new_with_metadata(OnDisk(file), metadata);
            let builder =
                builder.with_projection(columns).with_row_groups(groups).with_row_selection(rows);
            let mut reader =
                builder.with_batch_size(self.batch_records()).build().map_err(damage)?;
            return Ok(Box::new(move || reader.next().transpose().map_err(damage)));
        }
        // This one asks for all of a row group's ranges at once, where the other would wait for each page.
        let builder = ParquetPushDecoderBuilder::new_with_metadata(metadata);
        let builder =
            builder.with_projection(columns).with_row_groups(groups).with_row_selection(rows);
        let mut decoder = builder.with_batch_size(self.batch_records()).build().map_err(damage)?;
        Ok(Box::new(move || {
            loop {
                match decoder.try_decode().map_err(damage)? {
                    DecodeResult::NeedsData(ranges) => decoder
                        .push_ranges(ranges.clone(), file.ranges(&ranges)?)
                        .map_err(damage)?,
                    DecodeResult::Data(batch) => return Ok(Some(batch)),
                    DecodeResult::Finished => return Ok(None),
                }
            }
        }))
    }

    /// The records in the ascending `ranges`, as far as there are any. Each batch comes with the places
    /// in it of the rows that aren't deleted.
    pub(crate) fn batches<R: Iterator<Item = Range<u64>>>(
        &self,
        ranges: R,
    ) -> io::Result<impl Iterator<Item = io::Result<(RecordBatch, Vec<usize>)>> + Send + use<R>>
    {
        let deleted = self.deleted.clone();
        let stored =
            |range: Range<u64>| deleted.stored_row(range.start)..deleted.stored_row(range.end);
        let mut ranges = Vec::from_iter(ranges.map(stored));
        let mut next_batch = guarded(|| self.reader(self.select(&mut ranges)?))?;
        let mut rows = ranges.into_iter().flatten().peekable();
        let mut next = move || {
            let miscounted = || damage("it has another number of rows than its footer says");
            let Some(batch) = guarded(&mut next_batch)? else {
                return if rows.peek().is_none() { Ok(None) } else { Err(miscounted()) };
            };
            let mut live = Vec::with_capacity(batch.num_rows());
            for at in 0..batch.num_rows() {
                if !deleted.contains(rows.next().ok_or_else(miscounted)?) {
                    live.push(at);
                }
            }
            Ok(Some((batch, live)))
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}

type NextBatch = Box<dyn FnMut() -> io::Result<Option<RecordBatch>> + Send>;

impl Records for Parquet {
    fn packed(&self, range: Range<u64>) -> io::Result<Box<dyn BufRead + Send>> {
        let (mut batches, columns) = (self.batches([range].into_iter())?, self.columns.clone());
        Ok(packed::stream(move |out| {
            let Some((batch, live)) = batches.next().transpose()? else { return Ok(false) };
            guarded(|| {
                let packers = Vec::from_iter(columns.iter().map(|column| column.packer(&batch)));
                for row in live {
                    framed(out, |out| {
                        packers.iter().for_each(|pack| framed(out, |out| pack(row, out)))
                    });
                }
                Ok(true)
            })
        }))
    }
}

/// A file whose pages are read as they are needed.
struct OnDisk(Reader);

impl Length for OnDisk {
    fn len(&self) -> u64 {
        self.0.size()
    }
}

impl ChunkReader for OnDisk {
    type T = BufReader<Stream>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        let mut stream = self.0.stream();
        stream.seek(SeekFrom::Start(start))?;
        Ok(BufReader::with_capacity(PAGE_HEADER_BYTES, stream))
    }

    fn get_bytes(&self, start: u64, len: usize) -> parquet::errors::Result<Bytes> {
        Ok(self.0.range(start..start.saturating_add(len as u64))?)
    }
}
