//! The tensors of the Open Inference Protocol, which its HTTP and its gRPC have in common.

use std::borrow::Cow;

use gradhive_core::{quoted, unknown_name};
use gradhive_data::Predicted;
use gradhive_data::request::{Element, Tensors};
use half::{bf16, f16};
use serde::Serialize;

use crate::refusal::Refusal;
use crate::service::Answer;

/// The kind of a tensor's values, with their size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Datatype {
    Bool,
    Signed(usize),
    Unsigned(usize),
    Half,
    Bfloat,
    Single,
    Double,
    Bytes,
}

const DATATYPES: [(&str, Datatype); 14] = [
    ("BOOL", Datatype::Bool),
    ("INT8", Datatype::Signed(1)),
    ("INT16", Datatype::Signed(2)),
    ("INT32", Datatype::Signed(4)),
    ("INT64", Datatype::Signed(8)),
    ("UINT8", Datatype::Unsigned(1)),
    ("UINT16", Datatype::Unsigned(2)),
    ("UINT32", Datatype::Unsigned(4)),
    ("UINT64", Datatype::Unsigned(8)),
    ("FP16", Datatype::Half),
    ("BF16", Datatype::Bfloat),
    ("FP32", Datatype::Single),
    ("FP64", Datatype::Double),
    ("BYTES", Datatype::Bytes),
];

/// A tensor of a request, without its values.
pub(super) struct Input<'a> {
    pub name: &'a str,
    pub shape: Vec<usize>,
    pub datatype: Datatype,
}

impl<'a> Input<'a> {
    pub(super) fn new(name: &'a str, datatype: &str, shape: &[i64]) -> Result<Self, Refusal> {
        const MOST_DIMENSIONS: usize = 8;
        let refuse = |why: &dyn std::fmt::Display| {
            Refusal::invalid(format!("input {}: {why}", quoted(name)))
        };
        let Some(&(_, datatype)) =
            DATATYPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(datatype))
        else {
            return Err(refuse(&unknown_name(
                "datatype",
                datatype,
                DATATYPES.map(|(name, _)| name),
            )));
        };
        let sizes =
            shape.iter().map(|&size| usize::try_from(size).ok()).collect::<Option<Vec<_>>>();
        let shape = sizes.filter(|sizes| sizes.len() <= MOST_DIMENSIONS);
        let why = format_args!(
            "its shape must have at most {MOST_DIMENSIONS} sizes, and none below 0; give the real ones"
        );
        Ok(Self { name, datatype, shape: shape.ok_or_else(|| refuse(&why))? })
    }

    pub(super) fn refuse(&self, why: &str) -> Refusal {
        Refusal::invalid(format!("input {} {why}", quoted(self.name)))
    }

    pub(super) fn add<'e>(
        &self,
        to: &mut Tensors,
        elements: impl Iterator<Item = Element<'e>>,
    ) -> Result<(), Refusal> {
        Ok(to.add((self.name, &self.shape), elements.map(Ok))?)
    }

    /// Takes its values from little-endian bytes, in which each string follows its length.
    pub(super) fn add_raw(&self, to: &mut Tensors, mut raw: &[u8]) -> Result<(), Refusal> {
        use Element::{Double, Signed, Single, Truth, Unsigned};
        match self.datatype {
            Datatype::Bool => self.add_each(to, raw, |[byte]| Truth(byte != 0)),
            Datatype::Signed(1) => {
                self.add_each(to, raw, |own| Signed(i8::from_le_bytes(own).into()))
            }
            Datatype::Signed(2) => {
                self.add_each(to, raw, |own| Signed(i16::from_le_bytes(own).into()))
            }
            Datatype::Signed(4) => {
                self.add_each(to, raw, |own| Signed(i32::from_le_bytes(own).into()))
            }
            Datatype::Signed(_) => self.add_each(to, raw, |own| Signed(i64::from_le_bytes(own))),
            Datatype::Unsigned(1) => self.add_each(to, raw, |[byte]| Unsigned(byte.into())),
            Datatype::Unsigned(2) => {
                self.add_each(to, raw, |own| Unsigned(u16::from_le_bytes(own).into()))
            }
            Datatype::Unsigned(4) => {
                self.add_each(to, raw, |own| Unsigned(u32::from_le_bytes(own).into()))
            }
            Datatype::Unsigned(_) => {
                self.add_each(to, raw, |own| Unsigned(u64::from_le_bytes(own)))
            }
            Datatype::Half => self.add_each(to, raw, |own| Single(f16::from_le_bytes(own).into())),
            Datatype::Bfloat => {
                self.add_each(to, raw, |own| Single(bf16::from_le_bytes(own).into()))
            }
            Datatype::Single => self.add_each(to, raw, |own| Single(f32::from_le_bytes(own))),
            Datatype::Double => self.add_each(to, raw, |own| Double(f64::from_le_bytes(own))),
            Datatype::Bytes => {
                let strings =
                    std::iter::from_fn(|| (!raw.is_empty()).then(|| take_string(&mut raw)));
                Ok(to.add((self.name, &self.shape), strings)?)
            }
        }
    }

    fn add_each<const N: usize>(
        &self,
        to: &mut Tensors,
        raw: &[u8],
        read: impl Fn([u8; N]) -> Element<'static>,
    ) -> Result<(), Refusal> {
        match raw.as_chunks() {
            (values, []) => self.add(to, values.iter().copied().map(read)),
            _ => Err(self.refuse(&format!(
                "has {} bytes, where each value of its datatype takes {N}",
                raw.len()
            ))),
        }
    }
}

