//! From a row to the values of a dense feature.

use gradhive_core::{Error, Result, quoted};
use gradhive_model::DenseFeature;
use gradhive_model::values::Scaler;

use super::array::{self, Element};
use super::number::Numbers;
use crate::format::{DataFile, Row};
use crate::needs::dense_column;
use crate::value::Value;

/// True for scalars and vectors, in which each number has a scale of its own. An image's pixels share one.
pub(crate) fn is_scaled_per_element(feature: &DenseFeature) -> bool {
    feature.shape.is_empty() || !feature.scales.is_empty()
}

/// Where one file has a feature.
#[derive(Debug)]
pub(super) struct DenseSource {
    pub column: usize,
    numbers: Numbers,
    /// How many of the values so far lay outside the range of the training data.
    pub out_of_range: u64,
    vector: Vec<f64>,
}

impl DenseSource {
    pub(super) fn new(feature: &DenseFeature, file: &DataFile) -> Result<Self> {
        let column = file.column(dense_column(feature))?;
        let (found, needed) = (file.shape(column), &feature.shape);
        // A flat array may be given any shape.
        let can_reshape = found.len().min(needed.len()) < 3
            && found.len() != needed.len()
            && found.iter().product::<usize>() == feature.width();
        if !(found.is_empty() || found == needed || can_reshape) {
            let (path, name) = (file.path.display(), quoted(&feature.name));
            return Err(Error::input(format!(
                "{path}: {name} has shape {found:?}, but the job needs {needed:?}"
            )));
        }
        let numbers = Numbers::of(&file.conventions);
        Ok(Self { column, numbers, out_of_range: 0, vector: Vec::new() })
    }

    /// Appends the feature's values before they are scaled, with NaN for each that is missing.
    #[inline(always)]
    pub(super) fn read<T: Element + Into<f64>>(
        &self,
        feature: &DenseFeature,
        row: &Row,
        out: &mut Vec<T>,
    ) -> Result<(), String> {
        if feature.shape.is_empty() {
            out.push(T::of(self.scalar(feature, row)?));
            return Ok(());
        }
        self.read_array(feature, row, out)
    }

    fn read_array<T: Element + Into<f64>>(
        &self,
        feature: &DenseFeature,
        row: &Row,
        out: &mut Vec<T>,
    ) -> Result<(), String> {
        let start = out.len();
        array::array(row.value(self.column), (dense_column(feature), &feature.shape), out)?;
        if feature.log {
            out[start..].iter_mut().for_each(|value| *value = T::of(signed_log((*value).into())));
        }
        Ok(())
    }

    #[inline(always)]
    fn scalar(&self, feature: &DenseFeature, row: &Row) -> Result<f64, String> {
        let value = match row.untyped(self.column).and_then(|text| self.numbers.short(text)) {
            Some(value) => value,
            None => self.numbers.read(row.value(self.column), dense_column(feature))?,
        };
        Ok(if feature.log { signed_log(value) } else { value })
    }

    /// Appends the values that the model sees.
    #[inline(always)]
    pub(super) fn decode(
        &mut self,
        feature: &DenseFeature,
        row: &Row,
        out: &mut Vec<f32>,
    ) -> Result<(), String> {
        if !feature.shape.is_empty() {
            return self.decode_array(feature, row, out);
        }
        let value = self.scalar(feature, row)?;
        out.push(self.seen_as(feature, value));
        Ok(())
    }

    /// What the model sees of a scalar feature whose cell is `value`.
    #[inline(always)]
    pub(super) fn of_value(&mut self, feature: &DenseFeature, value: Value) -> Result<f32, String> {
        let number = self.numbers.read(value, dense_column(feature))?;
        Ok(self.seen_as(feature, if feature.log { signed_log(number) } else { number }))
    }

    #[inline(always)]
    fn seen_as(&mut self, feature: &DenseFeature, value: f64) -> f32 {
        match feature.scalers.first() {
            Some(scaler) => self.scaled(value, scaler),
            None => standardised(value as f32, (feature.mean, feature.std)),
        }
    }

    fn decode_array(
        &mut self,
        feature: &DenseFeature,
        row: &Row,
        out: &mut Vec<f32>,
    ) -> Result<(), String> {
        if !feature.scalers.is_empty() {
            let mut vector = std::mem::take(&mut self.vector);
            vector.clear();
            self.read(feature, row, &mut vector)?;
            let values = vector.iter().zip(&feature.scalers);
            out.extend(values.map(|(&value, scaler)| self.scaled(value, scaler)));
            self.vector = vector;
            return Ok(());
        }
        let start = out.len();
        self.read(feature, row, out)?;
        let (values, shared) = (out[start..].iter_mut(), (feature.mean, feature.std));
        match &feature.scales[..] {
            [] => values.for_each(|value| *value = standardised(*value, shared)),
            scales => {
                values.zip(scales).for_each(|(value, &own)| *value = standardised(*value, own))
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn scaled(&mut self, value: f64, scaler: &Scaler) -> f32 {
        if value.is_nan() {
            return 0.0;
        }
        let (scaled, is_outside) = scaler.apply(value);
        self.out_of_range += u64::from(is_outside);
        scaled
    }
}

#[inline(always)]
fn standardised(value: f32, (mean, std): (f32, f32)) -> f32 {
    if value.is_nan() { 0.0 } else { (value - mean) / std }
}

fn signed_log(value: f64) -> f64 {
    libm::log1pf(value.abs() as f32).copysign(value as f32).into()
}
