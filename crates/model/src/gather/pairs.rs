//! The second-order term of a factorization machine, with its gradient.
//!
//! As tensor operations it takes ten passes over the largest tensor of a click model. Here a record
//! is done while the gather has it in the nearest cache.

use multiversion::multiversion;

use super::rows::with_width;

/// For each record, the sum of its fields' vectors.
#[derive(Debug)]
pub struct Pairs {
    width: usize,
    sums: Vec<f32>,
    products: Vec<f32>,
}

impl Pairs {
    /// For `records` of vectors of `width`.
    pub fn new(records: usize, width: usize) -> Self {
        Self { width, sums: vec![0.0; records * width], products: vec![0.0; width] }
    }

    /// `Σ(i<j) v[i]·v[j]` over one record's `vectors`. Call it once for each record.
    pub fn forward(&mut self, record: usize, vectors: &[f32]) -> f32 {
        forward(vectors, &mut self.sums[record * self.width..][..self.width], &mut self.products)
    }

    /// Replaces one record's `vectors` by their gradient: `direct`, and what comes through the
    /// term, whose own is `slope`.
    pub fn backward(&self, record: usize, slope: f32, direct: &[f32], vectors: &mut [f32]) {
        backward(slope, &self.sums[record * self.width..][..self.width], direct, vectors);
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn forward(vectors: &[f32], sum: &mut [f32], products: &mut [f32]) -> f32 {
    with_width!(width = sum.len(), {
        let (sum, products) = (&mut sum[..width], &mut products[..width]);
        products.fill(0.0);
        for vector in vectors.chunks_exact(width) {
            blockwise(products, sum, vector, |product, sum, value| product + sum * value);
            blockwise(sum, vector, vector, |sum, value, _| sum + value);
        }
        products.iter().sum()
    })
}

#[multiversion(targets("x86_64+avx2"))]
fn backward(slope: f32, sum: &[f32], direct: &[f32], vectors: &mut [f32]) {
    with_width!(width = sum.len(), {
        for (vector, direct) in vectors.chunks_exact_mut(width).zip(direct.chunks_exact(width)) {
            blockwise(vector, &sum[..width], direct, |value, sum, direct| {
                direct + slope * (sum - value)
            });
        }
    })
}

/// Sets each of `target` to `new` of it and of its place in `a` and `b`.
///
/// Fixed-size blocks, because rows are too short for the compiler's own loop unrolling.
#[inline(always)]
pub fn blockwise<T: Copy>(target: &mut [f32], a: &[T], b: &[T], new: impl Fn(f32, T, T) -> f32) {
    let ((blocks, tail), (a_blocks, a_tail), (b_blocks, b_tail)) =
        (target.as_chunks_mut::<8>(), a.as_chunks::<8>(), b.as_chunks::<8>());
    for ((block, a), b) in blocks.iter_mut().zip(a_blocks).zip(b_blocks) {
        *block = std::array::from_fn(|lane| new(block[lane], a[lane], b[lane]));
    }
    for ((value, &a), &b) in tail.iter_mut().zip(a_tail).zip(b_tail) {
        *value = new(*value, a, b);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_term_is_the_sum_over_pairs_and_each_vectors_gradient_is_the_sum_of_the_others() {
        let (vectors, mut pairs) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], Pairs::new(1, 2));
        assert_eq!(pairs.forward(0, &vectors), 11.0 + 17.0 + 39.0);
        let mut gradient = vectors;
        pairs.backward(0, 2.0, &[1.0; 6], &mut gradient);
        assert_eq!(gradient, [17.0, 21.0, 13.0, 17.0, 9.0, 13.0]);
    }
}
