//! A linear layer with ReLU.

use gradhive_kernels::{Cpu, Linear, Matrix};
use tch::Tensor;

use super::node::{Backward, Three, attach};
use super::{cpu_for, gradients_of};
use crate::host::HostTensor;

/// `input.linear(weight, Some(bias)).relu()`, but for rounding.
///
/// On one CPU thread it skips the products with zeros, which ReLU leaves in most of its outputs and
/// gradients. Change the result only out of place.
pub fn linear_relu(input: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
    let (tensors, mut shape) = ([input, weight, bias], input.size());
    let fits = matches!((shape.last(), &bias.size()[..]),
        (Some(&width), &[units]) if weight.size() == [units, width]);
    let Some(cpu) = cpu_for(tensors).filter(|_| fits) else {
        return OfLinear::in_libtorch(&tensors.map(Tensor::shallow_clone));
    };
    let width = shape.pop().unwrap_or_default() as usize;
    shape.extend(bias.size());
    let mut output = HostTensor::unset(&shape);
    let [input, weight, bias] = tensors.map(HostTensor::of);
    let layer = Linear { cpu, weight: Matrix::new(weight.values(), width) };
    layer.forward(Matrix::new(input.values(), width), bias.values(), output.values_mut());
    attach(output.into_tensor(), tensors, OfLinear { cpu, width })
}

struct OfLinear {
    cpu: Cpu,
    width: usize,
}

impl Backward for OfLinear {
    fn gradients(
        &self,
        tensors @ [input, weight, _]: &Three<Tensor>,
        output: &Tensor,
        slopes: &Tensor,
        is_wanted: bool,
    ) -> Three<Option<Tensor>> {
        let [input, weight, output, slopes] = [input, weight, output, slopes].map(HostTensor::of);
        let layer = Linear { cpu: self.cpu, weight: Matrix::new(weight.values(), self.width) };
        let input = Matrix::new(input.values(), self.width);
        gradients_of(tensors, is_wanted, |into| {
            layer.backward(input, output.values(), slopes.values(), into);
        })
    }

    fn in_libtorch([input, weight, bias]: &Three<Tensor>) -> Tensor {
        input.linear(weight, Some(bias)).relu_()
    }
}
