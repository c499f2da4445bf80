//! Decides what a warm start takes from the saved model, and says so.

use gradhive_core::{Result, Task, quoted};
use gradhive_model::internal::{Inheritance, Reshaping, Unshared, list_mismatches};
use gradhive_rpc::{Servers, to_json};
use gradhive_storage::Saved;

use super::Driver;
use crate::indexing;

impl Driver<'_> {
    /// Refuses a warm start that doesn't fit. Otherwise it gives the tensors to lay out anew, and the
    /// lines to tell once that is done. Workers must be able to take a task.
    pub(super) async fn plan_warm_start(
        &mut self,
        servers: &Servers,
        source: &Saved,
    ) -> Result<(Vec<Reshaping>, Vec<String>)> {
        let saved = source.model();
        let (gone, new) = Unshared::between(&saved.inputs, &self.data.schema);
        let has_other_features = !(gone.is_empty() && new.is_empty());
        let mut reshapings = Vec::new();
        if has_other_features {
            // Only a worker has the model's code.
            self.run_tasks(servers, [Task::Compare { saved_json: to_json(saved).into() }]).await?;
            reshapings = self.job.update(|state| std::mem::take(&mut state.reshapings));
        }
        let heirs = Inheritance::reshaped(&saved.spec, &self.spec, &reshapings);
        let mut mismatches = heirs.mismatches.clone();
        if saved.spec.standard_units != self.spec.standard_units {
            let why = "only one of the two predicts in standard units, since their losses or outputs differ";
            mismatches.push(why.to_owned());
        }
        let partial = indexing::allow_mismatches(self.job.settings(), &mismatches)?;

        let state = match source {
            Saved::Export(_) => "; an export has no optimizer state",
            Saved::Checkpoint(_) if heirs.drops_state() => {
                ", without the state of optimizers that differ"
            }
            Saved::Checkpoint(_) => ", with their optimizer state",
        };
        let mut lines =
            vec![format!("starting from the weights in {}{state}", source.folder().display())];
        lines.extend(partial);
        if !reshapings.is_empty() {
            let names = Vec::from_iter(reshapings.iter().map(|own| quoted(&own.tensor)));
            lines.push(format!(
                "the features have changed: a new one starts with no effect, and the others keep \
                 their weights in {}",
                list_mismatches(&names)
            ));
        }
        let lost = saved.spec.tensors.iter().zip(&heirs.tensors).filter(|(tensor, heir)| {
            heir.is_none() && self.spec.tensors.iter().any(|own| own.name == tensor.name)
        });
        let lost = Vec::from_iter(lost.map(|(tensor, _)| quoted(&tensor.name)));
        if has_other_features && !lost.is_empty() {
            lines.push(format!(
                "warning: the changed features don't account for the new shape of {}, so what was \
                 learnt there is lost; to keep it, change nothing but the features, and have the \
                 model pass them to a linear layer before any activation or LayerNorm",
                list_mismatches(&lost)
            ));
        }
        Ok((reshapings, lines))
    }
}
