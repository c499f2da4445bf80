//! Metrics against scikit-learn's numbers, from `metrics_reference.py`.

use std::collections::BTreeMap;

use gradhive_model::internal::{Columns, Metric, MetricState};
use gradhive_model::{Label, LabelKind, Schema};

#[derive(serde::Deserialize)]
struct Reference {
    cases: Vec<Case>,
}

#[derive(serde::Deserialize)]
struct Case {
    kind: LabelKind,
    predictions: Vec<f32>,
    truth: Vec<f32>,
    weights: Option<Vec<f32>>,
    groups: Vec<u64>,
    expected: BTreeMap<String, f64>,
}

#[test]
fn metrics_match_scikit_learn_however_the_records_are_split() {
    let Reference { cases } = serde_json::from_str(include_str!("metrics_reference.json")).unwrap();
    assert_eq!(cases.len(), 6);
    for Case { kind, predictions, truth, weights, groups, expected } in cases {
        let outputs = predictions.len() / truth.len();
        let mut schema =
            Schema::new(vec![], vec![], Label::new("y", kind, vec![String::new(); outputs.max(2)]));
        schema.group = Some("user".into());
        let metrics: Vec<_> =
            expected.keys().map(|name| Metric::named(name, &schema).unwrap()).collect();
        for part in [1, 7, truth.len()] {
            let mut merged = MetricState::default();
            for start in (0..truth.len()).step_by(part) {
                let (end, mut state) = (truth.len().min(start + part), MetricState::default());
                let columns = Columns {
                    labels: vec![truth[start..end].to_vec()],
                    weights: weights
                        .iter()
                        .flat_map(|weights| weights[start..end].to_vec())
                        .collect(),
                    groups: groups[start..end].to_vec(),
                    ..Columns::default()
                };
                state.add(
                    (&schema, &metrics),
                    &predictions[start * outputs..end * outputs],
                    &columns,
                );
                // As a worker sends it.
                merged
                    .merge(&serde_json::from_slice(&serde_json::to_vec(&state).unwrap()).unwrap());
            }
            let found = merged.values(&schema, &metrics);
            for (name, expected) in &expected {
                assert!((found[name] - expected).abs() < 1e-12, "{kind:?} {name}: {found:?}");
            }
        }
    }
}

#[test]
fn each_label_gets_the_metrics_that_suit_it_and_auc_on_one_class_is_left_out() {
    let mut schema = Schema::new(vec![], vec![], Label::new("click", LabelKind::Binary, vec![]));
    schema.labels.push(Label::new("spend", LabelKind::Regression, vec![]));
    let (mut state, metrics) = (MetricState::default(), [Metric::Auc, Metric::Accuracy]);
    let truth = Columns { labels: vec![vec![1.0, 1.0], vec![2.0, 5.0]], ..Columns::default() };
    state.add((&schema, &metrics), &[0.5, 3.0, -1.0, 2.0], &truth);
    assert_eq!(state.clone().values(&schema, &metrics), [("click/accuracy".into(), 0.5)].into());
    assert_eq!(state.values(&schema, &[Metric::Mae])["spend/mae"], 2.0);
    assert!(Metric::named("gauc", &schema).unwrap_err().message.contains("give --group"));
}
