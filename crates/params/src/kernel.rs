//! Optimizer arithmetic, in the formulas of `torch.optim` (FTRL: McMahan et al., 2013).
//!
//! Every kernel is elementwise, with no fused multiply-add, so its vector body and its scalar
//! tail give the same bits on every instruction set. That is why the way that a tensor is split
//! over servers can't change the result. Row-wise Adagrad also sums over a row, in a fixed order,
//! and no row is ever split.

use gradhive_core::{Method, Optimizer};
use gradhive_model::floats::{Unaligned, unaligned};
use multiversion::multiversion;

/// An optimizer at one step: its rate and bias corrections are fixed.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    method: Method,
    rate: f64,
    /// The optimizer's own rate, and the schedule's factor on it.
    scaled: (f64, f64),
    weight_decay: f64,
    /// Adam's `1 - beta1^t` and `sqrt(1 - beta2^t)`.
    corrections: (f64, f64),
}

impl Rule {
    /// The rule for the `update`th update, counted from 1, with the rate scaled by `factor`.
    pub fn new(optimizer: &Optimizer, factor: f64, update: u64) -> Self {
        let corrections = match optimizer.method {
            Method::Adam { beta1, beta2, .. } | Method::AdamW { beta1, beta2, .. } => {
                let remaining = |beta: f64| 1.0 - libm::pow(beta, update as f64);
                (remaining(beta1), remaining(beta2).sqrt())
            }
            _ => (1.0, 1.0),
        };
        let Optimizer { method, learning_rate, weight_decay } = *optimizer;
        Self {
            method,
            rate: learning_rate * factor,
            scaled: (learning_rate, factor),
            weight_decay,
            corrections,
        }
    }

    /// Updates `cell`: as many weights as `gradient` has values, then each slot of their state.
    pub fn apply(&self, cell: &mut [f32], gradient: &[f32]) {
        self.apply_to((cell, unaligned(gradient)));
    }

    /// The same for many short cells, for which the kernel is chosen once.
    pub(crate) fn apply_to(&self, cells: impl Cells) {
        dispatched(self, cells);
    }
}

/// FTRL solves each weight from its state. So when weights are set from outside, or its settings
/// change, this makes the state in `cell` the one that gives them. Other optimizers need nothing.
pub(crate) fn fit_state_to_weights(optimizer: &Optimizer, cell: &mut [f32]) {
    let (Method::Ftrl { beta, l1, l2 }, alpha) = (optimizer.method, optimizer.learning_rate) else {
        return;
    };
    if alpha == 0.0 {
        return;
    }
    let (weights, state) = cell.split_at_mut(cell.len() / 3);
    let (all_z, all_n) = state.split_at_mut(weights.len());
    for ((&w, z), &n) in weights.iter().zip(all_z).zip(&*all_n) {
        let curvature = (beta as f32 + n.sqrt()) / alpha as f32 + l2 as f32;
        *z = if w == 0.0 { 0.0 } else { -w * curvature - (l1 as f32).copysign(w) };
    }
}

/// Cells with their gradients.
pub(crate) trait Cells {
    /// Whether each cell is a whole row of a table.
    const ARE_ROWS: bool;

    /// A cell is `parts` times as long as its gradient, and `more` values longer. Must be
    /// `#[inline(always)]`, to be compiled for its caller's instruction set.
    fn each(self, parts_and_more: (usize, usize), apply: impl Fn(&mut [f32], &[Unaligned]));
}

impl Cells for (&mut [f32], &[Unaligned]) {
    const ARE_ROWS: bool = false;

