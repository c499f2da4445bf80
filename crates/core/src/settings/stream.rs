//! The settings of a job that learns from a stream.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::check::refuse_if;
use super::{Export, Settings};
use crate::{Error, Result, quoted};

/// A topic, as `kafka://HOST:PORT/TOPIC` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicUrl<'a> {
    /// `HOST:PORT`.
    pub broker: &'a str,
    /// Its name.
    pub topic: &'a str,
}

impl<'a> TopicUrl<'a> {
    /// `None` if `path` is no such URL. Its parts may still be empty.
    pub fn of(path: &'a Path) -> Option<Self> {
        let (scheme, rest) = path.to_str()?.split_once("://")?;
        let (broker, topic) = rest.split_once('/').unwrap_or((rest, ""));
        let topic = topic.trim_end_matches('/');
        scheme.eq_ignore_ascii_case("kafka").then_some(Self { broker, topic })
    }

    fn check(self) -> Result<()> {
        // The URL isn't repeated here, since it may hold a password.
        refuse_if(
            self.broker.contains('@') || self.topic.contains(['@', '?']),
            "a kafka:// URL takes no user, password or option, since the job stores and shows it; \
             put them in a file, and name that in --kafka-config",
        )?;
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        refuse_if(
            self.broker.is_empty() || self.topic.is_empty() || !self.topic.chars().all(is_plain),
            "--training-data must name a topic as kafka://HOST:PORT/TOPIC, whose name has only \
             letters, digits, `.`, `_` and `-`",
        )
    }
}

impl fmt::Display for TopicUrl<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kafka://{}/{}", self.broker, self.topic)
    }
}

/// `--start-from`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "String")]
pub enum StartFrom {
    /// The oldest record that is still there.
    #[default]
    Earliest,
    /// Only what comes once the job has begun.
    Latest,
    /// The offsets of the job's consumer group.
    Committed,
    /// The first record of this time or later.
    Time(SystemTime),
}

impl FromStr for StartFrom {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let time = || {
            let whole = humantime::parse_rfc3339_weak(text);
            whole.or_else(|_| humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")))
        };
        match text.to_ascii_lowercase().as_str() {
            "earliest" => Ok(Self::Earliest),
            "latest" => Ok(Self::Latest),
            "committed" => Ok(Self::Committed),
            _ => time().map(Self::Time).map_err(|_| {
                Error::input(format!(
                    "{} is not earliest, latest, committed, or a time in UTC such as 2026-01-31T12:00:00Z",
                    quoted(text)
                ))
            }),
        }
    }
}

impl TryFrom<Value> for StartFrom {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        // A time that TOML has without quotes comes as an object with one field.
        let inner = value.as_object().and_then(|object| object.values().next()).unwrap_or(&value);
        inner.as_str().map_or_else(|| inner.to_string().parse(), str::parse)
    }
}

impl From<StartFrom> for String {
    fn from(start: StartFrom) -> Self {
        match start {
            StartFrom::Time(time) => humantime::format_rfc3339(time).to_string(),
            named => format!("{named:?}").to_lowercase(),
        }
    }
}

/// `--max-bad-records`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum BadRecordLimit {
    /// So many in all.
    Count(u32),
    /// So many in a hundred, in a stream.
    Percent(f64),
}

impl BadRecordLimit {
    /// For data that has an end, which can't have a share as its limit.
    pub fn count(self) -> u32 {
        if let Self::Count(count) = self { count } else { 0 }
    }
}

impl Default for BadRecordLimit {
    fn default() -> Self {
        Self::Count(0)
    }
}

impl FromStr for BadRecordLimit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let percent = text.strip_suffix('%').and_then(|number| number.trim().parse().ok());
        let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
        text.parse().ok().map(Self::Count).or(percent.map(Self::Percent)).ok_or_else(|| {
            Error::input(format!(
                "{} is neither a whole number nor, for a stream, a share such as 0.1%",
                quoted(text)
            ))
        })
    }
}

impl fmt::Display for BadRecordLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl TryFrom<Value> for BadRecordLimit {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl From<BadRecordLimit> for Value {
    fn from(limit: BadRecordLimit) -> Self {
        match limit {
            BadRecordLimit::Count(count) => count.into(),
            percent => percent.to_string().into(),
        }
    }
}

impl Settings {
    /// The topic that the job learns from, if any.
    pub fn topic(&self) -> Option<TopicUrl<'_>> {
        self.training_data.0.iter().find_map(|path| TopicUrl::of(path))
    }

