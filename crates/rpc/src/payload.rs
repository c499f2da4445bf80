//! Ids and floats as raw bytes, in chunks, so that no model is too large for a message.

use std::collections::VecDeque;

use bytes::Bytes;
use gradhive_core::settings::Precision;
use gradhive_model::internal::Floats;
use half::bf16;
use tonic::Status;

use crate::proto::Chunk;

/// The most of any kind of data in one chunk.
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

impl Chunk {
    /// Just `ids`.
    pub fn of_ids(ids: Vec<u64>) -> Self {
        Self { ids: Bytes::from_owner(AsBytes(ids)), ..Self::default() }
    }

    /// Just `values`: in their own memory, or rounded to the nearest bfloat16.
    pub fn of_values(values: Floats, precision: Precision) -> Self {
        if precision == Precision::Float32 {
            return Self { values: values.into_bytes(), ..Self::default() };
        }
        let rounded = values.iter().map(|&value| bf16::from_f32(value)).collect();
        Self { bf16_values: Bytes::from_owner(AsBytes(rounded)), ..Self::default() }
    }

    fn check(&self) -> Result<(), Status> {
        let sizes = [(&self.ids, 8), (&self.values, 4), (&self.bf16_values, 2)];
        if sizes.iter().all(|(bytes, size)| bytes.len().is_multiple_of(*size)) {
            return Ok(());
        }
        Err(Status::invalid_argument("a chunk ends in the middle of a number"))
    }
}

/// By `memcpy`, which needn't read the memory that it fills. `bytes` may have any alignment.
fn append<T: bytemuck::Pod>(numbers: &mut Vec<T>, bytes: &[u8]) {
    let count = bytes.len() / size_of::<T>();
    numbers.reserve(count);
    // SAFETY: there is room for `count` more, all their bytes are set, and any bytes are a `T`.
    unsafe {
        let end = numbers.as_mut_ptr().add(numbers.len());
        end.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), count * size_of::<T>());
        numbers.set_len(numbers.len() + count);
    }
}

fn widened(bytes: &[u8]) -> impl Iterator<Item = f32> {
    let widen = |&bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
    bytes.as_chunks().0.iter().map(widen)
}

impl Payload {
    /// At least one chunk, sharing the payload's memory.
    pub fn into_chunks(self) -> Vec<Chunk> {
        let mut ids = Bytes::from_owner(AsBytes(self.ids));
        let mut values = Bytes::from_owner(AsBytes(self.values));
        let count = ids.len().max(values.len()).div_ceil(CHUNK_BYTES).max(1);
        let take = |bytes: &mut Bytes| bytes.split_to(bytes.len().min(CHUNK_BYTES));
        let chunk =
            |_| Chunk { ids: take(&mut ids), values: take(&mut values), ..Chunk::default() };
        (0..count).map(chunk).collect()
    }

    /// Appends a chunk.
    pub fn add(&mut self, chunk: &Chunk) -> Result<(), Status> {
        chunk.check()?;
        append(&mut self.ids, &chunk.ids);
        append(&mut self.values, &chunk.values);
        self.values.extend(widened(&chunk.bf16_values));
        Ok(())
    }

    /// Its size on the wire.
    pub fn bytes(&self) -> usize {
        size_of_val(self.ids.as_slice()) + size_of_val(self.values.as_slice())
    }
}

/// Floats as they arrived, to be copied once, to where they are needed.
#[derive(Debug, Default)]
pub struct Values(VecDeque<Chunk>);

impl Values {
    /// Appends a chunk's.
    pub fn add(&mut self, chunk: Chunk) -> Result<(), Status> {
        chunk.check().map(|()| self.0.push_back(chunk))
    }

    /// How many are left.
    pub fn count(&self) -> usize {
        self.0.iter().map(|chunk| chunk.values.len() / 4 + chunk.bf16_values.len() / 2).sum()
    }

    /// Moves the next ones to `target`, as far as there are any.
    pub fn take(&mut self, mut target: &mut [f32]) {
        while let Some(Chunk { values, bf16_values, .. }) = self.0.front_mut() {
            let (exact, rest) = target.split_at_mut(target.len().min(values.len() / 4));
            let (rounded, rest) = rest.split_at_mut(rest.len().min(bf16_values.len() / 2));
            let source = values.split_to(4 * exact.len());
            bytemuck::cast_slice_mut(exact).copy_from_slice(&source);
            let source = bf16_values.split_to(2 * rounded.len());
            rounded.iter_mut().zip(widened(&source)).for_each(|(slot, value)| *slot = value);
            if !values.is_empty() || !bf16_values.is_empty() {
                return;
            }
            self.0.pop_front();
            target = rest;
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
