//! Writes a large file past the page cache.
//!
//! A checkpoint is seldom read. Finding and filling pages for it costs more CPU than all the rest of
//! writing it, and pushes the training data out of memory.

use std::fs::File;
use std::io::{self, Write};

use rustix::fs::{OFlags, fcntl_setfl};

use super::NewFile;

/// Of the memory, offset and length of a direct write.
const ALIGNMENT: usize = 4096;
const BUFFER_BYTES: usize = 2 << 20;

#[derive(Debug)]
pub(super) struct DirectWriter {
    file: File,
    /// Never grows past its capacity, so `start` stays aligned.
    buffer: Vec<u8>,
    start: usize,
}

impl DirectWriter {
    pub(super) fn new(file: File) -> Self {
        // A file system that can't do it takes ordinary writes.
        let _ = fcntl_setfl(&file, OFlags::DIRECT);
        let mut buffer = Vec::<u8>::with_capacity(ALIGNMENT + BUFFER_BYTES);
        let start = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        buffer.resize(start, 0);
        Self { file, buffer, start }
    }

    fn drain(&mut self) -> io::Result<()> {
        let full = &self.buffer[self.start..];
        let written = match self.file.write(full) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::InvalidInput | io::ErrorKind::Interrupted
                ) =>
            {
                0
            }
            other => other?,
        };
        if written < full.len() {
            fcntl_setfl(&self.file, OFlags::empty())?;
            self.file.write_all(&full[written..])?;
        }
        self.buffer.truncate(self.start);
        Ok(())
    }
}

impl Write for DirectWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = self.start + BUFFER_BYTES - self.buffer.len();
        let count = bytes.len().min(room);
        self.buffer.extend_from_slice(&bytes[..count]);
        if count == room {
            self.drain()?;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for DirectWriter {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        // The rest may have any length, which a direct write can't take.
        fcntl_setfl(&self.file, OFlags::empty())?;
        self.drain()?;
        self.file.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_any_size_make_the_same_file() {
        let all: Vec<u8> = (0..2 * BUFFER_BYTES + 77).map(|at| (at % 251) as u8).collect();
        for piece in [999, BUFFER_BYTES, all.len()] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut writer = DirectWriter::new(file.reopen().unwrap());
            all.chunks(piece).for_each(|bytes| writer.write_all(bytes).unwrap());
            Box::new(writer).finish().unwrap();
            assert!(std::fs::read(file.path()).unwrap() == all);
        }
    }
}
