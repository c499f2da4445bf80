//! The bytes of a data file, plain or gzipped.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use gradhive_core::{Error, Result};

const BUFFER_BYTES: usize = 1 << 18;
const MAX_OPEN_FILES: usize = 64;

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::NotFound => "; check the path",
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
            "; the file is cut short or damaged, so copy it again"
        }
        _ => "",
    };
    Error::input(format!("can't read {}: {error}{remedy}", path.display()))
}

fn is_gzip(file: &File) -> bool {
    let mut magic = [0; 2];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == [0x1f, 0x8b]
}

/// The file's contents from the start, decompressed.
pub(crate) fn stream(path: &Path) -> Result<Box<dyn BufRead>> {
    let file = File::open(path).map_err(|e| unreadable(path, &e))?;
    let gzip = is_gzip(&file);
    let file = BufReader::with_capacity(BUFFER_BYTES, file);
    Ok(if gzip {
        Box::new(BufReader::with_capacity(BUFFER_BYTES, MultiGzDecoder::new(file)))
    } else {
        Box::new(file)
    })
}

/// Reads any range of any file's decompressed contents.
///
/// Gzip has no random access, so such a file is unpacked once into an unlinked temporary file.
#[derive(Debug, Default)]
pub(crate) struct RandomAccess {
    plain: HashMap<PathBuf, File>,
    /// Where each gzipped file starts in the spool. One spool keeps open files few.
    unpacked: HashMap<PathBuf, u64>,
    spool: Option<File>,
}

impl RandomAccess {
    /// Replaces `out` with the bytes in `range`.
    pub(crate) fn read(&mut self, path: &Path, range: Range<u64>, out: &mut Vec<u8>) -> Result<()> {
        if !self.plain.contains_key(path) && !self.unpacked.contains_key(path) {
            self.open(path)?;
        }
        let (file, base) = match self.spool.as_ref().zip(self.unpacked.get(path)) {
            Some((spool, &base)) => (spool, base),
            None => (&self.plain[path], 0),
        };
        out.resize((range.end - range.start) as usize, 0);
        file.read_exact_at(out, base + range.start).map_err(|e| unreadable(path, &e))
    }

    fn open(&mut self, path: &Path) -> Result<()> {
        let file = File::open(path).map_err(|e| unreadable(path, &e))?;
        if is_gzip(&file) {
            let base = self.unpack(MultiGzDecoder::new(BufReader::new(file))).map_err(|e| {
                Error::failed(format!(
                    "can't unpack {} into {}: {e}; point TMPDIR at a folder with room",
                    path.display(),
                    std::env::temp_dir().display()
                ))
            })?;
            self.unpacked.insert(path.to_owned(), base);
            return Ok(());
        }
        if self.plain.len() == MAX_OPEN_FILES {
            self.plain.clear();
        }
        self.plain.insert(path.to_owned(), file);
        Ok(())
    }

    fn unpack(&mut self, contents: impl Read) -> io::Result<u64> {
        let spool = match &mut self.spool {
            Some(spool) => spool,
            none => none.insert(tempfile::tempfile()?),
        };
        let base = spool.seek(SeekFrom::End(0))?;
        io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, contents), spool)?;
        Ok(base)
    }
}
