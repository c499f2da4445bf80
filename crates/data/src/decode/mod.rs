//! From a row's cells to a batch's columns, through the schema's transforms.

pub(crate) mod array;
mod by_column;
mod category;
mod decoded;
mod dense;
mod items;
pub(crate) mod number;
pub(crate) mod speller;

use std::borrow::Cow;
use std::sync::Arc;

pub(crate) use category::MAX_WEIGHT;
use category::Source;
pub(crate) use decoded::Decoded;
use dense::DenseSource;
pub(crate) use dense::is_scaled_per_element;
use gradhive_core::{Result, quoted};
use gradhive_model::values::{Columns, Namespace};
use gradhive_model::{Schema, SparseFeature};
use number::{Numbers, in_column};
use speller::Speller;

use crate::format::{DataFile, Row};
use crate::label::LabelCoder;
use crate::needs::sparse_column;
use crate::value::Value;

/// What fitting needs of some rows. NaN stands for a missing number.
#[derive(Debug, Default)]
pub(crate) struct Observed {
    /// For each row, the numbers of the dense features that are scaled place by place.
    pub places: Vec<f64>,
    /// For each row, the numbers of the other dense features, and then that of each feature with quantiles.
    pub numbers: Vec<f32>,
    /// For each row, the ids of the sparse features that have one each.
    pub ids: Vec<u64>,
    /// The weighted ids in lists, each with its feature's number among the lists.
    pub list_ids: Vec<(usize, (u64, f32))>,
    /// For each row, the text of each label.
    pub labels: Vec<u8>,
    pub label_ends: Vec<usize>,
}

impl Observed {
    /// The text of each label of each row, in that order.
    pub(crate) fn label_texts(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        self.label_ends
            .iter()
            .map(move |&end| &self.labels[std::mem::replace(&mut start, end)..end])
    }

    /// Runs `add`, and takes back what it added if it fails.
    fn add_whole(
        &mut self,
        add: impl FnOnce(&mut Self) -> Result<(), String>,
    ) -> Result<(), String> {
        let numbers = (self.places.len(), self.numbers.len());
        let ids = (self.ids.len(), self.list_ids.len());
        let labels = (self.labels.len(), self.label_ends.len());
        add(self).inspect_err(|_| {
            self.places.truncate(numbers.0);
            self.numbers.truncate(numbers.1);
            self.ids.truncate(ids.0);
            self.list_ids.truncate(ids.1);
            self.labels.truncate(labels.0);
            self.label_ends.truncate(labels.1);
        })
    }
}

/// For each sparse feature, whether a record has the same ids as the one before.
#[derive(Debug)]
pub(crate) struct Repeated {
    singles: Vec<bool>,
    lists: Vec<bool>,
}

/// Reads the values of one sparse feature in one file.
#[derive(Debug)]
pub(crate) struct ValueReader(Source);

impl ValueReader {
    pub(crate) fn new(feature: &SparseFeature, schema: &Schema, file: &DataFile) -> Result<Self> {
        Source::new(feature, schema, file).map(Self)
    }

    /// Calls `visit` on each value in `row`, with its id.
    pub(crate) fn each(
        &self,
        row: &Row,
        visit: impl FnMut(u64, Value) -> Result<(), String>,
    ) -> Result<(), String> {
        self.0.each_value(row, visit)
    }
}

/// Decodes the rows of one file.
#[derive(Debug)]
pub(crate) struct Decoder {
    schema: Arc<Schema>,
    numbers: Numbers,
    dense: Vec<DenseSource>,
    /// The sparse features with one id for each record, and the others.
    singles: Vec<Source>,
    lists: Vec<Source>,
    /// The columns of features with quantiles.
    quantiles: Vec<(usize, String)>,
    /// Empty for data to predict, which has no weight or group either.
    labels: Vec<(usize, LabelCoder)>,
    weight: Option<usize>,
    group: Option<(usize, Speller)>,
    /// Whether a row has had a weight above 0, as any has in a job with no `--weight`.
    pub has_weight: bool,
    list: category::List,
    scratch: Vec<u8>,
}

