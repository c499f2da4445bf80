//! A minibatch as tensors on the worker's device.

use std::ops::Range;

use gradhive_core::{quoted, unknown_name};
use gradhive_model::internal::{Gather, Inputs, Pairs, RowGradients};
use tch::{Device, Kind, Tensor};

use crate::host::{HostRecords, HostTensor};
use crate::{Ids, Result, Table};

/// A tensor of rows that a model took, and the way back to their table.
pub(crate) struct Gathered {
    pub table: usize,
    gather: Gather,
    host: HostTensor,
    leaf: Tensor,
    /// The term of [`Context::table_pairs`], and its own leaf.
    pairs: Option<(Pairs, Tensor)>,
}

impl Gathered {
    pub(crate) fn leaves(&self) -> impl Iterator<Item = &Tensor> {
        [&self.leaf].into_iter().chain(self.pairs.iter().map(|(_, leaf)| leaf))
    }

    /// Takes the gradients of [`Self::leaves`], and adds them to the rows'.
    pub(crate) fn backward(
        &self,
        gradients: &mut impl Iterator<Item = Tensor>,
        into: &mut RowGradients,
    ) {
        let direct =
            gradients.next().filter(Tensor::defined).map(|gradient| HostRecords::of(&gradient));
        let pairs = self.pairs.as_ref().and_then(|(pairs, _)| {
            Some((pairs, HostTensor::of(&gradients.next().filter(Tensor::defined)?)))
        });
        if (direct.is_none() && pairs.is_none()) || self.gather.record_values() == 0 {
            return;
        }
        let (direct, vectors) = (direct.as_ref().map(HostRecords::reader), self.host.values());
        let pairs = pairs.as_ref().map(|(pairs, slopes)| (pairs, slopes.values()));
        self.gather.backward(into, |record, gradient| {
            match &direct {
                Some(direct) => gradient.copy_from_slice(direct(record)),
                None => gradient.fill(0.0),
            }
            pairs.inspect(|(pairs, slopes)| {
                pairs.backward(record, slopes[record], vectors, gradient)
            });
        });
    }
}

/// Gives [`Model::forward`](crate::Model::forward) its inputs. Gradients flow back to the rows
/// behind any embedding taken from here. A row that the loss doesn't depend on is not updated.
pub struct Context<'a> {
    inputs: Inputs<'a>,
    tables: &'a [Table],
    device: Device,
    training: bool,
    pub(crate) gathered: Vec<Gathered>,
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
    ) -> Self {
        Self { inputs, tables, device, training, gathered: Vec::new() }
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
        Tensor::from_slice(batch.dense()).view(shape).to(self.device)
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
        let table = self.table_index(name)?;
        let Table { width, features, .. } = &self.tables[table];
        if columns.start > columns.end || columns.end > *width {
            return Err(
                format!("table {} has {width} columns, not {columns:?}", quoted(name)).into()
            );
        }
        let all: Vec<_> =
            (0..features.len()).map(|feature| self.ids(table, feature)).collect::<Result<_>>()?;
        let shape = [all.len(), columns.len()];
        Ok(self.gather(table, Gather::pooled(&all, *width, columns), &shape))
    }

    /// [`Self::table_columns`], and `[records, 1]`: the sum of the dot products of all pairs of those
    /// vectors. That is the second-order term of a factorization machine, and costs less here than
    /// as tensor operations.
    pub fn table_pairs(&mut self, name: &str, columns: Range<usize>) -> Result<(Tensor, Tensor)> {
        let (vectors, mut term) = (
            self.table_columns(name, columns.clone())?,
            HostTensor::zeros(&[self.inputs.batch.records() as i64, 1]),
        );
        let gathered = self.gathered.last_mut().expect("it was just gathered");
        let pairs = Pairs::forward(gathered.host.values(), columns.len(), term.values_mut());
        let leaf = term.tensor().to(self.device).set_requires_grad(self.training);
        gathered.pairs = Some((pairs, leaf.shallow_clone()));
        Ok((vectors, leaf))
    }

    /// `[records, width]`: the row of one feature, or the weighted sum of its rows.
    pub fn embedding(&mut self, feature: &str) -> Result<Tensor> {
        let (table, feature) = self.place_of(feature)?;
        let width = self.tables[table].width;
        Ok(self.gather(
            table,
            Gather::pooled(&[self.ids(table, feature)?], width, 0..width),
            &[width],
        ))
    }

    /// The rows of one feature, in order and not pooled.
    pub fn sequence(&mut self, feature: &str) -> Result<Sequence> {
        let (table, feature) = self.place_of(feature)?;
        let (width, (ids, positions)) = (self.tables[table].width, self.ids(table, feature)?);
        let lengths: Vec<i64> =
            (0..ids.records()).map(|record| ids.of(record).len() as i64).collect();
        let longest = lengths.iter().copied().max().unwrap_or(0).max(1);
        let places = Tensor::arange(longest, (Kind::Int64, self.device)).unsqueeze(0);
        let mask = places.lt_tensor(&Tensor::from_slice(&lengths).to(self.device).unsqueeze(1));
        let gather = Gather::padded((ids, positions), longest as usize, width, 0..width);
        Ok(Sequence { rows: self.gather(table, gather, &[longest as usize, width]), mask })
    }

    fn gather(&mut self, table: usize, gather: Gather, record_shape: &[usize]) -> Tensor {
        let records = self.inputs.batch.records();
        let shape: Vec<i64> =
            [records].iter().chain(record_shape).map(|&size| size as i64).collect();
        let mut host = HostTensor::unset(&shape);
        gather.forward(&self.inputs.rows[table], host.values_mut());
        let leaf = host.tensor().to(self.device).set_requires_grad(self.training);
        self.gathered.push(Gathered {
            table,
            gather,
            host,
            leaf: leaf.shallow_clone(),
            pairs: None,
        });
        leaf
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
