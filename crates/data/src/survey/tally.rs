//! The kinds of value that a column has.

use gradhive_model::values::{Holds, spell_float};

use super::text_kinds::TextKinds;
use crate::decode::array::image_shape;
use crate::lists::SparseVector;
use crate::value::{Value, is_missing_number};

/// A longer vector of Spark's that is mostly zeros is read as a list of weighted ids.
const MAX_DENSE_SPARK_VECTOR: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    numbers: u64,
    words: u64,
    /// The words that are like `1.5`.
    decimals_as_text: u64,
    texts: TextKinds,
    /// Of a format without types.
    first_word: Option<Vec<u8>>,
    words_differ: bool,
    /// The values that are like `a,b`.
    joined: u64,
    /// Whether a number is written or typed as a float, and whether one isn't whole.
    has_floats: bool,
    pub has_fractions: bool,
    /// Of its numbers, or 0.
    pub largest: f64,
    /// The floats that are too large to have kept all the digits of an id.
    inexact_floats: u64,
    pub is_list: bool,
    /// What joins the items, if its texts are lists with neither brackets nor bars.
    pub separator: Option<char>,
    pub is_image: bool,
    has_colour: bool,
    /// Spark's sparse vectors, and the numbers in them that aren't zero.
    spark_vectors: (usize, usize),
    /// Of the first array, list or image.
    shape: Option<Vec<usize>>,
    /// Whether a later one had another.
    pub is_ragged: bool,
    /// The name of a type that no feature can be made from, and how many values have one.
    unusable: Option<String>,
    unusable_values: u64,
}

impl Tally {
    pub(super) fn add(&mut self, value: Value) {
        match value {
            Value::List(items) => {
                let lists =
                    std::iter::successors(Some(items), |items| match items.iter().next()? {
                        Value::List(inner) => Some(inner),
                        _ => None,
                    });
                self.add_shape(lists.map(|items| items.iter().count()).collect());
                self.is_list = true;
            }
            Value::Pixels(bytes) => self.add_shape(vec![bytes.len()]),
            Value::Text(file) => {
                if let Some((size, has_colour)) = image_shape(file) {
                    (self.is_image, self.has_colour) = (true, self.has_colour || has_colour);
                    self.add_shape(size.into());
                }
            }
            _ => {}
        }
        if let Value::Text(text) | Value::Untyped(text) = value {
            self.joined +=
                u64::from(text.contains(&b',') && !text.contains(&b'|') && !text.starts_with(b"["));
        }
        self.add_items(value);
    }

    pub(super) fn add_vector(&mut self, vector: &SparseVector) {
        self.add_shape(vec![vector.size]);
        (self.is_list, self.has_floats, self.numbers) = (true, true, self.numbers + 1);
        self.spark_vectors =
            (self.spark_vectors.0 + 1, self.spark_vectors.1 + vector.entries.len());
    }

    /// Takes the shape that a file declares for its arrays, if it does.
    pub(super) fn declare_shape(&mut self, shape: &[usize]) {
        if !shape.is_empty() {
            (self.shape, self.has_floats) =
                (Some(shape.to_vec()), self.has_floats || shape.len() > 1);
        }
    }

    fn add_shape(&mut self, shape: Vec<usize>) {
        if !shape.contains(&0) {
            self.is_ragged |= *self.shape.get_or_insert_with(|| shape.clone()) != shape;
        }
    }

    fn add_items(&mut self, value: Value) {
        match value {
            Value::Missing | Value::Text(b"") => {}
            Value::Untyped(text) if is_missing_number(text) => {}
            Value::Untyped(text) => match self.texts.add(text) {
                Some(number) => {
                    self.add_number(number, text.iter().any(|byte| b".,eE".contains(byte)))
                }
                None => {
                    self.words += 1;
                    self.words_differ |=
                        self.first_word.get_or_insert_with(|| text.to_owned()) != text;
                }
            },
            Value::Text(text) => {
                self.words += 1;
                self.texts.add(text.trim_ascii());
                self.decimals_as_text +=
                    u64::from(text.contains(&b'.') && fast_float2::parse::<f64, _>(text).is_ok());
            }
            Value::Numeral(digits) => self.add_number(
                fast_float2::parse(digits).unwrap_or(0.0),
                digits.iter().any(|byte| b".eE".contains(byte)),
            ),
            Value::Single(number) => self.add_number(number.into(), true),
            Value::Double(number) => self.add_number(number, true),
            Value::Pixels(_) => self.add_number(0.0, true),
            Value::List(items) => items.iter().for_each(|item| self.add_items(item)),
            Value::Unusable(name) => {
                self.unusable = Some(String::from_utf8_lossy(name).into_owned());
                self.unusable_values += 1;
            }
        }
    }

