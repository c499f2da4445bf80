//! Metrics against scikit-learn's numbers, from `metrics_reference.py`.

use std::collections::BTreeMap;

use gradhive_model::metrics::{LossValue, Metric, MetricState, Variety};
use gradhive_model::values::Columns;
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
                merged.merge(&state);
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

#[test]
fn a_metric_is_fixed_unless_some_group_leaves_room_for_a_better_or_worse_order() {
    let mut schema = Schema::new(vec![], vec![], Label::new("y", LabelKind::Binary, vec![]));
    schema.group = Some("user".into());
    let fixed = |schema: &Schema, labels: [u8; 4], groups: [u64; 4], weights: &[f32]| {
        let metrics =
            ["auc", "gauc", "recall@2", "recall@3", "logloss"].map(|name| name.parse().unwrap());
        let mut variety = Variety::new(&metrics, schema);
        for at in 0..4 {
            let (labels, groups) = (vec![vec![labels[at].into()]], vec![groups[at]]);
            let weights = Vec::from_iter(weights.get(at).copied());
            variety.add(&Columns { labels, groups, weights, ..Columns::default() });
        }
        Vec::from_iter(variety.fixed().into_iter().map(|fixed| fixed.name)).join(" ")
    };
    assert_eq!(fixed(&schema, [1, 0, 0, 0], [7; 4], &[]), "");
    assert_eq!(fixed(&schema, [1, 0, 0, 0], [7, 8, 7, 7], &[]), "recall@3");
    assert_eq!(fixed(&schema, [1, 0, 1, 0], [5, 6, 7, 8], &[]), "gauc recall@2 recall@3");
    let all = "auc gauc recall@2 recall@3";
    assert_eq!(fixed(&schema, [1; 4], [7; 4], &[]), all);
    assert_eq!(fixed(&schema, [1, 0, 0, 0], [7; 4], &[0.0, 1.0, 1.0, 1.0]), all);
    schema.labels[0] = Label::new("y", LabelKind::Multiclass, vec![String::new(); 3]);
    assert_eq!(fixed(&schema, [0, 1, 2, 0], [7; 4], &[]), "recall@3");
}

#[test]
fn a_model_is_compared_with_the_best_constant_by_the_worse_of_its_two_losses() {
    // 100 records, whose labels are 0 and 1 in turn.
    let compare = |kind, outputs: [f32; 2], loss: f64, first_sight: Option<f64>| {
        let schema = Schema::new(vec![], vec![], Label::new("y", kind, vec![]));
        let truth = Columns { labels: vec![[0.0, 1.0].repeat(50)], ..Columns::default() };
        let mut state = MetricState::default();
        state.add((&schema, &[]), &outputs.repeat(50), &truth);
        state.add_loss(100, LossValue { mean: loss, denominator: 100.0 });
        state.baselines(&schema, first_sight.map(|loss| (100.0 * loss, 100.0)))["y"].clone()
    };
    let (regression, binary) = (LabelKind::Regression, LabelKind::Binary);
    let good = compare(regression, [0.25, 0.75], 0.0625, None);
    assert_eq!(
        (&*good.metric, good.model, good.constant, good.is_beaten),
        ("rmse", 0.25, 0.5, true)
    );
    assert!(!compare(regression, [0.5, 0.5], 0.25, None).is_beaten);
    assert!(!compare(regression, [0.25, 0.75], 0.0625, Some(0.26)).is_beaten);
    assert!(compare(regression, [0.25, 0.75], 7.0, Some(70.0)).is_beaten, "it has another loss");

    let overconfident = compare(binary, [20.0, 21.0], 10.0, None);
    assert!((overconfident.constant - 2f64.ln()).abs() < 1e-12 && !overconfident.is_beaten);
    assert!(compare(binary, [20.0, 21.0], 0.3, None).is_beaten, "it was trained only to rank");
}
