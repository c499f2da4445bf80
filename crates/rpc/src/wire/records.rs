//! A stream's minibatches.

use bytemuck::Pod;
use bytes::Bytes;
use gradhive_model::Ids;
use gradhive_model::values::Columns;
use tonic::Status;

use super::{Wire, required};
use crate::proto;

fn packed<T: Pod>(numbers: &[T]) -> Bytes {
    Bytes::copy_from_slice(bytemuck::cast_slice(numbers))
}

fn unpacked<T: Pod>(bytes: &[u8]) -> Result<Vec<T>, Status> {
    let is_whole = bytes.len().is_multiple_of(size_of::<T>());
    required(is_whole.then(|| bytemuck::pod_collect_to_vec(bytes)), "list of numbers")
}

impl Wire<proto::records::Ids> for Ids {
    fn to_wire(&self) -> proto::records::Ids {
        let (values, ends, weights) = self.parts();
        proto::records::Ids { values: packed(values), ends: packed(ends), weights: packed(weights) }
    }

    fn from_wire(own: proto::records::Ids) -> Result<Self, Status> {
        let ids =
            Self::from_parts(unpacked(&own.values)?, unpacked(&own.ends)?, unpacked(&own.weights)?);
        required(ids, "lists of ids")
    }
}

impl Wire<proto::Records> for Columns {
    fn to_wire(&self) -> proto::Records {
        proto::Records {
            dense: packed(&self.dense),
            sparse: self.sparse.to_wire(),
            labels: self.labels.iter().map(|values| packed(values)).collect(),
            weights: packed(&self.weights),
            groups: packed(&self.groups),
        }
    }

    fn from_wire(own: proto::Records) -> Result<Self, Status> {
        required(own.labels.first(), "label")?;
        Ok(Self {
            dense: unpacked(&own.dense)?,
            sparse: Wire::from_wire(own.sparse)?,
            labels: own.labels.iter().map(|bytes| unpacked(bytes)).collect::<Result<_, _>>()?,
            weights: unpacked(&own.weights)?,
            groups: unpacked(&own.groups)?,
        })
    }
}
