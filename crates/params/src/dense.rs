//! One server's share of the flat vector of dense parameters and buffers.

use std::ops::Range;
use std::sync::Arc;

use gradhive_core::Optimizer;
use gradhive_model::spec::ModelSpec;
use parking_lot::RwLock;

use crate::Rule;
use crate::kernel::fit_state_to_weights;
use crate::spread::spread;

/// Small enough to stay in cache while lanes are summed, and for pushes to overlap.
const PIECE_VALUES: usize = 1 << 14;

/// One minibatch's part in an update.
#[derive(Clone, Copy, Debug)]
pub struct Contribution<'a> {
    /// Gradients for parameters and values for buffers, over the whole share.
    pub values: &'a [f32],
    /// Tensors with no gradient, ascending.
    pub absent: &'a [u32],
    /// The gradient's weight in the update.
    pub weight: f32,
}

/// Part of one tensor, with a lock of its own.
#[derive(Debug)]
struct Piece {
    tensor: u32,
    /// Within the share.
    range: Range<usize>,
    /// Where it starts in its tensor.
    offset: usize,
    optimizer: Option<Optimizer>,
    state: RwLock<PieceState>,
}

impl Piece {
    fn fit_state(&self) {
        if let Some(optimizer) = &self.optimizer {
            fit_state_to_weights(
                optimizer,
                Arc::make_mut(&mut self.state.write().cell).as_mut_slice(),
            );
        }
    }

    /// What `parts` come to at `places` in their values, unless the tensor is absent from all.
    fn combine<'a>(
        &self,
        parts: &[Contribution<'a>],
        places: Range<usize>,
        sum: &'a mut Vec<f32>,
    ) -> Option<&'a [f32]> {
        let present = || parts.iter().filter(|p| p.absent.binary_search(&self.tensor).is_err());
        let first = present().next()?;
        if parts.len() == 1 && first.weight == 1.0 {
            return Some(&first.values[places]);
        }
        let even = 1.0 / present().count() as f32;
        sum.clear();
        sum.resize(places.len(), 0.0);
        for part in present() {
            let weight = if self.optimizer.is_some() { part.weight } else { even };
            for (sum, value) in sum.iter_mut().zip(&part.values[places.clone()]) {
                *sum += weight * value;
            }
        }
        Some(sum)
    }
}

#[derive(Debug)]
struct PieceState {
    /// Weights, then optimizer state. Shared with a checkpoint until the next update.
    cell: Arc<Vec<f32>>,
    /// Steps in which the tensor had a gradient.
    updates: u64,
    /// Whether any of those was made in this process.
    has_changed: bool,
}

/// Part of one tensor with its optimizer state, as a checkpoint holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct DensePiece {
    /// The tensor's index in the spec.
    pub tensor: usize,
    /// Within the tensor.
    pub range: Range<usize>,
    /// Steps in which the tensor had a gradient.
    pub updates: u64,
    /// The weights, then as many values for each slot of state.
    pub cell: Arc<Vec<f32>>,
}

/// A range of the flat vector, with its optimizer state.
#[derive(Debug)]
pub struct DenseShard {
    len: usize,
    pieces: Vec<Piece>,
}

impl DenseShard {
    /// The `share` of `spec`'s flat vector, as zeros.
    pub fn new(spec: &ModelSpec, share: Range<usize>) -> Self {
        let mut pieces = Vec::new();
        for (index, (tensor, range)) in spec.tensors.iter().zip(spec.tensor_ranges()).enumerate() {
            let held = range.start.max(share.start)..range.end.min(share.end);
            let slots = 1 + tensor.optimizer.as_ref().map_or(0, Optimizer::state_slots);
            for start in held.clone().step_by(PIECE_VALUES) {
                let len = PIECE_VALUES.min(held.end - start);
                pieces.push(Piece {
                    tensor: index as u32,
                    range: start - share.start..start - share.start + len,
                    offset: start - range.start,
                    optimizer: tensor.optimizer.clone(),
                    state: RwLock::new(PieceState {
                        cell: vec![0.0; len * slots].into(),
                        updates: 0,
                        has_changed: false,
                    }),
                });
            }
        }
        Self { len: share.len(), pieces }
    }

    /// The number of values in the share.
    pub fn values(&self) -> usize {
        self.len
    }

