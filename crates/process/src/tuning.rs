//! What servers and workers ask of the kernel and the allocator, for throughput.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

/// The end of the heap, as far as it has been given huge pages.
static ADVISED: AtomicUsize = AtomicUsize::new(0);

/// Sets up a server or a worker for throughput. Call it before any thread starts.
pub fn tune_process() {
    // SAFETY: both calls concern this thread alone, and the parameter is plain integers.
    unsafe {
        // A woken server then takes the core that its caller has left, where by default it
        // interrupts another worker and that core idles.
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
    tune_allocator();
}

/// Keeps freed tensors and buffers in the heap. By default glibc gives each back to the kernel, and
/// they are faulted in again at every step. Call it before any thread starts.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes the allocator's lock, and these values only change its policy.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 256 << 20);
        libc::mallopt(libc::M_TOP_PAD, 16 << 20);
        // Only the main arena gets huge pages.
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    ADVISED.store(heap_end(), Relaxed);
}

/// Gives the kernel the free memory in the middle of the heap, which a dropped shard leaves much of.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's lock, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Runs `work` on a thread of the lowest priority, which leaves its core as soon as another wakes.
pub fn spawn_yielding<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    std::thread::spawn(|| {
        // A nice value isn't enough: the kernel lets such a thread finish its time slice, and doesn't
        // count its core as free. If the call fails, the work is only less polite.
        // SAFETY: the call concerns this thread alone, and the parameter is plain integers.
        unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
        work()
    })
}

/// Makes the process end without running the destructors of the libraries that it has loaded so far.
///
/// libtorch's take a tenth of a second to unregister its operators, which another thread may still
/// be using. Exit handlers that are added later still run.
pub fn skip_library_destructors() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_int, c_void};

        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        extern "C" fn end_now(status: c_int, _: *mut c_void) {
            // SAFETY: a null pointer asks for every stream to be flushed.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(status)
            }
        }
        // SAFETY: the handler has glibc's signature, and ignores its argument.
        unsafe { on_exit(end_now, std::ptr::null_mut()) };
    }
}

/// Asks for huge pages where the heap has grown since the last call, which costs nothing if it
/// hasn't. A table's rows are far too scattered for the TLB otherwise.
///
/// `glibc.malloc.hugetlb=1` is meant to do this, but glibc 2.36 ignores it in some programs.
pub fn advise_huge_pages() {
    let (start, end) = (ADVISED.load(Relaxed), heap_end());
    if start == 0 || start == end {
        return;
    }
    ADVISED.store(end, Relaxed);
    // From the page that holds `start`, so that the heap stays one mapping.
    let page = start & !(rustix::param::page_size() - 1);
    if start < end {
        // SAFETY: this advice changes no contents, and an error only leaves the pages small.
        unsafe { libc::madvise(page as *mut libc::c_void, end - page, libc::MADV_HUGEPAGE) };
    }
}

fn heap_end() -> usize {
    // SAFETY: an increment of 0 only reads the break.
    unsafe { libc::sbrk(0) as usize }
}
