//! A small image classifier: 3×3 convolutions of 32, 64 and 64 channels, the first two pooled 2×2,
//! then a dense layer of 64.

use gradhive_torch::tch::nn;
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{glorot, linear};
use crate::vision::Image;

pub struct Cnn {
    image: Image,
    convs: [nn::Conv2D; 3],
    hidden: nn::Linear,
    output: nn::Linear,
}

impl Cnn {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let image @ Image { height, width, channels } = Image::new(setup, 18)?;
        let vars = setup.vars();
        let conv = |index: usize, inputs: usize, outputs: usize| {
            let config =
                nn::ConvConfig { ws_init: glorot(9 * inputs, 9 * outputs), ..Default::default() };
            nn::conv2d(&vars / "conv" / index, inputs as i64, outputs as i64, 3, config)
        };
        let shrunk = |size: usize| ((size - 2) / 2 - 2) / 2 - 2;
        Ok(Self {
            image,
            convs: [conv(0, channels, 32), conv(1, 32, 64), conv(2, 64, 64)],
            hidden: linear(&vars / "hidden", shrunk(height) * shrunk(width) * 64, 64),
            output: linear(&vars / "output", 64, setup.schema().outputs()),
        })
    }
}

impl Model for Cnn {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let x = self.convs[..2].iter().fold(self.image.pixels(cx), |x, conv| {
            cx.pooled_conv(&x, &conv.ws, conv.bs.as_ref().expect("it was made with one"))
        });
        let x = x.apply(&self.convs[2]).relu_().permute([0, 2, 3, 1]).flatten(1, 3);
        Ok(Outputs::prediction(x.apply(&self.hidden).relu_().apply(&self.output)))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
