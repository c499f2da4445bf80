//! `key=value` lists, as in `--model-params 'dim=16,hidden=[256,128]'`.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Result, quoted, unknown_name};

/// Named values that remember which names were asked for, so that a typo is caught.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "BTreeMap<String, Value>")]
pub struct Params {
    values: BTreeMap<String, Value>,
    asked: Vec<String>,
}

impl Params {
    /// The value of `key`, if it was given.
    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.asked.push(key.to_owned());
        let parse = |value: &Value| {
            T::deserialize(value).map_err(|e| Error::input(format!("bad value for `{key}`: {e}")))
        };
        self.values.get(key).map(parse).transpose()
    }

    /// The value of `key`, or `default`.
    pub fn get<T: DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A finite number from 0 up.
    pub(crate) fn non_negative(&mut self, key: &str, default: f64) -> Result<f64> {
        self.number(key, default, "0 or more", |x| x >= 0.0)
    }

    /// A number that stays above 0 as a float32.
    pub(crate) fn positive(&mut self, key: &str, default: f64) -> Result<f64> {
        self.number(key, default, "above 0", |x| x as f32 > 0.0)
    }

    /// A number in `[0, 1)`.
    pub(crate) fn fraction(&mut self, key: &str, default: f64) -> Result<f64> {
        self.number(key, default, "0 or more, and below 1", |x| (0.0..1.0).contains(&x))
    }

    fn number(&mut self, key: &str, default: f64, range: &str, ok: fn(f64) -> bool) -> Result<f64> {
        let value = self.get(key, default)?;
        if ok(value) && (value as f32).is_finite() {
            return Ok(value);
        }
        Err(Error::input(format!("`{key}` is {value:?}; it must be finite and {range}")))
    }

    /// Fails if a given key was never asked for.
    pub fn finish(&self) -> Result<()> {
        match self.values.keys().find(|key| !self.asked.contains(key)) {
            Some(key) => Err(unknown_name("parameter", key, &self.asked)),
            None => Ok(()),
        }
    }

    /// Adds `other`'s values, which win.
    pub fn merge(&mut self, other: Params) {
        self.values.extend(other.values);
    }
}

impl FromStr for Params {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut params = Self::default();
        for pair in split_outside_brackets(text).filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair.split_once('=').ok_or_else(|| {
                Error::input(format!("{} is not key=value; write lists as [1,2]", quoted(pair)))
            })?;
            params.values.insert(key.trim().to_owned(), parse_value(value.trim()));
        }
        Ok(params)
    }
}

/// A list, a JSON scalar, or else plain text: words need no quotes.
fn parse_value(text: &str) -> Value {
    if let Some(items) = text.strip_prefix('[').and_then(|t| t.strip_suffix(']')) {
        let items = split_outside_brackets(items).map(str::trim).filter(|item| !item.is_empty());
        return items.map(parse_value).collect();
    }
    let number = || serde_json::Number::from_f64(text.parse().ok()?).map(Value::Number);
    let unquoted = || text.strip_prefix('\'').and_then(|t| t.strip_suffix('\'')).unwrap_or(text);
    serde_json::from_str(text)
        .ok()
        .filter(|value: &Value| !value.is_null())
        .or_else(number)
        .unwrap_or_else(|| unquoted().into())
}

fn split_outside_brackets(text: &str) -> impl Iterator<Item = &str> {
    let (mut depth, mut quote) = (0i32, None);
    text.split(move |c| {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (None, '"' | '\'') => quote = Some(c),
            (None, '[' | '(' | '{') => depth += 1,
            (None, ']' | ')' | '}') => depth -= 1,
            _ => {}
        }
        c == ',' && depth == 0 && quote.is_none()
    })
}

impl TryFrom<Value> for Params {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        match value {
            Value::String(text) => text.parse(),
            Value::Object(map) => match map.iter().find(|(_, value)| value.is_null()) {
                // TOML's `nan` and `inf` arrive as null.
                Some((key, _)) => Err(Error::input(format!("{} must be finite", quoted(key)))),
                None => Ok(Self { values: map.into_iter().collect(), asked: Vec::new() }),
            },
            other => Err(Error::input(format!("expected a table, found {other}"))),
        }
    }
}

impl From<Params> for BTreeMap<String, Value> {
    fn from(params: Params) -> Self {
        params.values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_words_and_numbers_parse() {
        let mut params: Params = "dim=16, hidden=[256,128],on=[a,'b,c'],p=.5".parse().unwrap();
        assert_eq!(params.get("dim", 0).unwrap(), 16);
        assert_eq!(params.get("hidden", vec![0]).unwrap(), [256, 128]);
        assert_eq!(params.get::<Vec<String>>("on", vec![]).unwrap(), ["a", "b,c"]);
        assert_eq!(params.get("p", 0.0).unwrap(), 0.5);
        assert_eq!(params.finish(), Ok(()));
    }

    #[test]
    fn a_key_that_nobody_reads_is_an_error() {
        let mut params: Params = "hiden=[1]".parse().unwrap();
        params.get("hidden", vec![0]).unwrap();
        assert!(params.finish().unwrap_err().message.contains("did you mean `hidden`"));
    }
}
