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
        for term in &self.terms {
            add_scaled(&mut output[self.slot(term)], &rows[self.row(term)], term.weight);
        }
    }

    /// Adds the output's gradient to the rows', in a fixed order.
    pub fn backward(&self, output_gradient: &[f32], into: &mut RowGradients) {
        for term in &self.terms {
            let gradient = &output_gradient[self.slot(term)];
            add_scaled(&mut into.values[self.row(term)], gradient, term.weight);
            into.present[term.row as usize] = true;
        }
    }

    #[inline]
    fn slot(&self, term: &Term) -> Range<usize> {
        let start = term.slot as usize * self.columns.len();
        start..start + self.columns.len()
    }

    #[inline]
    fn row(&self, term: &Term) -> Range<usize> {
        let start = term.row as usize * self.row_width;
        start + self.columns.start..start + self.columns.end
    }
}

#[inline]
fn add_scaled(sum: &mut [f32], values: &[f32], weight: f32) {
    for (sum, value) in sum.iter_mut().zip(values) {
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
