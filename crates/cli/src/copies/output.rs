//! A copy's output: whole lines with its name in front, and a log.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

/// A longer line is broken.
const LINE_BYTES: usize = 1 << 16;

/// Puts `prefix` before each whole line of `pending`, and leaves the rest there.
fn take_lines(pending: &mut Vec<u8>, prefix: &str, is_last: bool) -> Vec<u8> {
    let (mut lines, mut start) = (Vec::new(), 0);
    for (at, &byte) in pending.iter().enumerate() {
        // A progress bar redraws its line.
        let is_redrawn = byte == b'\r' && pending.get(at + 1).is_some_and(|&next| next != b'\n');
        let is_cut = at + 1 - start >= LINE_BYTES || (is_last && at + 1 == pending.len());
        if byte == b'\n' || is_redrawn || is_cut {
            lines.extend(prefix.bytes().chain(pending[start..=at].iter().copied()));
            lines.extend((byte != b'\n' && !is_redrawn).then_some(b'\n'));
            start = at + 1;
        }
    }
    pending.drain(..start);
    lines
}

/// A thread, since the reader of this process's output may be slow, and the heartbeat must not be.
pub struct Relay {
    thread: JoinHandle<()>,
    is_writing: Arc<AtomicBool>,
}

impl Relay {
    pub fn start(
        mut from: PipeReader,
        prefix: String,
        is_stderr: bool,
        log: Option<Arc<File>>,
    ) -> io::Result<Self> {
        let is_writing = Arc::new(AtomicBool::new(false));
        let flag = is_writing.clone();
        let relay = move || {
            let (mut buffer, mut pending) = (vec![0; LINE_BYTES], Vec::new());
            loop {
                let count = match from.read(&mut buffer) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    read => read.unwrap_or(0),
                };
                flag.store(true, Relaxed);
                pending.extend(&buffer[..count]);
                let lines = take_lines(&mut pending, &prefix, count == 0);
                // No job fails for want of its output.
                let _ = log.as_deref().map(|mut log| log.write_all(&buffer[..count]));
                // One lock for both, which may be one pipe.
                let mut stdout = io::stdout().lock();
                let _ = if is_stderr {
                    io::stderr().write_all(&lines)
                } else {
                    stdout.write_all(&lines).and_then(|()| stdout.flush())
                };
                flag.store(false, Relaxed);
                if count == 0 {
                    return;
                }
            }
        };
        Ok(Self { thread: std::thread::Builder::new().spawn(relay)?, is_writing })
    }

    /// Waits for the rest of an ended copy's output, but not for a daemon that has kept its pipe.
    pub async fn drain(self) {
        let mut idle = 0;
        while !self.thread.is_finished() && idle < 200 {
            tokio::time::sleep(Duration::from_millis(5)).await;
            idle += u32::from(!self.is_writing.load(Relaxed));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_the_same_wherever_the_reads_fall() {
        let text = b"a\r\n\n10%\r90%\r\xff";
        for cut in 0..text.len() {
            let mut pending = text[..cut].to_vec();
            let mut lines = take_lines(&mut pending, "> ", false);
            pending.extend(&text[cut..]);
            lines.extend(take_lines(&mut pending, "> ", true));
            assert_eq!(lines, b"> a\r\n> \n> 10%\r> 90%\r> \xff\n");
        }
    }
}
