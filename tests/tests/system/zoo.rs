//! Each built-in model learns something that a linear model can't.

use gradhive_core::random::{Purpose, Rng};
use gradhive_tests::Sandbox;

use crate::examples::show;

/// `click` follows from the user and item together, and `again` from the item and the history.
/// `radius` and `quarter` follow from the vector.
pub fn rows(count: usize, seed: u64) -> String {
    let mut rng = Rng::new(seed, Purpose::Minibatch, &[]);
    let mut row = |_| {
        let (user, item, x, y) =
            (rng.below(30), rng.below(24), 2.0 * rng.unit() - 1.0, 2.0 * rng.unit() - 1.0);
        let history: Vec<usize> = (0..4 + rng.below(9)).map(|_| rng.below(24)).collect();
        let (click, again) =
            ((user % 3 == item % 3) ^ (rng.unit() < 0.03), history.contains(&item));
        let quarter =
            ["same", "left", "right"][if x * y > 0.0 { 0 } else { 1 + usize::from(x > 0.0) }];
        let row = serde_json::json!({
            "user": user, "item": item, "history": history, "v": [x, y],
            "click": click, "again": again, "radius": x.hypot(y), "quarter": quarter,
        });
        row.to_string() + "\n"
    };
    (0..count).map(&mut row).collect()
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.write("train", rows(12_000, 1));
    sandbox.write("test", rows(3000, 2));
    sandbox.write("history.toml", "features.'item,history'.namespace = 'item'");
    sandbox
}

fn score(sandbox: &Sandbox, model: &str, flags: &str) -> std::collections::BTreeMap<String, f64> {
    let _ = std::fs::remove_dir_all(sandbox.path("job"));
    let data = "--training-data train --validation-data test --minibatch-size 64 --num-epochs 3 --learning-rate 0.01";
    let metrics = sandbox.train("job", &format!("--model-def {model} {data} {flags}")).metrics;
    show(model, &metrics);
    metrics
}

const PAIRS: &str = "--label click --sparse-features user,item --dense-features v";

#[test]
fn the_click_models_learn_which_users_like_which_items() {
    let sandbox = sandbox();
    assert!(score(&sandbox, "lr", PAIRS)["auc"] < 0.55);
    for model in [
        "dnn",
        "fm",
        "dcn_v2",
        "dcn_v2 --model-params rank=4,stacked=true,hidden=[]",
        "xdeepfm --model-params hidden=[]",
        "final_mlp --model-params context1=user,context2=[item,v]",
        "dlrm",
        "two_tower --model-params item=item",
    ] {
        assert!(score(&sandbox, model, PAIRS)["auc"] > 0.93, "{model}");
    }
}

#[test]
fn two_towers_learn_to_retrieve_from_the_other_items_of_a_minibatch() {
    let flags = format!("{PAIRS} --group user --metrics gauc,recall@30");
    let metrics = score(&sandbox(), "two_tower --model-params item=item,in_batch=true", &flags);
    assert!(metrics["gauc"] > 0.93 && metrics["recall@30"] > 0.75, "{metrics:?}");
}

#[test]
fn din_finds_the_item_in_the_history() {
    let flags = "history.toml --label again --sparse-features item,history";
    assert!(score(&sandbox(), "din", flags)["auc"] > 0.99);
}

#[test]
fn dnn_learns_classes_and_regression_from_a_vector() {
    let sandbox = sandbox();
    assert!(score(&sandbox, "dnn", "--label quarter --dense-features v")["accuracy"] > 0.95);
    assert!(score(&sandbox, "dnn", "--label radius --dense-features v")["rmse"] < 0.04);
}

#[test]
fn mmoe_learns_three_kinds_of_label_at_once() {
    let sandbox = sandbox();
    // No id says anything alone, so small rows would be drowned by what the other labels need.
    sandbox.write("rows.toml", "tables.embedding.initializer = 'normal(std=0.3)'");
    let metrics = score(
        &sandbox,
        "mmoe",
        "rows.toml --label click,quarter,radius --sparse-features user,item --dense-features v",
    );
    assert!(
        metrics["click/auc"] > 0.93
            && metrics["quarter/accuracy"] > 0.95
            && metrics["radius/rmse"] < 0.08,
        "{metrics:?}"
    );
}

#[test]
fn the_image_models_learn_class_folders_of_png_and_jpeg() {
    let sandbox = Sandbox::default();
    if sandbox.reference("pictures").is_none() {
        return;
    }
    for (job, model) in [
        "resnet --model-params width=8",
        "resnet --model-params depth=50,width=4",
        "resnet --model-params width=4",
        "mobilenet_v2 --model-params multiplier=0.25",
    ]
    .into_iter()
    .enumerate()
    {
        let flags = "--training-data train --validation-data test --minibatch-size 16 --num-epochs 3 --learning-rate 3e-3 --evaluation-steps 48";
        let metrics =
            sandbox.train(&format!("job{job}"), &format!("--model-def {model} {flags}")).metrics;
        show(model, &metrics);
        assert!(metrics["accuracy"] > 0.9, "{model}");
    }
    sandbox.run("gradhive predict --model job0 --prediction-data test/down/1.jpg --keep-columns path --output out.csv").expect(0, "");
    let written = std::fs::read_to_string(sandbox.path("out.csv")).unwrap();
    assert!(
        written.starts_with(
            "path,prediction,probability_across,probability_down,probability_plain\n1.jpg,down,"
        ),
        "{written}"
    );
}

/// The numbers of parameters are torchvision's, for 1,000 classes.
#[test]
fn at_full_width_the_image_models_have_their_published_sizes() {
    let sandbox = Sandbox::default();
    let header = |sizes: &[u32]| {
        [
            vec![0, 0, 8, sizes.len() as u8],
            sizes.iter().flat_map(|size| size.to_be_bytes()).collect(),
        ]
        .concat()
    };
    sandbox.write(
        "a-images-idx4-ubyte",
        [header(&[2, 65, 65, 3]), (0..2 * 65 * 65 * 3).map(|at| at as u8).collect()].concat(),
    );
    sandbox.write("a-labels-idx1-ubyte", [header(&[2]), vec![0, 1]].concat());
    for (job, (model, published, last_width)) in [
        ("resnet", 11_689_512, 512),
        ("resnet --model-params depth=50", 25_557_032, 2048),
        ("mobilenet_v2", 3_504_872, 1280),
    ]
    .into_iter()
    .enumerate()
    {
        sandbox.train(
            &format!("job{job}"),
            &format!("--model-def {model} --optimizer sgd --training-data a-images-idx4-ubyte"),
        );
        let weights = sandbox.weights(&format!("job{job}"));
        let parameters: usize = weights
            .iter()
            .filter(|(name, _)| !name.contains("running_"))
            .map(|(_, values)| values.len())
            .sum();
        assert_eq!(parameters + 999 * (last_width + 1), published, "{model}");
    }
}

#[test]
fn a_tower_takes_both_features_of_a_column_that_is_a_number_and_a_category() {
    let sandbox = Sandbox::default();
    let rows = (0..1200).map(|at| format!("u{},{},{}\n", at % 7, at % 5, at % 5 % 2));
    sandbox.write("train.csv", "user,code,label\n".to_owned() + &String::from_iter(rows));
    let model = "--model-def two_tower --model-params item=code,dim=4,hidden=[8]";
    sandbox.train("job", &format!("{model} --training-data train.csv"));
    let weights = sandbox.weights("job");
    assert_eq!([weights["user.0.weight"].len(), weights["item.0.weight"].len()], [8 * 4, 8 * 5]);
}
