//! From Arrow's arrays to packed values. A struct's fields are the columns `outer.inner`.

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::{DataType, Fields, TimeUnit};

use crate::lists::{SparseVector, VECTOR_FIELDS};
use crate::value::{self, MAX_DEPTH, Value, framed};

/// Appends the value in one row.
type Packer<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

#[derive(Clone, Debug)]
pub(super) struct Column {
    pub name: String,
    /// The names of the fields that lead to it.
    path: Vec<String>,
    /// Its numbers among Parquet's own columns. Empty if its type is of no use, and so isn't read.
    pub leaves: std::ops::Range<usize>,
    type_name: &'static str,
    /// Set if its integers are a duration's ticks.
    pub duration_unit: Option<TimeUnit>,
}

pub(super) fn columns(fields: &Fields) -> Vec<Column> {
    fn add(fields: &Fields, outer: &[String], leaf: &mut usize, all: &mut Vec<Column>) {
        for field in fields {
            let path = [outer, &[field.name().clone()]].concat();
            if let DataType::Struct(inner) = field.data_type() {
                if is_spark_vector(inner) {
                    let (name, leaves) = (path.join("."), *leaf..*leaf + leaves(field.data_type()));
                    all.push(Column {
                        name,
                        path: path.clone(),
                        leaves,
                        type_name: "",
                        duration_unit: None,
                    });
                }
                add(inner, &path, leaf, all);
                continue;
            }
            let unusable = unusable(field.data_type(), 0);
            let name = path.join(".").trim().to_owned();
            all.push(Column {
                name,
                path,
                leaves: *leaf..*leaf + usize::from(unusable.is_none()),
                type_name: unusable.unwrap_or_default(),
                duration_unit: None,
            });
            *leaf += leaves(field.data_type());
        }
    }
    let mut all = Vec::new();
    add(fields, &[], &mut 0, &mut all);
    all
}

fn is_spark_vector(fields: &Fields) -> bool {
    fields.len() == VECTOR_FIELDS.len()
        && VECTOR_FIELDS.iter().all(|name| fields.find(name).is_some())
}

fn leaves(data_type: &DataType) -> usize {
    match data_type {
        DataType::Struct(fields) => fields.iter().map(|field| leaves(field.data_type())).sum(),
        DataType::List(item) | DataType::Map(item, _) => leaves(item.data_type()),
        _ => 1,
    }
}

/// The name of a type that can't be read.
fn unusable(data_type: &DataType, depth: usize) -> Option<&'static str> {
    match data_type {
        DataType::List(item) if depth < MAX_DEPTH => unusable(item.data_type(), depth + 1),
        DataType::List(_) => Some("deeply nested list"),
        DataType::Map(..) => Some(if depth == 0 { "map" } else { "list of maps" }),
        DataType::Struct(_) => Some("list of structs"),
        DataType::Interval(_) => Some("interval"),
        _ => None,
    }
}

impl Column {
    /// One that a file lacks, though its table has it. All its values are missing.
    pub(super) fn absent(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            path: Vec::new(),
            leaves: 0..0,
            type_name: "",
            duration_unit: None,
        }
    }

    pub(super) fn packer<'a>(&'a self, batch: &'a RecordBatch) -> Packer<'a> {
        if self.path.is_empty() {
            return Box::new(|_, _| {});
        }
        let ticks = batch
            .column_by_name(&self.path[0])
            .and_then(|array| array.as_primitive_opt::<Int64Type>());
        if let Some((ticks, unit)) = ticks.zip(self.duration_unit) {
            return Box::new(move |row, out| {
                if ticks.is_valid(row) {
                    Value::Double(crate::durations::of_ticks(ticks.value(row) as f64, unit))
                        .pack(out);
                }
            });
        }
        let inner =
            |array: &'a ArrayRef, name: &String| array.as_struct_opt()?.column_by_name(name);
        let root = batch.column_by_name(&self.path[0]);
        // The reader has made the fields of a null struct null, unless they may never be.
        let structs: Vec<_> = (1..self.path.len())
            .filter_map(|len| self.path[1..len].iter().try_fold(root?, inner))
            .collect();
        match root
            .and_then(|root| self.path[1..].iter().try_fold(root, inner))
            .filter(|_| !self.leaves.is_empty())
        {
            Some(array) if structs.is_empty() => packer(array),
            Some(array) => {
                let pack = packer(array);
                Box::new(move |row, out| {
                    if structs.iter().all(|outer| outer.is_valid(row)) {
                        pack(row, out)
                    }
                })
            }
            None => Box::new(|_, out| Value::Unusable(self.type_name.as_bytes()).pack(out)),
        }
    }
}

