//! From a table's distinct rows to a model's input, and back for the gradient.

use std::ops::Range;

use super::Lookup;
use crate::Ids;

/// Adds `weight` times row `row` to vector `slot` of the output.
#[derive(Clone, Copy, Debug)]
struct Term {
    slot: u32,
    row: u32,
    weight: f32,
}

/// A linear map from some columns of a table's rows to `slots` vectors.
#[derive(Debug)]
pub struct Gather {
    terms: Vec<Term>,
    row_width: usize,
    columns: Range<usize>,
}

impl Gather {
    /// `[records, features, columns]`: the weighted sum of each record's rows in each feature.
    /// A feature comes with its entry of [`Lookup::positions`].
    pub fn pooled(features: &[(&Ids, &[u32])], row_width: usize, columns: Range<usize>) -> Self {
        let records = features.first().map_or(0, |(ids, _)| ids.records());
        let mut terms = Vec::with_capacity(features.iter().map(|(_, rows)| rows.len()).sum());
        if features.iter().all(|(ids, _)| ids.is_single_valued()) {
            for record in 0..records {
                let slots = (record * features.len()) as u32..;
                let term = |(&(_, rows), slot): (&(_, &[u32]), _)| Term {
                    slot,
                    row: rows[record],
                    weight: 1.0,
                };
                terms.extend(features.iter().zip(slots).map(term));
            }
            return Self { terms, row_width, columns };
        }
        for record in 0..records {
            for (feature, (ids, rows)) in features.iter().enumerate() {
                let slot = (record * features.len() + feature) as u32;
                for at in ids.span(record) {
                    terms.push(Term { slot, row: rows[at], weight: ids.weight(at) });
                }
            }
        }
        Self { terms, row_width, columns }
    }

    /// `[records, length, columns]`: each record's weighted rows in order, then zeros.
    pub fn padded(
        (ids, rows): (&Ids, &[u32]),
        length: usize,
        row_width: usize,
        columns: Range<usize>,
    ) -> Self {
        let mut terms = Vec::with_capacity(rows.len());
        for record in 0..ids.records() {
            for (slot, at) in ((record * length) as u32..).zip(ids.span(record)) {
                terms.push(Term { slot, row: rows[at], weight: ids.weight(at) });
            }
        }
        Self { terms, row_width, columns }
    }

    /// Adds the gathered vectors to `output`, which starts as zeros.
    pub fn forward(&self, rows: &[f32], output: &mut [f32]) {
        self.each_term(|term, slot, row| add_scaled(&mut output[slot], &rows[row], term.weight));
    }

    /// Adds the output's gradient to the rows', in a fixed order.
    pub fn backward(&self, output_gradient: &[f32], into: &mut RowGradients) {
        let (values, present) = (into.values.as_mut_slice(), into.present.as_mut_slice());
        self.each_term(|term, slot, row| {
            add_scaled(&mut values[row], &output_gradient[slot], term.weight);
            present[term.row as usize] = true;
        });
    }

    /// Calls `visit` with each term's place in the output and in the rows.
    #[inline(always)]
    fn each_term(&self, mut visit: impl FnMut(Term, Range<usize>, Range<usize>)) {
        let (row_width, first) = (self.row_width, self.columns.start);
        let width = self.columns.len();
        for &term in &self.terms {
            let (slot, row) = (term.slot as usize * width, term.row as usize * row_width + first);
            visit(term, slot..slot + width, row..row + width);
        }
    }
}

#[inline]
fn add_scaled(sum: &mut [f32], values: &[f32], weight: f32) {
    // Fixed-size blocks, because rows are too short for the compiler's own loop unrolling.
    let ((sum_blocks, sum_tail), (blocks, tail)) =
        (sum.as_chunks_mut::<8>(), values.as_chunks::<8>());
    for (sum, values) in sum_blocks.iter_mut().zip(blocks) {
        *sum = std::array::from_fn(|lane| sum[lane] + weight * values[lane]);
    }
    for (sum, value) in sum_tail.iter_mut().zip(tail) {
        *sum += weight * value;
    }
}

/// The gradient of each row of a [`Lookup`].
#[derive(Clone, Debug, Default)]
pub struct RowGradients {
    /// `[rows, width]`.
    pub values: Vec<f32>,
    /// False for a row that the loss didn't use: it is not pushed.
    pub present: Vec<bool>,
}

impl RowGradients {
    /// Makes every row of `lookup` absent.
    pub fn reset(&mut self, lookup: &Lookup, width: usize) {
        self.values.clear();
        self.values.resize(lookup.ids.len() * width, 0.0);
        self.present.clear();
        self.present.resize(lookup.ids.len(), false);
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
        let gather = Gather::pooled(&[(&lists(), &[2, 0])], 2, 1..2);
        let mut output = [0.0; 2];
        gather.forward(&ROWS, &mut output);
        assert_eq!(output, [7.0, 0.0]);

        let mut gradients = RowGradients { values: vec![0.0; 6], present: vec![false; 3] };
        gather.backward(&[10.0, 20.0], &mut gradients);
        assert_eq!(gradients.values, [0.0, 5.0, 0.0, 0.0, 0.0, 10.0]);
        assert_eq!(gradients.present, [true, false, true]);
    }

    #[test]
    fn padding_keeps_order_and_leaves_zeros() {
        let mut output = [0.0; 8];
        Gather::padded((&lists(), &[2, 0]), 2, 2, 0..2).forward(&ROWS, &mut output);
        assert_eq!(output, [5.0, 6.0, 0.5, 1.0, 0.0, 0.0, 0.0, 0.0]);
    }
}
