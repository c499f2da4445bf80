//! The client's properties: gradhive's own, and those of `--kafka-config`.

use std::path::Path;

use gradhive_core::settings::{Settings, TopicUrl};
use gradhive_core::{Error, Result, printable, quoted};
use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;

/// Training each record once depends on these.
const FIXED: [(&str, &str); 5] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "error"),
    ("enable.partition.eof", "true"),
    ("allow.auto.create.topics", "false"),
];

const DEFAULTS: [(&str, &str); 7] = [
    ("client.id", "gradhive"),
    ("check.crcs", "true"),
    // Each partition has a queue of its own, so each must be small, and be refilled at once.
    ("queued.max.messages.kbytes", "8192"),
    ("queued.min.messages", "20000"),
    ("fetch.queue.backoff.ms", "10"),
    ("fetch.wait.max.ms", "100"),
    ("reconnect.backoff.max.ms", "1000"),
];

/// A consumer's properties that have no dot in their names.
const PLAIN_KEYS: [&str; 2] = ["debug", "log_level"];

pub(super) fn client_config(url: TopicUrl, settings: &Settings) -> Result<ClientConfig> {
    let folder = settings.job_dir.as_deref().and_then(Path::file_name).unwrap_or_default();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", url.broker);
    config.set("group.id", format!("gradhive-{}", folder.to_string_lossy()));
    DEFAULTS.into_iter().chain(FIXED).for_each(|(key, value)| _ = config.set(key, value));
    if let Some(path) = &settings.kafka_config {
        let unreadable = |error| {
            Error::input(format!("can't read {}: {error}; check --kafka-config", path.display()))
        };
        let bytes = gradhive_storage::store::read(path).map_err(unreadable)?;
        add_properties(&mut config, &String::from_utf8_lossy(&bytes))
            .map_err(|(line, why)| Error::input(format!("{}:{line}: {why}", path.display())))?;
    }
    Ok(config)
}

/// An error has its line's number, and never a value, which may be a password.
fn add_properties(config: &mut ClientConfig, text: &str) -> Result<(), (usize, String)> {
    for (line, number) in text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with(['#', '!']) {
            continue;
        }
        // In `sasl.password: abc==`, what comes before the first `=` must not be shown as a key.
        let is_key =
            |key: &str| key.trim().chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
        let pair = line.split_once('=').filter(|(key, _)| {
            key.contains('.') && is_key(key) || PLAIN_KEYS.contains(&key.trim())
        });
        let (key, value) =
            pair.ok_or((number, "write it as KEY=VALUE, with a key of librdkafka's".to_owned()))?;
        let (key, value) = (key.trim().to_ascii_lowercase(), value.trim());
        if FIXED.iter().any(|&(own, fixed)| own == key && fixed != value) {
            let why = "since it trains on each record once; remove the line, and see --start-from";
            return Err((number, format!("gradhive sets {} itself, {why}", quoted(&key))));
        }
        if let Err(error) = ClientConfig::new().set(&key, value).create_native_config() {
            let why = match error {
                KafkaError::ClientConfig(_, why, ..) if !value.is_empty() => {
                    why.replace(&format!("\"{value}\""), "that")
                }
                _ => "it has no sound value".to_owned(),
            };
            return Err((
                number,
                format!("{}: {}; see librdkafka's properties", quoted(&key), printable(&why)),
            ));
        }
        config.set(key, value);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_type_it_and_an_error_shows_no_value() {
        let mut config = ClientConfig::new();
        let text = "\u{feff}# TLS\r\n\r\n Security.Protocol = SASL_SSL\r\nsasl.password=a=b#c\r\n";
        add_properties(&mut config, text).unwrap();
        assert_eq!(config.get("security.protocol"), Some("SASL_SSL"));
        assert_eq!(config.get("sasl.password"), Some("a=b#c"));
        for (line, expected) in [
            ("sasl.pasword=hunter2", "No such configuration property"),
            ("security.protocol=hunter2", "Invalid value"),
            ("hunter2", "KEY=VALUE"),
            ("hunter2==", "KEY=VALUE"),
            ("sasl.password: hunter2==", "KEY=VALUE"),
            ("sasl.password hunter2==", "KEY=VALUE"),
            ("auto.offset.reset=hunter2", "--start-from"),
        ] {
            let (number, why) = add_properties(&mut config, &format!("\n{line}")).unwrap_err();
            assert!(number == 2 && why.contains(expected) && !why.contains("hunter2"), "{why}");
        }
    }
}
