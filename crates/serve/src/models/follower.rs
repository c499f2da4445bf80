//! Keeps up with what a stream publishes: each change set becomes a layer over the checkpoint.
//!
//! No file is ever written to, so a request sees one version whatever comes meanwhile. A lookup goes through
//! every layer, so those of about the same size are merged. That leaves a logarithm of their number.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use gradhive_core::Result;
use gradhive_model::spec::ModelSpec;
use gradhive_process::spawn_yielding;
use gradhive_score::{Layer, Weights};
use gradhive_storage::{JobFolder, Publication, Saved, Series, WeightFiles};

/// A larger merge would hold up the next change set, so it runs in the background.
const QUICK_MERGE_BYTES: u64 = 32 << 20;

pub(super) struct Follower {
    folder: PathBuf,
    spec: ModelSpec,
    series: Series,
    version: u64,
    /// The lowest first.
    layers: Vec<Arc<Layer>>,
    /// The layers that are being merged in the background.
    merging: Option<(Range<usize>, JoinHandle<Result<WeightFiles>>)>,
}

impl Follower {
    /// Reads the checkpoint of a `publication` of the job in `folder`, which is `saved`.
    pub(super) fn open(folder: PathBuf, publication: &Publication, saved: &Saved) -> Result<Self> {
        let (spec, version) = (saved.model().spec.clone(), publication.checkpoint.version);
        let layers = vec![Layer::new(WeightFiles::open(saved, 1)?)];
        let mut follower =
            Self { folder, spec, series: publication.series, version, layers, merging: None };
        // A large checkpoint takes so long to read that the change sets of its time may be gone.
        let latest = JobFolder::new(&follower.folder).published().to_serve()?;
        follower.catch_up(
            latest.as_ref().filter(|own| follower.can_follow(own)).unwrap_or(publication),
        )?;
        Ok(follower)
    }

    pub(super) fn version(&self) -> u64 {
        self.version
    }

    /// Whether change sets alone lead from its version to that of `publication`.
    pub(super) fn can_follow(&self, publication: &Publication) -> bool {
        publication.continues(self.series, self.version)
    }

    /// Takes the change sets that it lacks. Says whether its layers have changed.
    pub(super) fn catch_up(&mut self, publication: &Publication) -> Result<bool> {
        let merged = self.merging.take_if(|(_, thread)| thread.is_finished());
        let lacking = publication.changes_after(self.version);
        let has_changed = merged.is_some() || !lacking.is_empty();
        if let Some((run, thread)) = merged {
            self.layers.splice(run, [Layer::new(thread.join().expect("a merge doesn't panic")?)]);
        }
        let published = JobFolder::new(&self.folder).published();
        for changes in lacking {
            let shards = published.read_changes(publication, changes, &self.spec)?;
            self.layers.push(Layer::new(WeightFiles::of_changes(
                &shards,
                &self.spec,
                &self.folder,
            )?));
            self.version = changes.version;
            self.merge()?;
        }
        Ok(has_changed)
    }

    /// Merges the top layers, down to one that is over twice as large as all of them together.
    fn merge(&mut self) -> Result<()> {
        let lowest = self.merging.as_ref().map_or(0, |(run, _)| run.end);
        let (mut start, mut bytes) = (self.layers.len(), 0);
        while start > lowest && (bytes == 0 || self.layers[start - 1].files.bytes() <= 2 * bytes) {
            start -= 1;
            bytes += self.layers[start].files.bytes();
        }
        let (run, layers) = (start..self.layers.len(), self.layers[start..].to_vec());
        let merge = move || {
            WeightFiles::merged(&Vec::from_iter(layers.iter().map(|own| &own.files)), start == 0)
        };
        if run.len() > 1 && bytes > QUICK_MERGE_BYTES && self.merging.is_none() {
            self.merging = Some((run, spawn_yielding(merge)));
        } else if run.len() > 1 {
            self.layers.splice(run, [Layer::new(merge()?)]);
        }
        Ok(())
    }

    pub(super) fn weights(&self) -> Weights {
        Weights::of_layers(self.layers.clone(), (0, self.version), self.series.digest(self.version))
    }
}
