//! Where pulled weights land, and their way to the model.

use gradhive_model::engine::Inputs;
use gradhive_model::gather::PulledRows;
use tch::{Device, Kind, Tensor};

use crate::host::HostTensor;
use crate::rows::{DeviceRows, HostRows, Rows};
use crate::transfer::{self, CopyStream};
use crate::{Result, Table};

/// Makes the CPU take a GPU's path, so that it can be tested anywhere.
const FORCE_VARIABLE: &str = "GRADHIVE_GPU_PATH";

/// Whether a worker on `device` takes a GPU's path.
pub(crate) fn is_staged(device: Device) -> bool {
    device != Device::Cpu || std::env::var_os(FORCE_VARIABLE).is_some()
}

pub(crate) enum Weights {
    /// The model's variables are views of `dense`.
    InPlace {
        dense: HostTensor,
        rows: Vec<f32>,
    },
    Staged(Staging),
}

/// Weights go from `pinned` to `staged` in one transfer, perhaps while the last minibatch is still
/// being computed on `dense`. They move on from there when the next begins.
pub(crate) struct Staging {
    /// The flat vector, then the rows.
    pinned: HostTensor,
    staged: Tensor,
    dense: Tensor,
    dense_len: usize,
    row_values: usize,
    /// The flat vector may have been written since `dense` took it.
    is_dense_new: bool,
    stream: Option<CopyStream>,
}

impl Weights {
    /// Zeros.
    pub(crate) fn new(dense_len: usize, device: Device) -> Result<Self> {
        if !is_staged(device) {
            return Ok(Self::InPlace {
                dense: HostTensor::zeros(&[dense_len as i64]),
                rows: Vec::new(),
            });
        }
        tracing::info!(?device, "weights are staged, and rows are gathered on the device");
        Ok(Self::Staged(Staging {
            pinned: transfer::pinned(dense_len, device),
            staged: Tensor::zeros([0], (Kind::Float, device)),
            dense: Tensor::zeros([dense_len as i64], (Kind::Float, device)),
            dense_len,
            row_values: 0,
            is_dense_new: true,
            stream: CopyStream::new(device)?,
        }))
    }

    /// The flat vector that the model computes with.
    pub(crate) fn flat(&self) -> &Tensor {
        match self {
            Self::InPlace { dense, .. } => dense.tensor(),
            Self::Staged(staging) => &staging.dense,
        }
    }

    pub(crate) fn dense_mut(&mut self) -> &mut [f32] {
        match self {
            Self::InPlace { dense, .. } => dense.values_mut(),
            Self::Staged(staging) => {
                staging.is_dense_new = true;
                &mut staging.pinned.values_mut()[..staging.dense_len]
            }
        }
    }

    pub(crate) fn rows_mut(&mut self, values: usize) -> &mut [f32] {
        match self {
            Self::InPlace { rows, .. } => {
                rows.resize(rows.len().max(values), 0.0);
                &mut rows[..values]
            }
            Self::Staged(staging) => staging.rows_mut(values),
        }
    }

    pub(crate) fn upload(&mut self) -> Result<()> {
        if let Self::Staged(staging) = self { staging.upload() } else { Ok(()) }
    }

    /// Puts what was uploaded to use, for one minibatch.
    pub(crate) fn begin<'a>(
        &'a mut self,
        inputs: Inputs<'a>,
        tables: &'a [Table],
        training: bool,
    ) -> Result<Rows<'a>> {
        Ok(match self {
            Self::InPlace { rows, .. } => {
                Rows::Host(HostRows::new(PulledRows { inputs, tables, values: rows }, training))
            }
            Self::Staged(staging) => {
                Rows::Device(DeviceRows::new(inputs, tables, &staging.land()?, training))
            }
        })
    }
}

impl Staging {
    fn rows_mut(&mut self, values: usize) -> &mut [f32] {
        let dense = ..self.dense_len;
        if self.pinned.values().len() < dense.end + values {
            // With room to spare, since pinning is slow.
            let mut larger = transfer::pinned(dense.end + values * 3 / 2, self.dense.device());
            larger.values_mut()[dense].copy_from_slice(&self.pinned.values()[dense]);
            self.pinned = larger;
        }
        self.row_values = values;
        &mut self.pinned.values_mut()[dense.end..][..values]
    }

    fn upload(&mut self) -> Result<()> {
        let start = if self.is_dense_new { 0 } else { self.dense_len as i64 };
        let len = (self.dense_len + self.row_values) as i64 - start;
        let (source, device) = (self.pinned.tensor().narrow(0, start, len), self.dense.device());
        // Running kernels may be reading the last upload, which is let go only once this has its own memory.
        let copy = || Ok(source.f_to_device_(device, Kind::Float, true, true)?);
        self.staged = match &self.stream {
            Some(stream) => stream.run(copy),
            None => copy(),
        }?;
        Ok(())
    }

    /// Moves the flat vector on, and returns the rows.
    fn land(&mut self) -> Result<Tensor> {
        transfer::wait(self.dense.device());
        let dense_len = (self.staged.numel() - self.row_values) as i64;
        if dense_len > 0 {
            self.dense.f_copy_(&self.staged.narrow(0, 0, dense_len))?;
        }
        self.is_dense_new = false;
        Ok(self.staged.narrow(0, dense_len, self.row_values as i64))
    }
}
