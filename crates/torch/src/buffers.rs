//! Finds which of a model's tensors with no optimizer a minibatch has changed. Only those are pushed, so
//! a frozen one crosses neither the bus nor the network.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use gradhive_core::DENSE_ALIGNMENT;
use gradhive_model::floats::Floats;
use gradhive_model::spec::ModelSpec;
use tch::{Device, Kind, Tensor};

use crate::host::HostTensor;
use crate::transfer;

#[derive(Debug)]
struct Buffer {
    /// Its place among the spec's tensors.
    tensor: usize,
    range: Range<usize>,
    /// Whether it has ever changed on a GPU. If so it is fetched with the gradients, in case it has again.
    has_moved: Cell<bool>,
}

/// A model's tensors with no optimizer.
#[derive(Clone, Debug)]
pub(crate) struct Buffers {
    all: Rc<[Buffer]>,
    /// On a GPU, for each: the blocks of the flat vector at which it starts and ends.
    bounds: Option<Rc<[Tensor; 2]>>,
}

/// Their values as a minibatch began.
pub(crate) struct Before {
    buffers: Buffers,
    flat: Tensor,
    /// On the CPU, a copy of each. On a GPU, one copy of the whole flat vector, which is one kernel.
    copies: Vec<Tensor>,
}

impl Buffers {
    pub(crate) fn new(spec: &ModelSpec, device: Device) -> Self {
        let each = spec.tensors.iter().zip(spec.tensor_ranges()).enumerate();
        let own = each.filter(|(_, (tensor, _))| tensor.optimizer.is_none());
        let all = Rc::from_iter(own.map(|(tensor, (_, range))| Buffer {
            tensor,
            range,
            has_moved: false.into(),
        }));
        let blocks = |bound: fn(&Buffer) -> usize| {
            let blocks = all.iter().map(|own| bound(own).div_ceil(DENSE_ALIGNMENT) as i64);
            Tensor::from_slice(&Vec::from_iter(blocks)).to_device(device)
        };
        let bounds = || [blocks(|own| own.range.start), blocks(|own| own.range.end)].into();
        Self { bounds: (device != Device::Cpu && !all.is_empty()).then(bounds), all }
    }

    /// `flat` has whole blocks.
    pub(crate) fn before(&self, flat: &Tensor) -> Before {
        let copies = match self.bounds {
            Some(_) => vec![transfer::copied(flat)],
            None => self
                .all
                .iter()
                .map(|own| transfer::copied(&transfer::part(flat, &own.range)))
                .collect(),
        };
        Before { buffers: self.clone(), flat: flat.shallow_clone(), copies }
    }
}

impl Before {
    /// On the CPU: puts the value of each that has changed in its place in `update`.
    pub(crate) fn add_changed(self, update: &mut [Option<Floats>]) {
        for (own, before) in self.buffers.all.iter().zip(&self.copies) {
            let (before, now) =
                (HostTensor::of(before), HostTensor::of(&transfer::part(&self.flat, &own.range)));
            if !before
                .values()
                .iter()
                .map(|value| value.to_bits())
                .eq(now.values().iter().map(|value| value.to_bits()))
            {
                // A copy, since the next pull writes over it.
                update[own.tensor] = Some(Floats::new(now.values().to_vec()));
            }
        }
    }

    /// On a GPU: has `fetch` add what is needed to the transfer of the gradients, and say where it will be
    /// there. What this returns does the work of [`Self::add_changed`] once that has arrived.
    pub(crate) fn begin_fetching(
        self,
        fetch: &mut dyn FnMut(Tensor) -> Range<usize>,
    ) -> impl FnOnce(&Floats, &mut [Option<Floats>]) + use<> {
        let Self { buffers: Buffers { all, bounds }, flat, copies } = self;
        let flags = bounds.map(|bounds| fetch(have_changed(&flat, &copies[0], &bounds)));
        let moving = all
            .iter()
            .map(|own| own.has_moved.get().then(|| fetch(transfer::part(&flat, &own.range))));
        let places = Vec::from_iter(moving);
        move |arrived, update| {
            let flags = arrived.part(flags.unwrap_or_default());
            for ((own, place), _) in
                all.iter().zip(places).zip(&*flags).filter(|(_, flag)| **flag != 0.0)
            {
                // Only its first change takes a transfer of its own.
                let late = || HostTensor::of(&transfer::part(&flat, &own.range)).into_floats();
                update[own.tensor] = Some(place.map_or_else(late, |place| arrived.part(place)));
                own.has_moved.set(true);
            }
        }
    }
}

/// 1 for each run of blocks in which any bit differs, and else 0. It takes a few kernels, however many runs there are.
fn have_changed(now: &Tensor, before: &Tensor, [starts, ends]: &[Tensor; 2]) -> Tensor {
    let [now, before] =
        [now, before].map(|all| all.view_dtype(Kind::Int).view([-1, DENSE_ALIGNMENT as i64]));
    let so_far =
        now.ne_tensor(&before).any_dim(1, false).cumsum(0, Kind::Int64).constant_pad_nd([1, 0]);
    so_far.index_select(0, ends).gt_tensor(&so_far.index_select(0, starts)).to_kind(Kind::Float)
}
