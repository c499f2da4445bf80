//! Delta tables. `delta_kernel` replays the log, and the files that it names are then read like any
//! other Parquet, so the index, the shuffle and the stamps know nothing of tables.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use delta_kernel::object_store::local::LocalFileSystem;
use delta_kernel::scan::state::ScanFile;
use delta_kernel::{Engine, KernelError, Snapshot};
use delta_kernel_default_engine::DefaultEngineBuilder;
use delta_kernel_default_engine::executor::tokio::TokioBackgroundExecutor;
use gradhive_core::paths::{anchored, is_remote, url_parts};
use gradhive_core::{Error, Result};
use gradhive_storage::store;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

use super::columns::Columns;
use super::deletions::{DeletedRows, DeletionVector};
use crate::source::{damage, guarded, unreadable};
use crate::table_markers::DELTA_LOG;

/// It lasts as long as the process, since it may hold connections that other requests to S3 reuse.
static EXECUTOR: LazyLock<Arc<TokioBackgroundExecutor>> = LazyLock::new(Arc::default);

/// What a worker needs to know to read a file as part of its table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TablePart {
    pub table: PathBuf,
    pub version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    deletions: Option<DeletionVector>,
    /// The file's own name for each column that it doesn't call what the table does. `None` is for
    /// a column that the table gained after the file was written.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub stored_names: BTreeMap<String, Option<String>>,
}

impl TablePart {
    pub(crate) fn with_stored_names(&self, stored_names: BTreeMap<String, Option<String>>) -> Self {
        Self { stored_names, ..self.clone() }
    }

    /// The file's rows that the table has deleted.
    pub(crate) fn deleted_rows(&self) -> io::Result<DeletedRows> {
        self.deletions
            .as_ref()
            .map_or(Ok(DeletedRows::default()), |vector| vector.read(&self.table))
    }
}

/// A live file of a table.
#[derive(Clone, Debug)]
pub(crate) struct DeltaFile {
    pub path: PathBuf,
    /// Its `stored_names` are filled in when the file is opened.
    pub part: TablePart,
    pub columns: Arc<Columns>,
    /// From the log, since its folders need not give them.
    partitions: Vec<(String, String)>,
}

impl DeltaFile {
    /// The table's partition columns, and then those of any `name=value` folders above the table.
    pub(crate) fn partitions(&self) -> Vec<(String, String)> {
        let above = crate::files::partitions(&self.part.table.join(DELTA_LOG));
        self.partitions.iter().cloned().chain(above).collect()
    }

    pub(super) fn is_in_its_partitions_folder(&self) -> bool {
        let below = self.path.parent().and_then(|own| own.strip_prefix(&self.part.table).ok());
        below.is_some_and(|below| {
            below.iter().count() == self.partitions.len()
                && below.iter().all(|name| name.to_string_lossy().contains('='))
        })
    }

    /// Its path, for a program that knows nothing of tables, if that would read the right rows.
    pub(crate) fn into_plain(self) -> Result<PathBuf> {
        let feature = match (&self.part.deletions, self.columns.is_mapped()) {
            (None, false) => return Ok(self.path),
            (Some(_), _) => "deletion vectors",
            (None, true) => "column mapping",
        };
        Err(Error::input(format!(
            "the Delta table {} has {feature}, which --data-reader would pass over; drop the \
             reader, or give it a plain copy of the table",
            self.part.table.display()
        )))
    }
}

/// The live files of `table` at `version`, in name order.
pub(super) fn files(table: &Path, version: Option<u64>) -> Result<Vec<DeltaFile>> {
    let Some(version) = version else {
        return Err(Error::input(format!(
            "the Delta table {} has no commit; wait for its first write to end",
            table.display()
        )));
    };
    guarded(|| scan(table, version)).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::NotFound => Error::input(format!(
            "can't read version {version} of the Delta table {}: {error}; if the table no longer \
             keeps that version, train in a new --job-dir with --checkpoint-dir-for-init, and \
             otherwise write its rows to plain Parquet",
            table.display()
        )),
        _ => unreadable(table, &error),
    })
}

