//! The job in words, for the person running it.

use std::collections::BTreeMap;

use gradhive_core::settings::Settings;
use gradhive_core::{Plan, quoted};
use gradhive_data::JobData;
use gradhive_model::{LabelKind, Schema};

pub(crate) fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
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
        Some(format!(
            "{name} data: {} in {}",
            count(dataset.records(), "record"),
            count(dataset.files() as u64, "file")
        ))
    });
    sizes.chain(data.training.iter().flat_map(|_| roles(&data.schema))).collect()
}

fn roles(schema: &Schema) -> Vec<String> {
    let label = schema.label();
    let kind = match label.kind {
        LabelKind::Binary => format!("binary, with {} as positive", quoted(&label.classes[1])),
        LabelKind::Multiclass => format!("{} classes", label.classes.len()),
        _ => "regression".to_owned(),
    };
    let dense = schema.dense.iter().map(|feature| match feature.shape.as_slice() {
        [] => feature.name.clone(),
        shape => format!("{} {shape:?}", feature.name),
    });
    let lines = [
        ("label", format!("{} ({kind})", listed([label.name.clone()].into_iter()))),
        ("weight", listed(schema.weight.iter().cloned())),
        ("dense features", listed(dense)),
        ("sparse features", listed(schema.sparse_names().into_iter())),
    ];
    lines
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(role, text)| format!("{role}: {text}"))
        .collect()
}

/// How the job will train, and any setting that will have no effect.
pub(crate) fn training(settings: &Settings, plan: &Plan) -> Vec<String> {
    let (workers, lanes) = (settings.num_workers, settings.lanes());
    let mode = match settings.use_async {
        true => "asynchronous".to_owned(),
        false => format!("synchronous, {lanes} × {} records a step", settings.minibatch_size),
    };
    let (steps, servers) = (count(plan.steps(), "step"), count(settings.num_ps_pods, "server"));
    let mut lines = vec![format!(
        "{}: {steps} on {} and {servers}, {mode}",
        settings.model_def,
        count(workers, "worker")
    )];
    lines.extend(spares(settings, workers).map(|note| format!("note: {note}")));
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
    values.iter().map(|(name, value)| format!("{name} {value:.4}")).collect::<Vec<_>>().join(", ")
}
