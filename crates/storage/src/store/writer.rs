//! Writes a file that takes its name only once it is whole.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::bucket::{Object, Upload};
use crate::durable::{self, PUBLIC};

#[derive(Debug)]
enum Target {
    Local(BufWriter<NamedTempFile>, PathBuf),
    Remote(Box<Upload>),
}

/// A file in progress. Dropping it leaves any earlier one as it was.
#[derive(Debug)]
pub struct Writer(Target);

impl Writer {
    /// Begins the file at `path`, whose folder must exist.
    pub fn new(path: &Path) -> io::Result<Self> {
        Ok(Self(match Object::at(path)? {
            Some(object) => Target::Remote(object.upload()?.into()),
            None => {
                let file = durable::temporary(durable::parent(path), PUBLIC)?;
                Target::Local(BufWriter::with_capacity(1 << 18, file), path.to_owned())
            }
        }))
    }

    /// Puts it in place.
    pub fn finish(self) -> io::Result<()> {
        match self.0 {
            Target::Remote(upload) => upload.finish(),
            Target::Local(file, path) => durable::put_in_place(file.into_inner()?, &path),
        }
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            Target::Local(file, _) => file.write(bytes),
            Target::Remote(upload) => upload.write(bytes).map(|()| bytes.len()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
