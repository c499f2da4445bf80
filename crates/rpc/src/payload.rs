//! Ids and floats as raw bytes, in chunks, so that no model is too large for a message.

use std::collections::VecDeque;

use bytes::Bytes;
use gradhive_core::settings::WirePrecision;
use gradhive_model::floats::Floats;
use half::bf16;
use tonic::Status;

use crate::int8::{self, Dither};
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

    /// Just `values`, exactly and in their own memory.
    pub fn of_values(values: Floats) -> Self {
        Self { values: values.into_bytes(), ..Self::default() }
    }

    /// Just `values`, each rounded to the nearest. In int8, each `width` of them share a scale.
    pub fn of_weights(values: Floats, precision: WirePrecision, width: usize) -> Self {
        Self::rounded(values, (precision, width), |_| Dither::NONE)
    }

    /// The same, but int8 rounds up or down at random, so that a small gradient beside a large one
    /// isn't always lost. `draw` gives random bits for each block, by its number.
    pub fn of_gradients(
        values: Floats,
        (precision, width): (WirePrecision, usize),
        draw: impl Fn(usize) -> u64,
    ) -> Self {
        Self::rounded(values, (precision, width), |block| Dither::of(draw(block)))
    }

    fn rounded(
        values: Floats,
        (precision, width): (WirePrecision, usize),
        dither: impl Fn(usize) -> Dither,
    ) -> Self {
        match precision {
            WirePrecision::Float32 => Self::of_values(values),
            WirePrecision::Bf16 => {
                let rounded = values.iter().map(|&value| bf16::from_f32(value)).collect();
                Self { bf16_values: Bytes::from_owner(AsBytes(rounded)), ..Self::default() }
            }
            WirePrecision::Int8 => Self {
                int8_blocks: int8::encode(&values, width, dither).into(),
                int8_width: width as u32,
                ..Self::default()
            },
        }
    }

    /// Its values, of all precisions.
    pub fn value_count(&self) -> usize {
        let in_blocks = int8::decoded_len(self.int8_blocks.len(), self.int8_width as usize);
        self.values.len() / 4 + self.bf16_values.len() / 2 + in_blocks
    }

    /// Its values in float32, as runs of bytes.
    fn floats(&self) -> Result<impl Iterator<Item = Bytes> + use<>, Status> {
        self.check()?;
        let widened = |&bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
        let from_bf16 = Vec::from_iter(self.bf16_values.as_chunks().0.iter().map(widened));
        let from_int8 = int8::decode(&self.int8_blocks, self.int8_width.max(1) as usize);
        let rounded = [from_bf16, from_int8].into_iter().filter(|values| !values.is_empty());
        let exact = (!self.values.is_empty()).then(|| self.values.clone());
        Ok(exact.into_iter().chain(rounded.map(|values| Bytes::from_owner(AsBytes(values)))))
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
        let block_bytes = self.int8_width as usize + 1;
        let has_whole_blocks = self.int8_blocks.is_empty()
            || self.int8_width > 0 && self.int8_blocks.len() % block_bytes != 1;
        if has_whole_blocks && sizes.iter().all(|(bytes, size)| bytes.len().is_multiple_of(*size)) {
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
        chunk.floats()?.for_each(|bytes| append(&mut self.values, &bytes));
        append(&mut self.ids, &chunk.ids);
        Ok(())
    }

    /// Its size on the wire.
    pub fn bytes(&self) -> usize {
        size_of_val(self.ids.as_slice()) + size_of_val(self.values.as_slice())
    }
}

/// Floats in the buffers that they arrived in, to be copied once, to where they are needed.
#[derive(Clone, Debug, Default)]
pub struct Values(VecDeque<Bytes>);

impl Values {
    /// Appends a chunk's.
    pub fn add(&mut self, chunk: Chunk) -> Result<(), Status> {
        self.0.extend(chunk.floats()?);
        Ok(())
    }

    /// How many are left.
    pub fn count(&self) -> usize {
        self.0.iter().map(Bytes::len).sum::<usize>() / size_of::<f32>()
    }

    /// Removes the next `count`, as far as there are any, and gives each run of them to `visit`.
    fn drain(&mut self, count: usize, mut visit: impl FnMut(&[u8])) {
        let mut left = count * size_of::<f32>();
        while let Some(first) = self.0.front_mut().filter(|_| left > 0) {
            let run = first.split_to(left.min(first.len()));
            if first.is_empty() {
                self.0.pop_front();
            }
            left -= run.len();
            visit(&run);
        }
    }

    /// Appends the next `count` to `target`.
    pub fn move_to(&mut self, target: &mut Vec<f32>, count: usize) {
        self.drain(count, |run| append(target, run));
    }

    /// The next `count`. They are copied only if they didn't arrive in one piece.
    pub fn split(&mut self, count: usize) -> Bytes {
        let len = count * size_of::<f32>();
        if let Some(whole) = self.0.front().filter(|first| first.len() >= len) {
            let wanted = whole.slice(..len);
            self.drain(count, |_| {});
            return wanted;
        }
        let mut joined = Vec::with_capacity(count);
        self.move_to(&mut joined, count);
        Bytes::from_owner(AsBytes(joined))
    }

    /// Moves the next ones to `target`.
    pub fn take(&mut self, target: &mut [f32]) {
        let (count, mut rest) = (target.len(), bytemuck::cast_slice_mut::<_, u8>(target));
        self.drain(count, |run| {
            rest.split_off_mut(..run.len()).expect("it has room for `count`").copy_from_slice(run);
        });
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
                let first = Chunk::of_values(next(exact)).values;
                let rest = Chunk::of_weights(next(rounded), WirePrecision::Bf16, 1);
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
