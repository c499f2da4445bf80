//! Connections to all the holders of a [`Placement`], and the reads and writes that span them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use gradhive_core::{Generation, Placement, Result, ServerId, ShardId, ShardRange};
use gradhive_model::partition::partition_of;
use gradhive_storage::WrittenFile;

use crate::exchange::StreamPool;
use crate::peer::Signed;
use crate::proto::{self, Chunk, exchange_request, read_request, write_request};
use crate::{
    CHUNK_BYTES, CallError, Outbound, Payload, Peer, Reply, ServerClient, Token, UnreadReply, Wire,
};

const CHUNK_VALUES: usize = CHUNK_BYTES / size_of::<f32>();

/// Time for a call that moves `bytes`, on a slow network and a busy server.
fn deadline(bytes: usize) -> Duration {
    const SLOWEST_BYTES_PER_S: usize = 4 << 20;
    Duration::from_secs(60 + (bytes / SLOWEST_BYTES_PER_S) as u64)
}

/// An exchange's request: what it asks, and its ids and gradients.
pub type Message = (exchange_request::Header, Vec<Chunk>);

/// The copies of a placement. Each is known by its place in [`Placement::copies`], which for a primary is
/// its shard's number, and for a worker's copy its rank.
#[derive(Clone)]
pub struct Servers {
    channels: Vec<Peer<Signed>>,
    /// On the same channels.
    peers: Vec<Peer<ServerClient>>,
    pools: Vec<Arc<StreamPool>>,
    /// The part of the model that is read from each and written to it. The backups come last, and have none.
    ranges: Vec<ShardRange>,
    addressees: Vec<(ServerId, ShardId)>,
    generation: Generation,
}

impl Servers {
    /// Connects lazily, with `timeout` as for [`Peer::master`].
    pub fn new(placement: &Placement, token: &Token, timeout: Duration) -> Result<Self> {
        let channels = placement.holders().map(|holder| Peer::signed(holder, token, timeout));
        let channels: Vec<_> = channels.collect::<Result<_>>()?;
        Ok(Self {
            peers: channels.iter().map(Peer::generated).collect(),
            pools: channels.iter().map(|_| Arc::default()).collect(),
            channels,
            ranges: placement.push_ranges(),
            addressees: placement.addressees().collect(),
            generation: placement.generation,
        })
    }

    /// The same channels, with calls that are retried for another length of time.
    #[must_use]
    pub fn retried_for(&self, longest: Duration) -> Self {
        let channels = Vec::from_iter(self.channels.iter().map(|peer| peer.retried_for(longest)));
        Self {
            peers: channels.iter().map(Peer::generated).collect(),
            pools: channels.iter().map(|_| Arc::default()).collect(),
            channels,
            ..self.clone()
        }
    }

    /// The generation that every call carries.
    pub fn generation(&self) -> Generation {
        self.generation
    }

    /// How many of them are not backups.
    pub fn primaries(&self) -> usize {
        self.ranges.len()
    }

    /// The id of the server that has the copy in `place`.
    pub fn id_at(&self, place: ServerId) -> ServerId {
        self.addressees[place.0 as usize].0
    }

    /// Each with its server's id.
    pub fn iter(&self) -> impl Iterator<Item = (ServerId, &Peer<ServerClient>)> {
        self.addressees.iter().map(|&(id, _)| id).zip(&self.peers)
    }

    /// The shard of the copy in `place`.
    pub fn shard_at(&self, place: ServerId) -> u32 {
        self.addressees[place.0 as usize].1.0
    }

    /// Makes one exchange with `server`, whose reply may hold up to `reply_values`. A `follower` goes
    /// out behind it, and is answered next.
    pub fn exchange(
        &self,
        server: ServerId,
        request: Message,
        reply_values: usize,
        follower: Option<Message>,
    ) -> impl Future<Output = Result<(Reply, Option<UnreadReply>), CallError>> + use<> {
        let sent: usize = request.1.iter().map(prost::Message::encoded_len).sum();
        let deadline = deadline(sent + reply_values * size_of::<f32>());
        let (generation, place) = (self.generation.0, server.0 as usize);
        let (shard, server) = (self.shard_at(server), self.id_at(server).0);
        let framed = move |(header, chunks): Message| {
            let header = exchange_request::Header { generation, server, shard, ..header };
            Outbound::new(&header, chunks.into_iter().map(Ok))
        };
        let (peer, pool) = (self.channels[place].clone(), self.pools[place].clone());
        async move {
            let attempt = |signed| {
                pool.exchange(signed, framed(request.clone()), follower.clone().map(framed))
            };
            peer.call(deadline, attempt).await
        }
    }

    /// Sets `values` from `offset` in the flat vector of dense values.
    pub async fn write_dense(&self, offset: usize, values: &[f32]) -> Result<(), CallError> {
        let writes = self.overlaps(offset..offset + values.len()).map(
            |(server, share_start, part)| async move {
                for start in part.clone().step_by(CHUNK_VALUES) {
                    let values = values
                        [start - offset..part.end.min(start + CHUNK_VALUES) - offset]
                        .to_vec();
                    let target = write_request::Target::DenseOffset((start - share_start) as u64);
                    self.write(server, target, Payload { ids: Vec::new(), values }).await?;
                }
                Ok(())
            },
        );
        try_join_all(writes).await.map(drop)
    }

