//! Files of each format and spelling, through the index, to batches.

mod columns;
mod features;
mod formats;
mod labels;
mod libsvm;
mod numbers;
mod predicting;
mod requests;
mod roles;
mod skipping;
mod tables;
mod text;
mod values;
mod writers;

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use gradhive_core::settings::{JobFile, Settings};
use gradhive_core::{MinibatchId, Result};
use gradhive_data::{BadRecords, Dataset, Notes, Split, fit, index};
use gradhive_model::{Batch, Schema};
use tempfile::TempDir;

#[derive(Debug)]
struct Data {
    _dir: TempDir,
    schema: Arc<Schema>,
    split: Split,
    notes: Vec<String>,
    skipped: Vec<String>,
}

impl Data {
    fn batch(&self, id: u64) -> Batch {
        self.split.reader(&self.schema).read(MinibatchId(id), 1).unwrap()
    }

    /// The first batch of other data, as this job's model would be scored on it.
    fn scored(&self, text: impl AsRef<[u8]>, job: &str) -> Result<Batch> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("new.csv"), text).unwrap();
        let file = JobFile { path: "job.toml".as_ref(), text: job };
        let settings = Settings::resolve(Some(file), Default::default(), dir.path())?;
        let (bad, notes) = (&mut BadRecords::new(0), &mut Notes::default());
        let dataset = index(&[dir.path().into()], (&self.schema, false), (&settings, bad), notes)?;
        Split::validation(dataset, &settings).reader(&self.schema).read(MinibatchId(0), 1)
    }

    /// The names of its dense features, and of its sparse ones.
    fn features(&self) -> [String; 2] {
        let dense = Vec::from_iter(self.schema.dense.iter().map(|feature| feature.name.clone()));
        [dense.join(" "), self.schema.sparse_names().join(" ")]
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, parts: &[&str]) {
    let message = outcome.unwrap_err().message;
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

/// Writes `files` to a folder, and fits a job with the keys in `job` to it.
fn open(files: &[(&str, &[u8])], job: &str) -> Result<Data> {
    let dir = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::create_dir_all(dir.path().join(name).parent().unwrap()).unwrap();
        std::fs::write(dir.path().join(name), bytes).unwrap();
    }
    let shuffle = if job.contains("shuffle =") { "" } else { "shuffle = false" };
    let data = if job.contains("training_data") { "" } else { "training_data = '.'" };
    let text = format!("{data}\n{shuffle}\n{job}");
    let file = JobFile { path: "job.toml".as_ref(), text: &text };
    let (settings, mut notes) =
        (Settings::resolve(Some(file), Default::default(), dir.path())?, Notes::default());
    let mut bad = BadRecords::new(settings.max_bad_records.count());
    let (schema, dataset) = fit(&settings, &mut bad, &mut notes)?;
    Ok(Data {
        _dir: dir,
        schema: schema.into(),
        split: Split::training(dataset, &settings),
        notes: notes.into_lines(),
        skipped: bad.found.into_iter().map(|error| error.message).collect(),
    })
}

fn read(text: &str, job: &str) -> Data {
    try_read(text, job).unwrap()
}

fn try_read(text: &str, job: &str) -> Result<Data> {
    open(&[("a.csv", text.as_bytes())], job)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn refusal(files: &[(&str, &[u8])], job: &str) -> String {
    open(files, job).expect_err("it is refused").message
}

fn index_to_evaluate(folder: &Path, schema: &Schema) -> Result<Dataset> {
    index(
        &[folder.to_owned()],
        (schema, false),
        (&Settings::default(), &mut BadRecords::new(0)),
        &mut Notes::default(),
    )
}
