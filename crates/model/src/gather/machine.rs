//! A factorization machine in one pass each way, for features that have one row a record.
//!
//! A row is a vector `v`, then a weight `w`. A record's score is `Σ w[i] + Σ(i<j) v[i]·v[j]`, and its
//! vectors are also laid side by side for a network.

use multiversion::multiversion;

use super::RowSums;
use crate::prefetch::prefetch;

/// One minibatch's, between its two passes.
#[derive(Debug)]
pub struct Machine {
    /// `[records, features]`: where each one's row starts.
    starts: Vec<u32>,
    features: usize,
    dim: usize,
    /// `[records, dim]`: the sum of each record's vectors.
    sums: Vec<f32>,
}

/// Calls `$block::<N>(column, …)` for runs of `N` columns, which stay in registers.
macro_rules! in_blocks {
    ($dim:expr, $block:ident($($argument:expr),*)) => {{
        let mut column = 0;
        in_blocks!(@ 16, column, $dim, $block($($argument),*));
        in_blocks!(@ 4, column, $dim, $block($($argument),*));
        in_blocks!(@ 1, column, $dim, $block($($argument),*));
    }};
    (@ $len:literal, $column:ident, $dim:expr, $block:ident($($argument:expr),*)) => {
        while $dim - $column >= $len {
            $block::<$len>($column, $($argument),*);
            $column += $len;
        }
    };
}

impl Machine {
    /// For `features`, each with its entry of [`Lookup::positions`](crate::lookup::Lookup::positions), whose
    /// rows have fewer than 2^32 values in all.
    pub fn new(features: &[Vec<u32>], dim: usize) -> Self {
        let records = features.first().map_or(0, Vec::len);
        let mut starts = vec![0; records * features.len()];
        for (feature, positions) in features.iter().enumerate() {
            for (record, position) in starts.chunks_exact_mut(features.len()).zip(positions) {
                record[feature] = position * (dim as u32 + 1);
            }
        }
        Self { starts, features: features.len(), dim, sums: vec![0.0; records * dim] }
    }

    /// Sets each record's score, and its part of `joined` to its vectors and then its `dense` values.
    pub fn forward(&mut self, rows: &[f32], dense: &[f32], joined: &mut [f32], scores: &mut [f32]) {
        forward(self, rows, dense, joined, scores);
    }

