//! What a model's constructor reads and declares.

use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::{Params, quoted};
use gradhive_model::engine::Transform;
use gradhive_model::spec::{Declaration, ModelSpec, Variable};
use serde::de::DeserializeOwned;
use tch::{Kind, Tensor, nn};

use crate::{Batch, Loss, Metric, Optimizer, Outputs, Result, Schedule, Schema, Table};

type LossFunction = Box<dyn Fn(&Outputs, &Batch) -> Result<Loss>>;

/// The code that a model declared, as far as the job picked it.
pub(crate) struct Hooks {
    pub transform: Option<Transform>,
    /// Stands in for [`Model::loss`](crate::Model::loss).
    pub loss: Option<LossFunction>,
    pub metrics: Vec<Metric>,
}

/// Given to a model's constructor. What it declares are defaults: the job's flags beat them.
pub struct Setup<'a> {
    schema: &'a Schema,
    store: &'a nn::VarStore,
    params: Params,
    declared: Declaration,
    transform: Option<Transform>,
    losses: Vec<(String, LossFunction)>,
    metrics: Vec<Metric>,
}

/// What a transform knows beside its batch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TransformContext {
    /// For any random draws: the same whichever worker reads the minibatch.
    pub seed: u64,
    /// False in evaluation.
    pub training: bool,
    /// The minibatch's, from 0. It is 0 in evaluation.
    pub epoch: u64,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(schema: &'a Schema, store: &'a nn::VarStore, params: Params) -> Self {
        Self {
            schema,
            store,
            params,
            declared: Declaration::new(schema),
            losses: Vec::new(),
            metrics: Vec::new(),
            transform: None,
        }
    }

    /// The job's features and label.
    pub fn schema(&self) -> &'a Schema {
        self.schema
    }

    /// Where to make float32 variables. Trainable ones are parameters. The others are buffers,
    /// such as BatchNorm's statistics: `forward` changes them in place, and the servers keep them.
    pub fn vars(&self) -> nn::Path<'a> {
        self.store.root()
    }

    /// The value of `key` in `--model-params`, or `default`. A key that no call reads is an error.
    pub fn param<T: DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T> {
        Ok(self.params.get(key, default).map_err(|e| e.within("--model-params"))?)
    }

    /// Declares an embedding table.
    pub fn table(&mut self, table: Table) {
        self.declared.tables.push(table);
    }

    /// Sets the optimizer of every parameter and table that has none of its own. The default is Adam.
    pub fn optimizer(&mut self, optimizer: Optimizer) {
        self.declared.optimizer = Some(optimizer);
    }

    /// Sets the optimizer of the parameter called `path`, or of those under it (`path.…`).
    /// Where several calls match, the last wins.
    pub fn optimizer_for(&mut self, path: &str, optimizer: Optimizer) {
        self.declared.groups.push((path.to_owned(), optimizer));
    }

    /// Sets the learning-rate schedule. The default is constant.
    pub fn schedule(&mut self, schedule: Schedule) {
        self.declared.schedule = schedule;
    }

    /// Sets the metrics, by their names in `--metrics`. The default suits the label. With none, the
    /// model needs no [`prediction`](crate::Outputs::prediction), and is judged by its loss.
    pub fn metrics(&mut self, names: &[&str]) -> Result<()> {
        Ok(self.declared.choose_metrics(None, names)?)
    }

    /// Adds a metric of the model's own. It is reported unless a list that lacks it is chosen.
    pub fn metric(&mut self, metric: Metric) -> Result<()> {
        self.declared.add_metric(&metric.name, metric.rises)?;
        self.metrics.push(metric);
        Ok(())
    }

    /// Names a list of metrics, built in or already added, for `--eval-metrics-fn`.
    pub fn metric_set(&mut self, name: &str, metrics: &[&str]) -> Result<()> {
        Ok(self.declared.choose_metrics(Some(name), metrics)?)
    }

    /// Names a loss that `--loss` may pick in place of [`Model::loss`](crate::Model::loss).
    ///
    /// ```no_run
    /// # use gradhive_torch::{Loss, Result, Setup, tch::Tensor};
    /// # fn declare(setup: &mut Setup) -> Result<()> {
    /// setup.loss("absolute", |outputs, batch| {
    ///     let said = outputs.get("prediction")?.view(-1);
    ///     let truth = gradhive_torch::on_device(batch.labels(), said.device());
    ///     Loss::per_record(&(said - truth).abs(), batch)
    /// })
    /// # }
    /// ```
    pub fn loss(
        &mut self,
        name: &str,
        loss: impl Fn(&Outputs, &Batch) -> Result<Loss> + 'static,
    ) -> Result<()> {
        self.declared.add_loss(name)?;
        self.losses.push((name.to_owned(), Box::new(loss)));
        Ok(())
    }

    /// Sets a function that changes each batch before its rows are pulled, to add crosses or
    /// sampled negatives with [`Batch::set_ids`]. It runs on the thread that reads data.
    ///
    /// ```no_run
    /// # use gradhive_torch::{Setup, Table, cross_id};
    /// # fn declare(setup: &mut Setup) {
    /// setup.table(Table::new("pairs", 1, ["pair"]));
    /// setup.transform(|batch, _| {
    ///     let (users, items) = (batch.ids("user_id")?, batch.ids("item_id")?);
    ///     let pairs = (0..batch.records()).map(|at| cross_id(users.of(at)[0], items.of(at)[0]));
    ///     batch.set_ids("pair", pairs.collect())
    /// });
    /// # }
    /// ```
    pub fn transform(
        &mut self,
        transform: impl Fn(&mut Batch, TransformContext) -> Result<()> + Send + Sync + 'static,
    ) {
        self.transform = Some(Arc::new(move |batch, seed, epoch| {
            let (training, epoch) = (epoch.is_some(), epoch.unwrap_or(0));
            transform(batch, TransformContext { seed, training, epoch })
        }));
    }

    /// The declaration, the variables in its order, and the rest of the model's code.
    pub(crate) fn finish(self, settings: &Settings) -> Result<(ModelSpec, Vec<Tensor>, Hooks)> {
        self.params.finish().map_err(|error| error.within("model_params"))?;
        let mut named: Vec<(String, Tensor)> = self.store.variables().into_iter().collect();
        named.sort_by(|(a, _), (b, _)| a.cmp(b));
        let (mut variables, mut tensors) = (Vec::new(), Vec::new());
        for (name, tensor) in named {
            if tensor.kind() != Kind::Float {
                return Err(
                    format!("{} is {:?}; make it Float", quoted(&name), tensor.kind()).into()
                );
            }
            let shape = tensor.size().into_iter().map(|size| size as usize).collect();
            variables.push(Variable {
                name,
                aliases: vec![],
                shape,
                learns: tensor.requires_grad(),
            });
            tensors.push(tensor);
        }
        let spec = self.declared.finish(variables, settings)?;
        let picked = self.losses.into_iter().find(|(name, _)| Some(name) == settings.loss.as_ref());
        let loss = picked.map(|(_, loss)| loss);
        Ok((spec, tensors, Hooks { transform: self.transform, loss, metrics: self.metrics }))
    }
}
