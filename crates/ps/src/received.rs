//! The ids and values of one request, sorted into its parts as they arrive.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use gradhive_model::spec::ShardConfig;
use gradhive_rpc::Values;
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::Header;
use tonic::Status;

use crate::changes::Changes;
use crate::refusal::{Refusal, require};

/// Beyond the dense share, memory grows with what arrives, not with what a header claims.
const RESERVED_IDS: usize = 1 << 22;

/// How much of each part has yet to come.
#[derive(Debug, Default, PartialEq)]
struct Awaited {
    pushed_ids: usize,
    pulled_ids: usize,
    /// Runs of the dense share, counted from its start.
    dense: VecDeque<Range<usize>>,
    /// The dense ones too.
    values: usize,
}

/// What has followed a header.
#[derive(Debug)]
pub struct Received {
    /// Either list may be one that the server had kept, if the header has its ticket.
    pub(crate) pushed_ids: Arc<Vec<u64>>,
    pub(crate) pulled_ids: Arc<Vec<u64>>,
    /// What was kept with the pull's ticket.
    pub(crate) changes: Option<Arc<Changes>>,
    pub(crate) dense: Vec<f32>,
    /// Of rows. They are applied from the buffers that they arrived in.
    pub(crate) gradients: Values,
    awaited: Awaited,
}

impl Received {
    /// Nothing yet, of what `header` announces.
    pub fn new(header: &Header, config: &ShardConfig) -> Result<Self, Refusal> {
        let tables = &config.spec.tables;
        let ids = |rows: &[u32], are_omitted: bool| {
            require(rows.len() == tables.len(), "each table needs a count of rows")?;
            Ok(if are_omitted { 0 } else { rows.iter().map(|&rows| rows as usize).sum() })
        };
        let mut awaited = Awaited::default();
        if let Some(pull) = &header.pull {
            awaited.pulled_ids = ids(&pull.rows, pull.ticket != 0)?;
        }
        if let Some(push) = &header.push {
            let in_rows =
                push.rows.iter().zip(tables).map(|(&rows, table)| rows as usize * table.width);
            awaited.pushed_ids = ids(&push.rows, push.omits_ids)?;
            let share = &config.range.dense;
            let runs = config.spec.runs_without(&push.absent, share).into_iter();
            awaited.dense =
                runs.map(|run| run.start - share.start..run.end - share.start).collect();
            awaited.values = awaited.dense.iter().map(Range::len).chain(in_rows).sum();
        }
        Ok(Self {
            pushed_ids: Vec::with_capacity(awaited.pushed_ids.min(RESERVED_IDS)).into(),
            pulled_ids: Vec::with_capacity(awaited.pulled_ids.min(RESERVED_IDS)).into(),
            changes: None,
            dense: Vec::with_capacity(awaited.dense.back().map_or(0, |run| run.end)),
            gradients: Values::default(),
            awaited,
        })
    }

    /// All of a request that needs no network.
    pub fn of_chunks(
        header: &Header,
        config: &ShardConfig,
        chunks: impl IntoIterator<Item = Chunk>,
    ) -> Result<Self, Status> {
        let mut this = Self::new(header, config)?;
        chunks.into_iter().try_for_each(|chunk| this.add(chunk)).map(|()| this)
    }

    /// Takes the next chunk.
    pub fn add(&mut self, mut chunk: Chunk) -> Result<(), Status> {
        chunk.check()?;
        let (awaited, values) = (&mut self.awaited, chunk.value_count());
        awaited.pushed_ids -=
            chunk.move_ids(Arc::make_mut(&mut self.pushed_ids), awaited.pushed_ids);
        awaited.pulled_ids -=
            chunk.move_ids(Arc::make_mut(&mut self.pulled_ids), awaited.pulled_ids);
        require(chunk.ids.is_empty() && values <= awaited.values, "the payload is too long")?;
        awaited.values -= values;
        self.gradients.add(chunk)?;
        let mut left = values;
        while let Some(run) = awaited.dense.front_mut().filter(|_| left > 0) {
            // Zeros stand for absent tensors, and nothing reads them.
            self.dense.resize(run.start, 0.0);
            let count = left.min(run.len());
            self.gradients.move_to(&mut self.dense, count);
            (run.start, left) = (run.start + count, left - count);
            if Range::is_empty(run) {
                awaited.dense.pop_front();
            }
        }
        Ok(())
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.awaited == Awaited::default()
    }

    pub(crate) fn value_count(&self) -> usize {
        self.dense.len() + self.gradients.count()
    }
}
