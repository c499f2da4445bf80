//! A server's `/metrics`.

use std::sync::Arc;

use gradhive_params::TableShard;
use gradhive_process::MetricsSnapshot;

use crate::loaded::Loaded;
use crate::shard::Shard;

/// The figures are over all of a server's `copies`.
pub(crate) fn fill(snapshot: &mut MetricsSnapshot, copies: &[Arc<Loaded>]) {
    let shards = || copies.iter().map(|loaded| &loaded.shard);
    let Some(slowest) = shards().min_by_key(|shard| shard.version()) else { return };
    let total = |figure: fn(&Shard) -> u64| shards().map(figure).fold(0, u64::saturating_add);
    for (name, help, value) in [
        ("gradhive_ps_steps", "Steps that this server has applied.", slowest.version()),
        (
            "gradhive_ps_dense_values",
            "Its share of the dense weights.",
            total(|shard| shard.dense_values() as u64),
        ),
        (
            "gradhive_ps_pushes_total",
            "Pushes applied since it was loaded.",
            total(|shard| shard.staleness().pushes),
        ),
        (
            "gradhive_ps_staleness_steps_total",
            "Their staleness, added up.",
            total(|shard| shard.staleness().steps),
        ),
    ] {
        snapshot.put(name, help, value as f64);
    }
    for (table, declared) in slowest.config().spec.tables.iter().enumerate() {
        let labels = [("table", declared.name.as_str())];
        let total = |figure: fn(&TableShard) -> u64| {
            shards().map(|shard| figure(&shard.tables()[table])).sum::<u64>() as f64
        };
        let (rows, waiting) = (total(TableShard::rows), total(TableShard::waiting_ids));
        snapshot.put_with("gradhive_ps_table_rows", "Its rows of a table.", &labels, rows);
        let help = "Its ids of a table that have been seen too seldom for a row.";
        snapshot.put_with("gradhive_ps_table_waiting_ids", help, &labels, waiting);
    }
}
