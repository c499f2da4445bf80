//! What the data's first rows say of each column.

use gradhive_core::Result;

use crate::decode::number::{image_shape, is_missing_number};
use crate::format::{DataFile, Format};
use crate::value::Value;

pub(crate) const SAMPLE_ROWS: u64 = 10_000;
const SAMPLE_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    numbers: u64,
    words: u64,
    /// The words that are like `1.5`.
    decimals_as_text: u64,
    /// The values that are like `a,b`.
    joined: u64,
    /// Some value, such as `007`, is a code however much it looks like a number.
    padded: bool,
    has_fractions: bool,
    /// Whether a value's type was a float.
    has_floats: bool,
    pub is_list: bool,
    pub is_image: bool,
    has_colour: bool,
    /// Of the first array, list or image.
    shape: Option<Vec<usize>>,
    /// Whether a later one had another.
    pub is_ragged: bool,
    /// The name of a type that no feature can be made from.
    pub unusable: Option<String>,
}

/// A tally for each of `names`, which the first file has.
pub(crate) fn survey(files: &[DataFile], names: &[&str]) -> Result<Vec<Tally>> {
    let (mut tallies, mut rows, mut bytes) = (vec![Tally::default(); names.len()], 0, 0);
    for file in files {
        let mut file = file.clone();
        file.keep(&Vec::from_iter(names.iter().copied().filter(|name| file.column(name).is_ok())))?;
        let places: Vec<_> =
            names.iter().map(|name| crate::format::position_of(file.names(), name)).collect();
        let mut wants_more = true;
        file.sample(|row| {
            for (tally, place) in tallies.iter_mut().zip(&places) {
                tally.add(match place.map_or(Value::Missing, |column| row.value(column)) {
                    // Many programs put every JSON value in quotes.
                    Value::Text(text) if file.format == Format::Jsonl => {
                        Value::Untyped(text.trim_ascii())
                    }
                    value => value,
                });
            }
            // Only whole images are large enough to matter, and the sample must not depend on the format.
            (rows, bytes) =
                (rows + 1, bytes + if file.format.is_untyped() { 0 } else { row.bytes() });
            wants_more = rows < SAMPLE_ROWS && bytes < SAMPLE_BYTES;
            wants_more
        })?;
        for (tally, place) in tallies.iter_mut().zip(places) {
            if let Some(shape) =
                place.map(|column| file.shape(column)).filter(|shape| !shape.is_empty())
            {
                (tally.shape, tally.has_floats) =
                    (Some(shape.to_vec()), tally.has_floats || shape.len() > 1);
            }
        }
        if !wants_more {
            break;
        }
    }
    Ok(tallies)
}

impl Tally {
    pub(crate) fn add(&mut self, value: Value) {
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

    fn add_shape(&mut self, shape: Vec<usize>) {
        if !shape.contains(&0) {
            self.is_ragged |= *self.shape.get_or_insert_with(|| shape.clone()) != shape;
        }
    }

    fn add_items(&mut self, value: Value) {
        match value {
            Value::Missing | Value::Text(b"") => {}
            Value::Untyped(text) => self.add_text(text),
            Value::Text(text) => {
                self.words += 1;
                self.decimals_as_text +=
                    u64::from(text.contains(&b'.') && fast_float2::parse::<f64, _>(text).is_ok());
            }
            Value::Numeral(digits) => {
                self.numbers += 1;
                self.has_fractions |= digits.iter().any(|byte| b".eE".contains(byte));
            }
            Value::Single(_) | Value::Double(_) | Value::Pixels(_) => {
                (self.numbers, self.has_floats) = (self.numbers + 1, true)
            }
            Value::List(items) => items.iter().for_each(|item| self.add_items(item)),
            Value::Unusable(name) => {
                self.unusable = Some(String::from_utf8_lossy(name).into_owned())
            }
        }
    }

    fn add_text(&mut self, text: &[u8]) {
        // `1,5`, `1 163` and `$5` count as numbers, so that they are read or refused as such, not hashed.
        let bare = String::from_utf8_lossy(text)
            .replace([',', ' ', '\u{a0}', '\u{202f}', '$', '€', '£', '%'], "")
            .replace('\u{2212}', "-");
        if fast_float2::parse::<f64, _>(bare).is_ok() {
            self.numbers += 1;
            self.padded |= matches!(text, [b'0', b'0'..=b'9', ..]);
            self.has_fractions |= text.iter().any(|byte| b".,eE".contains(byte));
        } else if !is_missing_number(text) {
            self.words += 1;
        }
    }

    /// A few words among numbers are mistakes to report, not a reason to hash the column.
    fn is_numeric(&self) -> bool {
        self.numbers > 2 * self.words && !self.padded
    }

    pub(crate) fn is_joined_by_commas(&self) -> bool {
        4 * self.joined > self.numbers + self.words
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.numbers + self.words == 0 && !self.is_list
    }

    /// Whether its type is text, although its values look like measurements.
    pub(crate) fn has_numbers_as_text(&self) -> bool {
        2 * self.decimals_as_text > self.words
    }

    /// Whether it looks like a dense feature. A list of integers is taken for ids.
    pub(crate) fn is_dense(&self, name: &str) -> bool {
        let is_vector =
            !self.is_ragged && (self.has_floats || self.has_fractions || self.shape().len() > 1);
        self.is_image || (self.is_numeric() && !names_an_id(name) && (!self.is_list || is_vector))
    }

    /// As a dense feature.
    pub(crate) fn shape(&self) -> Vec<usize> {
        let shape = self.shape.iter().flatten().copied().chain(self.has_colour.then_some(3));
        Some(shape.collect::<Vec<_>>()).filter(|shape| *shape != [1]).unwrap_or_default()
    }

    /// For people.
    pub(crate) fn type_name(&self) -> String {
        let item = match () {
            () if self.numbers + self.words == 0 => "empty",
            () if !self.is_numeric() => "text",
            () if self.has_floats || self.has_fractions => "number",
            () => "integer",
        };
        match (&self.unusable, self.shape()) {
            (Some(name), _) => name.clone(),
            (_, shape) if self.is_image => format!("image {shape:?}"),
            (_, shape) if !shape.is_empty() && !self.is_ragged && self.is_numeric() => {
                format!("{item} {shape:?}")
            }
            _ if self.is_list => format!("list of {item}"),
            _ => item.to_owned(),
        }
    }
}

fn names_an_id(name: &str) -> bool {
    let lower = name.to_lowercase();
    lower == "id"
        || ["_id", "-id", " id"].iter().any(|end| lower.ends_with(end))
        || name.ends_with("Id")
}
