//! Float32 tensors in main memory, seen as slices.

use gradhive_model::floats::Floats;
use tch::{Device, Kind, Tensor};

/// As float32 in main memory. Autograd may give zeros that have no memory, or a view that negates its own.
fn in_memory(tensor: &Tensor) -> Tensor {
    if tensor.internal_is_zerotensor() {
        return HostTensor::zeros(&tensor.size()).0;
    }
    tensor.to_device_(Device::Cpu, Kind::Float, false, false).resolve_neg()
}

/// A contiguous float32 CPU tensor.
#[derive(Debug)]
pub(crate) struct HostTensor(Tensor);

impl HostTensor {
    pub(crate) fn zeros(shape: &[i64]) -> Self {
        Self(Tensor::zeros(shape, (Kind::Float, Device::Cpu)))
    }

    /// For a caller that sets every value before any is read.
    pub(crate) fn unset(shape: &[i64]) -> Self {
        Self(Tensor::empty(shape, (Kind::Float, Device::Cpu)))
    }

    /// Shares `tensor`'s memory if it already has this form.
    pub(crate) fn of(tensor: &Tensor) -> Self {
        Self(in_memory(tensor).contiguous())
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.0
    }

    pub(crate) fn into_tensor(self) -> Tensor {
        self.0
    }

    /// Nothing may write to the tensor after this.
    pub(crate) fn into_floats(self) -> Floats {
        Floats::new(self)
    }

    pub(crate) fn values(&self) -> &[f32] {
        match self.0.numel() {
            0 => &[],
            // SAFETY: the tensor is contiguous float32 in main memory, and lives as long as `self`.
            // Tensors that share its memory are never written while a slice is held.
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

impl AsRef<[f32]> for HostTensor {
    fn as_ref(&self) -> &[f32] {
        self.values()
    }
}

/// A float32 CPU tensor whose records are each contiguous, though perhaps far apart. The gradient of
/// a tensor that was joined to others has that form, and is too large to copy for nothing.
pub(crate) struct HostRecords {
    tensor: Tensor,
    /// Values from one record to the next, and in one.
    stride: usize,
    len: usize,
    records: usize,
}

impl HostRecords {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        let flat = in_memory(tensor).flatten(1, -1);
        let tensor = if flat.stride()[1] == 1 { flat } else { flat.contiguous() };
        let (size, stride) = (tensor.size(), tensor.stride()[0] as usize);
        Self { tensor, stride, len: size[1] as usize, records: size[0] as usize }
    }

    /// All values from the first to the last, and the distance from one record to the next.
    pub(crate) fn span(&self) -> (&[f32], usize) {
        let all = match self.len.min(self.records) {
            0 => &[][..],
            // SAFETY: as in `HostTensor::values`. The span runs from the tensor's first value to its last.
            _ => unsafe {
                std::slice::from_raw_parts(
                    self.tensor.data_ptr().cast(),
                    (self.records - 1) * self.stride + self.len,
                )
            },
        };
        (all, self.stride)
    }
}
