//! Collects the outputs of `gradhive predict`. Each task's have a place in one file, so tasks may end
//! in any order, or twice.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use gradhive_core::{Error, Plan, Result};

pub(crate) struct Predictions {
    path: PathBuf,
    file: File,
    plan: Plan,
    record_bytes: u64,
}

impl Predictions {
    pub(crate) fn new(path: PathBuf, plan: Plan, outputs: usize) -> Result<Self> {
        let file = File::create(&path)
            .map_err(|e| Error::failed(format!("can't write {}: {e}", path.display())))?;
        Ok(Self { path, file, plan, record_bytes: (outputs * size_of::<f32>()) as u64 })
    }

    pub(crate) fn put(&self, minibatches: Range<u64>, outputs: &[u8]) -> Result<()> {
        let offset = |minibatch: u64| {
            (minibatch * self.plan.minibatch_size).min(self.plan.records) * self.record_bytes
        };
        if outputs.len() as u64 != offset(minibatches.end) - offset(minibatches.start) {
            return Err(Error::failed("a worker sent the wrong number of predictions"));
        }
        self.file.write_all_at(outputs, offset(minibatches.start)).map_err(|e| {
            Error::failed(format!(
                "can't write {}: {e}; point TMPDIR at a folder with room",
                self.path.display()
            ))
        })
    }
}
