//! Kept columns that go from Parquet to Parquet as Arrow arrays, so that they keep their types and
//! values exactly. Rows of cells can't do that, since they hold only what a model can use.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_schema::{DataType, Field, FieldRef, Fields};
use gradhive_core::Result;
use gradhive_storage::store::Reader;
use parquet::DecodeResult;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, RowSelection};
use parquet::arrow::push_decoder::{ParquetPushDecoder, ParquetPushDecoderBuilder};
use parquet::arrow::{ARROW_SCHEMA_META_KEY, PARQUET_FIELD_ID_META_KEY, ProjectionMask};

use super::sink::BATCH_ROWS;
use crate::format::parquet::read_metadata;
use crate::format::{DataFile, Format, position_of};
use crate::source::{damage, guarded, unreadable};

/// The fields that lead to a column in one file, the outermost first. Empty if the file has only
/// nulls for it.
type Route = Vec<FieldRef>;

/// Reads those columns, through all files in turn.
#[derive(Default)]
pub(super) struct Arrays {
    /// Each with its place among the output's columns, in that order.
    pub fields: Vec<(usize, Field)>,
    /// Those not yet begun, each with a route for every field.
    waiting: VecDeque<(DataFile, Vec<Route>)>,
    current: Option<OpenFile>,
    /// Rows that have been read and not yet taken.
    held: Vec<ArrayRef>,
}

/// With the types that its writer recorded, such as time zones, which training has no use for.
fn open(file: &DataFile) -> io::Result<(Reader, ArrowReaderMetadata)> {
    let reader = Reader::open(&file.path)?;
    let metadata = guarded(|| {
        let plain = read_metadata(&reader)?;
        let pairs = plain.metadata().file_metadata().key_value_metadata();
        if !pairs.into_iter().flatten().any(|pair| pair.key == ARROW_SCHEMA_META_KEY) {
            return Ok(plain);
        }
        // Parquet's own types serve if the writer's are of a later Arrow.
        let own = ArrowReaderMetadata::try_new(plain.metadata().clone(), ArrowReaderOptions::new());
        Ok(own.unwrap_or(plain))
    })?;
    Ok((reader, metadata))
}

/// The route to the field called `name`, which may be `outer.inner`.
fn find(fields: &Fields, name: &str) -> Option<Route> {
    fields.iter().find_map(|field| {
        let own = field.name().trim();
        match field.data_type() {
            _ if own == name => Some(vec![field.clone()]),
            DataType::Struct(inner) => {
                let rest = find(inner, name.strip_prefix(own)?.strip_prefix('.')?)?;
                Some([vec![field.clone()], rest].concat())
            }
            _ => None,
        }
    })
}

/// `None` if `name` is not stored in the file as one field, as a partition column is not.
fn route(file: &DataFile, fields: &Fields, name: &str) -> Option<Route> {
    if let Some(at) = position_of(file.columns.iter(), name) {
        return file
            .stored_name(&file.columns[at])
            .map_or(Some(Vec::new()), |own| find(fields, own));
    }
    // A whole struct, whose fields are the file's columns. Its table must not have changed them.
    let is_inside =
        |column: &&String| column.strip_prefix(name).is_some_and(|rest| rest.starts_with('.'));
    let inside = Vec::from_iter(file.columns.iter().filter(is_inside));
    let is_as_stored = |column: &&String| file.stored_name(column) == Some(column.as_str());
    find(fields, name).filter(|_| !inside.is_empty() && inside.iter().all(is_as_stored))
}

/// The field that all `routes` end in, if the files agree on its type.
fn shared_field(routes: &[Route]) -> Option<&Field> {
    let mut fields = routes.iter().filter_map(|route| route.last());
    let is_typed = |field: &&FieldRef| *field.data_type() != DataType::Null;
    let first = fields.clone().find(is_typed).or(fields.clone().next())?;
    fields
        .all(|field| !is_typed(&field) || field.data_type() == first.data_type())
        .then_some(&**first)
}

