//! A minibatch as tensors on the worker's device.

use std::ops::Range;

use gradhive_core::unknown_name;
use gradhive_model::engine::Inputs;
use gradhive_model::gather::Take;
use tch::{Device, Kind, Tensor};

use crate::layers::conv;
use crate::rows::Rows;
use crate::transfer::on_device;
use crate::{Result, Retrieval, Table};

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
        on_device(batch.dense(), self.device).view(shape)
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
        Ok(self.rows.gather(Take::table(self.tables, name, None)?, false).0)
    }

    /// As [`Self::table`], for some columns of each row. Two parts of one table cost about half as
    /// much on the servers as two tables.
    pub fn table_columns(&mut self, name: &str, columns: Range<usize>) -> Result<Tensor> {
        Ok(self.rows.gather(Take::table(self.tables, name, Some(columns))?, false).0)
    }

    /// [`Self::table_columns`], and `[records, 1]`: the sum of the dot products of all pairs of those
    /// vectors. That is the second-order term of a factorization machine, and costs less here than
    /// as tensor operations.
    pub fn table_pairs(&mut self, name: &str, columns: Range<usize>) -> Result<(Tensor, Tensor)> {
        let (vectors, term) =
            self.rows.gather(Take::table(self.tables, name, Some(columns))?, true);
        Ok((vectors, term.expect("it was asked for")))
    }

    /// Takes each of a table's rows as a vector followed by one weight. Returns `[records, values]`:
    /// each record's vectors and then its dense features, side by side; and `[records, 1]`: the sum
    /// of its weights and of the dot products of all pairs of its vectors. On the CPU this is the
    /// fastest way to DeepFM's inputs.
    pub fn factorization(&mut self, name: &str) -> Result<(Tensor, Tensor)> {
        let [vectors, weights] = Take::factors(self.tables, name)?;
        if let Rows::Host(rows) = &mut self.rows
            && let Some(fused) = rows.machine(vectors.table)
        {
            return Ok(fused);
        }
        let (vectors, pairs) = self.rows.gather(vectors, true);
        let weights = self.rows.gather(weights, false).0.sum_dim_intlist(1, false, Kind::Float);
        let joined = Tensor::cat(&[vectors.flatten(1, 2), self.dense()], 1);
        Ok((joined, weights + pairs.expect("it was asked for")))
    }

    /// A convolution of `[records, channels, height, width]` with no padding, then ReLU and 2×2 max
    /// pooling. On one CPU thread it is faster than those operations. The result may be
    /// channels-last in memory, so use `reshape` and not `view`, and change it only out of place.
    pub fn pooled_conv(&mut self, images: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
        let is_on_host = matches!(self.rows, Rows::Host(_));
        let own = is_on_host.then(|| conv::in_own_loops(images, weight, bias)).flatten();
        own.unwrap_or_else(|| conv::in_libtorch(images, weight, bias))
    }

    /// `[records, width]`: the row of one feature, or the weighted sum of its rows.
    pub fn embedding(&mut self, feature: &str) -> Result<Tensor> {
        Ok(self.rows.gather(Take::feature(self.tables, feature)?, false).0.squeeze_dim(1))
    }

    /// `[negatives, width]`: the row of each item that [`Batch::sample_negatives`](crate::Batch::sample_negatives) drew.
    pub fn negatives(&mut self) -> Result<Tensor> {
        let count = self.inputs.batch.negatives()?.0.len() as i64;
        Ok(self.sequence(Retrieval::NEGATIVES)?.rows.flatten(0, 1).narrow(0, 0, count))
    }

    /// The rows of one feature, in order and not pooled.
    pub fn sequence(&mut self, feature: &str) -> Result<Sequence> {
        let (take, lengths) = Take::sequence(self.inputs, self.tables, feature)?;
        let mask = match &self.rows {
            Rows::Device(rows) => rows.mask(&take),
            Rows::Host(_) => {
                let places =
                    Tensor::arange(take.shape(self.inputs)[1] as i64, (Kind::Int64, self.device));
                places.unsqueeze(0).lt_tensor(&Tensor::from_slice(&lengths).unsqueeze(1))
            }
        };
        Ok(Sequence { rows: self.rows.gather(take, false).0, mask })
    }
}
