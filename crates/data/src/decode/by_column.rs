//! Decodes Arrow's arrays a column at a time.
//!
//! A number or a category that comes straight from one column of plain values takes a tight loop of its
//! own. Any other feature, and the labels, are decoded from rows that hold only their columns. Both ways
//! end in the same functions of a [`Value`], so they give the same bits.

use arrow_array::RecordBatch;

use super::{Decoded, Decoder};
use crate::format::arrow::{Column, Packer};
use crate::format::scalars::Scalars;
use crate::format::{Position, Row};

/// One batch of a file, as one [`Decoder`] takes it.
pub(crate) struct ArrowBatch<'a> {
    /// For each dense feature, and for each with one id, its values if they are read as a column.
    dense: Vec<Option<Scalars<'a>>>,
    singles: Vec<Option<Scalars<'a>>>,
    /// The other columns, each with its number.
    packers: Vec<(usize, Packer<'a>)>,
    columns: usize,
}

impl ArrowBatch<'_> {
    /// Makes `row` the batch's row `at`, with every cell missing that is read only as a column.
    pub(crate) fn fill(&self, row: &mut Row, at: usize, start: Position) {
        row.clear_cells(start, self.columns);
        for (column, pack) in &self.packers {
            row.set_with(*column, |out| pack(at, out));
        }
    }
}

impl Decoder {
    /// Sorts the `columns` of `batch` into the two ways. The caller needs `also_in_rows` in each row.
    pub(crate) fn arrange<'a>(
        &self,
        (columns, batch): (&'a [Column], &'a RecordBatch),
        also_in_rows: Option<usize>,
    ) -> ArrowBatch<'a> {
        let scalars = |column: Option<usize>| columns.get(column?)?.scalars(batch);
        let dense = self.schema.dense.iter().zip(&self.dense);
        let dense =
            dense.map(|(feature, own)| scalars(feature.shape.is_empty().then_some(own.column)));
        let dense = Vec::from_iter(dense);
        let singles = Vec::from_iter(self.singles.iter().map(|own| scalars(own.plain_column())));

        let mut in_rows = Vec::from_iter(also_in_rows.into_iter().chain(self.weight));
        in_rows.extend(
            self.labels.iter().map(|(column, _)| column).chain(self.group.iter().map(|own| &own.0)),
        );
        in_rows.extend(by_row(&self.dense, &dense).map(|(_, source)| source.column));
        let sparse = by_row(&self.singles, &singles).map(|(_, source)| source).chain(&self.lists);
        sparse.for_each(|source| source.add_columns(&mut in_rows));
        let packed = columns.iter().enumerate().filter(|(number, _)| in_rows.contains(number));
        let packers = packed.map(|(number, column)| (number, column.packer(batch))).collect();
        ArrowBatch { dense, singles, packers, columns: columns.len() }
    }

    /// Appends the `chosen` rows of `batch` to `out`. An error comes with its place in `chosen`, and
    /// `out` is then of no use.
    pub(crate) fn decode_batch(
        &mut self,
        (batch, chosen): (&ArrowBatch, &[usize]),
        row: &mut Row,
        out: &mut Decoded,
    ) -> Result<(), (usize, String)> {
        let (width, singles) = (self.schema.dense_width(), self.singles.len());
        let (dense_start, singles_start) = (out.rest.dense.len(), out.singles.len());
        out.rest.dense.resize(dense_start + chosen.len() * width, 0.0);
        out.singles.resize(singles_start + chosen.len() * singles, 0);
        let schema = self.schema.clone();
        let offsets = schema
            .dense
            .iter()
            .scan(0, |end, feature| Some(std::mem::replace(end, *end + feature.width())));
        let offsets = Vec::from_iter(offsets);

        let dense_by_row =
            Vec::from_iter(by_row(&self.dense, &batch.dense).map(|(number, _)| number));
        let singles_by_row =
            Vec::from_iter(by_row(&self.singles, &batch.singles).map(|(number, _)| number));
        let mut values = Vec::new();
        for (record, &at) in chosen.iter().enumerate() {
            batch.fill(row, at, Position::default());
            let mut decode = || {
                for &number in &dense_by_row {
                    values.clear();
                    self.dense[number].decode(&schema.dense[number], row, &mut values)?;
                    let start = dense_start + record * width + offsets[number];
                    out.rest.dense[start..][..values.len()].copy_from_slice(&values);
                }
                for &number in &singles_by_row {
                    out.singles[singles_start + record * singles + number] =
                        self.singles[number].id(row, &mut self.scratch)?;
                }
                self.decode_lists_and_labels(row, &mut out.rest, None)
            };
            decode().map_err(|why| (record, why))?;
        }

        for (number, values) in batch.dense.iter().enumerate() {
            let Some(values) = values else { continue };
            let (source, feature) = (&mut self.dense[number], &schema.dense[number]);
            let targets = &mut out.rest.dense[dense_start..];
            values.each_number(chosen, |record, value| {
                targets[record * width + offsets[number]] = source.of_value(feature, value)?;
                Ok(())
            })?;
        }
        for (number, values) in batch.singles.iter().enumerate() {
            let Some(values) = values else { continue };
            let (source, targets) = (&self.singles[number], &mut out.singles[singles_start..]);
            if let Some(namespace) = source.namespace_of_digits()
                && values.each_in_digits(chosen, |record, digits| {
                    targets[record * singles + number] = namespace.id_or_missing(digits)
                })
            {
                continue;
            }
            values.each_value(chosen, |record, value| {
                targets[record * singles + number] = source.id_of(value, &mut self.scratch)?;
                Ok(())
            })?;
        }
        Ok(())
    }
}

/// Those of `sources` that have no column of their own in `columns`, each with its number.
fn by_row<'a, S>(
    sources: &'a [S],
    columns: &'a [Option<Scalars>],
) -> impl Iterator<Item = (usize, &'a S)> {
    sources.iter().enumerate().filter(|(number, _)| columns[*number].is_none())
}
