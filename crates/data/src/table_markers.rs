//! The names that show that a folder may be a [table](crate::tables).

pub(crate) const DELTA_LOG: &str = "_delta_log";
pub(crate) const SPARK_LOG: &str = "_spark_metadata";
pub(crate) const HUDI_LOG: &str = ".hoodie";
pub(crate) const ICEBERG_LOG: &str = "metadata";
pub(crate) const DATABRICKS_STARTED: &str = "_started_";
pub(crate) const DATABRICKS_COMMITTED: &str = "_committed_";

/// Whether a folder with something called `name` in it may be a table.
pub(crate) fn is_marker(name: &str) -> bool {
    [DELTA_LOG, SPARK_LOG, HUDI_LOG, ICEBERG_LOG].contains(&name) || is_databricks_marker(name)
}

pub(crate) fn is_databricks_marker(name: &str) -> bool {
    (name.starts_with(DATABRICKS_STARTED) || name.starts_with(DATABRICKS_COMMITTED))
        && !name.contains('=')
}
