//! Chooses what a worker computes on, and describes it. Asking for CUDA where there is none is an error.

use std::ffi::{CStr, c_char, c_int};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use gradhive_core::settings::Device;
use gradhive_core::{Error, Result, WorkerId};
use libloading::Library;

/// So many workers on one GPU is beyond any use.
const MOST_SHARERS: usize = 1024;

/// What a worker computes on.
#[derive(Clone, Debug)]
pub struct Processor {
    /// Its number, unless it is the CPU.
    pub gpu: Option<usize>,
    /// All that a result's last bits depend on, in words.
    pub(crate) kind: String,
    /// Why it is the CPU, on a machine that has a driver for GPUs.
    pub(crate) why_no_gpu: Option<String>,
}

impl Processor {
    /// The CPU, with a framework of this name and version.
    pub fn cpu(framework: &str) -> Self {
        Self { gpu: None, kind: format!("{} and {framework}", cpu_kind()), why_no_gpu: None }
    }

    /// `count_gpus` says how many the framework can use, which is at least one, or why it can use none.
    pub fn choose(
        (wanted, worker): (Device, WorkerId),
        framework: &str,
        count_gpus: impl FnOnce() -> Result<usize, String>,
    ) -> Result<Self> {
        if wanted == Device::Cpu {
            return Ok(Self::cpu(framework));
        }
        // The driver is tried first, because a framework's CUDA half is slow to load.
        // SAFETY: its initialisers only register it, and it is never unloaded.
        let driver = unsafe { Library::new("libcuda.so.1") }.map(|own| &*Box::leak(Box::new(own)));
        let has_driver = driver.is_ok();
        let found = driver.map_err(|error| format!("no CUDA driver is installed ({error})"));
        let refuse = |why: String| Err(Error::input(format!("--device {wanted}: {why}")));
        let (gpu, driver) = match (wanted, found.and_then(|driver| Ok((count_gpus()?, driver)))) {
            (Device::Auto, Err(why)) => {
                tracing::info!("there is no GPU: {why}");
                // Whoever hides all the GPUs means to.
                let are_hidden = visible_gpus().is_some_and(|list| list.is_empty() || list == "-1");
                let why_no_gpu = (has_driver && !are_hidden).then_some(why);
                return Ok(Self { why_no_gpu, ..Self::cpu(framework) });
            }
            (_, Err(why)) => {
                return refuse(format!("{why}; use --device cpu, or a machine with a GPU"));
            }
            (Device::Cuda(Some(gpu)), Ok((count, _))) if gpu >= count => {
                return refuse(format!("this machine has {count} CUDA devices, numbered from 0"));
            }
            (Device::Cuda(Some(gpu)), Ok((_, driver))) => (gpu, driver),
            (_, Ok((count, driver))) => (
                claim_least_used(
                    worker.0 as usize % count,
                    count,
                    &visible_gpus().unwrap_or_default(),
                ),
                driver,
            ),
        };
        let name = gpu_name(driver, gpu).unwrap_or_else(|| "a GPU".to_owned());
        Ok(Self { gpu: Some(gpu), kind: format!("{name} and {framework}"), why_no_gpu: None })
    }
}

fn visible_gpus() -> Option<String> {
    std::env::var("CUDA_VISIBLE_DEVICES").ok()
}

/// The first GPU from `preferred` on that has the fewest workers of this machine. `visible` says what
/// other processes call each of them.
///
/// A claim is a socket's abstract name, which needs no file, and which the kernel frees when its process ends.
fn claim_least_used(preferred: usize, count: usize, visible: &str) -> usize {
    let claim = |&(turn, gpu): &(usize, usize)| {
        let listed = visible.split(',').nth(gpu).filter(|name| !name.is_empty());
        let name = listed.map_or_else(|| gpu.to_string(), |name| name.trim().to_owned());
        let name = SocketAddr::from_abstract_name(format!("gradhive-gpu-{name}-{turn}"));
        name.and_then(|name| UnixDatagram::bind_addr(&name)).map(std::mem::forget).is_ok()
    };
    let mut places = (0..MOST_SHARERS * count).map(|at| (at / count, (preferred + at) % count));
    places.find(claim).map_or(preferred, |(_, gpu)| gpu)
}

fn gpu_name(driver: &Library, gpu: usize) -> Option<String> {
    type Init = unsafe extern "C" fn(u32) -> c_int;
    type Get = unsafe extern "C" fn(*mut c_int, c_int) -> c_int;
    type GetName = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;
    let (mut device, mut name) = (0, [0u8; 256]);
    // SAFETY: the types are those of cuda.h, and the name's length is given.
    let is_named = unsafe {
        driver.get::<Init>(b"cuInit").ok()?(0) == 0
            && driver.get::<Get>(b"cuDeviceGet").ok()?(&mut device, gpu as c_int) == 0
            && driver.get::<GetName>(b"cuDeviceGetName").ok()?(
                name.as_mut_ptr().cast(),
                name.len() as c_int,
                device,
            ) == 0
    };
    let name = CStr::from_bytes_until_nul(&name).ok().filter(|_| is_named)?;
    Some(name.to_string_lossy().into_owned())
}

/// libtorch's BLAS picks its loops, and so its rounding, by the CPU's maker and its widest vectors.
#[cfg(target_arch = "x86_64")]
fn cpu_kind() -> String {
    // `__cpuid` is a safe function only in newer versions of Rust.
    #[allow(unused_unsafe)]
    // SAFETY: every x86-64 CPU has the instruction.
    let maker = match &unsafe { std::arch::x86_64::__cpuid(0) }.ebx.to_le_bytes() {
        b"Genu" => "an Intel",
        b"Auth" => "an AMD",
        _ => "an x86-64",
    };
    let vectors = match (is_x86_feature_detected!("avx512f"), is_x86_feature_detected!("avx2")) {
        (true, _) => "with AVX-512",
        (_, true) => "with AVX2",
        _ => "without AVX2",
    };
    format!("{maker} CPU {vectors}")
}

#[cfg(not(target_arch = "x86_64"))]
fn cpu_kind() -> String {
    format!("a CPU of type {}", std::env::consts::ARCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_of_one_machine_spread_over_its_gpus_whatever_their_ids() {
        let visible = format!("{0}a,{0}b", std::process::id());
        let gpus = [0, 2, 5, 7].map(|worker| claim_least_used(worker % 2, 2, &visible));
        assert_eq!(gpus, [0, 1, 1, 0]);
    }
}
