//! Value to id. Stored models depend on these exact functions: a change needs a new [`IdHash`].

use std::sync::OnceLock;

use gradhive_core::random::mix;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::spelling::spell_category;

/// Not UTF-8, so that no text shares its id.
const MISSING: &[u8] = &[0xff];

/// The version that a worker's model was trained with. A plugin calls [`value_id`] from anywhere
/// in its code, with no schema at hand, and a worker process only ever has one model.
static OF_THIS_WORKER: OnceLock<IdHash> = OnceLock::new();

/// The version of the way from a value to its id. A model keeps the one that it began with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum IdHash {
    /// Hashes text as it is written.
    #[serde(rename = "xxh3-v1")]
    V1,
    /// Hashes the one spelling that all ways of writing a value have in common.
    #[default]
    #[serde(rename = "xxh3-v2")]
    V2,
}

impl IdHash {
    /// That of a model which was stored before the hash had a second version.
    pub(crate) fn first() -> Self {
        Self::V1
    }

    /// Makes [`value_id`] use this version in this process.
    pub fn set_for_worker(self) {
        OF_THIS_WORKER.get_or_init(|| self);
    }
}

/// The id of a categorical `value`, or of a missing one, in `namespace`.
///
/// A feature's namespace is its name unless the job says otherwise. Give a number, a boolean or a
/// date as text, in any usual spelling. In a worker, this is the hash that its model began with.
///
/// ```
/// use gradhive_model::value_id;
/// assert_eq!(value_id("city", Some("36.0")), value_id("city", Some("36")));
/// assert_ne!(value_id("city", Some("007")), value_id("city", Some("7")));
/// ```
pub fn value_id(namespace: &str, value: Option<&str>) -> u64 {
    let (namespace, value) = (Namespace::new(namespace), value.map(str::as_bytes));
    match (OF_THIS_WORKER.get(), value.map(spell_category)) {
        (None | Some(IdHash::V2), Some(Ok(spelt))) => namespace.id_or_missing(&spelt),
        _ => namespace.id(value),
    }
}

/// The id of an ordered pair of ids, for crossed features.
pub fn cross_id(first: u64, second: u64) -> u64 {
    mix(mix(first) ^ second)
}

/// A namespace's salt, computed once for many values.
#[derive(Clone, Copy, Debug)]
pub struct Namespace(pub u64);

impl Namespace {
    /// The salt for `name`.
    pub fn new(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }

    /// The id of `value`.
    #[inline]
    pub fn id(self, value: Option<&[u8]>) -> u64 {
        xxh3_64_with_seed(value.unwrap_or(MISSING), self.0)
    }

    /// The id of `text`, or that of a missing value if it is empty.
    #[inline]
    pub fn id_or_missing(self, text: &[u8]) -> u64 {
        self.id(Some(text).filter(|text| !text.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From Python's `xxhash`, by the recipe in docs/formats.md.
    #[test]
    fn ids_match_the_published_vectors() {
        assert_eq!(value_id("city", Some("Paris")), 0xec75_123d_dedf_7240);
        assert_eq!(value_id("city", Some("36")), 0xda5d_e500_61fa_6efd);
        assert_eq!(value_id("age", Some("36")), 0x971b_ec34_b1d8_0fb5);
        assert_eq!(value_id("city", None), 0xb75f_d81c_54bd_477b);
    }
}
