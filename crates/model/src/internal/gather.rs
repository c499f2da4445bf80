//! From a table's distinct rows to a model's input, and back for the gradient.

use std::ops::Range;

use super::Lookup;
use super::pairs::blockwise;
use crate::Ids;

/// Adds `weight` times row `row` to vector `slot` of a record's output.
#[derive(Clone, Copy, Debug)]
struct Term {
    slot: u32,
    row: u32,
    weight: f32,
}

/// A linear map from some columns of a table's rows to `slots` vectors for each record.
#[derive(Debug)]
pub struct Gather {
    terms: Vec<Term>,
    /// Where each record's terms end.
    ends: Vec<usize>,
    slots: usize,
    row_width: usize,
    columns: Range<usize>,
}

impl Gather {
    /// `[records, features, columns]`: the weighted sum of each record's rows in each feature.
    /// A feature comes with its entry of [`Lookup::positions`].
    pub fn pooled(features: &[(&Ids, &[u32])], row_width: usize, columns: Range<usize>) -> Self {
        let records = features.first().map_or(0, |(ids, _)| ids.records());
        let mut terms = Vec::with_capacity(features.iter().map(|(_, rows)| rows.len()).sum());
        let is_plain = features.iter().all(|(ids, _)| ids.is_single_valued());
        let add = |record: usize| {
            let slots = features.iter().zip(0..);
            if is_plain {
                terms.extend(slots.map(|(&(_, rows), slot)| Term {
                    slot,
                    row: rows[record],
                    weight: 1.0,
                }));
            } else {
                for ((ids, rows), slot) in slots {
                    terms.extend(ids.span(record).map(|at| Term {
                        slot,
                        row: rows[at],
                        weight: ids.weight(at),
                    }));
                }
            }
            terms.len()
        };
        let ends = (0..records).map(add).collect();
        Self { terms, ends, slots: features.len(), row_width, columns }
    }

    /// `[records, length, columns]`: each record's weighted rows in order, then zeros.
    pub fn padded(
        (ids, rows): (&Ids, &[u32]),
        length: usize,
        row_width: usize,
        columns: Range<usize>,
    ) -> Self {
        let mut terms = Vec::with_capacity(rows.len());
        let add = |record: usize| {
            terms.extend(ids.span(record).zip(0..).map(|(at, slot)| Term {
                slot,
                row: rows[at],
                weight: ids.weight(at),
            }));
            terms.len()
        };
        let ends = (0..ids.records()).map(add).collect();
        Self { terms, ends, slots: length, row_width, columns }
    }

    /// Values in one record's output.
    pub fn record_values(&self) -> usize {
        self.slots * self.columns.len()
    }

    /// Sets `output` to the gathered vectors.
    pub fn forward(&self, rows: &[f32], output: &mut [f32]) {
        // A record at a time, so that it is cleared and filled in the nearest cache.
        for (terms, output) in self.by_record().zip(output.chunks_mut(self.record_values().max(1)))
        {
            output.fill(0.0);
            self.each_term(terms, |term, slot, row| {
                add_scaled(&mut output[slot], &rows[row], term.weight)
            });
        }
    }

    /// Adds the output's gradient to the rows', in a fixed order. `of_record` sets one record's.
    pub fn backward(&self, into: &mut RowGradients, mut of_record: impl FnMut(usize, &mut [f32])) {
        let (values, present) = (into.values.as_mut_slice(), into.present.as_mut_slice());
        let mut gradient = vec![0.0; self.record_values()];
        for (record, terms) in self.by_record().enumerate() {
            of_record(record, &mut gradient);
            self.each_term(terms, |term, slot, row| {
                add_scaled(&mut values[row], &gradient[slot], term.weight);
                present[term.row as usize] = true;
            });
        }
    }

    fn by_record(&self) -> impl Iterator<Item = &[Term]> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| &self.terms[start..end])
    }

    /// Calls `visit` with each term's place in its record's output and in the rows.
    #[inline(always)]
    fn each_term(&self, terms: &[Term], mut visit: impl FnMut(Term, Range<usize>, Range<usize>)) {
        let (row_width, first) = (self.row_width, self.columns.start);
        macro_rules! all {
            ($width:expr) => {
                for &term in terms {
                    let (slot, row) =
                        (term.slot as usize * $width, term.row as usize * row_width + first);
                    visit(term, slot..slot + $width, row..row + $width);
                }
            };
        }
        // The commonest widths get loops of their own, with no loop inside.
        match self.columns.len() {
            1 => all!(1),
            16 => all!(16),
            width => all!(width),
        }
    }
}

#[inline(always)]
fn add_scaled(sum: &mut [f32], values: &[f32], weight: f32) {
    blockwise(sum, values, values, |sum, value, _| sum + weight * value);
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
        gather.backward(&mut gradients, |record, gradient| gradient.fill([10.0, 20.0][record]));
        assert_eq!(gradients.values, [0.0, 5.0, 0.0, 0.0, 0.0, 10.0]);
        assert_eq!(gradients.present, [true, false, true]);
    }

    #[test]
    fn padding_keeps_order_and_leaves_zeros() {
        let mut output = [9.0; 8];
        Gather::padded((&lists(), &[2, 0]), 2, 2, 0..2).forward(&ROWS, &mut output);
        assert_eq!(output, [5.0, 6.0, 0.5, 1.0, 0.0, 0.0, 0.0, 0.0]);
    }
}
