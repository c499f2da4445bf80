//! Layers that several models share. Weights start from Glorot's uniform draw, biases from zero.

use gradhive_torch::tch::nn::{self, Init, ModuleT};
use gradhive_torch::tch::{Kind, Tensor};
use gradhive_torch::{Context, Result, Schema, Setup, Table, linear_relu};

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

/// `linear`, and then ReLU.
pub fn rectified(input: &Tensor, linear: &nn::Linear) -> Tensor {
    linear_relu(input, &linear.ws, linear.bs.as_ref().expect("it was made with one"))
}

/// `[records, fields, width]` to `[records, width]`.
pub fn sum_fields(rows: &Tensor) -> Tensor {
    rows.sum_dim_intlist(1, false, Kind::Float)
}

/// A parameter that must be above 0.
pub fn size(setup: &mut Setup, key: &str, default: u16) -> Result<usize> {
    match setup.param(key, default)? {
        0 => Err(format!("--model-params: `{key}` must be above 0").into()),
        size => Ok(size.into()),
    }
}

/// A list of such.
pub fn sizes(setup: &mut Setup, key: &str, default: &[usize]) -> Result<Vec<usize>> {
    let sizes = setup.param(key, default.to_vec())?;
    if sizes.contains(&0) {
        return Err(format!("--model-params: `{key}` needs widths above 0").into());
    }
    Ok(sizes)
}

/// The parameter `dropout`.
pub fn dropout(setup: &mut Setup, default: f64) -> Result<f64> {
    match setup.param("dropout", default)? {
        share if (0.0..1.0).contains(&share) => Ok(share),
        _ => Err("--model-params: `dropout` needs a value in [0, 1)".into()),
    }
}

/// A parameter that lists some of the job's features.
pub fn features(setup: &mut Setup, key: &str) -> Result<Vec<String>> {
    #[derive(serde::Deserialize)]
    #[serde(untagged, expecting = "a feature's name, or a list of them")]
    enum Names {
        One(String),
        Many(Vec<String>),
    }
    let names = match setup.param(key, Names::Many(Vec::new()))? {
        Names::One(name) => vec![name],
        Names::Many(names) => names,
    };
    let schema = setup.schema();
    let known: Vec<_> =
        schema.dense.iter().map(|f| f.name.clone()).chain(schema.sparse_names()).collect();
    match names.iter().find(|name| !known.contains(name)) {
        Some(name) => {
            Err(format!("unknown feature {name:?} in `{key}`; choose from {known:?}").into())
        }
        None => Ok(names),
    }
}

/// The one table that most models have. Features with one namespace share its rows.
pub const EMBEDDING: &str = "embedding";

/// A vector of `dim` values for each sparse feature, and the dense values.
#[derive(Clone, Copy, Debug)]
pub struct Fields {
    pub count: usize,
    pub dim: usize,
    pub dense: usize,
}

impl Fields {
    /// Declares [`EMBEDDING`], with `extra` values after each vector, and reads `dim`.
    pub fn new(setup: &mut Setup, least: usize, extra: usize) -> Result<Self> {
        let (schema, dim) = (setup.schema(), size(setup, "dim", 16)?);
        if schema.sparse.len() < least {
            return Err(format!(
                "it needs {least} or more sparse features; give --sparse-features, or use dnn"
            )
            .into());
        }
        setup.table(Table::new(EMBEDDING, dim + extra, schema.sparse_names()));
        Ok(Self { count: schema.sparse.len(), dim, dense: schema.dense_width() })
    }

    /// Values in [`Self::flat`].
    pub fn width(self) -> usize {
        self.count * self.dim + self.dense
    }

    /// `[records, width]`: the vectors and then the dense values.
    pub fn flat(self, cx: &mut Context) -> Result<Tensor> {
        if self.count == 0 {
            return Ok(cx.dense());
        }
        Ok(Tensor::cat(&[cx.table_columns(EMBEDDING, 0..self.dim)?.flatten(1, 2), cx.dense()], 1))
    }
}

/// Some features side by side: the vector of each sparse one, and the values of each dense one.
#[derive(Debug)]
pub struct Selection {
    /// Each with whether it is sparse.
    features: Vec<(String, bool)>,
    pub width: usize,
}

