//! Decides what a warm start takes from the saved model, and how to say so.

use gradhive_core::{Result, Task, quoted};
use gradhive_model::warm_start::{Inheritance, Reshaping, Unshared, list_mismatches};

use super::job::Job;
use super::run::Run;
use crate::requests::Source;
use crate::wording;

fn has_other_features(run: &Run, source: &Source) -> bool {
    let (gone, new) = Unshared::between(&source.manifest.inputs, &run.data.schema);
    !(gone.is_empty() && new.is_empty())
}

/// The task that finds where the saved weights go, if the features have changed.
pub(super) fn comparison(run: &Run, source: &Source) -> Option<Task> {
    has_other_features(run, source).then(|| Task::Compare {
        saved_json: serde_json::to_vec(&source.manifest).expect("it was read from JSON"),
    })
}

/// Refuses a warm start that doesn't fit, and otherwise gives the lines to tell once it is made.
pub(super) fn check(
    job: &Job,
    run: &Run,
    source: &Source,
    reshapings: &[Reshaping],
) -> Result<Vec<String>> {
    let saved = &source.manifest;
    let inherited = Inheritance::reshaped(&saved.spec, &run.spec, reshapings);
    let mut mismatches = inherited.mismatches.clone();
    if saved.spec.standard_units != run.spec.standard_units {
        let why =
            "only one of the two predicts in standard units, since their losses or outputs differ";
        mismatches.push(why.to_owned());
    }
    let partial = wording::allow_mismatches(&job.config.settings, &mismatches)?;

    let state = match source.checkpoint_steps {
        None => "; an export has no optimizer state",
        Some(_) if inherited.drops_state() => ", without the state of optimizers that differ",
        Some(_) => ", with their optimizer state",
    };
    let mut lines =
        vec![format!("starting from the weights in {}{state}", source.folder.display())];
    lines.extend(partial);
    if !reshapings.is_empty() {
        let names = Vec::from_iter(reshapings.iter().map(|own| quoted(&own.tensor)));
        lines.push(format!(
            "the features have changed: a new one starts with no effect, and the others keep \
             their weights in {}",
            list_mismatches(&names)
        ));
    }
    let lost = saved.spec.tensors.iter().zip(&inherited.tensors).filter(|(tensor, heir)| {
        heir.is_none() && run.spec.tensors.iter().any(|own| own.name == tensor.name)
    });
    let lost = Vec::from_iter(lost.map(|(tensor, _)| quoted(&tensor.name)));
    if has_other_features(run, source) && !lost.is_empty() {
        lines.push(format!(
            "warning: the changed features don't account for the new shape of {}, so what was \
             learnt there is lost; to keep it, change nothing but the features, and have the \
             model pass them to a linear layer before any dropout",
            list_mismatches(&lost)
        ));
    }
    Ok(lines)
}
