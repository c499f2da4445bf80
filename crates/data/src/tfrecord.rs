//! The header of a record in a TFRecord file, which is also what tells that a file is one.

/// A length, and its checksum.
pub(crate) const HEADER_BYTES: usize = 12;

pub(crate) fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

pub(crate) fn recognizes(head: &[u8]) -> bool {
    head.get(8..HEADER_BYTES).is_some_and(|crc| masked_crc(&head[..8]) == crc)
}