    /// The size of its values and their state.
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| size_of_val(&piece.state.read().cell[..]) as u64).sum()
    }

    /// Appends the values in `range` of the share to `out`.
    pub fn read(&self, range: Range<usize>, out: &mut Vec<f32>) {
        let base = out.len();
        out.reserve(range.len());
        for (piece, overlap) in self.overlapping(range.clone()) {
            out.resize(base + overlap.start - range.start, 0.0);
            let start = overlap.start - piece.range.start;
            out.extend_from_slice(&piece.state.read().cell[start..][..overlap.len()]);
        }
        out.resize(base + range.len(), 0.0);
    }

    /// Whether a step has changed its part of `tensor` since it was loaded.
    pub fn has_changed(&self, tensor: u32) -> bool {
        // A step changes all of a tensor's pieces or none.
        let first = self.pieces.get(self.pieces.partition_point(|piece| piece.tensor < tensor));
        first.is_some_and(|piece| piece.tensor == tensor && piece.state.read().has_changed)
    }

    /// Sets the values from `offset` in the share.
    pub fn write(&self, offset: usize, values: &[f32]) {
        for (piece, overlap) in self.overlapping(offset..offset + values.len()) {
            let source = &values[overlap.start - offset..][..overlap.len()];
            let start = overlap.start - piece.range.start;
            Arc::make_mut(&mut piece.state.write().cell)[start..][..overlap.len()]
                .copy_from_slice(source);
            piece.fit_state();
        }
    }

    /// Makes a restored tensor's optimizer state agree with its weights.
    pub fn fit_state(&self, tensor: usize) {
        let own = self.pieces.iter().filter(|piece| piece.tensor as usize == tensor);
        own.for_each(Piece::fit_state);
    }

    /// Makes one update from the weighted sum of `parts`, added in order. A buffer becomes their
    /// mean. A parameter that is absent from all of them is left alone, state and all.
    pub fn apply(&self, parts: &[Contribution], rate_factor: f64) {
        spread(self.pieces.len(), self.len * parts.len(), |run| {
            Self::update(&self.pieces[run], parts, rate_factor)
        });
    }

    /// Does the adding of [`Self::apply`] for a `slice` of the share, which is all that `parts` hold.
    /// Applying the slices of all as one part of weight 1 gives the same bits.
    pub fn reduce(&self, parts: &[Contribution], slice: Range<usize>) -> Vec<f32> {
        let (mut out, mut sum) = (Vec::with_capacity(slice.len()), Vec::new());
        for (piece, overlap) in self.overlapping(slice.clone()) {
            let places = overlap.start - slice.start..overlap.end - slice.start;
            out.resize(places.start, 0.0);
            out.extend_from_slice(piece.combine(parts, places, &mut sum).unwrap_or_default());
        }
        out.resize(slice.len(), 0.0);
        out
    }

    fn update(pieces: &[Piece], parts: &[Contribution], rate_factor: f64) {
        let mut sum = Vec::new();
        for piece in pieces {
            let Some(combined) = piece.combine(parts, piece.range.clone(), &mut sum) else {
                continue;
            };
            let mut state = piece.state.write();
            state.updates += 1;
            state.has_changed = true;
            let (updates, cell) = (state.updates, Arc::make_mut(&mut state.cell));
            match &piece.optimizer {
                Some(optimizer) => Rule::new(optimizer, rate_factor, updates).apply(cell, combined),
                None => cell.copy_from_slice(combined),
            }
        }
    }

    /// Everything as it is now. A piece is copied only if it is updated while this is held.
    pub fn snapshot(&self) -> Vec<DensePiece> {
        let view = |piece: &Piece| {
            let state = piece.state.read();
            DensePiece {
                tensor: piece.tensor as usize,
                range: piece.offset..piece.offset + piece.range.len(),
                updates: state.updates,
                cell: state.cell.clone(),
            }
        };
        self.pieces.iter().map(view).collect()
    }

    /// Takes whatever of `saved` is in this share. Its state is taken too, if it has any.
    pub fn restore(&self, saved: &DensePiece) {
        let span = |piece: &Piece| piece.offset..piece.offset + piece.range.len();
        let wanted = (saved.tensor, saved.range.start);
        let first = self.pieces.partition_point(|p| (p.tensor as usize, span(p).end) <= wanted);
        let overlaps = |p: &&Piece| p.tensor as usize == saved.tensor && p.offset < saved.range.end;
        for piece in self.pieces[first..].iter().take_while(overlaps) {
            let part = piece.offset.max(saved.range.start)..span(piece).end.min(saved.range.end);
            let mut state = piece.state.write();
            state.updates = saved.updates;
            let slots = Arc::make_mut(&mut state.cell).chunks_exact_mut(piece.range.len());
            for (slot, source) in slots.zip(saved.cell.chunks_exact(saved.range.len())) {
                slot[part.start - piece.offset..][..part.len()]
                    .copy_from_slice(&source[part.start - saved.range.start..][..part.len()]);
            }
        }
    }

    fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = (&Piece, Range<usize>)> {
        let first = self.pieces.partition_point(|piece| piece.range.end <= range.start);
        let pieces = self.pieces[first..].iter().take_while(move |p| p.range.start < range.end);
        pieces.map(move |p| (p, p.range.start.max(range.start)..p.range.end.min(range.end)))
    }
}
