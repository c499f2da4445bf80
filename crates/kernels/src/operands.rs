//! The operands of a matrix product, which its loops and their tiles share.

use crate::matrix::Matrix;

/// What a product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Base<'a> {
    Zeros,
    /// The same for every row.
    Row(&'a [f32]),
    /// What the target holds.
    Target,
}

/// `target = base + left × right`, with or without ReLU.
pub(crate) struct Product<'a> {
    pub left: Matrix<'a>,
    pub right: Matrix<'a>,
    pub base: Base<'a>,
    pub relu: bool,
    pub target: &'a mut [f32],
}
