//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use super::{Routine, Simd};
use crate::Matrix;

/// Asking takes microseconds in a virtual machine.
// `__cpuid` is a safe function only in newer versions of Rust.
#[allow(unused_unsafe)]
static IS_INTEL: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe { __cpuid(0) }.ebx.to_le_bytes() == *b"Genu"
});

/// Only [`Self::available`] makes one.
#[derive(Clone, Copy, Debug)]
pub(super) struct InstructionSet(Option<Avx512>);

impl InstructionSet {
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        let avx512 = avx2 && is_x86_feature_detected!("avx512f");
        let wide = [*IS_INTEL, !*IS_INTEL].map(|is_intel| Self(Some(Avx512 { is_intel })));
        wide.into_iter().filter(move |_| avx512).chain(avx2.then_some(Self(None)))
    }

    pub(super) fn run(self, routine: impl Routine) {
        #[target_feature(enable = "avx512f,avx2,fma")]
        fn wide(routine: impl Routine, simd: Avx512) {
            routine.run(simd);
        }
        #[target_feature(enable = "avx2,fma")]
        fn narrow(routine: impl Routine) {
            routine.run(Avx2);
        }
        // SAFETY: `available` found these features.
        unsafe {
            match self.0 {
                Some(simd) => wide(routine, simd),
                None => narrow(routine),
            }
        }
    }

    pub(super) fn transpose(self, matrix: Matrix, target: &mut [f32]) {
        // SAFETY: every set includes AVX2.
        unsafe { transpose(matrix, target) }
    }
}

#[derive(Clone, Copy, Debug)]
struct Avx512 {
    is_intel: bool,
}

// SAFETY, for all that follow: only `InstructionSet::available` makes an `Avx512`, and a mask keeps each
// access inside its slice.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Simd for Avx512 {
    type Vector = __m512;
    const LANES: usize = 16;

    #[inline(always)]
    fn shares_loads(self) -> bool {
        self.is_intel
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn relu(self, vector: __m512) -> __m512 {
        unsafe { _mm512_max_ps(_mm512_setzero_ps(), vector) }
    }

    #[inline(always)]
    fn nonzero(self, vector: __m512) -> u64 {
        unsafe { _mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(vector, _mm512_setzero_ps()).into() }
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> __m512 {
        match values.len() {
            16.. => unsafe { _mm512_loadu_ps(values.as_ptr()) },
            0 => self.splat(0.0),
            len => unsafe { _mm512_maskz_loadu_ps((1 << len) - 1, values.as_ptr()) },
        }
    }

    #[inline(always)]
    fn store(self, vector: __m512, values: &mut [f32]) {
        match values.len() {
            16.. => unsafe { _mm512_storeu_ps(values.as_mut_ptr(), vector) },
            0 => {}
            len => unsafe { _mm512_mask_storeu_ps(values.as_mut_ptr(), (1 << len) - 1, vector) },
        }
    }
}

#[derive(Clone, Copy)]
struct Avx2;

impl Avx2 {
    /// The first `len` lanes.
    #[inline(always)]
    fn mask(self, len: usize) -> __m256i {
        // SAFETY: an `Avx2` is made only where the CPU has it.
        unsafe {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_cmpgt_epi32(_mm256_set1_epi32(len as i32), lanes)
        }
    }
}

// SAFETY, for all that follow: as for `Avx512`.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Simd for Avx2 {
    type Vector = __m256;
    const LANES: usize = 8;

    #[inline(always)]
    fn shares_loads(self) -> bool {
        false
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn relu(self, vector: __m256) -> __m256 {
        unsafe { _mm256_max_ps(_mm256_setzero_ps(), vector) }
    }

    #[inline(always)]
    fn nonzero(self, vector: __m256) -> u64 {
        unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(vector, self.splat(0.0))) as u64 }
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> __m256 {
        match values.len() {
            8.. => unsafe { _mm256_loadu_ps(values.as_ptr()) },
            0 => self.splat(0.0),
            len => unsafe { _mm256_maskload_ps(values.as_ptr(), self.mask(len)) },
        }
    }

    #[inline(always)]
    fn store(self, vector: __m256, values: &mut [f32]) {
        match values.len() {
            8.. => unsafe { _mm256_storeu_ps(values.as_mut_ptr(), vector) },
            0 => {}
            len => unsafe { _mm256_maskstore_ps(values.as_mut_ptr(), self.mask(len), vector) },
        }
    }
}

#[target_feature(enable = "avx2,fma")]
fn transpose(matrix: Matrix, target: &mut [f32]) {
    /// Rows that fill whole cache lines of the target, before it is left.
    const BAND: usize = 32;
    let (rows, columns) = (matrix.rows(), matrix.columns);
    for band in (0..rows).step_by(BAND) {
        for left in (0..columns).step_by(8) {
            // Part of the next band, and the target two turns on: the processor foresees neither.
            for ahead in (0..BAND * 8).step_by(16) {
                prefetch(matrix.values, (band + BAND) * columns + left * BAND + ahead);
                prefetch(target, (left + 16 + ahead / BAND) * rows + band + ahead % BAND);
            }
            for top in (band..rows.min(band + BAND)).step_by(8) {
                let (height, width) = ((rows - top).min(8), (columns - left).min(8));
                let source = &matrix.values[top * columns + left..];
                let target = &mut target[left * rows + top..];
                if (height, width) == (8, 8) {
                    transpose_square((source, columns), (target, rows));
                    continue;
                }
                for column in 0..width {
                    for row in 0..height {
                        target[column * rows + row] = source[row * columns + column];
                    }
                }
            }
        }
    }
}

/// Starts loading the line of `values[at]`, which needn't exist.
#[inline(always)]
fn prefetch(values: &[f32], at: usize) {
    // SAFETY: SSE is part of x86-64, and a prefetch has no effect that a program can see.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(values.as_ptr().wrapping_add(at).cast()) }
}

/// Eight rows of eight. Each slice comes with the distance between its rows.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn transpose_square((source, from): (&[f32], usize), (target, to): (&mut [f32], usize)) {
    let mut rows = [_mm256_setzero_ps(); 8];
    for (number, row) in rows.iter_mut().enumerate() {
        *row = Avx2.load(&source[number * from..][..8]);
    }
    // Two rounds of interleaving transpose each quarter, and then two of the quarters swap.
    for half in rows.as_chunks_mut::<4>().0 {
        for _ in 0..2 {
            let [a, b, c, d] = *half;
            let (first, second) = (_mm256_unpacklo_ps(a, c), _mm256_unpackhi_ps(a, c));
            *half = [first, second, _mm256_unpacklo_ps(b, d), _mm256_unpackhi_ps(b, d)];
        }
    }
    for column in 0..4 {
        let (upper, lower) = (rows[column], rows[column + 4]);
        Avx2.store(_mm256_permute2f128_ps::<0x20>(upper, lower), &mut target[column * to..][..8]);
        let later = &mut target[(column + 4) * to..][..8];
        Avx2.store(_mm256_permute2f128_ps::<0x31>(upper, lower), later);
    }
}
