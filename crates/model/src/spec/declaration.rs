//! What a model's constructor declares, in any framework, and the spec that it makes.

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Optimizer, Result, Schedule, quoted, unknown_name};

use super::{ModelSpec, TensorSpec};
use crate::metrics::Metric;
use crate::{Schema, Table};

/// A dense tensor of a model.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Variable {
    pub name: String,
    /// Its other names, if it is tied.
    pub aliases: Vec<String>,
    pub shape: Vec<usize>,
    pub learns: bool,
}

/// A model's defaults so far. The framework keeps the code of its losses and metrics, by name.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Declaration {
    pub tables: Vec<Table>,
    pub optimizer: Option<Optimizer>,
    /// Each with the path of the variables that it is for.
    pub groups: Vec<(String, Optimizer)>,
    pub schedule: Schedule,
    schema: Schema,
    losses: Vec<String>,
    own_metrics: Vec<Metric>,
    usual_metrics: Option<Vec<Metric>>,
    metric_sets: Vec<(String, Vec<Metric>)>,
}

impl Declaration {
    /// Nothing yet.
    pub fn new(schema: &Schema) -> Self {
        Self {
            tables: Vec::new(),
            optimizer: None,
            groups: Vec::new(),
            schedule: Schedule::default(),
            schema: schema.clone(),
            losses: vec![Metric::LOSS.to_owned()],
            own_metrics: Vec::new(),
            usual_metrics: None,
            metric_sets: Vec::new(),
        }
    }

    /// Offers a loss to `--loss`.
    pub fn add_loss(&mut self, name: &str) -> Result<()> {
        if self.losses.iter().any(|known| known == name) {
            return Err(taken("loss", name));
        }
        self.losses.push(name.to_owned());
        Ok(())
    }

    /// Adds a metric that the plugin computes.
    pub fn add_metric(&mut self, name: &str, rises: bool) -> Result<()> {
        let is_plain = |c: char| c.is_alphanumeric() || "_-@/".contains(c);
        if !(1..=60).contains(&name.len()) || !name.chars().all(is_plain) {
            return Err(Error::input(format!(
                "the metric {} needs a name of 1 to 60 letters, digits, `_`, `-`, `@` and `/`",
                quoted(name)
            )));
        }
        let bare = name.rsplit('/').next().unwrap_or(name);
        // These have several definitions, so a model may give its own, which then replaces gradhive's.
        let is_open = |metric: &Metric| *metric == Metric::Calibration || metric.ranks_catalogue();
        let is_reserved = bare.parse().is_ok_and(|metric| !is_open(&metric));
        let is_repeat = self.own_metrics.iter().any(|metric| metric.to_string() == name);
        if name == Metric::LOSS || is_reserved || is_repeat {
            return Err(taken("metric", name));
        }
        self.own_metrics.push(Metric::Own { name: name.to_owned(), rises });
        Ok(())
    }

    /// Names the metrics of a set for `--eval-metrics-fn`, or else those of a job that picks none.
    pub fn choose_metrics(&mut self, set: Option<&str>, names: &[impl AsRef<str>]) -> Result<()> {
        let metrics = names.iter().map(|name| self.metric(name.as_ref())).collect::<Result<_>>()?;
        match set {
            None => self.usual_metrics = Some(metrics),
            Some(set) if self.metric_sets.iter().any(|(known, _)| known == set) => {
                return Err(taken("metric set", set));
            }
            Some(set) => self.metric_sets.push((set.to_owned(), metrics)),
        }
        Ok(())
    }

    /// The spec, with the metrics that `settings` pick. `variables` are sorted by name.
    pub fn finish(&self, variables: Vec<Variable>, settings: &Settings) -> Result<ModelSpec> {
        if let Some(name) = settings.loss.as_ref().filter(|name| !self.losses.contains(name)) {
            return Err(unknown_name("loss", name, &self.losses).within("--loss"));
        }
        let is_under = |variable: &Variable, path: &str| {
            let mut rests = variable.aliases.iter().chain([&variable.name]);
            rests.any(|name| {
                name.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            })
        };
        for (path, _) in &self.groups {
            if !variables.iter().any(|variable| is_under(variable, path)) {
                let path = quoted(path);
                return Err(Error::input(format!("optimizer_for: no variable is under {path}")));
            }
        }
        let usual = self.optimizer.clone().unwrap_or_else(|| parsed("adam"));
        let tensor = |variable: Variable| {
            let group = self.groups.iter().rfind(|(path, _)| is_under(&variable, path));
            let optimizer = group.map_or(&usual, |(_, optimizer)| optimizer);
            let Variable { name, aliases, shape, learns } = variable;
            TensorSpec { name, aliases, shape, optimizer: learns.then(|| optimizer.clone()) }
        };
        let mut tables = self.tables.clone();
        for table in &mut tables {
            let for_arrivals = self.optimizer_for_arrivals(&table.name, settings);
            table.optimizer.get_or_insert(for_arrivals.unwrap_or_else(|| usual.clone()));
        }
        Ok(ModelSpec {
            tensors: variables.into_iter().map(tensor).collect(),
            tables,
            schedule: self.schedule.clone(),
            metrics: self.picked_metrics(settings)?,
            standard_units: false,
        })
    }

