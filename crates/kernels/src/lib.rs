//! Layers for one CPU thread, in float32.
//!
//! ReLU zeroes most of a layer's outputs and of their gradients, and a BLAS multiplies by those zeros
//! all the same. These layers skip them. Each value is one chain of fused multiply-adds in a fixed
//! order, so finite inputs give equal results whichever loop and instruction set is used.
//!
//! Internal to gradhive: nothing here is a stable API.

mod conv;
mod linear;
mod matrix;
mod operands;
mod product;
mod room;
mod runs;
mod simd;
mod tile;

pub use conv::{ConvShape, PooledConv};
pub use linear::{Gradients, Linear};
pub use matrix::Matrix;
pub use simd::Cpu;
