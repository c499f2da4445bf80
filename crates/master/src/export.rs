//! Moves a model between the servers and an export.
//!
//! Which file holds what depends only on the model, so any number of servers gives the same bytes.
//! A server writes each large file whose rows are all its own. The master writes the rest, one at a time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use gradhive_core::{PARTITIONS, Result};
use gradhive_model::Table;
use gradhive_model::spec::ModelSpec;
use gradhive_model::warm_start::{Inheritance, Reshaping};
use gradhive_rpc::Servers;
use gradhive_storage::{Export, ExportWriter, TablePart, WrittenFile};
use tokio::sync::mpsc;

use crate::store_thread::StoreThread;

/// The master holds a little more than this in memory. A single dense tensor may be larger.
const FILE_BYTES: usize = 256 << 20;
/// Each is a copy of a partition, on its server and here.
const READS_AT_ONCE: usize = 4;

/// A smaller table isn't worth the further requests that sharing an export takes in an object store.
const SHARED_TABLE_BYTES: usize = 16 << 20;
/// One can be sorted while the other waits for the disk.
const FILES_AT_ONCE_ON_A_SERVER: usize = 2;

/// An export in progress. It lives on the store's thread, where it is free to block.
struct Staged<'a>(&'a StoreThread);

impl Staged<'_> {
    async fn add<T: Send + 'static>(
        &self,
        add: impl FnOnce(&mut ExportWriter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.run(|store| add(store.export.as_mut().expect("the export was begun"))).await
    }
}

impl Drop for Staged<'_> {
    /// Removes what was written, if the export failed or was cancelled.
    fn drop(&mut self) {
        drop(self.0.run(|store| Ok(store.export.take().map(drop))));
    }
}

/// Writes the files of the servers' model, which has `table_rows`, and leaves them for the store to
/// publish. The servers must be at a cut.
pub(crate) async fn export(
    store: &StoreThread,
    servers: &Servers,
    spec: &ModelSpec,
    table_rows: Vec<u64>,
) -> Result<()> {
    let staged = Staged(store);
    let tables =
        Vec::from_iter(spec.tables.iter().zip(table_rows).enumerate().map(TableFiles::new));
    let is_shared = tables.iter().any(TableFiles::is_shared);
    let begin = store.run(move |store| {
        let writer = ExportWriter::new(store.folder.model_location())?;
        store.export = Some(if is_shared { writer.shared() } else { writer });
        Ok(())
    });
    begin.await?;

    let mut rest = Vec::from_iter(spec.tensors.iter().cloned().zip(spec.tensor_ranges()));
    while let Some(start) = rest.first().map(|(_, range)| range.start) {
        let fitting =
            rest.partition_point(|(_, own)| (own.end - start) * size_of::<f32>() <= FILE_BYTES);
        let group = Vec::from_iter(rest.drain(..fitting.max(1)));
        let values = servers.read_dense(start..group[group.len() - 1].1.end).await?;
        let write = move |writer: &mut ExportWriter| {
            let parts = group
                .iter()
                .map(|(tensor, own)| (tensor, &values[own.start - start..own.end - start]));
            writer.add_dense(&Vec::from_iter(parts))
        };
        staged.add(write).await?;
    }

    for table in tables {
        let mut written = table.write_on_servers(&staged, servers).await?;
        for number in 0..table.files() {
            let declared = table.declared.clone();
            if let Some(file) = written.remove(&number) {
                let note = move |writer: &mut ExportWriter| {
                    writer.note_rows(&declared, file);
                    Ok(())
                };
                staged.add(note).await?;
            } else {
                let (ids, values) = table.read(servers, number).await?;
                staged.add(move |writer| writer.add_rows(&declared, ids, values)).await?;
            }
        }
    }
    std::mem::forget(staged);
    Ok(())
}

/// How a table is divided into files.
struct TableFiles<'a> {
    index: usize,
    declared: &'a Table,
    rows: usize,
}

