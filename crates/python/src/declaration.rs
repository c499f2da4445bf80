//! What `gradhive.Setup` declares.

use std::str::FromStr;

use gradhive_core::settings::Settings;
use gradhive_model::Table;
use gradhive_model::engine::ModelRequest;
use gradhive_model::spec::{self, ModelSpec, Variable};
use pyo3::prelude::*;

use crate::errors::raised;

#[pyclass]
pub(crate) struct Declaration {
    declared: spec::Declaration,
    settings: Settings,
    /// Once it is finished.
    pub spec: Option<ModelSpec>,
}

impl Declaration {
    pub(crate) fn new(ModelRequest { settings, schema }: ModelRequest) -> Self {
        Self { declared: spec::Declaration::new(schema), settings: settings.clone(), spec: None }
    }
}

fn parsed<T: FromStr<Err = gradhive_core::Error>>(text: &str) -> PyResult<T> {
    text.parse().map_err(raised)
}

/// Where each variable starts in the flat vector, its length, and the own metrics that the job picked.
type Layout = (Vec<usize>, usize, Vec<String>);

#[pymethods]
impl Declaration {
    fn table(
        &mut self,
        name: &str,
        width: usize,
        features: Vec<String>,
        initializer: Option<&str>,
        optimizer: Option<&str>,
        frozen: bool,
    ) -> PyResult<()> {
        let mut table = Table::new(name, width, features);
        table.is_frozen = frozen;
        table.initializer = initializer.map_or(Ok(table.initializer), parsed)?;
        table.optimizer = optimizer.map(parsed).transpose()?;
        self.declared.tables.push(table);
        Ok(())
    }

    fn optimizer(&mut self, path: Option<String>, optimizer: &str) -> PyResult<()> {
        match path {
            Some(path) => self.declared.groups.push((path, parsed(optimizer)?)),
            None => self.declared.optimizer = Some(parsed(optimizer)?),
        }
        Ok(())
    }

    fn schedule(&mut self, schedule: &str) -> PyResult<()> {
        self.declared.schedule = parsed(schedule)?;
        Ok(())
    }

    fn add_loss(&mut self, name: &str) -> PyResult<()> {
        self.declared.add_loss(name).map_err(raised)
    }

    fn add_metric(&mut self, name: &str, rises: bool) -> PyResult<()> {
        self.declared.add_metric(name, rises).map_err(raised)
    }

    fn choose_metrics(&mut self, set: Option<&str>, names: Vec<String>) -> PyResult<()> {
        self.declared.choose_metrics(set, &names).map_err(raised)
    }

    /// Each variable is its names, its shape, and whether it learns.
    fn finish(&mut self, variables: Vec<(Vec<String>, Vec<usize>, bool)>) -> PyResult<Layout> {
        let variables =
            variables.into_iter().map(|(mut aliases, shape, learns): (Vec<_>, _, _)| Variable {
                name: aliases.remove(0),
                aliases,
                shape,
                learns,
            });
        let spec = self.declared.finish(variables.collect(), &self.settings).map_err(raised)?;
        let spec = self.spec.insert(spec);
        let own = spec.metrics.iter().filter(|metric| metric.is_own()).map(ToString::to_string);
        let starts = spec.tensor_ranges().into_iter().map(|range| range.start);
        Ok((starts.collect(), spec.dense_len(), own.collect()))
    }
}
