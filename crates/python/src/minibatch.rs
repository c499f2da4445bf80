//! What is behind `gradhive.Batch` and `gradhive.Context`.

use std::sync::Arc;

use gradhive_model::engine::{Inputs, RowGradients};
use gradhive_model::gather::{PulledRows, Take, Tape, TapeGradient};
use gradhive_model::lookup::Lookup;
use gradhive_model::softmax::Softmax;
use gradhive_model::{Batch, Ids, Table};
use numpy::ndarray::Dimension;
use numpy::{IntoPyArray, PyArray, PyArray1, PyArray2, PyArray3, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::errors::raised;

type Vector<'py, T> = Bound<'py, PyArray1<T>>;
type Vectors<'py> = Bound<'py, PyArray3<f32>>;
type Matrix<'py> = Bound<'py, PyArray2<f32>>;
/// Vectors, and perhaps a score for each record.
type Taken<'py, D> = (Bound<'py, PyArray<f32, D>>, Option<Matrix<'py>>);
/// Of the vectors and the scores that one call gave.
type Gradients<'py> = [Option<PyReadonlyArray1<'py, f32>>; 2];

/// A [`Softmax`]'s weights and offsets, its hits as places in `[targets, sampled]`, and its sources.
type SoftmaxParts<'py> = (Vector<'py, f32>, Vector<'py, f32>, Vector<'py, i64>, Vector<'py, i64>);

/// Its number, its table, its features, its columns, and the length of a sequence.
type NotedTake = (usize, usize, (usize, usize), (usize, usize), usize);

/// It owns all that it reads, since Python code may keep it.
#[pyclass]
pub(crate) struct Minibatch {
    pub batch: Batch,
    lookups: Vec<Lookup>,
    tables: Arc<[Table]>,
    rows: Arc<Vec<f32>>,
    tape: Tape,
    /// On a GPU, what the model has asked for.
    takes: Vec<Take>,
    is_pulled: bool,
}

impl Minibatch {
    pub(crate) fn before_pull(batch: Batch) -> Self {
        let (lookups, tables, rows, tape) = Default::default();
        Self { batch, lookups, tables, rows, tape, takes: Vec::new(), is_pulled: false }
    }

    pub(crate) fn pulled(inputs: Inputs, tables: Arc<[Table]>, rows: Arc<Vec<f32>>) -> Self {
        let (batch, lookups) = (inputs.batch.clone(), inputs.lookups.to_vec());
        Self {
            batch,
            lookups,
            tables,
            rows,
            tape: Tape::default(),
            takes: Vec::new(),
            is_pulled: true,
        }
    }

    /// Takes the `gradients` of each call so far on to the rows.
    pub(crate) fn backward(&self, gradients: &[Gradients]) -> PyResult<Vec<RowGradients>> {
        let mut found = Vec::new();
        for [direct, slopes] in gradients {
            let [direct, slopes] = [direct, slopes]
                .map(|array| array.as_ref().map(|array| array.as_slice()).transpose());
            let direct = direct?.map(|values| (values, values.len() / self.batch.records()));
            found.push(TapeGradient { direct, slopes: slopes? });
        }
        Ok(self.tape.backward(self.view(), &found))
    }

    /// For each table, whether each distinct row is in any of the takes whose numbers were `used`.
    pub(crate) fn rows_in(&self, used: &[usize]) -> Vec<Vec<bool>> {
        Take::rows_in(used.iter().filter_map(|&number| self.takes.get(number)), &self.lookups)
    }

    fn refuse_if_pulled(&self, call: &str) -> PyResult<()> {
        let message = || format!("the rows have been pulled already; call {call} in `transform`");
        if self.is_pulled { Err(raised(message())) } else { Ok(()) }
    }

    /// A `table` is needed if the feature is in several.
    fn sequence_in(&self, feature: &str, table: Option<&str>) -> PyResult<(Take, Vec<i64>)> {
        let place = self.tables.iter().position(|own| Some(own.name.as_str()) == table);
        let among = place.map_or(&self.tables[..], |place| &self.tables[place..=place]);
        let (take, lengths) = Take::sequence(self.view().inputs, among, feature).map_err(raised)?;
        Ok((Take { table: place.unwrap_or(take.table), ..take }, lengths))
    }

