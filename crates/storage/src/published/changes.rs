//! One shard's file in a change set: a `.safetensors` file with weights alone.

use std::io::Write;

use bytemuck::{Pod, cast_slice};
use gradhive_core::{Error, Result, quoted};
use gradhive_model::floats::all_finite;
use gradhive_model::partition::partition_of;
use gradhive_model::spec::ModelSpec;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use xxhash_rust::xxh3::Xxh3;

use crate::checksum::checksum;
use crate::export::WrittenFile;
use crate::safetensors_header::safetensors_header;
use crate::store::{Location, unwritable};

/// What has changed in one shard's part of a table. Ids go by partition, and then ascend as signed numbers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableChanges {
    /// Of the rows that are new or have changed.
    pub ids: Vec<u64>,
    /// Their weights.
    pub rows: Vec<f32>,
    /// The ids that have no row any more.
    pub removed: Vec<u64>,
}

/// What has changed in one shard.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShardChanges {
    /// Where its share begins in the flat vector of all dense tensors.
    pub dense_start: u64,
    /// All of that share.
    pub dense: Vec<f32>,
    /// For each table.
    pub tables: Vec<TableChanges>,
}

impl ShardChanges {
    /// Writes `file`, for a model of `spec`.
    pub fn write(&self, file: &Location, spec: &ModelSpec) -> Result<WrittenFile> {
        if !(all_finite(&self.dense) && self.tables.iter().all(|own| all_finite(&own.rows))) {
            return Err(Error::failed(
                "a weight is NaN or infinite, and was not published; lower --learning-rate, or set --clip-norm",
            ));
        }
        let start = [self.dense_start];
        let mut tensors: Vec<(String, Dtype, Vec<usize>, &[u8])> = vec![
            ("dense.start".into(), Dtype::I64, vec![1], cast_slice(&start)),
            ("dense".into(), Dtype::F32, vec![self.dense.len()], cast_slice(&self.dense)),
        ];
        for (table, TableChanges { ids, rows, removed }) in spec.tables.iter().zip(&self.tables) {
            let name = |part: &str| format!("{}.{part}", table.name);
            tensors.extend([
                (name("ids"), Dtype::I64, vec![ids.len()], cast_slice(ids)),
                (name("removed"), Dtype::I64, vec![removed.len()], cast_slice(removed)),
                (name("rows"), Dtype::F32, vec![ids.len(), table.width], cast_slice(rows)),
            ]);
        }
        // The wider numbers go first, so that all of them are aligned.
        tensors.sort_by_key(|(_, dtype, ..)| *dtype != Dtype::I64);
        let mut end = 0;
        let infos = tensors.iter().map(|(name, dtype, shape, bytes)| {
            end += bytes.len();
            let data_offsets = (end - bytes.len(), end);
            (name.clone(), TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets })
        });
        let metadata = Metadata::new(None, infos.collect()).map_err(Error::failed)?;
        let header = safetensors_header(&metadata)?;
        let attempt = || {
            let (mut out, mut hasher) = (file.store().create(file.path())?, Xxh3::new());
            for piece in [&header[..]].into_iter().chain(tensors.iter().map(|own| own.3)) {
                hasher.update(piece);
                out.write_all(piece)?;
            }
            out.finish().map(|()| format!("{:016x}", hasher.digest()))
        };
        let xxh3 = attempt().map_err(|error| unwritable(file.path(), error))?;
        Ok(WrittenFile { bytes: (header.len() + end) as u64, xxh3 })
    }

    /// Reads `file`, and fails unless it is the one of `entry` and fits `spec`.
    pub(super) fn read(file: &Location, entry: &WrittenFile, spec: &ModelSpec) -> Result<Self> {
        let path = file.path().display();
        let bytes = file.read()?.ok_or_else(|| Error::failed(format!("{path} is gone")))?;
        let parse = || {
            if checksum(&bytes) != entry.xxh3 {
                return Err("it doesn't match its checksum".to_owned());
            }
            let all = SafeTensors::deserialize(&bytes).map_err(|error| error.to_string())?;
            let table = |table: &gradhive_model::Table| {
                let name = |part: &str| format!("{}.{part}", table.name);
                let own = TableChanges {
                    ids: numbers(&all, &name("ids"), Dtype::I64)?,
                    rows: numbers(&all, &name("rows"), Dtype::F32)?,
                    removed: numbers(&all, &name("removed"), Dtype::I64)?,
                };
                let place = |&id: &u64| (partition_of(id), id.cast_signed());
                let fits = own.rows.len() == own.ids.len() * table.width
                    && [&own.ids, &own.removed].iter().all(|ids| ids.is_sorted_by_key(place));
                fits.then_some(own)
                    .ok_or_else(|| format!("{} is not in order", quoted(&table.name)))
            };
            Ok(Self {
                dense_start: *numbers(&all, "dense.start", Dtype::I64)?.first().unwrap_or(&0),
                dense: numbers(&all, "dense", Dtype::F32)?,
                tables: spec.tables.iter().map(table).collect::<Result<_, String>>()?,
            })
        };
        parse().map_err(|why| Error::failed(format!("{path} is damaged: {why}")))
    }
}

fn numbers<T: Pod>(all: &SafeTensors, name: &str, dtype: Dtype) -> Result<Vec<T>, String> {
    let tensor = all.tensor(name).ok().filter(|tensor| tensor.dtype() == dtype);
    let tensor = tensor.ok_or_else(|| format!("it has no tensor {}", quoted(name)))?;
    Ok(bytemuck::pod_collect_to_vec(tensor.data()))
}
