//! From a cell to an array of numbers: a list, a vector of Spark's, or an image.

use std::io::Cursor;

use image::imageops::FilterType;
use image::{ImageDecoder, ImageReader};

use super::number::{Numbers, in_column};
use crate::lists::{self, NoList, SparseVector};
use crate::value::{Value, is_missing_number};

/// Vectors are read as float64, to be standardised before they are narrowed. Images need no such care.
pub(crate) trait Element: Copy + From<u8> {
    fn of(number: f64) -> Self;
}

impl Element for f32 {
    fn of(number: f64) -> Self {
        number as f32
    }
}

impl Element for f64 {
    fn of(number: f64) -> Self {
        number
    }
}

/// Appends the numbers of an array of `shape`, with NaN for each that is missing.
pub(crate) fn array<T: Element>(
    value: Value,
    (column, shape): (&str, &[usize]),
    out: &mut Vec<T>,
) -> Result<(), String> {
    let (start, width) = (out.len(), shape.iter().product::<usize>());
    let misfit = |found: usize| {
        let why = format!(
            "has {found} numbers, but its shape {shape:?} needs {width}; mend the row, or if it is a list of ids, name it in --sparse-features"
        );
        Err(in_column(column, &why))
    };
    match (value, sparse_vector(value)) {
        (_, Some(vector)) if vector.size != width => return misfit(vector.size),
        (_, Some(vector)) => {
            out.resize(start + width, T::from(0));
            for (index, number) in vector.entries {
                out[start + index] = T::of(Numbers::PLAIN.read(Value::Double(number), column)?);
            }
        }
        (Value::Text(file), _) if is_image(file) => pixels(file, shape, out).map_err(|why| {
            in_column(
                column,
                &format!("holds an image that can't be read ({why}); mend or remove it"),
            )
        })?,
        (other, _) => flatten(other, column, out)?,
    }
    match out.len() - start {
        0 => out.resize(start + width, T::of(f64::NAN)),
        found if found != width => return misfit(found),
        _ => {}
    }
    Ok(())
}

fn sparse_vector(value: Value) -> Option<SparseVector> {
    match value {
        Value::Untyped(text) | Value::Text(text) => SparseVector::read(text),
        _ => None,
    }
}

/// The places and numbers of a vector, without its zeros and missing values.
pub(super) fn entries(value: Value, column: &str) -> Result<Vec<(usize, f64)>, String> {
    let mut entries = match sparse_vector(value) {
        Some(vector) => vector.entries,
        None => {
            let mut all = Vec::new();
            flatten(value, column, &mut all)?;
            all.into_iter().enumerate().collect()
        }
    };
    entries.retain(|&(_, number)| number != 0.0 && !number.is_nan());
    Ok(entries)
}

/// Appends all the numbers in a cell, however many there are.
pub(crate) fn flatten<T: Element>(
    value: Value,
    column: &str,
    out: &mut Vec<T>,
) -> Result<(), String> {
    // Commas separate the items, so they are no part of a number.
    let number = |value| Numbers::PLAIN.read(value, column).map(T::of);
    match value {
        Value::Missing => {}
        Value::Pixels(bytes) => out.extend(bytes.iter().map(|&byte| T::from(byte))),
        Value::Untyped(text) | Value::Text(text) if is_missing_number(text) => {}
        Value::Untyped(text) | Value::Text(text) => match lists::bracketed(text, &mut Vec::new()) {
            Ok(list) if !text.iter().any(|byte| b";|".contains(byte)) => {
                flatten(list, column, out)?
            }
            Err(NoList::Shortened) => return Err(in_column(column, lists::SHORTENED)),
            _ => {
                let items =
                    text.split(|byte| b"[],;|".contains(byte) || byte.is_ascii_whitespace());
                for item in items.filter(|item| !item.is_empty()) {
                    out.push(number(Value::Untyped(item))?);
                }
            }
        },
        Value::List(items) => {
            for item in items.iter() {
                match item {
                    Value::List(_) => flatten(item, column, out)?,
                    _ => out.push(number(item)?),
                }
            }
        }
        single => out.push(number(single)?),
    }
    Ok(())
}

fn is_image(file: &[u8]) -> bool {
    file.starts_with(b"\x89PNG") || file.starts_with(b"\xff\xd8\xff")
}

/// The height and width of a PNG or JPEG file, and whether it is in colour.
pub(crate) fn image_shape(file: &[u8]) -> Option<([usize; 2], bool)> {
    let reader = is_image(file).then(|| ImageReader::new(Cursor::new(file)))?;
    let decoder = reader.with_guessed_format().ok()?.into_decoder().ok()?;
    let (width, height) = decoder.dimensions();
    Some(([height as usize, width as usize], decoder.color_type().has_color()))
}

fn pixels<T: Element>(file: &[u8], shape: &[usize], out: &mut Vec<T>) -> Result<(), String> {
    let (&[height, width] | &[height, width, 1 | 3]) = shape else {
        return Err(format!("its shape {shape:?} is not [height, width] or [height, width, 3]"));
    };
    // The library's limits refuse a header that claims over 512 MiB.
    let image =
        crate::source::guarded(|| image::load_from_memory(file).map_err(crate::source::damage));
    let (mut image, size) = (image.map_err(|e| e.to_string())?, (width as u32, height as u32));
    if (image.width(), image.height()) != size {
        image = image.resize_exact(size.0, size.1, FilterType::Triangle);
    }
    let bytes = if shape.get(2) == Some(&3) {
        image.into_rgb8().into_raw()
    } else {
        image.into_luma8().into_raw()
    };
    out.extend(bytes.into_iter().map(T::from));
    Ok(())
}