    fn add_number(&mut self, number: f64, is_float: bool) {
        if !number.is_nan() {
            self.numbers += 1;
            self.largest = self.largest.max(number);
            self.has_floats |= is_float;
            self.inexact_floats += u64::from(is_float && spell_float(number).is_err());
            self.has_fractions |= number.fract() != 0.0;
        }
    }

    pub(super) fn values(&self) -> u64 {
        self.numbers + self.words
    }

    /// A few words among numbers are mistakes to report, not a reason to hash the column. So is one
    /// word such as `-` among measurements, however often it comes.
    fn is_numeric(&self) -> bool {
        let has_placeholder = self.has_fractions && self.first_word.is_some() && !self.words_differ;
        (self.numbers > 2 * self.words || has_placeholder)
            && !self.texts.is_padded
            && self.separator.is_none()
    }

    /// Whether it has both fractions and leading zeros, as `05.25` may be a measurement or a code.
    pub(crate) fn has_padded_fractions(&self) -> bool {
        self.texts.is_padded
            && self.has_fractions
            && self.numbers > 2 * self.words
            && self.separator.is_none()
    }

    /// Whether most of its values, were they ids, would have lost digits as floats.
    pub(crate) fn is_inexact(&self) -> bool {
        2 * self.inexact_floats > self.values()
    }

    pub(crate) fn is_joined_by_commas(&self) -> bool {
        4 * self.joined > self.values()
    }

    /// The column's type, if no feature can be made from it. A few such values among others are
    /// mistakes to report, not a reason to leave the column out.
    pub(crate) fn unusable(&self) -> Option<&str> {
        self.unusable.as_deref().filter(|_| self.unusable_values >= self.values())
    }

    /// Whether a few of its values, such as JSON's objects, are of no use.
    pub(crate) fn has_strays(&self) -> bool {
        self.unusable.is_some() && self.unusable().is_none()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.values() == 0 && !self.is_list && self.unusable.is_none()
    }

    /// Whether its type is text, although its values look like measurements.
    pub(crate) fn has_numbers_as_text(&self) -> bool {
        2 * self.decimals_as_text > self.words
    }

    /// Whether its lists are of measurements. A list of integers is taken for ids.
    pub(super) fn is_vector(&self) -> bool {
        let (vectors, filled) = self.spark_vectors;
        let size: usize = self.shape().iter().product();
        let is_mostly_zeros =
            size > MAX_DENSE_SPARK_VECTOR && 10 * filled < vectors.saturating_mul(size);
        self.is_numeric()
            && !self.is_ragged
            && !is_mostly_zeros
            && (self.has_floats || self.shape().len() > 1)
    }

    /// Whether it looks like a dense feature.
    pub(crate) fn is_dense(&self, name: &str) -> bool {
        self.is_image
            || (self.is_numeric() && !names_an_id(name) && (!self.is_list || self.is_vector()))
    }

    /// What all its values are, as a sparse feature.
    pub(crate) fn holds(&self) -> Option<Holds> {
        if self.spark_vectors.0 > 0 { Some(Holds::Vectors) } else { self.texts.holds(self.numbers) }
    }

    /// Its own words for false and true, if it holds booleans.
    pub(crate) fn booleans(&self) -> Option<[String; 2]> {
        self.texts.booleans()
    }

    /// As a dense feature.
    pub(crate) fn shape(&self) -> Vec<usize> {
        let shape = self.shape.iter().flatten().copied().chain(self.has_colour.then_some(3));
        Some(shape.collect::<Vec<_>>()).filter(|shape| *shape != [1]).unwrap_or_default()
    }

    /// For people.
    pub(crate) fn type_name(&self) -> String {
        let item = match () {
            () if self.values() == 0 => "empty",
            () if self.holds() == Some(Holds::Dates) => "date",
            () if !self.is_numeric() => "text",
            () if self.has_floats => "number",
            () => "integer",
        };
        match (self.unusable(), self.shape()) {
            (Some(name), _) => name.to_owned(),
            (_, shape) if self.is_image => format!("image {shape:?}"),
            (_, shape) if !shape.is_empty() && !self.is_ragged && self.is_numeric() => {
                format!("{item} {shape:?}")
            }
            _ if self.is_list || self.separator.is_some() => format!("list of {item}"),
            _ => item.to_owned(),
        }
    }
}

fn names_an_id(name: &str) -> bool {
    let lower = name.to_lowercase();
    let is_camel_case = name.ends_with("Id")
        || name.strip_suffix("ID").is_some_and(|start| start.ends_with(char::is_lowercase));
    lower == "id"
        || is_camel_case
        || ["_id", "-id", " id", ".id"].iter().any(|end| lower.ends_with(end))
}
