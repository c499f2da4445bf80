//! From a cell to a number, or to an array of them.

use std::io::Cursor;

use gradhive_core::quoted;
use image::imageops::FilterType;
use image::{ImageDecoder, ImageReader};

use crate::value::Value;

const MISSING_NUMBERS: [&str; 8] = ["", "?", "na", "n/a", "#n/a", "null", "none", "\\n"];

pub(crate) fn is_missing_number(text: &[u8]) -> bool {
    MISSING_NUMBERS.iter().any(|missing| text.eq_ignore_ascii_case(missing.as_bytes()))
}

/// A cell's number, or `None` if it is missing.
#[inline]
pub(crate) fn number(value: Value, column: &str) -> Result<Option<f32>, String> {
    match value {
        Value::Untyped(text) | Value::Numeral(text) => dense_value(text, column),
        other => typed_number(other, column),
    }
}

fn typed_number(value: Value, column: &str) -> Result<Option<f32>, String> {
    let number = match value.scalar().map_err(|why| in_column(column, &why))? {
        Value::Untyped(text) | Value::Numeral(text) | Value::Text(text) => {
            return dense_value(text.trim_ascii(), column);
        }
        Value::Single(number) => number.into(),
        Value::Double(number) => number,
        _ => f64::NAN,
    };
    match number as f32 {
        single if single.is_infinite() => Err(in_column(
            column,
            &format!("holds {number:e}, which is not a finite float32; mend the row"),
        )),
        single => Ok(Some(single).filter(|single| !single.is_nan())),
    }
}

#[cold]
pub(crate) fn in_column(column: &str, why: &str) -> String {
    format!("column {} {why}", quoted(column))
}

#[inline]
fn dense_value(text: &[u8], column: &str) -> Result<Option<f32>, String> {
    if let Some(value) = short_decimal(text) {
        return Ok(Some(value));
    }
    match fast_float2::parse::<f32, _>(text) {
        Ok(value) if value.is_finite() => Ok(Some(value)),
        Ok(value) if value.is_nan() => Ok(None),
        _ if is_missing_number(text) => Ok(None),
        _ if text.eq_ignore_ascii_case(b"true") => Ok(Some(1.0)),
        _ if text.eq_ignore_ascii_case(b"false") => Ok(Some(0.0)),
        _ => Err(not_a_number(text, column)),
    }
}

/// Up to seven digits, perhaps with a point, as most cells are. The digits and the power of ten are
/// both exact in float32, so their quotient is rounded as a full parser would round it.
#[inline(always)]
pub(super) fn short_decimal(text: &[u8]) -> Option<f32> {
    const POWERS: [f32; 7] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6];
    if !(1..=POWERS.len()).contains(&text.len()) || text == b"." {
        return None;
    }
    let (mut digits, mut decimals) = (0, None);
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = 10 * digits + i32::from(byte - b'0'),
            b'.' if decimals.is_none() => decimals = Some(text.len() - 1 - at),
            _ => return None,
        }
    }
    Some(digits as f32 / POWERS[decimals.unwrap_or(0)])
}

#[cold]
fn not_a_number(text: &[u8], column: &str) -> String {
    if text.eq_ignore_ascii_case(column.as_bytes()) {
        return "this row repeats the header; remove it, or give the joined files one by one"
            .into();
    }
    let remedy = match text.iter().any(u8::is_ascii_digit) {
        true => "write numbers with a decimal point and no commas, spaces or units",
        false => "mend the row",
    };
    let (text, column) = (quoted(&String::from_utf8_lossy(text)), quoted(column));
    format!(
        "{text} in column {column} is not a finite number; {remedy}, or name the column in --sparse-features"
    )
}

/// Appends the numbers of an array of `shape`, with NaN for each that is missing.
pub(crate) fn array(
    value: Value,
    (column, shape): (&str, &[usize]),
    out: &mut Vec<f32>,
) -> Result<(), String> {
    let (start, width) = (out.len(), shape.iter().product::<usize>());
    match value {
        Value::Text(file) if is_image(file) => pixels(file, shape, out).map_err(|why| {
            in_column(
                column,
                &format!("holds an image that can't be read ({why}); mend or remove it"),
            )
        })?,
        other => flatten(other, column, out)?,
    }
    match out.len() - start {
        0 => out.resize(start + width, f32::NAN),
        found if found != width => {
            return Err(in_column(
                column,
                &format!(
                    "has {found} numbers, but its shape {shape:?} needs {width}; mend the row, or if it is a list of ids, name it in --sparse-features"
                ),
            ));
        }
        _ => {}
    }
    Ok(())
}

fn flatten(value: Value, column: &str, out: &mut Vec<f32>) -> Result<(), String> {
    let mut push = |value| number(value, column).map(|number| out.push(number.unwrap_or(f32::NAN)));
    match value {
        Value::Missing => {}
        Value::Pixels(bytes) => out.extend(bytes.iter().map(|&byte| f32::from(byte))),
        Value::Untyped(text) | Value::Text(text) if is_missing_number(text) => {}
        Value::Untyped(text) | Value::Text(text) => {
            let items = text.split(|byte| b"[],;|".contains(byte) || byte.is_ascii_whitespace());
            items
                .filter(|item| !item.is_empty())
                .try_for_each(|item| push(Value::Untyped(item)))?;
        }
        Value::List(items) => {
            for item in items.iter() {
                match item {
                    Value::List(_) => flatten(item, column, out)?,
                    _ => out.push(number(item, column)?.unwrap_or(f32::NAN)),
                }
            }
        }
        single => push(single)?,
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

fn pixels(file: &[u8], shape: &[usize], out: &mut Vec<f32>) -> Result<(), String> {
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
    out.extend(bytes.into_iter().map(f32::from));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_decimals_have_the_bits_that_the_standard_parser_gives() {
        let odd =
            ["", ".", "1.2.", "-1", "1e3", "5.", ".5", "9999999", "16777217"].map(String::from);
        let points = (0..1_000_000).step_by(7).map(|number| {
            let mut text = number.to_string();
            text.insert(number % (text.len() + 1), '.');
            text
        });
        for text in points.chain(odd) {
            let found = dense_value(text.as_bytes(), "x").ok().flatten();
            assert_eq!(found, text.parse().ok(), "{text}");
        }
    }
}
