//! Splits pushes and pulls over the servers, and joins their answers.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{Either, try_join_all};
use gradhive_core::settings::Precision;
use gradhive_core::{Error, Result, ServerId};
use gradhive_model::internal::{
    Engine, Lookup, ModelSpec, Update, dense_share, partitions_of, row_ranges,
};
use gradhive_ps::Replica;
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::{self, Confirmation, Header};
use gradhive_rpc::proto::exchange_response::Outcome;
use gradhive_rpc::{CallError, Reply, Servers};
use parking_lot::Mutex;

use crate::feed::Prepared;
use crate::pack;

/// A minibatch's gradients, split by server.
pub(crate) struct Push(Vec<(exchange_request::Push, Vec<Chunk>)>);

/// What to read.
#[derive(Clone, Copy)]
pub(crate) struct Pull<'a> {
    pub step: u64,
    pub dense: bool,
    pub evaluation: bool,
    pub lookups: &'a [Lookup],
}

/// How a pull went.
pub(crate) enum Pulled {
    /// [`Link::unpack`] takes these.
    Values(Vec<Reply>),
    /// A server has applied the step, and is at this version.
    Past(u64),
    /// Every server has applied the step, from another worker.
    Applied,
    /// Ask again.
    Again,
}

/// The most that any server spent on each part of an exchange.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ServerTimes {
    pub push: Duration,
    pub wait: Duration,
}

/// By server id: the seconds that all calls took, without their waits for other workers.
#[derive(Clone, Debug, Default)]
pub(crate) struct CallTimes(Arc<Mutex<Vec<f64>>>);

impl CallTimes {
    pub(crate) fn seconds(&self) -> Vec<f64> {
        self.0.lock().clone()
    }

    async fn time(
        self,
        server: ServerId,
        call: impl Future<Output = Result<Reply, CallError>>,
    ) -> Result<Reply, CallError> {
        let (start, place) = (Instant::now(), server.0 as usize);
        let reply = call.await?;
        let own = start.elapsed().saturating_sub(Duration::from_micros(reply.header.wait_us));
        let mut all = self.0.lock();
        if all.len() <= place {
            all.resize(place + 1, 0.0);
        }
        all[place] += own.as_secs_f64();
        Ok(reply)
    }
}

/// The servers of one generation, as the compute thread sees them.
pub(crate) struct Link<'a> {
    pub servers: Servers,
    /// In an all-reduce job the servers are replicas. This is the worker's own, and has all its pulls.
    replica: Option<Replica>,
    spec: &'a ModelSpec,
    ranges: Vec<Range<usize>>,
    dense_len: usize,
    precision: Precision,
    times: CallTimes,
    /// Each server's version at the last pull of dense weights.
    pub versions: Vec<u64>,
    /// The master's factor on the schedule, as last heard.
    pub rate_scale: f64,
    /// For each table, whether each id of the last evaluation's pull has a row.
    pub stored: Vec<Vec<bool>>,
}

impl<'a> Link<'a> {
    pub(crate) fn new(
        (servers, replica): (Servers, Option<Replica>),
        spec: &'a ModelSpec,
        precision: Precision,
        times: CallTimes,
    ) -> Self {
        let (ranges, dense_len) = (spec.tensor_ranges(), spec.dense_len());
        let versions = vec![0; servers.count() as usize];
        Self {
            servers,
            replica,
            spec,
            ranges,
            dense_len,
            precision,
            times,
            versions,
            rate_scale: 1.0,
            stored: Vec::new(),
        }
    }

    /// The oldest version among the dense weights at hand.
    pub(crate) fn dense_version(&self) -> u64 {
        self.versions.iter().copied().min().unwrap_or(0)
    }

    /// Every server gets a push, even one with no rows, so that all of them count the step.
    /// `versions` are those that `update` was computed from.
    pub(crate) fn pack(
        &self,
        (step, lane): (u64, u32),
        versions: &[u64],
        prepared: &Prepared,
        update: &Update,
    ) -> Push {
        let absent = (0..).zip(&update.dense).filter(|(_, values)| values.is_none());
        let for_server = |(server, &base_version): (ServerId, _)| {
            let (mut chunks, mut rows) = (Vec::new(), Vec::new());
            let share = (self.share(server), self.precision);
            pack::dense((self.spec, &self.ranges), &update.dense, share, &mut chunks);
            for ((lookup, gradients), table) in
                prepared.lookups.iter().zip(&update.rows).zip(&self.spec.tables)
            {
                let span = self.span(server, lookup);
                let (ids, values) = pack::rows(&lookup.ids, gradients, span, table.width);
                rows.push(ids.len() as u32);
                chunks.extend([Chunk::of_values(values, self.precision), Chunk::of_ids(ids)]);
            }
            let header = exchange_request::Push {
                step,
                lane,
                base_version,
                loss: update.loss.mean,
                denominator: update.loss.denominator,
                records: prepared.batch.records() as u64,
                absent: absent.clone().map(|(tensor, _)| tensor).collect(),
                rows,
            };
            (header, chunks)
        };
        Push((0..).map(ServerId).zip(versions).map(for_server).collect())
    }

