//! Gathers for a GPU. Only distinct rows cross the bus, in both directions.

use std::ops::Range;

use gradhive_model::engine::{InputLayout, Inputs, PendingUpdate, RowGradients, Update, guarded};
use gradhive_model::gather::Take;
use gradhive_model::lookup::row_ranges;
use tch::{Kind, Tensor};

use crate::buffers::Before;
use crate::error::in_model;
use crate::host::HostTensor;
use crate::transfer::{self, Arrived};
use crate::{Loss, Table};

pub(crate) struct DeviceRows<'a> {
    inputs: Inputs<'a>,
    words: &'a Tensor,
    layout: &'a InputLayout,
    /// `[rows, width]` for each table.
    leaves: Vec<Tensor>,
    /// `[records, features, width]` for each table that has been asked for. All else is cut from it.
    gathered: Vec<Option<Tensor>>,
    /// Each with the tensor that the model took.
    taken: Vec<(Take, Tensor)>,
    _arrived: Arrived,
}

impl<'a> DeviceRows<'a> {
    /// The minibatch's `rows` and its inputs' `words` are on the device.
    pub(crate) fn new(
        (inputs, tables): (Inputs<'a>, &[Table]),
        (rows, words, layout): (&Tensor, &'a Tensor, &'a InputLayout),
        training: bool,
    ) -> Self {
        let places = row_ranges(inputs.lookups, tables).into_iter().zip(tables);
        let leaves = places.map(|(place, table)| {
            let shape = [place.len() / table.width, table.width].map(|size| size as i64);
            transfer::part(rows, &place).view(shape).detach().set_requires_grad(training)
        });
        let columns = inputs.batch.columns();
        let labels = columns.labels.iter().zip(&layout.labels);
        let sent =
            labels.chain([(&columns.dense, &layout.dense), (&columns.weights, &layout.weights)]);
        Self {
            inputs,
            words,
            layout,
            leaves: leaves.collect(),
            gathered: tables.iter().map(|_| None).collect(),
            taken: Vec::new(),
            _arrived: Arrived::new(
                sent.map(|(values, place)| (&values[..], transfer::part(words, place))),
            ),
        }
    }

    fn integers(&self, place: &Range<usize>) -> Tensor {
        transfer::part(self.words, place).view_dtype(Kind::Int)
    }

    /// `[records, features]`.
    fn cells(&self, table: usize) -> [i64; 2] {
        [self.inputs.batch.records(), self.inputs.lookups[table].positions.len()]
            .map(|size| size as i64)
    }

    /// `embedding` and `embedding_bag` add up gradients by sorting. `index_select` would use atomics.
    fn gather_table(&self, table: usize) -> Tensor {
        const SUM: i64 = 0;
        let (rows, layout, [records, features]) =
            (&self.leaves[table], &self.layout.tables[table], self.cells(table));
        let (places, shape) = (self.integers(&layout.places), [records, features, rows.size()[1]]);
        match &layout.lists {
            _ if layout.places.is_empty() => zeros_from(rows, shape),
            None => Tensor::embedding(rows, &places, -1, false, false).view(shape),
            Some((starts, weights)) => {
                let starts = self.integers(&(starts.start..starts.end - 1));
                let weights = Some(transfer::part(self.words, weights));
                Tensor::embedding_bag(rows, &places, &starts, false, SUM, false, weights, false)
                    .0
                    .view(shape)
            }
        }
    }

    /// `[records, length]`: where each of one feature's ids is among its table's, and whether there is one.
    fn pad(&self, take: &Take, starts: &Range<usize>, length: usize) -> (Tensor, Tensor) {
        let [first, end] = [0, 1].map(|shift| {
            let bounds = self.integers(&(starts.start + shift..starts.end + shift - 1));
            bounds.view(self.cells(take.table)).narrow(1, take.features.start as i64, 1)
        });
        let places = first + Tensor::arange(length as i64, (Kind::Int64, self.words.device()));
        let mask = places.lt_tensor(&end);
        (places * &mask, mask)
    }

    /// `[records, length]`: true where the sequence of `take` has a row.
    pub(crate) fn mask(&self, take: &Take) -> Tensor {
        match &self.layout.tables[take.table].lists {
            Some((starts, _)) => self.pad(take, starts, take.padded.unwrap_or(1)).1,
            None => Tensor::ones([self.cells(take.table)[0], 1], (Kind::Bool, self.words.device())),
        }
    }

    pub(super) fn gather(&mut self, take: Take, pairs: bool) -> (Tensor, Option<Tensor>) {
        let (rows, layout) = (&self.leaves[take.table], &self.layout.tables[take.table]);
        let vectors = match take.padded.zip(layout.lists.as_ref()) {
            Some(_) if layout.places.is_empty() => {
                zeros_from(rows, take.shape(self.inputs).map(|size| size as i64))
            }
            Some((length, (starts, weights))) => {
                let (at, mask) = self.pad(&take, starts, length);
                let weights = transfer::part(self.words, weights).take(&at) * mask;
                let places = self.integers(&layout.places).take(&at);
                Tensor::embedding(rows, &places, -1, false, false) * weights.unsqueeze(2)
            }
            None => {
                // What was gathered under `no_grad` would give later takes no gradient.
                let whole = self.gathered[take.table]
                    .take()
                    .filter(|whole| whole.requires_grad() == rows.requires_grad())
                    .unwrap_or_else(|| self.gather_table(take.table));
                let cut = |all: &Tensor, axis, own: &Range<usize>| {
                    all.narrow(axis, own.start as i64, own.len() as i64)
                };
                let own = transfer::copied(&cut(&cut(&whole, 1, &take.features), 2, &take.columns));
                self.gathered[take.table] = Some(whole);
                own
            }
        };
        let term = pairs.then(|| {
            let sum = |tensor: &Tensor, keeps| tensor.sum_dim_intlist(1, keeps, Kind::Float);
            sum(&(sum(&vectors, false).square() - sum(&vectors.square(), false)), true) * 0.5
        });
        if vectors.requires_grad() {
            self.taken.push((take, vectors.shallow_clone()));
        }
        (vectors, term)
    }

    /// What the model took is there too, to tell which rows the loss used.
    pub(super) fn sources(&self) -> impl Iterator<Item = &Tensor> {
        self.leaves.iter().chain(self.taken.iter().map(|(_, taken)| taken))
    }

    /// Starts one transfer of the loss, `dense`, the `buffers` that move, and the tables' `gradients`.
    pub(super) fn download(
        &self,
        loss: &Loss,
        (dense, buffers): (Vec<Option<Tensor>>, Before),
        mut gradients: impl Iterator<Item = Option<Tensor>>,
    ) -> PendingUpdate {
        let (mut parts, mut end) = (vec![loss.mean.detach().to_kind(Kind::Float).view(1)], 1);
        let mut fetch = |tensor: Tensor| {
            let start = end;
            end += tensor.numel();
            parts.push(tensor.reshape(-1));
            start..end
        };
        let dense = Vec::from_iter(dense.into_iter().map(|own| own.map(&mut fetch)));
        let tables = Vec::from_iter(
            gradients.by_ref().take(self.leaves.len()).map(|own| own.map(&mut fetch)),
        );
        let add_buffers = buffers.begin_fetching(&mut fetch);
        let arriving = transfer::fetched(&Tensor::cat(&parts, 0));

        let used =
            self.taken.iter().zip(gradients).filter_map(|((take, _), found)| found.and(Some(take)));
        let present = Take::rows_in(used, self.inputs.lookups);
        let (device, value) = (self.words.device(), loss.valuer());
        let finish = move || {
            transfer::wait(device);
            let all = HostTensor::of(&arriving).into_floats();
            let rows = tables.into_iter().zip(present).map(|(place, present)| RowGradients {
                values: all.part(place.unwrap_or_default()),
                present,
            });
            let mut dense = Vec::from_iter(dense.into_iter().map(|place| Some(all.part(place?))));
            add_buffers(&all, &mut dense);
            Ok(Update { loss: value(all[0].into()), dense, rows: rows.collect() })
        };
        Box::new(move || guarded(finish).map_err(in_model))
    }
}

/// Zeros that depend on `rows`, as any gathered tensor does.
fn zeros_from(rows: &Tensor, shape: [i64; 3]) -> Tensor {
    rows.sum(Kind::Float).expand(shape, false).contiguous() * 0.0
}
