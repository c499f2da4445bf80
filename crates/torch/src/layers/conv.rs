//! A convolution with ReLU and 2×2 max pooling.

use gradhive_kernels::{ConvShape, Cpu, Linear, Matrix, PooledConv};
use tch::Tensor;

use super::node::{Backward, Three, attach};
use super::{cpu_for, gradients_of};
use crate::host::HostTensor;

const CHANNELS_LAST: [i64; 4] = [0, 2, 3, 1];
const CHANNELS_FIRST: [i64; 4] = [0, 3, 1, 2];

/// Pooling commutes with the bias and with ReLU, which then see a quarter of the values.
pub(crate) fn in_libtorch(images: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
    let largest = images.conv2d(weight, None::<Tensor>, 1, 0, 1, 1).max_pool2d_default(2);
    (largest + bias.view([-1, 1, 1])).relu_()
}

/// `None` if the layer is not one for our loops.
pub(crate) fn in_own_loops(images: &Tensor, weight: &Tensor, bias: &Tensor) -> Option<Tensor> {
    let cpu = cpu_for([images, weight, bias])?;
    let (records, channels, height, width) = images.size4().ok()?;
    let (filters, depth, tall, wide) = weight.size4().ok()?;
    if depth != channels || bias.size() != [filters] || height <= tall || width <= wide {
        return None;
    }
    let [image, filter] = [[height, width], [tall, wide]].map(|two| two.map(|size| size as usize));
    let shape = ConvShape { image, filter, channels: channels as usize };
    let [pixels, weight] = [images, weight].map(|own| HostTensor::of(&own.permute(CHANNELS_LAST)));
    // A model may change its own images before the backward pass.
    let pixels =
        if images.requires_grad() { pixels } else { HostTensor::of(&pixels.tensor().copy()) };

    let [rows, columns] = shape.pooled().map(|size| size as i64);
    let mut output = HostTensor::unset(&[records, rows, columns, filters]);
    let mut node = OfConv { cpu, shape, winners: Vec::new() };
    let biases = HostTensor::of(bias);
    node.winners =
        node.layer(&weight).forward(pixels.values(), biases.values(), output.values_mut());
    let output = attach(output.into_tensor(), [pixels.tensor(), weight.tensor(), bias], node);
    Some(output.permute(CHANNELS_FIRST))
}

/// Its tensors have their channels last.
struct OfConv {
    cpu: Cpu,
    shape: ConvShape,
    winners: Vec<u8>,
}

impl OfConv {
    fn layer<'a>(&self, weight: &'a HostTensor) -> PooledConv<'a> {
        let shape @ ConvShape { filter: [tall, wide], channels, .. } = self.shape;
        let weight = Matrix::new(weight.values(), tall * wide * channels);
        PooledConv { shape, linear: Linear { cpu: self.cpu, weight } }
    }
}

impl Backward for OfConv {
    fn gradients(
        &self,
        tensors @ [pixels, weight, _]: &Three<Tensor>,
        _: &Tensor,
        slopes: &Tensor,
        is_wanted: bool,
    ) -> Three<Option<Tensor>> {
        let [pixels, weight, slopes] = [pixels, weight, slopes].map(HostTensor::of);
        gradients_of(tensors, is_wanted, |into| {
            self.layer(&weight).backward(pixels.values(), &self.winners, slopes.values(), into);
        })
    }

    fn in_libtorch([pixels, weight, bias]: &Three<Tensor>) -> Tensor {
        let [images, weight] = [pixels, weight].map(|own| own.permute(CHANNELS_FIRST));
        in_libtorch(&images, &weight, bias).permute(CHANNELS_LAST)
    }
}
