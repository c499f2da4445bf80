//! Writes a log file on a thread of its own, so that a slow disk holds up no heartbeat or reply.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

/// While so many lines wait for the disk, further ones are dropped.
const MOST_LINES: usize = 10_000;
/// How long a flush waits for a disk that hangs.
const FLUSH_WAIT: Duration = Duration::from_secs(10);

/// Lines that have been logged, and not yet written.
static WAITING: AtomicUsize = AtomicUsize::new(0);
/// Lines that were dropped, and that the log has yet to tell of.
static DROPPED: AtomicUsize = AtomicUsize::new(0);

/// Takes whole lines.
#[derive(Clone)]
pub(crate) struct LogQueue(SyncSender<Vec<u8>>);

impl LogQueue {
    /// What is waiting is written as the process exits.
    pub(crate) fn new(mut file: impl Write + Send + 'static) -> Self {
        extern "C" fn flush_at_exit() {
            flush_log();
        }
        let (sender, lines) = mpsc::sync_channel::<Vec<u8>>(MOST_LINES);
        std::thread::spawn(move || {
            for line in lines {
                // No job fails for want of its log.
                let _ = file.write_all(&line);
                if let dropped @ 1.. = DROPPED.swap(0, SeqCst) {
                    tracing::warn!(
                        "{dropped} lines of this log were dropped, since its disk was slow"
                    );
                }
                WAITING.fetch_sub(1, SeqCst);
            }
        });
        // SAFETY: the function only reads an atomic and sleeps.
        unsafe { libc::atexit(flush_at_exit) };
        Self(sender)
    }
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        WAITING.fetch_add(1, SeqCst);
        if self.0.try_send(line.to_vec()).is_err() {
            DROPPED.fetch_add(1, SeqCst);
            WAITING.fetch_sub(1, SeqCst);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits until the log file has all that was logged.
pub fn flush_log() {
    let start = Instant::now();
    while WAITING.load(SeqCst) > 0 && start.elapsed() < FLUSH_WAIT {
        std::thread::sleep(Duration::from_micros(200));
    }
}
