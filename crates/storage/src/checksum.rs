//! The checksum that manifests keep of their files.

use std::io::{self, Read, Write};

pub(crate) fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(bytes))
}

/// Copies all of `source` to `target`, and gives its length and its checksum.
pub(crate) fn copy_with_checksum(
    mut source: impl Read,
    target: &mut impl Write,
) -> io::Result<(u64, String)> {
    let (mut hasher, mut piece, mut bytes) = (xxhash_rust::xxh3::Xxh3::new(), vec![0; 1 << 20], 0);
    while let read @ 1.. = source.read(&mut piece)? {
        hasher.update(&piece[..read]);
        target.write_all(&piece[..read])?;
        bytes += read as u64;
    }
    Ok((bytes, format!("{:016x}", hasher.digest())))
}
