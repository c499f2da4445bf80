//! A plugin of models that make the system's behaviour visible in their weights.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use gradhive_torch::tch::{Kind, Tensor, nn};
use gradhive_torch::{
    Batch, Context, Ids, Loss, Model, Outputs, Records, Result, Setup, Table, Zoo,
};

/// Adds 1 to a weight at each step in which its gradient is negative.
const COUNTER: &str = "rmsprop(learning_rate=1,alpha=0,eps=1e-20)";

type Objective = Box<dyn Fn(&mut Context, u64) -> Result<Tensor>>;

/// Maximises the sum of a function of the context and of the epochs that have ended.
struct Maximise {
    objective: Objective,
    epochs_ended: u64,
    fatal_label: f32,
}

fn maximise(
    setup: &mut Setup,
    objective: impl Fn(&mut Context, u64) -> Result<Tensor> + 'static,
) -> Result<Maximise> {
    setup.metrics(&[])?;
    Ok(Maximise { objective: Box::new(objective), epochs_ended: 0, fatal_label: f32::NAN })
}

impl Model for Maximise {
    fn forward(&self, batch: &Batch, cx: &mut Context) -> Result<Outputs> {
        if batch.labels().contains(&self.fatal_label) {
            std::process::abort();
        }
        Ok(Outputs::new().with("objective", (self.objective)(cx, self.epochs_ended)?))
    }

    fn loss(&self, outputs: &Outputs, _: &Batch) -> Result<Loss> {
        Ok(Loss::new(-outputs.get("objective")?.sum(Kind::Float), 1.0))
    }

    fn end_of_epoch(&mut self, epoch: u64) {
        assert_eq!(epoch, self.epochs_ended);
        self.epochs_ended += 1;
    }
}

fn zero_table(name: &str, feature: &str) -> Result<Table> {
    Ok(Table::new(name, 1, [feature]).with_initializer("zeros".parse()?))
}

/// Each record's row counts its visits, and `steps` counts the steps.
fn visits(setup: &mut Setup) -> Result<Maximise> {
    setup.optimizer(COUNTER.parse()?);
    setup.table(zero_table("visits", "row_id")?);
    let steps = setup.vars().zeros("steps", &[8]);
    maximise(setup, move |cx, _| {
        // A look without gradients must not keep the row from getting one.
        gradhive_torch::tch::no_grad(|| cx.embedding("row_id").map(drop))?;
        Ok(cx.embedding("row_id")? + &steps)
    })
}

/// `early` has a gradient in the first epoch only, and the table `idle` never has one.
fn part_time(setup: &mut Setup) -> Result<Maximise> {
    setup.optimizer(COUNTER.parse()?);
    setup.optimizer_for("early", "sgd(learning_rate=1,momentum=0.5)".parse()?);
    setup.table(zero_table("idle", "row_id")?);
    let [early, always] = ["early", "always"].map(|name| setup.vars().zeros(name, &[1]));
    maximise(setup, move |cx, epochs| {
        cx.embedding("row_id").map(drop)?;
        Ok(if epochs == 0 { &early + &always } else { &always * 1.0 })
    })
}

/// A transform gives every record the list 1, 2, 3 or none, and the mean of its rows is maximised.
fn history(setup: &mut Setup) -> Result<Maximise> {
    setup.optimizer("sgd(learning_rate=1)".parse()?);
    setup.table(zero_table("history", "history")?);
    setup.transform(|batch, _| {
        let mut ids = Ids::default();
        batch
            .labels()
            .iter()
            .for_each(|&y| ids.push_list((1..=3 * y as u64).map(|id| (id, id as f32))));
        batch.set_ids("history", ids)
    });
    maximise(setup, |cx, _| Ok(cx.sequence("history")?.mean()))
}

/// One tensor of 48 MB, whose gradient differs from place to place.
fn large(setup: &mut Setup) -> Result<Maximise> {
    setup.optimizer("sgd(learning_rate=1)".parse()?);
    let pattern = Tensor::arange(12_000_000, (Kind::Int64, setup.vars().device()))
        .remainder(1021)
        .to_kind(Kind::Float);
    let weights = setup.vars().var_copy("weights", &pattern);
    maximise(setup, move |_, _| Ok(&weights * &pattern))
}

