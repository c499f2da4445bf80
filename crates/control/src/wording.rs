//! Phrases that the master's messages share.

use std::collections::BTreeMap;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Plan, Result, count};
use gradhive_model::warm_start::list_mismatches;

const FEW_STEPS: u64 = 50;

pub(crate) fn team(workers: u32, servers: u32) -> String {
    match servers {
        0 => format!("{} by all-reduce", count(workers, "worker")),
        _ => format!("{} and {}", count(workers, "worker"), count(servers, "server")),
    }
}

/// How the job will train, and any setting that will have no effect.
pub(crate) fn training(settings: &Settings, plan: &Plan) -> Vec<String> {
    /// An epoch of so many can usually spare some.
    const MANY_STEPS: u64 = 10_000;
    let (workers, lanes) = (settings.num_workers, settings.lanes());
    let mode = match settings.use_async {
        true => format!("asynchronous, {} records a step", plan.minibatch_size),
        false => format!("synchronous, {lanes} × {} records a step", plan.minibatch_size),
    };
    let steps = if plan.is_endless() { "a stream".to_owned() } else { count(plan.steps(), "step") };
    let team = team(workers, settings.num_ps_pods);
    let mut lines = vec![format!("{}: {steps} on {team}, {mode}", settings.model_def)];
    if plan.steps() < FEW_STEPS && plan.epochs == 1 && settings.max_steps.is_none() {
        lines.push("note: few models learn much in so few steps; give more --num-epochs".into());
    }
    lines.extend(spares(settings, workers).map(|note| format!("note: {note}")));
    let is_shared = workers > 1 && settings.minibatch_size() == settings.default_minibatch_size();
    if is_shared && plan.epoch_steps() >= MANY_STEPS && !plan.is_endless() {
        lines.push("note: minibatches are small by default, so that several workers learn as much as one; on this much data, a larger --minibatch-size is faster".into());
    }
    if !settings.use_async && settings.records_per_task.is_some() {
        lines.push("note: --records-per-task has no effect on a synchronous job, whose tasks are whole lanes".into());
    }
    if settings.lr_staleness_modulation && workers == 1 && settings.get_model_steps == 1 {
        lines.push("note: one worker's weights are never stale, so --lr-staleness-modulation has no effect".into());
    }
    lines
}

/// A warning, if `workers` are more than a synchronous job can use.
pub fn spares(settings: &Settings, workers: u32) -> Option<String> {
    let lanes = settings.lanes();
    (!settings.use_async && workers > lanes).then(|| {
        let spares = count(workers - lanes, "worker");
        format!(
            "--grads-to-wait is {lanes}, so {spares} will stand by, to replace any that is lost"
        )
    })
}

pub(crate) fn metrics(values: &BTreeMap<String, f64>) -> String {
    values
        .iter()
        .map(|(name, value)| format!("{name} {value:.4}"))
        .collect::<Vec<_>>()
        .join(", ")
        .replace(char::is_control, " ")
}

/// The error for a warm start with `mismatches`, or else a line to tell of them.
pub fn allow_mismatches(settings: &Settings, mismatches: &[String]) -> Result<Option<String>> {
    let listed = list_mismatches(mismatches);
    if !mismatches.is_empty() && !settings.allow_partial_init {
        return Err(Error::input(format!(
            "--checkpoint-dir-for-init holds another model: {listed}; \
             give its settings, or add --allow-partial-init to take what matches"
        )));
    }
    Ok((!mismatches.is_empty()).then(|| format!("the warm start is partial: {listed}")))
}