    /// Where ids come and go, a row has few steps to be learnt in, and Adagrad's first steps on a row are
    /// its largest. A rate that the job gives is meant for the usual optimizer, so that is then kept.
    fn optimizer_for_arrivals(&self, table: &str, settings: &Settings) -> Option<Optimizer> {
        let own_rate = settings.tables.get(table).and_then(|own| own.learning_rate);
        let is_open = self.optimizer.is_none() && own_rate.or(settings.learning_rate).is_none();
        let has_arrivals = self.schema.sparse.iter().any(|feature| feature.has_arrivals);
        (is_open && has_arrivals).then(|| parsed("adagrad(lr=0.03)"))
    }

    fn picked_metrics(&self, settings: &Settings) -> Result<Vec<Metric>> {
        let mut picked = match &settings.eval_metrics_fn {
            Some(name) => {
                let found = self.metric_sets.iter().find(|(known, _)| known == name);
                let known = self.metric_sets.iter().map(|(known, _)| known);
                let unknown = || unknown_name("set", name, known).within("--eval-metrics-fn");
                found.ok_or_else(unknown)?.1.clone()
            }
            None if settings.metrics.0.is_empty() => {
                self.usual_metrics.clone().unwrap_or_else(|| {
                    [Metric::defaults(&self.schema), self.own_metrics.clone()].concat()
                })
            }
            None => Vec::new(),
        };
        for name in &settings.metrics.0 {
            picked.push(self.metric(name).map_err(|error| error.within("--metrics"))?);
        }
        // They are slow, so no job reports them all, and to monitor one is to ask for it.
        if let Some(name) = &settings.monitor
            && name.parse().is_ok_and(|metric: Metric| metric.ranks_catalogue())
            && picked.iter().all(|metric| metric.to_string() != *name)
        {
            picked.push(self.metric(name).map_err(|error| error.within("--monitor"))?);
        }
        Ok(picked)
    }

    fn metric(&self, name: &str) -> Result<Metric> {
        match self.own_metrics.iter().find(|metric| metric.to_string() == name) {
            Some(own) => Ok(own.clone()),
            None if name.parse::<Metric>().is_ok() => Metric::named(name, &self.schema),
            None => {
                let known = Metric::built_in(10).into_iter().chain(self.own_metrics.clone());
                Err(unknown_name("metric", name, known.map(|metric| metric.to_string())))
            }
        }
    }
}

fn parsed(optimizer: &str) -> Optimizer {
    optimizer.parse().expect("it is an optimizer")
}

fn taken(what: &str, name: &str) -> Error {
    Error::input(format!("there is a {what} called {} already; choose another name", quoted(name)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Label, LabelKind};

    #[test]
    fn the_job_picks_among_built_in_and_own_metrics() {
        let schema = Schema::new(vec![], vec![], Label::new("y", LabelKind::Regression, vec![]));
        let mut declared = Declaration::new(&schema);
        declared.add_metric("bias", false).unwrap();
        declared.choose_metrics(Some("brief"), &["bias"]).unwrap();
        let picked = |set: Option<&str>, names: &str| {
            let (eval_metrics_fn, metrics) = (set.map(Into::into), names.parse().unwrap());
            let settings = Settings { eval_metrics_fn, metrics, ..Settings::default() };
            match declared.finish(vec![], &settings) {
                Ok(spec) => Vec::from_iter(spec.metrics.iter().map(Metric::to_string)).join(","),
                Err(error) => error.message,
            }
        };
        assert_eq!(picked(None, ""), "rmse,mae,bias");
        assert_eq!(picked(None, "bias,mae"), "bias,mae");
        assert_eq!(picked(Some("brief"), "mae"), "bias,mae");
        assert!(picked(None, "bais").ends_with("did you mean `bias`?"));
        assert!(picked(Some("all"), "").ends_with("choose from `brief`"));
        for name in ["auc", "y/mae", "loss", "bias", "a,b", ""] {
            assert!(declared.add_metric(name, true).is_err(), "{name}");
        }
    }
}