/// A tensor of 4 MB that never changes, beside a buffer that does and a weight.
fn frozen(setup: &mut Setup) -> Result<Maximise> {
    let values = Vec::from_iter((0..1_000_000).map(|at| at as f32 / 1_000_003.0));
    let table =
        setup.vars().var_copy("backbone", &Tensor::from_slice(&values)).set_requires_grad(false);
    let (calls, weight) =
        (setup.vars().zeros_no_train("calls", &[1]), setup.vars().zeros("weight", &[1]));
    maximise(setup, move |cx, _| {
        let _ = calls.shallow_clone().f_add_scalar_(f64::from(cx.training()))?;
        Ok(&weight * table.narrow(0, 999_000, 9))
    })
}

fn wrong_shape(setup: &mut Setup) -> Result<Maximise> {
    let weights = setup.vars().zeros("weights", &[77, 1]);
    maximise(setup, move |cx, _| Ok(cx.dense().matmul(&weights)))
}

/// The loss is finite, but its gradient is not.
fn infinite_gradient(setup: &mut Setup) -> Result<Maximise> {
    let root = setup.vars().zeros("root", &[1]);
    maximise(setup, move |_, _| Ok(root.sqrt()))
}

/// A linear model of the square roots of the dense values, which gives NaN for a negative one.
struct Roots(Tensor);

fn roots(setup: &mut Setup) -> Result<Roots> {
    Ok(Roots(setup.vars().zeros("weights", &[setup.schema().dense_width() as i64, 1])))
}

impl Model for Roots {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        Ok(Outputs::prediction(cx.dense().sqrt().matmul(&self.0)))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}

/// Clamps its parameter in place from the second epoch.
fn clamping(setup: &mut Setup) -> Result<Maximise> {
    let weight = setup.vars().zeros("weight", &[1]);
    maximise(setup, move |_, epochs| {
        if epochs > 0 {
            let _ = weight.detach().clamp_(-0.001, 0.001);
        }
        Ok(&weight * 1.0)
    })
}

/// A linear layer with the usual loss or the absolute error, and perhaps a sigmoid after it.
struct Line {
    layer: nn::Linear,
    has_sigmoid: bool,
    has_own_loss: bool,
}

fn line(setup: &mut Setup) -> Result<Line> {
    setup.optimizer("adagrad(lr=0.5)".parse()?);
    let (inputs, outputs) = (setup.schema().dense_width() as i64, setup.param("outputs", 1)?);
    Ok(Line {
        layer: nn::linear(setup.vars(), inputs, outputs, Default::default()),
        has_sigmoid: setup.param("sigmoid", false)?,
        has_own_loss: setup.param("own_loss", false)?,
    })
}

impl Model for Line {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let values = cx.dense().apply(&self.layer);
        Ok(Outputs::prediction(if self.has_sigmoid { values.sigmoid() } else { values }))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        if !self.has_own_loss {
            return Loss::for_label(outputs, batch);
        }
        let said = outputs.get("prediction")?.mean_dim(1, false, Kind::Float);
        Loss::per_record(&(said - Tensor::from_slice(batch.labels())).abs(), batch)
    }
}

/// The same, judged by its loss alone.
fn unmeasured(setup: &mut Setup) -> Result<Line> {
    setup.metrics(&[])?;
    line(setup)
}

fn crash(setup: &mut Setup) -> Result<Maximise> {
    maximise(setup, |_, _| std::process::exit(7))
}

/// Aborts on a record whose label is 666.
fn poisoned(setup: &mut Setup) -> Result<Maximise> {
    let weight = setup.vars().zeros("weight", &[1]);
    let model = maximise(setup, move |_, _| Ok(&weight * 1.0))?;
    Ok(Maximise { fatal_label: 666.0, ..model })
}

/// Dies as if out of memory, on its third minibatch.
fn leaky(setup: &mut Setup) -> Result<Maximise> {
    let (weight, minibatches) = (setup.vars().zeros("weight", &[1]), Cell::new(0));
    maximise(setup, move |_, _| {
        if minibatches.replace(minibatches.get() + 1) == 2 {
            rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            )?;
        }
        Ok(&weight * 1.0)
    })
}

