//! Labels: what kind the data holds, and the number for each value.

use std::collections::HashMap;

use gradhive_core::settings::{LabelSettings, LabelType};
use gradhive_core::{Error, Result, quoted, unknown_name};
use gradhive_model::{Label, LabelKind};

use crate::decode::number::is_missing_number;
use crate::format::{DataFile, Position};

const MAX_CLASSES: usize = 100_000;
/// Whole numbers from 0 are taken for classes only up to this many.
const MAX_INFERRED_CLASSES: usize = 1000;
/// Negative and positive, for data that shows only one, or where order isn't enough.
const USUAL_PAIRS: [[&str; 2]; 5] =
    [["0", "1"], ["-1", "1"], ["no", "yes"], ["false", "true"], ["negative", "positive"]];

fn number(text: &[u8]) -> Option<f32> {
    fast_float2::parse(text).ok().filter(|value: &f32| value.is_finite())
}

/// One spelling for `1`, `+1` and `1.0`, and for `Yes`, `yes` and `yes.`.
fn canonical(text: &[u8]) -> String {
    match fast_float2::parse::<f64, _>(text) {
        Ok(value) => (value + 0.0).to_string(),
        Err(_) => String::from_utf8_lossy(text.strip_suffix(b".").unwrap_or(text)).to_lowercase(),
    }
}

fn check_present(text: &[u8], name: &str) -> Result<(), String> {
    if text.is_empty() || text == b"?" || text.eq_ignore_ascii_case(b"nan") {
        return Err(format!("the label {} is missing; fill it in or remove the row", quoted(name)));
    }
    Ok(())
}

/// Refuses a label that is missing, or among `strays`.
pub(crate) fn check(
    text: &[u8],
    name: &str,
    strays: &HashMap<String, String>,
) -> Result<(), String> {
    check_present(text, name)?;
    (!strays.is_empty())
        .then(|| strays.get(&canonical(text)))
        .flatten()
        .map_or(Ok(()), |why| Err(why.clone()))
}

/// Why a label can't be fitted.
pub(crate) struct Unfit {
    pub error: Error,
    /// The value to blame, its number of rows, and what is wrong with each.
    pub stray: Option<(String, u64, String)>,
}

impl From<Error> for Unfit {
    fn from(error: Error) -> Self {
        Self { error, stray: None }
    }
}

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
    /// Whether numbers were dropped for being too many.
    overflowed: bool,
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
        } else if number(text).is_some() {
            self.overflowed = true;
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

    /// Adds those of a later file.
    pub(crate) fn merge(&mut self, other: Self) {
        self.overflowed |= other.overflowed;
        for (text, seen) in other.values {
            if let Some(own) = self.values.get_mut(&text) {
                own.count += seen.count;
            } else if self.has_room_for(&text) {
                self.values.insert(text, seen);
            } else {
                self.overflowed = true;
            }
        }
    }

    /// The label's only value, if it never varies.
    pub(crate) fn only_value(&self) -> Option<String> {
        let mut values = self.values.keys().map(|text| canonical(text));
        values.next().filter(|first| values.all(|other| other == *first))
    }

    /// Decides the label's kind and classes, without its `strays`. `images` says that the labels are classes.
    pub(crate) fn fit(
        &self,
        (name, images): (&str, bool),
        settings: &LabelSettings,
        strays: &HashMap<String, String>,
        files: &[DataFile],
    ) -> Result<Label, Unfit> {
        let mut merged: HashMap<String, Seen> = HashMap::new();
        for (text, &seen) in &self.values {
            let entry = merged.entry(canonical(text)).or_insert(Seen { count: 0, ..seen });
            entry.count += seen.count;
            entry.first = std::cmp::min_by_key(entry.first, seen.first, |at| (at.0, at.1.offset));
        }
        let mut values: Vec<(String, Seen)> =
            merged.into_iter().filter(|(value, _)| !strays.contains_key(value)).collect();
        let rank = |text: &str| text.parse::<f64>().unwrap_or(f64::INFINITY);
        values.sort_by(|(a, _), (b, _)| rank(a).total_cmp(&rank(b)).then(a.cmp(b)));
        let census = Sorted { name, values, files };

        let kind = match settings.label_type {
            Some(LabelType::Binary) => LabelKind::Binary,
            Some(LabelType::Multiclass) => LabelKind::Multiclass,
            Some(LabelType::Regression) => LabelKind::Regression,
            None if settings.positive_label.is_some() => LabelKind::Binary,
            None if images && census.values.len() > 2 => LabelKind::Multiclass,
            None => census.infer_kind()?,
        };
        if settings.positive_label.is_some() && kind != LabelKind::Binary {
            return Err(Error::input(
                "--positive-label needs a binary label; drop it or --label-type",
            )
            .into());
        }
        let classes = match kind {
            LabelKind::Binary => census.two_classes(settings.positive_label.as_deref())?,
            LabelKind::Multiclass
                if self.overflowed || !(2..=MAX_CLASSES).contains(&census.values.len()) =>
            {
                let name = quoted(name);
                return Err(Error::input(format!("{name} needs 2 to {MAX_CLASSES} classes")).into());
            }
            LabelKind::Multiclass => census.values.into_iter().map(|(value, _)| value).collect(),
            _ => match census.values.iter().find(|(value, _)| number(value.as_bytes()).is_none()) {
                Some(text) => return Err(census.odd(text, "is not a number; mend the row")),
                None => Vec::new(),
            },
        };
        Ok(Label::new(name, kind, classes))
    }
}

