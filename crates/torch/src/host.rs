//! Float32 tensors in main memory, seen as slices.

use tch::{Device, Kind, Tensor};

/// A contiguous float32 CPU tensor.
#[derive(Debug)]
pub(crate) struct HostTensor(Tensor);

impl HostTensor {
    pub(crate) fn zeros(shape: &[i64]) -> Self {
        Self(Tensor::zeros(shape, (Kind::Float, Device::Cpu)))
    }

    /// Shares `tensor`'s memory if it already has this form.
    pub(crate) fn of(tensor: &Tensor) -> Self {
        Self(tensor.to_device_(Device::Cpu, Kind::Float, false, false).contiguous())
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.0
    }

    pub(crate) fn values(&self) -> &[f32] {
        match self.0.numel() {
            0 => &[],
            // SAFETY: the tensor is contiguous float32 in main memory, and lives as long as `self`.
            // Tensors that share its memory are used by this thread alone, and never while a
            // slice is held.
            len => unsafe { std::slice::from_raw_parts(self.0.data_ptr().cast(), len) },
        }
    }

    pub(crate) fn values_mut(&mut self) -> &mut [f32] {
        match self.0.numel() {
            0 => &mut [],
            // SAFETY: as in `values`.
            len => unsafe { std::slice::from_raw_parts_mut(self.0.data_ptr().cast(), len) },
        }
    }
}
