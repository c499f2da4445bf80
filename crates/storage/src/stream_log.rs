//! A job's `stream/`: how its stream began, and the pages of segments that it has trained on.

use gradhive_core::stream::{Offsets, Page, PageId, Segment, StreamState};
use gradhive_core::{Generation, Result};
use gradhive_model::Schema;
use serde::{Deserialize, Serialize};

use crate::published::{read_versioned, write_versioned};
use crate::store::{FolderChange, Location};

const START: &str = "start.json";
const FIRST_OFFSETS: &str = "first-offsets.json";
/// Each has up to about 20 KB.
const KEPT_PAGES: u64 = 1024;

/// `start.json`: what was settled before the first step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StreamStart {
    /// The features, with their fitted transforms.
    pub schema: Schema,
    /// What `--start-from` came to.
    pub offsets: Offsets,
}

#[derive(Serialize, Deserialize)]
struct FirstOffsets {
    offsets: Offsets,
}

/// The record of one job's stream.
#[derive(Clone, Debug)]
pub struct StreamLog(Location);

fn page_name(PageId { number, generation }: PageId) -> String {
    format!("page-{number:09}-{generation}.json")
}

fn parse_name(name: &str) -> Option<PageId> {
    let (number, generation) =
        name.strip_prefix("page-")?.strip_suffix(".json")?.split_once('-')?;
    Some(PageId { number: number.parse().ok()?, generation: Generation(generation.parse().ok()?) })
}

impl StreamLog {
    pub(crate) fn new(folder: Location) -> Self {
        Self(folder)
    }

    /// How the stream began, once that is settled.
    pub fn start(&self) -> Result<Option<StreamStart>> {
        read_versioned(&self.0.join(START))
    }

    /// Settles it.
    pub fn write_start(&self, start: &StreamStart) -> Result<()> {
        self.0.change_folder(FolderChange::Make)?;
        write_versioned(&self.0.join(START), start)
    }

    /// Where an earlier master found the stream's end, if it stored that and then waited for the schema.
    pub fn first_offsets(&self) -> Result<Option<Offsets>> {
        Ok(read_versioned(&self.0.join(FIRST_OFFSETS))?.map(|FirstOffsets { offsets }| offsets))
    }

    /// Stores that.
    pub fn write_first_offsets(&self, offsets: Offsets) -> Result<()> {
        self.0.change_folder(FolderChange::Make)?;
        write_versioned(&self.0.join(FIRST_OFFSETS), FirstOffsets { offsets })
    }

    /// Adds a page.
    pub fn write_page(&self, id: PageId, page: &Page) -> Result<()> {
        write_versioned(&self.0.join(page_name(id)), page)
    }

    /// Removes the pages that are long before the `last`.
    pub fn prune(&self, last: PageId) -> Result<()> {
        let is_old = |name: &String| {
            parse_name(name).is_some_and(|id| id.number + KEPT_PAGES <= last.number)
        };
        let names = if last.number >= KEPT_PAGES { self.0.names()? } else { Vec::new() };
        self.0.remove_all(names.into_iter().filter(is_old))
    }

    /// The segments that led to `state`, and its own, from as far back as there are pages.
    pub fn segments_until(&self, state: &StreamState) -> Result<Vec<Segment>> {
        let (mut lists, mut next) = (vec![state.segments.clone()], state.last_page);
        while let Some(id) = next
            && let Some(Page { previous, segments }) = read_versioned(&self.0.join(page_name(id)))?
        {
            lists.push(segments);
            next = previous.filter(|previous| previous.number < id.number);
        }
        Ok(lists.into_iter().rev().flatten().collect())
    }

    /// Removes all that a job has put in it.
    pub(crate) fn clear(&self) -> Result<()> {
        let is_ours =
            |name: &String| parse_name(name).is_some() || [START, FIRST_OFFSETS].contains(&&**name);
        self.0.remove_all(self.0.names()?.into_iter().filter(is_ours))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_bounded_and_are_read_back_past_those_that_a_rollback_left() {
        let dir = tempfile::tempdir().unwrap();
        let log = StreamLog::new(dir.path().into());
        let id = |number, generation| PageId { number, generation: Generation(generation) };
        let segment = |step: u64| Segment { steps: step..step + 1, ..Segment::default() };
        let write = |own: PageId, previous, step| {
            log.write_page(own, &Page { previous, segments: vec![segment(step)] }).unwrap()
        };
        write(id(0, 1), None, 0);
        write(id(1, 1), Some(id(0, 1)), 99);
        write(id(1, 2), Some(id(0, 1)), 1);
        let state = StreamState {
            segments: vec![segment(2)],
            last_page: Some(id(1, 2)),
            ..Default::default()
        };
        assert_eq!(log.segments_until(&state).unwrap(), [0, 1, 2].map(segment));
        log.prune(id(KEPT_PAGES, 2)).unwrap();
        assert_eq!(log.segments_until(&state).unwrap(), [1, 2].map(segment));
    }
}
