//! Choosing the device. Asking for CUDA where there is none is an error.

use gradhive_core::settings::Device as Wanted;
use gradhive_core::{Error, Result, WorkerId};
use tch::{Cuda, Device};

/// Must run before any other use of libtorch, which looks for its CUDA half only once.
pub(crate) fn choose(wanted: Wanted, worker: WorkerId) -> Result<Device> {
    let gpus = if wanted == Wanted::Cpu { Ok(0) } else { count_gpus() };
    pick(wanted, worker, gpus)
}

fn pick(wanted: Wanted, worker: WorkerId, gpus: Result<usize, String>) -> Result<Device> {
    let refuse = |why: String| Err(Error::input(format!("--device {wanted}: {why}")));
    match (wanted, gpus) {
        (Wanted::Cpu, _) => Ok(Device::Cpu),
        (Wanted::Auto, Err(why)) => {
            tracing::info!("using the CPU: {why}");
            Ok(Device::Cpu)
        }
        (_, Err(why)) => refuse(format!("{why}; use --device cpu, or a machine with a GPU")),
        (Wanted::Cuda(Some(index)), Ok(count)) if index >= count => {
            refuse(format!("this machine has {count} CUDA devices, numbered from 0"))
        }
        (Wanted::Cuda(Some(index)), Ok(_)) => Ok(Device::Cuda(index)),
        (Wanted::Auto | Wanted::Cuda(None), Ok(count)) => {
            Ok(Device::Cuda(worker.0 as usize % count))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_spread_over_the_gpus_and_only_auto_falls_back() {
        let none = || Err("no GPU".to_owned());
        assert_eq!(pick(Wanted::Auto, WorkerId(3), Ok(2)), Ok(Device::Cuda(1)));
        assert_eq!(pick(Wanted::Cuda(None), WorkerId(2), Ok(2)), Ok(Device::Cuda(0)));
        assert_eq!(pick(Wanted::Cuda(Some(1)), WorkerId(0), Ok(2)), Ok(Device::Cuda(1)));
        assert_eq!(pick(Wanted::Auto, WorkerId(0), none()), Ok(Device::Cpu));
        assert!(pick(Wanted::Cuda(None), WorkerId(0), none()).is_err());
        assert!(pick(Wanted::Cuda(Some(2)), WorkerId(0), Ok(2)).is_err());
    }
}
