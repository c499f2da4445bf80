"""A linear layer with ReLU, in gradhive's own loops where those are the faster."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd import forward_ad

from ._native import LinearLoops


def linear_relu(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`relu(linear(input, weight, bias))`, but for rounding.

    On one CPU thread it skips the products with zeros, which ReLU leaves in most of its outputs and
    gradients. Change the result only out of place.
    """
    # TorchScript doesn't read a branch with just this condition.
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        output = _in_own_loops(input, weight, bias)
        if output is not None:
            return output
    return nn.functional.linear(input, weight, bias).relu_()


def _is_followed() -> bool:
    """Whether a tracer or a transform is at work, which would see only PyTorch's operations."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    )


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cpu, tensor.dtype, tensor.layout) == (True, torch.float32, torch.strided)
        and not tensor.is_nested
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        and tensor.numel() > 0
    )


def _in_own_loops(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if _is_followed() or not (_is_plain(input) and _is_plain(weight) and weight.dim() == 2):
        return None
    units, width = weight.shape
    bias = weight.new_zeros(units) if bias is None else bias
    suits = (
        _is_plain(bias)
        and (bias.shape, input.shape[-1:]) == ((units,), (width,))
        and torch.get_num_threads() == 1
        and not torch.is_autocast_enabled("cpu")
    )
    loops = LinearLoops.suiting(units, width) if suits else None
    output: Tensor | None = _LinearRelu.apply(input, weight, bias, loops) if loops else None
    return output


def _array(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.contiguous().numpy(force=True)


class _LinearRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, loops: LinearLoops
    ) -> Tensor:
        output = input.new_empty((*input.shape[:-1], len(bias)))
        loops.forward(_array(input), _array(weight), _array(bias), output.numpy())
        ctx.loops = loops
        ctx.save_for_backward(input, weight, output)
        return output

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        input, weight, output = ctx.saved_tensors
        units, width = weight.shape
        # With gradients on, these will be differentiated in turn.
        if torch.is_grad_enabled() or _is_followed() or not _is_plain(slopes):
            passed = slopes.masked_fill(output <= 0, 0)
            rows = passed.reshape(-1, units)
            return passed @ weight, rows.T @ input.reshape(-1, width), rows.sum(0), None
        of_input = input.new_empty(input.shape) if ctx.needs_input_grad[0] else None
        of_weight, of_bias = weight.new_empty(weight.shape), weight.new_empty(units)
        ctx.loops.backward(
            [_array(each) for each in (input, weight, output, slopes)],
            None if of_input is None else of_input.numpy(),
            of_weight.numpy(),
            of_bias.numpy(),
        )
        return of_input, of_weight, of_bias, None
