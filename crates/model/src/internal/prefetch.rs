//! Hints to the processor, for loops that know where their cache misses will be.

const LINE_BYTES: usize = 64;

/// Starts loading `bytes` from `address` into the second-level cache, which can have several times
/// as many misses under way as the first. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: usize, bytes: usize) {
    let mut line = address & !(LINE_BYTES - 1);
    while line < address + bytes {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: SSE is part of x86-64, and a prefetch has no effect that a program can see.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(line));
        }
        line += LINE_BYTES;
    }
}
