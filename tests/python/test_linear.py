"""`linear_relu` against PyTorch, in small whole numbers, whose sums are exact in any order."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from gradhive import linear_relu

NEEDS_JIT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has dropped it")


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def in_pytorch(input, weight, bias):
    return torch.nn.functional.linear(input, weight, bias).relu()


def whole(*shape):
    return torch.randint(-2, 3, shape).float()


def leaves(shape, units=5):
    return [
        each.requires_grad_() for each in (whole(*shape), whole(units, shape[-1]), whole(units))
    ]


def is_ours(output):
    return "LinearRelu" in output.grad_fn.name()


@pytest.mark.parametrize("shape", [(7,), (1, 1), (300, 70), (3, 4, 17)])
@pytest.mark.parametrize("frozen", [None, 0, 1, 2])
def test_outputs_and_gradients_are_pytorchs(shape, frozen):
    tensors = leaves(shape, 33)
    tensors[1] = tensors[1].T.contiguous().T
    if frozen is not None:
        tensors[frozen] = tensors[frozen].detach()
    ours, theirs = linear_relu(*tensors), in_pytorch(*tensors)
    assert is_ours(ours) and torch.equal(ours, theirs)
    sources, slopes = [each for each in tensors if each.requires_grad], whole(*ours.shape)
    found, expected = (torch.autograd.grad(each, sources, slopes) for each in (ours, theirs))
    assert all(map(torch.equal, found, expected))


def test_a_penalty_on_gradients_is_learnt_as_in_pytorch():
    tensors = leaves((2, 6, 7))

    def of_penalty(layer):
        slopes = torch.autograd.grad(layer(*tensors).square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(each.abs().sum() for each in slopes), tensors)

    assert all(map(torch.equal, of_penalty(linear_relu), of_penalty(in_pytorch)))


def test_other_layers_are_left_to_pytorch():
    plain = leaves((4, 7))
    for tensors in (leaves((0, 7)), leaves((4, 500), 500), [each.double() for each in plain]):
        output = linear_relu(*tensors)
        assert not is_ours(output) and torch.equal(output, in_pytorch(*tensors))
    with torch.autocast("cpu", torch.bfloat16):
        assert linear_relu(*plain).dtype == torch.bfloat16
    assert torch.equal(torch.vmap(linear_relu, (0, None, None))(*plain), in_pytorch(*plain))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        linear_relu(whole(4, 6), *plain[1:])
    torch.set_num_threads(2)
    assert not is_ours(linear_relu(*plain))


def test_the_bias_is_optional():
    input, weight, _ = leaves((4, 7))
    output = linear_relu(input, weight)
    assert is_ours(output) and torch.equal(output, in_pytorch(input, weight, None))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "record",
    [
        lambda tensors: make_fx(linear_relu)(*tensors),
        pytest.param(lambda tensors: torch.jit.trace(linear_relu, tensors), marks=NEEDS_JIT),
        pytest.param(lambda _: torch.jit.script(linear_relu), marks=NEEDS_JIT),
        lambda _: torch.compile(linear_relu, backend="eager", fullgraph=True),
        lambda _: lambda *tensors: checkpoint(linear_relu, *tensors, use_reentrant=False),
    ],
    ids=["make_fx", "trace", "script", "compile", "checkpoint"],
)
def test_a_recorded_layer_works_on_other_tensors(record):
    layer, tensors = record(leaves((4, 7))), leaves((4, 7))
    ours, theirs = layer(*tensors), in_pytorch(*tensors)
    found, expected = (torch.autograd.grad(each.sum(), tensors) for each in (ours, theirs))
    assert torch.equal(ours, theirs) and all(map(torch.equal, found, expected))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_jacobian_in_one_pass_is_pytorchs(strategy):
    tensors = tuple(leaves((4, 7)))
    found, expected = (
        torch.autograd.functional.jacobian(layer, tensors, vectorize=True, strategy=strategy)
        for layer in (linear_relu, in_pytorch)
    )
    assert all(map(torch.equal, found, expected))
