//! For a warm start with other features: finds the weights that belong to those which changed.
//!
//! A weight that multiplies a feature has a gradient of exactly zero when that feature is zero. So
//! one minibatch is run with the changed features at zero, and again with them just above it. A
//! difference so slight leaves every other unit as active or as dead as it was.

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
    let mut used_at = |size: f32| -> Result<Vec<_>> {
        let size_if = |is_changed| if is_changed { size } else { 1.0 };
        let dense = |feature: &DenseFeature| size_if(changed.dense.contains(&feature.name));
        let sample = probe.make_up((schema, RECORDS), dense, true)?;
        let mut rng = Rng::new(0, Purpose::Weights, &[]);
        // A layer that starts as zeros would keep every gradient from the layers before it.
        let open = |tensor: &TensorSpec, values: &mut [f32]| {
            if tensor.shape.len() > 1 && values.iter().all(|&value| value == 0.0) {
                randomize(tensor, values, 1.0, &mut rng);
            }
        };
        probe.load(&sample, open, |id| {
            let feature = sparse_feature_of(id).and_then(|at| schema.sparse.get(at));
            0.2 * size_if(feature.is_some_and(|feature| changed.sparse.contains(&feature.name)))
        })?;
        let gradients = tensors.iter().zip(probe.train(&sample)?.dense);
        let used = gradients.map(|(tensor, gradient)| {
            Some(used(&tensor.shape, &gradient.filter(|_| tensor.optimizer.is_some())?))
        });
        Ok(used.collect())
    };
    let passes = used_at(0.0)?.into_iter().zip(used_at(FAINT)?);
    let found = tensors.iter().zip(passes).filter_map(|(tensor, (silent, faint))| {
        let axes = silent?.into_iter().zip(faint?).map(|(silent, faint)| {
            let idle = (0..silent.len()).filter(|&at| !silent[at]);
            AxisPlaces {
                certain: idle.clone().filter(|&at| faint[at]).collect(),
                possible: idle.collect(),
            }
        });
        Some((tensor.name.clone(), axes.collect()))
    });
    Ok(found.collect())
}

/// For each index of each axis, whether any of the gradient's values there is not zero.
fn used(shape: &[usize], gradient: &[f32]) -> Vec<Vec<bool>> {
    let mut used = Vec::from_iter(shape.iter().map(|&size| vec![false; size]));
    for (mut place, _) in gradient.iter().enumerate().filter(|(_, value)| **value != 0.0) {
        for axis in used.iter_mut().rev() {
            let size = axis.len();
            axis[place % size] = true;
            place /= size;
        }
    }
    used
}
