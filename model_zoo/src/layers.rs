//! Layers that several models share. Weights start from Glorot's uniform draw, biases from zero.

use gradhive_torch::tch::nn::{self, Init, ModuleT};
use gradhive_torch::tch::{Kind, Tensor};
use gradhive_torch::{Result, Setup};

pub fn glorot(fan_in: usize, fan_out: usize) -> Init {
    let bound = (6.0 / (fan_in + fan_out) as f64).sqrt();
    Init::Uniform { lo: -bound, up: bound }
}

pub fn linear_from(path: nn::Path, inputs: usize, outputs: usize, weights: Init) -> nn::Linear {
    let config = nn::LinearConfig { ws_init: weights, bs_init: Some(Init::Const(0.0)), bias: true };
    nn::linear(path, inputs as i64, outputs as i64, config)
}

pub fn linear(path: nn::Path, inputs: usize, outputs: usize) -> nn::Linear {
    linear_from(path, inputs, outputs, glorot(inputs, outputs))
}

/// `[records, fields, width]` to `[records, width]`.
pub fn sum_fields(rows: &Tensor) -> Tensor {
    rows.sum_dim_intlist(1, false, Kind::Float)
}

/// Hidden layers of linear, optional BatchNorm, ReLU and dropout, then one linear layer.
/// Reads the parameters `hidden`, `batch_norm` and `dropout`.
#[derive(Debug)]
pub struct Mlp {
    hidden: Vec<(nn::Linear, Option<nn::BatchNorm>)>,
    dropout: f64,
    output: nn::Linear,
}

impl Mlp {
    pub fn new(setup: &mut Setup, mut inputs: usize, default_hidden: &[usize]) -> Result<Self> {
        let widths = setup.param("hidden", default_hidden.to_vec())?;
        let (batch_norm, dropout) =
            (setup.param("batch_norm", false)?, setup.param("dropout", 0.0)?);
        if widths.contains(&0) || !(0.0..1.0).contains(&dropout) {
            return Err(
                "--model-params: `hidden` needs widths above 0, and `dropout` a value in [0, 1)"
                    .into(),
            );
        }
        let path = setup.vars() / "mlp";
        let mut hidden = Vec::new();
        for (index, width) in widths.into_iter().enumerate() {
            let config = nn::BatchNormConfig { ws_init: Init::Const(1.0), ..Default::default() };
            let norm =
                batch_norm.then(|| nn::batch_norm1d(&path / index / "norm", width as i64, config));
            hidden.push((linear(&path / index, inputs, width), norm));
            inputs = width;
        }
        let output = linear(path / "output", inputs, setup.schema().label().outputs());
        Ok(Self { hidden, dropout, output })
    }
}

impl ModuleT for Mlp {
    fn forward_t(&self, input: &Tensor, training: bool) -> Tensor {
        // One record has no variance, so it is normalised by the running statistics.
        let batch_statistics = training && input.size()[0] > 1;
        let mut x = input.shallow_clone();
        for (linear, norm) in &self.hidden {
            x = x
                .apply(linear)
                .apply_opt_t(norm, batch_statistics)
                .relu_()
                .dropout(self.dropout, training);
        }
        x.apply(&self.output)
    }
}
