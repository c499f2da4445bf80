//! The ids of recent pulls, kept so that a minibatch's ids cross the network once.
//!
//! A pull's reply has a *ticket*, which the worker's later calls give in place of the ids. A server
//! may forget any ticket, and the worker then sends the ids again.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::changes::Changes;

/// Room for two minibatches from each of thousands of workers. The ids take up to 64 MiB.
const MOST_TICKETS: u64 = 1 << 13;
const MOST_IDS: usize = 1 << 23;

/// What a ticket stands for.
#[derive(Clone, Debug)]
pub(crate) struct Remembered {
    pub step: u64,
    /// For each table.
    pub rows: Vec<u32>,
    pub ids: Arc<Vec<u64>>,
    /// If it was an early pull, what decided which rows it left out.
    pub changes: Option<Arc<Changes>>,
}

#[derive(Debug, Default)]
pub(crate) struct Tickets {
    kept: BTreeMap<u64, Remembered>,
    last: u64,
    ids: usize,
}

impl Tickets {
    /// Gives 0, which on the wire means no ticket, if there is no room. To forget the oldest instead would
    /// lose the one that is needed next, and its whole push would be sent twice.
    pub(crate) fn issue(&mut self, pull: Remembered) -> u64 {
        self.last += 1;
        // By now nobody will hand it in.
        self.forget(self.last.saturating_sub(MOST_TICKETS));
        if self.ids + pull.ids.len() > MOST_IDS {
            return 0;
        }
        self.ids += pull.ids.len();
        self.kept.insert(self.last, pull);
        self.last
    }

    /// Forgets the early pulls for steps before `step`. A worker that lags never hands them in, and each
    /// keeps a filter alive.
    pub(crate) fn forget_early_before(&mut self, step: u64) {
        self.kept.retain(|_, pull| {
            let is_over = pull.changes.is_some() && pull.step < step;
            self.ids -= if is_over { pull.ids.len() } else { 0 };
            !is_over
        });
    }

    pub(crate) fn get(&self, ticket: u64) -> Option<Remembered> {
        self.kept.get(&ticket).cloned()
    }

    pub(crate) fn forget(&mut self, ticket: u64) {
        self.ids -= self.kept.remove(&ticket).map_or(0, |pull| pull.ids.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pull(ids: usize) -> Remembered {
        Remembered { step: 0, rows: vec![], ids: vec![0; ids].into(), changes: None }
    }

    #[test]
    fn a_full_server_keeps_the_tickets_that_it_gave_until_they_are_old() {
        let (mut tickets, large) = (Tickets::default(), pull(MOST_IDS / 4));
        let issued = Vec::from_iter((0..MOST_TICKETS).map(|_| tickets.issue(large.clone())));
        assert!(issued[..4].iter().all(|&ticket| tickets.get(ticket).is_some()));
        assert!(issued[4..].iter().all(|&ticket| ticket == 0));
        assert!(tickets.issue(large) != 0 && tickets.get(issued[0]).is_none());
    }

    #[test]
    fn tickets_that_nobody_hands_in_take_bounded_memory() {
        let mut tickets = Tickets::default();
        (0..2 * MOST_TICKETS).for_each(|_| assert_ne!(tickets.issue(pull(1)), 0));
        assert_eq!(tickets.ids as u64, MOST_TICKETS);
        let changes = Some(crate::changes::ComingChanges::default().leading_to(1, 0, 1));
        let early = tickets.issue(Remembered { changes, ..pull(5) });
        tickets.forget_early_before(0);
        assert!(tickets.get(early).is_some());
        tickets.forget_early_before(1);
        assert!(tickets.get(early).is_none() && tickets.ids as u64 == MOST_TICKETS - 1);
    }
}
