//! Records to predict that come in a request, as JSON objects or as a tensor for each column.
//!
//! Either kind first becomes a [`Request`], which is a grid of the cells that a file would give.
//! Those then go through the same decoder as a file's, so a record gets the same ids and numbers.

mod objects;
mod tensors;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::settings::Settings;
use gradhive_core::{Result, quoted};
use gradhive_model::Schema;
use gradhive_model::values::Columns;
use parking_lot::Mutex;
pub use tensors::{Element, Tensors};

use crate::conventions::Conventions;
use crate::decode::{Decoded, Decoder};
pub use crate::format::jsonl::{Text, with_nan_as_null};
use crate::format::{DataFile, Row};
use crate::needs::{Needs, dense_column, predicted_from, sparse_column};

/// Of the numbers and ids in one request. A list counts as long as the longest in its column, since
/// a model may pad them all to that.
pub const MOST_VALUES: usize = 1 << 23;
/// Work on up to so many bytes takes about a millisecond.
pub const QUICK_BYTES: usize = 256 << 10;
/// Of one request. Nothing else bounds the work that its images and crosses take.
const LONGEST_DECODING: Duration = Duration::from_secs(10);

/// Why a request can't be scored, with the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BadRequest {
    /// It is not what the model takes.
    Invalid(String),
    /// It is past a limit.
    TooLarge(String),
}

impl BadRequest {
    /// Names the record, both as people count and as programs do.
    pub fn in_record(index: usize, why: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("record {} (index {index}): {why}", index + 1))
    }

    fn too_many_values() -> Self {
        Self::TooLarge(format!(
            "the records hold over {MOST_VALUES} numbers and ids, with each list counted at the \
             longest in its column; send fewer records, or shorter lists"
        ))
    }
}

/// What a column holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ColumnKind {
    /// Numbers, in this shape for each record.
    Numbers(Vec<usize>),
    /// One id.
    Category,
    /// Any number of ids.
    List,
    /// A number for each id of a list.
    Weights,
}

impl ColumnKind {
    fn is_list(&self) -> bool {
        matches!(self, Self::List | Self::Weights)
    }
}

/// Reads the requests for one model. Any number of threads may use it at once.
#[derive(Debug)]
pub struct RequestReader {
    schema: Arc<Schema>,
    most_records: usize,
    file: DataFile,
    kinds: Vec<ColumnKind>,
    /// A column that an object may leave out.
    optional: Option<usize>,
    /// Each column's place, by its name, and by that in lower case.
    places: HashMap<String, usize>,
    /// The places of columns like `outer.inner`, by each name of an object that they are in.
    inner_columns: HashMap<String, Vec<usize>>,
    /// Those that are not in use. Making one takes longer than decoding a record.
    decoders: Mutex<Vec<Decoder>>,
}

/// A request's cells.
#[derive(Debug)]
pub struct Request {
    records: usize,
    /// Packed values.
    bytes: Vec<u8>,
    /// For each column, where in those each record's cell is. A column with one cell gives it to all.
    cells: Vec<Vec<Range<usize>>>,
}

/// A request's records, after the job's feature transforms.
#[derive(Debug)]
pub struct Records {
    /// As a model takes them.
    pub columns: Columns,
    /// For each dense feature, its values that lay outside the range of the training data.
    pub out_of_range: Vec<u64>,
    /// How much room they take.
    pub size: Size,
}

impl Records {
    /// Gives them the features of `other`, in place of their `own`. Then [measure](Self::measure) them again.
    pub fn recast(&mut self, own: &Schema, other: &Schema) {
        self.columns = self.columns.recast(own, other);
        let count =
            |name| own.dense.iter().zip(&self.out_of_range).find(|(known, _)| known.name == name);
        self.out_of_range = other
            .dense
            .iter()
            .map(|feature| count(&*feature.name).map_or(0, |(_, &count)| count))
            .collect();
    }

    /// Sets their size, after their columns have changed.
    pub fn measure(&mut self, schema: &Schema) {
        let lists =
            schema.sparse.iter().zip(&self.columns.sparse).filter(|(own, _)| own.multi_valued);
        let longest =
            lists.map(|(_, ids)| (0..ids.records()).map(|record| ids.of(record).len()).max());
        self.size = Size {
            longest: longest.map(Option::unwrap_or_default).collect(),
            ..Size::of(schema, self.size.records)
        };
    }
}

