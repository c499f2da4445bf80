//! The instruction sets that the loops are compiled for.

#[cfg(test)]
pub(crate) mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::Matrix;
use crate::room::Room;

/// Operations on vectors of floats. A value of such a type proves that the CPU has them.
pub(crate) trait Simd: Copy {
    type Vector: Copy;
    const LANES: usize;

    /// Whether it multiplies twice as fast as it loads, so that rows should share each load.
    fn shares_loads(self) -> bool;
    fn splat(self, value: f32) -> Self::Vector;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// A NaN stays.
    fn relu(self, vector: Self::Vector) -> Self::Vector;
    /// A bit for each lane that is not zero.
    fn nonzero(self, vector: Self::Vector) -> u64;
    /// The first of `values`, and zeros if they are too few.
    fn load(self, values: &[f32]) -> Self::Vector;
    /// Sets the first of `values`, as far as there are any.
    fn store(self, vector: Self::Vector, values: &mut [f32]);
}

/// Work that is compiled once for each instruction set. Its `run` must be `#[inline(always)]`.
pub(crate) trait Routine {
    fn run<S: Simd>(self, simd: S);
}

/// Proof that this CPU can run the layers.
#[derive(Clone, Copy, Debug)]
pub struct Cpu(InstructionSet);

#[cfg(target_arch = "x86_64")]
use x86::InstructionSet;

#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy, Debug)]
enum InstructionSet {}

#[cfg(not(target_arch = "x86_64"))]
impl InstructionSet {
    fn available() -> impl Iterator<Item = Self> {
        std::iter::empty()
    }

    fn run(self, _: impl Routine) {}

    fn transpose(self, _: Matrix, _: &mut [f32]) {}
}

impl Cpu {
    /// `None` without AVX2 and FMA.
    pub fn detect() -> Option<Self> {
        Self::variants().next()
    }

    /// One for each instruction set that it has, the fastest first.
    pub(crate) fn variants() -> impl Iterator<Item = Self> {
        InstructionSet::available().map(Self)
    }

    pub(crate) fn run(self, routine: impl Routine) {
        self.0.run(routine);
    }

    /// Writes the columns of `matrix`, which has rows, as rows in `room`.
    pub(crate) fn transpose<'a>(self, matrix: Matrix, room: &'a mut Room) -> Matrix<'a> {
        let room = room.take(matrix.values.len());
        self.0.transpose(matrix, room);
        Matrix::new(room, matrix.rows())
    }
}