    /// One call to each server, all at once. When it ends, all have the push and confirmations.
    pub(crate) fn exchange(
        &self,
        push: Option<Push>,
        confirmations: &[Confirmation],
        pull: Option<Pull>,
    ) -> impl Future<Output = Result<(Pulled, ServerTimes), CallError>> + use<> {
        let generation = self.servers.generation();
        // Replicas need no confirmations, so only a push goes to all of them.
        let (callees, own) = match &self.replica {
            None => (self.servers.count(), None),
            Some(replica) if push.is_some() => (self.servers.count(), replica.rank(generation)),
            Some(_) => (pull.is_some().into(), Some(ServerId(0))),
        };
        let mut pushes = push.into_iter().flat_map(|push| push.0);
        let calls = try_join_all((0..callees).map(ServerId).map(|server| {
            let (push, chunks) = pushes.next().unzip();
            let mut chunks = chunks.unwrap_or_default();
            let reply_values = pull.map_or(0, |pull| self.reply_values(server, pull));
            let pull = pull.map(|Pull { step, dense, evaluation, lookups }| {
                let own = lookups.iter().map(|lookup| &lookup.ids[self.span(server, lookup)]);
                chunks.extend(own.clone().map(|ids| Chunk::of_ids(ids.to_vec())));
                let rows = own.map(|ids| ids.len() as u32).collect();
                // An evaluation scores the weights that would be exported.
                let bf16 = self.precision == Precision::Bf16 && !evaluation;
                exchange_request::Pull { step, dense, evaluation, rows, bf16 }
            });
            let header =
                Header { push, confirmations: confirmations.to_vec(), pull, ..Header::default() };
            let call = match self.replica.as_ref().filter(|_| own == Some(server)) {
                Some(replica) => Either::Left(
                    replica.clone().exchange(Header { generation: generation.0, ..header }, chunks),
                ),
                None => Either::Right(self.servers.exchange(server, header, chunks, reply_values)),
            };
            self.times.clone().time(server, call)
        }));
        async { calls.await.map(verdict) }
    }

    /// Gives `engine` the answers to `pull`.
    pub(crate) fn unpack(
        &mut self,
        pull: Pull,
        mut replies: Vec<Reply>,
        engine: &mut dyn Engine,
    ) -> Result<()> {
        let tables = row_ranges(pull.lookups, &self.spec.tables);
        for (server, Reply { header, values }) in (0..).map(ServerId).zip(&mut replies) {
            let (found, expected) = (values.count(), self.reply_values(server, pull));
            if found != expected {
                return Err(Error::failed(format!(
                    "ps {server} sent {found} values, not {expected}"
                )));
            }
            if pull.dense {
                values.take(&mut engine.dense_mut()[self.pulled_share(server)]);
                match self.replica {
                    Some(_) => self.versions.fill(header.version),
                    None => self.versions[server.0 as usize] = header.version,
                }
            }
            let rows = engine.rows_mut(tables.last().map_or(0, |last| last.end))?;
            for ((lookup, table), place) in pull.lookups.iter().zip(&self.spec.tables).zip(&tables)
            {
                let span = self.span(server, lookup);
                values.take(
                    &mut rows[place.start..][span.start * table.width..span.end * table.width],
                );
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
        for (server, reply) in (0..).map(ServerId).zip(replies) {
            let mut rest = reply.header.stored.as_slice();
            for (table, lookup) in tables.iter_mut().zip(lookups) {
                let own = rest.split_off(..self.span(server, lookup).len());
                table.extend_from_slice(own.ok_or_else(|| {
                    Error::failed(format!("ps {server} didn't say which ids have rows"))
                })?);
            }
        }
        Ok(tables)
    }

    fn share(&self, server: ServerId) -> Range<usize> {
        dense_share(self.dense_len, server, self.servers.count())
    }

    fn pulled_share(&self, server: ServerId) -> Range<usize> {
        if self.replica.is_some() { 0..self.dense_len } else { self.share(server) }
    }

    fn span(&self, server: ServerId, lookup: &Lookup) -> Range<usize> {
        lookup.span(partitions_of(server, self.servers.count()))
    }

    fn reply_values(&self, server: ServerId, pull: Pull) -> usize {
        let tables = pull.lookups.iter().zip(&self.spec.tables);
        let rows = tables.map(|(lookup, table)| self.span(server, lookup).len() * table.width);
        rows.sum::<usize>() + if pull.dense { self.pulled_share(server).len() } else { 0 }
    }
}

fn verdict(replies: Vec<Reply>) -> (Pulled, ServerTimes) {
    let headers = || replies.iter().map(|reply| &reply.header);
    let times = ServerTimes {
        push: Duration::from_micros(headers().map(|header| header.push_us).max().unwrap_or(0)),
        wait: Duration::from_micros(headers().map(|header| header.wait_us).max().unwrap_or(0)),
    };
    let with = |outcome| headers().filter(move |header| header.outcome() == outcome);
    let pulled = match with(Outcome::Past).map(|header| header.version).max() {
        Some(version) => Pulled::Past(version),
        None if with(Outcome::Done).count() < replies.len() => Pulled::Again,
        None if headers().all(|header| header.applied) => Pulled::Applied,
        None => Pulled::Values(replies),
    };
    (pulled, times)
}
