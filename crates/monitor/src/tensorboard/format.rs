//! TensorBoard's event files: TFRecords of `tensorflow.Event`, with the few fields that scalars and
//! hyper-parameters need.

use gradhive_storage::{MetricsLine, time_now};
use prost::Message;

#[derive(Clone, PartialEq, Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Clone, PartialEq, Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Clone, PartialEq, Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "9")]
    metadata: Option<Metadata>,
}

#[derive(Clone, PartialEq, Message)]
struct Metadata {
    #[prost(message, optional, tag = "1")]
    plugin_data: Option<PluginData>,
}

#[derive(Clone, PartialEq, Message)]
struct PluginData {
    #[prost(string, tag = "1")]
    plugin_name: String,
    #[prost(bytes = "vec", tag = "2")]
    content: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

fn append(event: &Event, out: &mut Vec<u8>) {
    let body = event.encode_to_vec();
    for part in [&(body.len() as u64).to_le_bytes()[..], &body] {
        let masked = crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8);
        out.extend(part);
        out.extend(masked.to_le_bytes());
    }
}

/// A whole file. Its start tells a TensorBoard that has read earlier ones to drop them.
pub(super) fn file(hparams: &[u8], lines: &[MetricsLine]) -> Vec<u8> {
    const START: SessionLog = SessionLog { status: 1 };
    let (mut out, blank) = (Vec::new(), Event { wall_time: time_now(), ..Default::default() });
    append(&Event { file_version: Some("brain.Event:2".into()), ..blank.clone() }, &mut out);
    // TensorBoard takes the first start that it reads for that of the run, and drops nothing.
    for _ in 0..2 {
        append(&Event { session_log: Some(START), ..blank.clone() }, &mut out);
    }
    let plugin_data = Some(PluginData { plugin_name: "hparams".into(), content: hparams.to_vec() });
    let (tag, metadata) = ("_hparams_/session_start_info".into(), Some(Metadata { plugin_data }));
    let values = vec![Value { tag, metadata, simple_value: None }];
    append(&Event { summary: Some(Summary { values }), ..blank }, &mut out);
    lines.iter().for_each(|line| add(line, &mut out));
    out
}

/// Appends the scalars of one line.
pub(super) fn add(line: &MetricsLine, out: &mut Vec<u8>) {
    let (time, step, scalars): (_, _, Vec<(String, f64)>) = match line {
        MetricsLine::Train(line) => {
            let own = [
                ("loss", Some(line.loss)),
                ("learning_rate", line.learning_rate),
                ("samples_per_s", line.recent_samples_per_s.or(line.samples_per_s)),
                ("staleness", line.staleness),
                ("lag_records", line.lag_records.map(|lag| lag as f64)),
                ("lag_files", line.lag_files.map(|lag| lag as f64)),
            ];
            let own =
                own.into_iter().filter_map(|(name, value)| Some((format!("train/{name}"), value?)));
            let tables = line
                .table_rows
                .iter()
                .map(|(name, &rows)| (format!("table_rows/{name}"), rows as f64));
            (line.time, line.model_version, own.chain(tables).collect())
        }
        MetricsLine::Evaluation { time, model_version, metrics, .. } => {
            let all = metrics.iter().map(|(name, &value)| (format!("validation/{name}"), value));
            (*time, *model_version, all.collect())
        }
    };
    let scalar = |(tag, value): (String, f64)| Value {
        tag,
        simple_value: Some(value as f32),
        metadata: None,
    };
    let summary = Some(Summary { values: scalars.into_iter().map(scalar).collect() });
    append(
        &Event { wall_time: time.unwrap_or_else(time_now), step, summary, ..Default::default() },
        out,
    );
}
