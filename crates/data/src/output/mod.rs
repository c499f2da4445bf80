//! What `gradhive predict` writes: each input row's kept columns, and then its predictions.

mod arrays;
mod predicted;
mod recommendations;
mod sink;
mod target;

use std::io::Read;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use arrays::Arrays;
use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, quoted};
use gradhive_model::Schema;
use gradhive_model::engine::NamedOutput;
use gradhive_storage::store::Writer;
pub use predicted::{Predicted, predictions};
use predicted::{activate, predicted_columns};
pub use recommendations::ListFile;
use sink::{Kind, Sink};
pub use target::Target;
use target::unwritable;

use crate::format::{DataFile, Row};
use crate::scan::{open_to_read, project};
use crate::stamp::Stamp;
use crate::value::{self, Value, framed};
use crate::{Dataset, Notes};

/// A file of predictions that is not yet written. Dropping it leaves any earlier one as it was.
pub struct Output<'a> {
    path: PathBuf,
    writer: Writer,
    is_parquet: bool,
    schema: &'a Schema,
    settings: Settings,
    kept: &'a [String],
    input: Input,
}

/// The data to predict, opened for its kept columns.
struct Input {
    files: Vec<DataFile>,
    arrays: Arrays,
    /// The kept columns that are not among the arrays, and are copied cell by cell.
    cells: Vec<String>,
}

impl Input {
    fn open(
        (schema, settings): (&Schema, &Settings),
        kept: &[String],
        is_parquet: bool,
    ) -> Result<Self> {
        let (paths, notes) = (&settings.validation_data.0, &mut Notes::default());
        let mut files = open_to_read(paths, (schema, true), settings, notes)?;
        let arrays = if is_parquet { Arrays::new(&files, kept)? } else { Arrays::default() };
        let mut cells = kept.to_vec();
        arrays.fields.iter().rev().for_each(|(place, _)| drop(cells.remove(*place)));
        project(&mut files, &Vec::from_iter(cells.iter().map(String::as_str)))
            .map_err(|e| e.within("--keep-columns"))?;
        Ok(Self { files, arrays, cells })
    }
}

