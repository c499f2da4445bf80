//! A job's records, as they are shown in its details.

use std::collections::BTreeMap;

use gradhive_model::metrics::{Baseline, Share, Skew};
use gradhive_storage::{Breakdown, Evaluation, Event, EventKind, Recovery};
use tonic::Status;

use super::Wire;
use crate::proto::history::{self, evaluations, training};
use crate::proto::{checkup, evaluation};
use crate::{proto, wire_enum, wire_struct};

wire_struct!(Evaluation as proto::Evaluation { model_version, records, metrics, skew, baselines });
wire_struct!(Skew as evaluation::Skew { unseen_ids, out_of_range });
wire_struct!(Share as evaluation::Share { share, expected, is_high });
wire_struct!(Baseline as evaluation::Baseline { metric, model, constant, is_beaten });
wire_struct!(Breakdown as checkup::Breakdown { read, pull, compute, push, wait });
wire_struct!(Recovery as proto::Recovery {
    role, id, cause, model_version, steps_redone, elapsed_s,
});
wire_struct!(Event as history::Event { elapsed_s, message, time, model_version, kind });
wire_enum!(EventKind as history::event::Kind { Evaluation, Lost, Scaling, Other });

impl Wire<training::Point> for (u64, f64, Option<f64>) {
    fn to_wire(&self) -> training::Point {
        let (step, loss, samples_per_s) = *self;
        training::Point { step, loss, samples_per_s }
    }

    fn from_wire(point: training::Point) -> Result<Self, Status> {
        Ok((point.step, point.loss, point.samples_per_s))
    }
}

impl Wire<evaluations::Point> for (u64, BTreeMap<String, f64>) {
    fn to_wire(&self) -> evaluations::Point {
        evaluations::Point { step: self.0, metrics: self.1.clone() }
    }

    fn from_wire(point: evaluations::Point) -> Result<Self, Status> {
        Ok((point.step, point.metrics))
    }
}