    #[inline(always)]
    fn each(self, _: (usize, usize), apply: impl Fn(&mut [f32], &[Unaligned])) {
        apply(self.0, self.1);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn dispatched<C: Cells>(rule: &Rule, cells: C) {
    update(rule, cells);
}

#[inline(always)]
fn update<C: Cells>(rule: &Rule, cells: C) {
    let (rate, decay) = (rule.rate as f32, rule.weight_decay as f32);
    match rule.method {
        Method::Sgd { momentum: 0.0, .. } => {
            each(cells, decay, |[w], g| [w - rate * g]);
        }
        Method::Sgd { momentum, nesterov } => {
            let momentum = momentum as f32;
            each(cells, decay, |[w, velocity], g| {
                let velocity = momentum * velocity + g;
                [w - rate * if nesterov { g + momentum * velocity } else { velocity }, velocity]
            });
        }
        Method::Adam { beta1, beta2, eps, amsgrad }
        | Method::AdamW { beta1, beta2, eps, amsgrad } => {
            let (coupled, shrink) = match rule.method {
                Method::AdamW { .. } => (0.0, (1.0 - rule.rate * rule.weight_decay) as f32),
                _ => (decay, 1.0),
            };
            let (first, second) = (Average::new(beta1), Average::new(beta2));
            let size = (rule.rate / rule.corrections.0) as f32;
            let (scale, eps) = (rule.corrections.1.recip() as f32, eps as f32);
            let moved = |w: f32, m: f32, v: f32| w * shrink - size * m / (v.sqrt() * scale + eps);
            if amsgrad {
                each(cells, coupled, |[w, m, v, peak], g| {
                    let (m, v) = (first.with(m, g), second.with(v, g * g));
                    let peak = if v > peak { v } else { peak };
                    [moved(w, m, peak), m, v, peak]
                });
            } else {
                each(cells, coupled, |[w, m, v], g| {
                    let (m, v) = (first.with(m, g), second.with(v, g * g));
                    [moved(w, m, v), m, v]
                });
            }
        }
        Method::RowwiseAdagrad { initial_accumulator, eps } if C::ARE_ROWS => {
            let (initial, eps) = (initial_accumulator as f32, eps as f32);
            cells.each(
                (1, 1),
                #[inline(always)]
                |cell, gradient| {
                    let (weights, sum) = cell.split_at_mut(gradient.len());
                    sum[0] += mean_square(weights, gradient, decay);
                    let size = rate / ((sum[0] + initial).sqrt() + eps);
                    in_blocks(weights, gradient, decay, &|[w], g| [w - size * g]);
                },
            );
        }
        Method::Adagrad { initial_accumulator, eps }
        | Method::RowwiseAdagrad { initial_accumulator, eps } => {
            let (initial, eps) = (initial_accumulator as f32, eps as f32);
            each(cells, decay, |[w, sum], g| {
                let sum = sum + g * g;
                [w - rate * g / ((sum + initial).sqrt() + eps), sum]
            });
        }
        Method::RmsProp { alpha, eps, momentum: 0.0, centered: false } => {
            let (average, eps) = (Average::new(alpha), eps as f32);
            each(cells, decay, |[w, square], g| {
                let square = average.with(square, g * g);
                [w - rate * g / (square.sqrt() + eps), square]
            });
        }
        Method::RmsProp { alpha, eps, momentum, centered } => {
            let (average, eps, momentum) = (Average::new(alpha), eps as f32, momentum as f32);
            each(cells, decay, |[w, square, mean, velocity], g| {
                let square = average.with(square, g * g);
                let mean = if centered { average.with(mean, g) } else { 0.0 };
                // Rounding can take the variance just below zero.
                let variance = (square - mean * mean).max(0.0);
                let velocity = momentum * velocity + g / (variance.sqrt() + eps);
                [w - rate * velocity, square, mean, velocity]
            });
        }
        // FTRL divides by the rate.
        Method::Ftrl { .. } if rate == 0.0 => each(cells, decay, |[w, z, n], _| [w, z, n]),
        Method::Ftrl { beta, l1, l2 } => {
            let (beta, l1, l2) = (beta as f32, l1 as f32, l2 as f32);
            // The weights are solved afresh from alpha, so a factor on it would shrink them, not the step.
            let (alpha, factor) = (rule.scaled.0 as f32, rule.scaled.1 as f32);
            each(cells, decay, |[w, z, n], g| {
                let next_n = n + g * g;
                let z = z + factor * g - (next_n.sqrt() - n.sqrt()) / alpha * w;
                let solved = (l1.copysign(z) - z) / ((beta + next_n.sqrt()) / alpha + l2);
                [if z.abs() <= l1 { 0.0 } else { solved }, z, next_n]
            });
        }
    }
}

/// Of a row's decayed gradient.
#[inline(always)]
fn mean_square(weights: &[f32], gradient: &[Unaligned], decay: f32) -> f32 {
    // Several sums, since one would make each addition wait for the last.
    let mut sums = [0.0; 8];
    for (weights, gradient) in weights.chunks(sums.len()).zip(gradient.chunks(sums.len())) {
        for ((sum, w), &g) in sums.iter_mut().zip(weights).zip(gradient) {
            let g = f32::from_ne_bytes(g) + decay * w;
            *sum += g * g;
        }
    }
    sums.iter().sum::<f32>() / weights.len() as f32
}

/// An exponential moving average.
#[derive(Clone, Copy)]
struct Average {
    keep: f32,
    take: f32,
}

impl Average {
    #[inline(always)]
    fn new(keep: f64) -> Self {
        Self { keep: keep as f32, take: (1.0 - keep) as f32 }
    }

    #[inline(always)]
    fn with(self, average: f32, value: f32) -> f32 {
        self.keep * average + self.take * value
    }
}

/// Maps each weight, with its `N - 1` values of state and its decayed gradient, through `step`.
#[inline(always)]
fn each<const N: usize>(cells: impl Cells, decay: f32, step: impl Fn([f32; N], f32) -> [f32; N]) {
    cells.each(
        (N, 0),
        #[inline(always)]
        |cell, gradient| in_blocks(cell, gradient, decay, &step),
    );
}

#[inline(always)]
fn in_blocks<const N: usize>(
    cell: &mut [f32],
    gradient: &[Unaligned],
    decay: f32,
    step: &impl Fn([f32; N], f32) -> [f32; N],
) {
    assert_eq!(cell.len(), N * gradient.len());
    // Fixed-size blocks, because rows are too short for the compiler's own loop unrolling.
    let mut at = 0;
    while at + 16 <= gradient.len() {
        block::<N, 16>(cell, gradient, at, decay, step);
        // Or the compiler vectorizes SGD across blocks too, with gathers, at a tenth of the speed.
        std::hint::black_box(());
        at += 16;
    }
    while at + 4 <= gradient.len() {
        block::<N, 4>(cell, gradient, at, decay, step);
        at += 4;
    }
    while at < gradient.len() {
        block::<N, 1>(cell, gradient, at, decay, step);
        at += 1;
    }
}

#[inline(always)]
fn block<const N: usize, const LANES: usize>(
    cell: &mut [f32],
    gradient: &[Unaligned],
    at: usize,
    decay: f32,
    step: &impl Fn([f32; N], f32) -> [f32; N],
) {
    let len = gradient.len();
    let gradient = &gradient[at..][..LANES];
    let mut slots = [[0.0; LANES]; N];
    for (index, slot) in slots.iter_mut().enumerate() {
        slot.copy_from_slice(&cell[index * len + at..][..LANES]);
    }
    for lane in 0..LANES {
        let before: [f32; N] = std::array::from_fn(|index| slots[index][lane]);
        let after = step(before, f32::from_ne_bytes(gradient[lane]) + decay * before[0]);
        for (slot, value) in slots.iter_mut().zip(after) {
            slot[lane] = value;
        }
    }
    for (index, slot) in slots.iter().enumerate() {
        cell[index * len + at..][..LANES].copy_from_slice(slot);
    }
}
