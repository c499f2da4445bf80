//! Gathers for the CPU: tensors over a [`Tape`].

use gradhive_model::engine::RowGradients;
use gradhive_model::gather::{PulledRows, Take, Tape, TapeGradient};
use tch::Tensor;

use crate::host::{HostRecords, HostTensor};

pub(crate) struct HostRows<'a> {
    pulled: PulledRows<'a>,
    training: bool,
    tape: Tape,
    /// For each entry of the tape, its vectors and perhaps its scores.
    leaves: Vec<(Tensor, Option<Tensor>)>,
}

impl<'a> HostRows<'a> {
    pub(crate) fn new(pulled: PulledRows<'a>, training: bool) -> Self {
        Self { pulled, training, tape: Tape::default(), leaves: Vec::new() }
    }

    pub(super) fn gather(&mut self, take: Take, pairs: bool) -> (Tensor, Option<Tensor>) {
        let shape = take.shape(self.pulled.inputs).map(|size| size as i64);
        let mut vectors = HostTensor::unset(&shape);
        let mut terms = pairs.then(|| HostTensor::unset(&[shape[0], 1]));
        let scores = terms.as_mut().map(HostTensor::values_mut);
        self.tape.gather(self.pulled, take, vectors.values_mut(), scores);
        self.keep(vectors, terms)
    }

    /// [`Context::factorization`](crate::Context::factorization) in one pass, where that can be done.
    pub(crate) fn machine(&mut self, table: usize) -> Option<(Tensor, Tensor)> {
        let records = self.pulled.inputs.batch.records() as i64;
        let [mut joined, mut scores] = [self.tape.machine_width(self.pulled, table)?, 1]
            .map(|len| HostTensor::unset(&[records, len as i64]));
        self.tape.machine(self.pulled, table, joined.values_mut(), scores.values_mut());
        let (joined, scores) = self.keep(joined, Some(scores));
        Some((joined, scores?))
    }

    fn keep(
        &mut self,
        vectors: HostTensor,
        scores: Option<HostTensor>,
    ) -> (Tensor, Option<Tensor>) {
        let leaf = |host: &HostTensor| host.tensor().set_requires_grad(self.training);
        let [kept, given] = [(); 2].map(|()| (leaf(&vectors), scores.as_ref().map(leaf)));
        self.leaves.push(kept);
        given
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &Tensor> {
        self.leaves.iter().flat_map(|(vectors, scores)| [vectors].into_iter().chain(scores))
    }

    /// Adds up the `gradients` of [`Self::sources`] for each row.
    pub(super) fn backward(
        &self,
        mut gradients: impl Iterator<Item = Option<Tensor>>,
    ) -> Vec<RowGradients> {
        let held = Vec::from_iter(self.leaves.iter().map(|(_, scores)| {
            let direct = gradients.next().flatten().map(|gradient| HostRecords::of(&gradient));
            (direct, scores.as_ref().and_then(|_| Some(HostTensor::of(&gradients.next()??))))
        }));
        let found = Vec::from_iter(held.iter().map(|(direct, slopes)| TapeGradient {
            direct: direct.as_ref().map(HostRecords::span),
            slopes: slopes.as_ref().map(HostTensor::values),
        }));
        self.tape.backward(self.pulled, &found)
    }
}
