//! The job's data in words, for the person running it.

use std::ops::Range;

use gradhive_core::stream::{Segment, StreamState};
use gradhive_core::{MinibatchId, Task};
use gradhive_data::{JobData, Split, describe_label};
use gradhive_model::Schema;

/// Of a minibatch that kills workers. The log names them all.
const ROWS_NAMED: usize = 12;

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
    [data.sizes(), data.training.iter().flat_map(|_| roles(&data.schema)).collect()].concat()
}

/// Each column's role.
pub(crate) fn roles(schema: &Schema) -> Vec<String> {
    let labels = schema
        .labels
        .iter()
        .filter(|_| schema.has_label())
        .map(|label| format!("{} ({})", label.name, describe_label(label)));
    let dense = schema.dense.iter().map(|feature| match feature.shape.as_slice() {
        [] => feature.name.clone(),
        shape => format!("{} {shape:?}", feature.name),
    });
    let roles = schema.retrieval.as_ref();
    let labels = Vec::from_iter(labels).into_iter();
    let item = roles.iter().flat_map(|own| {
        own.item_features.iter().map(|name| {
            match own.item_features.len() > 1 && *name == own.item {
                true => format!("{name} (its id)"),
                false => name.clone(),
            }
        })
    });
    let lines = [
        ("label", listed(labels)),
        ("user", listed(roles.and_then(|own| own.user.clone()).into_iter())),
        ("item", listed(Vec::from_iter(item).into_iter())),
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

/// What a task works on, down to the rows that it reads. A job with a stream gives its state.
pub(crate) fn task(data: &JobData, stream: Option<&StreamState>, task: &Task) -> String {
    let rows = |split: &Option<Split>, id: u64| {
        let mut reader = split.as_ref().expect("its task was assigned").reader(&data.schema);
        tracing::error!("minibatch {id} is {}", reader.describe(MinibatchId(id), usize::MAX));
        reader.describe(MinibatchId(id), ROWS_NAMED)
    };
    match *task {
        Task::Initialize => "the first weights".to_owned(),
        Task::Conclude { .. } => "the model's own metrics".to_owned(),
        Task::Compare { .. } => "the weights of the warm start".to_owned(),
        Task::Train { ref steps, .. } if data.stream.is_some() => {
            let segment = stream.and_then(|own| own.split_at(steps.start).1.first());
            let records = segment.map_or("the stream".to_owned(), Segment::describe);
            format!("step {}, whose records are among {records}", steps.end)
        }
        Task::Train { lane, ref steps } => {
            let id =
                data.plan().minibatch(steps.start, lane).expect("only a minibatch is blamed").0;
            format!("minibatch {id}, which is {}", rows(&data.training, id))
        }
        Task::Evaluate { .. } if data.validation.is_none() => {
            "scoring the records of the last steps".to_owned()
        }
        Task::Evaluate { minibatches: Range { start, end }, .. } => format!(
            "the validation data from {} through {}",
            rows(&data.validation, start),
            rows(&data.validation, end - 1)
        ),
    }
}
