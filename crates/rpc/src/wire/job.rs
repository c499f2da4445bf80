//! Leases, steps and placements, and the stored records that a worker is handed.

use std::ops::Range;

use bytes::Bytes;
use gradhive_core::{
    Applied, Generation, Holder, Lease, LeaseId, PlacedShard, Placement, Role, ShardRange, StepSet,
    Task,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::Status;

use crate::proto::{self, lease, placement};

/// The contents of a `*_json` field.
pub fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("wire types have text keys and UTF-8 paths").into()
}

/// Parses a `*_json` field.
pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Status> {
    serde_json::from_slice(bytes)
        .map_err(|e| Status::invalid_argument(format!("bad JSON field: {e}")))
}

impl From<Lease> for proto::Lease {
    fn from(Lease { id, task }: Lease) -> Self {
        let task = match task {
            Task::Initialize => lease::Task::Initialize(lease::Initialize {}),
            Task::Train { lane, steps } => {
                lease::Task::Train(lease::Train { lane, start: steps.start, end: steps.end })
            }
            Task::Evaluate { version, epochs, minibatches: Range { start, end } } => {
                lease::Task::Evaluate(lease::Evaluate { version, epochs, start, end })
            }
            Task::Conclude { sums } => {
                let values = |bits: Vec<u64>| bits.into_iter().map(f64::from_bits).collect();
                let sums = sums.into_iter().map(|bits| proto::Numbers { values: values(bits) });
                lease::Task::Conclude(lease::Conclude { sums: sums.collect() })
            }
            Task::Compare { saved_json } => {
                lease::Task::Compare(lease::Compare { saved_json: saved_json.into() })
            }
        };
        Self { id: id.0, task: Some(task) }
    }
}

impl TryFrom<proto::Lease> for Lease {
    type Error = Status;

    fn try_from(wire: proto::Lease) -> Result<Self, Status> {
        let task = match wire.task.ok_or_else(|| Status::invalid_argument("a lease has no task"))? {
            lease::Task::Initialize(_) => Task::Initialize,
            lease::Task::Train(lease::Train { lane, start, end }) => {
                Task::Train { lane, steps: start..end }
            }
            lease::Task::Evaluate(lease::Evaluate { version, epochs, start, end }) => {
                Task::Evaluate { version, epochs, minibatches: start..end }
            }
            lease::Task::Conclude(lease::Conclude { sums }) => {
                let bits = |own: proto::Numbers| own.values.into_iter().map(f64::to_bits).collect();
                Task::Conclude { sums: sums.into_iter().map(bits).collect() }
            }
            lease::Task::Compare(lease::Compare { saved_json }) => {
                Task::Compare { saved_json: saved_json.into() }
            }
        };
        Ok(Self { id: LeaseId(wire.id), task })
    }
}

/// A set of steps as its runs.
pub fn steps_to_wire(steps: StepSet) -> Vec<proto::Range> {
    Vec::from(steps).into_iter().map(|(start, end)| proto::Range { start, end }).collect()
}

/// The reverse of [`steps_to_wire`].
pub fn steps_from_wire(runs: &[proto::Range]) -> StepSet {
    Vec::from_iter(runs.iter().map(|run| (run.start, run.end))).into()
}

impl From<Applied> for proto::Applied {
    fn from(Applied { steps, records, loss_sum, denominator_sum, late_sums }: Applied) -> Self {
        let (steps, (late_loss_sum, late_denominator_sum)) = (steps_to_wire(steps), late_sums);
        Self { steps, records, loss_sum, denominator_sum, late_loss_sum, late_denominator_sum }
    }
}

impl From<proto::Applied> for Applied {
    fn from(wire: proto::Applied) -> Self {
        Self {
            steps: steps_from_wire(&wire.steps),
            records: wire.records,
            loss_sum: wire.loss_sum,
            denominator_sum: wire.denominator_sum,
            late_sums: (wire.late_loss_sum, wire.late_denominator_sum),
        }
    }
}

impl From<&Placement> for proto::Placement {
    fn from(placement: &Placement) -> Self {
        let range = |own: &Range<usize>| {
            Some(proto::Range { start: own.start as u64, end: own.end as u64 })
        };
        let holder = |own: &Holder| placement::Holder {
            addr: own.addr.clone(),
            role: match own.role {
                Role::Server(id) => Some(placement::holder::Role::Server(id)),
                Role::Worker(id) => Some(placement::holder::Role::Worker(id)),
                Role::Master => None,
            },
        };
        let shard = |own: &PlacedShard| placement::Shard {
            dense: range(&own.range.dense),
            partitions: range(&own.range.partitions),
            copies: own.copies.iter().map(holder).collect(),
        };
        Self {
            generation: placement.generation.0,
            shards: placement.shards.iter().map(shard).collect(),
        }
    }
}

impl TryFrom<proto::Placement> for Placement {
    type Error = Status;

    fn try_from(wire: proto::Placement) -> Result<Self, Status> {
        let range = |own: Option<proto::Range>| {
            own.filter(|own| own.start <= own.end).map(|own| own.start as usize..own.end as usize)
        };
        let holder = |own: placement::Holder| {
            let role = match own.role? {
                placement::holder::Role::Server(id) => Role::Server(id),
                placement::holder::Role::Worker(id) => Role::Worker(id),
            };
            Some(Holder { role, addr: own.addr })
        };
        let shard = |own: placement::Shard| {
            let range = ShardRange { dense: range(own.dense)?, partitions: range(own.partitions)? };
            let copies: Vec<Holder> = own.copies.into_iter().map(holder).collect::<Option<_>>()?;
            (!copies.is_empty()).then_some(PlacedShard { range, copies })
        };
        let shards: Option<Vec<_>> = wire.shards.into_iter().map(shard).collect();
        let shards = shards.filter(|shards| !shards.is_empty());
        let shards =
            shards.ok_or_else(|| Status::invalid_argument("the placement is incomplete"))?;
        Ok(Self { generation: Generation(wire.generation), shards })
    }
}
