//! The values of a label column, counted.

use std::collections::{BTreeMap, HashMap, HashSet};

use gradhive_core::quoted;
use gradhive_core::settings::LabelSettings;
use gradhive_model::Label;

use super::kind::{Class, Classes};
use super::{LARGEST_KEPT, LabelCoder, MAX_CLASSES, Unfit, canonical, number};
use crate::format::{DataFile, Position};

/// How often a value came, and where it first did: a file's number and a place in it.
#[derive(Clone, Copy, Debug)]
struct Seen {
    count: u64,
    first: (usize, Position),
}

/// The values of the label column.
#[derive(Debug, Default)]
pub(crate) struct LabelCensus {
    values: HashMap<Vec<u8>, Seen>,
    /// The largest of the numbers that found no room there, by the bits of their size.
    largest: BTreeMap<(u32, Vec<u8>), Seen>,
}

impl LabelCensus {
    pub(crate) fn add(
        &mut self,
        text: &[u8],
        name: &str,
        at: (usize, Position),
    ) -> Result<(), String> {
        if let Some(seen) = self.values.get_mut(text) {
            seen.count += 1;
        } else if self.has_room_for(text) {
            self.values.insert(text.to_owned(), Seen { count: 1, first: at });
        } else if let Some(number) = number(text) {
            self.keep_if_large(text, number, Seen { count: 1, first: at });
        } else {
            let (name, text) = (quoted(name), quoted(&String::from_utf8_lossy(text)));
            return Err(format!(
                "the label {name} has over {MAX_CLASSES} values, and {text} is not a number; \
                 mend the row, or check --label"
            ));
        }
        Ok(())
    }

    /// Words have room of their own, so that one among a regression's many numbers is seen.
    fn has_room_for(&self, text: &[u8]) -> bool {
        let known = self.values.len();
        known < MAX_CLASSES || (known < 2 * MAX_CLASSES && number(text).is_none())
    }

    fn keep_if_large(&mut self, text: &[u8], number: f32, seen: Seen) {
        let (size, is_full) = (number.abs().to_bits(), self.largest.len() == LARGEST_KEPT);
        if is_full && self.largest.keys().next().is_some_and(|least| size < least.0) {
            return;
        }
        let kept = self.largest.entry((size, text.to_owned()));
        kept.and_modify(|own| own.count += seen.count).or_insert(seen);
        if self.largest.len() > LARGEST_KEPT {
            self.largest.pop_first();
        }
    }

    /// Adds those of a later file.
    pub(crate) fn merge(&mut self, other: Self) {
        let largest = other.largest.into_iter().map(|((_, text), seen)| (text, seen));
        for (text, seen) in other.values.into_iter().chain(largest) {
            if let Some(own) = self.values.get_mut(&text) {
                own.count += seen.count;
            } else if self.has_room_for(&text) {
                self.values.insert(text, seen);
            } else {
                self.keep_if_large(&text, number(&text).unwrap_or(0.0), seen);
            }
        }
    }

    /// The label's only value, if it never varies.
    pub(crate) fn only_value(&self) -> Option<String> {
        let mut values = self.values.keys().map(|text| canonical(text));
        values.next().filter(|first| values.all(|other| other == *first))
    }

    /// Whether each value but the `strays` is one that `label` can have.
    pub(crate) fn suits(&self, label: &Label, strays: &HashMap<String, String>) -> bool {
        let mut coder = LabelCoder::new(label);
        self.values
            .keys()
            .all(|text| coder.code(text).is_ok() || strays.contains_key(&canonical(text)))
    }

    /// Decides the label's kind and classes, without its `strays`. `images` is true for IDX
    /// files and class folders, whose labels are always classes.
    pub(crate) fn fit(
        &self,
        (name, images): (&str, bool),
        settings: &LabelSettings,
        strays: &HashMap<String, String>,
        files: &[DataFile],
    ) -> Result<Label, Unfit> {
        let fitted = self.classes(name, strays, files).fit(settings, images);
        // Strays are looked for in any letter case, which would take out a sound class too.
        fitted
            .map_err(|unfit| Unfit { stray: unfit.stray.filter(|_| !self.are_letters()), ..unfit })
    }

    /// Its distinct values, without its `strays`.
    pub(crate) fn classes<'a>(
        &self,
        name: &'a str,
        strays: &HashMap<String, String>,
        files: &'a [DataFile],
    ) -> Classes<'a> {
        let (keeps_case, mut classes) = (self.are_letters(), Vec::<Class>::new());
        let key = |text: &[u8]| match keeps_case {
            true => String::from_utf8_lossy(text).into_owned(),
            false => canonical(text),
        };
        // Numbers come first. Of one class's spellings, the commonest does.
        let rank = |key: &str| key.parse::<f64>().unwrap_or(f64::INFINITY);
        let all =
            self.values.iter().chain(self.largest.iter().map(|((_, text), seen)| (text, seen)));
        let mut spellings = Vec::from_iter(all.map(|(text, seen)| (key(text), seen, text)));
        spellings.retain(|(key, ..)| !strays.contains_key(key));
        spellings.sort_by(|a, b| {
            rank(&a.0)
                .total_cmp(&rank(&b.0))
                .then((&a.0, b.1.count, a.2).cmp(&(&b.0, a.1.count, b.2)))
        });
        let mut commonest = (0, &[][..]);
        for (key, seen, text) in spellings {
            match classes.last_mut().filter(|class| class.key == key) {
                Some(class) => {
                    // One program writes a number in one way, so in one file these are two names.
                    if commonest.0 == seen.first.0 && number(text).is_some_and(|n| n.fract() != 0.0)
                    {
                        let [one, other] = [commonest.1, text].map(String::from_utf8_lossy);
                        class.twins = Some((one.into_owned(), other.into_owned()));
                    }
                    class.rows += seen.count;
                    class.first =
                        std::cmp::min_by_key(class.first, seen.first, |at| (at.0, at.1.offset));
                }
                None => {
                    // `1.0` is how a program wrote the class 1, but `01` is the class's name.
                    let is_plain_number =
                        number(text).is_some() && !matches!(text[..], [b'0', b'0'..=b'9', ..]);
                    let name = if is_plain_number {
                        key.clone()
                    } else {
                        String::from_utf8_lossy(text).into_owned()
                    };
                    commonest = (seen.first.0, text);
                    classes.push(Class {
                        key,
                        name,
                        rows: seen.count,
                        first: seen.first,
                        twins: None,
                    });
                }
            }
        }
        Classes { label: name, all: classes, files, overflowed: !self.largest.is_empty() }
    }

    /// Whether the classes are single characters, as in handwriting, where `a` is not `A`.
    fn are_letters(&self) -> bool {
        self.values.keys().all(|text| text.len() == 1)
            && HashSet::<String>::from_iter(self.values.keys().map(|text| canonical(text))).len()
                > 10
    }
}
