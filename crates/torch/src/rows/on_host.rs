//! Gathers for the CPU, in gradhive's own loops: libtorch's take several times as long.

use std::ops::Range;

use gradhive_model::internal::{Gather, Inputs, Machine, Pairs, RowGradients, RowSums, row_ranges};
use tch::Tensor;

use crate::host::{HostRecords, HostTensor};
use crate::{Ids, Table};

/// A tensor of rows that a model took, and the way back to their table.
struct Gathered<'a> {
    table: usize,
    gather: Gather<'a>,
    leaf: Tensor,
    /// The second-order term, and its own leaf.
    pairs: Option<(Pairs, Tensor)>,
}

pub(crate) struct HostRows<'a> {
    inputs: Inputs<'a>,
    tables: &'a [Table],
    /// All tables' rows, and each one's place there.
    values: &'a [f32],
    places: Vec<Range<usize>>,
    training: bool,
    /// At most one for each table, with the leaves of its joined values and its scores.
    machines: Vec<(usize, Machine, [Tensor; 2])>,
    gathered: Vec<Gathered<'a>>,
}

impl<'a> HostRows<'a> {
    pub(crate) fn new(
        inputs: Inputs<'a>,
        tables: &'a [Table],
        values: &'a [f32],
        training: bool,
    ) -> Self {
        let places = row_ranges(inputs.lookups, tables);
        Self {
            inputs,
            tables,
            values,
            places,
            training,
            machines: Vec::new(),
            gathered: Vec::new(),
        }
    }

    pub(super) fn gather(
        &mut self,
        table: usize,
        gather: Gather<'a>,
        pairs: bool,
    ) -> (Tensor, Option<Tensor>) {
        let (records, width) = (self.inputs.batch.records(), gather.columns().len());
        let mut vectors =
            HostTensor::unset(&[records, gather.slots(), width].map(|size| size as i64));
        let mut pairs =
            pairs.then(|| (Pairs::new(records, width), HostTensor::zeros(&[records as i64, 1])));
        let mut terms = pairs.as_mut().map(|(pairs, terms)| (pairs, terms.values_mut()));
        let rows = &self.values[self.places[table].clone()];
        for (record, output) in
            vectors.values_mut().chunks_mut(gather.record_values().max(1)).enumerate()
        {
            gather.forward(record, rows, output);
            if let Some((pairs, terms)) = &mut terms {
                terms[record] = pairs.forward(record, output);
            }
        }
        let leaf = |host: &HostTensor| host.tensor().set_requires_grad(self.training);
        let taken = (leaf(&vectors), pairs.as_ref().map(|(_, terms)| leaf(terms)));
        let pairs = pairs.map(|(pairs, terms)| (pairs, leaf(&terms)));
        self.gathered.push(Gathered { table, gather, leaf: leaf(&vectors), pairs });
        taken
    }

    /// [`Context::factorization`](crate::Context::factorization) in one pass, where that can be done.
    pub(crate) fn machine(&mut self, table: usize) -> Option<(Tensor, Tensor)> {
        let (Table { features, width, .. }, batch) = (&self.tables[table], self.inputs.batch);
        let rows = &self.values[self.places[table].clone()];
        let is_plain = |name: &String| batch.ids(name).is_ok_and(Ids::is_single_valued);
        let is_first = self.machines.iter().all(|&(other, ..)| other != table);
        if !(is_first && features.iter().all(is_plain) && (1..1 << 32).contains(&rows.len())) {
            return None;
        }
        let mut machine = Machine::new(&self.inputs.lookups[table].positions, width - 1);
        let values = features.len() * (width - 1) + batch.schema().dense_width();
        let [mut joined, mut scores] =
            [values, 1].map(|len| HostTensor::unset(&[batch.records() as i64, len as i64]));
        machine.forward(rows, batch.dense(), joined.values_mut(), scores.values_mut());
        let leaves = [joined, scores].map(|host| host.tensor().set_requires_grad(self.training));
        let taken = leaves.each_ref().map(Tensor::shallow_clone).into();
        self.machines.push((table, machine, leaves));
        Some(taken)
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &Tensor> {
        let gathered = self.gathered.iter().flat_map(|Gathered { leaf, pairs, .. }| {
            [leaf].into_iter().chain(pairs.iter().map(|(_, leaf)| leaf))
        });
        self.machines.iter().flat_map(|(.., leaves)| leaves).chain(gathered)
    }

    /// Adds up the `gradients` of [`Self::sources`] for each row, in a fixed order.
    pub(super) fn backward(
        &self,
        mut gradients: impl Iterator<Item = Option<Tensor>>,
    ) -> Vec<RowGradients> {
        let mut begun: Vec<Option<RowSums>> = self.tables.iter().map(|_| None).collect();
        for (table, machine, leaves) in &self.machines {
            let found = [(); 2].map(|()| gradients.next().flatten());
            if found.iter().any(Option::is_some) {
                let [direct, slopes] = [0, 1].map(|n| {
                    found[n].as_ref().map_or_else(|| leaves[n].zeros_like(), Tensor::shallow_clone)
                });
                let (direct, slopes) = (HostRecords::of(&direct), HostTensor::of(&slopes));
                let rows = &self.values[self.places[*table].clone()];
                begun[*table] = Some(machine.backward(rows, direct.reader(), slopes.values()));
            }
        }
        let tables = begun.into_iter().zip(self.inputs.lookups).zip(self.tables);
        let mut sums: Vec<_> = tables
            .map(|((sums, lookup), table)| {
                sums.unwrap_or_else(|| RowSums::new(lookup.ids.len(), table.width))
            })
            .collect();
        for Gathered { table, gather, pairs, .. } in &self.gathered {
            let direct = gradients.next().flatten().map(|gradient| HostRecords::of(&gradient));
            let pairs = pairs
                .as_ref()
                .and_then(|(pairs, _)| Some((pairs, HostTensor::of(&gradients.next()??))));
            if (direct.is_none() && pairs.is_none()) || gather.record_values() == 0 {
                continue;
            }
            let direct = direct.as_ref().map(HostRecords::reader);
            let pairs = pairs.as_ref().map(|(pairs, slopes)| (pairs, slopes.values()));
            let (rows, zeros) =
                (&self.values[self.places[*table].clone()], vec![0.0; gather.record_values()]);
            let mut joined = zeros.clone();
            for record in 0..self.inputs.batch.records() {
                let mut gradient = direct.as_ref().map_or(&zeros[..], |direct| direct(record));
                if let Some((pairs, slopes)) = pairs {
                    // The distinct rows are likelier to be in the cache than the gathered ones.
                    gather.forward(record, rows, &mut joined);
                    pairs.backward(record, slopes[record], gradient, &mut joined);
                    gradient = &joined;
                }
                gather.backward(record, gradient, &mut sums[*table]);
            }
        }
        sums.into_iter().map(Into::into).collect()
    }
}
