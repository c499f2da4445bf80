//! An Arrow array of plain numbers or text, read as [`Value`]s with no packing in between.

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayAccessor, ArrayRef, PrimitiveArray};
use arrow_schema::DataType;

use crate::value::Value;

/// Up to this size a float64 holds every whole number, so it stands for the digits exactly.
const LARGEST_EXACT: u128 = 1 << f64::MANTISSA_DIGITS;

/// A failure, with the place of its row among those that were chosen.
type Outcome = Result<(), (usize, String)>;

/// The arrays that most columns are. The rows that a caller chooses must ascend.
pub(crate) struct Scalars<'a>(&'a ArrayRef);

/// Evaluates `$integers` with `$array` as its own type of integers, or else `$others`.
macro_rules! if_integers {
    ($array:ident, $integers:expr, $others:expr) => {
        if_integers!($array, $integers, $others; Int8 Int8Type, Int16 Int16Type, Int32 Int32Type,
            Int64 Int64Type, UInt8 UInt8Type, UInt16 UInt16Type, UInt32 UInt32Type, UInt64 UInt64Type)
    };
    ($array:ident, $integers:expr, $others:expr; $($variant:ident $type:ty),*) => {
        match $array.data_type() {
            $(DataType::$variant => {
                let $array = $array.as_primitive::<$type>();
                $integers
            })*
            _ => $others,
        }
    };
}

impl<'a> Scalars<'a> {
    /// `None` for an array of any other type.
    pub(super) fn of(array: &'a ArrayRef) -> Option<Self> {
        use DataType::*;
        let kind = array.data_type();
        (kind.is_integer() || matches!(kind, Float32 | Float64 | Utf8 | LargeUtf8 | Utf8View))
            .then_some(Self(array))
    }

    /// Calls `visit` on each of the `chosen` rows, for a caller that will make a number of it.
    #[inline]
    pub(crate) fn each_number(
        &self,
        chosen: &[usize],
        visit: impl FnMut(usize, Value) -> Result<(), String>,
    ) -> Outcome {
        let array = self.0;
        let is_exact = if_integers!(
            array,
            all_are(array, chosen, |number| number.unsigned_abs() <= LARGEST_EXACT),
            true
        );
        if !is_exact {
            return self.each_value(chosen, visit);
        }
        if_integers!(
            array,
            each(array, chosen, |number| Value::Double(i128::from(number) as i64 as f64), visit),
            self.each_other(chosen, visit)
        )
    }

    /// The same for any caller. Integers come as their digits.
    pub(crate) fn each_value(
        &self,
        chosen: &[usize],
        mut visit: impl FnMut(usize, Value) -> Result<(), String>,
    ) -> Outcome {
        let array = self.0;
        let numeral = |record, digits: &[u8]| {
            visit(record, if digits.is_empty() { Value::Missing } else { Value::Numeral(digits) })
        };
        if_integers!(array, each_in_digits(array, chosen, numeral), self.each_other(chosen, visit))
    }

    /// If they are whole numbers and none is negative, gives `visit` the digits of each chosen row, or
    /// nothing for a null. Otherwise it returns false.
    #[inline]
    pub(crate) fn each_in_digits(
        &self,
        chosen: &[usize],
        mut visit: impl FnMut(usize, &[u8]),
    ) -> bool {
        let array = self.0;
        let visit = |record, digits: &[u8]| {
            visit(record, digits);
            Ok(())
        };
        if_integers!(
            array,
            all_are(array, chosen, |number| number >= 0)
                && each_in_digits(array, chosen, visit).is_ok(),
            false
        )
    }

    #[inline]
    fn each_other(
        &self,
        chosen: &[usize],
        visit: impl FnMut(usize, Value) -> Result<(), String>,
    ) -> Outcome {
        let text = |text: &'a str| Value::Text(text.as_bytes());
        match self.0.data_type() {
            DataType::Float32 => {
                each(self.0.as_primitive::<Float32Type>(), chosen, Value::Single, visit)
            }
            DataType::Float64 => {
                each(self.0.as_primitive::<Float64Type>(), chosen, Value::Double, visit)
            }
            DataType::Utf8 => each(self.0.as_string::<i32>(), chosen, text, visit),
            DataType::LargeUtf8 => each(self.0.as_string::<i64>(), chosen, text, visit),
            _ => each(self.0.as_string_view(), chosen, text, visit),
        }
    }
}

#[inline]
fn all_are<T: ArrowPrimitiveType<Native: Into<i128>>>(
    array: &PrimitiveArray<T>,
    chosen: &[usize],
    test: impl Fn(i128) -> bool,
) -> bool {
    let (Some(&first), Some(&last)) = (chosen.first(), chosen.last()) else { return true };
    // With no early exit, so that it vectorises.
    array.values()[first..=last].iter().fold(true, |all, &number| all & test(number.into()))
}

#[inline]
fn each<'a, A: ArrayAccessor>(
    array: A,
    chosen: &[usize],
    value: impl Fn(A::Item) -> Value<'a>,
    mut visit: impl FnMut(usize, Value) -> Result<(), String>,
) -> Outcome {
    for (record, &at) in chosen.iter().enumerate() {
        let value = if array.is_valid(at) { value(array.value(at)) } else { Value::Missing };
        visit(record, value).map_err(|why| (record, why))?;
    }
    Ok(())
}

#[inline]
fn each_in_digits<T: ArrowPrimitiveType<Native: itoa::Integer>>(
    array: &PrimitiveArray<T>,
    chosen: &[usize],
    mut visit: impl FnMut(usize, &[u8]) -> Result<(), String>,
) -> Outcome {
    // Many are written before any is read. A processor stalls if it reads at once, in one piece, what it
    // has written in several.
    const TOGETHER: usize = 32;
    let mut buffers = [itoa::Buffer::new(); TOGETHER];
    for (first, chosen) in (0..).step_by(TOGETHER).zip(chosen.chunks(TOGETHER)) {
        let mut texts = [""; TOGETHER];
        for ((text, buffer), &at) in texts.iter_mut().zip(&mut buffers).zip(chosen) {
            let digits = buffer.format(array.value(at));
            *text = if array.is_valid(at) { digits } else { "" };
        }
        for (record, text) in (first..).zip(&texts[..chosen.len()]) {
            visit(record, text.as_bytes()).map_err(|why| (record, why))?;
        }
    }
    Ok(())
}
