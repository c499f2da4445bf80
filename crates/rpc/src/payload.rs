//! Ids and floats as raw bytes, in chunks, so that no model is too large for a message.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use tonic::Status;

use crate::proto::Chunk;

/// The most of either kind of data in one chunk.
pub const CHUNK_BYTES: usize = 1 << 20;

/// The bulk data of one call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Payload {
    /// Row ids.
    pub ids: Vec<u64>,
    /// Weights or gradients.
    pub values: Vec<f32>,
}

struct AsBytes<T>(Vec<T>);

impl<T: bytemuck::Pod> AsRef<[u8]> for AsBytes<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Payload {
    /// At least one chunk, sharing the payload's memory.
    pub fn into_chunks(self) -> Vec<Chunk> {
        let mut ids = Bytes::from_owner(AsBytes(self.ids));
        let mut values = Bytes::from_owner(AsBytes(self.values));
        let count = ids.len().max(values.len()).div_ceil(CHUNK_BYTES).max(1);
        let take = |bytes: &mut Bytes| bytes.split_to(bytes.len().min(CHUNK_BYTES));
        (0..count).map(|_| Chunk { ids: take(&mut ids), values: take(&mut values) }).collect()
    }

    /// Appends a chunk.
    pub fn add(&mut self, chunk: &Chunk) -> Result<(), Status> {
        let ((ids, []), (values, [])) = (chunk.ids.as_chunks(), chunk.values.as_chunks()) else {
            return Err(Status::invalid_argument("a chunk ends in the middle of a number"));
        };
        self.ids.extend(ids.iter().map(|&bytes| u64::from_le_bytes(bytes)));
        self.values.extend(values.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        Ok(())
    }

    /// Its size on the wire.
    pub fn bytes(&self) -> usize {
        size_of_val(self.ids.as_slice()) + size_of_val(self.values.as_slice())
    }
}

/// Floats as they arrived, to be copied once, to where they are needed.
#[derive(Debug, Default)]
pub struct Values(VecDeque<Bytes>);

impl Values {
    pub(crate) fn add(&mut self, chunk: Chunk) {
        self.0.push_back(chunk.values);
    }

    /// How many are left.
    pub fn count(&self) -> usize {
        self.0.iter().map(Bytes::len).sum::<usize>() / size_of::<f32>()
    }

    /// Moves the next ones to `target`, as far as there are any.
    pub fn take(&mut self, target: &mut [f32]) {
        let mut target: &mut [u8] = bytemuck::cast_slice_mut(target);
        while let Some(source) = self.0.front_mut().filter(|_| !target.is_empty()) {
            let (filled, rest) = target.split_at_mut(target.len().min(source.len()));
            source.copy_to_slice(filled);
            target = rest;
            if source.is_empty() {
                self.0.pop_front();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_of_any_size_survives_being_chunked() {
        for (ids, values) in
            [(0, 0), (3, CHUNK_BYTES / 4), (CHUNK_BYTES / 8 + 1, 5), (1, CHUNK_BYTES)]
        {
            let sent = Payload {
                ids: (0..ids as u64).collect(),
                values: (0..values).map(|v| v as f32).collect(),
            };
            let mut received = Payload::default();
            for chunk in sent.clone().into_chunks() {
                assert!(chunk.ids.len().max(chunk.values.len()) <= CHUNK_BYTES);
                received.add(&chunk).unwrap();
            }
            assert!(received == sent);
        }
    }
}
