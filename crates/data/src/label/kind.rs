//! From a label's classes to its kind.

use gradhive_core::settings::{LabelSettings, LabelType};
use gradhive_core::{Error, quoted, unknown_name};
use gradhive_model::{Label, LabelKind};

use super::{LARGEST_KEPT, MAX_CLASSES, Unfit, canonical, number, pairs};
use crate::format::{DataFile, Position};
use crate::value::is_missing_number;

/// Whole numbers are taken for classes only up to this many.
const MAX_INFERRED_CLASSES: usize = 1000;
/// Up to this many whole numbers may be classes, wherever they lie, if they recur.
const FEW_VALUES: usize = 20;
/// Among a regression's labels, a rare one that is this many times further out than all the others
/// would be all that the model learns.
const OUTLIER_GAP: f64 = 100.0;

/// One value of a label, in all its spellings.
pub(super) struct Class {
    /// What tells it from the others.
    pub key: String,
    /// As the data spells it.
    pub name: String,
    pub rows: u64,
    /// A file's number, and a place in it.
    pub first: (usize, Position),
    /// Two ways in which one file writes it, if it is a number with a fraction.
    pub twins: Option<(String, String)>,
}

impl Class {
    fn number(&self) -> Option<f32> {
        number(self.key.as_bytes())
    }
}

/// The distinct values of a label, numbers first and ascending.
pub(crate) struct Classes<'a> {
    pub label: &'a str,
    pub(super) all: Vec<Class>,
    pub files: &'a [DataFile],
    /// Whether numbers were dropped for being too many.
    pub overflowed: bool,
}

