//! Writes rows as CSV or as Parquet.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_array::builder::{
    ArrayBuilder, BinaryBuilder, Float32Builder, Float64Builder, Int64Builder, ListBuilder,
    StringBuilder, make_builder,
};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use gradhive_storage::store::Writer;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::arrays::Arrays;
use crate::value::Value;

/// Few enough for Arrow's 32-bit offsets, although a kept cell may have 16 MiB.
pub(super) const BATCH_ROWS: usize = 100;
const GROUP_BYTES: usize = 64 << 20;

/// The type of a Parquet column. Each holds all that those before it do, but for [`Self::Long`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Unknown,
    Integer,
    /// Integers that must not become floats.
    Long,
    Double,
    Text,
    Bytes,
    /// Lists of them. Only a model's named outputs are such.
    Floats,
}

impl Kind {
    /// The narrowest that holds `value` too, with nothing lost. A cell of a text file is a number
    /// only if the number is written as the same text, which `007`, `0.10` and `1e3` are not.
    pub(super) fn with(self, value: Value) -> Self {
        let text = text(value);
        let own = match (value, str::from_utf8(&text)) {
            (_, Ok("")) => Self::Unknown,
            (_, Err(_)) => Self::Bytes,
            (Value::Single(_) | Value::Double(_), _) => Self::Double,
            (Value::Untyped(_), Ok(text)) if is_doubles_own_text(text) => Self::Double,
            // Beside floats, it would become `36.0`.
            (Value::Untyped(_), Ok(text)) => match text.parse::<i64>() {
                Ok(number) if number.to_string() == text => Self::Long,
                _ => Self::Text,
            },
            (Value::Numeral(_), Ok(text)) => match text.parse::<i64>() {
                Ok(number) if number.to_string() != text => Self::Text,
                Ok(number) if number.unsigned_abs() > 1 << 53 => Self::Long,
                Ok(_) => Self::Integer,
                Err(_) if text.contains('.') && is_exact_double(text) => Self::Double,
                Err(_) => Self::Text,
            },
            _ => Self::Text,
        };
        if (self.min(own), self.max(own)) == (Self::Long, Self::Double) {
            Self::Text
        } else {
            self.max(own)
        }
    }

    fn data_type(self) -> DataType {
        match self {
            Self::Integer | Self::Long => DataType::Int64,
            Self::Double => DataType::Float64,
            Self::Unknown | Self::Text => DataType::Utf8,
            Self::Bytes => DataType::Binary,
            Self::Floats => DataType::new_list(DataType::Float32, true),
        }
    }
}

fn is_doubles_own_text(text: &str) -> bool {
    text.parse::<f64>().is_ok_and(|number| number.is_finite() && format!("{number:?}") == text)
}

/// Whether a float gives back all the digits of `text`.
fn is_exact_double(text: &str) -> bool {
    let digits = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['.', '-', '+'], "").trim_matches('0').to_owned()
    };
    text.parse::<f64>().is_ok_and(|number| digits(&format!("{number:e}")) == digits(text))
}

