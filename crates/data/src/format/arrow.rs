//! From Arrow's arrays to packed values. A struct's fields are the columns `outer.inner`.

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, Int64Array, RecordBatch};
use arrow_schema::{DataType, Fields, TimeUnit};

use super::scalars::Scalars;
use crate::lists::{SparseVector, VECTOR_FIELDS};
use crate::value::{self, MAX_DEPTH, Value, framed};

/// Appends the value in one row.
pub(crate) type Packer<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

#[derive(Clone, Debug)]
pub(crate) struct Column {
    pub name: String,
    /// The names of the fields that lead to it.
    path: Vec<String>,
    /// Its numbers among Parquet's own columns. Empty if its type is of no use, and so isn't read.
    pub leaves: std::ops::Range<usize>,
    type_name: &'static str,
    /// Set if its integers are a duration's ticks.
    pub duration_unit: Option<TimeUnit>,
}

pub(crate) fn columns(fields: &Fields) -> Vec<Column> {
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
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            match depth < MAX_DEPTH {
                true => unusable(item.data_type(), depth + 1),
                false => Some("deeply nested list"),
            }
        }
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

    /// Its values in `batch`, if they are plain and inside nothing.
    pub(crate) fn scalars<'a>(&self, batch: &'a RecordBatch) -> Option<Scalars<'a>> {
        let [name] = &self.path[..] else { return None };
        batch.column_by_name(name).filter(|_| self.duration_unit.is_none()).and_then(Scalars::of)
    }

    pub(crate) fn packer<'a>(&'a self, batch: &'a RecordBatch) -> Packer<'a> {
        if self.path.is_empty() {
            return Box::new(|_, _| {});
        }
        let root = batch.column_by_name(&self.path[0]);
        if let Some((ticks, unit)) = root.and_then(ticks).zip(self.duration_unit) {
            return Box::new(move |row, out| {
                if ticks.is_valid(row) {
                    Value::Double(crate::durations::of_ticks(ticks.value(row) as f64, unit))
                        .pack(out);
                }
            });
        }
        let inner =
            |array: &'a ArrayRef, name: &String| array.as_struct_opt()?.column_by_name(name);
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

/// The counts in an array of durations, which Parquet gives as plain integers.
fn ticks(array: &ArrayRef) -> Option<Int64Array> {
    Some(match array.data_type() {
        DataType::Int64 => array.as_primitive().clone(),
        DataType::Duration(unit) => match unit {
            TimeUnit::Second => array.as_primitive::<DurationSecondType>().reinterpret_cast(),
            TimeUnit::Millisecond => {
                array.as_primitive::<DurationMillisecondType>().reinterpret_cast()
            }
            TimeUnit::Microsecond => {
                array.as_primitive::<DurationMicrosecondType>().reinterpret_cast()
            }
            TimeUnit::Nanosecond => {
                array.as_primitive::<DurationNanosecondType>().reinterpret_cast()
            }
        },
        _ => return None,
    })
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
    macro_rules! texts {
        ($typed:expr) => {
            each!($typed, |values, row, out| Value::Text(values.value(row).as_ref()).pack(out))
        };
    }
    // The closure gives where a row's items start.
    macro_rules! lists {
        ($typed:expr, |$lists:ident, $row:ident| $start:expr) => {{
            let $lists = $typed;
            let (pack, start) = (packer($lists.values()), move |$row: usize| $start as usize);
            each!($lists, |lists, row, out| {
                value::begin_list(out);
                (start(row)..start(row + 1)).for_each(|item| framed(out, |out| pack(item, out)));
            })
        }};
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
        DataType::Decimal32(..) => decimals!(Decimal32Type),
        DataType::Decimal64(..) => decimals!(Decimal64Type),
        DataType::Decimal128(..) => decimals!(Decimal128Type),
        DataType::Decimal256(..) => decimals!(Decimal256Type),
        DataType::Utf8 => texts!(array.as_string::<i32>()),
        DataType::LargeUtf8 => texts!(array.as_string::<i64>()),
        DataType::Utf8View => texts!(array.as_string_view()),
        DataType::Binary => texts!(array.as_binary::<i32>()),
        DataType::LargeBinary => texts!(array.as_binary::<i64>()),
        DataType::BinaryView => texts!(array.as_binary_view()),
        DataType::FixedSizeBinary(_) => texts!(array.as_fixed_size_binary()),
        DataType::Duration(_) => {
            each!(ticks(array).expect("it is a duration"), |values, row, out| {
                value::pack_integer(values.value(row), out)
            })
        }
        DataType::Date64 => times!(Date64Type, value_as_date),
        DataType::Time32(TimeUnit::Second) => times!(Time32SecondType, value_as_time),
        DataType::Timestamp(TimeUnit::Second, _) => times!(TimestampSecondType, value_as_datetime),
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
            lists!(array.as_list::<i32>(), |lists, row| lists.value_offsets()[row])
        }
        DataType::LargeList(_) => {
            lists!(array.as_list::<i64>(), |lists, row| lists.value_offsets()[row])
        }
        &DataType::FixedSizeList(_, len) => {
            lists!(array.as_fixed_size_list(), |_lists, row| row * len as usize)
        }
        // With no values, every key is null.
        DataType::Dictionary(..) if array.as_any_dictionary().values().is_empty() => {
            Box::new(|_, _| {})
        }
        DataType::Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            let (pack, keys) = (packer(dictionary.values()), dictionary.normalized_keys());
            each!(array, |values, row, out| pack(keys[row], out))
        }
        DataType::Struct(fields) if is_spark_vector(fields) => {
            let field = |name| array.as_struct().column_by_name(name).expect("it has these fields");
            let packers = VECTOR_FIELDS.map(|name| packer(field(name)));
            each!(array.as_struct(), |vectors, row, out| pack_spark_vector(&packers, row, out))
        }
        other => Box::new(move |_, out| Value::Unusable(other.to_string().as_bytes()).pack(out)),
    }
}