/// What decides the memory that a model needs for some records.
#[derive(Clone, Debug, Default)]
pub struct Size {
    /// Their number.
    pub records: usize,
    /// The numbers and single ids of each, with those of its prediction.
    width: usize,
    /// For each feature that is a list, its greatest length.
    longest: Vec<usize>,
}

impl Size {
    /// Of so many records whose lists are all empty.
    fn of(schema: &Schema, records: usize) -> Self {
        let lists = schema.sparse.iter().filter(|feature| feature.multi_valued).count();
        let width = schema.dense_width() + schema.sparse.len() - lists + schema.outputs();
        Self { records, width, longest: vec![0; lists] }
    }

    /// What counts against [`MOST_VALUES`].
    pub fn values(&self) -> usize {
        self.records * (self.width + self.longest.iter().sum::<usize>())
    }

    /// The size of these records and the `other` ones together.
    pub fn with(&self, other: &Self) -> Self {
        let longest = self.longest.iter().zip(&other.longest).map(|(a, b)| *a.max(b)).collect();
        Self { records: self.records + other.records, width: self.width, longest }
    }
}

impl RequestReader {
    /// `settings` say how strings write numbers and dates. Unlike a file's, a request's other records
    /// have no say in that, so that a record's score doesn't depend on which it is sent with.
    pub fn new(schema: Arc<Schema>, settings: &Settings, most_records: usize) -> Result<Self> {
        let conventions = Conventions::of_lone_records(&schema, settings);
        let file = DataFile::in_memory("the request", predicted_from(&schema), conventions);
        let kinds = file.columns.iter().map(|name| kind_of(name, &schema)).collect();
        let (mut places, mut inner_columns) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (place, name) in file.columns.iter().map(|name| name.to_ascii_lowercase()).enumerate() {
            for (end, _) in name.match_indices('.') {
                inner_columns.entry(name[..end].to_owned()).or_default().push(place);
            }
            places.entry(name).or_insert(place);
        }
        places.extend(file.columns.iter().cloned().zip(0..));
        let decoders = Mutex::new(vec![Decoder::new(&schema, &file, true)?]);
        Ok(Self {
            schema,
            most_records,
            file,
            kinds,
            optional: None,
            places,
            inner_columns,
            decoders,
        })
    }

    /// Lets a JSON object leave out the column `name`, which is then missing.
    #[must_use]
    pub fn with_optional(self, name: &str) -> Self {
        Self { optional: self.place_of(name), ..self }
    }

    /// The columns that each record must have.
    pub fn columns(&self) -> impl Iterator<Item = (&str, &ColumnKind)> {
        self.file.columns.iter().map(String::as_str).zip(&self.kinds)
    }

    /// Whether [`Self::decode`] may take milliseconds, or much longer.
    pub fn may_be_slow(&self, request: &Request) -> bool {
        // A few bytes may hold a large image, and two short lists may have a long cross.
        let has_images = self.schema.dense.iter().any(|feature| feature.shape.len() > 1);
        let has_crossed_lists =
            self.schema.sparse.iter().any(|own| own.multi_valued && own.recipe.cross.is_some());
        let shared = request.cells.iter().filter(|cells| cells.len() == 1);
        let repeated =
            shared.map(|cells| cells[0].len()).sum::<usize>() + self.schema.dense_width();
        has_images
            || has_crossed_lists
            || request.bytes.len() + request.records * repeated > QUICK_BYTES
    }

    /// Applies the job's feature transforms.
    pub fn decode(&self, request: Request) -> Result<Records, BadRequest> {
        let spare = self.decoders.lock().pop();
        let made = || Decoder::new(&self.schema, &self.file, true).expect("`new` has made one");
        let (mut decoder, mut decoded) = (spare.unwrap_or_else(made), Decoded::new(&self.schema));
        let size = self.decode_with(&mut decoder, request, &mut decoded);
        let out_of_range = decoder.take_out_of_range();
        self.decoders.lock().push(decoder);
        Ok(Records { size: size?, columns: decoded.all(&self.schema), out_of_range })
    }

