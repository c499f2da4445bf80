//! The ids and values of one request, sorted into its parts as they arrive.

use gradhive_model::spec::ShardConfig;
use gradhive_rpc::Values;
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::Header;
use tonic::Status;

use crate::refusal::{Refusal, require};

/// Beyond the dense share, memory grows with what arrives, not with what a header claims.
const RESERVED_IDS: usize = 1 << 22;

/// How much of each part has yet to come.
#[derive(Debug, Default, PartialEq)]
struct Awaited {
    pushed_ids: usize,
    pulled_ids: usize,
    dense: usize,
    /// The dense ones too.
    values: usize,
}

/// What has followed a header.
#[derive(Debug)]
pub struct Received {
    pub(crate) pushed_ids: Vec<u64>,
    pub(crate) pulled_ids: Vec<u64>,
    pub(crate) dense: Vec<f32>,
    /// Of rows. They are applied from the buffers that they arrived in.
    pub(crate) gradients: Values,
    awaited: Awaited,
}

impl Received {
    /// Nothing yet, of what `header` announces.
    pub fn new(header: &Header, config: &ShardConfig) -> Result<Self, Refusal> {
        let tables = &config.spec.tables;
        let ids = |rows: &[u32]| {
            require(rows.len() == tables.len(), "each table needs a count of rows")?;
            Ok(rows.iter().map(|&rows| rows as usize).sum())
        };
        let mut awaited = Awaited::default();
        if let Some(pull) = &header.pull {
            awaited.pulled_ids = ids(&pull.rows)?;
        }
        if let Some(push) = &header.push {
            let in_rows =
                push.rows.iter().zip(tables).map(|(&rows, table)| rows as usize * table.width);
            awaited.pushed_ids = ids(&push.rows)?;
            awaited.dense = config.range.dense.len();
            awaited.values = awaited.dense + in_rows.sum::<usize>();
        }
        Ok(Self {
            pushed_ids: Vec::with_capacity(awaited.pushed_ids.min(RESERVED_IDS)),
            pulled_ids: Vec::with_capacity(awaited.pulled_ids.min(RESERVED_IDS)),
            dense: Vec::with_capacity(awaited.dense),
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
        awaited.pushed_ids -= chunk.move_ids(&mut self.pushed_ids, awaited.pushed_ids);
        awaited.pulled_ids -= chunk.move_ids(&mut self.pulled_ids, awaited.pulled_ids);
        require(chunk.ids.is_empty() && values <= awaited.values, "the payload is too long")?;
        let dense = values.min(awaited.dense);
        (awaited.values, awaited.dense) = (awaited.values - values, awaited.dense - dense);
        self.gradients.add(chunk)?;
        self.gradients.move_to(&mut self.dense, dense);
        Ok(())
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.awaited == Awaited::default()
    }

    pub(crate) fn value_count(&self) -> usize {
        self.dense.len() + self.gradients.count()
    }
}
