//! ctr's first layer, forward and backward, in gradhive's loops and in libtorch's.

use criterion::{Criterion, Throughput};
use gradhive_torch::linear_relu;
use gradhive_torch::tch::{self, Device, Kind, Tensor};

const RECORDS: i64 = 512;
const INPUTS: i64 = 429;
const UNITS: i64 = 256;

type Layer = fn(&Tensor, &Tensor, &Tensor) -> Tensor;

const LAYERS: [(&str, Layer); 2] = [
    ("linear_relu", linear_relu),
    ("libtorch", |x, weight, bias| x.linear(weight, Some(bias)).relu_()),
];

pub fn layers(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("layers");
    group.throughput(Throughput::Elements(RECORDS as u64));
    tch::set_num_threads(1);
    tch::manual_seed(1);
    let normal = |shape: &[i64]| Tensor::randn(shape, (Kind::Float, Device::Cpu));
    let slopes = normal(&[RECORDS, UNITS]);
    // The sums before the bias are standard normal, so the bias sets the share that ReLU passes.
    for (percent, bias) in [(50, 0.0), (16, -1.0)] {
        let weight = normal(&[UNITS, INPUTS]) / (INPUTS as f64).sqrt();
        let tensors = [normal(&[RECORDS, INPUTS]), weight, normal(&[UNITS]).fill_(bias)];
        let tensors @ [x, weight, bias] = &tensors.map(|own| own.set_requires_grad(true));
        for (name, layer) in LAYERS {
            group.bench_function(format!("{name}, {percent}% active"), |bencher| {
                bencher.iter(|| {
                    let loss = (layer(x, weight, bias) * &slopes).sum(Kind::Float);
                    Tensor::run_backward(&[loss], tensors, false, false)
                });
            });
        }
    }
}