    fn note(&mut self, take: Take) -> NotedTake {
        let Take { table, features, columns, padded } = take.clone();
        self.takes.push(take);
        (
            self.takes.len() - 1,
            table,
            (features.start, features.end),
            (columns.start, columns.end),
            padded.unwrap_or(1),
        )
    }

    fn view(&self) -> PulledRows<'_> {
        let inputs =
            Inputs { batch: &self.batch, lookups: &self.lookups, staged: None, seed: 0, epoch: 0 };
        PulledRows { inputs, tables: &self.tables, values: &self.rows }
    }

    /// Has `write` fill the arrays that the model gets, and note that on the tape.
    fn record<'py, D: Dimension>(
        &mut self,
        vectors: Bound<'py, PyArray<f32, D>>,
        scores: Option<Matrix<'py>>,
        write: impl FnOnce(&mut Tape, PulledRows, &mut [f32], Option<&mut [f32]>),
    ) -> PyResult<Taken<'py, D>> {
        let (mut tape, mut held) =
            (std::mem::take(&mut self.tape), scores.as_ref().map(PyArrayMethods::readwrite));
        let terms = held.as_mut().map(|held| held.as_slice_mut()).transpose()?;
        write(&mut tape, self.view(), vectors.readwrite().as_slice_mut()?, terms);
        self.tape = tape;
        Ok((vectors, scores))
    }

    fn gather<'py>(
        &mut self,
        empty: &Bound<'py, PyAny>,
        take: Take,
        pairs: bool,
    ) -> PyResult<(Vectors<'py>, Option<Matrix<'py>>)> {
        let shape = take.shape(self.view().inputs);
        let scores = pairs.then(|| empty.call1(([shape[0], 1],))?.cast_into().map_err(PyErr::from));
        self.record(
            empty.call1((shape,))?.cast_into()?,
            scores.transpose()?,
            |tape, rows, vectors, terms| tape.gather(rows, take, vectors, terms),
        )
    }
}

/// `empty` makes an array of a given shape in PyTorch's memory: its kernels' rounding depends on
/// alignment, which NumPy's allocator leaves to chance.
#[pymethods]
impl Minibatch {
    fn records(&self) -> usize {
        self.batch.records()
    }

