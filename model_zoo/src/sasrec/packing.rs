//! Lays a minibatch's histories end to end in rows of one length.
//!
//! Most histories are far shorter than the longest, so padding each to that would waste most of the work.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Where each item of each history lies. A *slot* is a place in the rows, counted through all of them.
#[derive(Debug, PartialEq)]
pub struct Packing {
    pub rows: usize,
    /// Of a row, which is that of the longest history.
    pub length: usize,
    /// For each history, the slot of its first item. The others follow it.
    pub starts: Vec<usize>,
}

impl Packing {
    /// Puts each history, the longest first, in the row that it fills best.
    pub fn new(lengths: &[usize]) -> Self {
        let length = lengths.iter().copied().max().unwrap_or(0).max(1);
        let mut order = Vec::from_iter((0..lengths.len()).filter(|&history| lengths[history] > 0));
        order.sort_by_key(|&history| Reverse(lengths[history]));
        let mut packing = Self { rows: 0, length, starts: vec![0; lengths.len()] };
        let mut by_room = BTreeMap::<usize, Vec<usize>>::new();
        for history in order {
            let fitting = by_room
                .range_mut(lengths[history]..)
                .find_map(|(&room, rows)| Some((room, rows.pop()?)));
            let (room, row) = fitting.unwrap_or((length, packing.rows));
            packing.rows = packing.rows.max(row + 1);
            packing.starts[history] = (row + 1) * length - room;
            by_room.entry(room - lengths[history]).or_default().push(row);
        }
        packing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn histories_fill_their_rows_and_never_overlap_or_cross_one() {
        let packing = Packing::new(&[2, 5, 0, 3, 4, 1]);
        assert_eq!(packing, Packing { rows: 3, length: 5, starts: vec![13, 0, 0, 10, 5, 9] });
        assert_eq!(Packing::new(&[0, 0]).rows, 0);
    }
}
