//! Choosing the device. Asking for CUDA where there is none is an error.

use gradhive_core::settings::Device as Wanted;
use gradhive_core::{Result, WorkerId};
use tch::{Cuda, Device};

/// Must run before any other use of libtorch, which looks for its CUDA half only once.
pub(crate) fn choose(wanted: Wanted, worker: WorkerId) -> Result<Device> {
    let gpus = || count_gpus().inspect_err(|why| tracing::info!("there is no GPU: {why}"));
    Ok(wanted.pick(worker, gpus)?.map_or(Device::Cpu, Device::Cuda))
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