fn scan(table: &Path, version: u64) -> io::Result<Vec<DeltaFile>> {
    let engine = engine(table)?;
    let snapshot = Snapshot::builder_for(folder_url(table)?).at_version(version).build(&engine);
    let scan =
        snapshot.and_then(|snapshot| snapshot.scan_builder().without_row_transforms().build());
    let scan = scan.map_err(as_file_error)?;
    let (columns, mut files) = (Arc::new(Columns::of(&scan)?), Vec::new());
    for batch in scan.scan_metadata(&engine).map_err(as_file_error)? {
        let batch = batch.map_err(as_file_error)?;
        let listed = batch.visit_scan_files(Vec::new(), Vec::<ScanFile>::push);
        let rows = batch.scan_files.apply_selection_vector().try_into_record_batch();
        let listed = listed.map_err(as_file_error)?;
        let deletions = DeletionVector::of_each_file(&rows.map_err(as_file_error)?);
        let deletions = deletions.filter(|found| found.len() == listed.len());
        let deletions = deletions.ok_or_else(|| damage("its deletion vectors are malformed"))?;
        for (file, deletions) in listed.into_iter().zip(deletions) {
            let path = match Url::parse(&file.path) {
                Ok(url) => path_of(&url)?,
                Err(_) => table.join(decoded(&file.path)?),
            };
            let part = TablePart {
                table: table.to_owned(),
                version,
                deletions,
                stored_names: BTreeMap::new(),
            };
            let partitions = columns.partition_values(&file.partition_values);
            files.push(DeltaFile { path, part, columns: columns.clone(), partitions });
        }
    }
    files.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(files)
}

/// Reads from the store that holds `path`, with the same credentials as all other data.
pub(super) fn engine(path: &Path) -> io::Result<impl Engine + use<>> {
    let store = store::client(path)?.unwrap_or_else(|| Arc::new(LocalFileSystem::new()));
    Ok(DefaultEngineBuilder::new(store).with_task_executor(EXECUTOR.clone()).build())
}

pub(super) fn folder_url(folder: &Path) -> io::Result<Url> {
    let Some((scheme, host, key)) = url_parts(folder) else {
        let real = folder.canonicalize()?;
        return Url::from_directory_path(real).map_err(|()| damage("its path is no URL"));
    };
    let mut url = Url::parse(&format!("{scheme}://{host}/")).map_err(damage)?;
    let names = key.split('/').filter(|name| !name.is_empty()).chain([""]);
    url.path_segments_mut().map_err(|()| damage("its path is no URL"))?.clear().extend(names);
    Ok(url)
}

/// Where the log says that a file is. A clone's files are in the table that it was made from.
pub(super) fn path_of(url: &Url) -> io::Result<PathBuf> {
    let path = PathBuf::from(decoded(url.as_str())?);
    match url.to_file_path() {
        Ok(local) if url.scheme() == "file" => Ok(local),
        _ if is_remote(&path) => Ok(anchored(Path::new("/"), &path)),
        _ => {
            Err(damage(format!("it has a file at {url}, which is not on a disk, in S3 or in HDFS")))
        }
    }
}

fn decoded(text: &str) -> io::Result<String> {
    Ok(percent_decode_str(text).decode_utf8().map_err(damage)?.into_owned())
}

/// Keeps a failure of the store apart from a fault in the table, since only the first may pass.
pub(super) fn as_file_error(error: KernelError) -> io::Error {
    match error {
        KernelError::Backtraced { source, .. } => as_file_error(*source),
        KernelError::IOError(error) => error,
        KernelError::ObjectStore(object_store::Error::Generic { source, .. })
            if source.is::<io::Error>() =>
        {
            source.downcast().map_or_else(io::Error::other, |error| *error)
        }
        KernelError::ObjectStore(error) => {
            let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
            let code = causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
            code.map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)
        }
        KernelError::FileNotFound(path) => {
            io::Error::new(io::ErrorKind::NotFound, format!("{path} is missing"))
        }
        other => damage(other),
    }
}