impl<'a> TableFiles<'a> {
    fn new((index, (declared, rows)): (usize, (&'a Table, u64))) -> Self {
        Self { index, declared, rows: rows as usize }
    }

    fn bytes(&self) -> usize {
        self.rows * (size_of::<u64>() + self.declared.width * size_of::<f32>())
    }

    fn is_shared(&self) -> bool {
        self.bytes() >= SHARED_TABLE_BYTES
    }

    fn files(&self) -> usize {
        self.bytes().div_ceil(FILE_BYTES).next_power_of_two().min(PARTITIONS)
    }

    fn partitions(&self, file: usize) -> Range<usize> {
        let each = PARTITIONS / self.files();
        file * each..(file + 1) * each
    }

    /// Has all servers write their own files at once. Gives those that were written, by number.
    async fn write_on_servers(
        &self,
        staged: &Staged<'_>,
        servers: &Servers,
    ) -> Result<BTreeMap<usize, WrittenFile>> {
        let write = |server, number| async move {
            let declared = self.declared.clone();
            let file =
                staged.add(move |writer| Ok(writer.place_of_rows(&declared, number))).await?;
            let written =
                servers.export_rows(server, (self.index, self.partitions(number)), file.path());
            Result::<_>::Ok(written.await?.map(|written| (number, written)))
        };
        let mut by_server = BTreeMap::<_, Vec<_>>::new();
        for number in (0..self.files()).filter(|_| self.is_shared()) {
            if let Some(server) = servers.sole_holder(&self.partitions(number)) {
                by_server.entry(server).or_default().push(write(server, number));
            }
        }
        let mut all = Vec::new();
        for writes in by_server.into_values() {
            all.push(
                stream::iter(writes)
                    .buffer_unordered(FILES_AT_ONCE_ON_A_SERVER)
                    .try_collect::<Vec<_>>(),
            );
        }
        Ok(try_join_all(all).await?.into_iter().flatten().flatten().collect())
    }

    /// The ids and the rows of one file.
    async fn read(&self, servers: &Servers, file: usize) -> Result<(Vec<u64>, Vec<f32>)> {
        let reads =
            self.partitions(file).map(|partition| servers.read_partition(self.index, partition));
        // With room for a partition that is fuller than its share.
        let room = self.rows / self.files() * 9 / 8;
        let (mut ids, mut values) =
            (Vec::with_capacity(room), Vec::with_capacity(room * self.declared.width));
        let mut parts = stream::iter(reads).buffered(READS_AT_ONCE);
        while let Some(part) = parts.try_next().await? {
            ids.extend(part.ids);
            values.extend(part.values);
        }
        Ok((ids, values))
    }
}

/// Weights from an export, and where they go in the job's model.
enum Piece {
    /// From this offset in the flat vector.
    Dense(usize, Vec<f32>),
    /// Of this table.
    Rows(usize, TablePart),
}

/// Writes the weights of the export in `folder` to servers that were loaded with `spec`, as far as the
/// two models match.
pub(crate) async fn import(
    servers: &Servers,
    folder: PathBuf,
    spec: Arc<ModelSpec>,
    reshapings: Vec<Reshaping>,
) -> Result<()> {
    let (sender, mut pieces) = mpsc::channel(1);
    let own = spec.clone();
    let reading = std::thread::spawn(move || {
        let send = |piece| sender.blocking_send(Ok(piece)).is_ok();
        if let Err(error) = read_pieces(&folder, &own, &reshapings, send) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    while let Some(piece) = pieces.recv().await.transpose()? {
        match piece {
            Piece::Dense(offset, values) => servers.write_dense(offset, &values).await?,
            Piece::Rows(table, TablePart { ids, rows }) => {
                servers.write_rows(table, spec.tables[table].width, &ids, &rows).await?;
            }
        }
    }
    reading.join().map_err(|_| gradhive_core::Error::failed("reading the export panicked"))
}

/// Passes each piece to `send`, until that returns false.
fn read_pieces(
    folder: &Path,
    spec: &ModelSpec,
    reshapings: &[Reshaping],
    send: impl Fn(Piece) -> bool,
) -> Result<()> {
    let export = Export::open(folder)?;
    let saved = &export.manifest().spec;
    let (inherited, ranges) =
        (Inheritance::reshaped(saved, spec, reshapings), spec.tensor_ranges());
    for file in export.dense() {
        for (tensor, mut values) in file? {
            if let Some(reshaping) = Reshaping::find(reshapings, &saved.tensors[tensor]) {
                values = reshaping.apply(&values, reshaping.new_weight);
            }
            if inherited.tensors[tensor]
                .is_some_and(|own| !send(Piece::Dense(ranges[own.index].start, values)))
            {
                return Ok(());
            }
        }
    }
    for (table, own) in inherited.tables.iter().enumerate() {
        let Some(own) = own else { continue };
        for part in export.rows(table) {
            if !send(Piece::Rows(own.index, part?)) {
                return Ok(());
            }
        }
    }
    Ok(())
}
