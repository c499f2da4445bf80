//! From a table's distinct rows to a model's input, and back for the gradient.

use std::ops::Range;

use multiversion::multiversion;

use super::pairs::blockwise;
use crate::Ids;
use crate::engine::RowGradients;
use crate::floats::Floats;

/// Adds `weight` times row `row` to vector `slot` of a record's output.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Term {
    pub slot: usize,
    pub row: usize,
    pub weight: f32,
}

/// A feature, with its entry of [`Lookup::positions`](crate::lookup::Lookup::positions).
type Feature<'a> = (&'a Ids, &'a [u32]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Slots {
    /// One for each feature, which has one row of weight 1.
    Plain,
    /// One for each feature.
    Pooled,
    /// This many, for the rows of one feature.
    Padded(usize),
}

/// A linear map from some columns of a table's rows to a number of vectors for each record.
#[derive(Debug)]
pub struct Gather<'a> {
    features: Vec<Feature<'a>>,
    slots: Slots,
    row_width: usize,
    columns: Range<usize>,
}

/// Runs `$work` with the commonest widths as constants, so that their loops have no loop inside.
macro_rules! with_width {
    ($width:ident = $value:expr, $work:expr) => {
        match $value {
            1 => with_width!(@ $width = 1, $work),
            8 => with_width!(@ $width = 8, $work),
            16 => with_width!(@ $width = 16, $work),
            other => with_width!(@ $width = other, $work),
        }
    };
    (@ $width:ident = $value:expr, $work:expr) => {{
        let $width: usize = $value;
        $work
    }};
}
pub(super) use with_width;

impl<'a> Gather<'a> {
    /// `[records, features, columns]`: the weighted sum of each record's rows in each feature.
    pub fn pooled(features: Vec<Feature<'a>>, row_width: usize, columns: Range<usize>) -> Self {
        let is_plain = features.iter().all(|(ids, _)| ids.is_single_valued());
        let slots = if is_plain { Slots::Plain } else { Slots::Pooled };
        Self { features, slots, row_width, columns }
    }

    /// `[records, length, row_width]`: each record's weighted rows in order, then zeros.
    pub fn padded(feature: Feature<'a>, length: usize, row_width: usize) -> Self {
        let slots = Slots::Padded(length);
        Self { features: vec![feature], slots, row_width, columns: 0..row_width }
    }

    /// The part of each row that is taken.
    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// Vectors in one record's output.
    pub fn slots(&self) -> usize {
        if let Slots::Padded(length) = self.slots { length } else { self.features.len() }
    }

    /// Values in one record's output.
    pub fn record_values(&self) -> usize {
        self.slots() * self.columns.len()
    }

    /// Whether each slot has exactly one term, of weight 1.
    pub fn is_plain(&self) -> bool {
        self.slots == Slots::Plain
    }

    /// Calls `visit` on a record's terms, by slot.
    #[inline(always)]
    pub fn each_term(&self, record: usize, mut visit: impl FnMut(Term)) {
        if self.is_plain() {
            for (slot, (_, rows)) in self.features.iter().enumerate() {
                visit(Term { slot, row: rows[record] as usize, weight: 1.0 });
            }
            return;
        }
        for (feature, (ids, rows)) in self.features.iter().enumerate() {
            for (place, at) in ids.span(record).enumerate() {
                let slot = if self.slots == Slots::Pooled { feature } else { place };
                visit(Term { slot, row: rows[at] as usize, weight: ids.weight(at) });
            }
        }
    }

    /// Sets `output` to one record's vectors.
    pub fn forward(&self, record: usize, rows: &[f32], output: &mut [f32]) {
        forward(self, record, rows, output);
    }

    /// Adds the `gradient` of one record's vectors to its rows'.
    pub fn backward(&self, record: usize, gradient: &[f32], into: &mut RowSums) {
        backward(self, record, gradient, &mut into.values, &mut into.present);
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn forward(gather: &Gather, record: usize, rows: &[f32], output: &mut [f32]) {
    let (stride, first, is_plain) = (gather.row_width, gather.columns.start, gather.is_plain());
    if !is_plain {
        output.fill(0.0);
    }
    with_width!(width = gather.columns.len(), {
        gather.each_term(
            record,
            #[inline(always)]
            |Term { slot, row, weight }| {
                let vector = &mut output[slot * width..][..width];
                let row = &rows[row * stride + first..][..width];
                if is_plain { vector.copy_from_slice(row) } else { add_scaled(vector, row, weight) }
            },
        )
    })
}

#[multiversion(targets("x86_64+avx2"))]
fn backward(
    gather: &Gather,
    record: usize,
    gradient: &[f32],
    sums: &mut [f32],
    present: &mut [bool],
) {
    let (stride, first) = (gather.row_width, gather.columns.start);
    with_width!(width = gather.columns.len(), {
        gather.each_term(
            record,
            #[inline(always)]
            |Term { slot, row, weight }| {
                let sum = &mut sums[row * stride + first..][..width];
                add_scaled(sum, &gradient[slot * width..][..width], weight);
                present[row] = true;
            },
        )
    })
}

/// Adds `weight` times a row's `values` to `sum`.
#[inline(always)]
fn add_scaled(sum: &mut [f32], values: &[f32], weight: f32) {
    blockwise(sum, values, values, |sum, value, _| sum + weight * value);
}

/// [`RowGradients`] while they are being added up.
#[derive(Debug)]
pub struct RowSums {
    pub(super) values: Vec<f32>,
    pub(super) present: Vec<bool>,
}

impl RowSums {
    /// Every row absent.
    pub fn new(rows: usize, width: usize) -> Self {
        Self { values: vec![0.0; rows * width], present: vec![false; rows] }
    }
}

impl From<RowSums> for RowGradients {
    fn from(RowSums { values, present }: RowSums) -> Self {
        Self { values: Floats::new(values), present }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROWS: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

    fn lists() -> Ids {
        let mut ids = Ids::default();
        ids.push_list([(0, 1.0), (0, 0.5)]);
        ids.push_list([]);
        ids
    }

    #[test]
    fn pooling_sums_weighted_rows_and_its_gradient_is_the_transpose() {
        let (ids, mut sums) = (lists(), RowSums::new(3, 2));
        let gather = Gather::pooled(vec![(&ids, &[2, 0])], 2, 1..2);
        for (record, expected, gradient) in [(0, 7.0, 10.0), (1, 0.0, 20.0)] {
            let mut output = [9.0];
            gather.forward(record, &ROWS, &mut output);
            assert_eq!(output, [expected]);
            gather.backward(record, &[gradient], &mut sums);
        }
        assert_eq!(sums.values, [0.0, 5.0, 0.0, 0.0, 0.0, 10.0]);
        assert_eq!(sums.present, [true, false, true]);
    }

    #[test]
    fn padding_keeps_order_and_leaves_zeros() {
        let (ids, mut output) = (lists(), [[9.0; 4]; 2]);
        let gather = Gather::padded((&ids, &[2, 0]), 2, 2);
        (0..2).for_each(|record| gather.forward(record, &ROWS, &mut output[record]));
        assert_eq!(output, [[5.0, 6.0, 0.5, 1.0], [0.0; 4]]);
    }
}
