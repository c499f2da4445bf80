//! Gathers for a GPU. Only distinct rows cross the bus, in both directions.

use gradhive_model::engine::{Inputs, PendingUpdate, RowGradients, Update, guarded};
use gradhive_model::gather::{Gather, Take, Term};
use gradhive_model::lookup::row_ranges;
use tch::{Device, Kind, Tensor};

use crate::error::in_model;
use crate::host::HostTensor;
use crate::transfer::{self, sent};
use crate::{Loss, Table};

pub(crate) struct DeviceRows<'a> {
    inputs: Inputs<'a>,
    tables: &'a [Table],
    device: Device,
    /// `[rows, width]` for each table.
    leaves: Vec<Tensor>,
    /// Each with its table, and the tensor that the model took.
    gathered: Vec<(usize, Gather<'a>, Tensor)>,
}

impl<'a> DeviceRows<'a> {
    pub(crate) fn new(
        inputs: Inputs<'a>,
        tables: &'a [Table],
        values: &Tensor,
        training: bool,
    ) -> Self {
        let places = row_ranges(inputs.lookups, tables).into_iter().zip(tables);
        let leaves = places.map(|(place, table)| {
            let shape = [place.len() / table.width, table.width].map(|size| size as i64);
            let rows = values.narrow(0, place.start as i64, place.len() as i64).view(shape);
            rows.detach().set_requires_grad(training)
        });
        Self {
            inputs,
            tables,
            device: values.device(),
            leaves: leaves.collect(),
            gathered: Vec::new(),
        }
    }

    pub(super) fn gather(&mut self, take: Take, pairs: bool) -> (Tensor, Option<Tensor>) {
        let (table, gather) = (take.table, take.gather(self.inputs, self.tables));
        let (records, slots, columns) =
            (self.inputs.batch.records(), gather.slots(), gather.columns());
        let (mut rows, mut weights, mut starts) = (Vec::new(), Vec::new(), Vec::new());
        for record in 0..records {
            gather.each_term(record, |Term { slot, row, weight }| {
                if !gather.is_plain() {
                    starts.resize(record * slots + slot + 1, rows.len() as i32);
                    weights.push(weight);
                }
                rows.push(row as i32);
            });
        }
        // These two add up gradients by sorting. `index_select` would use atomics, whose order varies.
        let source = self.leaves[table].narrow(1, columns.start as i64, columns.len() as i64);
        let indices = sent(&rows, self.device);
        let shape = [records, slots, columns.len()].map(|size| size as i64);
        let vectors = if rows.is_empty() || columns.is_empty() {
            source.sum(Kind::Float).expand(shape, false).contiguous() * 0.0
        } else if gather.is_plain() {
            Tensor::embedding(&source, &indices, -1, false, false).view(shape)
        } else {
            const SUM: i64 = 0;
            starts.resize(records * slots, rows.len() as i32);
            let (starts, weights) = (sent(&starts, self.device), Some(sent(&weights, self.device)));
            let bags = Tensor::embedding_bag(
                &source.contiguous(),
                &indices,
                &starts,
                false,
                SUM,
                false,
                weights,
                false,
            );
            bags.0.view(shape)
        };
        let term = pairs.then(|| {
            let sum = |tensor: &Tensor, keeps| tensor.sum_dim_intlist(1, keeps, Kind::Float);
            sum(&(sum(&vectors, false).square() - sum(&vectors.square(), false)), true) * 0.5
        });
        if vectors.requires_grad() {
            self.gathered.push((table, gather, vectors.shallow_clone()));
        }
        (vectors, term)
    }

    /// What the model took is there too, to tell which rows the loss used.
    pub(super) fn sources(&self) -> impl Iterator<Item = &Tensor> {
        self.leaves.iter().chain(self.gathered.iter().map(|(.., taken)| taken))
    }

    /// Starts one transfer of the loss, `dense`, and the tables' `gradients`.
    pub(super) fn download(
        &self,
        loss: &Loss,
        dense: Vec<Option<Tensor>>,
        mut gradients: impl Iterator<Item = Option<Tensor>>,
    ) -> PendingUpdate {
        let (mut parts, mut end) = (vec![loss.mean.detach().to_kind(Kind::Float).view(1)], 1);
        let mut add = |tensor: Option<Tensor>| {
            let (tensor, start) = (tensor?.reshape(-1), end);
            end += tensor.numel();
            parts.push(tensor);
            Some(start..end)
        };
        let dense: Vec<_> = dense.into_iter().map(&mut add).collect();
        let tables: Vec<_> = gradients.by_ref().take(self.leaves.len()).map(&mut add).collect();
        let arriving = transfer::fetched(&Tensor::cat(&parts, 0));

        let mut present: Vec<_> =
            self.inputs.lookups.iter().map(|l| vec![false; l.ids.len()]).collect();
        for ((table, gather, _), gradient) in self.gathered.iter().zip(gradients) {
            if gradient.is_some() && gather.record_values() > 0 {
                for record in 0..self.inputs.batch.records() {
                    gather.each_term(record, |term| present[*table][term.row] = true);
                }
            }
        }
        let (device, value) = (self.device, loss.valuer());
        Box::new(move || {
            let arrived = guarded(|| {
                transfer::wait(device);
                Ok(HostTensor::of(&arriving).into_floats())
            });
            let all = arrived.map_err(in_model)?;
            let rows = tables.into_iter().zip(present).map(|(place, present)| RowGradients {
                values: all.part(place.unwrap_or_default()),
                present,
            });
            Ok(Update {
                loss: value(all[0].into()),
                dense: dense.into_iter().map(|place| Some(all.part(place?))).collect(),
                rows: rows.collect(),
            })
        })
    }
}
