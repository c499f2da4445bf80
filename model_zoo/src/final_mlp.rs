//! FinalMLP (Mao et al., 2023): two MLPs, each on the inputs times a gate of its own. Their outputs
//! are cut into heads and joined as `b + u·x + v·y + Σ x[h]ᵀ W[h] y[h]`.

use gradhive_torch::tch::{Kind, Tensor, nn};
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{
    Fields, Hidden, Selection, features, glorot, linear, require_one_output, size, sizes,
};

/// What a gate looks at.
enum Cue {
    Features(Selection),
    Learnt(Tensor),
}

struct Stream {
    cue: Cue,
    gate: nn::Sequential,
    mlp: Hidden,
    output: nn::Linear,
}

impl Stream {
    fn new(
        setup: &mut Setup,
        fields: Fields,
        number: u8,
        default_hidden: &[usize],
    ) -> Result<Self> {
        let path = setup.vars() / "stream" / number;
        let names = features(setup, &format!("context{number}"))?;
        let (cue, mut inputs) = match Selection::named(setup.schema(), &names, fields.dim) {
            Selection { width: 0, .. } => {
                (Cue::Learnt(path.zeros("cue", &[1, fields.dim as i64])), fields.dim)
            }
            selection @ Selection { width, .. } => (Cue::Features(selection), width),
        };
        let mut gate = nn::seq();
        for (index, width) in sizes(setup, "gate_hidden", &[64])?.into_iter().enumerate() {
            gate = gate.add(linear(&path / "gate" / index, inputs, width)).add_fn(Tensor::relu);
            inputs = width;
        }
        let gate = gate.add(linear(&path / "gate" / "output", inputs, fields.width()));
        let widths = sizes(setup, &format!("hidden{number}"), default_hidden)?;
        let mlp = Hidden::new(setup, &(&path / "mlp"), fields.width(), &widths)?;
        Ok(Self { cue, gate, output: linear(path / "output", mlp.outputs, 1), mlp })
    }

    fn forward(&self, inputs: &Tensor, cx: &mut Context) -> Result<Tensor> {
        let gate = match &self.cue {
            Cue::Features(selection) => selection.take(cx)?.apply(&self.gate),
            Cue::Learnt(cue) => cue.apply(&self.gate),
        };
        Ok((inputs * (gate.sigmoid() * 2.0)).apply_t(&self.mlp, cx.training()))
    }
}

pub struct FinalMlp {
    fields: Fields,
    streams: [Stream; 2],
    /// `[heads, first width / heads, second width / heads]`.
    bilinear: Tensor,
}

impl FinalMlp {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        require_one_output(setup)?;
        let (fields, heads) = (Fields::new(setup, 1, 0)?, size(setup, "heads", 4)?);
        let streams =
            [Stream::new(setup, fields, 1, &[256, 128])?, Stream::new(setup, fields, 2, &[128])?];
        let [x, y] = streams.each_ref().map(|stream| stream.mlp.outputs);
        if x % heads != 0 || y % heads != 0 {
            return Err(format!(
                "--model-params: `heads` must divide the last widths, {x} and {y}"
            )
            .into());
        }
        let shape = [heads, x / heads, y / heads].map(|size| size as i64);
        let bilinear = setup.vars().var("bilinear", &shape, glorot(x * y / heads, 1));
        Ok(Self { fields, streams, bilinear })
    }
}

impl Model for FinalMlp {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let (inputs, [first, second]) = (self.fields.flat(cx)?, &self.streams);
        let (x, y) = (first.forward(&inputs, cx)?, second.forward(&inputs, cx)?);
        let by_head =
            |all: &Tensor| all.unflatten(1, [self.bilinear.size()[0], -1]).transpose(0, 1);
        let products = by_head(&x).bmm(&self.bilinear) * by_head(&y);
        let joint = products.sum_dim_intlist(&[0, 2][..], false, Kind::Float).unsqueeze(1);
        Ok(Outputs::prediction(joint + x.apply(&first.output) + y.apply(&second.output)))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
