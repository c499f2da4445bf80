//! Small data to train on, and what to make of the exports.

use std::collections::BTreeMap;
use std::path::Path;

use gradhive_core::random::{Purpose, Rng};
use gradhive_storage::{Export, JobFolder};

use crate::Sandbox;

/// A CSV whose `label` follows from `x1`, `x2`, `user` and `item`. `row_id` is unique.
pub fn clicks(rows: u32, seed: u64) -> String {
    let mut rng = Rng::new(seed, Purpose::Minibatch, &[]);
    let mut row = |number| {
        let (x1, x2, user, item) = (rng.unit(), 100.0 * rng.unit(), rng.below(40), rng.below(300));
        let logit = 4.0 * (x1 - x2 / 100.0) + (user % 4) as f32 - 1.5 + (item % 2) as f32;
        let label = u8::from(rng.unit() < 1.0 / (1.0 + (-logit).exp()));
        format!("{number},{x1},{x2},u{user},i{item},{},{label}\n", rng.below(4))
    };
    (0..rows)
        .fold("row_id,x1,x2,user,item,w,label\n".to_owned(), |text, number| text + &row(number))
}

/// The flags for training on [`clicks`] in `train.csv`.
pub const CLICKS: &str =
    "--training-data train.csv --dense-features x1,x2 --sparse-features user,item";

/// A sandbox with `rows` of [`clicks`] in `train.csv`, and 5,000 others in `test.csv`.
pub fn with_clicks(rows: u32) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.write("train.csv", clicks(rows, 1));
    sandbox.write("test.csv", clicks(5000, 2));
    sandbox
}

/// An export's dense tensors by name, and each table's rows under its name.
pub fn weights(job: &Path) -> BTreeMap<String, Vec<f32>> {
    let export = Export::open(job).unwrap();
    let spec = &export.manifest().spec;
    let dense = export
        .dense()
        .flat_map(Result::unwrap)
        .map(|(at, values)| (spec.tensors[at].name.clone(), values));
    let rows = |at| export.rows(at).flat_map(|part| part.unwrap().rows).collect();
    dense
        .chain(spec.tables.iter().enumerate().map(|(at, table)| (table.name.clone(), rows(at))))
        .collect()
}

/// Checks that a job of the model `visits` counted each record once in each epoch.
#[track_caller]
pub fn assert_visits(job: &Path, (rows, epochs): (u32, u32)) {
    let (weights, summary) = (weights(job), JobFolder::new(job).summary().unwrap().unwrap());
    assert_eq!(
        (weights["visits"].len(), summary.records_trained),
        (rows as usize, (rows * epochs).into()),
        "{job:?}"
    );
    assert!(weights["visits"].iter().all(|&visits| visits == epochs as f32), "{job:?}");
    assert_eq!(weights["steps"], [summary.model_version as f32; 8], "{job:?}");
}
