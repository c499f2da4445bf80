//! ResNet-18 and ResNet-50 (He et al., 2016): four stages of blocks `ReLU(x + F(x))`. A bottleneck
//! has its stride on its 3×3 convolution.

use gradhive_torch::tch::{Tensor, nn};
use gradhive_torch::{Result, Setup};

use crate::layers::size;
use crate::vision::{Classifier, ConvNorm, Filter, Image};

pub fn new(setup: &mut Setup) -> Result<Classifier> {
    let (stages, expansion) = match setup.param("depth", 18)? {
        18 => ([2, 2, 2, 2], 1),
        50 => ([3, 4, 6, 3], 4),
        _ => return Err("--model-params: `depth` must be 18 or 50".into()),
    };
    let (vars, image, base) = (setup.vars(), Image::new(setup, 1)?, size(setup, "width", 64)?);
    let stem = if image.is_small() { Filter::square(3, 1) } else { Filter::square(7, 2) };
    let mut body = nn::seq_t()
        .add(ConvNorm::new(&vars / "stem", (image.channels, base), stem))
        .add_fn(Tensor::relu);
    if !image.is_small() {
        body = body.add_fn(|x| x.max_pool2d(3, 2, 1, 1, false));
    }
    let mut channels = base;
    for (stage, blocks) in stages.into_iter().enumerate() {
        for index in 0..blocks {
            let (width, stride) = (base << stage, if stage > 0 && index == 0 { 2 } else { 1 });
            let layers = match expansion {
                1 => vec![(width, Filter::square(3, stride)), (width, Filter::square(3, 1))],
                _ => vec![
                    (width, Filter::POINT),
                    (width, Filter::square(3, stride)),
                    (width * expansion, Filter::POINT),
                ],
            };
            body = body.add(block(&vars / "stage" / stage / index, channels, &layers, stride));
            channels = width * expansion;
        }
    }
    Ok(Classifier::new(setup, image, body, channels))
}

fn block(
    path: nn::Path,
    inputs: usize,
    layers: &[(usize, Filter)],
    stride: i64,
) -> impl nn::ModuleT + use<> {
    let (mut branch, mut channels) = (nn::seq_t(), inputs);
    for (index, &(width, filter)) in layers.iter().enumerate() {
        if index > 0 {
            branch = branch.add_fn(Tensor::relu);
        }
        branch = branch.add(ConvNorm::new(&path / index, (channels, width), filter));
        channels = width;
    }
    let shortcut = (stride > 1 || channels != inputs)
        .then(|| ConvNorm::new(path / "shortcut", (inputs, channels), Filter::square(1, stride)));
    nn::func_t(move |x, training| {
        (x.apply_t(&branch, training) + x.apply_opt_t(&shortcut, training)).relu_()
    })
}
