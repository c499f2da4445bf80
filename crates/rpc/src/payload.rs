//! Ids and floats as raw bytes, in chunks, so that no model is too large for a message.

use std::collections::VecDeque;

use bytes::Bytes;
use gradhive_core::settings::Precision;
use gradhive_model::floats::Floats;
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

    /// Its values, of both precisions.
    pub fn value_count(&self) -> usize {
        self.values.len() / 4 + self.bf16_values.len() / 2
    }

    /// Moves up to `most` of its ids to the end of `target`, and says how many.
    pub fn move_ids(&mut self, target: &mut Vec<u64>, most: usize) -> usize {
        let count = most.min(self.ids.len() / 8);
        append(target, &self.ids.split_to(8 * count));
        count
    }

    /// Fails unless it has whole numbers.
    pub fn check(&self) -> Result<(), Status> {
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
        chunk.check()?;
        self.0.extend((chunk.value_count() > 0).then_some(chunk));
        Ok(())
    }

    /// How many are left.
    pub fn count(&self) -> usize {
        self.0.iter().map(Chunk::value_count).sum()
    }

    /// Appends the next `count` to `target`, as far as there are any.
    pub fn move_to(&mut self, target: &mut Vec<f32>, count: usize) {
        let end = target.len() + count;
        while let Some(Chunk { values, bf16_values, .. }) = self.0.front_mut() {
            append(target, &values.split_to(values.len().min(4 * (end - target.len()))));
            let rounded = bf16_values.len().min(2 * (end - target.len()));
            target.extend(widened(&bf16_values.split_to(rounded)));
            if !values.is_empty() || !bf16_values.is_empty() {
                return;
            }
            self.0.pop_front();
        }
    }

    /// The next `count` as float32. They are copied only if they didn't arrive as that, in one piece.
    pub fn split(&mut self, count: usize) -> Bytes {
        self.move_to(&mut Vec::new(), 0);
        if let Some(first) = self.0.front_mut().filter(|first| first.values.len() >= 4 * count) {
            return first.values.split_to(4 * count);
        }
        let mut joined = Vec::with_capacity(count);
        self.move_to(&mut joined, count);
        Bytes::from_owner(AsBytes(joined))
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

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn values_come_out_in_order_however_they_are_cut_and_taken(
            chunks in proptest::collection::vec((0..9usize, 0..3usize), 0..9),
            takes in proptest::collection::vec((0..3, 0..12usize), 0..12),
        ) {
            let (mut values, mut numbers) = (Values::default(), (0u8..).map(f32::from));
            for (exact, rounded) in chunks {
                let mut next = |count| Floats::new(Vec::from_iter(numbers.by_ref().take(count)));
                let first = Chunk::of_values(next(exact), Precision::Float32).values;
                let rest = Chunk::of_values(next(rounded), Precision::Bf16);
                values.add(Chunk { values: first, ..rest }).unwrap();
            }
            let (total, mut taken) = (values.count(), Vec::new());
            for (way, count) in takes {
                let (start, count) = (taken.len(), count.min(values.count()));
                match way {
                    0 => values.move_to(&mut taken, count),
                    1 => append(&mut taken, &values.split(count)),
                    _ => {
                        taken.resize(start + count, -1.0);
                        values.take(&mut taken[start..]);
                    }
                }
                assert_eq!((taken.len(), values.count()), (start + count, total - start - count));
            }
            assert!(taken.iter().enumerate().all(|(place, &value)| value == place as f32));
        }
    }
}
