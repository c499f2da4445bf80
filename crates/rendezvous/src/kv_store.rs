//! One attempt's stored values. No clock, lock or socket.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradhive_core::quoted;

/// Of a store, and of one gathering: each must fit a message.
pub(crate) const MAX_BYTES: usize = 128 << 20;

/// Counted for each entry, so that empty ones are bounded too.
const ENTRY_BYTES: usize = 64;

/// Keys and values, up to [`MAX_BYTES`].
#[derive(Debug, Default)]
pub(crate) struct KvStore {
    values: BTreeMap<String, Bytes>,
    bytes: usize,
}

impl KvStore {
    pub(crate) fn put(&mut self, key: String, value: &[u8]) -> Result<(), String> {
        let size = |value: &[u8]| key.len() + value.len() + ENTRY_BYTES;
        let bytes = self.bytes + size(value) - self.values.get(&key).map_or(0, |old| size(old));
        if bytes > MAX_BYTES {
            return Err(format!(
                "{} would take the store past {} MiB; pass large values in files",
                quoted(&key),
                MAX_BYTES >> 20
            ));
        }
        self.bytes = bytes;
        // A slice would keep its whole message alive.
        self.values.insert(key, Bytes::copy_from_slice(value));
        Ok(())
    }

    pub(crate) fn get(&self, key: &str) -> Option<Bytes> {
        self.values.get(key).cloned()
    }
}
