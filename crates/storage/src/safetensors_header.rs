//! The start of a `.safetensors` file, for those that are written a piece at a time.

use gradhive_core::{Error, Result};
use safetensors::tensor::Metadata;

/// What comes before the tensors in a `.safetensors` file: the length of some JSON, and that JSON.
pub(crate) fn safetensors_header(metadata: &Metadata) -> Result<Vec<u8>> {
    let mut json = serde_json::to_vec(metadata).map_err(Error::failed)?;
    json.resize(json.len().next_multiple_of(size_of::<i64>()), b' ');
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}
