//! Splits pushes and pulls over the servers, and joins their answers.

use futures_util::future::try_join_all;
use gradhive_core::{Error, Result, ServerId};
use gradhive_model::internal::{Lookup, LossValue, ModelSpec, Update, dense_share, partitions_of};
use gradhive_rpc::proto::exchange_request::{self, Confirmation, Header};
use gradhive_rpc::proto::exchange_response::Outcome;
use gradhive_rpc::{CallError, Payload, Reply, Servers};

use crate::feed::Prepared;

/// A minibatch's gradients, split by server.
pub(crate) struct Push(Vec<(exchange_request::Push, Payload)>);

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

/// The servers of one generation, as the compute thread sees them.
pub(crate) struct Link {
    pub servers: Servers,
    dense_len: usize,
    widths: Vec<usize>,
    /// Each server's version at the last pull of dense weights.
    versions: Vec<u64>,
    /// The master's factor on the schedule, as last heard.
    pub rate_scale: f64,
}

impl Link {
    pub(crate) fn new(servers: Servers, spec: &ModelSpec) -> Self {
        let widths = spec.tables.iter().map(|table| table.width).collect();
        let versions = vec![0; servers.count() as usize];
        Self { servers, dense_len: spec.dense_len(), widths, versions, rate_scale: 1.0 }
    }

    /// The oldest version among the dense weights at hand.
    pub(crate) fn dense_version(&self) -> u64 {
        self.versions.iter().copied().min().unwrap_or(0)
    }

    /// Every server gets a push, even one with no rows, so that all of them count the step.
    pub(crate) fn pack(
        &self,
        (step, lane): (u64, u32),
        prepared: &Prepared,
        loss: LossValue,
        update: &Update,
    ) -> Push {
        let for_server = |(server, _): (ServerId, _)| {
            let dense = &update.dense[dense_share(self.dense_len, server, self.servers.count())];
            let (id_count, value_count) = self.sizes(server, &prepared.lookups);
            // The next pull's ids may follow.
            let mut ids = Vec::with_capacity(3 * id_count);
            let mut values = Vec::with_capacity(dense.len() + value_count);
            values.extend_from_slice(dense);
            let mut rows = Vec::with_capacity(self.widths.len());
            for ((lookup, gradients), width) in
                prepared.lookups.iter().zip(&update.rows).zip(&self.widths)
            {
                let (span, before) = (self.span(server, lookup), ids.len());
                let mut start = span.start;
                for run in gradients.present[span].chunk_by(|a, b| a == b) {
                    let end = start + run.len();
                    if run[0] {
                        ids.extend_from_slice(&lookup.ids[start..end]);
                        values.extend_from_slice(&gradients.values[start * width..end * width]);
                    }
                    start = end;
                }
                rows.push((ids.len() - before) as u32);
            }
            let header = exchange_request::Push {
                step,
                lane,
                base_version: self.versions[server.0 as usize],
                loss: loss.mean,
                denominator: loss.denominator,
                records: prepared.batch.records() as u64,
                absent: update.absent.clone(),
                rows,
            };
            (header, Payload { ids, values })
        };
        Push(self.servers.iter().map(for_server).collect())
    }

    /// One call to each server, all at once. When it returns, all have the push and confirmations.
    pub(crate) async fn exchange(
        &self,
        push: Option<Push>,
        confirmations: &[Confirmation],
        pull: Option<Pull<'_>>,
    ) -> Result<Pulled, CallError> {
        let mut pushes = push.into_iter().flat_map(|push| push.0);
        let calls = self.servers.iter().map(|(server, _)| {
            let (push, payload) = pushes.next().unzip();
            let mut payload = payload.unwrap_or_default();
            let reply_values = pull.map_or(0, |pull| self.reply_values(server, pull));
            let pull = pull.map(|Pull { step, dense, evaluation, lookups }| {
                let own = lookups.iter().map(|lookup| &lookup.ids[self.span(server, lookup)]);
                let rows = own
                    .inspect(|ids| payload.ids.extend_from_slice(ids))
                    .map(|ids| ids.len() as u32);
                exchange_request::Pull { step, dense, evaluation, rows: rows.collect() }
            });
            let header =
                Header { push, confirmations: confirmations.to_vec(), pull, ..Header::default() };
            self.servers.exchange(server, header, payload, reply_values)
        });
        let replies = try_join_all(calls).await?;
        let with = |outcome| replies.iter().filter(move |reply| reply.header.outcome() == outcome);
        Ok(match with(Outcome::Past).map(|reply| reply.header.version).max() {
            Some(version) => Pulled::Past(version),
            None if with(Outcome::Done).count() < replies.len() => Pulled::Again,
            None if replies.iter().all(|reply| reply.header.applied) => Pulled::Applied,
            None => Pulled::Values(replies),
        })
    }

    /// Puts the answers to `pull` in `dense`, and in each table's `rows`.
    pub(crate) fn unpack(
        &mut self,
        pull: Pull,
        replies: Vec<Reply>,
        dense: &mut [f32],
        rows: &mut [Vec<f32>],
    ) -> Result<()> {
        for ((rows, lookup), width) in rows.iter_mut().zip(pull.lookups).zip(&self.widths) {
            rows.resize(lookup.ids.len() * width, 0.0);
        }
        for (server, mut reply) in (0..).map(ServerId).zip(replies) {
            let (found, expected) = (reply.values.count(), self.reply_values(server, pull));
            if found != expected {
                return Err(Error::failed(format!(
                    "ps {server} sent {found} values, not {expected}"
                )));
            }

            if pull.dense {
                let share = dense_share(self.dense_len, server, self.servers.count());
                reply.values.take(&mut dense[share]);
                self.versions[server.0 as usize] = reply.header.version;
            }
            for ((lookup, rows), width) in pull.lookups.iter().zip(&mut *rows).zip(&self.widths) {
                let span = self.span(server, lookup);
                reply.values.take(&mut rows[span.start * width..span.end * width]);
            }
            self.rate_scale = reply.header.rate_scale;
        }
        Ok(())
    }

    fn span(&self, server: ServerId, lookup: &Lookup) -> std::ops::Range<usize> {
        lookup.span(partitions_of(server, self.servers.count()))
    }

    /// How many of the ids in `lookups` are `server`'s, and how many values their rows have.
    fn sizes(&self, server: ServerId, lookups: &[Lookup]) -> (usize, usize) {
        let counts = lookups.iter().map(|lookup| self.span(server, lookup).len()).zip(&self.widths);
        counts.fold((0, 0), |(ids, values), (count, width)| (ids + count, values + count * width))
    }

    fn reply_values(&self, server: ServerId, pull: Pull) -> usize {
        let dense = dense_share(self.dense_len, server, self.servers.count()).len();
        self.sizes(server, pull.lookups).1 + if pull.dense { dense } else { 0 }
    }
}
