//! Tells whether a column's texts are lists that are joined by commas, semicolons or spaces.
//!
//! Those marks also come in prose, in keys of a few parts and in large numbers. So the items must
//! be single words or ids, and the lists must have several lengths.

use std::collections::BTreeSet;

use super::text_kinds::marked;

/// What the texts look like when they are split at one separator.
#[derive(Clone, Debug, Default)]
struct Split {
    /// The texts that have several items.
    joined: u64,
    /// Those of them that are also a number, as `1,234,567` is.
    numbers: u64,
    /// Whether such a number has begun with under three digits, as any but ids of three digits would.
    has_short_start: bool,
    /// The texts with an item that is no single word, or between spaces, no whole number.
    misfits: u64,
    lengths: BTreeSet<usize>,
}

const SEPARATORS: [char; 3] = [',', ';', ' '];

#[derive(Clone, Debug, Default)]
pub(super) struct Joined([Split; SEPARATORS.len()]);

impl Joined {
    pub(super) fn add(&mut self, text: &[u8]) {
        let text = str::from_utf8(text).unwrap_or_default();
        for (split, separator) in self.0.iter_mut().zip(SEPARATORS) {
            let items = || text.split(separator).map(str::trim).filter(|item| !item.is_empty());
            let fits = |item: &str| match separator {
                ' ' => item.bytes().all(|byte| byte.is_ascii_digit()),
                _ => !item.contains(char::is_whitespace),
            };
            if !items().all(fits) {
                split.misfits += 1;
                continue;
            }
            let length = items().count();
            split.lengths.insert(length);
            split.joined += u64::from(length > 1);
            if length > 1 && marked(text).is_some() {
                split.numbers += 1;
                split.has_short_start |= items().next().is_some_and(|item| item.len() < 3);
            }
        }
    }

    /// The separator, if the column's `texts` are plainly such lists.
    pub(super) fn separator(&self, texts: u64) -> Option<char> {
        /// With fewer, large numbers may all begin with three digits by chance.
        const FEWEST_TO_TELL: u64 = 100;
        let is_list = |split: &Split| {
            let may_be_numbers = 10 * split.numbers >= 9 * split.joined
                && (split.has_short_start || split.numbers < FEWEST_TO_TELL);
            split.lengths.len() > 2
                && 10 * split.joined >= texts
                && 10 * split.misfits <= texts
                && !may_be_numbers
        };
        self.0.iter().position(is_list).map(|at| SEPARATORS[at])
    }
}
