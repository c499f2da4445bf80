//! Splits pulls over the holders of a placement, and joins their replies. It does no I/O.

use std::ops::Range;

use gradhive_control::PullReply;
use gradhive_core::settings::{Settings, WirePrecision};
use gradhive_core::{Error, Generation, Placement, Result, ServerId, ShardRange};
use gradhive_model::Table;
use gradhive_model::engine::{Engine, Update};
use gradhive_model::lookup::{Lookup, row_ranges};
use gradhive_model::spec::ModelSpec;
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::{self, Confirmation};
use gradhive_rpc::proto::exchange_response::Outcome;
use gradhive_rpc::{Reply, Wire};

use crate::early::{self, EarlyPull, Target};
use crate::pack::Basis;
use crate::request::{Destination, ServerRequest};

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

/// A worker's view of one placement.
#[derive(Debug)]
pub struct Router<'a> {
    spec: &'a ModelSpec,
    precision: WirePrecision,
    generation: Generation,
    /// The tensors with no optimizer that this worker has never changed, such as frozen layers. Servers
    /// don't send them again, as long as no other worker changes them either.
    kept: Vec<u32>,
    /// Whether the engine has them as they were pulled.
    holds_kept: bool,
    /// Until then it isn't known which tensors the model writes to, and a prefetch would keep them too.
    has_trained: bool,
    /// Where each part of the weights is read from.
    sources: Vec<(Destination, ShardRange)>,
    /// They get every confirmation, and a pull of nothing, which waits for its step as any other does.
    backups: Vec<Destination>,
    /// That of the last pull.
    pub basis: Basis,
    /// The last early pull, once it has its replies.
    pub early: Option<EarlyPull>,
    /// The master's factor on the schedule, as last heard.
    pub rate_scale: f64,
    /// For each table, whether each id of the last evaluation's pull has a row.
    pub stored: Vec<Vec<bool>>,
}

impl<'a> Router<'a> {
    /// For a model of `spec`, in a job with these `settings`.
    pub fn new(placement: &Placement, spec: &'a ModelSpec, settings: &Settings) -> Self {
        let push_ranges = placement.push_ranges();
        let sources = match placement.is_on_workers() {
            true => vec![(Destination::OwnCopy, ShardRange::whole(spec.dense_len()))],
            false => {
                (0..).map(|id| Destination::Holder(ServerId(id))).zip(push_ranges.clone()).collect()
            }
        };
        Self {
            spec,
            precision: settings.wire_precision,
            generation: placement.generation,
            kept: (0..)
                .zip(&spec.tensors)
                .filter(|(_, own)| own.optimizer.is_none())
                .map(|(number, _)| number)
                .collect(),
            holds_kept: false,
            has_trained: false,
            basis: Basis {
                versions: vec![0; push_ranges.len()],
                tickets: vec![0; push_ranges.len()],
            },
            early: None,
            sources,
            backups: placement
                .backups()
                .map(|(place, _)| Destination::Holder(ServerId(place as u32)))
                .collect(),
            rate_scale: 1.0,
            stored: Vec::new(),
        }
    }

    /// The oldest version among the dense weights at hand.
    pub fn dense_version(&self) -> u64 {
        self.basis.versions.iter().copied().min().unwrap_or(0)
    }

    /// Must hear of every `update` that the engine makes, since that may have written to its buffers.
    pub fn note_update(&mut self, update: &Update) {
        self.kept.retain(|&tensor| update.dense[tensor as usize].is_none());
        self.has_trained = true;
    }

    /// The engine's dense values are no longer those that were pulled.
    pub fn discard_weights(&mut self) {
        self.holds_kept = false;
    }

    /// The requests of one exchange, which are all sent at once. [`Push::carrying`](crate::Push::carrying) adds a push to them.
    pub fn requests(&self, confirmations: &[(u32, u64)], pull: Option<Pull>) -> Vec<ServerRequest> {
        let has_own_copy = self.sources[0].0 == Destination::OwnCopy;
        // Copies need no confirmations.
        let sources = self.sources.iter().filter(|_| !has_own_copy || pull.is_some());
        let mut requests =
            Vec::from_iter(sources.map(|&(source, _)| ServerRequest::new(source, self.generation)));
        let pulled = pull.filter(|pull| !pull.evaluation);
        let early = self
            .early
            .as_ref()
            .filter(|own| pulled.is_some_and(|pull| own.is_for(pull.step, pull.lookups)));
        for (server, (request, (_, range))) in requests.iter_mut().zip(&self.sources).enumerate() {
            let confirmations = confirmations.iter().filter(|_| !has_own_copy);
            request.header.confirmations =
                confirmations.map(|&(lane, until)| Confirmation { lane, until }).collect();
            if let Some(pull) = pull {
                self.add_pull(request, range, pull).ticket =
                    early.map_or(0, |own| own.ticket(server));
            }
        }
        for &backup in &self.backups {
            let mut request = ServerRequest::new(backup, self.generation);
            request.header.confirmations.clone_from(&requests[0].header.confirmations);
            request.header.pull = pull.map(|pull| exchange_request::Pull {
                step: pull.step,
                evaluation: pull.evaluation,
                rows: vec![0; pull.lookups.len()],
                ..Default::default()
            });
            requests.push(request);
        }
        requests
    }

