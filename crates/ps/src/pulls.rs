//! What a server remembers of a minibatch from one exchange to the next: its ids, and which of its rows
//! the worker still lacks.

use gradhive_rpc::proto::exchange_request::Header;
use parking_lot::Mutex;

use crate::changes::ComingChanges;
use crate::received::Received;
use crate::refusal::{Refusal, require};
use crate::request::{Pull, Push, Timing};
use crate::shard::Shard;
use crate::tickets::{Remembered, Tickets};

#[derive(Debug, Default)]
pub(crate) struct Pulls {
    tickets: Mutex<Tickets>,
    changes: ComingChanges,
}

impl Pulls {
    /// Gives `received` the ids that the tickets of `header` stand for. False if one is forgotten.
    pub(crate) fn recall(&self, header: &Header, received: &mut Received) -> Result<bool, Refusal> {
        let tickets = self.tickets.lock();
        if let Some(push) = header.push.as_ref().filter(|push| push.omits_ids) {
            let Some(kept) = tickets.get(push.ticket) else { return Ok(false) };
            require(
                (kept.step, &kept.rows) == (push.step, &push.rows),
                "the ticket is not this push's",
            )?;
            received.pushed_ids = kept.ids;
        }
        if let Some(pull) = header.pull.as_ref().filter(|pull| pull.ticket != 0) {
            let Some(kept) = tickets.get(pull.ticket) else { return Ok(false) };
            let is_same = (kept.step, &kept.rows) == (pull.step, &pull.rows);
            require(is_same && kept.changes.is_some(), "the ticket is not this pull's")?;
            (received.pulled_ids, received.changes) = (kept.ids, kept.changes);
        }
        Ok(true)
    }

    /// Must come before `push` can be applied, so that no late pull misses one of its rows. A push
    /// that omits its ids needs none of this, since they were noted when they were pulled.
    pub(crate) fn note_push(&self, shard: &Shard, push: &Push) {
        self.note_ids(shard, push.step, &push.ids);
    }

    /// The push with this ticket has been taken.
    pub(crate) fn forget(&self, ticket: u64) {
        self.tickets.lock().forget(ticket);
    }

    /// For a `pull` that is about to be answered: its ticket, and whether each id's row is sent, unless
    /// all are.
    pub(crate) fn answer(&self, shard: &Shard, pull: &Pull) -> (u64, Option<Vec<bool>>) {
        if pull.evaluation || pull.ids.is_empty() {
            return (0, None);
        }
        let changes = match &pull.timing {
            Timing::Late { ticket, changes } => {
                return (*ticket, Some(may_change(shard, pull, changes.includes(&pull.ids))));
            }
            Timing::Early => {
                self.tickets.lock().forget_early_before(shard.version().saturating_sub(1));
                let expected = expected_ids(shard, &pull.ids);
                Some(self.changes.leading_to(pull.step, shard.version(), expected))
            }
            Timing::Whole => None,
        };
        // Its rows will be pushed. Knowing that now keeps the next step's early pulls from sending them
        // for nothing.
        self.note_ids(shard, pull.step, &pull.ids);
        let stays = changes.as_ref().map(|changes| {
            let late = may_change(shard, pull, changes.includes(&pull.ids));
            late.into_iter().map(|is_late| !is_late).collect()
        });
        let (step, rows, ids) = (pull.step, pull.rows.clone(), pull.ids.clone());
        (self.tickets.lock().issue(Remembered { step, rows, ids, changes }), stays)
    }

    fn note_ids(&self, shard: &Shard, step: u64, ids: &[u64]) {
        let version = shard.version();
        if shard.config().sync_tolerance == Some(0)
            && !ids.is_empty()
            && (version..version + 2).contains(&step)
        {
            self.changes.leading_to(step + 1, version, expected_ids(shard, ids)).add(ids);
        }
    }
}

/// In a step, going by those of one of its minibatches.
fn expected_ids(shard: &Shard, ids: &[u64]) -> usize {
    ids.len() * shard.config().plan.lanes as usize
}

/// Adds to the rows that are `pushed` all those of a table that removes rows, which any step may do.
fn may_change(shard: &Shard, pull: &Pull, mut pushed: Vec<bool>) -> Vec<bool> {
    let mut start = 0;
    for (table, &rows) in shard.tables().iter().zip(&pull.rows) {
        if table.removes_rows() {
            pushed[start..][..rows as usize].fill(true);
        }
        start += rows as usize;
    }
    pushed
}
