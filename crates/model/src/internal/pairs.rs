//! The second-order term of a factorization machine, with its gradient.
//!
//! As tensor operations it takes ten passes over the largest tensor of a click model. Here it takes two.

/// For each record, the sum of its fields' vectors.
#[derive(Debug)]
pub struct Pairs {
    width: usize,
    record_values: usize,
    sums: Vec<f32>,
}

impl Pairs {
    /// Sets each of `output` to `Σ(i<j) v[i]·v[j]`, from `vectors` of `[records, fields, width]`.
    pub fn forward(vectors: &[f32], width: usize, output: &mut [f32]) -> Self {
        let record_values = vectors.len() / output.len();
        let (mut sums, mut products) = (vec![0.0; output.len() * width], vec![0.0; width]);
        if record_values > 0 {
            for ((record, sum), output) in
                vectors.chunks(record_values).zip(sums.chunks_mut(width)).zip(output)
            {
                products.fill(0.0);
                for vector in record.chunks_exact(width) {
                    blockwise(&mut products, sum, vector, |product, sum, value| {
                        product + sum * value
                    });
                    blockwise(sum, vector, vector, |sum, value, _| sum + value);
                }
                *output = products.iter().sum();
            }
        }
        Self { width, record_values, sums }
    }

    /// Adds the gradient of one record's output, `slope`, to that of its `vectors`.
    #[inline]
    pub fn backward(&self, record: usize, slope: f32, vectors: &[f32], gradient: &mut [f32]) {
        let (sum, own) = (
            &self.sums[record * self.width..][..self.width],
            &vectors[record * self.record_values..],
        );
        for (gradient, vector) in
            gradient.chunks_exact_mut(self.width).zip(own.chunks_exact(self.width))
        {
            blockwise(gradient, sum, vector, |gradient, sum, value| {
                gradient + slope * (sum - value)
            });
        }
    }
}

/// Fixed-size blocks, because rows are too short for the compiler's own loop unrolling.
#[inline(always)]
pub(super) fn blockwise(
    target: &mut [f32],
    a: &[f32],
    b: &[f32],
    new: impl Fn(f32, f32, f32) -> f32,
) {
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
        let (vectors, mut output) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [0.0]);
        let pairs = Pairs::forward(&vectors, 2, &mut output);
        assert_eq!(output, [11.0 + 17.0 + 39.0]);
        let mut gradient = [1.0; 6];
        pairs.backward(0, 2.0, &vectors, &mut gradient);
        assert_eq!(gradient, [17.0, 21.0, 13.0, 17.0, 9.0, 13.0]);
    }
}
