//! What a model's constructor reads and declares.

use std::sync::Arc;

use gradhive_core::{Params, quoted};
use gradhive_model::internal::{Metric, ModelSpec, TensorSpec, Transform};
use serde::de::DeserializeOwned;
use tch::{Kind, Tensor, nn};

use crate::{Batch, Optimizer, Result, Schedule, Schema, Table};

/// Given to a model's constructor. What it declares are defaults: the job's flags beat them.
pub struct Setup<'a> {
    schema: &'a Schema,
    store: &'a nn::VarStore,
    pub(crate) params: Params,
    tables: Vec<Table>,
    optimizer: Optimizer,
    groups: Vec<(String, Optimizer)>,
    schedule: Schedule,
    metrics: Vec<Metric>,
    pub(crate) transform: Option<Transform>,
}

/// What a transform knows beside its batch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TransformContext {
    /// For any random draws: the same whichever worker reads the minibatch.
    pub seed: u64,
    /// False in evaluation.
    pub training: bool,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(schema: &'a Schema, store: &'a nn::VarStore, params: Params) -> Self {
        Self {
            schema,
            store,
            params,
            tables: Vec::new(),
            optimizer: "adam".parse().expect("adam is an optimizer"),
            groups: Vec::new(),
            schedule: Schedule::default(),
            metrics: Metric::defaults(schema),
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
        self.tables.push(table);
    }

    /// Sets the optimizer of every parameter and table that has none of its own. The default is Adam.
    pub fn optimizer(&mut self, optimizer: Optimizer) {
        self.optimizer = optimizer;
    }

    /// Sets the optimizer of the parameter called `path`, or of those under it (`path.…`).
    /// Where several calls match, the last wins.
    pub fn optimizer_for(&mut self, path: &str, optimizer: Optimizer) {
        self.groups.push((path.to_owned(), optimizer));
    }

    /// Sets the learning-rate schedule. The default is constant.
    pub fn schedule(&mut self, schedule: Schedule) {
        self.schedule = schedule;
    }

    /// Sets the metrics, by their names in `--metrics`. The default suits the label. With none, the
    /// model needs no [`prediction`](crate::Outputs::prediction), and is judged by its loss.
    pub fn metrics(&mut self, names: &[&str]) -> Result<()> {
        let named = names.iter().map(|name| Metric::named(name, self.schema));
        self.metrics = named.collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Sets a function that changes each batch before its rows are pulled, to add crosses or
    /// sampled negatives with [`Batch::set_ids`]. It runs on the thread that reads data.
    pub fn transform(
        &mut self,
        transform: impl Fn(&mut Batch, TransformContext) -> Result<()> + Send + Sync + 'static,
    ) {
        self.transform = Some(Arc::new(move |batch, seed, training| {
            transform(batch, TransformContext { seed, training })
        }));
    }

    /// The declaration, and the variables in its order: by name.
    pub(crate) fn finish(self) -> Result<(ModelSpec, Vec<Tensor>)> {
        let mut variables: Vec<(String, Tensor)> = self.store.variables().into_iter().collect();
        variables.sort_by(|(a, _), (b, _)| a.cmp(b));
        let is_under = |name: &str, path: &str| {
            name.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        for (path, _) in &self.groups {
            if !variables.iter().any(|(name, _)| is_under(name, path)) {
                return Err(format!("optimizer_for: no variable is under {}", quoted(path)).into());
            }
        }
        let mut tensors = Vec::new();
        for (name, tensor) in &variables {
            if tensor.kind() != Kind::Float {
                return Err(
                    format!("{} is {:?}; make it Float", quoted(name), tensor.kind()).into()
                );
            }
            let group = self.groups.iter().rfind(|(path, _)| is_under(name, path));
            let optimizer = group.map_or(&self.optimizer, |(_, optimizer)| optimizer);
            tensors.push(TensorSpec {
                name: name.clone(),
                shape: tensor.size().into_iter().map(|size| size as usize).collect(),
                optimizer: tensor.requires_grad().then(|| optimizer.clone()),
            });
        }
        let mut tables = self.tables;
        for table in &mut tables {
            table.optimizer.get_or_insert_with(|| self.optimizer.clone());
        }
        let spec = ModelSpec { tensors, tables, schedule: self.schedule, metrics: self.metrics };
        Ok((spec, variables.into_iter().map(|(_, tensor)| tensor).collect()))
    }
}
