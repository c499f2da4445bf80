//! Where pulled weights land, and their way to the model.

use std::ops::Range;

use gradhive_core::DENSE_ALIGNMENT;
use gradhive_model::engine::{InputLayout, Inputs, StagedInputs, Written};
use gradhive_model::gather::PulledRows;
use tch::{Device, Kind, Tensor};

use crate::host::HostTensor;
use crate::rows::{DeviceRows, HostRows, Rows};
use crate::transfer::{self, CopyStream};
use crate::{Result, Table};

pub(crate) enum Weights {
    /// The model's variables are views of `dense`.
    InPlace {
        dense: HostTensor,
        rows: Vec<f32>,
    },
    Staged(Box<Staging>),
}

/// Pulls land in pinned memory. A minibatch then takes one copy of the dense values that were written,
/// and one of its rows and inputs. Nothing waits for either.
pub(crate) struct Staging {
    pinned_dense: HostTensor,
    written: Written,
    /// The rows, and then the inputs.
    pinned_rows: HostTensor,
    row_values: usize,
    /// On the device. The model's variables are views of it.
    dense: Tensor,
    /// What was sent while the minibatch before it was being computed.
    ahead: Option<Upload>,
    /// Kept until the next begins, since its memory would go to the other stream while kernels read it.
    in_use: Option<Upload>,
    stream: CopyStream,
}

/// One minibatch in pinned memory.
struct Pinned {
    /// Of the flat vector.
    runs: Vec<Range<usize>>,
    /// Of the inputs, after the rows.
    place: Range<usize>,
    layout: InputLayout,
}

/// One minibatch on the device.
struct Upload {
    /// Parts of the flat vector that have yet to be moved into it.
    dense: Vec<(Range<usize>, Tensor)>,
    rows: Tensor,
    inputs: Tensor,
    layout: InputLayout,
}

impl Weights {
    /// Zeros.
    pub(crate) fn new(dense_len: usize, device: Device) -> Result<Self> {
        let Device::Cuda(index) = device else {
            let dense = HostTensor::zeros(&[dense_len as i64]);
            return Ok(Self::InPlace { dense, rows: Vec::new() });
        };
        Ok(Self::Staged(Box::new(Staging {
            pinned_dense: transfer::pinned(dense_len, device),
            written: Written::default(),
            pinned_rows: HostTensor::zeros(&[0]),
            row_values: 0,
            dense: Tensor::zeros(
                [dense_len.next_multiple_of(DENSE_ALIGNMENT) as i64],
                (Kind::Float, device),
            ),
            ahead: None,
            in_use: None,
            stream: CopyStream::new(index)?,
        })))
    }

    /// The flat vector that the model computes with.
    pub(crate) fn flat(&self) -> &Tensor {
        match self {
            Self::InPlace { dense, .. } => dense.tensor(),
            Self::Staged(staging) => &staging.dense,
        }
    }

    pub(crate) fn dense_mut(&mut self, part: Range<usize>) -> &mut [f32] {
        match self {
            Self::InPlace { dense, .. } => &mut dense.values_mut()[part],
            Self::Staged(staging) => {
                staging.call_off_upload();
                staging.written.add(part.clone());
                &mut staging.pinned_dense.values_mut()[part]
            }
        }
    }

    pub(crate) fn rows_mut(&mut self, values: usize) -> &mut [f32] {
        match self {
            Self::InPlace { rows, .. } => {
                rows.resize(rows.len().max(values), 0.0);
                &mut rows[..values]
            }
            Self::Staged(staging) => {
                staging.call_off_upload();
                staging.row_values = values;
                staging.room(values)
            }
        }
    }

    /// Starts the copies for `next` beside the kernels that are running.
    pub(crate) fn upload_ahead(&mut self, next: Inputs, tables: &[Table]) -> Result<()> {
        let Self::Staged(staging) = self else { return Ok(()) };
        let prepared = staging.prepare(next, tables);
        staging.ahead = Some(staging.stream.run(|| staging.upload(prepared))?);
        Ok(())
    }

    /// Puts what was written to use, for one minibatch.
    pub(crate) fn begin<'a>(
        &'a mut self,
        inputs: Inputs<'a>,
        tables: &'a [Table],
        training: bool,
    ) -> Result<Rows<'a>> {
        Ok(match self {
            Self::InPlace { rows, .. } => {
                Rows::Host(HostRows::new(PulledRows { inputs, tables, values: rows }, training))
            }
            Self::Staged(staging) => {
                let Upload { rows, inputs: words, layout, .. } = staging.land(inputs, tables)?;
                Rows::Device(DeviceRows::new((inputs, tables), (rows, words, layout), training))
            }
        })
    }
}

impl Staging {
    /// The first `len` values of the pinned rows, which keep what they held.
    fn room(&mut self, len: usize) -> &mut [f32] {
        let held = self.pinned_rows.values();
        if held.len() < len {
            // With room to spare, since pinning is slow.
            let mut larger = transfer::pinned(len * 3 / 2, self.dense.device());
            larger.values_mut()[..held.len()].copy_from_slice(held);
            self.pinned_rows = larger;
        }
        &mut self.pinned_rows.values_mut()[..len]
    }

    /// The minibatch that was sent ahead is not the next after all.
    fn call_off_upload(&mut self) {
        if let Some(ahead) = self.ahead.take() {
            // It may fail after a GPU's error, which the next minibatch then reports.
            let _ = gradhive_model::engine::guarded(|| {
                transfer::wait(self.dense.device());
                Ok(())
            });
            ahead.dense.into_iter().for_each(|(run, _)| self.written.add(run));
        }
    }

    /// Writes `inputs` after the rows.
    fn prepare(&mut self, inputs: Inputs, tables: &[Table]) -> Pinned {
        let staged = StagedInputs::of(inputs, tables);
        let place = staged.place_after(self.row_values);
        self.room(place.end)[place.clone()].copy_from_slice(&staged.words);
        Pinned { runs: self.written.take_runs(), place, layout: staged.layout.clone() }
    }

    fn upload(&self, Pinned { runs, place, layout }: Pinned) -> Result<Upload> {
        let send = |pinned: &HostTensor, run: &Range<usize>| {
            let source = transfer::part(pinned.tensor(), run);
            source.f_to_device_(self.dense.device(), Kind::Float, true, true)
        };
        let dense = runs.into_iter().map(|run| Ok((run.clone(), send(&self.pinned_dense, &run)?)));
        let (dense, all) =
            (dense.collect::<Result<_>>()?, send(&self.pinned_rows, &(0..place.end))?);
        let [rows, inputs] = [0..self.row_values, place].map(|own| transfer::part(&all, &own));
        Ok(Upload { dense, rows, inputs, layout })
    }

    fn land(&mut self, inputs: Inputs, tables: &[Table]) -> Result<&Upload> {
        let upload = match self.ahead.take() {
            Some(upload) => upload,
            None => {
                let prepared = self.prepare(inputs, tables);
                self.upload(prepared)?
            }
        };
        for (run, values) in &upload.dense {
            transfer::part(&self.dense, run).f_copy_(values)?;
        }
        Ok(self.in_use.insert(upload))
    }
}
