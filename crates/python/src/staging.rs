//! The main memory's side of a Python model on a GPU. `gradhive._gpu_engine` is the other.

use std::ops::Range;

use gradhive_model::Table;
use gradhive_model::engine::{Inputs, StagedInputs, Written};
use gradhive_model::lookup::row_ranges;
use pyo3::prelude::*;

use crate::shared::Shared;

/// What has been written for the next minibatch.
#[derive(Default)]
pub(crate) struct Staging {
    pub written: Written,
    /// Pinned memory, with the rows and then the inputs.
    pinned: Option<Shared>,
    row_values: usize,
    /// If the next minibatch has been sent ahead, the parts of the flat vector that went with it.
    ahead: Option<Vec<Range<usize>>>,
}

fn span(range: &Range<usize>) -> (usize, usize) {
    (range.start, range.end)
}

impl Staging {
    /// Call before any write. It means that a minibatch which was sent ahead is not the next after all.
    pub(crate) fn call_off_upload(&mut self, engine: &Py<PyAny>) {
        if let Some(runs) = self.ahead.take() {
            // It may fail after a GPU's error, which the next minibatch then reports.
            let _ = Python::attach(|py| engine.call_method0(py, "wait").map(drop).ok());
            runs.into_iter().for_each(|run| self.written.add(run));
        }
    }

    pub(crate) fn rows_mut(&mut self, engine: &Py<PyAny>, values: usize) -> PyResult<&mut [f32]> {
        self.call_off_upload(engine);
        self.row_values = values;
        self.room(engine, values)
    }

    /// The first `len` pinned values, which keep what they held.
    fn room(&mut self, engine: &Py<PyAny>, len: usize) -> PyResult<&mut [f32]> {
        let held = self.pinned.as_ref().map_or(&[][..], Shared::as_ref);
        if self.pinned.is_none() || held.len() < len {
            // With room to spare, since pinning is slow.
            let pin = |py: Python| {
                Shared::new(engine.bind(py).call_method1("pin", (len * 3 / 2,))?.extract()?)
            };
            let mut larger = Python::attach(pin)?;
            larger.values_mut()[..held.len()].copy_from_slice(held);
            self.pinned = Some(larger);
        }
        Ok(&mut self.pinned.as_mut().expect("it has just been made").values_mut()[..len])
    }

    /// Starts the copies for `inputs`, unless they were started ahead of time.
    pub(crate) fn upload(
        &mut self,
        engine: &Bound<PyAny>,
        (inputs, tables): (Inputs, &[Table]),
        is_ahead: bool,
    ) -> PyResult<()> {
        if self.ahead.take().is_some() {
            return Ok(());
        }
        let staged = StagedInputs::of(inputs, tables);
        let (place, layout) = (staged.place_after(self.row_values), &staged.layout);
        self.room(engine.as_unbound(), place.end)?[place.clone()].copy_from_slice(&staged.words);
        let each = tables.iter().zip(row_ranges(inputs.lookups, tables)).zip(&layout.tables);
        let tables = Vec::from_iter(each.map(|((table, rows), own)| {
            let lists = own.lists.as_ref().map(|(starts, weights)| (span(starts), span(weights)));
            (span(&rows), table.width, table.features.len(), span(&own.places), lists)
        }));
        let labels = Vec::from_iter(layout.labels.iter().map(span));
        let layout = (span(&place), span(&layout.dense), labels, span(&layout.weights), tables);
        let runs = self.written.take_runs();
        engine.call_method1("upload", (Vec::from_iter(runs.iter().map(span)), layout, is_ahead))?;
        self.ahead = is_ahead.then_some(runs);
        Ok(())
    }
}