impl Decoder {
    pub(crate) fn new(schema: &Arc<Schema>, file: &DataFile, is_unlabelled: bool) -> Result<Self> {
        let optional = |name: &Option<String>| {
            name.as_ref().filter(|_| !is_unlabelled).map(|name| file.column(name)).transpose()
        };
        let dense = schema.dense.iter().map(|feature| DenseSource::new(feature, file));
        let labels = schema.labels.iter().filter(|_| !is_unlabelled && schema.has_label());
        let quantiles = schema
            .sparse
            .iter()
            .filter(|feature| feature.recipe.quantiles.is_some())
            .map(sparse_column);
        let sources = |multi_valued| {
            let features = schema.sparse.iter().filter(|f| f.multi_valued == multi_valued);
            features.map(|feature| Source::new(feature, schema, file)).collect::<Result<_>>()
        };
        let group_speller = Speller::new(schema.id_hash, &Default::default(), &file.conventions);
        Ok(Self {
            schema: schema.clone(),
            numbers: Numbers::of(&file.conventions),
            dense: dense.collect::<Result<_>>()?,
            singles: sources(false)?,
            lists: sources(true)?,
            quantiles: quantiles
                .map(|name| Ok((file.column(name)?, name.to_owned())))
                .collect::<Result<_>>()?,
            labels: labels
                .map(|label| Ok((file.column(&label.name)?, LabelCoder::new(label))))
                .collect::<Result<_>>()?,
            weight: optional(&schema.weight)?,
            group: optional(&schema.group)?.map(|column| (column, group_speller)),
            has_weight: false,
            list: Vec::new(),
            scratch: Vec::new(),
        })
    }

    /// For each dense feature, how many of the values since the last call lay outside its range.
    pub(crate) fn take_out_of_range(&mut self) -> Vec<u64> {
        self.dense.iter_mut().map(|source| std::mem::take(&mut source.out_of_range)).collect()
    }

    /// Appends `row` to `out`. After an error, `out` is of no use.
    pub(crate) fn decode(&mut self, row: &Row, out: &mut Decoded) -> Result<(), String> {
        self.decode_repeating(row, out, None)
    }

    /// The sparse features whose columns all pass `is_shared`.
    pub(crate) fn shared(&self, is_shared: &impl Fn(usize) -> bool) -> Repeated {
        let each =
            |sources: &[Source]| sources.iter().map(|own| own.reads_only(is_shared)).collect();
        Repeated { singles: each(&self.singles), lists: each(&self.lists) }
    }

    /// As [`Self::decode`], but the ids that are `repeated` are copied from the last record of `out`.
    #[inline]
    pub(crate) fn decode_repeating(
        &mut self,
        row: &Row,
        out: &mut Decoded,
        repeated: Option<&Repeated>,
    ) -> Result<(), String> {
        let Decoded { singles, rest: out } = out;
        for (feature, source) in self.schema.dense.iter().zip(&mut self.dense) {
            source.decode(feature, row, &mut out.dense)?;
        }
        match repeated {
            None => self.push_single_ids(row, singles)?,
            Some(repeated) => {
                let end = singles.len();
                singles.extend_from_within(end - self.singles.len()..);
                let sources = (&self.singles[..], &repeated.singles[..]);
                category::refill_ids(sources, row, &mut self.scratch, &mut singles[end..])?
            }
        }
        self.decode_lists_and_labels(row, out, repeated)
    }

    /// With the weight and the group.
    #[inline]
    fn decode_lists_and_labels(
        &mut self,
        row: &Row,
        out: &mut Columns,
        repeated: Option<&Repeated>,
    ) -> Result<(), String> {
        for (number, (source, ids)) in self.lists.iter().zip(&mut out.sparse).enumerate() {
            if repeated.is_some_and(|own| own.lists[number]) {
                ids.repeat_last_list();
                continue;
            }
            source.list(row, &mut self.scratch, &mut self.list)?;
            ids.push_list(self.list.iter().copied());
        }
        let (weight, group) = self.weight_and_group(row)?;
        out.weights.extend(self.schema.weight.as_ref().map(|_| weight));
        out.groups.extend(self.schema.group.as_ref().map(|_| group));
        for (number, values) in out.labels.iter_mut().enumerate() {
            values.push(match self.labels.get_mut(number) {
                Some((column, coder)) => {
                    let cell = (row.value(*column), self.schema.labels[number].name.as_str());
                    coder.code(&plain_text(cell, self.numbers, &mut self.scratch)?)?
                }
                None => f32::from(!self.schema.has_label()),
            });
        }
        Ok(())
    }