/// The distinct values of a label, numbers first and ascending.
struct Sorted<'a> {
    name: &'a str,
    values: Vec<(String, Seen)>,
    files: &'a [DataFile],
}

impl Sorted<'_> {
    fn odd(&self, (value, seen): &(String, Seen), why: &str) -> Unfit {
        let why = format!("{} in the label {} {why}", quoted(value), quoted(self.name));
        let error = self.files[seen.first.0].malformed(seen.first.1, &why);
        Unfit { error, stray: (self.values.len() > 1).then(|| (value.clone(), seen.count, why)) }
    }

    /// The values after the two commonest.
    fn beyond_two(&self) -> Vec<&(String, Seen)> {
        let mut by_count: Vec<_> = self.values.iter().collect();
        by_count.sort_by_key(|(_, seen)| std::cmp::Reverse(seen.count));
        by_count.into_iter().skip(2).collect()
    }

    /// Where a few rows would change the kind, they are likelier to be mistakes: ask.
    fn infer_kind(&self) -> Result<LabelKind, Unfit> {
        const ASK: &str = "mend the row, or give --label-type";
        let rows = |values: &[&(String, Seen)]| values.iter().map(|(_, s)| s.count).sum::<u64>();
        let (numbers, words): (Vec<_>, Vec<_>) =
            self.values.iter().partition(|(value, _)| number(value.as_bytes()).is_some());
        if !numbers.is_empty() && !words.is_empty() {
            return Err(match rows(&numbers) >= rows(&words) {
                true => self.odd(words[0], &format!("is not a number, as most are; {ASK}")),
                false => self.odd(numbers[0], &format!("is a number, as most are not; {ASK}")),
            });
        }
        if let Some(gap) =
            words.iter().find(|(word, _)| word != "none" && is_missing_number(word.as_bytes()))
        {
            return Err(self.odd(gap, &format!("looks like a missing value; {ASK}")));
        }
        let (strays, total) = (self.beyond_two(), rows(&numbers) + rows(&words));
        if strays.is_empty() {
            return Ok(LabelKind::Binary);
        }
        if rows(&strays) <= (total / 100).max(1) {
            return Err(self.odd(strays[0], &format!("is a rare third value; {ASK}")));
        }
        let counts_from_zero =
            numbers.iter().zip(0..).all(|((value, _), n)| *value == n.to_string());
        Ok(match counts_from_zero && numbers.len() <= MAX_INFERRED_CLASSES {
            true => LabelKind::Multiclass,
            false => LabelKind::Regression,
        })
    }

    fn two_classes(&self, positive: Option<&str>) -> Result<Vec<String>, Unfit> {
        if let Some(third) = self.beyond_two().first() {
            return Err(self.odd(third, "is a third value, but the label is binary; mend the row"));
        }
        let mut classes: Vec<String> = self.values.iter().map(|(value, _)| value.clone()).collect();
        let covers = |pair: &&[&str; 2]| classes.iter().all(|class| pair.contains(&class.as_str()));
        if let Some(pair) = USUAL_PAIRS.iter().find(covers) {
            classes = pair.map(str::to_owned).into();
        }
        if classes.len() < 2 {
            return Err(self.odd(&self.values[0], "is its only value; check --label"));
        }
        match positive.map(|value| canonical(value.as_bytes())) {
            Some(value) if value == classes[0] => classes.reverse(),
            Some(value) if value != classes[1] => {
                return Err(unknown_name("value", &value, &classes)
                    .within("--positive-label")
                    .into());
            }
            _ => {}
        }
        Ok(classes)
    }
}

/// Turns a label's text into its number.
#[derive(Debug)]
pub(crate) struct LabelCoder {
    label: Label,
    /// Each class's canonical spelling, and others as they are met.
    known: HashMap<Vec<u8>, f32>,
    /// Those that are one digit, as most are, to be found without hashing.
    digits: [Option<f32>; 10],
}

impl LabelCoder {
    pub(crate) fn new(label: &Label) -> Self {
        let known =
            label.classes.iter().zip(0..).map(|(class, n)| (class.clone().into(), n as f32));
        let known: HashMap<Vec<u8>, f32> = known.collect();
        let digits = std::array::from_fn(|digit| known.get(&[b'0' + digit as u8][..]).copied());
        Self { label: label.clone(), known, digits }
    }

    pub(crate) fn code(&mut self, text: &[u8]) -> Result<f32, String> {
        if let [digit @ b'0'..=b'9'] = text
            && let Some(class) = self.digits[usize::from(digit - b'0')]
        {
            return Ok(class);
        }
        if let Some(&class) = self.known.get(text) {
            return Ok(class);
        }
        check_present(text, &self.label.name)?;
        let odd = |why: &str| {
            let (value, name) = (quoted(&String::from_utf8_lossy(text)), quoted(&self.label.name));
            format!("{value} in the label {name} is not {why}; mend the row")
        };
        if self.label.kind == LabelKind::Regression {
            return number(text).ok_or_else(|| odd("a number"));
        }
        let class = self.known.get(canonical(text).as_bytes()).copied();
        let class = class.ok_or_else(|| {
            odd(&format!(
                "a class of the training data ({})",
                quoted(&self.label.classes.join(", "))
            ))
        })?;
        if self.known.len() < 2 * MAX_CLASSES {
            self.known.insert(text.to_owned(), class);
        }
        Ok(class)
    }
}
