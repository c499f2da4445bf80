//! From a row to the ids of a sparse feature.

use gradhive_core::Result;
use gradhive_core::settings::Pooling;
use gradhive_model::values::{Holds, IdHash, Namespace, Recipe};
use gradhive_model::{Schema, SparseFeature, cross_id};

use super::array;
use super::items::{each_item, list_cell, stored_ids};
use super::number::{Numbers, in_column};
use super::speller::Speller;
use crate::format::{DataFile, Format, Row, libsvm};
use crate::needs::{cross_part, dense_column, sparse_column};
use crate::value::Value;

/// Of one feature in one record, after `max_length`.
const MAX_LIST_IDS: usize = 1 << 20;

/// The numbers of libsvm's pairs and Spark's vectors multiply their ids' rows. None may go beyond this.
pub(crate) const MAX_WEIGHT: f32 = 100.0;

/// Ids with their weights.
pub(super) type List = Vec<(u64, f32)>;

#[derive(Debug)]
enum Kind {
    Single,
    /// It never varied in training, so the model knows nothing of any other value.
    Constant(u64),
    Bucket(Vec<f32>, Numbers),
    /// Spark's.
    Vector,
    /// libsvm's.
    Pairs,
    List {
        separator: Option<Vec<u8>>,
        /// Whether a string is one item, because the format writes a list of one that way.
        keeps_text_whole: bool,
        weights: Option<(usize, String)>,
        id_hash: IdHash,
        /// Whether training had libsvm's pairs here, which another format may hold as text.
        was_pairs: bool,
    },
    Cross(Vec<Source>),
    /// The cell holds the ids themselves.
    Stored,
}

/// Where one file has a feature, and how its ids are made.
#[derive(Debug)]
pub(super) struct Source {
    column: usize,
    name: String,
    namespace: Namespace,
    kind: Kind,
    speller: Speller,
    limit_weight: fn(f32) -> f32,
    max_length: usize,
    pooling: Option<Pooling>,
}

impl Source {
    pub(super) fn new(feature: &SparseFeature, schema: &Schema, file: &DataFile) -> Result<Self> {
        let (name, recipe) = (sparse_column(feature), &feature.recipe);
        let column = if recipe.cross.is_some() { 0 } else { file.column(name)? };
        let kind = match recipe {
            _ if file.format == Format::Histories => Kind::Stored,
            Recipe { constant: Some(id), .. } => Kind::Constant(*id),
            Recipe { cross: Some(names), .. } => {
                let source = |name: &String| {
                    Self::new(
                        cross_part(schema, name).unwrap_or(&SparseFeature::new(name, name, false)),
                        schema,
                        file,
                    )
                };
                Kind::Cross(names.iter().map(source).collect::<Result<_>>()?)
            }
            Recipe { boundaries: Some(all), .. } => {
                Kind::Bucket(all.clone(), Numbers::of(&file.conventions))
            }
            Recipe { holds: Some(Holds::Vectors), .. } if feature.multi_valued => Kind::Vector,
            _ if !feature.multi_valued => Kind::Single,
            _ if file.has_pairs(name) => Kind::Pairs,
            Recipe { separator, weights, .. } => Kind::List {
                separator: separator.clone().map(String::into_bytes),
                keeps_text_whole: matches!(file.format, Format::Tfrecord | Format::Recordio),
                weights: weights
                    .as_ref()
                    .map(|name| file.column(name).map(|at| (at, name.clone())))
                    .transpose()?,
                id_hash: schema.id_hash,
                was_pairs: recipe.pooling.is_none() && feature.namespace == libsvm::FEATURES,
            },
        };
        let limit_weight: fn(f32) -> f32 = match schema.id_hash {
            IdHash::V1 => |weight| weight,
            _ if recipe.squashes_weights => squashed,
            _ => |weight| weight.clamp(-MAX_WEIGHT, MAX_WEIGHT),
        };
        let mut speller = Speller::new(schema.id_hash, recipe, &file.conventions);
        speller.is_also_dense = schema.dense.iter().any(|other| dense_column(other) == name);
        let (namespace, max_length) = (
            Namespace::new(&feature.namespace),
            recipe.max_length.map_or(usize::MAX, |most| most as usize),
        );
        Ok(Self {
            column,
            name: name.to_owned(),
            namespace,
            kind,
            speller,
            limit_weight,
            max_length,
            pooling: recipe.pooling,
        })
    }

    /// Adds each column that it reads.
    pub(super) fn add_columns(&self, all: &mut Vec<usize>) {
        match &self.kind {
            Kind::Cross(parts) => parts.iter().for_each(|part| part.add_columns(all)),
            Kind::List { weights: Some((weights, _)), .. } => all.extend([self.column, *weights]),
            _ => all.push(self.column),
        }
    }