    fn decode_with(
        &self,
        decoder: &mut Decoder,
        request: Request,
        out: &mut Decoded,
    ) -> Result<Size, BadRequest> {
        let deadline = self.may_be_slow(&request).then(|| Instant::now() + LONGEST_DECODING);
        let Request { records, bytes, cells } = request;
        let (mut size, mut row) = (Size::of(&self.schema, records), Row::over(bytes));
        let shared = decoder.shared(&|column| cells[column].len() == 1);
        for record in 0..records {
            row.set_cells(cells.iter().map(|own| own[record.min(own.len() - 1)].clone()));
            let repeated = (record > 0).then_some(&shared);
            decoder
                .decode_repeating(&row, out, repeated)
                .map_err(|why| BadRequest::in_record(record, why))?;
            for (longest, len) in size.longest.iter_mut().zip(out.last_lengths()) {
                *longest = len.max(*longest);
            }
            if size.values() > MOST_VALUES {
                return Err(BadRequest::too_many_values());
            }
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return Err(BadRequest::TooLarge(format!(
                    "the records took more than {LONGEST_DECODING:?} to read; send fewer, or smaller images and lists"
                )));
            }
        }
        Ok(size)
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        self.places
            .get(name)
            .or_else(|| self.places.get(&name.trim().to_ascii_lowercase()))
            .copied()
    }

    fn check_count(&self, records: usize) -> Result<(), BadRequest> {
        match records {
            0 => Err(BadRequest::Invalid("the request has no records; send at least one".into())),
            _ if records > self.most_records => Err(BadRequest::TooLarge(format!(
                "the request has more than {} records; send fewer at a time, or raise --max-records",
                self.most_records
            ))),
            _ => Ok(()),
        }
    }

    /// Fails if any column `is_missing`. `others` are the request's names that the model lacks.
    fn check_whole(
        &self,
        is_missing: impl Fn(usize) -> bool,
        (noun, remedy): (&str, &str),
        others: &[String],
    ) -> Result<(), String> {
        const MOST_NAMED: usize = 10;
        let mut missing = (0..self.kinds.len()).filter(|&column| is_missing(column));
        let Some(first) = missing.next().map(|column| &self.file.columns[column]) else {
            return Ok(());
        };
        let named = missing.by_ref().take(MOST_NAMED).map(|own| quoted(&self.file.columns[own]));
        let also = match (Vec::from_iter(named).join(", "), missing.count()) {
            (named, _) if named.is_empty() => named,
            (named, 0) => format!(", as well as {named}"),
            (named, more) => format!(", as well as {named} and {more} more"),
        };
        Err(format!(
            "{noun} {} is missing{also}; {remedy}{}",
            quoted(first),
            misspelling(first, others)
        ))
    }

    fn empty_request(&self, records: usize) -> Request {
        Request { records, bytes: Vec::new(), cells: vec![Vec::new(); self.kinds.len()] }
    }
}

fn kind_of(column: &str, schema: &Schema) -> ColumnKind {
    let is_it = |name: &str| name == column;
    let lists =
        || schema.sparse.iter().filter(|own| own.multi_valued && own.recipe.cross.is_none());
    if let Some(feature) = schema.dense.iter().find(|feature| is_it(dense_column(feature))) {
        ColumnKind::Numbers(feature.shape.clone())
    } else if lists().any(|feature| is_it(sparse_column(feature))) {
        ColumnKind::List
    } else if lists().any(|feature| feature.recipe.weights.as_deref().is_some_and(is_it)) {
        ColumnKind::Weights
    } else if Needs::of(schema, true).numbers.into_iter().any(is_it) {
        ColumnKind::Numbers(Vec::new())
    } else {
        ColumnKind::Category
    }
}

/// Ends the error for a `column` that is missing, where the request has `others` that the model lacks.
fn misspelling(column: &str, others: &[String]) -> String {
    let distance =
        |other: &str| strsim::damerau_levenshtein(&other.to_lowercase(), &column.to_lowercase());
    let near = others.iter().find(|other| distance(other) <= (column.len() / 3).max(1));
    near.map_or(String::new(), |other| {
        format!(". Is {} meant to be {}?", quoted(other), quoted(column))
    })
}

/// Notes a name that is no column, for [`misspelling`].
fn note_other(others: &mut Vec<String>, name: &str) {
    const MOST: usize = 100;
    if others.len() < MOST && name.len() < MOST {
        others.push(name.to_owned());
    }
}
