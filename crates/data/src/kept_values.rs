//! `keep_values`: a pass that lists the value behind each of a feature's ids.

use std::collections::{BTreeMap, HashSet};

use gradhive_core::Result;
use gradhive_core::settings::Settings;
use gradhive_model::values::Namespace;
use gradhive_model::{Schema, SparseFeature};
use gradhive_storage::assets::{KeptValues, Values};

use crate::Dataset;
use crate::decode::ValueReader;
use crate::format::{DataFile, Position, Row};
use crate::pass::{self, BadRecords, Visitor};
use crate::value::Value;

/// Adds a cell's `value`. It counts as a whole number if it is written as one, and its type isn't text.
pub(crate) fn push_value(values: &mut Values, id: u64, value: Value) -> Result<(), String> {
    let mut scratch = Vec::new();
    let text = value.token(&mut scratch)?;
    let number = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
    let is_integer = !matches!(value.scalar()?, Value::Text(_))
        && number.is_some_and(|number| itoa::Buffer::new().format(number).as_bytes() == text);
    values.push(id, text, is_integer);
    Ok(())
}

/// The first value of each id, by namespace.
#[derive(Default)]
pub(crate) struct Collection(BTreeMap<String, (HashSet<u64>, Values)>);

impl Collection {
    pub(crate) fn add(&mut self, namespace: &str, values: &Values) {
        let missing = Namespace::new(namespace).id(None);
        let (known, own) = self.0.entry(namespace.to_owned()).or_default();
        for (place, &id) in values.ids().iter().enumerate() {
            if id != missing && known.insert(id) {
                own.push_from(values, place);
            }
        }
    }

    /// Adds those in the `training` data.
    pub(crate) fn read(&mut self, training: &Dataset, schema: &Schema) -> Result<()> {
        let files = Vec::from_iter(training.files.iter().map(|indexed| indexed.file.clone()));
        let features = schema.sparse.iter().filter(|feature| feature.keeps_values).collect();
        let dataset = Dataset::new(&Settings::default(), false).of_subset(training.subset.clone());
        // Any bad records have been counted already.
        let (_, found) = pass::run(
            &files,
            dataset,
            &Collecting { schema, features },
            &mut BadRecords::new(u32::MAX),
        )?;
        self.merge(found);
        Ok(())
    }

    fn merge(&mut self, later: Self) {
        later.0.iter().for_each(|(namespace, (_, values))| self.add(namespace, values));
    }

    /// Each namespace's are sorted by id, so that the order of the rows doesn't show.
    pub(crate) fn finish(self) -> KeptValues {
        let sorted = |(namespace, (_, values)): (String, (_, Values))| {
            let mut order = Vec::from_iter(0..values.ids().len() as u32);
            order.sort_unstable_by_key(|&place| values.ids()[place as usize]);
            (namespace, values.select(&order))
        };
        KeptValues(self.0.into_iter().map(sorted).collect())
    }
}

struct Collecting<'a> {
    schema: &'a Schema,
    features: Vec<&'a SparseFeature>,
}

impl Visitor for Collecting<'_> {
    type Part = Vec<(ValueReader, Values)>;
    type Total = Collection;

    fn row_values(&self) -> usize {
        1
    }

    fn part(&self, file: &DataFile) -> Result<Self::Part> {
        let begin =
            |feature| Ok((ValueReader::new(feature, self.schema, file)?, Values::default()));
        self.features.iter().copied().map(begin).collect()
    }

    fn visit(&self, part: &mut Self::Part, row: &Row) -> Result<(), String> {
        part.iter_mut().try_for_each(|(reader, values)| {
            reader.each(row, |id, value| push_value(values, id, value))
        })
    }

    fn total(&self) -> Collection {
        Collection::default()
    }

    fn add(
        &self,
        total: &mut Collection,
        part: Self::Part,
        _: (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        self.features
            .iter()
            .zip(part)
            .for_each(|(feature, (_, values))| total.add(&feature.namespace, &values));
        Ok(())
    }

    fn merge(&self, total: &mut Collection, later: Collection) {
        total.merge(later);
    }
}
