//! Where the servers stand in the plan, taken together.

use std::ops::Range;

use gradhive_core::{Applied, Placement, StepSet};

use crate::requests::Observation;

#[derive(Clone, Debug, Default)]
pub(super) struct Position {
    /// What the server that is furthest behind has applied.
    pub least: Applied,
    /// The steps that any server has applied.
    pub anywhere: StepSet,
    /// The steps of each.
    pub each: Vec<StepSet>,
    /// The lanes that have pushed the next step to every server.
    pub held_lanes: Vec<u32>,
    /// For each table, over all servers.
    pub rows: Vec<u64>,
    /// Likewise, the ids that wait for a row.
    pub waiting_ids: Vec<u64>,
    /// The pushes that all servers have applied since they were loaded.
    pub pushes: u64,
    /// Their staleness, added up.
    pub stale_steps: u64,
}

impl Position {
    pub(super) fn of(each: Vec<Applied>) -> Self {
        let mut anywhere = StepSet::default();
        each.iter().for_each(|applied| anywhere.merge(&applied.steps));
        let least = each.iter().min_by_key(|own| own.version()).cloned().unwrap_or_default();
        let each = each.into_iter().map(|applied| applied.steps).collect();
        Self { least, anywhere, each, ..Self::default() }
    }

    /// From the answer of each copy in `placement`.
    pub(super) fn observed(all: Vec<Observation>, placement: &Placement) -> Self {
        // They come first, and have each row once.
        let primaries = &all[..placement.shards.len()];
        let is_held = |lane: &u32| all.iter().all(|own| own.held_lanes.contains(lane));
        let rows = |table: usize| primaries.iter().filter_map(|own| own.rows.get(table)).sum();
        let waiting =
            |table: usize| primaries.iter().filter_map(|own| own.waiting_ids.get(table)).sum();
        Self {
            held_lanes: all[0].held_lanes.iter().copied().filter(is_held).collect(),
            rows: (0..all[0].rows.len()).map(rows).collect(),
            waiting_ids: (0..all[0].rows.len()).map(waiting).collect(),
            pushes: all.iter().map(|own| own.pushes).sum(),
            stale_steps: all.iter().map(|own| own.stale_steps).fold(0, u64::saturating_add),
            ..Self::of(all.into_iter().map(|own| own.applied).collect())
        }
    }

    /// Whether all have applied the same steps.
    pub(super) fn is_aligned(&self) -> bool {
        self.least.version() == self.anywhere.count()
    }

    /// The lowest step that some server lacks.
    pub(super) fn floor(&self) -> u64 {
        self.each.iter().map(StepSet::floor).min().unwrap_or(0)
    }

    /// The step that they are at, if they agree: all have every step before it, and none has any after.
    pub(super) fn common_step(&self) -> Option<u64> {
        Some(self.floor()).filter(|&floor| floor > 0 && floor == self.anywhere.end())
    }

    /// The runs of steps below `end` that some server lacks.
    pub(super) fn lacking(&self, end: u64) -> impl Iterator<Item = Range<u64>> {
        let gaps = self.each.iter().flat_map(|steps| steps.gaps(0..end));
        let joined = StepSet::from(Vec::from_iter(gaps.map(|gap| (gap.start, gap.end))));
        Vec::from(joined).into_iter().map(|(start, end)| start..end)
    }
}
