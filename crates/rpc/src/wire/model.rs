//! A model's declaration, and what a server is loaded with.

use std::ops::Range;

use gradhive_core::settings::WirePrecision;
use gradhive_core::{
    Applied, Generation, Initializer, Optimizer, Placement, Plan, Schedule, ServerId, ShardRange,
};
use gradhive_model::Table;
use gradhive_model::metrics::Metric;
use gradhive_model::spec::{Bounds, FillRound, ModelSpec, ShardConfig, TensorSpec};
use gradhive_model::warm_start::{Axis, Reshaping};
use gradhive_storage::{Code, ShardFile, WrittenFile};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tonic::Status;

use super::{Wire, required};
use crate::proto::call::{Argument, argument};
use crate::{proto, wire_required, wire_struct};

wire_struct!(ModelSpec as proto::ModelSpec { tensors, tables, schedule, metrics, standard_units });
wire_struct!(TensorSpec as proto::TensorSpec { name, aliases, shape, optimizer });
wire_struct!(Bounds as proto::table::Bounds { min_count, max_age, max_rows });
wire_struct!(Plan as proto::Plan {
    records, minibatch_size, lanes, epochs, max_steps, evaluation_steps,
});
wire_struct!(ShardConfig as proto::ShardConfig {
    server, range, spec, plan, seed, sync_tolerance, staleness_modulation, start, prior_steps,
});
wire_struct!(FillRound as proto::FillRequest {
    from, to, attempt, round, is_last, config, loaded_in,
});
wire_struct!(ShardRange as proto::ShardRange { dense, partitions });
wire_struct!(Range<usize> as proto::Range { start, end });
wire_struct!(ShardFile as proto::ShardFile { name, bytes, index_offset, index_xxh3 });
wire_struct!(WrittenFile as proto::export_rows_response::File { bytes, xxh3 });
wire_struct!(Reshaping as proto::Reshaping { tensor, axes, new_weight });
wire_struct!(Axis as proto::reshaping::Axis { saved_size, size, dropped, added });
wire_struct!(Code as proto::Code { files, program });

impl Wire<proto::Table> for Table {
    fn to_wire(&self) -> proto::Table {
        proto::Table {
            name: self.name.clone(),
            width: self.width.to_wire(),
            features: self.features.clone(),
            initializer: self.initializer.to_wire(),
            optimizer: self.optimizer.to_wire(),
            bounds: self.bounds.to_wire(),
            frozen: self.is_frozen,
        }
    }

    fn from_wire(message: proto::Table) -> Result<Self, Status> {
        let mut table = Self::new(&message.name, Wire::from_wire(message.width)?, message.features);
        table.initializer = Wire::from_wire(message.initializer)?;
        table.optimizer = Wire::from_wire(message.optimizer)?;
        table.bounds = Wire::from_wire(message.bounds)?;
        table.is_frozen = message.frozen;
        Ok(table)
    }
}

impl Wire<String> for Metric {
    fn to_wire(&self) -> String {
        self.clone().into()
    }

    fn from_wire(name: String) -> Result<Self, Status> {
        name.try_into().map_err(|error| Status::invalid_argument(format!("{error}")))
    }
}

impl Wire<u32> for ServerId {
    fn to_wire(&self) -> u32 {
        self.0
    }

    fn from_wire(id: u32) -> Result<Self, Status> {
        Ok(Self(id))
    }
}

impl Wire<u64> for Generation {
    fn to_wire(&self) -> u64 {
        self.0
    }

    fn from_wire(number: u64) -> Result<Self, Status> {
        Ok(Self(number))
    }
}

impl Wire<proto::Placement> for Placement {
    fn to_wire(&self) -> proto::Placement {
        self.into()
    }

    fn from_wire(message: proto::Placement) -> Result<Self, Status> {
        message.try_into()
    }
}
wire_required!(Placement as proto::Placement);

impl Wire<Option<proto::Applied>> for Applied {
    fn to_wire(&self) -> Option<proto::Applied> {
        Some(self.clone().into())
    }

    fn from_wire(field: Option<proto::Applied>) -> Result<Self, Status> {
        Ok(required(field, "Applied")?.into())
    }
}

macro_rules! as_calls {
    ($($own:ty),*) => {$(
        impl Wire<proto::Call> for $own {
            fn to_wire(&self) -> proto::Call {
                to_call(self)
            }

            fn from_wire(call: proto::Call) -> Result<Self, Status> {
                from_call(call)
            }
        }
        wire_required!($own as proto::Call);
    )*};
}
as_calls!(Optimizer, Initializer, Schedule);
crate::wire_enum!(WirePrecision as proto::WirePrecision { Float32, Bf16, Int8 });

/// `own` serializes as a job file has it: a table of a `name` and its arguments.
fn to_call(own: &impl Serialize) -> proto::Call {
    let Ok(Value::Object(mut table)) = serde_json::to_value(own) else { return Default::default() };
    let name = table.remove("name").unwrap_or_default();
    proto::Call {
        name: name.as_str().unwrap_or_default().to_owned(),
        arguments: table.iter().map(|(key, value)| (key.clone(), to_argument(value))).collect(),
    }
}

/// It goes through the job file's parser, so that it gets the same checks.
fn from_call<T: DeserializeOwned>(call: proto::Call) -> Result<T, Status> {
    let arguments = call.arguments.into_iter().map(|(key, own)| (key, from_argument(own)));
    let table = arguments.chain([("name".to_owned(), call.name.into())]).collect();
    serde_json::from_value(Value::Object(table))
        .map_err(|error| Status::invalid_argument(error.to_string()))
}

fn to_argument(value: &Value) -> Argument {
    use argument::Value::{Flag, List, Number, Whole};
    let value = match value {
        Value::Bool(flag) => Some(Flag(*flag)),
        Value::Array(items) => {
            Some(List(argument::List { items: items.iter().map(to_argument).collect() }))
        }
        Value::Number(number) => number.as_u64().map(Whole).or(number.as_f64().map(Number)),
        Value::Null => None,
        Value::String(_) | Value::Object(_) => unreachable!("no call takes text or a table"),
    };
    Argument { value }
}

fn from_argument(argument: Argument) -> Value {
    use argument::Value::{Flag, List, Number, Whole};
    match argument.value {
        Some(Flag(flag)) => flag.into(),
        Some(Whole(whole)) => whole.into(),
        Some(Number(number)) => number.into(),
        Some(List(list)) => list.items.into_iter().map(from_argument).collect(),
        None => Value::Null,
    }
}