    /// Whether each of those passes `test`.
    pub(super) fn reads_only(&self, test: &impl Fn(usize) -> bool) -> bool {
        let mut columns = Vec::new();
        self.add_columns(&mut columns);
        columns.into_iter().all(test)
    }

    /// Its column, if its id is [`Self::id_of`] that column's value.
    pub(super) fn plain_column(&self) -> Option<usize> {
        matches!(self.kind, Kind::Single).then_some(self.column)
    }

    /// The id of a feature that has one for each record.
    #[inline(always)]
    pub(super) fn id(&self, row: &Row, scratch: &mut Vec<u8>) -> Result<u64, String> {
        match (&self.kind, row.untyped(self.column)) {
            (Kind::Single, Some(text)) if self.speller.is_canonical(text) => {
                Ok(self.namespace.id(Some(text)))
            }
            (Kind::Single, Some([])) => Ok(self.namespace.id(None)),
            (Kind::Single, None) => self.id_of(row.value(self.column), scratch),
            _ => self.made_id(row, scratch),
        }
    }

    /// What hashes a whole number of 0 or more, if such a number's digits are its spelling here.
    pub(super) fn namespace_of_digits(&self) -> Option<Namespace> {
        self.speller.keeps_digits().then_some(self.namespace)
    }

    /// Most strings and whole numbers need no respelling, and are hashed as they are.
    #[inline(always)]
    pub(super) fn id_of(&self, value: Value, scratch: &mut Vec<u8>) -> Result<u64, String> {
        match value {
            Value::Text(text) if self.speller.is_canonical(text) => {
                Ok(self.namespace.id(Some(text)))
            }
            Value::Numeral(text) if is_digits(text) && self.speller.is_canonical(text) => {
                Ok(self.namespace.id(Some(text)))
            }
            _ => self.hash(value, scratch),
        }
    }

    #[inline]
    fn hash(&self, value: Value, scratch: &mut Vec<u8>) -> Result<u64, String> {
        let spelt =
            self.speller.spell(value, scratch).map_err(|why| in_column(&self.name, &why))?;
        Ok(self.namespace.id_or_missing(&spelt))
    }

    fn numbered(&self, number: usize) -> u64 {
        self.namespace.id(Some(itoa::Buffer::new().format(number).as_bytes()))
    }

    fn made_id(&self, row: &Row, scratch: &mut Vec<u8>) -> Result<u64, String> {
        match &self.kind {
            Kind::Cross(parts) => parts
                .iter()
                .try_fold(self.namespace.0, |id, part| Ok(cross_id(id, part.id(row, scratch)?))),
            Kind::Constant(id) => Ok(*id),
            Kind::Stored => Ok(stored_ids(row.value(self.column)).next().unwrap_or_default()),
            Kind::Bucket(boundaries, numbers) => {
                let number = numbers.read(row.value(self.column), &self.name)? as f32;
                let bucket = boundaries.partition_point(|&boundary| boundary <= number);
                Ok(if number.is_nan() { self.namespace.id(None) } else { self.numbered(bucket) })
            }
            _ => self.hash(row.value(self.column), scratch),
        }
    }

