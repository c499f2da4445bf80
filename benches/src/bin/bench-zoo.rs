//! A model that fills a table of any size, and notes the time of each minibatch.

use std::fs::File;
use std::io::Write;
use std::time::SystemTime;

use gradhive_torch::tch::Kind;
use gradhive_torch::{Batch, Context, Ids, Loss, Model, Outputs, Result, Setup, Table, Zoo};

/// Record number n, which is its label, has `ids` rows of its own, of width 16 under Adagrad.
struct Clocked {
    clock: File,
}

impl Clocked {
    fn new(setup: &mut Setup) -> Result<Self> {
        let (each, clock): (u64, String) =
            (setup.param("ids", 1)?, setup.param("clock", String::new())?);
        setup.metrics(&[])?;
        setup.optimizer("adagrad".parse()?);
        setup.table(Table::new("rows", 16, ["own"]));
        setup.transform(move |batch, _| {
            let mut ids = Ids::default();
            batch.labels().iter().for_each(|&record| {
                ids.push_list((0..each).map(|n| (each * record as u64 + n, 1.0)))
            });
            batch.set_ids("own", ids)
        });
        Ok(Self { clock: File::options().create(true).append(true).open(clock)? })
    }
}

impl Model for Clocked {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        (&self.clock).write_all(&SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64().to_le_bytes())?;
        Ok(Outputs::new().with("mean", cx.sequence("own")?.mean()))
    }

    fn loss(&self, outputs: &Outputs, _: &Batch) -> Result<Loss> {
        Ok(Loss::new(outputs.get("mean")?.mean(Kind::Float), 1.0))
    }
}

fn main() -> std::process::ExitCode {
    Zoo::new().with("clocked", Clocked::new).main()
}
