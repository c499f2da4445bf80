//! MobileNetV2 (Sandler et al., 2018): blocks that widen, filter each channel, and narrow again,
//! with a shortcut where the shape stays.

use gradhive_torch::tch::{Tensor, nn};
use gradhive_torch::{Result, Setup};

use crate::vision::{Classifier, ConvNorm, Filter, Image};

/// Widening, output channels, blocks, and the first block's stride.
const STAGES: [(usize, usize, usize, i64); 7] = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
];

pub fn new(setup: &mut Setup) -> Result<Classifier> {
    let (vars, image, multiplier): (_, _, f64) =
        (setup.vars(), Image::new(setup, 1)?, setup.param("multiplier", 1.0)?);
    if !(multiplier > 0.0 && multiplier <= 8.0) {
        return Err("--model-params: `multiplier` must be above 0, and 8 at most".into());
    }
    // The nearest multiple of 8 that is at most a tenth smaller.
    let scaled = |channels: usize| {
        let eighths = channels as f64 * multiplier / 8.0;
        8 * eighths.round().max((0.9 * eighths).ceil()) as usize
    };
    let early_stride = |stride: i64| if image.is_small() { 1 } else { stride };
    let mut channels = scaled(32);
    let stem = ConvNorm::new(
        &vars / "stem",
        (image.channels, channels),
        Filter::square(3, early_stride(2)),
    );
    let mut body = nn::seq_t().add(stem).add_fn(Tensor::relu6);
    for (stage, (widening, width, blocks, stride)) in STAGES.into_iter().enumerate() {
        let mut stride = if stage == 1 { early_stride(stride) } else { stride };
        for index in 0..blocks {
            body = body.add(block(
                &vars / "stage" / stage / index,
                (channels, scaled(width)),
                widening,
                stride,
            ));
            (channels, stride) = (scaled(width), 1);
        }
    }
    let last = scaled(1280).max(1280);
    let body = body
        .add(ConvNorm::new(vars / "head", (channels, last), Filter::POINT))
        .add_fn(Tensor::relu6);
    Ok(Classifier::new(setup, image, body, last))
}

fn block(
    path: nn::Path,
    (inputs, outputs): (usize, usize),
    widening: usize,
    stride: i64,
) -> impl nn::ModuleT + use<> {
    let (wide, mut branch) = (inputs * widening, nn::seq_t());
    if widening > 1 {
        branch = branch
            .add(ConvNorm::new(&path / "widen", (inputs, wide), Filter::POINT))
            .add_fn(Tensor::relu6);
    }
    let filter = Filter { is_depthwise: true, ..Filter::square(3, stride) };
    let branch = branch
        .add(ConvNorm::new(&path / "filter", (wide, wide), filter))
        .add_fn(Tensor::relu6)
        .add(ConvNorm::new(path / "narrow", (wide, outputs), Filter::POINT));
    nn::func_t(move |x, training| match x.apply_t(&branch, training) {
        change if stride == 1 && inputs == outputs => change + x,
        output => output,
    })
}
