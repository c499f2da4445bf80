//! RecordIO, as `pyrecordio` writes it: compressed chunks of records, each record after its length.
//!
//! A chunk's header is five little-endian words: the magic number, the CRC-32 of the stored bytes,
//! the compressor, the stored length, and the number of records.

use std::io::{self, BufRead, Cursor, Read};

use super::packed;
use super::row::MAX_RECORD_BYTES;
use crate::source::damage;

const MAGIC: [u8; 4] = 0x0102_0304u32.to_le_bytes();
/// The writer's default is 32 MiB.
const MAX_CHUNK_BYTES: u32 = 1 << 30;

pub(super) fn recognizes(head: &[u8]) -> bool {
    head.starts_with(&MAGIC)
}

/// The records of every chunk, end to end.
pub(super) fn unpacked(mut file: Box<dyn BufRead + Send>) -> Box<dyn BufRead + Send> {
    let mut chunk: Chunk = (Box::new(io::empty()), 0);
    packed::stream(move |out| {
        let (records, left) = &mut chunk;
        if *left > 0 {
            let mut len = [0; 4];
            records.read_exact(&mut len)?;
            out.extend(len);
            // The parser refuses a longer one by its length.
            let len = u64::from(u32::from_le_bytes(len));
            if len <= MAX_RECORD_BYTES as u64 && (records.take(len).read_to_end(out)? as u64) < len
            {
                return Err(damage("a chunk ends inside a record"));
            }
            *left -= 1;
        } else if records.read(&mut [0])? > 0 {
            return Err(damage("a chunk has more records than its header says"));
        } else if file.fill_buf()?.is_empty() {
            return Ok(false);
        } else {
            chunk = next_chunk(&mut *file)?;
        }
        Ok(true)
    })
}

/// Its contents, and the records left in it.
type Chunk = (Box<dyn Read + Send>, u32);

fn next_chunk(file: &mut dyn BufRead) -> io::Result<Chunk> {
    let mut header = [[0; 4]; 5];
    file.read_exact(header.as_flattened_mut())?;
    let [_, checksum, compressor, len, records] = header.map(u32::from_le_bytes);
    if header[0] != MAGIC || len > MAX_CHUNK_BYTES {
        return Err(damage("a chunk has no header, or claims over 1 GiB"));
    }
    let mut stored = Vec::new();
    if file.take(len.into()).read_to_end(&mut stored)? < len as usize
        || crc32fast::hash(&stored) != checksum
    {
        return Err(damage("a chunk doesn't match its checksum"));
    }
    let stored = Cursor::new(stored);
    let contents: Box<dyn Read + Send> = match compressor {
        0 => Box::new(stored),
        1 => Box::new(snap::read::FrameDecoder::new(stored)),
        2 => Box::new(io::BufReader::new(flate2::bufread::MultiGzDecoder::new(stored))),
        _ => return Err(damage("a chunk has an unknown compressor")),
    };
    Ok((contents, records))
}