impl Selection {
    /// In the order of `names`. A column that is both a category and a number gives both features.
    pub fn named(schema: &Schema, names: &[String], dim: usize) -> Self {
        let own = names.iter().map(|name| Self::matching(schema, |other| other == name, dim));
        let (features, widths): (Vec<_>, Vec<_>) = own.map(|own| (own.features, own.width)).unzip();
        Self { features: features.concat(), width: widths.iter().sum() }
    }

    /// The sparse features whose names are `wanted`, and then the dense ones.
    pub fn matching(schema: &Schema, wanted: impl Fn(&String) -> bool, dim: usize) -> Self {
        let sparse = schema.sparse.iter().map(|feature| (&feature.name, true, dim));
        let dense = schema.dense.iter().map(|feature| (&feature.name, false, feature.width()));
        let picked = sparse.chain(dense).filter(|(name, ..)| wanted(name));
        let (features, widths): (_, Vec<_>) =
            picked.map(|(name, is_sparse, width)| ((name.clone(), is_sparse), width)).unzip();
        Self { features, width: widths.iter().sum() }
    }

    pub fn take(&self, cx: &mut Context) -> Result<Tensor> {
        let parts = self.features.iter().map(|(name, is_sparse)| match is_sparse {
            true => cx.embedding(name),
            false => Ok(cx.feature(name)?.unsqueeze(-1).flatten(1, -1)),
        });
        Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1))
    }
}

pub fn norm_config() -> nn::BatchNormConfig {
    nn::BatchNormConfig { ws_init: Init::Const(1.0), ..Default::default() }
}

/// One value for each channel has no variance, so it is normalised by the running statistics.
pub fn normalized(x: &Tensor, norm: &nn::BatchNorm, training: bool) -> Tensor {
    x.apply_t(norm, training && x.numel() as i64 > x.size()[1])
}

/// Layers of linear, optional BatchNorm, ReLU and dropout. Reads `batch_norm` and `dropout`.
#[derive(Debug)]
pub struct Hidden {
    layers: Vec<(nn::Linear, Option<nn::BatchNorm>)>,
    dropout: f64,
    pub outputs: usize,
}

impl Hidden {
    pub fn new(
        setup: &mut Setup,
        path: &nn::Path,
        inputs: usize,
        widths: &[usize],
    ) -> Result<Self> {
        let (batch_norm, dropout) = (setup.param("batch_norm", false)?, dropout(setup, 0.0)?);
        let (mut layers, mut outputs) = (Vec::new(), inputs);
        for (index, &width) in widths.iter().enumerate() {
            let norm = batch_norm
                .then(|| nn::batch_norm1d(path / index / "norm", width as i64, norm_config()));
            layers.push((linear(path / index, outputs, width), norm));
            outputs = width;
        }
        Ok(Self { layers, dropout, outputs })
    }
}

impl ModuleT for Hidden {
    fn forward_t(&self, input: &Tensor, training: bool) -> Tensor {
        self.layers.iter().fold(input.shallow_clone(), |x, (linear, norm)| {
            let x = match norm {
                Some(norm) => normalized(&x.apply(linear), norm, training).relu_(),
                None => rectified(&x, linear),
            };
            x.dropout(self.dropout, training)
        })
    }
}

/// [`Hidden`], then one linear layer.
#[derive(Debug)]
pub struct Mlp {
    hidden: Hidden,
    output: nn::Linear,
}

impl Mlp {
    /// The one called `mlp`, which ends in the prediction. Reads `hidden`.
    pub fn new(setup: &mut Setup, inputs: usize, default_hidden: &[usize]) -> Result<Self> {
        let (widths, outputs) = (sizes(setup, "hidden", default_hidden)?, setup.schema().outputs());
        Self::at(setup, &(setup.vars() / "mlp"), (inputs, &widths, outputs))
    }

    pub fn at(
        setup: &mut Setup,
        path: &nn::Path,
        (inputs, widths, outputs): (usize, &[usize], usize),
    ) -> Result<Self> {
        let hidden = Hidden::new(setup, path, inputs, widths)?;
        Ok(Self { output: linear(path / "output", hidden.outputs, outputs), hidden })
    }
}

impl ModuleT for Mlp {
    fn forward_t(&self, input: &Tensor, training: bool) -> Tensor {
        input.apply_t(&self.hidden, training).apply(&self.output)
    }
}

/// For models that add one score to their prediction.
pub fn require_one_output(setup: &Setup) -> Result<()> {
    match setup.schema().outputs() {
        1 => Ok(()),
        _ => Err("it needs one label that is not multiclass; use dnn, dcn_v2 or mmoe".into()),
    }
}
