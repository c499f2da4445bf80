//! The bytes of a data file, out of gzip, zstd and other encodings than UTF-8.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

use flate2::bufread::MultiGzDecoder;
use gradhive_core::{Error, printable};
use gradhive_storage::store::Reader;
use serde::{Deserialize, Serialize};

const BUFFER_BYTES: usize = 1 << 18;

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Error {
    if gradhive_storage::store::is_transient(error) {
        return gradhive_storage::store::unreadable(path, error);
    }
    let remedy = match error.kind() {
        io::ErrorKind::NotFound if gradhive_core::paths::has_other_scheme(path) => {
            "; of URLs only s3:// and hdfs:// are read, so copy the data, or mount its store"
        }
        io::ErrorKind::NotFound => "; check the path",
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
            "; the file is cut short or damaged, so copy it again"
        }
        _ => "",
    };
    Error::input(format!("can't read {}: {error}{remedy}", path.display()))
}

pub(crate) fn damage(why: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, printable(&why.to_string()))
}

/// A library may panic on some kinds of damage. That is an error here, and prints nothing.
pub(crate) fn guarded<T>(read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    static HOOK: Once = Once::new();
    thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_GUARDED.get() {
                usual(info)
            }
        }));
    });
    IS_GUARDED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(false);
    outcome.unwrap_or_else(|_| Err(damage("its contents are inconsistent")))
}

/// What a file's contents are inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Wrapping {
    Gzip,
    Zstd,
    Utf16,
}

impl Wrapping {
    fn of(head: &[u8]) -> Option<Self> {
        match head {
            // A TFRecord file starts with a length, which may look like anything.
            _ if crate::tfrecord::recognizes(head) => None,
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xff, 0xfe, 0, 0, ..] => None,
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Some(Self::Utf16),
            _ => None,
        }
    }
}

/// The file's contents from the start.
pub(crate) fn stream(path: &Path) -> io::Result<Box<dyn BufRead + Send>> {
    Ok(unwrapped(path)?.0)
}

/// Turns text in the encoding that is called `name` into UTF-8.
pub(crate) fn decoded(input: impl Read + Send + 'static, name: &str) -> Box<dyn BufRead + Send> {
    let mut builder = encoding_rs_io::DecodeReaderBytesBuilder::new();
    buffered(builder.encoding(encoding_rs::Encoding::for_label(name.as_bytes())).build(input))
}

fn buffered(input: impl Read + Send + 'static) -> Box<dyn BufRead + Send> {
    Box::new(BufReader::with_capacity(BUFFER_BYTES, input))
}

/// [`stream`], and what it took off, the outermost first.
pub(crate) fn unwrapped(path: &Path) -> io::Result<(Box<dyn BufRead + Send>, Vec<Wrapping>)> {
    let (mut input, mut wrappings) = (buffered(Reader::open(path)?.stream()), Vec::new());
    while let Some(wrapping) =
        Wrapping::of(input.fill_buf()?).filter(|found| !wrappings.contains(found))
    {
        wrappings.push(wrapping);
        input = match wrapping {
            Wrapping::Gzip => buffered(MultiGzDecoder::new(input)),
            Wrapping::Zstd => buffered(zstd::Decoder::with_buffer(input)?),
            Wrapping::Utf16 => buffered(encoding_rs_io::DecodeReaderBytes::new(input)),
        };
    }
    Ok((input, wrappings))
}
