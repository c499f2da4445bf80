//! A minibatch as tensors on the worker's device.

use std::ops::Range;

use gradhive_core::{quoted, unknown_name};
use gradhive_model::internal::{Gather, Inputs};
use tch::{Device, Kind, Tensor};

use crate::rows::Rows;
use crate::transfer::sent;
use crate::{Ids, Result, Table};

/// Gives [`Model::forward`](crate::Model::forward) its inputs. Gradients flow back to the rows
/// behind any embedding taken from here. A row that the loss doesn't depend on is not updated.
pub struct Context<'a> {
    inputs: Inputs<'a>,
    tables: &'a [Table],
    device: Device,
    training: bool,
    pub(crate) rows: Rows<'a>,
}

/// The rows of a multi-valued feature, padded to the longest list in the batch.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sequence {
    /// `[records, length, width]`: each row times its weight, then zeros.
    pub rows: Tensor,
    /// `[records, length]`: true where there is a row.
    pub mask: Tensor,
}

impl Sequence {
    /// `[records, width]`: the mean of each record's rows, or zeros if it has none.
    pub fn mean(&self) -> Tensor {
        let counts = self.mask.sum_dim_intlist(1, true, Kind::Float).clamp_min(1.0);
        self.rows.sum_dim_intlist(1, false, Kind::Float) / counts
    }
}

impl<'a> Context<'a> {
    pub(crate) fn new(
        inputs: Inputs<'a>,
        tables: &'a [Table],
        device: Device,
        training: bool,
        rows: Rows<'a>,
    ) -> Self {
        Self { inputs, tables, device, training, rows }
    }

    /// False in evaluation. Pass it to dropout and BatchNorm.
    pub fn training(&self) -> bool {
        self.training
    }

    /// Where the model's tensors are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// `[records, dense_width]`: all dense features side by side.
    pub fn dense(&self) -> Tensor {
        let batch = self.inputs.batch;
        let shape = [batch.records(), batch.schema().dense_width()].map(|size| size as i64);
        sent(batch.dense(), self.device).view(shape)
    }

    /// One dense feature: `[records]`, followed by its own shape.
    pub fn feature(&self, name: &str) -> Result<Tensor> {
        let features = &self.inputs.batch.schema().dense;
        let Some(index) = features.iter().position(|feature| feature.name == name) else {
            return Err(
                unknown_name("dense feature", name, features.iter().map(|f| &f.name)).into()
            );
        };
        let start: usize = features[..index].iter().map(|feature| feature.width()).sum();
        let sizes = features[index].shape.iter().map(|&size| size as i64);
        let shape: Vec<i64> =
            [self.inputs.batch.records() as i64].into_iter().chain(sizes).collect();
        Ok(self.dense().narrow(1, start as i64, features[index].width() as i64).reshape(shape))
    }

    /// `[records, features, width]`: the row of each of a table's features. For a multi-valued
    /// feature it is the weighted sum of its rows.
    pub fn table(&mut self, name: &str) -> Result<Tensor> {
        self.table_columns(name, 0..self.tables[self.table_index(name)?].width)
    }

    /// As [`Self::table`], for some columns of each row. Two parts of one table cost about half as
    /// much on the servers as two tables.
    pub fn table_columns(&mut self, name: &str, columns: Range<usize>) -> Result<Tensor> {
        Ok(self.pooled(name, columns, false)?.0)
    }

    /// [`Self::table_columns`], and `[records, 1]`: the sum of the dot products of all pairs of those
    /// vectors. That is the second-order term of a factorization machine, and costs less here than
    /// as tensor operations.
    pub fn table_pairs(&mut self, name: &str, columns: Range<usize>) -> Result<(Tensor, Tensor)> {
        let (vectors, term) = self.pooled(name, columns, true)?;
        Ok((vectors, term.expect("it was asked for")))
    }

