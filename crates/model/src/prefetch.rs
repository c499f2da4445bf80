//! Hints to the processor, for loops that know where their cache misses will be.

const LINE_BYTES: usize = 64;

/// Starts loading `bytes` from `address` into the second-level cache, which can have several times
/// as many misses under way as the first. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: usize, bytes: usize) {
    each_line(address, bytes, prefetch_line);
}

/// Starts taking `bytes` from `address` out of other cores' caches. A store would wait for that, and
/// hold up all later ones.
#[inline(always)]
pub fn prefetch_to_write(address: usize, bytes: usize) {
    each_line(address, bytes, claim_line);
}

#[inline(always)]
fn each_line(address: usize, bytes: usize, hint: impl Fn(usize)) {
    // As many turns wherever `address` lies in its line, so that the loop's end is predicted.
    let Some(last) = bytes.checked_sub(1) else { return };
    (0..last.div_ceil(LINE_BYTES)).for_each(|line| hint(address + line * LINE_BYTES));
    hint(address + last);
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn claim_line(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it has no effect that a program can see, and a processor that lacks it does nothing.
    // The intrinsic gives it only to builds for a named processor.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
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