    /// The rows' gradients, from those of each record's `joined` values and of its score.
    pub fn backward<'a>(
        &self,
        rows: &[f32],
        joined: impl Fn(usize) -> &'a [f32],
        slopes: &[f32],
    ) -> RowSums {
        let mut values = vec![0.0; rows.len()];
        for (record, &slope) in slopes.iter().enumerate() {
            backward(self, record, joined(record), slope, &mut values);
        }
        leave_out_own(self.dim, rows, &mut values);
        RowSums { values, present: vec![true; rows.len() / (self.dim + 1)] }
    }

    /// A record's rows. Those of the next are prefetched from `values`.
    #[inline(always)]
    fn rows_of(&self, record: usize, values: &[f32]) -> &[u32] {
        let (own, later) = self.starts[record * self.features..].split_at(self.features);
        for &start in later.iter().take(self.features) {
            let row = values.as_ptr().wrapping_add(start as usize);
            prefetch(row.addr(), 1);
            prefetch(row.wrapping_add(self.dim).addr(), 1);
        }
        own
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn forward(
    machine: &mut Machine,
    rows: &[f32],
    dense: &[f32],
    joined: &mut [f32],
    scores: &mut [f32],
) {
    let (dim, dense_width) = (machine.dim, dense.len() / scores.len());
    let mut sums = std::mem::take(&mut machine.sums);
    let outputs = joined.chunks_exact_mut(machine.features * dim + dense_width).zip(scores);
    for (record, ((joined, score), sum)) in outputs.zip(sums.chunks_exact_mut(dim)).enumerate() {
        let starts = machine.rows_of(record, rows);
        let (vectors, rest) = joined.split_at_mut(starts.len() * dim);
        *score = starts.iter().map(|&start| rows[start as usize + dim]).sum();
        in_blocks!(dim, gather(starts, rows, vectors, sum, score));
        rest.copy_from_slice(&dense[record * dense_width..][..dense_width]);
    }
    machine.sums = sums;
}

#[inline(always)]
fn run<const N: usize>(values: &[f32], start: usize) -> [f32; N] {
    *values[start..].first_chunk().expect("the run is inside its row")
}

#[inline(always)]
fn gather<const N: usize>(
    column: usize,
    starts: &[u32],
    rows: &[f32],
    vectors: &mut [f32],
    sums: &mut [f32],
    score: &mut f32,
) {
    let (mut sum, mut products) = ([0.0; N], [0.0; N]);
    for (&start, vector) in starts.iter().zip(vectors.chunks_exact_mut(sums.len())) {
        let own = run::<N>(rows, start as usize + column);
        vector[column..][..N].copy_from_slice(&own);
        for lane in 0..N {
            products[lane] += sum[lane] * own[lane];
            sum[lane] += own[lane];
        }
    }
    sums[column..][..N].copy_from_slice(&sum);
    *score += products.iter().sum::<f32>();
}

#[multiversion(targets("x86_64+avx2"))]
fn backward(machine: &Machine, record: usize, direct: &[f32], slope: f32, into: &mut [f32]) {
    let (dim, starts) = (machine.dim, machine.rows_of(record, into));
    let sum = &machine.sums[record * dim..][..dim];
    in_blocks!(dim, scatter(starts, direct, slope, sum, into));
    starts.iter().for_each(|&start| into[start as usize + dim] += slope);
}

#[inline(always)]
fn scatter<const N: usize>(
    column: usize,
    starts: &[u32],
    direct: &[f32],
    slope: f32,
    sum: &[f32],
    into: &mut [f32],
) {
    let shared = run::<N>(sum, column).map(|sum| slope * sum);
    for (&start, direct) in starts.iter().zip(direct.chunks_exact(sum.len())) {
        let (direct, total) = (run::<N>(direct, column), &mut into[start as usize + column..][..N]);
        for lane in 0..N {
            total[lane] += direct[lane] + shared[lane];
        }
    }
}

/// A vector isn't paired with itself. Its weight's gradient is the sum of its records' slopes, so
/// that is taken off once for each row, and [`backward`] needn't read the rows.
#[multiversion(targets("x86_64+avx2"))]
fn leave_out_own(dim: usize, rows: &[f32], gradients: &mut [f32]) {
    #[inline(always)]
    fn take_off<const N: usize>(column: usize, row: &[f32], slopes: f32, gradient: &mut [f32]) {
        let (own, gradient) = (run::<N>(row, column), &mut gradient[column..][..N]);
        (0..N).for_each(|lane| gradient[lane] -= slopes * own[lane]);
    }
    for (gradient, row) in gradients.chunks_exact_mut(dim + 1).zip(rows.chunks_exact(dim + 1)) {
        let slopes = gradient[dim];
        in_blocks!(dim, take_off(row, slopes, gradient));
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    /// In small integers, which float32 adds exactly in any order.
    #[test]
    fn both_passes_equal_the_definition_at_every_width() {
        let (records, features, distinct) = (5, 4, 6);
        for dim in 1..40 {
            let mut rng = Rng::new(dim as u64, Purpose::Minibatch, &[]);
            let mut positions = vec![vec![0; records]; features];
            positions.iter_mut().flatten().for_each(|row| *row = rng.below(distinct) as u32);
            let width = features * dim + 1;
            let [rows, dense, direct, slopes] =
                [distinct * (dim + 1), records, records * width, records]
                    .map(|len| Vec::from_iter((0..len).map(|_| rng.below(9) as f32 - 4.0)));

            let (mut machine, mut joined, mut scores) =
                (Machine::new(&positions, dim), vec![9.0; direct.len()], vec![9.0; records]);
            machine.forward(&rows, &dense, &mut joined, &mut scores);
            let found =
                machine.backward(&rows, |record| &direct[record * width..][..width], &slopes);

            let mut gradients = vec![0.0; rows.len()];
            for record in 0..records {
                let start = |feature: usize| positions[feature][record] as usize * (dim + 1);
                let mut score = 0.0;
                for own in 0..features {
                    score += rows[start(own) + dim];
                    gradients[start(own) + dim] += slopes[record];
                    for column in 0..dim {
                        let (at, place) =
                            (start(own) + column, record * width + own * dim + column);
                        let others: f32 = (0..features)
                            .filter(|&f| f != own)
                            .map(|f| rows[start(f) + column])
                            .sum();
                        assert_eq!(joined[place], rows[at]);
                        score += rows[at] * others / 2.0;
                        gradients[at] += direct[place] + slopes[record] * others;
                    }
                }
                assert_eq!(
                    (scores[record], joined[(record + 1) * width - 1]),
                    (score, dense[record])
                );
            }
            assert_eq!(found.values, gradients, "dim {dim}");
        }
    }
}
