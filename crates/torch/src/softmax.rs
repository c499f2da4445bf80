//! The losses of retrieval models: a softmax over a sample of the items.

use gradhive_model::softmax::Softmax;
use tch::{Device, Kind, Tensor};

use crate::{Batch, Loss, Result};

/// So low a score has no share in a softmax, and unlike minus infinity it gives no NaN.
const MASKED: f64 = -1e30;

impl Loss {
    /// A softmax in which each record's item competes with the other items of its minibatch.
    ///
    /// `users` and `items` are `[records, width]`, and a score is the dot product of two of their vectors.
    /// The scores are corrected for how often each item comes in the training data, and no item competes with
    /// a copy of itself. Only positive records count, each by its sample weight.
    ///
    /// A model of histories may give a pair of vectors for each item of each history instead: the user's after
    /// that item, and that of the next item.
    pub fn in_batch_softmax(users: &Tensor, items: &Tensor, batch: &Batch) -> Result<Self> {
        let softmax = Softmax::in_batch(batch, count_pairs(users, items)?)?;
        of_softmax(&softmax, (users, items), None)
    }

    /// As [`Self::in_batch_softmax`], but against the items of [`Batch::sample_negatives`]. `negatives` has
    /// a vector for each row of [`Context::negatives`](crate::Context::negatives).
    pub fn sampled_softmax(
        users: &Tensor,
        items: &Tensor,
        negatives: &Tensor,
        batch: &Batch,
    ) -> Result<Self> {
        let softmax =
            Softmax::sampled(batch, count_pairs(users, items)?, negatives.size2()?.0 as usize)?;
        of_softmax(&softmax, (users, items), Some(negatives))
    }
}

fn count_pairs(users: &Tensor, items: &Tensor) -> Result<usize> {
    match (users.size(), items.size()) {
        (own, other) if own == other && own.len() == 2 => Ok(own[0] as usize),
        (own, other) => Err(format!(
            "the users have shape {own:?} and the items {other:?}; give [records, width] for both"
        )
        .into()),
    }
}

/// The weights, offsets, hits and sources of a `softmax` that has one more column, for each target's own
/// score. They cross to a GPU in one copy, as doubles, which hold all of them exactly.
fn sent(softmax: &Softmax, device: Device) -> [Tensor; 4] {
    let Softmax { weights, offsets, hits, sources } = softmax;
    let columns = offsets.len() + 1;
    let floats = weights.iter().chain(offsets).chain(&[0.0]).map(|&own| f64::from(own));
    let places = hits.iter().map(|&(target, column)| target * columns + column);
    let indices = places.chain(sources.iter().copied()).map(|own| own as f64);
    let all = Tensor::from_slice(&Vec::from_iter(floats.chain(indices)));
    let lengths = [weights.len(), columns, hits.len(), sources.len()].map(|len| len as i64);
    let parts = all.to_device_(device, Kind::Double, true, false).split_with_sizes(lengths, 0);
    std::array::from_fn(|part| {
        parts[part].to_kind(if part < 2 { Kind::Float } else { Kind::Int64 })
    })
}

/// The gradient is worked out here, since autograd would pass over all the scores several times more.
fn of_softmax(
    softmax: &Softmax,
    (users, items): (&Tensor, &Tensor),
    negatives: Option<&Tensor>,
) -> Result<Loss> {
    let (device, total) = (users.device(), softmax.total_weight());
    let [weights, offsets, hits, sources] = sent(softmax, device);
    let sampled = match negatives {
        Some(negatives) => negatives.shallow_clone(),
        None => Tensor::f_embedding(items, &sources, -1, false, false)?,
    };
    let [users, items, sampled] = [users, items, &sampled].map(|own| own.to_kind(Kind::Float));
    let own_scores = (&users * items).sum_dim_intlist(1, false, Kind::Float);
    let shares = weights / if total > 0.0 { total } else { 1.0 };
    let no_gradients = tch::no_grad_guard();

    // The last column is for each target's own score.
    let last = softmax.offsets.len() as i64;
    let padded = sampled.f_constant_pad_nd([0, 0, 0, 1])?;
    let scores = offsets.f_addmm(&users, &padded.tr())?;
    let _ = scores.view(-1).f_index_fill_(0, &hits, MASKED)?;
    scores.select(1, last).f_copy_(&own_scores)?;
    let chances = scores.f_softmax(1, Kind::Float)?;
    let own_chances = chances.select(1, last);
    // The chance of a target with a very low score rounds to zero, and its loss is then capped.
    let value =
        -(own_chances.clamp_min(f64::from(f32::MIN_POSITIVE)).log() * &shares).sum(Kind::Float);
    if !own_scores.requires_grad() && !sampled.requires_grad() {
        return Ok(Loss::new(value, total));
    }

    let of_users = chances.matmul(&padded) * shares.unsqueeze(1);
    let of_sampled = chances.tr().matmul(&(&users * shares.unsqueeze(1))).narrow(0, 0, last);
    let of_own_scores = (own_chances - 1.0) * shares;
    drop(no_gradients);
    let pairs = [(users, of_users), (sampled, of_sampled), (own_scores, of_own_scores)];
    let slopes: Tensor =
        pairs.into_iter().map(|(tensor, gradient)| (tensor * gradient).sum(Kind::Float)).sum();
    // The difference is zero, and has the loss's gradient.
    Ok(Loss::new(value + (&slopes - slopes.detach()), total))
}
