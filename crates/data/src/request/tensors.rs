//! A request that has a tensor for each column, whose first dimension is the records.

use std::borrow::Cow;

use gradhive_core::quoted;

use super::{BadRequest, MOST_VALUES, Request, RequestReader, note_other};
use crate::value::{self, Value, framed};

/// One value of a tensor.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Element<'a> {
    /// JSON's null. A NaN and an empty string are missing values too.
    Missing,
    Truth(bool),
    Signed(i64),
    Unsigned(u64),
    Single(f32),
    Double(f64),
    Bytes(Cow<'a, [u8]>),
}

impl Element<'_> {
    #[inline(always)]
    fn pack(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Missing => {}
            Self::Truth(truth) => value::pack_truth(truth, out),
            Self::Signed(number) => value::pack_integer(number, out),
            Self::Unsigned(number) => value::pack_integer(number, out),
            Self::Single(number) => Value::Single(number).pack(out),
            Self::Double(number) => Value::Double(number).pack(out),
            Self::Bytes(ref bytes) => Value::Text(bytes).pack(out),
        }
    }

    #[inline(always)]
    fn is_missing(&self) -> bool {
        match self {
            Self::Missing => true,
            Self::Single(number) => number.is_nan(),
            Self::Double(number) => number.is_nan(),
            Self::Bytes(bytes) => bytes.is_empty(),
            _ => false,
        }
    }
}

/// A request whose tensors are being added.
pub struct Tensors<'a> {
    reader: &'a RequestReader,
    request: Request,
    elements: usize,
    /// The first tensor that has more than one record.
    longest: Option<usize>,
    /// The names of tensors that are no column of the model.
    others: Vec<String>,
}

impl RequestReader {
    /// A request with no tensors yet.
    pub fn tensors(&self) -> Tensors<'_> {
        Tensors {
            reader: self,
            request: self.empty_request(1),
            elements: 0,
            longest: None,
            others: Vec::new(),
        }
    }
}

impl Tensors<'_> {
    /// Adds a tensor, unless the model has no such column. One with a single record gives it to all.
    /// An element's error ends a sentence about the tensor.
    pub fn add<'e>(
        &mut self,
        (name, shape): (&str, &[usize]),
        mut elements: impl Iterator<Item = Result<Element<'e>, String>>,
    ) -> Result<(), BadRequest> {
        let Some(column) = self.reader.place_of(name) else {
            note_other(&mut self.others, name);
            return Ok(());
        };
        let (records, width) = self.check_shape(column, shape)?;
        let refuse = |why: &str| format!("input {} {why}", quoted(name));
        let misfit = |more| {
            BadRequest::Invalid(refuse(&format!(
                "has {more} values than its shape {shape:?} needs"
            )))
        };
        let mut next = |record| match elements.next() {
            Some(element) => element.map_err(|why| BadRequest::in_record(record, refuse(&why))),
            None => Err(misfit("fewer")),
        };
        let may_be_padded = self.reader.kinds[column].is_list();
        let (bytes, cells) = (&mut self.request.bytes, &mut self.request.cells[column]);
        cells.reserve(records);
        for record in 0..records {
            let start = bytes.len();
            if width == 1 {
                // A list of one and a single value mean the same, but for a string that holds a list.
                Some(next(record)?)
                    .filter(|only| !only.is_missing())
                    .inspect(|only| only.pack(bytes));
            } else {
                value::begin_list(bytes);
                let mut end = bytes.len();
                for _ in 0..width {
                    let element = next(record)?;
                    framed(bytes, |out| element.pack(out));
                    // Missing values at the end of a list only make it as long as the others.
                    end = if may_be_padded && element.is_missing() { end } else { bytes.len() };
                }
                bytes.truncate(end);
            }
            cells.push(start..bytes.len());
        }
        elements.next().map_or(Ok(()), |_| Err(misfit("more")))
    }

    /// Gives a tensor's number of records, and of elements in each.
    fn check_shape(
        &mut self,
        column: usize,
        shape: &[usize],
    ) -> Result<(usize, usize), BadRequest> {
        let name = |column: usize| quoted(&self.reader.file.columns[column]);
        if !self.request.cells[column].is_empty() {
            return Err(BadRequest::Invalid(format!(
                "input {} comes twice; keep one",
                name(column)
            )));
        }
        let records = shape.first().copied().unwrap_or(1);
        let width = shape.iter().skip(1).fold(1, |width: usize, &size| width.saturating_mul(size));
        self.reader.check_count(records)?;
        if shape.len() == 1 && records > 1 && self.reader.kinds[column].is_list() {
            return Err(BadRequest::Invalid(format!(
                "input {} holds lists, so its shape {shape:?} could mean two things; give \
                 [1, {records}] for one list, or [{records}, 1] for a value in each record",
                name(column)
            )));
        }
        self.elements = self.elements.saturating_add(records.saturating_mul(width));
        if self.elements > MOST_VALUES {
            return Err(BadRequest::too_many_values());
        }
        if records > 1 {
            let first = *self.longest.get_or_insert(column);
            if first != column && records != self.request.records {
                return Err(BadRequest::Invalid(format!(
                    "input {} has {records} records, but {} has {}; give all the same first \
                     dimension, or 1 for a value that every record shares",
                    name(column),
                    name(first),
                    self.request.records
                )));
            }
            self.request.records = records;
        }
        Ok((records, width))
    }

    /// Fails unless every column has come.
    pub fn finish(self) -> Result<Request, BadRequest> {
        let is_missing = |column: usize| self.request.cells[column].is_empty();
        let remedy = "send a tensor for each input in the model's metadata";
        let whole = self.reader.check_whole(is_missing, ("input", remedy), &self.others);
        whole.map(|()| self.request).map_err(BadRequest::Invalid)
    }
}
