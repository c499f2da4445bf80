//! For a warm start with other features: finds the weights that belong to those which changed.
//!
//! A weight that multiplies a feature has a gradient of exactly zero when that feature is zero. So
//! one minibatch is run with the changed features at zero, and again with them just above it. A
//! difference so slight leaves every other unit as active or as dead as it was.
//!
//! A sigmoid or a LayerNorm turns zero into something else, but it treats all zeros alike. Behind
//! one, the weights of features that are zero have equal gradients. So a weight also belongs to a
//! changed feature if it is the twin of a kept feature's weight, except while that feature varies.

use std::collections::{BTreeMap, BTreeSet};
use std::slice::from_ref;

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

/// One minibatch, in which some `chosen` features are within ± one size and the rest within another.
#[derive(Clone, Copy)]
struct Pass<'a> {
    chosen: &'a Unshared,
    size_of_chosen: f32,
    size_of_rest: f32,
    /// Whether the linear layers get random weights and biases in place of their first ones.
    is_redrawn: bool,
    has_dropout: bool,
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
    let mut probe = Probe::new(engine);
    let mut run = |pass| gradients(&mut probe, schema, pass);
    let pass = Pass {
        chosen: changed,
        size_of_chosen: 0.0,
        size_of_rest: 1.0,
        is_redrawn: false,
        has_dropout: true,
    };
    let (silent, faint) = (run(pass)?, run(Pass { size_of_chosen: FAINT, ..pass })?);
    // While the changed features are zero another has to vary, or a LayerNorm would give only zeros.
    let kept = first_kept(schema, changed);
    // Twins must be equal under two sets of weights, since single numbers may be equal by chance.
    let mut vary_only = |chosen| -> Result<_> {
        // Dropout would part all twins.
        let pass =
            Pass { chosen, size_of_chosen: 1.0, size_of_rest: 0.0, has_dropout: false, ..pass };
        Ok([run(pass)?, run(Pass { is_redrawn: true, ..pass })?])
    };
    let (changed_vary, kept_vary) = (vary_only(changed)?, vary_only(&kept)?);

    let trained = tensors.iter().enumerate().filter(|&(at, _)| !silent[at].is_empty());
    let found = trained.map(|(at, tensor)| {
        let axes = (0..tensor.shape.len()).map(|axis| {
            let slices_of = |passes: &[Gradients]| {
                slices(&tensor.shape, axis, passes.iter().map(|pass| &pass[at][..]))
            };
            let [silent, faint] = [&silent, &faint].map(|pass| slices_of(from_ref(pass)));
            let idle = (0..tensor.shape[axis]).filter(|index| !silent.contains_key(index));
            let mut certain = BTreeSet::from_iter(idle.clone().filter(|at| faint.contains_key(at)));
            // Units that are always active may have twins in a bias, which reads no feature.
            if tensor.shape.len() > 1 {
                certain.extend(parted_twins(&slices_of(&kept_vary), &slices_of(&changed_vary)));
            }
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

fn gradients(probe: &mut Probe, schema: &Schema, pass: Pass) -> Result<Gradients> {
    let chosen = pass.chosen;
    let size_if = |is_chosen| if is_chosen { pass.size_of_chosen } else { pass.size_of_rest };
    let dense = |feature: &DenseFeature| size_if(chosen.dense.contains(&feature.name));
    let sample = probe.make_up((schema, RECORDS), dense, true)?;
    let layer_of = |name: &str| name.rsplit_once('.').map_or("", |(layer, _)| layer).to_owned();
    let matrices = probe.spec().tensors.iter().filter(|tensor| tensor.shape.len() > 1);
    let linear_layers = BTreeSet::from_iter(matrices.map(|tensor| layer_of(&tensor.name)));
    let mut rng = Rng::new(0, Purpose::Weights, &[]);
    let open = |tensor: &TensorSpec, values: &mut [f32]| {
        // A layer that starts as zeros would keep every gradient from the layers before it.
        let is_shut = tensor.shape.len() > 1 && values.iter().all(|&value| value == 0.0);
        // With equal biases, the hidden units behind features that are zero would be twins too.
        if is_shut || (pass.is_redrawn && linear_layers.contains(&layer_of(&tensor.name))) {
            randomize(tensor, values, 1.0, &mut rng);
        }
    };
    probe.load(&sample, open, |id| {
        let feature = sparse_feature_of(id).and_then(|at| schema.sparse.get(at));
        0.2 * size_if(feature.is_some_and(|feature| chosen.sparse.contains(&feature.name)))
    })?;
    let train = if pass.has_dropout { Probe::train } else { Probe::train_without_dropout };
    let gradients = train(probe, &sample)?.dense.into_iter().zip(&probe.spec().tensors);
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

/// The indices that have no twin `after`, but `before` were twins of one that still has some.
fn parted_twins(before: &Slices, after: &Slices) -> Vec<usize> {
    let (alone, with_twins): (Vec<_>, Vec<_>) =
        equal_groups(after).into_iter().partition(|group| group.len() == 1);
    let [alone, with_twins] =
        [alone, with_twins].map(|groups| BTreeSet::from_iter(groups.concat()));
    let groups = equal_groups(before).into_iter();
    let with_kept = groups.filter(|group| group.iter().any(|index| with_twins.contains(index)));
    with_kept.flatten().filter(|index| alone.contains(index)).collect()
}

/// Groups the indices whose slices are equal. Sorting by size puts those side by side.
fn equal_groups(slices: &Slices) -> Vec<Vec<usize>> {
    let size = |slice: &[f32]| slice.iter().map(|&value| f64::from(value.abs())).sum::<f64>();
    let mut sorted = Vec::from_iter(slices.iter().map(|(&at, slice)| (size(slice), at, slice)));
    sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
    let groups = sorted.chunk_by(|(_, _, one), (_, _, next)| {
        let slack = ROUNDING * one.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
        one.iter().zip(*next).all(|(a, b)| (a - b).abs() <= slack)
    });
    groups.map(|group| group.iter().map(|&(_, at, _)| at).collect()).collect()
}
