//! Labels: what kind the data holds, and the number for each value.

mod census;
mod kind;
mod pairs;

use std::collections::HashMap;

pub(crate) use census::LabelCensus;
use gradhive_core::{Error, quoted};
use gradhive_model::values::spell_category;
use gradhive_model::{Label, LabelKind};

const MAX_CLASSES: usize = 100_000;
/// Of a label with more values than that, this many of the largest are counted as well.
const LARGEST_KEPT: usize = 100;

/// That of data in which every record is a positive. What a model predicts for it is a plain score.
pub(crate) fn implied() -> Label {
    Label::new("score", LabelKind::Regression, Vec::new())
}

pub(crate) fn number(text: &[u8]) -> Option<f32> {
    fast_float2::parse(text).ok().filter(|value: &f32| value.is_finite())
}

/// What tells classes apart. It is one for `1`, `+1` and `1.0`, and for `Yes`, `yes` and `yes.`.
fn canonical(text: &[u8]) -> String {
    if let Ok(value) = fast_float2::parse::<f64, _>(text) {
        return (value + 0.0).to_string();
    }
    let word = text.strip_suffix(b".").unwrap_or(text);
    // This composes its accents.
    let composed = (!word.is_ascii()).then(|| spell_category(word).ok()).flatten();
    String::from_utf8_lossy(composed.as_deref().unwrap_or(word)).to_lowercase()
}

/// A number that stands for a label of any kind, in looking for columns that predict it.
pub(crate) fn target(text: &[u8]) -> f64 {
    match (text, number(text)) {
        (b"0", _) => 0.0,
        // So that a few huge values don't drown the rest.
        (_, Some(value)) => libm::log1pf(value.abs()).copysign(value).into(),
        (_, None) => {
            xxhash_rust::xxh3::xxh3_64(&text.to_ascii_lowercase()) as f64 / u64::MAX as f64
        }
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

/// Turns a label's text into its number.
#[derive(Debug)]
pub(crate) struct LabelCoder {
    label: Label,
    /// Each class's own spelling and its canonical one, and others as they are met.
    known: HashMap<Vec<u8>, f32>,
    /// Those that are one digit, as most are, to be found without hashing.
    digits: [Option<f32>; 10],
}

impl LabelCoder {
    pub(crate) fn new(label: &Label) -> Self {
        let classes =
            || label.classes.iter().zip(0..).map(|(class, n)| (class.as_bytes(), n as f32));
        let mut known: HashMap<Vec<u8>, f32> =
            classes().map(|(class, n)| (canonical(class).into(), n)).collect();
        known.extend(classes().map(|(class, n)| (class.into(), n)));
        for (word, digit) in [(&b"false"[..], &b"0"[..]), (b"true", b"1")] {
            if let Some(&class) =
                known.get(word).or(known.get(digit)).filter(|_| label.kind == LabelKind::Binary)
            {
                known.entry(word.into()).or_insert(class);
                known.entry(digit.into()).or_insert(class);
            }
        }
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
        if self.known.len() < 3 * MAX_CLASSES {
            self.known.insert(text.to_owned(), class);
        }
        Ok(class)
    }
}
