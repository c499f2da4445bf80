//! An allocator that gives a thread back the buffers that it has just freed.
//!
//! glibc does that only for small ones. A call's buffers would pass from thread to thread, and each of
//! their lines would first have to be taken from another core's cache.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::RangeInclusive;

const BUFFER_BYTES: RangeInclusive<usize> = 4 << 10..=2 << 20;
/// The most that one thread keeps.
const KEPT_BUFFERS: usize = 24;
const KEPT_BYTES: usize = 4 << 20;
/// Up to one part in this many of a reused buffer may go unused.
const SLACK: usize = 16;
/// What `malloc` promises for a buffer.
const ALIGNMENT: usize = 16;

/// Free buffers with their sizes, the oldest first.
struct Kept {
    buffers: [(*mut c_void, usize); KEPT_BUFFERS],
    len: usize,
    bytes: usize,
}

thread_local! {
    static KEPT: RefCell<Kept> = const {
        RefCell::new(Kept { buffers: [(std::ptr::null_mut(), 0); KEPT_BUFFERS], len: 0, bytes: 0 })
    };
}

impl Kept {
    fn take(&mut self, wanted: usize) -> Option<*mut c_void> {
        let fits = |&(_, size): &(_, usize)| (size - size / SLACK..=size).contains(&wanted);
        self.buffers[..self.len].iter().rposition(fits).map(|place| self.remove(place))
    }

    fn add(&mut self, buffer: *mut c_void, size: usize) {
        while self.len == KEPT_BUFFERS || (self.len > 0 && self.bytes + size > KEPT_BYTES) {
            self.free_oldest();
        }
        self.buffers[self.len] = (buffer, size);
        (self.len, self.bytes) = (self.len + 1, self.bytes + size);
    }

    fn remove(&mut self, place: usize) -> *mut c_void {
        let (buffer, size) = self.buffers[place];
        self.buffers.copy_within(place + 1..self.len, place);
        (self.len, self.bytes) = (self.len - 1, self.bytes - size);
        buffer
    }

    fn free_oldest(&mut self) {
        // SAFETY: it came from `malloc`, and nothing else refers to it.
        unsafe { libc::free(self.remove(0)) };
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        (0..self.len).for_each(|_| self.free_oldest());
    }
}

/// `malloc`, with up to 4 MiB of freed buffers kept for each thread.
pub struct ThreadBuffers;

fn is_buffer(layout: Layout) -> bool {
    BUFFER_BYTES.contains(&layout.size()) && layout.align() <= ALIGNMENT
}

// SAFETY: the layout alone decides whether memory is a buffer, which is `malloc`'s, or `System`'s.
// A kept buffer is given out once, for no more than it holds.
unsafe impl GlobalAlloc for ThreadBuffers {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !is_buffer(layout) {
            // SAFETY: the caller's promises are the same.
            return unsafe { System.alloc(layout) };
        }
        let kept = KEPT.try_with(|kept| kept.borrow_mut().take(layout.size()));
        // SAFETY: it takes any size.
        kept.ok().flatten().unwrap_or_else(|| unsafe { libc::malloc(layout.size()) }).cast()
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: it goes back to where it came from, and has not been freed.
        unsafe {
            if !is_buffer(layout) {
                return System.dealloc(memory, layout);
            }
            let (buffer, size) = (memory.cast(), libc::malloc_usable_size(memory.cast()));
            if KEPT.try_with(|kept| kept.borrow_mut().add(buffer, size)).is_err() {
                libc::free(buffer);
            }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as for `alloc`.
        unsafe {
            if is_buffer(layout) {
                libc::calloc(1, layout.size()).cast()
            } else {
                System.alloc_zeroed(layout)
            }
        }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `size` makes a layout, and that `memory` has `layout`.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            match (is_buffer(layout), is_buffer(wanted)) {
                (false, false) => System.realloc(memory, layout, size),
                (true, true) => libc::realloc(memory.cast(), size).cast(),
                _ => {
                    let moved = self.alloc(wanted);
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(memory, layout.size().min(size));
                        self.dealloc(memory, layout);
                    }
                    moved
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[global_allocator]
    static ALLOCATOR: ThreadBuffers = ThreadBuffers;

    #[test]
    fn a_thread_gets_its_own_buffer_again_if_little_of_it_is_wasted() {
        let place_of = |size| {
            let buffer = std::hint::black_box(Vec::<u8>::with_capacity(size));
            buffer.as_ptr().addr()
        };
        let first = place_of(200_000);
        assert_ne!(std::thread::spawn(move || place_of(200_000)).join().unwrap(), first);
        assert!(place_of(220_000) != first && place_of(150_000) != first);
        assert_eq!(place_of(195_000), first);
    }

    #[test]
    fn buffers_keep_their_contents_as_they_are_made_resized_and_freed_on_any_thread() {
        let mut live = Vec::<(u8, Vec<u8>)>::new();
        for seed in 0..12 {
            let work = move || {
                let mut rng = Rng::new(seed, Purpose::Row, &[]);
                for _ in 0..400 {
                    let size = (1000 << rng.below(13)) * (90 + rng.below(20)) / 100;
                    let (mark, mut buffer) = (rng.bits() as u8, Vec::with_capacity(size));
                    buffer.resize(size, mark);
                    live.push((mark, buffer));
                    let chosen = rng.below(live.len());
                    let (mark, buffer) = &mut live[chosen];
                    assert!(buffer.iter().all(|byte| byte == mark), "seed {seed}");
                    buffer.resize(size / 2 + rng.below(size), *mark);
                    buffer.shrink_to(size);
                    if live.len() > 30 {
                        live.swap_remove(rng.below(30));
                    }
                    assert!(KEPT.with_borrow(|kept| kept.bytes) <= KEPT_BYTES);
                }
                live
            };
            live = std::thread::spawn(work).join().unwrap();
        }
    }
}