impl<'a> Output<'a> {
    /// Checks all that can be checked before the predictions are made. The data is the validation data of `settings`.
    /// The `kept` columns come before the predictions, and the model's `named` outputs after them.
    pub fn new(
        path: &Path,
        schema: &'a Schema,
        settings: &Settings,
        (kept, named): (&'a [String], &[String]),
    ) -> Result<Self> {
        let target = Target::new(path, "--output")?;
        let input = Input::open((schema, settings), kept, target.is_parquet)?;
        target.keep_apart_from(input.files.iter().map(|file| file.path.as_path()))?;
        let mut names: Vec<String> =
            predicted_columns(schema).into_iter().map(|(name, _)| name).collect();
        let flags = named.iter().map(|name| (name, "--outputs"));
        for (name, flag) in flags.chain(kept.iter().map(|name| (name, "--keep-columns"))) {
            if names.contains(name) {
                return Err(Error::input(format!(
                    "{flag}: the output would have {} twice; leave it out",
                    quoted(name)
                )));
            }
            names.push(name.clone());
        }
        let (writer, is_parquet) = (target.begin()?, target.is_parquet);
        let (path, settings) = (path.to_owned(), settings.clone());
        Ok(Self { path, writer, is_parquet, schema, settings, kept, input })
    }

    /// Writes it from the model's raw `outputs` for `dataset`: for each record its prediction, and then
    /// values in the shapes of the `named` outputs. A skipped record gets empty predictions.
    /// Returns the number of rows.
    pub fn write(
        mut self,
        dataset: &Dataset,
        named: &[NamedOutput],
        mut outputs: impl Read,
    ) -> Result<u64> {
        // A Delta table may have been written between the checks and the job.
        let parts = dataset.files.iter().filter_map(|indexed| indexed.file.table.as_ref());
        self.settings.table_versions =
            parts.map(|part| (part.table.clone(), part.version)).collect();
        if !self.settings.table_versions.is_empty() {
            self.input = Input::open((self.schema, &self.settings), self.kept, self.is_parquet)?;
        }
        let Input { files, arrays, cells: kept } = self.input;
        if !files
            .iter()
            .map(|file| &file.path)
            .eq(dataset.files.iter().map(|indexed| &indexed.file.path))
        {
            return Err(Error::input(
                "files came or went in --prediction-data while it was read; run this again",
            ));
        }
        let mut kinds = vec![if self.is_parquet { Kind::Unknown } else { Kind::Text }; kept.len()];
        if self.is_parquet {
            each_row(&files, &kept, dataset, |cells, _| {
                kinds.iter_mut().zip(cells).for_each(|(kind, &value)| *kind = kind.with(value));
                Ok(())
            })?;
        }
        let mut columns = Vec::from_iter(kept.iter().cloned().zip(kinds));
        columns.extend(predicted_columns(self.schema));
        columns.extend(named.iter().map(|output| {
            (output.name.clone(), if output.shape.is_empty() { Kind::Double } else { Kind::Floats })
        }));
        let failed = |error| unwritable(&self.path, error);
        let mut sink =
            Sink::new(self.writer, (columns, arrays), self.is_parquet).map_err(failed)?;
        let width = self.schema.outputs() + named.iter().map(NamedOutput::width).sum::<usize>();
        let (mut raw, mut packed, mut rows) = (vec![0f32; width], Vec::new(), 0);
        each_row(&files, &kept, dataset, |cells, is_skipped| {
            let mut row = cells.to_vec();
            if !is_skipped {
                outputs
                    .read_exact(bytemuck::cast_slice_mut(&mut raw))
                    .map_err(|e| Error::failed(format!("predictions are missing: {e}")))?;
                activate(self.schema, &raw, &mut row);
                pack_named(named, &raw[self.schema.outputs()..], &mut packed);
                row.extend(value::Items(&packed).iter());
            }
            rows += 1;
            sink.add(&row).map_err(failed)
        })?;
        dataset
            .files
            .iter()
            .flat_map(|indexed| indexed.stamps.clone())
            .try_for_each(|mut stamp| Stamp::verify(&mut stamp))?;
        sink.finish().map_err(failed).map(|()| rows)
    }
}

/// Replaces `out` with a cell for each of the `named` outputs, whose `values` lie end to end.
fn pack_named(named: &[NamedOutput], mut values: &[f32], out: &mut Vec<u8>) {
    out.clear();
    for output in named {
        let own = values.split_off(..output.width()).expect("they were read for these outputs");
        framed(out, |out| match output.shape[..] {
            [] => Value::Single(own[0]).pack(out),
            _ => {
                value::begin_list(out);
                own.iter().for_each(|&number| framed(out, |out| Value::Single(number).pack(out)));
            }
        });
    }
}

/// Calls `visit` with the `kept` cells of each record, and whether the job skipped it.
fn each_row(
    files: &[DataFile],
    kept: &[String],
    dataset: &Dataset,
    mut visit: impl FnMut(&[Value], bool) -> Result<()>,
) -> Result<()> {
    for (file, indexed) in files.iter().zip(&dataset.files) {
        if kept.is_empty() {
            let mut skipped = indexed.skipped.iter().peekable();
            for record in 0..=indexed.records {
                while skipped.next_if(|skipped| skipped.after == record).is_some() {
                    visit(&[], true)?;
                }
                (record < indexed.records).then(|| visit(&[], false)).transpose()?;
            }
            continue;
        }
        let places = kept.iter().map(|name| file.column(name)).collect::<Result<Vec<_>>>()?;
        file.parse(&mut file.parser()?, (&mut file.body()?, file.start), |at, row| {
            let row: Option<&Row> = if indexed.skips(at) {
                row.ok()
            } else {
                Some(row.map_err(|why| file.malformed(at, why))?)
            };
            let cells: Vec<_> = places
                .iter()
                .map(|&column| row.map_or(Value::Missing, |row| row.unaltered(column)))
                .collect();
            if let Some((name, Value::Unusable(kind))) =
                kept.iter().zip(&cells).find(|(_, cell)| matches!(cell, Value::Unusable(_)))
            {
                let why = format!(
                    "column {} is of type {}, which can't be kept; leave it out",
                    quoted(name),
                    String::from_utf8_lossy(kind)
                );
                return Err(file.malformed(at, why).within("--keep-columns"));
            }
            visit(&cells, indexed.skips(at)).map(ControlFlow::Continue)
        })?;
    }
    Ok(())
}
