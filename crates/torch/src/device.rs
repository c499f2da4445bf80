//! Choosing the device. Asking for CUDA where there is none is an error.

use std::ffi::c_void;

use gradhive_core::settings::Device as Wanted;
use gradhive_core::{Result, WorkerId};
use tch::{Cuda, Device};

/// Must run before any other use of libtorch, which looks for its CUDA half only once.
pub(crate) fn choose(wanted: Wanted, worker: WorkerId) -> Result<Device> {
    let gpus = || count_gpus().inspect_err(|why| tracing::info!("there is no GPU: {why}"));
    Ok(wanted.pick(worker, gpus)?.map_or(Device::Cpu, Device::Cuda))
}

// Of `at::Context`, which `tch` doesn't bind. Another libtorch would fail to link.
unsafe extern "C" {
    #[link_name = "_ZN2at13globalContextEv"]
    fn global_context() -> *mut c_void;
    #[link_name = "_ZN2at7Context26setDeterministicAlgorithmsEbb"]
    fn set_deterministic(context: *mut c_void, is_on: bool, only_warns: bool);
    #[link_name = "_ZN2at7Context39setDeterministicFillUninitializedMemoryEb"]
    fn set_filling(context: *mut c_void, is_on: bool);
}

/// Several threads would add up the gradient of `Tensor::index` in an order that varies.
pub(crate) fn set_threads(device: Device, threads: u32) {
    tch::set_num_threads(threads as i32);
    if device == Device::Cpu && threads > 1 {
        // SAFETY: the types are those of ATen/Context.h, and no other thread uses libtorch yet.
        unsafe {
            set_deterministic(global_context(), true, true);
            set_filling(global_context(), false);
        }
    }
}

/// At least one, or the reason that there is none.
fn count_gpus() -> Result<usize, String> {
    // The driver is tried first because libtorch's CUDA half is slow to load. The linker leaves
    // that half out, since no symbol in it is named.
    for (library, missing) in [
        ("libcuda.so.1", "no CUDA driver is installed"),
        ("libtorch_cuda.so", "this libtorch can't use CUDA"),
    ] {
        // SAFETY: these libraries' initialisers only register themselves, and they are never unloaded.
        let loaded = unsafe { libloading::Library::new(library) };
        std::mem::forget(loaded.map_err(|error| format!("{missing} ({error})"))?);
    }
    match Cuda::device_count() {
        count if count > 0 => Ok(count as usize),
        _ => Err("no CUDA device is visible".to_owned()),
    }
}
