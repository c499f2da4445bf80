//! Value to id. Exports depend on these exact functions: a change needs a new [`ID_HASH`].

use gradhive_core::random::mix;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// The name of this hash in `model.json`.
pub const ID_HASH: &str = "xxh3-v1";

/// Not UTF-8, so that no text shares its id.
const MISSING: &[u8] = &[0xff];

/// The id of a categorical `value`, or of a missing one, in `namespace`.
///
/// A feature's namespace is its name unless the job says otherwise. An integer is hashed as its
/// decimal text.
///
/// ```
/// use gradhive_model::value_id;
/// assert_ne!(value_id("city", Some("007")), value_id("city", Some("7")));
/// ```
pub fn value_id(namespace: &str, value: Option<&str>) -> u64 {
    Namespace::new(namespace).id(value.map(str::as_bytes))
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
