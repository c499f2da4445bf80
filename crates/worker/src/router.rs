//! Splits pushes and pulls over the holders of a placement, and joins their replies. It does no I/O.

use std::ops::Range;

use gradhive_control::PullReply;
use gradhive_core::settings::Precision;
use gradhive_core::{Error, Generation, Placement, Result, ServerId, ShardRange};
use gradhive_model::engine::{Engine, Update};
use gradhive_model::lookup::{Lookup, row_ranges};
use gradhive_model::spec::ModelSpec;
use gradhive_rpc::Reply;
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::{self, Confirmation, Header};
use gradhive_rpc::proto::exchange_response::Outcome;

use crate::pack;

/// A minibatch's gradients, split by holder.
#[derive(Clone, Debug)]
pub struct Push(Vec<(exchange_request::Push, Vec<Chunk>)>);

/// What to read.
#[derive(Clone, Copy, Debug)]
pub struct Pull<'a> {
    /// The step to train, or the version to evaluate.
    pub step: u64,
    /// Whether the dense weights are wanted too.
    pub dense: bool,
    /// Whether it is for an evaluation.
    pub evaluation: bool,
    /// The rows of each table.
    pub lookups: &'a [Lookup],
}

/// Where a request goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// The holder with this place in the placement.
    Holder(ServerId),
    /// The worker's own copy of the model, which answers all its pulls in an all-reduce job.
    OwnCopy,
}

/// One holder's part of an exchange.
#[derive(Clone, Debug)]
pub struct ServerRequest {
    /// Where it goes.
    pub to: Destination,
    /// What it asks.
    pub header: Header,
    /// Its ids and gradients.
    pub chunks: Vec<Chunk>,
    /// How many values the reply will have.
    pub reply_values: usize,
}

/// A worker's view of one placement.
#[derive(Debug)]
pub struct Router<'a> {
    spec: &'a ModelSpec,
    tensor_ranges: Vec<Range<usize>>,
    precision: Precision,
    generation: Generation,
    /// The part of each gradient that goes to each holder.
    push_ranges: Vec<ShardRange>,
    /// Where each part of the weights is read from.
    sources: Vec<(Destination, ShardRange)>,
    /// For each holder, the version of its dense weights at the last pull of them.
    pub versions: Vec<u64>,
    /// The master's factor on the schedule, as last heard.
    pub rate_scale: f64,
    /// For each table, whether each id of the last evaluation's pull has a row.
    pub stored: Vec<Vec<bool>>,
}

impl<'a> Router<'a> {
    /// For a model of `spec`, whose values travel in `precision`.
    pub fn new(placement: &Placement, spec: &'a ModelSpec, precision: Precision) -> Self {
        let push_ranges = placement.push_ranges();
        let sources = match placement.is_on_workers() {
            true => vec![(Destination::OwnCopy, ShardRange::whole(spec.dense_len()))],
            false => {
                (0..).map(|id| Destination::Holder(ServerId(id))).zip(push_ranges.clone()).collect()
            }
        };
        Self {
            spec,
            tensor_ranges: spec.tensor_ranges(),
            precision,
            generation: placement.generation,
            versions: vec![0; push_ranges.len()],
            push_ranges,
            sources,
            rate_scale: 1.0,
            stored: Vec::new(),
        }
    }

    /// The oldest version among the dense weights at hand.
    pub fn dense_version(&self) -> u64 {
        self.versions.iter().copied().min().unwrap_or(0)
    }

    /// Every holder gets a push, even one with no rows, so that all of them count the step. `versions`
    /// are those that `update` was computed from, on a minibatch of `records` with these `lookups`.
    pub fn pack(
        &self,
        (step, lane): (u64, u32),
        versions: &[u64],
        (records, lookups): (usize, &[Lookup]),
        update: &Update,
    ) -> Push {
        let absent = (0..).zip(&update.dense).filter(|(_, values)| values.is_none());
        let part = |(range, &base_version): (&ShardRange, _)| {
            let (mut chunks, mut rows) = (Vec::new(), Vec::new());
            let share = (range.dense.clone(), self.precision);
            pack::dense((self.spec, &self.tensor_ranges), &update.dense, share, &mut chunks);
            for ((lookup, gradients), table) in
                lookups.iter().zip(&update.rows).zip(&self.spec.tables)
            {
                let (ids, values) =
                    pack::rows(&lookup.ids, gradients, span(lookup, range), table.width);
                rows.push(ids.len() as u32);
                chunks.extend([Chunk::of_values(values, self.precision), Chunk::of_ids(ids)]);
            }
            let header = exchange_request::Push {
                step,
                lane,
                base_version,
                loss: update.loss.mean,
                denominator: update.loss.denominator,
                records: records as u64,
                absent: absent.clone().map(|(tensor, _)| tensor).collect(),
                rows,
            };
            (header, chunks)
        };
        Push(self.push_ranges.iter().zip(versions).map(part).collect())
    }

