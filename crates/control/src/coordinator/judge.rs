//! What evaluations decide: the best model, the rate on a plateau, and when to stop early.

use std::collections::BTreeMap;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Plateau, Result, unknown_name};
use gradhive_model::Schema;
use gradhive_model::metrics::{Metric, MetricState};
use gradhive_model::spec::ModelSpec;
use gradhive_storage::{Decisions, Evaluation};

/// Joins the results of an evaluation's tasks in minibatch order, whatever order they end in,
/// so that the sums are the same on any number of workers.
#[derive(Debug, Default)]
pub(crate) struct Scores {
    merged: MetricState,
    merged_until: u64,
    /// By first minibatch, each with its end.
    early: BTreeMap<u64, (u64, MetricState)>,
}

impl Scores {
    pub(crate) fn add(&mut self, minibatches: std::ops::Range<u64>, state: MetricState) {
        self.early.insert(minibatches.start, (minibatches.end, state));
        while let Some((end, state)) = self.early.remove(&self.merged_until) {
            self.merged.merge(&state);
            self.merged_until = end;
        }
    }

    pub(crate) fn into_merged(self) -> MetricState {
        self.merged
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub best: bool,
    pub lowered_rate: bool,
}

/// The rules by which evaluations are judged. What they have decided is in [`Decisions`], which checkpoints keep.
#[derive(Debug)]
pub(crate) struct Judge {
    /// Absent for the model's own loss.
    monitor: Option<(String, Metric)>,
    plateau: Option<Plateau>,
    stop_patience: Option<u32>,
}

impl Judge {
    pub(crate) fn new(settings: &Settings, spec: &ModelSpec, schema: &Schema) -> Result<Self> {
        let all = Metric::reported(&spec.metrics, schema);
        let mut reported = all.iter().map(|(name, _, metric)| (name.clone(), metric.clone()));
        let monitor = match settings.monitor.as_deref() {
            None => reported.next(),
            Some(Metric::LOSS) => None,
            Some(name) => {
                let known = all.iter().map(|(name, ..)| name.as_str()).chain([Metric::LOSS]);
                let found = reported.find(|(known, _)| known == name);
                Some(found.ok_or_else(|| unknown_name("metric", name, known).within("--monitor"))?)
            }
        };
        let plateau = spec.schedule.plateau();
        if plateau.is_some() && !settings.has_validation() {
            return Err(Error::input(
                "the plateau schedule needs evaluations; give --validation-data or --validation-split, \
                 or another --learning-rate-scheduler",
            ));
        }
        Ok(Self { monitor, plateau, stop_patience: settings.early_stop_patience })
    }

    /// The name of the deciding metric, and a score that is higher for a better model.
    fn score(&self, evaluation: &Evaluation) -> (&str, f64) {
        // AUC is undefined on data of one class.
        let monitor =
            self.monitor.as_ref().filter(|(name, _)| evaluation.metrics.contains_key(name));
        let name = monitor.map_or(Metric::LOSS, |(name, _)| name);
        let merit = |&value: &f64| monitor.map_or(-value, |(_, metric)| metric.merit(value));
        (name, evaluation.metrics.get(name).map_or(f64::NEG_INFINITY, merit))
    }

    /// The name of the metric that picks the best model.
    pub(crate) fn monitored(&self) -> &str {
        self.monitor.as_ref().map_or(Metric::LOSS, |(name, _)| name)
    }

    /// Whether the metric called `name` is the monitored one.
    pub(crate) fn monitors(&self, name: &str) -> bool {
        self.monitor.as_ref().is_some_and(|(own, _)| own == name)
    }

    /// The monitored metric, if `evaluation` has no value for it.
    pub(crate) fn undefined(&self, evaluation: &Evaluation) -> Option<&str> {
        let name = self.monitor.as_ref().map(|(name, _)| name.as_str());
        name.filter(|&name| !evaluation.metrics.contains_key(name))
    }

    /// If the job is to stop early, the metric that no longer improves.
    pub(crate) fn stops(&self, decisions: &Decisions) -> Option<&str> {
        let is_spent = self.stop_patience.is_some_and(|patience| decisions.since_best >= patience);
        decisions.latest.as_ref().filter(|_| is_spent).map(|latest| self.score(latest).0)
    }

