//! The sums that a worker reports of the records that it has scored.

use std::collections::BTreeMap;

use gradhive_model::metrics::{Auc, Bin, Head, IdCounts, LabelSums, MetricState, Ranked};
use tonic::Status;

use super::Wire;
use crate::proto::head_sums::{self, auc};
use crate::proto::metric_state::{IdCount, OwnValue};
use crate::{proto, wire_struct};

wire_struct!(MetricState as proto::MetricState {
    records, loss, loss_denominator, ids, first, others, own_sums, own_values, ranked_weight, gains,
});
wire_struct!(Head as proto::HeadSums {
    weight, correct, log_loss, squared_error, absolute_error, labels, auc, ranked, in_top,
    predicted, observed,
});
wire_struct!(LabelSums as head_sums::Labels { classes, powers });
wire_struct!(Auc as head_sums::Auc { bins, dropped_bits });

impl Wire<auc::Bin> for Bin {
    fn to_wire(&self) -> auc::Bin {
        let Self(key, [negative, positive]) = *self;
        auc::Bin { key, negative, positive }
    }

    fn from_wire(bin: auc::Bin) -> Result<Self, Status> {
        Ok(Self(bin.key, [bin.negative, bin.positive]))
    }
}

impl Wire<head_sums::Ranked> for Ranked {
    fn to_wire(&self) -> head_sums::Ranked {
        let Self(group, score, positive, weight) = *self;
        head_sums::Ranked { group, score, positive, weight }
    }

    fn from_wire(record: head_sums::Ranked) -> Result<Self, Status> {
        Ok(Self(record.group, record.score, record.positive, record.weight))
    }
}

impl Wire<head_sums::InTop> for (u32, f64) {
    fn to_wire(&self) -> head_sums::InTop {
        head_sums::InTop { k: self.0, weight: self.1 }
    }

    fn from_wire(top: head_sums::InTop) -> Result<Self, Status> {
        Ok((top.k, top.weight))
    }
}

impl Wire<BTreeMap<String, IdCount>> for IdCounts {
    fn to_wire(&self) -> BTreeMap<String, IdCount> {
        self.0
            .iter()
            .map(|(name, &(ids, unseen))| (name.clone(), IdCount { ids, unseen }))
            .collect()
    }

    fn from_wire(counts: BTreeMap<String, IdCount>) -> Result<Self, Status> {
        Ok(Self(counts.into_iter().map(|(name, own)| (name, (own.ids, own.unseen))).collect()))
    }
}

impl Wire<proto::Numbers> for Vec<f64> {
    fn to_wire(&self) -> proto::Numbers {
        proto::Numbers { values: self.clone() }
    }

    fn from_wire(numbers: proto::Numbers) -> Result<Self, Status> {
        Ok(numbers.values)
    }
}

impl Wire<OwnValue> for Option<f64> {
    fn to_wire(&self) -> OwnValue {
        OwnValue { value: *self }
    }

    fn from_wire(own: OwnValue) -> Result<Self, Status> {
        Ok(own.value)
    }
}
