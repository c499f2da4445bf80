//! Wide & Deep (Cheng et al., 2016): a linear model over ids and their crosses, plus an MLP over
//! embeddings and dense values.

use gradhive_torch::tch::Tensor;
use gradhive_torch::{Batch, Context, Ids, Loss, Model, Outputs, Result, Setup, Table, cross_id};

use crate::layers::{Mlp, sum_fields};

pub struct WideDeep {
    mlp: Mlp,
}

impl WideDeep {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let (schema, dim): (_, usize) = (setup.schema(), setup.param("dim", 8)?);
        let crosses: Vec<[String; 2]> = setup.param("crosses", Vec::new())?;
        if let Some(name) =
            crosses.iter().flatten().find(|name| !schema.sparse_names().contains(name))
        {
            return Err(format!(
                "unknown sparse feature `{name}` in `crosses`; add it to --sparse-features"
            )
            .into());
        }
        let wide =
            schema.sparse_names().into_iter().chain(crosses.iter().map(|pair| pair.join(" × ")));
        setup.table(Table::new("wide", schema.outputs(), wide).with_initializer("zeros".parse()?));
        setup.table(Table::new("deep", dim, schema.sparse_names()));
        setup.transform(move |batch, _| {
            crosses
                .iter()
                .try_for_each(|pair| batch.set_ids(&pair.join(" × "), cross(batch, pair)?))
        });
        setup.optimizer("adam(learning_rate=2e-3)".parse()?);
        Ok(Self {
            mlp: Mlp::new(setup, schema.sparse.len() * dim + schema.dense_width(), &[64, 32])?,
        })
    }
}

/// Every pair of one id from each feature.
fn cross(batch: &Batch, [first, second]: &[String; 2]) -> Result<Ids> {
    let (first, second, mut crossed) = (batch.ids(first)?, batch.ids(second)?, Ids::default());
    for record in 0..batch.records() {
        let with = |&a: &u64| second.of(record).iter().map(move |&b| (cross_id(a, b), 1.0));
        crossed.push_list(first.of(record).iter().flat_map(with));
    }
    Ok(crossed)
}

impl Model for WideDeep {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let deep = Tensor::cat(&[cx.table("deep")?.flatten(1, 2), cx.dense()], 1);
        Ok(Outputs::prediction(
            deep.apply_t(&self.mlp, cx.training()) + sum_fields(&cx.table("wide")?),
        ))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