    pub(crate) fn judge(&self, decisions: &mut Decisions, evaluation: Evaluation) -> Verdict {
        decisions.latest = Some(evaluation.clone());
        if decisions.best.as_ref().is_none_or(|best| self.score(&evaluation).1 > self.score(best).1)
        {
            (decisions.best, decisions.since_best, decisions.since_best_or_lowering) =
                (Some(evaluation), 0, 0);
            return Verdict { best: true, lowered_rate: false };
        }
        decisions.since_best += 1;
        decisions.since_best_or_lowering += 1;
        let before = decisions.rate_scale;
        if let Some(plateau) =
            self.plateau.filter(|plateau| decisions.since_best_or_lowering > plateau.patience)
        {
            decisions.rate_scale = (before * plateau.factor).max(plateau.min_factor);
            decisions.since_best_or_lowering = 0;
        }
        Verdict { best: false, lowered_rate: decisions.rate_scale < before }
    }
}

#[cfg(test)]
mod tests {
    use gradhive_model::metrics::LossValue;
    use gradhive_model::{Label, LabelKind};

    use super::*;

    /// For each score: `b` if best, `l` if it lowered the rate, `s` if it stops, else `-`.
    fn verdicts(metric: Metric, schedule: &str, scores: &[f64]) -> (String, f64) {
        let settings = Settings {
            validation_data: "v".parse().unwrap(),
            early_stop_patience: Some(4),
            ..Settings::default()
        };
        let spec = ModelSpec {
            tensors: vec![],
            tables: vec![],
            schedule: schedule.parse().unwrap(),
            metrics: vec![metric.clone()],
            standard_units: false,
        };
        let schema = Schema::new(vec![], vec![], Label::new("y", LabelKind::Binary, vec![]));
        let (judge, mut decisions) =
            (Judge::new(&settings, &spec, &schema).unwrap(), Decisions::default());
        let letter = |&score: &f64| {
            let metrics = [(metric.to_string(), score)].into();
            match judge.judge(&mut decisions, Evaluation { metrics, ..Evaluation::default() }) {
                _ if judge.stops(&decisions).is_some() => 's',
                Verdict { best: true, .. } => 'b',
                Verdict { lowered_rate: true, .. } => 'l',
                _ => '-',
            }
        };
        (scores.iter().map(letter).collect(), decisions.rate_scale)
    }

    #[test]
    fn a_plateau_lowers_the_rate_down_to_its_floor_and_then_the_job_stops() {
        let scores = [0.5, 0.6, 0.6, 0.7, 0.1, 0.1, 0.1, 0.1];
        let schedule = "plateau(factor=0.5,min_factor=0.2)";
        assert_eq!(verdicts(Metric::Auc, schedule, &scores), ("bblbll-s".into(), 0.2));
    }

    #[test]
    fn patience_lets_evaluations_pass_and_lower_errors_are_better() {
        let scores = [3.0, 2.0, 4.0, 4.0, 4.0, 1.0];
        assert_eq!(verdicts(Metric::Rmse, "plateau(patience=1)", &scores), ("bb-l-b".into(), 0.1));
    }

    #[test]
    fn the_best_calibration_is_the_one_nearest_to_1() {
        assert_eq!(verdicts(Metric::Calibration, "constant", &[0.5, 1.2, 1.4, 0.9]).0, "bb-b");
    }

    #[test]
    fn results_merge_in_minibatch_order_whenever_they_arrive() {
        let merged = |order: [u64; 3]| {
            let mut scores = Scores::default();
            for task in order {
                let mut state = MetricState::default();
                state.add_loss(
                    1,
                    LossValue { mean: [1e16, 1.0, -1e16][task as usize], denominator: 1.0 },
                );
                scores.add(task..task + 1, state);
            }
            scores.into_merged()
        };
        assert_eq!(merged([2, 0, 1]), merged([0, 1, 2]));
        assert_eq!(merged([2, 0, 1]).records, 3);
    }
}
