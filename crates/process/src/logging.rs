//! A process's log and what it says on standard error, as text or as JSON.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use gradhive_core::sanitize;
use gradhive_core::settings::{LogFormat, LogLevel};
use serde::{Deserialize, Serialize};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;

use crate::log_queue::LogQueue;

/// The `tracing` target of what a job tells its user.
pub const EVENT_TARGET: &str = "event";

/// Of the process, as its subscriber and its standard error are.
static IS_JSON: AtomicBool = AtomicBool::new(false);

/// A line of `--log-format json`, without the fields that only some have.
#[derive(Debug, Serialize, Deserialize)]
pub struct JsonLine {
    /// RFC 3339, in UTC.
    pub timestamp: String,
    /// In capitals.
    pub level: String,
    /// Plain words.
    #[serde(default)]
    pub message: String,
    /// Whether it is meant for the person running the job, whatever the `--log-level`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub event: bool,
}

impl JsonLine {
    /// `None` for any other text.
    pub fn parse(line: &str) -> Option<Self> {
        serde_json::from_str(line).ok()
    }
}

/// Chooses the format of all that this process logs or says from now on.
pub fn set_log_format(format: LogFormat) {
    IS_JSON.store(format == LogFormat::Json, Relaxed);
}

/// Whether that is JSON.
pub fn logs_json() -> bool {
    IS_JSON.load(Relaxed)
}

/// Tells the user `text` on standard error. It may begin with `warning: ` or `error: `.
pub fn say(text: &str) {
    // Not `eprintln!`, which panics if the reader has gone.
    let _ = std::io::stderr().write_all(line_for(text).as_bytes());
}

/// The same, for a caller that must not wait for a slow reader. [`crate::flush_log`] does.
pub fn say_without_waiting(text: &str) {
    static QUEUE: LazyLock<LogQueue> = LazyLock::new(|| LogQueue::new(std::io::stderr()));
    let _ = QUEUE.clone().write_all(line_for(text).as_bytes());
}

fn line_for(text: &str) -> String {
    let line = if logs_json() {
        let level = match text.split_once(": ") {
            Some(("error", _)) => Level::ERROR,
            Some(("warning", _)) => Level::WARN,
            _ => Level::INFO,
        };
        let line = JsonLine {
            timestamp: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            level: level.to_string(),
            message: sanitize(text),
            event: level != Level::ERROR,
        };
        serde_json::to_string(&line).expect("it is plain text")
    } else {
        sanitize(text)
    };
    line + "\n"
}

/// Sends `tracing` to `file`, or else to standard error. In a pod, it goes to both.
pub fn start_logging(level: LogLevel, file: Option<File>) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    };
    let libraries = [
        "axum",
        "h2",
        "hyper",
        "kube",
        "tungstenite",
        "object_store",
        "reqwest",
        "rustls",
        "tonic",
        "tower",
    ]
    .map(|name| (name, level.min(Level::INFO)));
    // The AWS libraries tell of each step in finding keys, and of the keys' ids.
    let filter = Targets::new()
        .with_default(level)
        .with_targets(libraries)
        .with_target("aws", level.min(Level::WARN));
    let layer = |writer, filter| {
        let layer = tracing_subscriber::fmt::layer()
            .with_ansi(false)
            .with_target(false)
            .with_writer(writer);
        if logs_json() {
            let flat =
                layer.json().flatten_event(true).with_current_span(false).with_span_list(false);
            flat.with_filter(filter).boxed()
        } else {
            layer.with_filter(filter).boxed()
        }
    };
    // A pod's master prints its events itself, at any level.
    let copy = (file.is_some() && crate::pod::OwnPod::find().is_some()).then(|| {
        layer(
            BoxMakeWriter::new(std::io::stderr),
            filter.clone().with_target(EVENT_TARGET, LevelFilter::OFF),
        )
    });
    let writer = match file.map(LogQueue::new) {
        Some(queue) => BoxMakeWriter::new(move || queue.clone()),
        None => BoxMakeWriter::new(std::io::stderr),
    };
    let layers = Vec::from_iter([layer(writer, filter)].into_iter().chain(copy));
    // A plugin may have set up a subscriber of its own.
    let _ = tracing_subscriber::registry().with(layers).try_init();
}
