//! Against libtorch, in small whole numbers: sums are then exact in any order, and pools have ties.

use std::cell::RefCell;

use gradhive_core::random::{Purpose, Rng};

use super::*;

type Layer = fn(&Tensor, &Tensor, &Tensor) -> Tensor;

const LINEAR: [Layer; 2] = [linear_relu, |x, weight, bias| x.linear(weight, Some(bias)).relu()];
const CONV: [Layer; 2] =
    [|x, weight, bias| conv::in_own_loops(x, weight, bias).unwrap(), conv::in_libtorch];

fn whole(shape: &[i64]) -> Tensor {
    // libtorch's own generator is shared with the tests that run beside this one.
    thread_local!(static RNG: RefCell<Rng> = RefCell::new(Rng::new(1, Purpose::Row, &[])));
    tch::set_num_threads(1);
    let draw = |_| RNG.with_borrow_mut(|rng| rng.below(5)) as f32 - 2.0;
    Tensor::from_slice(&Vec::from_iter((0..shape.iter().product()).map(draw))).view(shape)
}

fn leaves(input: &[i64], weight: &[i64]) -> Three<Tensor> {
    [input, weight, &weight[..1]].map(|shape| whole(shape).set_requires_grad(true))
}

fn small_cases() -> [([Layer; 2], Three<Tensor>); 2] {
    [(LINEAR, leaves(&[5, 7], &[3, 7])), (CONV, leaves(&[2, 2, 6, 6], &[17, 2, 3, 3]))]
}

fn assert_same(layers: [Layer; 2], tensors @ [x, weight, bias]: &Three<Tensor>, case: i64) {
    let [ours, theirs] = layers.map(|layer| layer(x, weight, bias));
    assert!(ours.equal(&theirs), "case {case}");
    let slopes = whole(&ours.size());
    let sources = Vec::from_iter(tensors.iter().filter(|tensor| tensor.requires_grad()));
    let [ours, theirs] = [ours, theirs].map(|output| {
        Tensor::run_backward(&[(output * &slopes).sum(Kind::Float)], &sources, false, false)
    });
    assert!(ours.iter().zip(theirs).all(|(ours, theirs)| ours.equal(&theirs)), "case {case}");
}

#[test]
fn a_linear_layers_outputs_and_gradients_are_libtorchs() {
    for case in 0..150 {
        let (records, width, units) = (1 + case * 37 % 600, 1 + case * 11 % 170, 1 + case * 7 % 90);
        let shapes = [&[records, width][..], &[2, records, width], &[width], &[width, records]];
        let [x, weight, bias] = leaves(shapes[case as usize % 4], &[units, width]);
        let x = if case % 4 == 3 { x.tr() } else { x };
        let x = if case % 3 == 0 { x.relu() } else { x };
        let mut tensors = [x, weight, bias];
        if let Some(frozen) = tensors.get_mut(case as usize % 5) {
            *frozen = frozen.detach();
        }
        assert_same(LINEAR, &tensors, case);
    }
}

#[test]
fn a_convolutions_outputs_and_gradients_are_libtorchs() {
    for case in 0..150 {
        let (channels, filters) = ([1, 3, 2, 32][case as usize % 4], 1 + case * 5 % 48);
        let (tall, wide) = (1 + case % 5, [3, 3, 1, 4, 2, 3, 3][case as usize % 7]);
        let images = [1 + case % 6, channels, tall + 1 + case % 11, wide + 1 + case % 13];
        let [x, weight, bias] = leaves(&images, &[filters, channels, tall, wide]);
        assert_same(CONV, &[x.set_requires_grad(case % 3 > 0), weight, bias], case);
    }
}

#[test]
fn a_penalty_on_gradients_is_learnt_as_in_libtorch() {
    for (layers, tensors) in small_cases() {
        let [x, weight, bias] = &tensors;
        let [ours, theirs] = layers.map(|layer| {
            let loss = layer(x, weight, bias).square().sum(Kind::Float);
            let slopes = Tensor::run_backward(&[loss], &[x], true, true).remove(0);
            let penalty = slopes.abs().sum(Kind::Float);
            Tensor::run_backward(&[penalty], &tensors, false, false)
        });
        assert!(ours.iter().zip(theirs).all(|(ours, theirs)| ours.equal(&theirs)));
    }
}

#[test]
fn a_layer_that_is_frozen_or_under_no_grad_asks_for_no_gradient() {
    for ([layer, _], tensors) in small_cases() {
        let learns = |[x, weight, bias]: &Three<Tensor>| layer(x, weight, bias).requires_grad();
        assert!(learns(&tensors) && !tch::no_grad(|| learns(&tensors)));
        assert!(!learns(&tensors.map(|own| own.detach())));
    }
}

#[test]
fn an_output_that_was_changed_in_place_is_refused() {
    for ([layer, _], [x, weight, bias]) in small_cases() {
        let loss = layer(&x, &weight, &bias).exp_().sum(Kind::Float);
        let error = Tensor::f_run_backward(&[loss], &[weight], false, false).unwrap_err();
        assert!(error.to_string().contains("modified by an inplace operation"), "{error}");
    }
}

#[test]
fn zeros_that_have_no_memory_are_a_gradient_like_any_other() {
    for ([layer, _], tensors) in small_cases() {
        let loss = layer(&tensors[0], &tensors[1], &tensors[2]).sgn().sum(Kind::Float);
        let gradients = Tensor::run_backward(&[loss], &tensors, false, false);
        assert!(gradients.iter().zip(&tensors).all(|(found, of)| found.equal(&of.zeros_like())));
    }
}

#[test]
fn an_input_that_autograd_refuses_is_the_models_error() {
    let [x, weight, bias] = leaves(&[4, 7], &[3, 7]);
    let mut x = x * 2;
    let stale = x.chunk(2, 0).remove(0);
    let _ = x.relu_();
    let outcome = gradhive_model::engine::guarded(|| Ok(linear_relu(&stale, &weight, &bias)));
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("is a view and its base"), "{error}");
}

#[test]
fn a_nan_is_not_hidden() {
    let [_, weight, bias] = leaves(&[1], &[17, 1, 3, 3]);
    for place in 0..16 {
        let images = whole(&[1, 1, 4, 4]).relu();
        let _ = images.view(-1).get(place).fill_(f64::NAN);
        let linear = linear_relu(&images.view(-1), &whole(&[17, 16]), &bias);
        for output in [linear, CONV[0](&images, &weight, &bias)] {
            assert!(bool::try_from(output.isnan().all()).unwrap());
        }
    }
}

#[test]
fn other_layers_are_left_to_libtorch() {
    let is_taken = |images: &[i64], weight: &[i64], kind| {
        let [x, weight, bias] = leaves(images, weight).map(|own| own.to_kind(kind));
        conv::in_own_loops(&x, &weight, &bias).is_some()
    };
    let (images, weight) = (&[2, 1, 8, 8], &[4, 1, 3, 3]);
    assert!(is_taken(images, weight, Kind::Float));
    assert!(!is_taken(images, weight, Kind::Double));
    assert!(!is_taken(images, &[30_000, 1, 3, 3], Kind::Float));
    for odd in [&[2, 2, 8, 8][..], &[2, 1, 3, 8], &[0, 1, 8, 8], &[1, 8, 8]] {
        assert!(!is_taken(odd, weight, Kind::Float));
    }
    let _autocast = Autocast::new(gradhive_core::settings::Precision::Bf16, Device::Cpu);
    assert!(!is_taken(images, weight, Kind::Float));
}
