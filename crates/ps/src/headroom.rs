//! Notices that the tables are about to outgrow memory, while the server can still say so.
//!
//! Left alone, it would be killed, be started again, and grow to the same size.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gradhive_core::quoted;
use gradhive_params::TableShard;
use parking_lot::Mutex;
use tonic::Status;

use crate::shard::Shard;

/// The least that the tables grow by between two measurements of free memory.
const STEP_BYTES: u64 = 4 << 20;
/// A measurement holds up the server for milliseconds. So the next waits until the tables have taken
/// one in this many of the free bytes, which is soon enough with dozens of servers on one machine.
const PARTS_OF_FREE: u64 = 64;
/// It never waits for more growth than this, since other programs take memory too.
const LONGEST_STEP_BYTES: u64 = 128 << 20;
/// Left for calls in flight.
const RESERVE_BYTES: u64 = 64 << 20;

/// Follows the size of one shard's tables.
#[derive(Default)]
pub(crate) struct Headroom {
    /// The most that they can have grown since they were last added up, which takes every lock.
    uncounted_bytes: AtomicU64,
    last: Mutex<Measurement>,
    /// Memory that it leaves free besides the reserve.
    spare_bytes: u64,
}

/// The last time that memory was found to be enough.
#[derive(Default)]
struct Measurement {
    table_bytes: u64,
    free_bytes: u64,
}

impl Headroom {
    /// For a copy that is being made. It gives up first, so that the shards in use don't have to.
    pub(crate) fn of_new_copy() -> Self {
        Self { spare_bytes: RESERVE_BYTES + 2 * LONGEST_STEP_BYTES, ..Self::default() }
    }

    /// Counts a push with so many `rows` for each table, and runs [`Self::check`] when enough have come.
    pub(crate) fn admit(&self, shard: &Shard, rows: &[u32]) -> Result<(), Status> {
        let each = shard.tables().iter().zip(rows);
        let coming: u64 = each.map(|(table, &rows)| table.row_bytes() * u64::from(rows)).sum();
        if self.uncounted_bytes.fetch_add(coming, Relaxed) + coming < STEP_BYTES {
            return Ok(());
        }
        self.check(shard)?;
        self.uncounted_bytes.store(0, Relaxed);
        Ok(())
    }

    /// Fails if free memory is under the reserve plus twice the growth since it was last measured.
    /// The rows that are copied for a checkpoint count as growth.
    pub(crate) fn check(&self, shard: &Shard) -> Result<(), Status> {
        let mut last = self.last.lock();
        let bytes: u64 = shard.tables().iter().map(TableShard::bytes).sum();
        last.table_bytes = bytes.min(last.table_bytes);
        let growth = bytes - last.table_bytes;
        if growth < (last.free_bytes / PARTS_OF_FREE).clamp(STEP_BYTES, LONGEST_STEP_BYTES) {
            return Ok(());
        }
        let needed = RESERVE_BYTES + self.spare_bytes + 2 * growth;
        match gradhive_process::bytes_until_killed() {
            // Smaller tables are not to blame for a machine that other programs have filled.
            Some(free) if free < needed && bytes >= RESERVE_BYTES => {
                Err(out_of_memory(shard, free))
            }
            free => {
                *last = Measurement { table_bytes: bytes, free_bytes: free.unwrap_or(0) };
                Ok(())
            }
        }
    }
}

fn out_of_memory(shard: &Shard, free: u64) -> Status {
    let tables = shard.config().spec.tables.iter().zip(shard.tables());
    let (declared, largest) = tables.max_by_key(|(_, own)| own.bytes()).expect("one has grown");
    Status::resource_exhausted(format!(
        "it is out of memory, with {} MB left: its part of table {} has {} rows, in about {} MB. \
         Give the servers more memory, spread more of them over more machines with --num-ps-pods, \
         or bound the table with max_rows or min_count",
        free / 1_000_000,
        quoted(&declared.name),
        largest.rows(),
        largest.bytes() / 1_000_000,
    ))
}
