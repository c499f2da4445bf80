//! Keeps up with what a stream publishes, as `gradhive serve --follow` does.

use std::collections::BTreeMap;

use gradhive_core::Result;
use gradhive_model::partition::PARTITIONS;
use gradhive_model::spec::ModelSpec;
use gradhive_storage::{Checkpoint, JobFolder, Part, Publication, Series};

use crate::model::Export;

#[derive(Default)]
pub struct Follower {
    series: Option<Series>,
    version: u64,
    dense: Vec<f32>,
    rows: BTreeMap<(usize, u64), Vec<f32>>,
    /// Whether it has ever laid a change set over what it had.
    pub has_followed: bool,
}

impl Follower {
    /// Gives the model that it would serve, if that has changed.
    pub fn look(&mut self, folder: &JobFolder, spec: &ModelSpec) -> Result<Option<Export>> {
        let Some(publication) = folder.published().to_serve()? else { return Ok(None) };
        let goes_on = self.series.is_some_and(|series| publication.continues(series, self.version));
        if goes_on && publication.changes_after(self.version).is_empty() {
            return Ok(None);
        }
        if !goes_on {
            self.load(folder, &publication, spec)?;
        }
        for changes in publication.changes_after(self.version) {
            let shards = folder.published().read_changes(&publication, changes, spec)?;
            self.dense = shards.iter().flat_map(|shard| shard.dense.clone()).collect();
            for (table, own) in shards.iter().flat_map(|shard| shard.tables.iter().enumerate()) {
                own.removed.iter().for_each(|&id| _ = self.rows.remove(&(table, id)));
                let rows = own.ids.iter().zip(own.rows.chunks(spec.tables[table].width));
                self.rows.extend(rows.map(|(&id, row)| ((table, id), row.to_vec())));
            }
            (self.version, self.has_followed) = (changes.version, self.has_followed || goes_on);
        }
        Ok(Some(self.model()))
    }

    fn load(
        &mut self,
        folder: &JobFolder,
        publication: &Publication,
        spec: &ModelSpec,
    ) -> Result<()> {
        let checkpoint = Checkpoint::open(folder.checkpoints().location(publication.checkpoint))?;
        let blocks = checkpoint.blocks(0..PARTITIONS)?;
        (self.series, self.dense, self.rows) = (None, vec![0.0; spec.dense_len()], BTreeMap::new());
        for (number, part) in blocks.parts().enumerate() {
            let (ids, values) = blocks.read(number)?;
            match part.clone() {
                Part::Dense { tensor, range, .. } => {
                    let start = spec.tensor_ranges()[tensor].start + range.start;
                    self.dense[start..][..range.len()].copy_from_slice(&values[..range.len()]);
                }
                Part::Rows { table, stride, .. } => {
                    let rows = ids.into_iter().zip(values.chunks(stride));
                    self.rows.extend(
                        rows.map(|(id, row)| {
                            ((table, id), row[..spec.tables[table].width].to_vec())
                        }),
                    );
                }
                Part::Candidates { .. } | Part::Removed { .. } => {}
            }
        }
        (self.series, self.version) = (Some(publication.series), publication.checkpoint.version);
        Ok(())
    }

    pub fn model(&self) -> Export {
        let rows = self.rows.iter().map(|(&(table, id), row)| (table, id, row.clone()));
        Export { version: self.version, dense: self.dense.clone(), rows: rows.collect() }
    }
}
