//! Models of any size, which note the time of each minibatch.

use std::fs::File;
use std::io::Write;
use std::time::SystemTime;

use gradhive_torch::tch::{Kind, Tensor, nn};
use gradhive_torch::{Batch, Context, Ids, Loss, Model, Outputs, Result, Setup, Table, Zoo};

/// Minimises the mean of its one output.
struct Clocked {
    clock: File,
    /// Dense layers, if any, in place of the table.
    layers: Vec<nn::Linear>,
}

/// Of a layer, which then has 25 MB.
const WIDTH: i64 = 2500;

impl Clocked {
    fn new(setup: &mut Setup) -> Result<Self> {
        let (clock, each): (String, u64) =
            (setup.param("clock", String::new())?, setup.param("ids", 1)?);
        setup.metrics(&[])?;
        let count: u32 = setup.param("layers", 0)?;
        let layer = |number| nn::linear(&setup.vars() / number, WIDTH, WIDTH, Default::default());
        let layers: Vec<_> = (0..count).map(layer).collect();
        if layers.is_empty() {
            add_table(setup, each)?;
        } else {
            setup.optimizer("sgd".parse()?);
        }
        Ok(Self { clock: File::options().create(true).append(true).open(clock)?, layers })
    }
}

/// Record number n, which is its label, has `each` rows of its own, of width 16 under Adagrad. If the
/// table is to have only so many `rows`, the ids begin again after those.
fn add_table(setup: &mut Setup, each: u64) -> Result<()> {
    setup.optimizer("adagrad".parse()?);
    let rows: u64 = setup.param("rows", i64::MAX as u64)?;
    setup.table(Table::new("rows", 16, ["own"]));
    setup.transform(move |batch, _| {
        let mut ids = Ids::default();
        for &record in batch.labels() {
            ids.push_list((0..each).map(|n| ((each * record as u64 + n) % rows, 1.0)));
        }
        batch.set_ids("own", ids)
    });
    Ok(())
}

impl Model for Clocked {
    fn forward(&self, batch: &Batch, cx: &mut Context) -> Result<Outputs> {
        (&self.clock).write_all(&SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64().to_le_bytes())?;
        let output = if self.layers.is_empty() {
            cx.sequence("own")?.mean()
        } else {
            let ones = Tensor::ones([batch.records() as i64, WIDTH], (Kind::Float, cx.device()));
            self.layers.iter().fold(ones, |x, layer| x.apply(layer).tanh())
        };
        Ok(Outputs::new().with("mean", output))
    }

    fn loss(&self, outputs: &Outputs, _: &Batch) -> Result<Loss> {
        Ok(Loss::new(outputs.get("mean")?.mean(Kind::Float), 1.0))
    }
}

fn main() -> std::process::ExitCode {
    Zoo::new().with("clocked", Clocked::new).main()
}