    fn dense<'py>(&self, py: Python<'py>) -> Vector<'py, f32> {
        PyArray1::from_slice(py, self.batch.dense())
    }

    fn label<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Vector<'py, f32>> {
        Ok(PyArray1::from_slice(py, self.batch.label(name).map_err(raised)?))
    }

    fn weights<'py>(&self, py: Python<'py>) -> Option<Vector<'py, f32>> {
        self.batch.weights().map(|weights| PyArray1::from_slice(py, weights))
    }

    /// The values, how many each record has, and their weights.
    fn ids<'py>(
        &self,
        py: Python<'py>,
        feature: &str,
    ) -> PyResult<(Vector<'py, i64>, Vector<'py, i64>, Vector<'py, f32>)> {
        let ids = self.batch.ids(feature).map_err(raised)?;
        Ok((
            PyArray1::from_iter(py, ids.values().iter().map(|id| id.cast_signed())),
            PyArray1::from_iter(py, (0..ids.records()).map(|record| ids.of(record).len() as i64)),
            PyArray1::from_iter(py, (0..ids.values().len()).map(|at| ids.weight(at))),
        ))
    }

    /// The caller has checked that the three agree.
    fn set_ids(
        &mut self,
        feature: &str,
        values: PyReadonlyArray1<i64>,
        lengths: PyReadonlyArray1<i64>,
        weights: PyReadonlyArray1<f32>,
    ) -> PyResult<()> {
        self.refuse_if_pulled("set_ids")?;
        let (lengths, weights) = (lengths.as_slice()?, weights.as_slice()?);
        let values = values.as_slice()?.iter().map(|id| id.cast_unsigned());
        let mut ids = Ids::default();
        if lengths.iter().all(|&len| len == 1) && weights.iter().all(|&weight| weight == 1.0) {
            ids = values.collect();
        } else {
            let mut pairs = values.zip(weights.iter().copied());
            lengths.iter().for_each(|&len| ids.push_list(pairs.by_ref().take(len as usize)));
        }
        self.batch.set_ids(feature, ids).map_err(raised)
    }

    fn sample_negatives(&mut self, count: usize, seed: u64) -> PyResult<()> {
        self.refuse_if_pulled("sample_negatives")?;
        self.batch.sample_negatives(count, seed).map_err(raised)
    }

    fn count_negatives(&self) -> PyResult<usize> {
        Ok(self.batch.negatives().map_err(raised)?.0.len())
    }

    /// Against so many sampled `negatives`, or else against the `targets` themselves.
    fn softmax<'py>(
        &self,
        py: Python<'py>,
        targets: usize,
        negatives: Option<usize>,
    ) -> PyResult<SoftmaxParts<'py>> {
        let softmax = match negatives {
            Some(vectors) => Softmax::sampled(&self.batch, targets, vectors),
            None => Softmax::in_batch(&self.batch, targets),
        };
        let Softmax { weights, offsets, hits, sources } = softmax.map_err(raised)?;
        let places = hits.iter().map(|&(target, column)| (target * offsets.len() + column) as i64);
        let hits = PyArray1::from_iter(py, places);
        let sources = PyArray1::from_iter(py, sources.iter().map(|&source| source as i64));
        Ok((weights.into_pyarray(py), offsets.into_pyarray(py), hits, sources))
    }

    fn table<'py>(
        &mut self,
        empty: &Bound<'py, PyAny>,
        name: &str,
        columns: Option<(usize, usize)>,
        pairs: bool,
    ) -> PyResult<(Vectors<'py>, Option<Matrix<'py>>)> {
        let take = Take::table(&self.tables, name, columns.map(|(start, end)| start..end));
        self.gather(empty, take.map_err(raised)?, pairs)
    }

    fn embedding<'py>(
        &mut self,
        empty: &Bound<'py, PyAny>,
        feature: &str,
    ) -> PyResult<Vectors<'py>> {
        Ok(self.gather(empty, Take::feature(&self.tables, feature).map_err(raised)?, false)?.0)
    }

    fn sequence<'py>(
        &mut self,
        empty: &Bound<'py, PyAny>,
        feature: &str,
        table: Option<&str>,
    ) -> PyResult<(Vectors<'py>, Vector<'py, i64>)> {
        let (take, lengths) = self.sequence_in(feature, table)?;
        Ok((self.gather(empty, take, false)?.0, lengths.into_pyarray(empty.py())))
    }

    /// For a GPU, which gathers the rows itself.
    fn take_table(&mut self, name: &str, columns: Option<(usize, usize)>) -> PyResult<NotedTake> {
        let take = Take::table(&self.tables, name, columns.map(|(start, end)| start..end));
        Ok(self.note(take.map_err(raised)?))
    }

    /// The same for one feature.
    fn take_feature(&mut self, feature: &str) -> PyResult<NotedTake> {
        Ok(self.note(Take::feature(&self.tables, feature).map_err(raised)?))
    }

    fn take_sequence(&mut self, feature: &str, table: Option<&str>) -> PyResult<NotedTake> {
        Ok(self.note(self.sequence_in(feature, table)?.0))
    }

    /// Of a table whose rows are each a vector followed by one weight.
    fn vector_length(&self, name: &str) -> PyResult<usize> {
        Ok(Take::factors(&self.tables, name).map_err(raised)?[0].columns.len())
    }

    /// The length of a table's vectors, and their factorization if one pass can make it.
    fn machine<'py>(
        &mut self,
        empty: &Bound<'py, PyAny>,
        name: &str,
    ) -> PyResult<(usize, Option<(Matrix<'py>, Matrix<'py>)>)> {
        let [Take { table, .. }, _] = Take::factors(&self.tables, name).map_err(raised)?;
        let dim = self.tables[table].width - 1;
        let Some(width) = self.tape.machine_width(self.view(), table) else {
            return Ok((dim, None));
        };
        let [joined, scores] = [width, 1].map(|len| empty.call1(([self.batch.records(), len],)));
        let (joined, scores) = self.record(
            joined?.cast_into()?,
            Some(scores?.cast_into()?),
            |tape, rows, joined, scores| {
                tape.machine(rows, table, joined, scores.expect("they were given"))
            },
        )?;
        Ok((dim, scores.map(|scores| (joined, scores))))
    }
}