fn pack_spark_vector([kind, parts @ ..]: &[Packer; 4], row: usize, out: &mut Vec<u8>) {
    let json = |pack: &Packer| {
        let mut packed = Vec::new();
        pack(row, &mut packed);
        Value::unpack(&packed).to_json().to_string()
    };
    match json(kind).as_str() {
        "1" => parts[2](row, out),
        _ => SparseVector::pack(parts.each_ref().map(json).each_ref().map(String::as_str), out),
    }
}

fn packer(array: &ArrayRef) -> Packer<'_> {
    macro_rules! each {
        ($typed:expr, |$values:ident, $row:ident, $out:ident| $pack:expr) => {{
            let $values = $typed;
            Box::new(move |$row, $out: &mut Vec<u8>| {
                if $values.is_valid($row) {
                    $pack
                }
            })
        }};
    }
    macro_rules! integers {
        ($type:ty) => {
            each!(array.as_primitive::<$type>(), |values, row, out| value::pack_integer(
                values.value(row),
                out
            ))
        };
    }
    macro_rules! decimals {
        ($type:ty) => {
            each!(array.as_primitive::<$type>(), |values, row, out| Value::Numeral(
                values.value_as_string(row).as_bytes()
            )
            .pack(out))
        };
    }
    // As a CSV file would have them. One beyond the calendar keeps its number.
    macro_rules! times {
        ($type:ty, $convert:ident) => {
            each!(array.as_primitive::<$type>(), |values, row, out| match values.$convert(row) {
                Some(time) => Value::Text(time.to_string().as_bytes()).pack(out),
                None => value::pack_integer(values.value(row), out),
            })
        };
    }
    match array.data_type() {
        DataType::Null => Box::new(|_, _| {}),
        DataType::Boolean => {
            each!(array.as_boolean(), |values, row, out| value::pack_truth(values.value(row), out))
        }
        DataType::Int8 => integers!(Int8Type),
        DataType::Int16 => integers!(Int16Type),
        DataType::Int32 => integers!(Int32Type),
        DataType::Int64 => integers!(Int64Type),
        DataType::UInt8 => integers!(UInt8Type),
        DataType::UInt16 => integers!(UInt16Type),
        DataType::UInt32 => integers!(UInt32Type),
        DataType::UInt64 => integers!(UInt64Type),
        DataType::Float16 => {
            each!(array.as_primitive::<Float16Type>(), |values, row, out| Value::Single(
                values.value(row).into()
            )
            .pack(out))
        }
        DataType::Float32 => {
            each!(array.as_primitive::<Float32Type>(), |values, row, out| Value::Single(
                values.value(row)
            )
            .pack(out))
        }
        DataType::Float64 => {
            each!(array.as_primitive::<Float64Type>(), |values, row, out| Value::Double(
                values.value(row)
            )
            .pack(out))
        }
        DataType::Decimal128(..) => decimals!(Decimal128Type),
        DataType::Decimal256(..) => decimals!(Decimal256Type),
        DataType::Utf8 => each!(array.as_string::<i32>(), |values, row, out| Value::Text(
            values.value(row).as_bytes()
        )
        .pack(out)),
        DataType::Binary => {
            each!(array.as_binary::<i32>(), |values, row, out| Value::Text(values.value(row))
                .pack(out))
        }
        DataType::FixedSizeBinary(_) => {
            each!(array.as_fixed_size_binary(), |values, row, out| Value::Text(values.value(row))
                .pack(out))
        }
        DataType::Date32 => times!(Date32Type, value_as_date),
        DataType::Time32(TimeUnit::Millisecond) => times!(Time32MillisecondType, value_as_time),
        DataType::Time64(TimeUnit::Microsecond) => times!(Time64MicrosecondType, value_as_time),
        DataType::Time64(TimeUnit::Nanosecond) => times!(Time64NanosecondType, value_as_time),
        DataType::Timestamp(TimeUnit::Millisecond, _) => {
            times!(TimestampMillisecondType, value_as_datetime)
        }
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            times!(TimestampMicrosecondType, value_as_datetime)
        }
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            times!(TimestampNanosecondType, value_as_datetime)
        }
        DataType::List(_) => {
            let pack = packer(array.as_list::<i32>().values());
            each!(array.as_list::<i32>(), |lists, row, out| {
                value::begin_list(out);
                for item in lists.value_offsets()[row]..lists.value_offsets()[row + 1] {
                    framed(out, |out| pack(item as usize, out));
                }
            })
        }
        DataType::Struct(fields) if is_spark_vector(fields) => {
            let field = |name| array.as_struct().column_by_name(name).expect("it has these fields");
            let packers = VECTOR_FIELDS.map(|name| packer(field(name)));
            each!(array.as_struct(), |vectors, row, out| pack_spark_vector(&packers, row, out))
        }
        other => Box::new(move |_, out| Value::Unusable(other.to_string().as_bytes()).pack(out)),
    }
}