    /// Checks `row` against a schema that is not yet fitted, and appends it to `out` if it is sound.
    /// `check_label` is given each label's number and text.
    pub(crate) fn observe(
        &mut self,
        row: &Row,
        out: &mut Observed,
        check_label: impl Fn(usize, &[u8]) -> Result<(), String>,
    ) -> Result<(), String> {
        out.add_whole(|out| {
            for (feature, source) in self.schema.dense.iter().zip(&self.dense) {
                match is_scaled_per_element(feature) {
                    true => source.read(feature, row, &mut out.places)?,
                    false => source.read(feature, row, &mut out.numbers)?,
                }
            }
            for (column, name) in &self.quantiles {
                out.numbers.push(self.numbers.read(row.value(*column), name)? as f32);
            }
            self.push_single_ids(row, &mut out.ids)?;
            for (number, source) in self.lists.iter().enumerate() {
                source.list(row, &mut self.scratch, &mut self.list)?;
                out.list_ids.extend(self.list.iter().map(|&weighted| (number, weighted)));
            }
            self.weight_and_group(row)?;
            for (number, ((column, _), label)) in
                self.labels.iter().zip(&self.schema.labels).enumerate()
            {
                let text =
                    plain_text((row.value(*column), &label.name), self.numbers, &mut self.scratch)?;
                check_label(number, &text)?;
                out.labels.extend_from_slice(&text);
                out.label_ends.push(out.labels.len());
            }
            Ok(())
        })
    }

    #[inline]
    fn push_single_ids(&mut self, row: &Row, ids: &mut Vec<u64>) -> Result<(), String> {
        let start = ids.len();
        ids.resize(start + self.singles.len(), 0);
        category::fill_ids(&self.singles, row, &mut self.scratch, &mut ids[start..])
    }

    #[inline]
    fn weight_and_group(&mut self, row: &Row) -> Result<(f32, u64), String> {
        let (mut weight, mut group) = (1.0, 0);
        if let Some((column, name)) = self.weight.zip(self.schema.weight.as_ref()) {
            let text = plain_text((row.value(column), name), self.numbers, &mut self.scratch)?;
            weight = fast_float2::parse(&text)
                .ok()
                .filter(|w: &f32| w.is_finite() && *w >= 0.0)
                .ok_or_else(|| {
                    format!(
                        "the weight {} is not a number of 0 or more; mend the row",
                        quoted(&String::from_utf8_lossy(&text))
                    )
                })?;
        }
        if let Some(((column, speller), name)) = self.group.as_ref().zip(self.schema.group.as_ref())
        {
            let spelt = speller.spell(row.value(*column), &mut self.scratch);
            group = Namespace(0).id(Some(&spelt.map_err(|why| in_column(name, &why))?));
        }
        self.has_weight |= weight > 0.0;
        Ok((weight, group))
    }
}

/// The text of a label or a weight. A number in it gets a decimal point, and loses its thousands marks.
#[inline]
fn plain_text<'a>(
    (value, column): (Value<'a>, &str),
    numbers: Numbers,
    scratch: &'a mut Vec<u8>,
) -> Result<Cow<'a, [u8]>, String> {
    let text = value.token(scratch).map_err(|why| in_column(column, &why))?;
    let may_have_marks = text.len() > 1 && matches!(value, Value::Untyped(_) | Value::Text(_));
    Ok(may_have_marks.then(|| numbers.plain(text)).flatten().unwrap_or(text.into()))
}
