//! What is behind `gradhive.linear_relu`.

use gradhive_kernels::{Cpu, Gradients, Linear, Matrix};
use numpy::{PyReadonlyArrayDyn, PyReadwriteArrayDyn};
use pyo3::prelude::*;

type Given<'py> = PyReadonlyArrayDyn<'py, f32>;
type Written<'py> = PyReadwriteArrayDyn<'py, f32>;

/// For one shape of weight. The caller has checked that all arrays are contiguous and agree with it.
#[pyclass(frozen)]
pub(crate) struct LinearLoops {
    cpu: Cpu,
    width: usize,
}

impl LinearLoops {
    fn rows<'a>(&self, array: &'a Given) -> PyResult<Matrix<'a>> {
        Ok(Matrix::new(array.as_slice()?, self.width))
    }
}

#[pymethods]
impl LinearLoops {
    /// `None` if the loops don't suit such a weight, or this CPU.
    #[staticmethod]
    fn suiting(units: usize, width: usize) -> Option<Self> {
        let suits = (1..=Linear::MOST_WEIGHTS).contains(&(units * width));
        Cpu::detect().filter(|_| suits).map(|cpu| Self { cpu, width })
    }

    fn forward(
        &self,
        input: Given,
        weight: Given,
        bias: Given,
        mut output: Written,
    ) -> PyResult<()> {
        let layer = Linear { cpu: self.cpu, weight: self.rows(&weight)? };
        let (rows, bias) = (self.rows(&input)?, bias.as_slice()?);
        let output = output.as_slice_mut()?;
        input.py().detach(|| layer.forward(rows, bias, output));
        Ok(())
    }

    /// `given` are the input, the weight, the output and its gradient. Sets the gradients of the
    /// input if there is room for it, of the weight and of the bias.
    fn backward(
        &self,
        given: [Given; 4],
        mut of_input: Option<Written>,
        mut of_weight: Written,
        mut of_bias: Written,
    ) -> PyResult<()> {
        let [input, weight, output, slopes] = &given;
        let into = Gradients {
            inputs: of_input.as_mut().map(|array| array.as_slice_mut()).transpose()?,
            weight: of_weight.as_slice_mut()?,
            bias: of_bias.as_slice_mut()?,
        };
        let layer = Linear { cpu: self.cpu, weight: self.rows(weight)? };
        let (rows, output, slopes) = (self.rows(input)?, output.as_slice()?, slopes.as_slice()?);
        input.py().detach(|| layer.backward(rows, output, slopes, into));
        Ok(())
    }
}