    /// Takes each of a table's rows as a vector followed by one weight. Returns `[records, values]`:
    /// each record's vectors and then its dense features, side by side; and `[records, 1]`: the sum
    /// of its weights and of the dot products of all pairs of its vectors. On the CPU this is the
    /// fastest way to DeepFM's inputs.
    pub fn factorization(&mut self, name: &str) -> Result<(Tensor, Tensor)> {
        let table = self.table_index(name)?;
        let dim = self.tables[table].width - 1;
        if dim == 0 {
            return Err(
                format!("table {} has no room for vectors; make it wider", quoted(name)).into()
            );
        }
        if let Rows::Host(rows) = &mut self.rows
            && let Some(fused) = rows.machine(table)
        {
            return Ok(fused);
        }
        let (vectors, pairs) = self.table_pairs(name, 0..dim)?;
        let weights =
            self.table_columns(name, dim..dim + 1)?.sum_dim_intlist(1, false, Kind::Float);
        Ok((Tensor::cat(&[vectors.flatten(1, 2), self.dense()], 1), weights + pairs))
    }

    /// `[records, width]`: the row of one feature, or the weighted sum of its rows.
    pub fn embedding(&mut self, feature: &str) -> Result<Tensor> {
        let (table, feature) = self.place_of(feature)?;
        let width = self.tables[table].width;
        let gather = Gather::pooled(vec![self.ids(table, feature)?], width, 0..width);
        Ok(self.rows.gather(table, gather, false).0.squeeze_dim(1))
    }

    /// The rows of one feature, in order and not pooled.
    pub fn sequence(&mut self, feature: &str) -> Result<Sequence> {
        let (table, feature) = self.place_of(feature)?;
        let (width, (ids, positions)) = (self.tables[table].width, self.ids(table, feature)?);
        let lengths: Vec<i64> =
            (0..ids.records()).map(|record| ids.of(record).len() as i64).collect();
        let longest = lengths.iter().copied().max().unwrap_or(0).max(1);
        let places = Tensor::arange(longest, (Kind::Int64, self.device)).unsqueeze(0);
        let mask = places.lt_tensor(&sent(&lengths, self.device).unsqueeze(1));
        let gather = Gather::padded((ids, positions), longest as usize, width);
        Ok(Sequence { rows: self.rows.gather(table, gather, false).0, mask })
    }

    fn pooled(
        &mut self,
        name: &str,
        columns: Range<usize>,
        pairs: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let table = self.table_index(name)?;
        let Table { width, features, .. } = &self.tables[table];
        if columns.start > columns.end || columns.end > *width {
            return Err(
                format!("table {} has {width} columns, not {columns:?}", quoted(name)).into()
            );
        }
        let all = (0..features.len()).map(|feature| self.ids(table, feature));
        Ok(self.rows.gather(
            table,
            Gather::pooled(all.collect::<Result<_>>()?, *width, columns),
            pairs,
        ))
    }

    fn ids(&self, table: usize, feature: usize) -> Result<(&'a Ids, &'a [u32])> {
        let ids = self.inputs.batch.ids(&self.tables[table].features[feature])?;
        Ok((ids, &self.inputs.lookups[table].positions[feature]))
    }

    fn table_index(&self, name: &str) -> Result<usize> {
        let names = self.tables.iter().map(|table| &table.name);
        Ok(names
            .clone()
            .position(|known| known == name)
            .ok_or_else(|| unknown_name("table", name, names))?)
    }

    /// The one table that `feature` is in, and its place there.
    fn place_of(&self, feature: &str) -> Result<(usize, usize)> {
        let tables = self.tables.iter().enumerate();
        let mut places = tables
            .filter_map(|(i, table)| Some((i, table.features.iter().position(|f| f == feature)?)));
        match (places.next(), places.next()) {
            (Some(place), None) => Ok(place),
            (Some(_), Some(_)) => {
                Err(format!("{} is in several tables; use Context::table", quoted(feature)).into())
            }
            (None, _) => {
                let embedded = self.tables.iter().flat_map(|table| &table.features);
                Err(unknown_name("embedded feature", feature, embedded).into())
            }
        }
    }
}