fn verbose(setup: &mut Setup) -> Result<Maximise> {
    maximise(setup, |_, _| Err("blah ".repeat(1 << 20).into()))
}

/// As `visits`, but worker 0 makes the file `sign` at its first minibatch, and never finishes it.
fn straggler(setup: &mut Setup) -> Result<Maximise> {
    let (counter, is_slow) =
        (visits(setup)?.objective, std::env::args().any(|arg| arg == "--worker-id=0"));
    let sign: String = setup.param("sign", String::new())?;
    maximise(setup, move |cx, epochs| {
        if is_slow {
            std::fs::write(&sign, "")?;
            loop {
                std::thread::park();
            }
        }
        counter(cx, epochs)
    })
}

/// Sleeps for `read_ms` and `compute_ms` on each minibatch, and worker 1 for `more_ms` besides.
/// Each record makes `new_rows` rows of 2 KB, in every epoch.
fn sleepy(setup: &mut Setup) -> Result<Maximise> {
    let time = |key| setup.param(key, 0).map(Duration::from_millis);
    let [read, compute, more] = ["read_ms", "compute_ms", "more_ms"].map(time);
    let is_slow = std::env::args().any(|arg| arg == "--worker-id=1");
    let (read, compute) = (read?, compute? + more? * is_slow.into());
    let new_rows: u64 = setup.param("new_rows", 0)?;
    setup.table(Table::new("rows", 512, ["new"]));
    setup.transform(move |batch, _| {
        std::thread::sleep(read);
        let (mut ids, start) =
            (Ids::default(), SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64);
        for record in 0..batch.records() as u64 {
            ids.push_list((0..new_rows).map(|row| (start + record * new_rows + row, 1.0)));
        }
        batch.set_ids("new", ids)
    });
    let weight = setup.vars().zeros("weight", &[1]);
    maximise(setup, move |cx, _| {
        std::thread::sleep(compute);
        Ok(cx.sequence("new")?.mean() + &weight)
    })
}

/// One dominant tensor, and 50 rows of 2 KB for each record, whose ids are all multiples of 4.
fn lopsided(setup: &mut Setup) -> Result<Maximise> {
    setup.optimizer("adagrad".parse()?);
    setup.table(Table::new("rows", 255, ["many"]));
    setup.transform(|batch, _| {
        let mut ids = Ids::default();
        for &record in batch.labels() {
            ids.push_list((0..50).map(|n| (4 * (50 * record as u64 + n), 1.0)));
        }
        batch.set_ids("many", ids)
    });
    let [large, small] =
        [("large", 500_000), ("small", 3)].map(|(name, len)| setup.vars().zeros(name, &[len]));
    maximise(setup, move |cx, _| {
        Ok(cx.sequence("many")?.mean().sum(Kind::Float)
            + large.sum(Kind::Float)
            + small.sum(Kind::Float))
    })
}

/// Reads lines of `name=value` pairs.
fn pairs(file: &std::path::Path, records: &mut Records) -> Result<()> {
    for line in std::fs::read_to_string(file)?.lines() {
        let pairs = line.split(' ').map(|pair| pair.split_once('=').expect("a pair has `=`"));
        records.push(&std::collections::BTreeMap::from_iter(pairs))?;
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    Zoo::new()
        .with("visits", visits)
        .with("part_time", part_time)
        .with("history", history)
        .with("large", large)
        .with("frozen", frozen)
        .with("wrong_shape", wrong_shape)
        .with("infinite_gradient", infinite_gradient)
        .with("roots", roots)
        .with("clamping", clamping)
        .with("line", line)
        .with("unmeasured", unmeasured)
        .with("crash", crash)
        .with("poisoned", poisoned)
        .with("leaky", leaky)
        .with("verbose", verbose)
        .with("straggler", straggler)
        .with("sleepy", sleepy)
        .with("lopsided", lopsided)
        .reader("pairs", pairs)
        .main()
}
