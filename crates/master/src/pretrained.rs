//! Writes the vectors of each table's `init_from` to the servers.

use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result};
use gradhive_data::{PretrainedRows, read_pretrained};
use gradhive_model::{Schema, Table};
use gradhive_rpc::Servers;
use tokio::sync::mpsc;

/// Does that for the `table` with this `number`, and gives its number of rows.
pub(crate) async fn load(
    servers: &Servers,
    (number, table): (usize, Table),
    job: (Settings, Arc<Schema>),
) -> Result<u64> {
    let ((sender, mut pieces), width) = (mpsc::channel(1), table.width);
    let reading = std::thread::spawn(move || {
        let (settings, schema) = job;
        let path =
            settings.tables[&table.name].init_from.as_ref().expect("only such a table is loaded");
        let send = |piece| sender.blocking_send(piece).map_err(Error::failed);
        read_pretrained(path, (&table, &schema), &settings, send)
            .map_err(|error| error.within("`init_from`"))
    });
    let mut count = 0;
    while let Some(PretrainedRows { values, rows }) = pieces.recv().await {
        servers.write_rows(number, width, values.ids(), &rows).await?;
        count += values.ids().len() as u64;
    }
    reading.join().map_err(|_| Error::failed("reading the vectors panicked"))?.map(|()| count)
}