/// Takes a string and its length from the start of `raw`.
fn take_string<'a>(raw: &mut &'a [u8]) -> Result<Element<'a>, String> {
    let cut_short = || "ends inside a string; put each after its length in four bytes".to_owned();
    let (len, rest) = std::mem::take(raw).split_first_chunk().ok_or_else(cut_short)?;
    let (string, rest) =
        rest.split_at_checked(u32::from_le_bytes(*len) as usize).ok_or_else(cut_short)?;
    *raw = rest;
    Ok(Element::Bytes(string.into()))
}

/// A tensor of a reply.
pub(super) struct Output<'a> {
    pub name: Cow<'a, str>,
    pub shape: Vec<i64>,
    pub values: Values<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Values<'a> {
    Doubles(Vec<f64>),
    Singles(&'a [f32]),
    Strings(Vec<&'a str>),
}

impl<'a> From<Predicted<'a>> for Values<'a> {
    fn from(column: Predicted<'a>) -> Self {
        match column {
            Predicted::Numbers(numbers) => Self::Doubles(numbers),
            Predicted::Classes(classes) => Self::Strings(classes),
        }
    }
}

impl Values<'_> {
    pub(super) fn datatype(&self) -> &'static str {
        match self {
            Self::Doubles(_) => "FP64",
            Self::Singles(_) => "FP32",
            Self::Strings(_) => "BYTES",
        }
    }

    pub(super) fn to_raw(&self) -> Vec<u8> {
        match self {
            Self::Doubles(numbers) => numbers.iter().flat_map(|own| own.to_le_bytes()).collect(),
            Self::Singles(numbers) => numbers.iter().flat_map(|own| own.to_le_bytes()).collect(),
            Self::Strings(strings) => strings
                .iter()
                .flat_map(|own| (own.len() as u32).to_le_bytes().into_iter().chain(own.bytes()))
                .collect(),
        }
    }
}

/// The outputs that a request named, in its order. If it named none, the columns of the prediction.
pub(super) fn outputs<'a, T>(answer: &'a Answer<T>) -> Vec<Output<'a>> {
    let Answer { schema, scores, outputs: asked, .. } = answer;
    let records = (scores.raw.len() / schema.outputs()) as i64;
    let predicted = gradhive_data::predictions(schema, &scores.raw).into_iter();
    let predicted = predicted.map(|(name, own)| Output {
        name: name.into(),
        shape: vec![records],
        values: own.into(),
    });
    let named = scores.outputs.iter().map(|output| Output {
        name: output.name.as_str().into(),
        shape: [records].into_iter().chain(output.shape.iter().map(|&size| size as i64)).collect(),
        values: Values::Singles(&output.values),
    });
    let mut all = Vec::from_iter(predicted.chain(named));
    if !asked.is_empty() {
        let place = |output: &Output| asked.iter().position(|name| *name == output.name);
        all.retain(|output| place(output).is_some());
        all.sort_by_cached_key(place);
    }
    all
}
