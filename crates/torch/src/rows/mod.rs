//! From a minibatch's distinct rows to a model's inputs, and back for the gradients.

mod on_device;
mod on_host;

use gradhive_model::engine::{PendingUpdate, Update};
use gradhive_model::gather::Take;
pub(crate) use on_device::DeviceRows;
pub(crate) use on_host::HostRows;
use tch::Tensor;

use crate::buffers::Before;
use crate::host::HostTensor;
use crate::{Loss, Result};

/// One minibatch's rows.
pub(crate) enum Rows<'a> {
    Host(HostRows<'a>),
    Device(DeviceRows<'a>),
}

impl Rows<'_> {
    /// `[records, slots, columns]`, and with `pairs` its second-order term.
    pub(crate) fn gather(&mut self, take: Take, pairs: bool) -> (Tensor, Option<Tensor>) {
        match self {
            Self::Host(rows) => rows.gather(take, pairs),
            Self::Device(rows) => rows.gather(take, pairs),
        }
    }

    /// The tensors whose gradients [`Self::update`] needs.
    pub(crate) fn sources(&self) -> Vec<&Tensor> {
        match self {
            Self::Host(rows) => rows.sources().collect(),
            Self::Device(rows) => rows.sources().collect(),
        }
    }

    /// Brings everything that is pushed to main memory. `dense` has the parameters' gradients.
    pub(crate) fn update(
        &self,
        loss: &Loss,
        (dense, buffers): (Vec<Option<Tensor>>, Before),
        gradients: impl Iterator<Item = Option<Tensor>>,
    ) -> Result<PendingUpdate> {
        match self {
            Self::Host(rows) => {
                let floats = |tensor: Tensor| HostTensor::of(&tensor).into_floats();
                let mut update = Update {
                    loss: loss.valuer()(f64::try_from(&loss.mean)?),
                    dense: dense.into_iter().map(|tensor| tensor.map(floats)).collect(),
                    rows: rows.backward(gradients),
                };
                buffers.add_changed(&mut update.dense);
                Ok(Box::new(|| Ok(update)))
            }
            Self::Device(rows) => Ok(rows.download(loss, (dense, buffers), gradients)),
        }
    }
}
