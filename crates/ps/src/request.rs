//! A worker's exchange, checked in full before any of it takes effect.

use bytes::Bytes;
use gradhive_core::settings::Precision;
use gradhive_model::Table;
use gradhive_model::floats::{all_finite, all_finite_unaligned};
use gradhive_model::metrics::LossValue;
use gradhive_model::partition::are_in_order;
use gradhive_model::spec::ShardConfig;
use gradhive_rpc::proto::exchange_request;
pub use gradhive_rpc::proto::exchange_request::Confirmation;

use crate::received::Received;
use crate::refusal::{Refusal, require};

/// One minibatch's gradients for this server.
#[derive(Debug)]
pub struct Push {
    pub(crate) step: u64,
    pub(crate) lane: u32,
    pub(crate) base_version: u64,
    pub(crate) loss: LossValue,
    pub(crate) records: u64,
    pub(crate) absent: Vec<u32>,
    /// For each table.
    pub(crate) rows: Vec<u32>,
    pub(crate) ids: Vec<u64>,
    pub(crate) dense: Vec<f32>,
    /// For each table, float32 at any address.
    pub(crate) gradients: Vec<Bytes>,
}

impl Push {
    /// This push's share of its step. Its *denominator* is the number of records that its loss is a
    /// mean over, and `total` is the sum of that over the step's lanes.
    pub(crate) fn weight(&self, total: f64) -> f32 {
        (self.loss.denominator / total) as f32
    }
}

/// What a worker wants to read.
#[derive(Debug)]
pub struct Pull {
    pub(crate) step: u64,
    pub(crate) dense: bool,
    pub(crate) evaluation: bool,
    pub(crate) precision: Precision,
    /// For each table.
    pub(crate) rows: Vec<u32>,
    pub(crate) ids: Vec<u64>,
}

/// The parts of one exchange.
#[derive(Debug)]
pub struct Exchange {
    /// Taken first.
    pub push: Option<Push>,
    /// Taken with the push.
    pub confirmations: Vec<Confirmation>,
    /// Answered last.
    pub pull: Option<Pull>,
}

impl Exchange {
    /// Checks everything that doesn't depend on the server's state.
    pub fn new(
        header: exchange_request::Header,
        mut received: Received,
        config: &ShardConfig,
    ) -> Result<Self, Refusal> {
        require(received.is_whole(), "the payload's size is not the header's")?;
        let confirmations = header.confirmations;
        require(confirmations.iter().all(|c| c.lane < config.plan.lanes), "no such lane")?;
        require(
            confirmations.is_empty() || config.sync_tolerance.is_some(),
            "this job has no lanes to confirm",
        )?;

        let pull =
            header.pull.map(|exchange_request::Pull { step, dense, evaluation, rows, bf16 }| {
                let precision = if bf16 { Precision::Bf16 } else { Precision::Float32 };
                let ids = std::mem::take(&mut received.pulled_ids);
                Pull { step, dense, evaluation, precision, rows, ids }
            });
        if let Some(pull) = &pull {
            check_ids(&pull.ids, &pull.rows, config)?;
        }
        let push = header.push.map(|push| check_push(push, received, config)).transpose()?;
        Ok(Self { push, confirmations, pull })
    }
}

fn check_push(
    push: exchange_request::Push,
    Received { pushed_ids: ids, dense, mut gradients, .. }: Received,
    config: &ShardConfig,
) -> Result<Push, Refusal> {
    let exchange_request::Push {
        step,
        lane,
        base_version,
        loss,
        denominator,
        records,
        absent,
        rows,
    } = push;
    require(lane < config.plan.lanes_in(step), "the step has no such lane")?;
    require(records <= config.plan.minibatch_size, "more records than a minibatch has")?;
    require(
        loss.is_finite() && denominator.is_finite() && denominator >= 0.0,
        "the loss is not finite",
    )?;
    let is_tensor = |&tensor: &u32| (tensor as usize) < config.spec.tensors.len();
    require(
        absent.is_sorted() && absent.iter().all(is_tensor),
        "absent tensors are unknown or out of order",
    )?;
    let split = |(&rows, table): (&u32, &Table)| gradients.split(rows as usize * table.width);
    let gradients: Vec<_> = rows.iter().zip(&config.spec.tables).map(split).collect();
    let is_finite = |bytes: &Bytes| all_finite_unaligned(bytes.as_chunks().0);
    require(all_finite(&dense) && gradients.iter().all(is_finite), "a gradient is not finite")?;
    check_ids(&ids, &rows, config)?;
    let loss = LossValue { mean: loss, denominator };
    Ok(Push { step, lane, base_version, loss, records, absent, rows, ids, dense, gradients })
}

fn check_ids(mut ids: &[u64], rows: &[u32], config: &ShardConfig) -> Result<(), Refusal> {
    let held = &config.range.partitions;
    for &count in rows.iter().filter(|&&count| count > 0) {
        let (table, rest) = ids.split_at(count as usize);
        require(are_in_order(table, held), "ids are another server's, or out of partition order")?;
        ids = rest;
    }
    Ok(())
}