impl Arrays {
    /// For those of the `kept` columns that have one type in all `files`, if all are Parquet.
    pub(super) fn new(files: &[DataFile], kept: &[String]) -> Result<Self> {
        if kept.is_empty() || files.iter().any(|file| file.format != Format::Parquet) {
            return Ok(Self::default());
        }
        let schema = |file: &DataFile| match open(file) {
            Ok((_, metadata)) => Ok(metadata.schema().fields().clone()),
            Err(error) => Err(unreadable(&file.path, &error)),
        };
        let schemas = files.iter().map(schema).collect::<Result<Vec<_>>>()?;
        let waiting = files.iter().map(|file| (file.clone(), Vec::new())).collect();
        let mut arrays = Self { waiting, ..Self::default() };
        for (place, name) in kept.iter().enumerate() {
            let routes = files.iter().zip(&schemas).map(|(file, fields)| route(file, fields, name));
            let Some(routes) = routes.collect::<Option<Vec<_>>>() else { continue };
            let Some(field) = shared_field(&routes) else { continue };
            let mut field = field.clone().with_name(name).with_nullable(true);
            field.metadata_mut().remove(PARQUET_FIELD_ID_META_KEY);
            arrays.fields.push((place, field));
            arrays.waiting.iter_mut().zip(routes).for_each(|((_, all), route)| all.push(route));
        }
        Ok(arrays)
    }

    /// The next rows of each field: at least one, and at most `most`. There must be a field.
    pub(super) fn take(&mut self, most: usize) -> io::Result<Vec<ArrayRef>> {
        while self.held.first().is_none_or(|array| array.is_empty()) {
            let Some(current) = &mut self.current else {
                let next = self.waiting.pop_front();
                let (file, routes) = next.ok_or_else(|| damage("the kept columns lack rows"))?;
                self.current = Some(OpenFile::new(&file, routes)?);
                continue;
            };
            let Some(batch) = guarded(|| current.next_batch())? else {
                self.current = None;
                continue;
            };
            let array = |(route, (_, field)): (&Route, &(usize, Field))| {
                let found =
                    follow(&batch, route).filter(|array| *array.data_type() != DataType::Null);
                found.unwrap_or_else(|| new_null_array(field.data_type(), batch.num_rows()))
            };
            self.held = current.routes.iter().zip(&self.fields).map(array).collect();
        }
        let (held, count) = (self.held[0].len(), self.held[0].len().min(most));
        let taken = self.held.iter().map(|array| array.slice(0, count)).collect();
        self.held.iter_mut().for_each(|array| *array = array.slice(count, held - count));
        Ok(taken)
    }
}

/// The array at the end of `route`, which is null wherever a struct on the way is.
fn follow(batch: &RecordBatch, route: &[FieldRef]) -> Option<ArrayRef> {
    let (root, inner) = route.split_first()?;
    inner.iter().try_fold(batch.column_by_name(root.name())?.clone(), |outer, field| {
        let (fields, arrays) = outer.as_struct_opt()?.flatten();
        Some(Arc::clone(&arrays[fields.find(field.name())?.0]))
    })
}

struct OpenFile {
    reader: Reader,
    decoder: ParquetPushDecoder,
    routes: Vec<Route>,
}

impl OpenFile {
    fn new(file: &DataFile, routes: Vec<Route>) -> io::Result<Self> {
        let (reader, metadata) = open(file)?;
        let rows =
            usize::try_from(metadata.metadata().file_metadata().num_rows()).map_err(damage)?;
        let root = |route: &Route| Some(metadata.schema().fields().find(route.first()?.name())?.0);
        let mut roots = Vec::from_iter(routes.iter().filter_map(root));
        // Something is always read, to count the rows.
        roots.extend(roots.is_empty().then_some(0));
        let projection = ProjectionMask::roots(metadata.parquet_schema(), roots);
        let deleted = file.deleted_rows()?;
        let builder = ParquetPushDecoderBuilder::new_with_metadata(metadata)
            .with_projection(projection)
            .with_row_selection(RowSelection::from_consecutive_ranges(
                deleted.live_runs(rows),
                rows,
            ))
            .with_batch_size(BATCH_ROWS);
        Ok(Self { reader, decoder: builder.build().map_err(damage)?, routes })
    }

    fn next_batch(&mut self) -> io::Result<Option<RecordBatch>> {
        loop {
            match self.decoder.try_decode().map_err(damage)? {
                DecodeResult::NeedsData(ranges) => {
                    let bytes = self.reader.ranges(&ranges)?;
                    self.decoder.push_ranges(ranges, bytes).map_err(damage)?;
                }
                DecodeResult::Data(batch) => return Ok(Some(batch)),
                DecodeResult::Finished => return Ok(None),
            }
        }
    }
}
