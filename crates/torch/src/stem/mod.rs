//! An image model's first layer, outside libtorch.
//!
//! With so few input channels, libtorch spends that layer's time on moving its large output through
//! memory. Here only the pooled quarter is ever stored. To autograd that is a leaf, whose gradient is
//! then turned into those of the filters.

mod kernel;

use tch::{Device, Kind, Tensor};

use crate::host::HostTensor;
use kernel::{LANES, Shape};

/// Beyond this, libtorch's convolution is the faster.
const MOST_CHANNELS: i64 = 4;

/// Pooling commutes with the bias and with ReLU, which then see a quarter of the values.
pub(crate) fn in_libtorch(images: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
    let largest = images.conv2d(weight, None::<Tensor>, 1, 0, 1, 1).max_pool2d_default(2);
    (largest + bias.view([-1, 1, 1])).relu_()
}

/// A forward pass of the layer.
pub(crate) struct Stem {
    shape: Shape,
    pixels: HostTensor,
    /// The places of the weight and the bias among the model's variables.
    variables: [usize; 2],
    winners: Vec<[u8; LANES]>,
    /// `[records, filters, height, width]`.
    pub(crate) output: Tensor,
}

impl Stem {
    /// `None` if the layer is not one for these loops.
    pub(crate) fn run(
        images: &Tensor,
        [weight, bias]: [&Tensor; 2],
        variables: &[Tensor],
    ) -> Option<Self> {
        let place = |tensor: &Tensor| {
            let is_it = |own: &Tensor| {
                own.is_set_to(tensor) && own.requires_grad() == tensor.requires_grad()
            };
            variables.iter().position(is_it)
        };
        let (records, channels, height, width) = images.size4().ok()?;
        let filters = bias.size1().ok()?;
        let fits = (images.device(), images.kind()) == (Device::Cpu, Kind::Float)
            && !images.requires_grad()
            && (1..=MOST_CHANNELS).contains(&channels)
            && height.min(width) >= 4
            && weight.size() == [filters, channels, 3, 3]
            && filters % LANES as i64 == 0;
        let variables = fits.then(|| Some([place(weight)?, place(bias)?]))??;

        let [height, width, channels] = [height, width, channels].map(|size| size as usize);
        let shape = Shape { height, width, channels };
        let [rows, columns] = shape.pooled().map(|size| size as i64);
        // A copy, since the model may change its images before the backward pass.
        let pixels = HostTensor::of(&images.permute([0, 2, 3, 1]).copy());
        // False under `no_grad` too.
        let learns = [weight, bias].iter().any(|&tensor| (tensor * 1).requires_grad());
        let mut output = HostTensor::unset(&[records, rows, columns, filters]);
        let [weight, bias] = [weight, bias].map(|tensor| HostTensor::of(&tensor.detach()));
        let winners = kernel::forward(
            shape,
            pixels.values(),
            weight.values(),
            bias.values(),
            output.values_mut(),
        );
        let output = output.tensor().permute([0, 3, 1, 2]).detach().set_requires_grad(learns);
        Some(Self { shape, pixels, variables, winners, output })
    }

    /// The place and the flat gradient of the weight, and of the bias, from the gradient of `output`.
    pub(crate) fn backward(&self, gradient: &Tensor) -> impl Iterator<Item = (usize, Tensor)> {
        let filters = gradient.size()[1] as usize;
        let gradient = HostTensor::of(&gradient.permute([0, 2, 3, 1]));
        let both = kernel::backward(
            self.shape,
            self.pixels.values(),
            filters,
            &self.winners,
            gradient.values(),
        );
        self.variables.into_iter().zip(both.map(|values| Tensor::from_slice(&values)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, so that sums are exact in any order, and pools have ties.
    fn whole(shape: &[i64]) -> Tensor {
        Tensor::randint_low(-3, 4, shape, (Kind::Float, Device::Cpu))
    }

    fn layer(filters: i64, channels: i64, size: i64) -> [Tensor; 2] {
        [whole(&[filters, channels, size, size]), whole(&[filters])]
            .map(|own| own.set_requires_grad(true))
    }

    #[test]
    fn outputs_and_gradients_are_libtorchs() {
        tch::manual_seed(1);
        for case in 0..120 {
            let (channels, filters) = (1 + case % 4, 16 * (1 + case % 3));
            let images = whole(&[1 + case % 2, channels, 4 + case % 7, 4 + case % 5]);
            let variables @ [weight, bias] = &layer(filters, channels, 3);
            let expected = in_libtorch(&images, weight, bias);
            let stem = Stem::run(&images, [weight, bias], variables).unwrap();
            assert!(stem.output.equal(&expected), "case {case}");

            let gradient = whole(&expected.size());
            let loss = (expected * &gradient).sum(Kind::Float);
            let expected = Tensor::run_backward(&[loss], variables, false, false);
            let places = stem.backward(&gradient).map(|(place, found)| {
                assert!(found.equal(&expected[place].flatten(0, -1)), "case {case}");
                place
            });
            assert_eq!(Vec::from_iter(places), [0, 1]);
        }
    }

    #[test]
    fn a_layer_that_is_frozen_or_under_no_grad_asks_for_no_gradient() {
        let learns = |variables: &[Tensor; 2]| {
            let stem = Stem::run(&whole(&[1, 1, 4, 4]), [&variables[0], &variables[1]], variables);
            stem.unwrap().output.requires_grad()
        };
        let variables = layer(16, 1, 3);
        assert!(learns(&variables) && !tch::no_grad(|| learns(&variables)));
        assert!(!learns(&variables.map(|own| own.set_requires_grad(false))));
    }

    #[test]
    fn a_nan_is_not_hidden() {
        let variables @ [weight, bias] = &layer(16, 1, 3);
        for place in 0..16 {
            let images = whole(&[1, 1, 4, 4]);
            let _ = images.view(-1).get(place).fill_(f64::NAN);
            let stem = Stem::run(&images, [weight, bias], variables).unwrap();
            assert!(bool::try_from(stem.output.isnan().all()).unwrap());
        }
    }

    #[test]
    fn other_layers_are_left_to_libtorch() {
        let is_taken = |images: Tensor, variables: [Tensor; 2]| {
            Stem::run(&images, [&variables[0], &variables[1]], &variables).is_some()
        };
        let images = |channels| whole(&[2, channels, 8, 8]);
        assert!(is_taken(images(1), layer(16, 1, 3)));
        assert!(!is_taken(images(1).set_requires_grad(true), layer(16, 1, 3)));
        assert!(!is_taken(images(5), layer(16, 5, 3)));
        assert!(!is_taken(images(1), layer(10, 1, 3)));
        assert!(!is_taken(images(1), layer(16, 1, 5)));
        let variables @ [weight, bias] = &layer(16, 1, 3);
        for derived in [weight * 2, weight.detach(), weight.transpose(2, 3)] {
            assert!(Stem::run(&images(1), [&derived, bias], variables).is_none());
        }
    }
}
