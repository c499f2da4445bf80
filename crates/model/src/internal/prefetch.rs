//! Hints to the processor, for loops that know where their cache misses will be.

const LINE_BYTES: usize = 64;

/// Starts loading `bytes` from `address` into the second-level cache, which can have several times
/// as many misses under way as the first. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: usize, bytes: usize) {
    // As many turns wherever `address` lies in its line, so that the loop's end is predicted.
    let Some(last) = bytes.checked_sub(1) else { return };
    (0..last.div_ceil(LINE_BYTES)).for_each(|line| prefetch_line(address + line * LINE_BYTES));
    prefetch_line(address + last);
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch_line(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch has no effect that a program can see.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
    }
}
