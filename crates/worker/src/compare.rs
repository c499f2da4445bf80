//! For a warm start with other features: finds the weights that belong to those which changed.
//!
//! A weight that multiplies a feature has a gradient of exactly zero when that feature is zero. So
//! one minibatch is run with the changed features at zero, and again with them just above it. A
//! difference so slight leaves every other unit as active or as dead as it was.
//!
//! A sigmoid or a LayerNorm turns zero into something else, but it treats all zeros alike. Behind
//! one, the weights of features that are zero have equal gradients. So a weight also belongs to a
//! changed feature if it has such a twin while that feature is zero, and none while it varies.

use std::collections::{BTreeMap, BTreeSet};

use gradhive_core::Result;
use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::Settings;
use gradhive_data::JobData;
use gradhive_model::engine::{Engine, ModelRequest};
use gradhive_model::spec::TensorSpec;
use gradhive_model::warm_start::{AxisPlaces, Places, Reshaping, Unshared};
use gradhive_model::{DenseFeature, Schema};
use gradhive_storage::Manifest;

use crate::framework::Framework;
use crate::probe::{Probe, randomize, sparse_feature_of};

const RECORDS: usize = 64;
const FAINT: f32 = 1e-6;
/// Equal gradients may differ by this share of their size, since vector instructions round differently.
const ROUNDING: f32 = 1e-5;

/// One for each of the model's tensors. A tensor that isn't trained has no values.
type Gradients = Vec<Vec<f32>>;
/// The parts of a gradient, by their index along one of its axes.
type Slices = BTreeMap<usize, Vec<f32>>;

/// What the model's matrices hold during a pass.
#[derive(Clone, Copy, PartialEq)]
enum Weights {
    First,
    Random,
}

/// How to carry `saved`'s tensors over to the job's model. A tensor is left out if that can't be told.
pub(crate) fn compare(
    framework: &dyn Framework,
    (settings, data): (&Settings, &JobData),
    saved: &Manifest,
) -> Result<Vec<Reshaping>> {
    let request = ModelRequest { settings, schema: &data.schema };
    let (gone, new) = Unshared::between(&saved.inputs, request.schema);
    let or_none = |found: Result<Places>| {
        let told = found.inspect_err(|error| tracing::warn!("can't trace the features: {error}"));
        told.unwrap_or_default()
    };
    let mut dropped = Places::new();
    if !gone.is_empty() {
        let settings = &mut settings.clone();
        settings.model_params = saved.plugin.model_params.clone();
        let built = framework.build(ModelRequest { settings, schema: &saved.inputs });
        dropped = or_none(built.and_then(|mut old| places(&mut *old, &saved.inputs, &gone)));
    }
    let mut engine = framework.build(request)?;
    let added = match new.is_empty() {
        true => Places::new(),
        false => or_none(places(&mut *engine, request.schema, &new)),
    };
    let spec = engine.spec().clone();
    Ok(Reshaping::plan((&saved.spec, &dropped), (&spec, &added), engine.dense_mut()))
}

fn places(engine: &mut dyn Engine, schema: &Schema, changed: &Unshared) -> Result<Places> {
    let tensors = engine.spec().tensors.clone();
    // While the changed features are zero another has to vary, or a LayerNorm would give only zeros.
    let others = first_kept(schema, changed);
    let mut probe = Probe::new(engine);
    let mut run =
        |features, sizes, weights| gradients(&mut probe, schema, features, sizes, weights);
    let silent = run(changed, (0.0, 1.0), Weights::First)?;
    let faint = run(changed, (FAINT, 1.0), Weights::First)?;
    // Twins must be equal under two sets of weights, since single numbers may be equal by chance.
    let mut vary_only = |features| -> Result<_> {
        Ok([
            run(features, (1.0, 0.0), Weights::First)?,
            run(features, (1.0, 0.0), Weights::Random)?,
        ])
    };
    let (varied, still) = (vary_only(changed)?, vary_only(&others)?);

    let trained = tensors.iter().enumerate().filter(|&(at, _)| !silent[at].is_empty());
    let found = trained.map(|(at, tensor)| {
        let axes = (0..tensor.shape.len()).map(|axis| {
            let slices_of = |passes: &[&Gradients]| {
                slices(&tensor.shape, axis, passes.iter().map(|pass| &pass[at][..]))
            };
            let (silent, faint) = (slices_of(&[&silent]), slices_of(&[&faint]));
            let (varied, still) = (slices_of(&varied.each_ref()), slices_of(&still.each_ref()));
            // Units that are always active may have twins in a bias, which reads no feature.
            let candidates = varied.keys().copied().filter(|_| tensor.shape.len() > 1);
            let is_changed = |&index: &usize| !has_twin(&varied, index) && has_twin(&still, index);
            let mut certain = BTreeSet::from_iter(candidates.filter(is_changed));
            let idle = (0..tensor.shape[axis]).filter(|index| !silent.contains_key(index));
            certain.extend(idle.clone().filter(|index| faint.contains_key(index)));
            AxisPlaces { possible: idle.chain(certain.iter().copied()).collect(), certain }
        });
        (tensor.name.clone(), axes.collect())
    });
    Ok(found.collect())
}

