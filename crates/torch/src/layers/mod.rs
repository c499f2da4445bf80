//! Layers that run in gradhive's own loops where those are the faster, and else in libtorch.

pub(crate) mod conv;
mod linear;
mod node;
#[cfg(test)]
mod tests;

use gradhive_kernels::{Cpu, Gradients, Linear};
pub use linear::linear_relu;
use node::Three;
use tch::{Device, Kind, Tensor};

use crate::autocast::Autocast;
use crate::host::HostTensor;

/// `None` unless the loops suit a layer's input, weight and bias. They use one thread and float32.
fn cpu_for(tensors @ [_, weight, _]: Three<&Tensor>) -> Option<Cpu> {
    let is_plain = |tensor: &&Tensor| {
        (tensor.device(), tensor.f_kind().ok()) == (Device::Cpu, Some(Kind::Float))
            && !(tensor.is_sparse() || tensor.is_mkldnn())
            && tensor.numel() > 0
    };
    let suits = tensors.iter().all(is_plain)
        && weight.numel() <= Linear::MOST_WEIGHTS
        && tch::get_num_threads() == 1
        && !Autocast::is_on_for_cpu();
    Cpu::detect().filter(|_| suits)
}

/// Has `write` fill the gradients of `tensors`. The first is made only if it `is_wanted`.
fn gradients_of(
    tensors: &Three<Tensor>,
    is_wanted: bool,
    write: impl FnOnce(Gradients),
) -> Three<Option<Tensor>> {
    let like = |at: usize| HostTensor::unset(&tensors[at].size());
    let (mut input, mut weight, mut bias) = (is_wanted.then(|| like(0)), like(1), like(2));
    let inputs = input.as_mut().map(HostTensor::values_mut);
    write(Gradients { inputs, weight: weight.values_mut(), bias: bias.values_mut() });
    [input, Some(weight), Some(bias)].map(|own| own.map(HostTensor::into_tensor))
}