    /// Sets rows of the `table`th table.
    pub async fn write_rows(
        &self,
        table: usize,
        width: usize,
        ids: &[u64],
        rows: &[f32],
    ) -> Result<(), CallError> {
        let target = write_request::Target::Table(table as u32);
        let mut pending = vec![Payload::default(); self.ranges.len()];
        for (&id, row) in ids.iter().zip(rows.chunks(width)) {
            let server = self.holder_of(partition_of(id));
            let payload = &mut pending[server.0 as usize];
            if payload.bytes() + size_of_val(&id) + size_of_val(row) > CHUNK_BYTES {
                self.write(server, target, std::mem::take(payload)).await?;
            }
            payload.ids.push(id);
            payload.values.extend_from_slice(row);
        }
        let rest =
            (0..).zip(pending).map(|(place, payload)| self.write(ServerId(place), target, payload));
        try_join_all(rest).await.map(drop)
    }

    /// Reads `range` of the flat vector of dense values.
    pub async fn read_dense(&self, range: Range<usize>) -> Result<Vec<f32>, CallError> {
        const VALUES_PER_CALL: usize = 16 * CHUNK_VALUES;
        let mut values = Vec::with_capacity(range.len());
        for (server, share_start, part) in self.overlaps(range) {
            for start in part.clone().step_by(VALUES_PER_CALL) {
                let [start, end] = [start, part.end.min(start + VALUES_PER_CALL)]
                    .map(|at| (at - share_start) as u64);
                let source = read_request::Source::Dense(read_request::Dense { start, end });
                values.extend(self.read(server, source).await?.values);
            }
        }
        Ok(values)
    }

    /// Reads one partition of the `table`th table.
    pub async fn read_partition(
        &self,
        table: usize,
        partition: usize,
    ) -> Result<Payload, CallError> {
        let source = read_request::Partition { table: table as u32, partition: partition as u32 };
        self.read(self.holder_of(partition), read_request::Source::Partition(source)).await
    }

    /// The server that has all of `partitions`, if one does.
    pub fn sole_holder(&self, partitions: &Range<usize>) -> Option<ServerId> {
        Some(self.holder_of(partitions.start))
            .filter(|&first| first == self.holder_of(partitions.end - 1))
    }

    /// Has `server` write some partitions of the `table`th table to an export's `file`. `None` if it can't.
    pub async fn export_rows(
        &self,
        server: ServerId,
        (table, partitions): (usize, Range<usize>),
        file: &Path,
    ) -> Result<Option<WrittenFile>> {
        let request = &proto::ExportRowsRequest {
            generation: self.generation.0,
            shard: self.shard_at(server),
            table: table as u32,
            partitions: partitions.to_wire(),
            file: file.to_string_lossy().into_owned(),
        };
        let attempt =
            |mut client: ServerClient| async move { client.export_rows(request.clone()).await };
        loop {
            let answer =
                self.peers[server.0 as usize].call(deadline(0), attempt).await?.into_inner();
            if answer.done {
                return Wire::from_wire(answer.file).map_err(gradhive_core::Error::failed);
            }
        }
    }

    fn holder_of(&self, partition: usize) -> ServerId {
        ServerId(self.ranges.partition_point(|range| range.partitions.end <= partition) as u32)
    }

    /// Each server with a part of `range`: the start of its share, and that part.
    fn overlaps(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (ServerId, usize, Range<usize>)> {
        (0..).map(ServerId).zip(&self.ranges).filter_map(move |(server, own)| {
            let share = &own.dense;
            let part = share.start.max(range.start)..share.end.min(range.end);
            (!part.is_empty()).then_some((server, share.start, part))
        })
    }

    /// `payload` fits one chunk.
    async fn write(
        &self,
        server: ServerId,
        target: write_request::Target,
        payload: Payload,
    ) -> Result<(), CallError> {
        let (generation, chunk) = (self.generation.0, payload.into_chunks().pop());
        let request = &proto::WriteRequest {
            generation,
            server: self.id_at(server).0,
            shard: self.shard_at(server),
            target: Some(target),
            chunk,
        };
        let attempt = |mut client: ServerClient| async move { client.write(request.clone()).await };
        self.peers[server.0 as usize].call(deadline(CHUNK_BYTES), attempt).await.map(drop)
    }

    async fn read(
        &self,
        server: ServerId,
        source: read_request::Source,
    ) -> Result<Payload, CallError> {
        const LARGE_PARTITION_BYTES: usize = 1 << 30;
        let (generation, shard) = (self.generation.0, self.shard_at(server));
        let request = proto::ReadRequest { generation, shard, source: Some(source) };
        let attempt = |mut client: ServerClient| async move {
            let (mut chunks, mut payload) =
                (client.read(request).await?.into_inner(), Payload::default());
            while let Some(chunk) = chunks.message().await? {
                payload.add(&chunk)?;
            }
            Ok(payload)
        };
        self.peers[server.0 as usize].call(deadline(LARGE_PARTITION_BYTES), attempt).await
    }
}
