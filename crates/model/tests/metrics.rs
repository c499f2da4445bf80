//! Metrics against scikit-learn's numbers, from `metrics_reference.py`.

use std::collections::BTreeMap;

use gradhive_model::internal::{Metric, MetricState};
use gradhive_model::{Label, LabelKind};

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
    expected: BTreeMap<String, f64>,
}

#[test]
fn metrics_match_scikit_learn_however_the_records_are_split() {
    let Reference { cases } = serde_json::from_str(include_str!("metrics_reference.json")).unwrap();
    assert_eq!(cases.len(), 6);
    for Case { kind, predictions, truth, weights, expected } in cases {
        let outputs = predictions.len() / truth.len();
        let label = Label::new("y", kind, vec![String::new(); outputs.max(2)]);
        let metrics: Vec<_> =
            expected.keys().map(|name| Metric::named(name, &label).unwrap()).collect();
        for part in [1, 7, truth.len()] {
            let mut merged = MetricState::default();
            for start in (0..truth.len()).step_by(part) {
                let (end, mut state) = (truth.len().min(start + part), MetricState::default());
                let weights = weights.as_ref().map(|weights| &weights[start..end]);
                state.add(
                    &label,
                    &predictions[start * outputs..end * outputs],
                    &truth[start..end],
                    weights,
                );
                // As a worker sends it.
                merged
                    .merge(&serde_json::from_slice(&serde_json::to_vec(&state).unwrap()).unwrap());
            }
            let found = merged.values(&metrics);
            for (name, expected) in &expected {
                assert!((found[name] - expected).abs() < 1e-12, "{kind:?} {name}: {found:?}");
            }
        }
    }
}

#[test]
fn auc_on_one_class_is_left_out() {
    let mut state = MetricState::default();
    state.add(&Label::new("y", LabelKind::Binary, vec![]), &[0.5, -1.0], &[1.0, 1.0], None);
    assert_eq!(state.values(&[Metric::Auc, Metric::Accuracy]), [("accuracy".into(), 0.5)].into());
}