    /// Begins an early pull for a minibatch of `step`, unless it has no rows. It has a request for each server.
    pub fn early_requests(
        &self,
        step: u64,
        lookups: &[Lookup],
    ) -> Option<(EarlyPull, Vec<ServerRequest>)> {
        let pull = Pull { step, dense: false, evaluation: false, lookups };
        let request = |(source, range): &(Destination, ShardRange)| {
            let mut request = ServerRequest::new(*source, self.generation);
            self.add_pull(&mut request, range, pull).early = true;
            request
        };
        let has_rows = lookups.iter().any(|lookup| !lookup.ids.is_empty());
        has_rows
            .then(|| (EarlyPull::new(step, lookups), self.sources.iter().map(request).collect()))
    }

    fn add_pull<'r>(
        &self,
        request: &'r mut ServerRequest,
        range: &ShardRange,
        pull @ Pull { step, dense, evaluation, lookups }: Pull,
    ) -> &'r mut exchange_request::Pull {
        let ids = lookups.iter().map(|lookup| &lookup.ids[span(lookup, range)]);
        request.pulled_ids.extend(ids.clone().map(|ids| Chunk::of_ids(ids.to_vec())));
        request.reply_values = self.reply_values(range, pull);
        // An evaluation scores the weights that would be exported.
        let precision = if evaluation { WirePrecision::Float32 } else { self.precision };
        request.header.pull.insert(exchange_request::Pull {
            step,
            dense,
            evaluation,
            rows: ids.map(|ids| ids.len() as u32).collect(),
            precision: precision.to_wire(),
            early: false,
            ticket: 0,
            kept: if dense && self.holds_kept && self.has_trained {
                self.kept.clone()
            } else {
                Vec::new()
            },
        })
    }

    /// Gives `engine` the weights in the `replies` to `pull`.
    pub fn unpack(
        &mut self,
        pull: Pull,
        mut replies: Vec<Reply>,
        engine: &mut dyn Engine,
    ) -> Result<()> {
        let (tables, mut early) = (row_ranges(pull.lookups, &self.spec.tables), self.early.take());
        for (id, ((source, range), reply)) in self.sources.iter().zip(&mut replies).enumerate() {
            let is_late = !reply.header.sent_rows.is_empty();
            let dense = self.spec.runs_without(&reply.header.unchanged, &range.dense);
            let left_out = range.dense.len() - dense.iter().map(Range::len).sum::<usize>();
            let (found, expected) =
                (reply.values.count() + left_out, self.reply_values(range, pull));
            if found != expected && !is_late {
                return Err(Error::failed(format!("ps {id} sent {found} values, not {expected}")));
            }
            if pull.dense {
                dense.into_iter().for_each(|run| reply.values.take(engine.dense_part_mut(run)));
                match source {
                    Destination::OwnCopy => self.basis.versions.fill(reply.header.version),
                    Destination::Holder(_) => self.basis.versions[id] = reply.header.version,
                }
            }
            let rows = engine.rows_mut(tables.last().map_or(0, |last| last.end))?;
            let targets = self.targets(pull.lookups, &tables, range);
            if is_late {
                let first = early.as_mut().and_then(|early| early.take_reply(id));
                let first =
                    first.ok_or_else(|| Error::failed("it left out rows that it never sent"));
                let merged = first.and_then(|first| early::merge(first, reply, &targets, rows));
                merged.map_err(|error| error.within(format!("ps {id}")))?;
            } else {
                targets.into_iter().for_each(|(target, _)| reply.values.take(&mut rows[target]));
            }
            (self.basis.tickets[id], self.rate_scale) =
                (reply.header.ticket, reply.header.rate_scale);
        }
        // An evaluation gives no update, so nothing would tell of a write to a buffer.
        self.holds_kept = (self.holds_kept || pull.dense) && !pull.evaluation;
        if pull.evaluation {
            self.stored = self.join_stored(pull.lookups, &replies)?;
        }
        Ok(())
    }

    /// Where the rows of the shard with `range` go, when each table's lie at its place in `tables`.
    fn targets(
        &self,
        lookups: &[Lookup],
        tables: &[Range<usize>],
        range: &ShardRange,
    ) -> Vec<Target> {
        let target = |((lookup, place), table): ((_, &Range<usize>), &Table)| {
            let own = span(lookup, range);
            (
                place.start + own.start * table.width..place.start + own.end * table.width,
                table.width,
            )
        };
        lookups.iter().zip(tables).zip(&self.spec.tables).map(target).collect()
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
        Outcome::NotYet | Outcome::UnknownTicket | Outcome::Unspecified => PullReply::NotYet,
    };
    replies.iter().map(meaning).collect()
}
