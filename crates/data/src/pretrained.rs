//! `init_from`: a file of values and their vectors, which a table starts from.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::path::Path;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, quoted};
use gradhive_model::values::Namespace;
use gradhive_model::{Schema, SparseFeature, Table};
use gradhive_storage::assets::Values;

use crate::conventions::Rules;
use crate::decode::number::Numbers;
use crate::decode::{ValueReader, array};
use crate::format::{ColumnNames, DataFile, Opening, Position, Row, open_all};
use crate::kept_values::push_value;
use crate::needs::sparse_column;
use crate::{Notes, roles};

/// Given to the caller at a time.
const PIECE_VALUES: usize = 1 << 20;

/// Some rows of a table.
#[derive(Debug, Default)]
pub struct PretrainedRows {
    /// Their ids and values.
    pub values: Values,
    /// `[ids, width]`.
    pub rows: Vec<f32>,
}

/// Reads the vectors in `path` for `table`, and gives them to `take` a piece at a time.
pub fn read_pretrained(
    path: &Path,
    (table, schema): (&Table, &Schema),
    settings: &Settings,
    take: impl FnMut(PretrainedRows) -> Result<()>,
) -> Result<()> {
    read(path, (&table.features, Some(table)), (schema, settings), take)
}

/// The values in `path`, with the ids that they have in `feature`.
///
/// It is not yet known which table has that feature. So the file may be another's, and any fault in it is
/// left for [`read_pretrained`] to tell.
pub(crate) fn values(
    path: &Path,
    feature: &SparseFeature,
    job: (&Schema, &Settings),
) -> Vec<Values> {
    let mut all = Vec::new();
    let _ = read(path, (std::slice::from_ref(&feature.name), None), job, |piece| {
        all.push(piece.values);
        Ok(())
    });
    all
}

