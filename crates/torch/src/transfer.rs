//! Copies to and from a GPU that don't hold up the caller. On the CPU they are plain copies.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use libloading::Library;
use tch::{Cuda, Device, Kind, Tensor};

use crate::Result;
use crate::host::HostTensor;

thread_local! {
    // A model's loss is given only the batch, so the engine has no argument to reach it by.
    static ARRIVED: RefCell<Vec<(*const [f32], Tensor)>> = const { RefCell::new(Vec::new()) };
}

/// `values` as a tensor on `device`, without waiting for the device.
///
/// Use it for [`Batch::labels`](crate::Batch::labels) and the batch's other floats. On a GPU those have
/// arrived with its rows, so they don't cross the bus again.
pub fn on_device(values: &[f32], device: Device) -> Tensor {
    let find = |all: &Vec<(*const [f32], Tensor)>| {
        let own = all
            .iter()
            .find(|(own, tensor)| std::ptr::eq(*own, values) && tensor.device() == device);
        own.map(|(_, tensor)| copied(tensor))
    };
    // CUDA takes its own copy of the values before this returns.
    let send = || Tensor::from_slice(values).to_device_(device, Kind::Float, true, false);
    ARRIVED.with_borrow(find).unwrap_or_else(send)
}

/// `indices` as a tensor on `device`, without waiting for the device.
pub fn indices_on(indices: &[i64], device: Device) -> Tensor {
    Tensor::from_slice(indices).to_device_(device, Kind::Int64, true, false)
}

/// While it lasts, [`on_device`] knows some of a batch's slices by their addresses.
pub(crate) struct Arrived;

impl Arrived {
    pub(crate) fn new<'a>(copies: impl Iterator<Item = (&'a [f32], Tensor)>) -> Self {
        ARRIVED.set(copies.map(|(values, tensor)| (std::ptr::from_ref(values), tensor)).collect());
        Self
    }
}

impl Drop for Arrived {
    fn drop(&mut self) {
        ARRIVED.take();
    }
}

/// Some of a flat tensor, in the same memory.
pub(crate) fn part(flat: &Tensor, range: &Range<usize>) -> Tensor {
    flat.narrow(0, range.start as i64, range.len() as i64)
}

/// `tensor` in memory of its own on the same device, with no gaps.
pub(crate) fn copied(tensor: &Tensor) -> Tensor {
    tensor.to_device_(tensor.device(), tensor.kind(), false, true)
}

/// `tensor` in pinned memory. Read it only after [`wait`].
pub(crate) fn fetched(tensor: &Tensor) -> Tensor {
    tensor.to_device_(Device::Cpu, Kind::Float, true, false)
}

/// Returns when `device` has done all that it was given.
pub(crate) fn wait(device: Device) {
    if let Device::Cuda(index) = device {
        Cuda::synchronize(index as i64);
    }
}

/// Zeros in memory that `device` can read while it computes.
pub(crate) fn pinned(len: usize, device: Device) -> HostTensor {
    // `tch`'s `pin_memory` passes an argument that libtorch warns of.
    let zeros = fetched(&Tensor::zeros([len as i64], (Kind::Float, device)));
    wait(device);
    HostTensor::of(&zeros)
}

/// A second CUDA stream, so that a copy runs beside the model's kernels. `tch` has no streams, so
/// this uses libtorch's stable C interface.
pub(crate) struct CopyStream {
    library: Library,
    stream: *mut c_void,
    index: i32,
}

type Outcome = i32;

fn check(outcome: Outcome) -> Result<()> {
    if outcome == 0 {
        Ok(())
    } else {
        Err("CUDA has no stream for copies; see the worker's log".into())
    }
}

impl CopyStream {
    /// On the GPU with this `index`.
    pub(crate) fn new(index: usize) -> Result<Self> {
        let (mut stream, index) = (null_mut(), index as i32);
        // SAFETY: the library is loaded already, and the type is that of torch/csrc/stable/c/shim.h.
        let library = unsafe {
            let library = Library::new("libtorch_cuda.so")?;
            let from_pool = library
                .get::<unsafe extern "C" fn(bool, i32, *mut *mut c_void) -> Outcome>(
                    b"torch_get_cuda_stream_from_pool",
                )?;
            check(from_pool(false, index, &mut stream))?;
            library
        };
        Ok(Self { library, stream, index })
    }

    /// Puts what `copy` starts on this stream.
    pub(crate) fn run<T>(&self, copy: impl FnOnce() -> Result<T>) -> Result<T> {
        type Enter = unsafe extern "C" fn(*mut c_void, i32, *mut *mut c_void) -> Outcome;
        type Leave = unsafe extern "C" fn(*mut c_void) -> Outcome;
        // SAFETY: the types are those of torch/csrc/inductor/aoti_torch/c/shim.h. A pool's stream
        // lasts as long as the process, and the guard is deleted once, on the thread that made it.
        unsafe {
            let enter = self.library.get::<Enter>(b"aoti_torch_create_cuda_stream_guard")?;
            let leave = self.library.get::<Leave>(b"aoti_torch_delete_cuda_stream_guard")?;
            let mut guard = null_mut();
            check(enter(self.stream, self.index, &mut guard))?;
            let copied = gradhive_model::engine::guarded(copy);
            check(leave(guard)).and(copied)
        }
    }
}
