//! What the image models share.

use gradhive_torch::tch::nn::{self, ModuleT};
use gradhive_torch::tch::{Kind, Tensor};
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{linear, norm_config, normalized};

/// The shape of the job's one feature.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

impl Image {
    pub fn new(setup: &Setup, least: usize) -> Result<Self> {
        let shapes: Vec<&[usize]> =
            setup.schema().dense.iter().map(|f| f.shape.as_slice()).collect();
        match shapes[..] {
            [&[height, width, ref rest @ ..]] if height.min(width) >= least && rest.len() < 2 => {
                Ok(Self { height, width, channels: rest.iter().product() })
            }
            _ => Err(format!(
                "it needs one feature of images, {least}×{least} or larger, such as an IDX file or \
                 class folders; give a flat list its `shape` in [features.NAME]"
            )
            .into()),
        }
    }

    /// Small images would be shrunk to nothing by a stem that was made for 224×224.
    pub fn is_small(self) -> bool {
        self.height.min(self.width) <= 64
    }

    /// `[records, channels, height, width]`. Channels stay last in memory, where convolutions are fastest.
    pub fn pixels(self, cx: &Context) -> Tensor {
        let [height, width, channels] =
            [self.height, self.width, self.channels].map(|size| size as i64);
        cx.dense().view([-1, height, width, channels]).permute([0, 3, 1, 2])
    }
}

/// The shape of a convolution that keeps the size of its input, but for its stride.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub size: i64,
    pub stride: i64,
    /// Each channel is filtered alone.
    pub is_depthwise: bool,
}

impl Filter {
    pub const POINT: Self = Self::square(1, 1);

    pub const fn square(size: i64, stride: i64) -> Self {
        Self { size, stride, is_depthwise: false }
    }
}

/// A convolution with no bias, then BatchNorm.
#[derive(Debug)]
pub struct ConvNorm {
    /// Only every so many pixels go to `conv`.
    step: i64,
    config: nn::ConvConfig,
    conv: nn::Conv2D,
    norm: nn::BatchNorm,
}

impl ConvNorm {
    pub fn new(path: nn::Path, (inputs, outputs): (usize, usize), filter: Filter) -> Self {
        let (inputs, outputs) = (inputs as i64, outputs as i64);
        // oneDNN's strided 1×1 convolution writes outside its buffers when it has fewer than 8
        // channels and they are last in memory. Skipping the pixels first gives the same result.
        let step = if filter.size == 1 && inputs < 8 { filter.stride } else { 1 };
        let config = nn::ConvConfig {
            stride: filter.stride / step,
            padding: filter.size / 2,
            groups: if filter.is_depthwise { inputs } else { 1 },
            bias: false,
            ..Default::default()
        };
        Self {
            step,
            config,
            conv: nn::conv2d(&path, inputs, outputs, filter.size, config),
            norm: nn::batch_norm2d(path / "norm", outputs, norm_config()),
        }
    }
}

impl ModuleT for ConvNorm {
    fn forward_t(&self, input: &Tensor, training: bool) -> Tensor {
        let maps = match self.step {
            1 => input.shallow_clone(),
            step => input.slice(2, 0, None, step).slice(3, 0, None, step),
        };
        let nn::ConvConfig { padding, stride, groups, .. } = self.config;
        // For a small batch, libtorch would pick another algorithm, which rounds differently. A
        // record's score would then depend on how many others came with it.
        let maps = if training || maps.device().is_cuda() {
            maps.apply(&self.conv)
        } else {
            maps.mkldnn_convolution(
                &self.conv.ws,
                None::<Tensor>,
                [padding; 2],
                [stride; 2],
                [1; 2],
                groups,
            )
        };
        normalized(&maps, &self.norm, training)
    }
}

/// A body of convolutions, the mean of each of its channels, and one linear layer.
pub struct Classifier {
    image: Image,
    body: nn::SequentialT,
    output: nn::Linear,
}

impl Classifier {
    pub fn new(setup: &Setup, image: Image, body: nn::SequentialT, channels: usize) -> Self {
        Self {
            image,
            body,
            output: linear(setup.vars() / "output", channels, setup.schema().outputs()),
        }
    }
}

impl Model for Classifier {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let maps = self.image.pixels(cx).apply_t(&self.body, cx.training());
        Ok(Outputs::prediction(maps.mean_dim(&[2, 3][..], false, Kind::Float).apply(&self.output)))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
