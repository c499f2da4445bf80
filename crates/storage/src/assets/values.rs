//! The values behind some ids, as the data had them.

use std::collections::BTreeMap;

use gradhive_core::Result;

use super::Asset;
use super::arrays::{self, Array, Arrays, are_ends_of, run};
use crate::store::Location;

/// A list of ids, each with its value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Values {
    ids: Vec<u64>,
    text: Vec<u8>,
    /// Where each value ends in the text.
    ends: Vec<u64>,
    /// For each value, 1 if it was a whole number and not text.
    integers: Vec<u8>,
}

impl Values {
    /// Adds one at the end.
    pub fn push(&mut self, id: u64, text: &[u8], is_integer: bool) {
        self.ids.push(id);
        self.text.extend_from_slice(text);
        self.ends.push(self.text.len() as u64);
        self.integers.push(is_integer.into());
    }

    /// Adds the one at `place` in `other`.
    pub fn push_from(&mut self, other: &Self, place: usize) {
        self.push(other.ids[place], other.text(place), other.integers[place] == 1);
    }

    /// The ids, in order.
    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// The value at `place`, as text.
    pub fn text(&self, place: usize) -> &[u8] {
        &self.text[run(&self.ends, place)]
    }

    /// Whether every value is a whole number of 64 bits.
    pub fn are_integers(&self) -> bool {
        !self.integers.contains(&0)
    }

    /// Those at `places`, in that order.
    #[must_use]
    pub fn select(&self, places: &[u32]) -> Self {
        let mut selected = Self::default();
        places.iter().for_each(|&place| selected.push_from(self, place as usize));
        selected
    }

    pub(super) fn arrays(&self, name: &str) -> [Array<'_>; 4] {
        [
            Array::new(format!("{name}.ids"), &self.ids),
            Array::new(format!("{name}.text"), &self.text),
            Array::new(format!("{name}.ends"), &self.ends),
            Array::new(format!("{name}.integers"), &self.integers),
        ]
    }

    pub(super) fn read(arrays: &Arrays, name: &str) -> Result<Self> {
        let found = Self {
            ids: arrays.get(&format!("{name}.ids"))?.to_vec(),
            text: arrays.get(&format!("{name}.text"))?.to_vec(),
            ends: arrays.get(&format!("{name}.ends"))?.to_vec(),
            integers: arrays.get(&format!("{name}.integers"))?.to_vec(),
        };
        let have_one_length = [found.ends.len(), found.integers.len()] == [found.ids.len(); 2];
        arrays.require(have_one_length && are_ends_of(&found.ends, found.text.len()))?;
        Ok(found)
    }
}

/// The values of the features that keep theirs, by namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeptValues(pub BTreeMap<String, Values>);

impl KeptValues {
    /// Stores them as `file`.
    pub fn write(&self, file: &Location) -> Result<Asset> {
        arrays::write(file, self.0.iter().flat_map(|(name, values)| values.arrays(name)).collect())
    }

    /// Reads them all into memory.
    pub fn read(asset: &Asset) -> Result<Self> {
        let arrays = Arrays::open(asset)?;
        let names = arrays.names();
        let namespaces = names.iter().filter_map(|name| name.strip_suffix(".ids"));
        let read = |name: &str| Ok((name.to_owned(), Values::read(&arrays, name)?));
        namespaces.map(read).collect::<Result<_>>().map(Self)
    }
}
