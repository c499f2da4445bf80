//! The job in words, for the person running it.

use std::collections::BTreeMap;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Plan};
use gradhive_data::{JobData, describe_label};
use gradhive_model::Schema;

const FEW_STEPS: u64 = 50;

pub(crate) fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(crate) fn team(workers: u32, servers: u32) -> String {
    match servers {
        0 => format!("{} by all-reduce", count(workers, "worker")),
        _ => format!("{} and {}", count(workers, "worker"), count(servers, "server")),
    }
}

fn listed(names: impl ExactSizeIterator<Item = String>) -> String {
    const MOST: usize = 50;
    let more = if names.len() > MOST {
        format!(" and {} more", names.len() - MOST)
    } else {
        String::new()
    };
    names.take(MOST).collect::<Vec<_>>().join(", ").replace(char::is_control, " ") + &more
}

/// The size of the data, and each column's role.
pub(crate) fn data(data: &JobData) -> Vec<String> {
    let splits = [("training", &data.training), ("validation", &data.validation)];
    let sizes = splits.into_iter().filter_map(|(name, split)| {
        let dataset = &split.as_ref()?.dataset;
        let name = if dataset.is_unlabelled() { "prediction" } else { name };
        Some(format!(
            "{name} data: {} in {}",
            count(dataset.records(), "record"),
            count(dataset.files() as u64, "file")
        ))
    });
    sizes.chain(data.training.iter().flat_map(|_| roles(&data.schema))).collect()
}

/// The first few records that were skipped, and their number.
pub(crate) fn skipped(records: &[Error]) -> Vec<String> {
    const MOST: usize = 10;
    let rest = if records.len() > MOST { "; the master's log names them all" } else { "" };
    let total = (!records.is_empty())
        .then(|| format!("warning: skipped {}{rest}", count(records.len() as u64, "bad record")));
    records.iter().take(MOST).map(|record| format!("skipped {record}")).chain(total).collect()
}

fn roles(schema: &Schema) -> Vec<String> {
    let labels =
        schema.labels.iter().map(|label| format!("{} ({})", label.name, describe_label(label)));
    let dense = schema.dense.iter().map(|feature| match feature.shape.as_slice() {
        [] => feature.name.clone(),
        shape => format!("{} {shape:?}", feature.name),
    });
    let lines = [
        ("label", listed(labels)),
        ("weight", listed(schema.weight.iter().cloned())),
        ("group", listed(schema.group.iter().cloned())),
        ("dense features", listed(dense)),
        (
            "sparse features",
            listed(
                schema
                    .sparse
                    .iter()
                    .map(|f| f.name.clone() + if f.multi_valued { " (list)" } else { "" }),
            ),
        ),
    ];
    lines
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(role, text)| format!("{role}: {text}"))
        .collect()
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
    let (steps, team) = (count(plan.steps(), "step"), team(workers, settings.num_ps_pods));
    let mut lines = vec![format!("{}: {steps} on {team}, {mode}", settings.model_def)];
    if plan.steps() < FEW_STEPS && settings.num_epochs == 1 && settings.max_steps.is_none() {
        lines.push("note: few models learn much in so few steps; give more --num-epochs".into());
    }
    lines.extend(spares(settings, workers).map(|note| format!("note: {note}")));
    let is_shared = workers > 1 && settings.minibatch_size() == settings.default_minibatch_size();
    if is_shared && plan.epoch_steps() >= MANY_STEPS {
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
pub(crate) fn spares(settings: &Settings, workers: u32) -> Option<String> {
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
