//! Rows that were pulled while the minibatch before them was computed.
//!
//! Each server sends early only what the step in hand won't change. The usual pull then brings the rest.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use gradhive_core::{Error, Result};
use gradhive_model::lookup::Lookup;
use gradhive_rpc::proto::exchange_response::Outcome;
use gradhive_rpc::{Reply, Selection, Values};

/// About the CPU time that early pulls add to a minibatch, on the worker and its servers.
const COST: Duration = Duration::from_micros(400);
const PULLS_JUDGED: usize = 31;

/// Tells whether early pulls save more time than they take. For a small minibatch or on a very fast
/// network they don't. The results are the same either way.
#[derive(Debug, Default)]
pub(crate) struct Payoff {
    /// How long all the rows of each of the last pulls would have taken to arrive.
    recent: VecDeque<Duration>,
}

impl Payoff {
    /// Takes the `replies` to the pull of a minibatch whose rows have so many values.
    pub(crate) fn note(&mut self, replies: &[Reply], row_values: usize) {
        let arrived: usize = replies.iter().map(|reply| reply.values.count()).sum();
        let took = replies.iter().map(|reply| reply.transfer).max().unwrap_or_default();
        if self.recent.len() == PULLS_JUDGED {
            self.recent.pop_front();
        }
        self.recent.push_back(took.mul_f64(row_values as f64 / arrived.max(1) as f64));
    }

    /// It goes by a third of the pulls, since a busy machine holds up some of them on any network.
    pub(crate) fn is_worth_it(&self) -> bool {
        let slow = self.recent.iter().filter(|&&took| took > COST).count();
        self.recent.len() < PULLS_JUDGED || 3 * slow > PULLS_JUDGED
    }
}

/// An early pull, and what it has brought.
#[derive(Debug)]
pub struct EarlyPull {
    step: u64,
    /// For each table. A transform that draws from a generator of its own could give other ids for the
    /// same minibatch, so the ids themselves say which pull this is a part of.
    ids: Vec<Vec<u64>>,
    /// By server.
    replies: Vec<Option<Reply>>,
}

impl EarlyPull {
    pub(crate) fn new(step: u64, lookups: &[Lookup]) -> Self {
        Self { step, ids: lookups.iter().map(|own| own.ids.clone()).collect(), replies: Vec::new() }
    }

    /// Takes the reply of each server that gave one.
    #[must_use]
    pub fn answered(self, replies: impl IntoIterator<Item = Option<Reply>>) -> Self {
        let is_useful =
            |Reply { header, .. }: &Reply| header.outcome() == Outcome::Done && header.ticket != 0;
        Self { replies: replies.into_iter().map(|reply| reply.filter(is_useful)).collect(), ..self }
    }

    pub(crate) fn is_for(&self, step: u64, lookups: &[Lookup]) -> bool {
        self.step == step && self.ids.iter().eq(lookups.iter().map(|own| &own.ids))
    }

    /// What `server` knows it by, or 0 if that sent nothing.
    pub(crate) fn ticket(&self, server: usize) -> u64 {
        self.replies.get(server).and_then(Option::as_ref).map_or(0, |reply| reply.header.ticket)
    }

    pub(crate) fn take_reply(&mut self, server: usize) -> Option<Reply> {
        self.replies.get_mut(server)?.take()
    }
}

/// Where one server's rows of one table go: their range in the engine's buffer, and their width.
pub(crate) type Target = (Range<usize>, usize);

/// Fills the `targets` in `rows` from one server's `early` reply, and then from its `late` one.
pub(crate) fn merge(
    early: Reply,
    late: &mut Reply,
    targets: &[Target],
    rows: &mut [f32],
) -> Result<()> {
    let ids = targets.iter().map(|(range, width)| range.len() / width).sum();
    let [first, second] = [&early, &*late].map(|reply| Selection(reply.header.sent_rows.clone()));
    let is_whole = first.fits(ids) && second.fits(ids) && first.union(&second).count() == ids;
    if !is_whole || early.header.ticket != late.header.ticket {
        return Err(Error::failed("its early and late rows aren't those of the minibatch"));
    }
    // A row that is in both has changed in between.
    scatter((&first, &mut { early.values }), targets, rows)?;
    scatter((&second, &mut late.values), targets, rows)
}

fn scatter(
    (sent, values): (&Selection, &mut Values),
    targets: &[Target],
    rows: &mut [f32],
) -> Result<()> {
    let mut first_id = 0;
    for (range, width) in targets {
        let places = sent.within(first_id..first_id + range.len() / width);
        first_id += range.len() / width;
        let (source, row_bytes) = (values.split(places.len() * width), width * size_of::<f32>());
        if source.len() != places.len() * row_bytes {
            return Err(Error::failed("it sent too few rows"));
        }
        let target: &mut [u8] = bytemuck::cast_slice_mut(&mut rows[range.clone()]);
        for (place, row) in places.into_iter().zip(source.chunks_exact(row_bytes)) {
            target[place * row_bytes..][..row_bytes].copy_from_slice(row);
        }
    }
    Ok(())
}
