//! A server's `/metrics`.

use gradhive_process::MetricsSnapshot;

use crate::shard::Shard;

pub(crate) fn fill(snapshot: &mut MetricsSnapshot, shard: &Shard) {
    let staleness = shard.staleness();
    for (name, help, value) in [
        ("gradhive_ps_steps", "Steps that this server has applied.", shard.version()),
        (
            "gradhive_ps_dense_values",
            "Its share of the dense weights.",
            shard.dense_values() as u64,
        ),
        ("gradhive_ps_pushes_total", "Pushes applied since it was loaded.", staleness.pushes),
        ("gradhive_ps_staleness_steps_total", "Their staleness, added up.", staleness.steps),
    ] {
        snapshot.put(name, help, value as f64);
    }
    for (declared, table) in shard.config().spec.tables.iter().zip(shard.tables()) {
        let labels = [("table", declared.name.as_str())];
        let (rows, waiting) = (table.rows() as f64, table.waiting_ids() as f64);
        snapshot.put_with("gradhive_ps_table_rows", "Its rows of a table.", &labels, rows);
        let help = "Its ids of a table that have been seen too seldom for a row.";
        snapshot.put_with("gradhive_ps_table_waiting_ids", help, &labels, waiting);
    }
}
