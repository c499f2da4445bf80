//! Finds rows that begin alike, as one user's candidates do when the user's features come first.
//!
//! Their chains of sums begin alike too. So that part is worked out once, and the results stay the same.

use std::ops::Range;

use crate::matrix::Matrix;

/// Rows are compared in blocks of so many values.
const BLOCK: usize = 8;
/// A run with fewer rows, or with fewer values in common, would save less than it costs to begin.
const LEAST_ROWS: usize = 12;
const LEAST_SHARED: usize = 32;

/// Rows whose first `shared` values are the same.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub rows: Range<usize>,
    pub shared: usize,
}

/// Cuts all the rows of `matrix` into runs.
#[inline(always)]
pub(crate) fn runs(matrix: Matrix) -> Vec<Run> {
    let (mut all, mut start) = (Vec::<Run>::new(), 0);
    while start < matrix.rows() {
        let (first, mut end, mut shared) = (matrix.row(start), start + 1, matrix.columns);
        while end < matrix.rows() {
            match common_start(&first[..shared], matrix.row(end)) {
                common @ LEAST_SHARED.. => (end, shared) = (end + 1, common),
                _ => break,
            }
        }
        let shared = if end - start < LEAST_ROWS { 0 } else { shared };
        match all.last_mut() {
            Some(last) if (last.shared, shared) == (0, 0) => last.rows.end = end,
            _ => all.push(Run { rows: start..end, shared }),
        }
        start = end;
    }
    all
}

#[inline(always)]
fn common_start(first: &[f32], second: &[f32]) -> usize {
    let blocks = first.as_chunks::<BLOCK>().0.iter().zip(second.as_chunks::<BLOCK>().0);
    // With no early exit, so that a block is one comparison of vectors.
    let are_equal = |(a, b): &(&[f32; BLOCK], &[f32; BLOCK])| {
        a.iter().zip(*b).fold(true, |all, (a, b)| all & (a == b))
    };
    BLOCK * blocks.take_while(are_equal).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_users_candidates_are_a_run_unless_they_are_few() {
        let users = [vec![1; 20], vec![2; 3], vec![3; 1], vec![4; 12]].concat();
        let row =
            |(row, user)| (0..70).map(move |column| if column < 50 { user } else { row } as f32);
        let values = Vec::from_iter(users.into_iter().enumerate().flat_map(row));
        let expected =
            [(0..20, 48), (20..24, 0), (24..36, 48)].map(|(rows, shared)| Run { rows, shared });
        assert_eq!(runs(Matrix::new(&values, 70)), expected);
    }
}