/// One kept feature of each kind that has changed, or failing that, of the other kind. So few are
/// chosen to leave the rest at zero, as twins for the changed ones.
fn first_kept(schema: &Schema, changed: &Unshared) -> Unshared {
    let mut dense = schema.dense.iter().map(|feature| feature.name.clone());
    let mut sparse = schema.sparse.iter().map(|feature| feature.name.clone());
    let dense = dense.find(|name| !changed.dense.contains(name));
    let sparse = sparse.find(|name| !changed.sparse.contains(name));
    let takes_dense = !changed.dense.is_empty() || sparse.is_none();
    let takes_sparse = !changed.sparse.is_empty() || dense.is_none();
    Unshared {
        dense: Vec::from_iter(dense.filter(|_| takes_dense)),
        sparse: Vec::from_iter(sparse.filter(|_| takes_sparse)),
    }
}

/// Trains on a minibatch in which the `chosen` features have one size, and the rest another.
fn gradients(
    probe: &mut Probe,
    schema: &Schema,
    chosen: &Unshared,
    (size, size_of_rest): (f32, f32),
    weights: Weights,
) -> Result<Gradients> {
    let size_if = |is_chosen| if is_chosen { size } else { size_of_rest };
    let dense = |feature: &DenseFeature| size_if(chosen.dense.contains(&feature.name));
    let sample = probe.make_up((schema, RECORDS), dense, true)?;
    let mut rng = Rng::new(0, Purpose::Weights, &[]);
    // A layer that starts as zeros would keep every gradient from the layers before it.
    let open = |tensor: &TensorSpec, values: &mut [f32]| {
        let is_drawn = weights == Weights::Random || values.iter().all(|&value| value == 0.0);
        if tensor.shape.len() > 1 && is_drawn {
            randomize(tensor, values, 1.0, &mut rng);
        }
    };
    probe.load(&sample, open, |id| {
        let feature = sparse_feature_of(id).and_then(|at| schema.sparse.get(at));
        0.2 * size_if(feature.is_some_and(|feature| chosen.sparse.contains(&feature.name)))
    })?;
    let gradients = probe.train(&sample)?.dense.into_iter().zip(&probe.spec().tensors);
    let trained =
        gradients.map(|(gradient, tensor)| gradient.filter(|_| tensor.optimizer.is_some()));
    Ok(trained.map(|gradient| gradient.map_or_else(Vec::new, |values| values.to_vec())).collect())
}

/// Cuts a tensor's gradients into one slice for each index along `axis`, and leaves out those of
/// nothing but zeros.
fn slices<'a>(shape: &[usize], axis: usize, gradients: impl Iterator<Item = &'a [f32]>) -> Slices {
    let (size, run) = (shape[axis], shape[axis + 1..].iter().product());
    let mut slices = vec![Vec::new(); size];
    for (number, values) in gradients.flat_map(|gradient| gradient.chunks(run)).enumerate() {
        slices[number % size].extend_from_slice(values);
    }
    let used = |(_, slice): &(usize, Vec<f32>)| slice.iter().any(|&value| value != 0.0);
    slices.into_iter().enumerate().filter(used).collect()
}

/// Whether the slice at `index` is used, and another one equals it.
fn has_twin(slices: &Slices, index: usize) -> bool {
    let Some(own) = slices.get(&index) else { return false };
    let slack = ROUNDING * own.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    let is_equal = |other: &[f32]| own.iter().zip(other).all(|(a, b)| (a - b).abs() <= slack);
    slices.iter().any(|(&at, other)| at != index && is_equal(other))
}
