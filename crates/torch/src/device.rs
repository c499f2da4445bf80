//! Sets libtorch up for a worker's device.

use std::ffi::c_void;

use gradhive_model::engine::guarded;
use tch::{Cuda, Device, Kind, Tensor};

// Of `at::Context`, which `tch` doesn't bind. Another libtorch would fail to link.
unsafe extern "C" {
    #[link_name = "_ZN2at13globalContextEv"]
    fn global_context() -> *mut c_void;
    #[link_name = "_ZN2at7Context26setDeterministicAlgorithmsEbb"]
    fn set_deterministic(context: *mut c_void, is_on: bool, only_warns: bool);
    #[link_name = "_ZN2at7Context39setDeterministicFillUninitializedMemoryEb"]
    fn set_filling(context: *mut c_void, is_on: bool);
    #[link_name = "_ZN2at7Context21setDeterministicCuDNNEb"]
    fn set_deterministic_cudnn(context: *mut c_void, is_on: bool);
    #[link_name = "_ZN2at7Context17setAllowTF32CuDNNEb"]
    fn allow_tf32_in_cudnn(context: *mut c_void, is_allowed: bool);
}

/// A GPU, or several threads, would otherwise add up some gradients in an order that varies. And cuDNN
/// would round a convolution's inputs to 10 bits.
pub(crate) fn set_up(device: Device, threads: u32) {
    tch::set_num_threads(threads as i32);
    if device != Device::Cpu || threads > 1 {
        // SAFETY: the types are those of ATen/Context.h, and no other thread uses libtorch yet.
        unsafe {
            set_deterministic(global_context(), true, true);
            set_filling(global_context(), false);
            set_deterministic_cudnn(global_context(), true);
            allow_tf32_in_cudnn(global_context(), false);
        }
    }
}

/// At least one, or the reason that there is none. It must run before any other use of libtorch, which
/// looks for its CUDA half only once.
pub(crate) fn count_gpus() -> Result<usize, String> {
    // The linker leaves that half out, since no symbol in it is named.
    // SAFETY: the library's initialisers only register it, and it is never unloaded.
    let loaded = unsafe { libloading::Library::new("libtorch_cuda.so") };
    std::mem::forget(loaded.map_err(|error| format!("this libtorch can't use CUDA ({error})"))?);
    match Cuda::device_count() {
        count if count > 0 => Ok(count as usize),
        _ => Err("no CUDA device is visible".to_owned()),
    }
}

/// After an ECC or launch error, CUDA refuses all further work in the process.
pub(crate) fn still_computes(device: Device) -> bool {
    guarded(|| Ok(f64::try_from(Tensor::f_ones([1], (Kind::Float, device))?)?)).is_ok()
}