    /// Replaces `out` with the ids of any feature.
    pub(super) fn list(
        &self,
        row: &Row,
        scratch: &mut Vec<u8>,
        out: &mut List,
    ) -> Result<(), String> {
        out.clear();
        match &self.kind {
            Kind::Single | Kind::Constant(_) | Kind::Bucket(..) => {
                out.push((self.id(row, scratch)?, 1.0))
            }
            Kind::Stored => out.extend(stored_ids(row.value(self.column)).map(|id| (id, 1.0))),
            Kind::Vector => {
                let entries = array::entries(row.value(self.column), &self.name)?;
                out.extend(
                    entries.into_iter().map(|(at, number)| {
                        (self.numbered(at), (self.limit_weight)(number as f32))
                    }),
                );
            }
            Kind::Pairs => self.push_pairs(row, scratch, out)?,
            Kind::List { was_pairs: true, .. } if has_colon(row.value(self.column)) => {
                self.push_pairs(row, scratch, out)?
            }
            Kind::List { separator, keeps_text_whole, weights, id_hash, .. } => {
                let splitting = (separator.as_deref(), *id_hash);
                let cell = |column| list_cell(row.value(column), *keeps_text_whole);
                each_item((cell(self.column), &self.name), splitting, |item| {
                    self.hash(item, scratch).map(|id| out.push((id, 1.0)))
                })?;
                if let Some((column, name)) = weights {
                    let mut found = Vec::new();
                    each_item((cell(*column), name), splitting, |item| {
                        Numbers::PLAIN.read(item, name).map(|weight| found.push(weight as f32))
                    })?;
                    if found.len() != out.len() || found.iter().any(|weight| weight.is_nan()) {
                        return Err(in_column(
                            name,
                            &format!(
                                "needs a number for each of the {} ids; mend the row",
                                out.len()
                            ),
                        ));
                    }
                    out.iter_mut().zip(found).for_each(|(pair, weight)| pair.1 = weight);
                }
            }
            Kind::Cross(parts) => {
                let mut own = List::new();
                out.push((self.namespace.0, 1.0));
                for part in parts {
                    part.list(row, scratch, &mut own)?;
                    self.check_length(out.len() * own.len())?;
                    *out = out
                        .iter()
                        .flat_map(|a| own.iter().map(|b| (cross_id(a.0, b.0), a.1 * b.1)))
                        .collect();
                }
            }
        }
        out.drain(..out.len().saturating_sub(self.max_length));
        self.check_length(out.len())?;
        let divisor = match self.pooling {
            Some(Pooling::Mean) => out.iter().map(|pair| pair.1).sum(),
            Some(Pooling::Sqrtn) => out.iter().map(|pair| pair.1 * pair.1).sum::<f32>().sqrt(),
            _ => return Ok(()),
        };
        out.iter_mut()
            .for_each(|pair| pair.1 = if divisor.is_normal() { pair.1 / divisor } else { 0.0 });
        Ok(())
    }

    /// Calls `visit` on each of a row's values, with its id. A cross or a bucket has none.
    pub(super) fn each_value(
        &self,
        row: &Row,
        mut visit: impl FnMut(u64, Value) -> Result<(), String>,
    ) -> Result<(), String> {
        let (cell, mut scratch) = (row.value(self.column), Vec::new());
        let mut visit = |value: Value| visit(self.hash(value, &mut scratch)?, value);
        match &self.kind {
            Kind::Single | Kind::Constant(_) => visit(cell),
            Kind::List { separator, keeps_text_whole, id_hash, .. } => {
                let cell = list_cell(cell, *keeps_text_whole);
                each_item((cell, &self.name), (separator.as_deref(), *id_hash), visit)
            }
            _ => Ok(()),
        }
    }

    fn push_pairs(&self, row: &Row, scratch: &mut Vec<u8>, out: &mut List) -> Result<(), String> {
        for pair in libsvm::pairs(row.value(self.column).token(scratch)?) {
            let pair = pair?;
            out.push((self.namespace.id(Some(pair.name)), (self.limit_weight)(pair.value)));
        }
        Ok(())
    }

    fn check_length(&self, ids: usize) -> Result<(), String> {
        if ids <= MAX_LIST_IDS {
            return Ok(());
        }
        let name = gradhive_core::quoted(&self.name);
        Err(format!(
            "{name} has {ids} ids, over the limit of {MAX_LIST_IDS}; give its lists a `max_length`"
        ))
    }
}

/// Whether a plain number, which has no sign or point, has no exponent either.
#[inline(always)]
fn is_digits(text: &[u8]) -> bool {
    // Of all that can be in a number, only letters have this bit. With no early exit it takes no branches.
    text.iter().fold(0, |bits, byte| bits | byte) & 0x40 == 0
}

fn has_colon(value: Value) -> bool {
    matches!(value, Value::Untyped(text) | Value::Text(text) if text.contains(&b':'))
}

/// Keeps a weight up to 1, as a one-hot's is, and takes the logarithm beyond.
fn squashed(weight: f32) -> f32 {
    if weight.abs() <= 1.0 {
        weight
    } else {
        (1.0 + libm::logf(weight.abs())).min(MAX_WEIGHT).copysign(weight)
    }
}

/// Sets `ids` to those of features that have one each. Out of line, so that its loop fits in registers.
#[inline(never)]
pub(super) fn fill_ids(
    sources: &[Source],
    row: &Row,
    scratch: &mut Vec<u8>,
    ids: &mut [u64],
) -> Result<(), String> {
    for (source, id) in sources.iter().zip(ids) {
        *id = source.id(row, scratch)?;
    }
    Ok(())
}

/// The same, but leaves alone each id that is `repeated`.
pub(super) fn refill_ids(
    (sources, repeated): (&[Source], &[bool]),
    row: &Row,
    scratch: &mut Vec<u8>,
    ids: &mut [u64],
) -> Result<(), String> {
    for ((source, id), _) in
        sources.iter().zip(ids).zip(repeated).filter(|(_, is_repeated)| !**is_repeated)
    {
        *id = source.id(row, scratch)?;
    }
    Ok(())
}
