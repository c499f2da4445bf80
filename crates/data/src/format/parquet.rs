//! Parquet. Only the wanted columns are fetched, a row group at a time, and with a page index only the wanted pages.

use std::io::{self, BufRead};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, TimeUnit};
use gradhive_storage::store::Reader;
use parquet::DecodeResult;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, RowSelection};
use parquet::arrow::push_decoder::ParquetPushDecoderBuilder;
use parquet::basic::Type;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataPushDecoder};

use super::DataFile;
use super::arrow::{self, Column};
use super::packed::{self, Records};
use crate::conventions::Rules;
use crate::source::{damage, guarded};
use crate::tables::{DeletedRows, DeltaFile, TablePart};
use crate::value::framed;

const BATCH_RECORDS: usize = 512;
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

pub(super) struct Parquet {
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
    pub(super) fn of(file: &DataFile) -> io::Result<Self> {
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

    fn begin(&self, range: Range<u64>) -> io::Result<Box<dyn BufRead + Send>> {
        let range = self.deleted.stored_row(range.start)..self.deleted.stored_row(range.end);
        let (mut groups, mut before, mut skipped, mut covered) = (Vec::new(), 0u64, 0, 0);
        for (number, group) in self.metadata.metadata().row_groups().iter().enumerate() {
            let rows = u64::from(u32::try_from(group.num_rows()).map_err(damage)?);
            if before + rows <= range.start {
                skipped += rows;
            } else if before < range.end && rows > 0 {
                groups.push(number);
                covered += rows;
            }
            before += rows;
        }
        let wanted = (range.start.min(before) - skipped) as usize
            ..(range.end.min(before) - skipped) as usize;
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
        let mut builder = ParquetPushDecoderBuilder::new_with_metadata(self.metadata.clone())
            .with_projection(ProjectionMask::leaves(self.metadata.parquet_schema(), leaves))
            .with_row_groups(groups)
            .with_batch_size(BATCH_RECORDS);
        if wanted.len() as u64 != covered {
            builder = builder.with_row_selection(RowSelection::from_consecutive_ranges(
                [wanted.clone()].into_iter(),
                covered as usize,
            ));
        }
        let mut decoder = builder.build().map_err(damage)?;
        let (file, columns, mut left) = (self.file.clone(), self.columns.clone(), wanted.len());
        let (deleted, mut next) = (self.deleted.clone(), range.start);
        let mut more = move |out: &mut Vec<u8>| {
            match decoder.try_decode().map_err(damage)? {
                DecodeResult::NeedsData(ranges) => {
                    decoder.push_ranges(ranges.clone(), file.ranges(&ranges)?).map_err(damage)?
                }
                DecodeResult::Data(batch) if batch.num_rows() <= left => {
                    left -= batch.num_rows();
                    let packers: Vec<_> =
                        columns.iter().map(|column| column.packer(&batch)).collect();
                    let first = next;
                    next += batch.num_rows() as u64;
                    let is_live = |row: &usize| !deleted.contains(first + *row as u64);
                    for row in (0..batch.num_rows()).filter(is_live) {
                        framed(out, |out| {
                            packers.iter().for_each(|pack| framed(out, |out| pack(row, out)))
                        });
                    }
                }
                DecodeResult::Finished if left == 0 => return Ok(false),
                _ => return Err(damage("it has another number of rows than its footer says")),
            }
            Ok(true)
        };
        Ok(packed::stream(move |out| guarded(|| more(out))))
    }
}

impl Records for Parquet {
    fn packed(&self, range: Range<u64>) -> io::Result<Box<dyn BufRead + Send>> {
        guarded(|| self.begin(range))
    }

    fn seeks_cheaply(&self) -> bool {
        self.metadata.metadata().row_groups().iter().all(|group| {
            group.num_rows() <= SMALL_GROUP_RECORDS
                || group.columns().iter().all(|chunk| chunk.offset_index_offset().is_some())
        })
    }
}
