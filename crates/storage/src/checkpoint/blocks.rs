//! Reads a checkpoint's chain as if it were one whole checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::shard::{Block, ShardReader};
use super::{Checkpoint, Part, Unusable};

/// A block's ids and values.
type Numbers = (Vec<u64>, Vec<f32>);

/// A block of one link.
#[derive(Debug)]
struct Piece {
    file: usize,
    block: Block,
}

/// The blocks that a whole checkpoint would have. The files are open, so on a disk they may be pruned meanwhile.
#[derive(Debug)]
pub struct Blocks<'a> {
    checkpoint: &'a Checkpoint,
    /// Each with how many links before the last it is.
    files: Vec<(usize, ShardReader)>,
    /// Each block's pieces, the newest first.
    blocks: Vec<(Part, Vec<Piece>)>,
}

impl<'a> Blocks<'a> {
    pub(super) fn open(
        checkpoint: &'a Checkpoint,
        partitions: Range<usize>,
    ) -> Result<Self, Unusable> {
        /// Few enough to be open at once, although most of them may turn out not to be needed.
        const AT_ONCE: usize = 16;
        let (spec, mut files) = (&checkpoint.contents().model.spec, Vec::new());
        let (mut dense, mut rows) = (Vec::new(), BTreeMap::<_, Vec<Piece>>::new());
        for few in checkpoint.files().chunks(AT_ONCE) {
            let opened =
                checkpoint.folder.each(few, &|(_, at, file)| ShardReader::open(at, file, spec));
            for (&(age, ..), reader) in few.iter().zip(opened) {
                let reader = reader.map_err(|flaw| checkpoint.of_link(age, flaw))?;
                let mut is_needed = false;
                for block in reader.blocks() {
                    let piece = Piece { file: files.len(), block: block.clone() };
                    match rows_of(&block.part) {
                        // Every link has all the dense weights.
                        None if age == 0 => dense.push(vec![piece]),
                        Some(key) if partitions.contains(&key.0) => {
                            rows.entry(key).or_default().push(piece)
                        }
                        _ => continue,
                    }
                    is_needed = true;
                }
                files.extend(is_needed.then_some((age, reader)));
            }
        }
        let block = |mut pieces: Vec<Piece>| {
            // Within a link, ids were removed before any of them came back.
            pieces.sort_by_key(|piece| (files[piece.file].0, is_removal(piece)));
            let part = pieces.iter().find(|piece| !is_removal(piece))?.block.part.clone();
            Some((part, pieces))
        };
        let blocks = dense.into_iter().chain(rows.into_values()).filter_map(block).collect();
        Ok(Self { checkpoint, files, blocks })
    }

    /// What each block holds, which is never [`Part::Removed`]. Only [`Self::read`] can count its rows.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.blocks.iter().map(|(part, _)| part)
    }

    /// The ids and values of the `number`th of [`Self::parts`].
    pub fn read(&self, number: usize) -> Result<Numbers, Unusable> {
        let read = |piece: &Piece| {
            let (age, file) = &self.files[piece.file];
            file.read(&piece.block).map_err(|flaw| self.checkpoint.of_link(*age, flaw))
        };
        let pieces = self.checkpoint.folder.each(&self.blocks[number].1, &read);
        pieces.into_iter().collect::<Result<_, _>>().map(merge)
    }
}

/// The partition and the table of a block of ids, and whether they are candidates.
fn rows_of(part: &Part) -> Option<(usize, usize, bool)> {
    match *part {
        Part::Dense { .. } => None,
        Part::Rows { table, partition, .. } => Some((partition, table, false)),
        Part::Candidates { table, partition, .. } => Some((partition, table, true)),
        Part::Removed { table, partition, candidates, .. } => Some((partition, table, candidates)),
    }
}

fn is_removal(piece: &Piece) -> bool {
    matches!(piece.block.part, Part::Removed { .. })
}

/// The first of `pieces` to name an id decides its row. A piece with no values says that there is none.
fn merge(mut pieces: Vec<Numbers>) -> Numbers {
    let mut oldest = pieces.pop().expect("a block has a piece");
    if pieces.is_empty() {
        return oldest;
    }
    let mut seen = FxHashSet::default();
    seen.reserve(pieces.iter().map(|(ids, _)| ids.len()).sum());
    pieces.iter_mut().for_each(|piece| retain(piece, |id| seen.insert(id)));
    // It is far the largest, so the others are added to it.
    retain(&mut oldest, |id| !seen.contains(&id));
    for (ids, values) in pieces {
        oldest.0.extend(ids);
        oldest.1.extend(values);
    }
    oldest
}

/// Keeps the rows whose ids pass `is_wanted`. A removal has no rows, though its ids are tested too.
fn retain((ids, values): &mut Numbers, mut is_wanted: impl FnMut(u64) -> bool) {
    let (stride, mut kept) = (values.len() / ids.len().max(1), 0);
    for at in 0..ids.len() {
        if is_wanted(ids[at]) && stride > 0 {
            ids[kept] = ids[at];
            values.copy_within(at * stride..(at + 1) * stride, kept * stride);
            kept += 1;
        }
    }
    ids.truncate(kept);
    values.truncate(kept * stride);
}
