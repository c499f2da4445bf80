//! Serializes a list of numbers as its bytes, which takes one copy. For `#[serde(with = …)]`.
//!
//! The bytes are in this machine's order, so they may only pass between its own processes.

use bytemuck::Pod;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

/// Writes `numbers`.
pub fn serialize<T: Pod, S: Serializer>(numbers: &[T], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytemuck::cast_slice(numbers))
}

/// Reads what [`serialize`] wrote.
pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let bytes = <&[u8]>::deserialize(deserializer)?;
    if !bytes.len().is_multiple_of(size_of::<T>()) {
        return Err(D::Error::custom("a list ends inside a number"));
    }
    Ok(bytemuck::pod_collect_to_vec(bytes))
}
