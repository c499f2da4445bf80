//! Records to predict that are in an Arrow table. They get the ids and numbers that they would get
//! from that table's Parquet file.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::DataType;
use gradhive_core::{Error, Result, quoted};
use gradhive_model::Schema;
use gradhive_model::values::Columns;

use crate::conventions::{Conventions, Rules};
use crate::decode::{Decoded, Decoder};
use crate::format::arrow::{self, Column};
use crate::format::{DataFile, Position, Row};
use crate::needs::predicted_from;
use crate::scan::shares_out_of_range;
use crate::sniff;

/// What errors call it.
const NAME: &str = "the table";

/// A table that has the columns of a model.
pub struct ArrowRecords<'a> {
    schema: &'a Arc<Schema>,
    batches: &'a [RecordBatch],
    columns: Vec<Column>,
    file: DataFile,
}

impl<'a> ArrowRecords<'a> {
    /// The `batches` all have the same columns.
    pub fn new(schema: &'a Arc<Schema>, batches: &'a [RecordBatch]) -> Result<Self> {
        let Some(first) = batches.iter().find(|batch| batch.num_rows() > 0) else {
            return Err(Error::input(
                "the table has no rows, or none of the columns that are needed",
            ));
        };
        let (fields, rules) = (first.schema_ref().fields(), Rules::of(schema));
        let mut columns = arrow::columns(fields);
        // A model from before format 3 learnt from the ticks, whatever their unit was.
        for field in fields.iter().filter(|_| rules == Rules::Current) {
            if let DataType::Duration(unit) = field.data_type() {
                let own = columns.iter_mut().filter(|column| column.name == *field.name());
                own.for_each(|column| column.duration_unit = Some(*unit));
            }
        }
        let names = Vec::from_iter(columns.iter().map(|column| column.name.clone()));
        let file =
            DataFile::in_memory(NAME, names, Conventions { rules, ..Conventions::default() });
        let mut table = Self { schema, batches, columns, file };

        let (mut file, needed) = (table.file.clone(), predicted_from(schema));
        if let Some(name) = needed.iter().find(|name| file.column(name).is_err()) {
            return Err(Error::input(format!(
                "{NAME} has no column {}, which the model reads; add it, with nulls if it has no values",
                quoted(name)
            )));
        }
        file.keep(&Vec::from_iter(needed.iter().map(String::as_str)))?;
        let is_repeated =
            |name: &&String| table.file.names().filter(|own| own == name).nth(1).is_some();
        if let Some(name) = file.names().find(is_repeated).map(|name| quoted(name)) {
            return Err(Error::input(format!("{NAME} has two columns called {name}; rename one")));
        }
        let sample = |file: &DataFile, visit: &mut dyn FnMut(&Row) -> bool| {
            table.each_row(file, |row| {
                Ok(if visit(row) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            })
        };
        sniff::settle_dates(std::slice::from_mut(&mut file), schema, None, sample)?;
        table.file = file;
        Ok(table)
    }

    /// The number of records.
    pub fn records(&self) -> u64 {
        self.batches.iter().map(|batch| batch.num_rows() as u64).sum()
    }

    /// Gives `take` each minibatch of `size` in turn. Returns the share of each dense feature's values
    /// that lay outside the range of the training data.
    pub fn read(
        &self,
        size: usize,
        mut take: impl FnMut(Columns) -> Result<()>,
    ) -> Result<BTreeMap<String, f64>> {
        let (mut decoder, mut decoded) =
            (Decoder::new(self.schema, &self.file, true)?, Decoded::new(self.schema));
        let records = self.records();
        self.each_row(&self.file, |row| {
            decoder.decode(row, &mut decoded).map_err(|why| self.file.malformed(row.start, why))?;
            if decoded.records() == size || row.start.lines + 1 == records {
                take(decoded.all(self.schema))?;
                decoded.clear();
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(shares_out_of_range(self.schema, &decoder.take_out_of_range(), records))
    }

    /// Goes through the rows, with the columns that `file` has kept.
    fn each_row(
        &self,
        file: &DataFile,
        mut visit: impl FnMut(&Row) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let kept =
            Vec::from_iter(self.columns.iter().filter(|own| file.columns.contains(&own.name)));
        let (mut row, mut lines) = (Row::default(), 0);
        for batch in self.batches {
            let packers = Vec::from_iter(kept.iter().map(|column| column.packer(batch)));
            for record in 0..batch.num_rows() {
                row.clear(Position { offset: 0, lines }, true);
                packers.iter().for_each(|pack| row.push_with(|out| pack(record, out)));
                lines += 1;
                if visit(&row)?.is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