/// Reads vectors for one of `features`, as wide as the rows of any `table`.
fn read(
    path: &Path,
    (features, table): (&[String], Option<&Table>),
    (schema, settings): (&Schema, &Settings),
    mut take: impl FnMut(PretrainedRows) -> Result<()>,
) -> Result<()> {
    let opening = Opening {
        names: ColumnNames::default(),
        encoding: settings.encoding.as_deref(),
        rules: Rules::of(schema),
        finds_every_key: true,
    };
    let files =
        open_all((&[path.to_owned()], &Default::default()), opening, &mut Notes::default())?;
    let (mut firsts, mut piece) = (HashMap::new(), PretrainedRows::default());
    let feature = feature_of(&files[0], features, schema)?;
    let is_left_out =
        |own: &&SparseFeature| features.contains(&own.name) && own.namespace != feature.namespace;
    if let Some(table) =
        table.filter(|own| own.is_frozen && settings.checkpoint_dir_for_init.is_none())
        && let Some(other) = schema.sparse.iter().find(is_left_out)
    {
        return Err(Error::input(format!(
            "table {} is frozen, and {} has no rows for its feature {}, which would always read as zeros; \
             drop `frozen`, or write a model that has a table for each",
            quoted(&table.name),
            path.display(),
            quoted(&other.name)
        )));
    }
    for (number, file) in files.iter().enumerate() {
        let mut layout = Layout::new(file, (&feature, schema), table)?;
        file.parse(&mut file.parser()?, (&mut file.body()?, file.start), |at, row| {
            let added = row.and_then(|row| layout.add(row, &mut piece));
            let id = added.map_err(|why| file.malformed(at, why))?;
            if let Some((other, lines)) = firsts.insert(id, (number, at.lines)) {
                let value = piece.values.text(piece.values.ids().len() - 1);
                let first =
                    files[other].malformed(Position { offset: 0, lines }, "keep one of them");
                let value = quoted(&String::from_utf8_lossy(value));
                return Err(file.malformed(at, format!("{value} has a vector already, at {first}")));
            }
            if piece.rows.len() >= PIECE_VALUES {
                take(std::mem::take(&mut piece))?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
    }
    if firsts.is_empty() {
        return Err(Error::input(format!("{} has a header and no rows", files[0].path.display())));
    }
    take(piece)
}

/// The table's feature that the values are of, as one that reads a single value from its column of `file`.
fn feature_of(file: &DataFile, features: &[String], schema: &Schema) -> Result<SparseFeature> {
    let own = Vec::from_iter(schema.sparse.iter().filter(|feature| {
        features.contains(&feature.name)
            && feature.recipe.cross.is_none()
            && feature.recipe.boundaries.is_none()
    }));
    let named = own.iter().find_map(|feature| {
        let mut names = [&feature.name, sparse_column(feature), &feature.namespace].into_iter();
        Some((*feature, names.find(|name| file.column(name).is_ok())?))
    });
    let first_column = file.columns.iter().find(|name| !roles::holds_row_numbers(name));
    let is_one_kind = own.iter().all(|feature| feature.namespace == own[0].namespace);
    let guessed =
        own.first().filter(|_| is_one_kind).copied().zip(first_column.map(String::as_str));
    let Some((feature, column)) = named.or(guessed) else {
        let names = Vec::from_iter(own.iter().map(|feature| quoted(&feature.name))).join(", ");
        return Err(Error::input(format!(
            "{} doesn't say whose values it has; call their column after one of the table's features ({names})",
            file.path.display()
        )));
    };
    let mut single = SparseFeature::new(column, &feature.namespace, false);
    (single.recipe.holds, single.recipe.booleans) =
        (feature.recipe.holds, feature.recipe.booleans.clone());
    Ok(single)
}

/// Where one file has its values and its vectors.
struct Layout<'a> {
    values: ValueReader,
    missing: u64,
    /// One that holds lists, or one for each number.
    vector: Vec<(usize, &'a str)>,
    numbers: Numbers,
    table: Option<&'a Table>,
}

impl<'a> Layout<'a> {
    fn new(
        file: &'a DataFile,
        (feature, schema): (&SparseFeature, &Schema),
        table: Option<&'a Table>,
    ) -> Result<Self> {
        let key = file.column(&feature.name)?;
        let others = file.columns.iter().map(String::as_str).enumerate();
        let vector = Vec::from_iter(
            others.filter(|&(place, name)| place != key && !roles::holds_row_numbers(name)),
        );
        // A first row of numbers has been taken for the header. Columns that are only numbered have no fractions.
        if vector.iter().any(|(_, name)| name.contains('.') && name.parse::<f64>().is_ok())
            || vector.is_empty()
        {
            return Err(Error::input(format!(
                "{} needs a header, and then rows of a value and its vector; begin it with a line such as `{},v1,v2`",
                file.path.display(),
                feature.namespace
            )));
        }
        let (values, missing) =
            (ValueReader::new(feature, schema, file)?, Namespace::new(&feature.namespace).id(None));
        Ok(Self { values, missing, vector, numbers: Numbers::of(&file.conventions), table })
    }

    /// Adds `row` to `piece`, and gives its id.
    fn add(&mut self, row: &Row, piece: &mut PretrainedRows) -> Result<u64, String> {
        let start = piece.rows.len();
        match self.vector[..] {
            [(column, name)] => array::flatten(row.value(column), name, &mut piece.rows)?,
            _ => {
                for &(column, name) in &self.vector {
                    piece.rows.push(self.numbers.read(row.value(column), name)? as f32);
                }
            }
        }
        let vector = &piece.rows[start..];
        if let Some(Table { name, width, .. }) = self.table.filter(|own| own.width != vector.len())
        {
            return Err(format!(
                "this vector has {} numbers, but the rows of table {} have {width}; give the model that width, as with its `dim`",
                vector.len(),
                quoted(name)
            ));
        }
        if !vector.iter().all(|number| number.is_finite()) {
            return Err(
                "this vector has a number that is missing or not finite; mend or remove the row"
                    .into(),
            );
        }
        self.values.each(row, |id, value| push_value(&mut piece.values, id, value))?;
        let id = piece.values.ids().last().copied().filter(|&id| id != self.missing);
        id.ok_or_else(|| "this vector has no value; fill it in or remove the row".into())
    }
}