impl Classes<'_> {
    /// `images` is true for IDX files and class folders, whose labels are always classes.
    pub(super) fn fit(&self, settings: &LabelSettings, images: bool) -> Result<Label, Unfit> {
        let kind = match settings.label_type {
            Some(LabelType::Binary) => LabelKind::Binary,
            Some(LabelType::Multiclass) => LabelKind::Multiclass,
            Some(LabelType::Regression) => LabelKind::Regression,
            None if settings.positive_label.is_some() => LabelKind::Binary,
            None if images && self.all.len() > 2 => LabelKind::Multiclass,
            None => self.infer_kind()?,
        };
        if settings.positive_label.is_some() && kind != LabelKind::Binary {
            let why = "--positive-label needs a binary label; drop it or --label-type";
            return Err(Error::input(why).into());
        }
        if kind != LabelKind::Regression {
            self.refuse_twins()?;
        }
        let classes = match kind {
            LabelKind::Binary => self.two_classes(settings.positive_label.as_deref())?,
            LabelKind::Multiclass
                if self.overflowed || !(2..=MAX_CLASSES).contains(&self.all.len()) =>
            {
                let name = quoted(self.label);
                return Err(Error::input(format!("{name} needs 2 to {MAX_CLASSES} classes")).into());
            }
            LabelKind::Multiclass => self.all.iter().map(|class| class.name.clone()).collect(),
            _ => match self.all.iter().find(|class| class.number().is_none()) {
                Some(word) => return Err(self.row_error(word, "is not a number; mend the row")),
                None => Vec::new(),
            },
        };
        Ok(Label::new(self.label, kind, classes))
    }

    fn row_error(&self, class: &Class, why: &str) -> Unfit {
        let why = format!("{} in the label {} {why}", quoted(&class.name), quoted(self.label));
        let error = self.files[class.first.0].malformed(class.first.1, &why);
        Unfit { error, stray: (self.all.len() > 1).then(|| (class.key.clone(), class.rows, why)) }
    }

    /// A question about the whole column, which skipping rows can't answer.
    fn column_error(&self, why: &str) -> Unfit {
        let error = Error::input(format!("the label {} {why}", quoted(self.label)));
        error.within(self.files[0].path.display()).into()
    }

    /// The values after the two commonest.
    fn beyond_two(&self) -> Vec<&Class> {
        let mut by_rows: Vec<_> = self.all.iter().collect();
        by_rows.sort_by_key(|class| std::cmp::Reverse(class.rows));
        by_rows.into_iter().skip(2).collect()
    }

    /// Where a few rows would change the kind, they are likelier to be mistakes: ask.
    fn infer_kind(&self) -> Result<LabelKind, Unfit> {
        const ASK: &str = "mend the row, or give --label-type";
        let rows = |classes: &[&Class]| classes.iter().map(|class| class.rows).sum::<u64>();
        let (numbers, words): (Vec<_>, Vec<_>) =
            self.all.iter().partition(|class| class.number().is_some());
        if !numbers.is_empty() && !words.is_empty() {
            return Err(match rows(&numbers) >= rows(&words) {
                true => self.row_error(words[0], &format!("is not a number, as most are; {ASK}")),
                false => {
                    self.row_error(numbers[0], &format!("is a number, as most are not; {ASK}"))
                }
            });
        }
        let is_gap = |word: &&&Class| {
            !["none", "nat"].contains(&word.key.as_str()) && is_missing_number(word.key.as_bytes())
        };
        if let Some(gap) = words.iter().find(is_gap) {
            return Err(self.row_error(gap, &format!("looks like a missing value; {ASK}")));
        }
        let (strays, total) = (self.beyond_two(), rows(&numbers) + rows(&words));
        if strays.is_empty() {
            return Ok(LabelKind::Binary);
        }
        if rows(&strays) <= (total / 100).max(1) {
            return Err(self.row_error(strays[0], &format!("is a rare third value; {ASK}")));
        }
        let values: Vec<f32> = numbers.iter().filter_map(|class| class.number()).collect();
        let [least, .., most] = values[..] else { return Ok(LabelKind::Multiclass) };
        let may_be_classes =
            values.len() <= MAX_INFERRED_CLASSES && values.iter().all(|value| value.fract() == 0.0);
        if may_be_classes && least == 0.0 && most + 1.0 == values.len() as f32 {
            return Ok(LabelKind::Multiclass);
        }
        let are_few = values.len() <= FEW_VALUES;
        let are_from_one = least == 1.0 && (are_few || most <= 2.0 * values.len() as f32);
        if may_be_classes && (are_from_one || (are_few && total >= 10 * values.len() as u64)) {
            return Err(self.column_error(&format!(
                "has whole numbers from {least} to {most}, which may be classes or a rating; \
                 give --label-type multiclass or --label-type regression"
            )));
        }
        Ok(LabelKind::Regression)
    }

    /// Refuses a rare number that lies far beyond all the others, such as a code for "unknown".
    pub(crate) fn refuse_outlier(&self) -> Result<(), Unfit> {
        let numbers = self.all.iter().filter_map(|class| Some((f64::from(class.number()?), class)));
        let mut numbers = Vec::from_iter(numbers);
        let Some(&(middle, _)) = numbers.get(numbers.len() / 2) else { return Ok(()) };
        numbers.iter_mut().for_each(|(number, _)| *number = (*number - middle).abs());
        numbers.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (total, mut far_rows) = (numbers.iter().map(|(_, class)| class.rows).sum::<u64>(), 0);
        // The census keeps only so many of the largest, so a gap beyond those may not be real.
        for pair in numbers.windows(2).take((LARGEST_KEPT - 1).min(numbers.len() / 2)) {
            far_rows += pair[0].1.rows;
            if far_rows <= (total / 100).max(1)
                && pair[0].0 > OUTLIER_GAP * pair[1].0
                && pair[1].0 > 0.0
            {
                let why = format!(
                    "is over {OUTLIER_GAP} times further out than the usual values; \
                     mend the row, or if it is right, give --label-type regression"
                );
                return Err(self.row_error(numbers[0].1, &why));
            }
        }
        Ok(())
    }

    /// Refuses numbers that differ too little for their size. Labels are float32, which would round
    /// them to a few steps, and the metrics wouldn't show that.
    pub(crate) fn refuse_offset(&self) -> Result<(), Unfit> {
        const FEWEST_STEPS: f64 = 256.0;
        let exact = |class: &Class| class.key.parse::<f64>().ok();
        let [first, _, .., last] = &self.all[..] else { return Ok(()) };
        let Some((least, most)) = exact(first).zip(exact(last)) else { return Ok(()) };
        if most - least >= FEWEST_STEPS * f64::from(f32::EPSILON) * least.abs().max(most.abs()) {
            return Ok(());
        }
        Err(self.column_error(&format!(
            "runs from {least} to {most}, and its float32 numbers would lose those differences; \
             subtract {least} from it, and add that to the predictions"
        )))
    }

    /// Refuses classes such as `1.1` and `1.10`, which would be taken for one.
    fn refuse_twins(&self) -> Result<(), Unfit> {
        let Some((one, other)) = self.all.iter().find_map(|class| class.twins.as_ref()) else {
            return Ok(());
        };
        Err(self.column_error(&format!(
            "has the classes {} and {}, which are one number; spell them alike if they are one \
             class, and otherwise put a letter before each class",
            quoted(one),
            quoted(other)
        )))
    }

    /// The negative class, and then the positive one.
    fn two_classes(&self, positive: Option<&str>) -> Result<Vec<String>, Unfit> {
        if let Some(third) = self.beyond_two().first() {
            return Err(
                self.row_error(third, "is a third value, but the label is binary; mend the row")
            );
        }
        let first = &self.all[0];
        let (other_key, other_name) = match (self.all.get(1), pairs::partner(&first.key)) {
            (Some(second), _) => (second.key.as_str(), second.name.as_str()),
            (None, Some(partner)) => (partner, partner),
            (None, None) => return Err(self.row_error(first, "is its only value; check --label")),
        };
        let mut classes = vec![first.name.clone(), other_name.to_owned()];
        let is_first_positive = match positive.map(|value| canonical(value.as_bytes())) {
            Some(value) if value == first.key || value == other_key => value == first.key,
            Some(value) => {
                return Err(unknown_name("value", &value, &classes)
                    .within("--positive-label")
                    .into());
            }
            None if pairs::are_in_order(&first.key, other_key) => false,
            None if pairs::are_in_order(other_key, &first.key) => true,
            None => {
                let other = if first.number().is_some() { "regression" } else { "multiclass" };
                return Err(self.column_error(&format!(
                    "is {} or {}, which doesn't say whose probability to predict; \
                     name that one with --positive-label, or give --label-type {other}",
                    quoted(&first.name),
                    quoted(other_name)
                )));
            }
        };
        if is_first_positive {
            classes.reverse();
        }
        Ok(classes)
    }
}
