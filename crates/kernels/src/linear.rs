//! `relu(inputs × weightᵀ + bias)`, and its gradients.

use multiversion::multiversion;

use crate::matrix::{Matrix, pieces};
use crate::operands::{Base, Product};
use crate::room::Room;
use crate::simd::Cpu;

/// The records that are done together, so that what is made for them stays in the second cache.
pub(crate) const RECORDS: usize = 256;

/// A linear layer followed by ReLU.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Linear<'a> {
    pub cpu: Cpu,
    /// `[outputs, inputs]`, with at least one output.
    pub weight: Matrix<'a>,
}

/// Where a backward pass writes. Each has the shape of what it is the gradient of, and is overwritten.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Gradients<'a> {
    /// Absent if they aren't wanted.
    pub inputs: Option<&'a mut [f32]>,
    pub weight: &'a mut [f32],
    pub bias: &'a mut [f32],
}

impl Linear<'_> {
    /// Beyond so many weights, they leave the second cache, and a BLAS is the faster.
    pub const MOST_WEIGHTS: usize = 200_000;

    /// Sets `outputs`, which has a row for each of `inputs`.
    pub fn forward(self, inputs: Matrix, bias: &[f32], outputs: &mut [f32]) {
        assert_eq!(outputs.len(), inputs.rows() * bias.len());
        let mut room = Room::new();
        let right = self.cpu.transpose(self.weight, &mut room);
        let targets = outputs.chunks_mut(RECORDS * bias.len());
        for (records, target) in pieces(inputs.rows(), RECORDS).zip(targets) {
            let (left, base) = (inputs.part(records), Base::Row(bias));
            Product { left, right, base, relu: true, target }.compute(self.cpu);
        }
    }

    /// From the forward pass's `inputs` and `outputs`, and the `slopes` of the loss at those outputs.
    pub fn backward(self, inputs: Matrix, outputs: &[f32], slopes: &[f32], into: Gradients) {
        let (width, units) = (inputs.columns, self.weight.rows());
        assert_eq!([outputs.len(), slopes.len()], [inputs.rows() * units; 2]);
        let mut sums = Sums::new(self, into.weight, into.bias);
        let (mut room, mut of_inputs) = (Room::new(), into.inputs);
        for records in pieces(inputs.rows(), RECORDS) {
            let own = records.start * units..records.end * units;
            let passed = room.take(own.len());
            pass_active(&outputs[own.clone()], &slopes[own], passed);
            let own = records.start * width..records.end * width;
            sums.add(inputs.part(records), passed, of_inputs.as_mut().map(|all| &mut all[own]));
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn pass_active(outputs: &[f32], slopes: &[f32], passed: &mut [f32]) {
    for ((passed, &output), &slope) in passed.iter_mut().zip(outputs).zip(slopes) {
        *passed = if output <= 0.0 { 0.0 } else { slope };
    }
}

/// The gradients of a layer's parameters, as its records are added.
pub(crate) struct Sums<'a> {
    layer: Linear<'a>,
    weight: &'a mut [f32],
    bias: &'a mut [f32],
    room: Room,
}

impl<'a> Sums<'a> {
    pub(crate) fn new(layer: Linear<'a>, weight: &'a mut [f32], bias: &'a mut [f32]) -> Self {
        weight.fill(0.0);
        bias.fill(0.0);
        Self { layer, weight, bias, room: Room::new() }
    }

    /// Adds some records, with their `slopes` before ReLU. Sets the gradient `of_inputs`.
    pub(crate) fn add(&mut self, inputs: Matrix, slopes: &[f32], of_inputs: Option<&mut [f32]>) {
        let (Linear { cpu, weight }, relu) = (self.layer, false);
        let slopes = Matrix::new(slopes, self.bias.len());
        add_rows(slopes.values, self.bias);
        let left = cpu.transpose(slopes, &mut self.room);
        Product { left, right: inputs, base: Base::Target, relu, target: self.weight }.compute(cpu);
        if let Some(target) = of_inputs {
            Product { left: slopes, right: weight, base: Base::Zeros, relu, target }.compute(cpu);
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_rows(rows: &[f32], sums: &mut [f32]) {
    for row in rows.chunks_exact(sums.len()) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
}
