//! A job's hyper-parameters, as TensorBoard's HParams tab reads them.

use std::collections::BTreeMap;

use gradhive_core::settings::Settings;
use prost::Message;
use serde_json::Value as Json;

/// These are listed for every job. Other settings are listed where they differ from their defaults.
const ALWAYS: [&str; 4] = ["model_def", "minibatch_size", "num_epochs", "seed"];

/// TensorBoard's `HParamsPluginData`.
#[derive(Clone, PartialEq, Message)]
struct PluginData {
    #[prost(message, optional, tag = "3")]
    session_start_info: Option<SessionStart>,
}

#[derive(Clone, PartialEq, Message)]
struct SessionStart {
    #[prost(btree_map = "string, message", tag = "1")]
    hparams: BTreeMap<String, Value>,
}

/// `google.protobuf.Value`, of which one field is set.
#[derive(Clone, PartialEq, Message)]
struct Value {
    #[prost(double, optional, tag = "2")]
    number: Option<f64>,
    #[prost(string, optional, tag = "3")]
    text: Option<String>,
    #[prost(bool, optional, tag = "4")]
    truth: Option<bool>,
}

/// The settings that decide what the job learns, encoded.
pub(super) fn of(settings: &Settings) -> Vec<u8> {
    let (defaults, mut hparams) = (Settings::default().essentials(), BTreeMap::new());
    for (key, value) in settings.essentials() {
        if ALWAYS.contains(&key.as_str()) || defaults.get(&key) != Some(&value) {
            flatten(key, value, &mut hparams);
        }
    }
    PluginData { session_start_info: Some(SessionStart { hparams }) }.encode_to_vec()
}

/// A table of keys gives a name for each, as in `model_params.dim`.
fn flatten(name: String, value: Json, out: &mut BTreeMap<String, Value>) {
    let own = match value {
        Json::Null => return,
        Json::Object(table) => {
            return table
                .into_iter()
                .for_each(|(key, own)| flatten(format!("{name}.{key}"), own, out));
        }
        Json::Number(number) => Value { number: number.as_f64(), ..Value::default() },
        Json::Bool(truth) => Value { truth: Some(truth), ..Value::default() },
        Json::String(text) => Value { text: Some(text), ..Value::default() },
        list @ Json::Array(_) => Value { text: Some(list.to_string()), ..Value::default() },
    };
    out.insert(name, own);
}
