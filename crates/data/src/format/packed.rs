//! Parquet, NumPy and images have no run of bytes for each record. They are turned into a stream of
//! packed rows, which is indexed, spooled and parsed like any file.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use super::row::read_framed;
use super::{Fault, Parser, Position, Row};
use crate::value::Items;

/// A file that can give any run of its records.
pub(crate) trait Records: Send + Sync {
    /// Those in `range`, as far as there are any.
    fn packed(&self, range: Range<u64>) -> io::Result<Box<dyn BufRead + Send>>;
}

/// The stream of what `more` appends, until it returns false.
pub(super) fn stream(
    more: impl FnMut(&mut Vec<u8>) -> io::Result<bool> + Send + 'static,
) -> Box<dyn BufRead + Send> {
    Box::new(Pieces { more: Some(more), buffer: Vec::new(), consumed: 0 })
}

struct Pieces<F> {
    more: Option<F>,
    buffer: Vec<u8>,
    consumed: usize,
}

impl<F: FnMut(&mut Vec<u8>) -> io::Result<bool>> BufRead for Pieces<F> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while let Some(more) = self.more.as_mut().filter(|_| self.consumed == self.buffer.len()) {
            self.buffer.clear();
            self.consumed = 0;
            if !more(&mut self.buffer).inspect_err(|_| self.buffer.clear())? {
                self.more = None;
            }
        }
        Ok(&self.buffer[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
    }
}

impl<F: FnMut(&mut Vec<u8>) -> io::Result<bool>> Read for Pieces<F> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(out).inspect(|&count| self.consume(count))
    }
}

/// Reads rows of this many cells.
pub(super) struct Packed(pub usize);

impl Parser for Packed {
    fn next(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        if !self.skip(input, at, row)? {
            return Ok(false);
        }
        let mut items = Items(&row.bytes);
        while let Some(cell) = items.next_packed() {
            let end = row.bytes.len() - items.0.len();
            row.cells.push(end - cell.len()..end);
        }
        if row.cells.len() != self.0 {
            return Err(Fault::Broken("this record is not where it was".into()));
        }
        Ok(true)
    }

    fn skip(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        row.clear(*at, true);
        read_framed(input, at, &mut row.bytes)
    }
}