    /// Whether the job learns from a topic, or from a folder that it watches.
    pub fn is_stream(&self) -> bool {
        self.watch || self.topic().is_some()
    }

    /// `--publish-interval`.
    pub fn publish_interval(&self) -> Duration {
        self.publish_interval.map_or(Duration::from_secs(1), |given| given.0)
    }

    /// `--publish-guard`, unless it is turned off.
    pub fn publish_guard(&self) -> Option<f64> {
        Some(self.publish_guard.unwrap_or(1.5)).filter(|&factor| factor != 0.0)
    }

    /// `--metrics-window`.
    pub fn metrics_window(&self) -> u64 {
        self.metrics_window.unwrap_or(50_000)
    }

    /// Refuses what only a stream can have, or what a stream can't.
    pub(super) fn check_stream(&self) -> Result<()> {
        let topic = self.topic();
        topic.map_or(Ok(()), TopicUrl::check).or_else(|error| {
            // A list of brokers has been split at its commas, so the first has no topic.
            if self.training_data.0.len() > 1 { Ok(()) } else { Err(error) }
        })?;
        refuse_if(
            topic.is_some() && self.training_data.0.len() > 1,
            "--training-data can name one topic and nothing else, as kafka://HOST:PORT/TOPIC; \
             give further brokers as bootstrap.servers in --kafka-config",
        )?;
        refuse_if(
            topic.is_some() && self.watch,
            "--watch is for files, and a topic needs none; drop it",
        )?;
        let starts_by_broker =
            matches!(self.start_from, Some(StartFrom::Committed | StartFrom::Time(_)));
        for (given, what) in [
            (self.kafka_config.is_some(), "--kafka-config"),
            (starts_by_broker, "a --start-from other than earliest or latest"),
        ] {
            let message = format!(
                "{what} needs a topic; give --training-data kafka://HOST:PORT/TOPIC, or drop it"
            );
            refuse_if(given && topic.is_none(), &message)?;
        }
        for (given, what) in [
            (self.start_from.is_some(), "--start-from"),
            (self.skip_deleted_records, "--skip-deleted-records"),
            (self.idle_timeout.is_some(), "--idle-timeout"),
            (self.publish_interval.is_some(), "--publish-interval"),
            (self.publish_guard.is_some(), "--publish-guard"),
            (self.metrics_window.is_some(), "--metrics-window"),
            (self.replay.is_some(), "--replay"),
            (
                matches!(self.max_bad_records, BadRecordLimit::Percent(_)),
                "a share for --max-bad-records",
            ),
        ] {
            let message = format!(
                "{what} is for a stream; add --watch or train on a kafka:// topic, or drop it"
            );
            refuse_if(given && !self.is_stream(), &message)?;
        }
        let scores_itself = "it scores each record before it trains on it. To score other data too, run `gradhive evaluate --follow`";
        for (given, flag, why) in [
            (self.num_epochs > Some(1), "--num-epochs", "it trains on each record once"),
            (self.has_validation(), "--validation-data or --validation-split", scores_itself),
            (self.evaluation_steps.is_some(), "--evaluation-steps", scores_itself),
            (
                self.early_stop_patience.is_some(),
                "--early-stop-patience",
                "--idle-timeout or --max-steps ends it",
            ),
            (self.monitor.is_some(), "--monitor", "it exports its last model"),
            (self.export == Some(Export::Best), "--export best", "it exports its last model"),
            (self.data_reader().is_some(), "--data-reader", "it reads only the built-in formats"),
        ] {
            let message = format!(
                "a stream takes no {flag}, since {why}; drop it from the flags and the job file"
            );
            refuse_if(given && self.is_stream(), &message)?;
        }
        refuse_if(
            self.publish_guard().is_some_and(|factor| !(factor > 1.0 && factor.is_finite())),
            "--publish-guard must be a factor above 1, as in 1.5, or 0 for no guard",
        )?;
        refuse_if(
            self.replay.is_some() && self.replay == self.job_dir,
            "a replay needs a folder of its own; give another --job-dir",
        )
    }
}
