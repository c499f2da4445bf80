//! A metric of a model's own.

use tch::{Kind, Tensor};

use crate::{Batch, Loss, Outputs, Result};

type Sums = Box<dyn Fn(&Outputs, &Batch) -> Result<Vec<f64>>>;
type Value = Box<dyn Fn(&[f64]) -> f64>;

/// A metric whose state is sums, so that it is right however the data is shared among workers.
/// Declare it with [`Setup::metric`](crate::Setup::metric).
///
/// ```no_run
/// use gradhive_torch::Metric;
/// use gradhive_torch::tch::Tensor;
///
/// let f1 = Metric::new(
///     "f1",
///     |outputs, batch| {
///         let said = outputs.get("prediction")?.view(-1).gt(0.0);
///         let truth = gradhive_torch::on_device(batch.labels(), said.device()).gt(0.5);
///         let counts = [said.logical_and(&truth), said, truth].map(|each| each.count_nonzero(None));
///         Ok(Tensor::stack(&counts, 0))
///     },
///     |sums| 2.0 * sums[0] / (sums[1] + sums[2]),
/// );
/// ```
pub struct Metric {
    pub(crate) name: String,
    pub(crate) rises: bool,
    pub(crate) sums: Sums,
    pub(crate) value: Value,
}

impl Metric {
    /// `sums` gives up to 65,536 numbers for a minibatch. They are added over all the validation
    /// data, a shorter list as if it ended in zeros, and `value` makes the metric of the totals.
    /// If that is not finite, the metric is left out.
    pub fn new(
        name: &str,
        sums: impl Fn(&Outputs, &Batch) -> Result<Tensor> + 'static,
        value: impl Fn(&[f64]) -> f64 + 'static,
    ) -> Self {
        let sums: Sums = Box::new(move |outputs, batch| {
            Ok(sums(outputs, batch)?.to_kind(Kind::Double).reshape(-1).try_into()?)
        });
        Self { name: name.to_owned(), rises: true, sums, value: Box::new(value) }
    }

    /// The mean of a number for each record, weighted by the job's sample weights.
    pub fn mean(name: &str, each: impl Fn(&Outputs, &Batch) -> Result<Tensor> + 'static) -> Self {
        let sums = move |outputs: &Outputs, batch: &Batch| {
            let mean = Loss::per_record(&each(outputs, batch)?, batch)?;
            let found = mean.valuer()(f64::try_from(&mean.mean)?);
            Ok(Tensor::from_slice(&[found.mean * found.denominator, found.denominator]))
        };
        Self::new(name, sums, |sums| sums[0] / sums[1])
    }

    /// Says that the best model is the one with the lowest value.
    #[must_use]
    pub fn lower_is_better(self) -> Self {
        Self { rises: false, ..self }
    }
}
