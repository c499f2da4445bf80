//! Writes a file that takes its name only once it is whole.

use std::io::{self, Write};
use std::path::Path;

use super::NewFile;

/// A file in progress. Dropping it leaves any earlier one as it was.
#[derive(Debug)]
pub struct Writer(Box<dyn NewFile>);

impl Writer {
    /// Begins the file at `path`, whose folder must exist.
    pub fn new(path: &Path) -> io::Result<Self> {
        super::of(path).create(path).map(Self)
    }

    /// Puts it in place.
    pub fn finish(self) -> io::Result<()> {
        self.0.finish()
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