/// Empty for a missing value, and JSON for a list.
fn text(value: Value<'_>) -> Cow<'_, [u8]> {
    match value {
        Value::Untyped(text) | Value::Text(text) | Value::Numeral(text) => text.into(),
        Value::Missing => Cow::default(),
        Value::Single(number) => format!("{number:?}").into_bytes().into(),
        Value::Double(number) => format!("{number:?}").into_bytes().into(),
        other => other.to_json().to_string().into_bytes().into(),
    }
}

fn add_floats(lists: &mut ListBuilder<Box<dyn ArrayBuilder>>, value: Value) {
    let Value::List(items) = value else { return lists.append_null() };
    let floats = lists.values().as_any_mut().downcast_mut::<Float32Builder>();
    floats.expect("it was made for Kind::Floats").extend(items.iter().map(|item| match item {
        Value::Single(number) => Some(number),
        _ => None,
    }));
    lists.append(true);
}

pub(super) enum Sink {
    Csv(Box<csv::Writer<Writer>>, usize),
    Parquet(Box<ArrowWriter<Writer>>, SchemaRef, Box<Arrays>, Vec<Box<dyn ArrayBuilder>>),
}

impl Sink {
    /// The file has the `columns` that rows fill, and among them those of the `arrays`.
    pub(super) fn new(
        file: Writer,
        (columns, arrays): (Vec<(String, Kind)>, Arrays),
        is_parquet: bool,
    ) -> io::Result<Self> {
        if !is_parquet {
            let mut writer = csv::Writer::from_writer(file);
            writer.write_record(columns.iter().map(|(name, _)| name))?;
            return Ok(Self::Csv(writer.into(), columns.len()));
        }
        let mut fields: Vec<_> = columns
            .into_iter()
            .map(|(name, kind)| Field::new(name, kind.data_type(), true))
            .collect();
        let builders = fields.iter().map(|field| make_builder(field.data_type(), 0)).collect();
        arrays.fields.iter().for_each(|(place, field)| fields.insert(*place, field.clone()));
        let (schema, properties) = (
            Arc::new(Schema::new(fields)),
            WriterProperties::builder().set_compression(Compression::SNAPPY).build(),
        );
        Ok(Self::Parquet(
            ArrowWriter::try_new(file, schema.clone(), Some(properties))?.into(),
            schema,
            arrays.into(),
            builders,
        ))
    }

    /// Values that `row` lacks at its end are missing.
    pub(super) fn add(&mut self, row: &[Value]) -> io::Result<()> {
        let cells = row.iter().copied().chain(std::iter::repeat(Value::Missing));
        let builders = match self {
            Self::Csv(writer, width) => {
                return Ok(writer.write_record(cells.take(*width).map(text))?);
            }
            Self::Parquet(.., builders) => builders,
        };
        for (builder, value) in builders.iter_mut().zip(cells) {
            let builder = builder.as_any_mut();
            if let Some(lists) = builder.downcast_mut::<ListBuilder<Box<dyn ArrayBuilder>>>() {
                add_floats(lists, value);
                continue;
            }
            let bytes = text(value);
            let bytes =
                Some(&*bytes).filter(|bytes| !bytes.is_empty() || matches!(value, Value::Text(_)));
            let text = bytes.and_then(|bytes| str::from_utf8(bytes).ok());
            if let Some(builder) = builder.downcast_mut::<Int64Builder>() {
                builder.append_option(text.and_then(|text| text.parse().ok()));
            } else if let Some(builder) = builder.downcast_mut::<Float64Builder>() {
                builder.append_option(text.and_then(|text| text.parse().ok()));
            } else if let Some(builder) = builder.downcast_mut::<StringBuilder>() {
                builder.append_option(text);
            } else if let Some(builder) = builder.downcast_mut::<BinaryBuilder>() {
                builder.append_option(bytes);
            }
        }
        if builders[0].len() >= BATCH_ROWS { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        let Self::Parquet(writer, schema, arrays, builders) = self else { return Ok(()) };
        let built = Vec::from_iter(builders.iter_mut().map(|builder| builder.finish()));
        let (rows, mut written) = (built[0].len(), 0);
        while written < rows {
            let kept =
                if arrays.fields.is_empty() { vec![] } else { arrays.take(rows - written)? };
            let count = kept.first().map_or(rows, |array| array.len());
            let mut all = Vec::from_iter(built.iter().map(|array| array.slice(written, count)));
            arrays
                .fields
                .iter()
                .zip(kept)
                .for_each(|((place, _), array)| all.insert(*place, array));
            writer.write(&RecordBatch::try_new(schema.clone(), all).map_err(io::Error::other)?)?;
            written += count;
        }
        if writer.in_progress_size() > GROUP_BYTES {
            writer.flush()?;
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        match self {
            Self::Csv(writer, _) => {
                writer.into_inner().map_err(|error| error.into_error())?.finish()
            }
            Self::Parquet(writer, ..) => writer.into_inner()?.finish(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kept_text_is_a_number_only_if_that_is_written_the_same() {
        for (cells, expected) in [
            (&["36", "", "-2"][..], DataType::Int64),
            (&["36.0", "0.25"], DataType::Float64),
            (&["36", "36.0"], DataType::Utf8),
            (&["1", "007"], DataType::Utf8),
            (&["0.10"], DataType::Utf8),
            (&["1,50"], DataType::Utf8),
            (&["NaN"], DataType::Utf8),
            (&["9007199254740993.0"], DataType::Utf8),
        ] {
            let with = |kind: Kind, text: &&str| kind.with(Value::Untyped(text.as_bytes()));
            assert_eq!(cells.iter().fold(Kind::Unknown, with).data_type(), expected, "{cells:?}");
        }
    }

    #[test]
    fn a_kept_number_is_a_float_only_if_no_digit_is_lost() {
        let kind = |text: &str| Kind::Unknown.with(Value::Numeral(text.as_bytes()));
        for exact in ["0.10", "-2.5e-7", "0.30000000000000004", "0.0"] {
            assert_eq!(kind(exact), Kind::Double, "{exact}");
        }
        for long in ["1234567890123456.78", "9007199254740993.0", "1.0e999"] {
            assert_eq!(kind(long), Kind::Text, "{long}");
        }
    }
}