    /// The requests of one exchange, which are all sent at once.
    pub fn requests(
        &self,
        push: Option<Push>,
        confirmations: &[(u32, u64)],
        pull: Option<Pull>,
    ) -> Vec<ServerRequest> {
        let blank = |to| {
            let server = if let Destination::Holder(id) = to { id.0 } else { 0 };
            let header = Header { generation: self.generation.0, server, ..Header::default() };
            ServerRequest { to, header, chunks: Vec::new(), reply_values: 0 }
        };
        let has_own_copy = self.sources[0].0 == Destination::OwnCopy;
        let holders =
            (0..self.push_ranges.len() as u32).map(|id| Destination::Holder(ServerId(id)));
        let mut requests = match (has_own_copy, &push) {
            // Copies need no confirmations, so only a push goes to all of them.
            (true, None) => Vec::from_iter(pull.map(|_| blank(Destination::OwnCopy))),
            _ => holders.map(blank).collect(),
        };
        for (request, (push, chunks)) in
            requests.iter_mut().zip(push.into_iter().flat_map(|own| own.0))
        {
            (request.header.push, request.chunks) = (Some(push), chunks);
        }
        for (request, (_, range)) in requests.iter_mut().zip(&self.sources) {
            let confirmations = confirmations.iter().filter(|_| !has_own_copy);
            request.header.confirmations =
                confirmations.map(|&(lane, until)| Confirmation { lane, until }).collect();
            let Some(pull @ Pull { step, dense, evaluation, lookups }) = pull else { continue };
            let ids = lookups.iter().map(|lookup| &lookup.ids[span(lookup, range)]);
            request.chunks.extend(ids.clone().map(|ids| Chunk::of_ids(ids.to_vec())));
            let rows = ids.map(|ids| ids.len() as u32).collect();
            // An evaluation scores the weights that would be exported.
            let bf16 = self.precision == Precision::Bf16 && !evaluation;
            request.header.pull =
                Some(exchange_request::Pull { step, dense, evaluation, rows, bf16 });
            request.reply_values = self.reply_values(range, pull);
        }
        requests
    }

    /// Gives `engine` the weights in the `replies` to `pull`.
    pub fn unpack(
        &mut self,
        pull: Pull,
        mut replies: Vec<Reply>,
        engine: &mut dyn Engine,
    ) -> Result<()> {
        let tables = row_ranges(pull.lookups, &self.spec.tables);
        for (id, ((source, range), Reply { header, values })) in
            self.sources.iter().zip(&mut replies).enumerate()
        {
            let (found, expected) = (values.count(), self.reply_values(range, pull));
            if found != expected {
                return Err(Error::failed(format!("ps {id} sent {found} values, not {expected}")));
            }
            if pull.dense {
                values.take(&mut engine.dense_mut()[range.dense.clone()]);
                match source {
                    Destination::OwnCopy => self.versions.fill(header.version),
                    Destination::Holder(_) => self.versions[id] = header.version,
                }
            }
            let rows = engine.rows_mut(tables.last().map_or(0, |last| last.end))?;
            for ((lookup, table), place) in pull.lookups.iter().zip(&self.spec.tables).zip(&tables)
            {
                let own = span(lookup, range);
                values
                    .take(&mut rows[place.start..][own.start * table.width..own.end * table.width]);
            }
            self.rate_scale = header.rate_scale;
        }
        if pull.evaluation {
            self.stored = self.join_stored(pull.lookups, &replies)?;
        }
        Ok(())
    }

    /// Each server has answered for its run of each table's ids.
    fn join_stored(&self, lookups: &[Lookup], replies: &[Reply]) -> Result<Vec<Vec<bool>>> {
        let mut tables = vec![Vec::new(); lookups.len()];
        for (id, ((_, range), reply)) in self.sources.iter().zip(replies).enumerate() {
            let mut rest = reply.header.stored.as_slice();
            for (table, lookup) in tables.iter_mut().zip(lookups) {
                let own = rest.split_off(..span(lookup, range).len());
                let silent = || Error::failed(format!("ps {id} didn't say which ids have rows"));
                table.extend_from_slice(own.ok_or_else(silent)?);
            }
        }
        Ok(tables)
    }

    fn reply_values(&self, range: &ShardRange, pull: Pull) -> usize {
        let tables = pull.lookups.iter().zip(&self.spec.tables);
        let rows = tables.map(|(lookup, table)| span(lookup, range).len() * table.width);
        rows.sum::<usize>() + if pull.dense { range.dense.len() } else { 0 }
    }
}

/// The positions in a lookup's ids that belong to `range`.
fn span(lookup: &Lookup, range: &ShardRange) -> Range<usize> {
    lookup.span(range.partitions.clone())
}

/// What each of `replies` means to the protocol.
pub fn pull_replies(replies: &[Reply]) -> Vec<PullReply> {
    let meaning = |Reply { header, .. }: &Reply| match header.outcome() {
        Outcome::Done if header.applied => PullReply::AlreadyApplied,
        Outcome::Done => PullReply::Values,
        Outcome::Past => PullReply::Past(header.version),
        Outcome::NotYet | Outcome::Unspecified => PullReply::NotYet,
    };
    replies.iter().map(meaning).collect()
}
