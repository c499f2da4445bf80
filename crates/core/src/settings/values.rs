//! The types of settings that are more than a number or a name.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Result, quoted};

macro_rules! choice {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident),* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
        #[serde(rename_all = "kebab-case")]
        #[allow(missing_docs)]
        pub enum $name { $($(#[$variant_meta])* $variant),* }
    };
}

choice! {
    /// `--log-level`.
    #[derive(Default)]
    LogLevel { Error, Warn, #[default] Info, Debug, Trace }
}
choice! {
    /// `--log-format`.
    #[derive(Default)]
    LogFormat { #[default] Text, Json }
}
choice! {
    /// `--label-type`.
    LabelType { Binary, Multiclass, Regression }
}
choice! {
    /// `--decimal-mark`.
    DecimalMark { Point, Comma }
}
choice! {
    /// `--date-order`.
    DateOrder { Dmy, Mdy }
}
choice! {
    /// `--distribution-strategy`.
    #[derive(Default)]
    Strategy { #[default] ParameterServer, Allreduce }
}
choice! {
    /// `--launcher`.
    Launcher { Local, Kubernetes, None }
}
choice! {
    /// `--image-pull-policy`. Kubernetes' own spellings are accepted too.
    PullPolicy {
        #[serde(alias = "Always")] #[value(alias = "Always")] Always,
        #[serde(alias = "IfNotPresent")] #[value(alias = "IfNotPresent")] IfNotPresent,
        #[serde(alias = "Never")] #[value(alias = "Never")] Never
    }
}
choice! {
    /// `--wire-precision`.
    #[derive(Default)]
    WirePrecision { #[default] Float32, #[serde(alias = "bfloat16")] #[value(alias = "bfloat16")] Bf16, Int8 }
}
choice! {
    /// `--compute-precision`.
    #[derive(Default)]
    Precision { #[default] Float32, #[serde(alias = "bfloat16")] #[value(alias = "bfloat16")] Bf16 }
}
choice! {
    /// `--export`.
    Export { Best, Last }
}

/// `--label`: a column, or several with commas between. A TOML array is joined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct LabelNames(pub String);

impl TryFrom<Value> for LabelNames {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        match value {
            Value::String(text) => Ok(Self(text)),
            other => Ok(Self(list_items(other)?.join(","))),
        }
    }
}

impl FromStr for LabelNames {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(text.to_owned()))
    }
}

/// `--device`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Device {
    /// A GPU if there is one.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// This GPU, or the one with the fewest workers.
    Cuda(Option<usize>),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(None)),
            (_, Some(Ok(index))) => Ok(Self::Cuda(Some(index))),
            _ => Err(Error::input(format!("{} is not auto, cpu, cuda or cuda:N", quoted(text)))),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(None) => f.write_str("cuda"),
            Self::Cuda(Some(index)) => write!(f, "cuda:{index}"),
        }
    }
}

impl TryFrom<String> for Device {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        device.to_string()
    }
}

/// A length of time: seconds, or a number with a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "String")]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);
        let seconds = text.parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
        let span = seconds.or_else(|| humantime::parse_duration(text).ok());
        span.filter(|span| !span.is_zero() && *span <= LONGEST).map(Self).ok_or_else(|| {
            Error::input(format!("{} is not a length of time such as 90s or 2h", quoted(text)))
        })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl TryFrom<Value> for Span {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

/// Names: comma-separated text or a TOML array, in which `C1..C26` is a range.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct NameList(pub Vec<String>);

impl TryFrom<Value> for NameList {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let mut names = Vec::new();
        for item in list_items(value)? {
            names.extend(expand_range(&item)?.unwrap_or_else(|| vec![item]));
        }
        Ok(Self(names))
    }
}

impl FromStr for NameList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Value::from(text).try_into()
    }
}

/// Paths: comma-separated text or a TOML array.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct PathList(pub Vec<PathBuf>);

impl TryFrom<Value> for PathList {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        Ok(Self(list_items(value)?.into_iter().map(PathBuf::from).collect()))
    }
}

impl FromStr for PathList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Value::from(text).try_into()
    }
}

fn list_items(value: Value) -> Result<Vec<String>> {
    if let Some(text) = value.as_str() {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        return Ok(items.map(str::to_owned).collect());
    }
    Vec::deserialize(&value)
        .map_err(|_| Error::input(format!("expected text or an array of text, found {value}")))
}

/// The names from `C1` to `C26`, or `None` if `item` is an ordinary name.
fn expand_range(item: &str) -> Result<Option<Vec<String>>> {
    const LONGEST: u64 = 100_000;
    fn split(name: &str) -> Option<(&str, u64, usize)> {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        Some((stem, name[stem.len()..].parse().ok()?, name.len() - stem.len()))
    }
    let ends = item.split_once("..").and_then(|(first, last)| split(first).zip(split(last)));
    let Some(((stem, first, digits), (last_stem, last, _))) = ends else { return Ok(None) };
    if stem != last_stem || first > last || last - first >= LONGEST {
        return Err(Error::input(format!(
            "{} is not a range: write it like C1..C26, with at most {LONGEST} names",
            quoted(item)
        )));
    }
    Ok(Some((first..=last).map(|n| format!("{stem}{n:0digits$}")).collect()))
}
