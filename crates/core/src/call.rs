//! `name` or `name(key=value,…)` on the command line; a table with a `name` in TOML.

use serde_json::Value;

use crate::{Error, Params, Result, quoted};

/// Splits either spelling into the lower-case name and the arguments.
pub(crate) fn parse_call(value: Value) -> Result<(String, Params)> {
    let (name, params) = match value {
        Value::String(text) => match text.trim().split_once('(') {
            None => (text.clone(), Params::default()),
            Some((name, rest)) => {
                let unclosed = || Error::input(format!("{} lacks its closing `)`", quoted(&text)));
                (name.to_owned(), rest.strip_suffix(')').ok_or_else(unclosed)?.parse()?)
            }
        },
        Value::Object(mut map) => match map.remove("name") {
            Some(Value::String(name)) => (name, Value::Object(map).try_into()?),
            _ => return Err(Error::input("the table needs `name = \"…\"`")),
        },
        other => return Err(Error::input(format!("expected a name or a table, found {other}"))),
    };
    Ok((name.trim().to_lowercase(), params))
}

/// Gives a type with `from_call(&str, &mut Params)` both spellings.
macro_rules! parsed_as_call {
    ($name:ty) => {
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let value = serde_json::Value::deserialize(from)?;
                Self::from_value(value).map_err(serde::de::Error::custom)
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                Self::from_value(text.into())
            }
        }

        impl $name {
            fn from_value(value: serde_json::Value) -> $crate::Result<Self> {
                let (name, mut params) = $crate::call::parse_call(value)?;
                let parsed = Self::from_call(&name, &mut params)?;
                params.finish().map_err(|e| e.within(&name))?;
                Ok(parsed)
            }
        }
    };
}
pub(crate) use parsed_as_call;
