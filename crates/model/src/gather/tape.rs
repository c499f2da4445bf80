//! Gathers in main memory, in gradhive's own loops: libtorch's take several times as long.
//!
//! A framework makes the tensors, and differentiates up to them. The tape goes on to the rows.

use super::{Machine, Pairs, RowSums, Take};
use crate::engine::{Inputs, RowGradients};
use crate::lookup::row_ranges;
use crate::{Ids, Table};

/// A minibatch with its distinct rows.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PulledRows<'a> {
    pub inputs: Inputs<'a>,
    pub tables: &'a [Table],
    /// Laid out as [`row_ranges`] says.
    pub values: &'a [f32],
}

impl<'a> PulledRows<'a> {
    fn of(self, table: usize) -> &'a [f32] {
        &self.values[row_ranges(self.inputs.lookups, self.tables).swap_remove(table)]
    }
}

/// The gradients of what one call to the tape wrote. Either is absent if the loss didn't use it.
#[derive(Clone, Copy, Debug, Default)]
pub struct TapeGradient<'a> {
    /// Of the vectors, with the distance from one record's to the next.
    pub direct: Option<(&'a [f32], usize)>,
    /// Of each record's score.
    pub slopes: Option<&'a [f32]>,
}

impl<'a> TapeGradient<'a> {
    fn record(self, record: usize, zeros: &'a [f32]) -> &'a [f32] {
        self.direct.map_or(zeros, |(values, stride)| &values[record * stride..][..zeros.len()])
    }
}

#[derive(Debug)]
enum Entry {
    Gathered(Take, Option<Pairs>),
    /// With its table, and the values that it joins for each record.
    Machine(Machine, usize, usize),
}

/// What a model has taken of one minibatch's rows.
#[derive(Debug, Default)]
pub struct Tape(Vec<Entry>);

impl Tape {
    /// Sets `vectors`, of `take`'s shape, and each record's second-order term if there are `terms`.
    pub fn gather(
        &mut self,
        pulled: PulledRows,
        take: Take,
        vectors: &mut [f32],
        terms: Option<&mut [f32]>,
    ) {
        let (gather, rows) = (take.gather(pulled.inputs, pulled.tables), pulled.of(take.table));
        let mut pairs = terms.map(|terms| {
            terms.fill(0.0);
            (Pairs::new(terms.len(), gather.columns().len()), terms)
        });
        for (record, output) in vectors.chunks_mut(gather.record_values().max(1)).enumerate() {
            gather.forward(record, rows, output);
            if let Some((pairs, terms)) = &mut pairs {
                terms[record] = pairs.forward(record, output);
            }
        }
        self.0.push(Entry::Gathered(take, pairs.map(|(pairs, _)| pairs)));
    }

    /// The values that [`Self::machine`] joins for each record, if it can be used on `table`.
    pub fn machine_width(&self, pulled: PulledRows, table: usize) -> Option<usize> {
        let (Table { features, width, .. }, batch) = (&pulled.tables[table], pulled.inputs.batch);
        let is_plain = |name: &String| batch.ids(name).is_ok_and(Ids::is_single_valued);
        let is_its = |entry: &Entry| matches!(entry, Entry::Machine(_, own, _) if *own == table);
        let suits = !self.0.iter().any(is_its)
            && features.iter().all(is_plain)
            && (1..1 << 32).contains(&pulled.of(table).len());
        suits.then(|| features.len() * (width - 1) + batch.schema().dense_width())
    }

    /// Runs a [`Machine`] forward.
    pub fn machine(
        &mut self,
        pulled: PulledRows,
        table: usize,
        joined: &mut [f32],
        scores: &mut [f32],
    ) {
        let Inputs { batch, lookups, .. } = pulled.inputs;
        let mut machine = Machine::new(&lookups[table].positions, pulled.tables[table].width - 1);
        machine.forward(pulled.of(table), batch.dense(), joined, scores);
        self.0.push(Entry::Machine(machine, table, joined.len() / scores.len()));
    }

    /// Adds up `gradients`, one for each call so far, for each row and in a fixed order.
    pub fn backward(&self, pulled: PulledRows, gradients: &[TapeGradient]) -> Vec<RowGradients> {
        let records = pulled.inputs.batch.records();
        let used = self.0.iter().zip(gradients);
        let used = used.filter(|(_, found)| found.direct.is_some() || found.slopes.is_some());
        let mut begun: Vec<Option<RowSums>> = pulled.tables.iter().map(|_| None).collect();
        for (entry, found) in used.clone() {
            let Entry::Machine(machine, table, width) = entry else { continue };
            let zeros = vec![0.0; records.max(*width)];
            let direct = |record| found.record(record, &zeros[..*width]);
            let slopes = found.slopes.unwrap_or(&zeros[..records]);
            begun[*table] = Some(machine.backward(pulled.of(*table), direct, slopes));
        }
        let tables = begun.into_iter().zip(pulled.inputs.lookups).zip(pulled.tables);
        let mut sums = Vec::from_iter(tables.map(|((sums, lookup), table)| {
            sums.unwrap_or_else(|| RowSums::new(lookup.ids.len(), table.width))
        }));
        for (entry, found) in used {
            let Entry::Gathered(take, pairs) = entry else { continue };
            let (gather, rows) = (take.gather(pulled.inputs, pulled.tables), pulled.of(take.table));
            let zeros = vec![0.0; gather.record_values()];
            let mut joined = zeros.clone();
            for record in (0..records).filter(|_| !zeros.is_empty()) {
                let mut gradient = found.record(record, &zeros);
                if let Some((pairs, slopes)) = pairs.as_ref().zip(found.slopes) {
                    // The distinct rows are likelier to be in the cache than the gathered ones.
                    gather.forward(record, rows, &mut joined);
                    pairs.backward(record, slopes[record], gradient, &mut joined);
                    gradient = &joined;
                }
                gather.backward(record, gradient, &mut sums[take.table]);
            }
        }
        sums.into_iter().map(Into::into).collect()
    }
}
