"""Lays a module's parameters and buffers over the flat vector that pulls are written to."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ._native import Error

Floats = NDArray[np.float32]
# Makes the CPU take a GPU's path, so that it can be tested anywhere.
_FORCE_VARIABLE = "GRADHIVE_GPU_PATH"


@dataclass
class Variable:
    tensor: Tensor
    learns: bool
    # A tied one has several of each.
    names: list[str] = field(default_factory=list)
    homes: list[tuple[nn.Module, str]] = field(default_factory=list)


def find_variables(model: nn.Module) -> list[Variable]:
    """What the model's `state_dict` holds, in the order of their names."""
    found: dict[int, Variable] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is None or attribute in module._non_persistent_buffers_set:
                continue
            # `torch.compile` puts its argument under that name.
            name = f"{path}.{attribute}".replace("_orig_mod.", "").lstrip(".")
            learns = tensor.requires_grad and attribute in module._parameters
            _check(name, tensor, learns)
            variable = found.setdefault(id(tensor), Variable(tensor, learns))
            variable.names = sorted({*variable.names, name})
            variable.homes.append((module, attribute))
    places: dict[int, Variable] = {}
    for variable in found.values():
        other = places.setdefault(variable.tensor.data_ptr(), variable)
        if other is not variable and variable.tensor.numel() and (variable.learns or other.learns):
            raise Error(
                f"`{other.names[0]}` and `{variable.names[0]}` share memory but are two tensors; "
                "to tie them, assign the Parameter itself, and otherwise clone one"
            )
    _refuse_views(model, found)
    return sorted(found.values(), key=lambda variable: variable.names)


def _refuse_views(model: nn.Module, variables: dict[int, Variable]) -> None:
    """Variables move to the flat vector, so a view of one would keep its first values."""
    filled = (each for each in variables.values() if each.tensor.numel())
    owners = {each.tensor.untyped_storage().data_ptr(): each.names[0] for each in filled}
    for path, module in model.named_modules():
        for attribute, kept in [*vars(module).items(), *module._buffers.items()]:
            # The hook of `spectral_norm` makes its attribute anew for each call.
            if f"{attribute}_orig" in module._parameters:
                continue
            for tensor in kept if isinstance(kept, list | tuple) else [kept]:
                is_other = isinstance(tensor, Tensor) and id(tensor) not in variables
                if is_other and tensor.layout == torch.strided:
                    if owner := owners.get(tensor.untyped_storage().data_ptr()):
                        name = f"{path}.{attribute}".lstrip(".")
                        raise Error(f"`{name}` is a view of `{owner}`; take it in `forward`")


def _check(name: str, tensor: Tensor, learns: bool) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise Error(f"`{name}` has no values yet; give its size, or run its module in `__init__`")
    if learns and tensor.dtype != torch.float32:
        raise Error(f"`{name}` is {tensor.dtype}; make it float32, and see --compute-precision")
    is_plain = tensor.layout == torch.strided and not tensor.is_complex()
    is_whole = is_plain and not tensor.is_floating_point()
    if not (is_plain and tensor.isfinite().all()) or (
        is_whole and not torch.equal(tensor.float().to(tensor.dtype), tensor)
    ):
        raise Error(
            f"`{name}` has values that finite float32 can't hold, as the servers need; "
            "if it is a constant, use register_buffer(…, persistent=False)"
        )


class FlatVector:
    """On the CPU, float32 variables are views of the memory that pulls land in."""

    def __init__(
        self,
        variables: Sequence[Variable],
        starts: Sequence[int],
        length: int,
        device: torch.device,
    ) -> None:
        self._is_staged = device.type != "cpu" or _FORCE_VARIABLE in os.environ
        if self._is_staged:
            print(f"weights are staged for {device}", file=sys.stderr)
        # Of an even length, so that `checksums` can read it as 64-bit words.
        even = length + length % 2
        self._host = torch.zeros(even, dtype=torch.float32, pin_memory=device.type == "cuda")
        self._flat = torch.empty_like(self._host, device=device) if self._is_staged else self._host
        self.values: Floats = self._host.numpy()[:length]
        self._slots: list[tuple[Variable, slice, Tensor]] = []
        self._before: dict[int, Floats] = {}
        for variable, start in zip(variables, starts):
            place = slice(start, start + variable.tensor.numel())
            self._host[place] = variable.tensor.detach().reshape(-1)
            self._slots.append((variable, place, self._flat[place].view(variable.tensor.shape)))
        self._filled = [slot for slot in self._slots if slot[0].tensor.numel()]
        self._first_words = np.array([place.start // 2 for _, place, _ in self._filled], np.intp)

    def checksums(self) -> list[int]:
        """The sum of each variable's bits. Unlike a copy, it is cheap enough to take always."""
        if not self._filled:
            return []
        if self._is_staged:
            words = self._flat.view(torch.int64).tensor_split(self._first_words[1:].tolist())
            return torch.stack([own.sum() for own in words]).tolist()
        sums = np.add.reduceat(self._host.numpy().view(np.int64), self._first_words)
        return list(sums.tolist())

    def changed_parameter(self, before: Sequence[int]) -> str | None:
        """The name of one that the model has written to since it had these `checksums`."""
        for (variable, _, view), then, now in zip(self._filled, before, self.checksums()):
            if not variable.learns:
                continue
            # `weight.data = …` leaves the flat vector as it was.
            tensor = getattr(*variable.homes[0])
            is_moved = tensor.data_ptr() != view.data_ptr()
            if now != then or (is_moved and not torch.equal(tensor, view)):
                return variable.names[0]
        return None

    def begin(self) -> None:
        """Make the model compute with what was pulled."""
        if self._is_staged:
            self._flat.copy_(self._host)
        for variable, place, view in self._slots:
            tensor = variable.tensor
            if tensor.dtype != torch.float32:
                # The mean of the lanes' counts may be a hair off a whole number.
                pulled = view if tensor.is_floating_point() else view.round()
                tensor.data = pulled.to(tensor.dtype)
            elif tensor.data_ptr() != view.data_ptr() or tensor.shape != view.shape:
                tensor.data = view
            if not variable.learns:
                for module, attribute in variable.homes:
                    if getattr(module, attribute) is not tensor:
                        setattr(module, attribute, tensor)
                self._before[id(variable)] = self.values[place].copy()

    def restore(self) -> None:
        """Undo what an evaluation did to the buffers: the next may not pull them again."""
        for variable, place, _ in self._slots:
            if not variable.learns:
                self.values[place] = self._before.pop(id(variable))

    def update(self) -> list[Floats | None]:
        """Each parameter's gradient if it got one, and each buffer's value if it changed."""
        tensors = [self._pushed(variable, view) for variable, _, view in self._slots]
        present = [tensor for tensor in tensors if tensor is not None]
        if self._is_staged and present:
            present = list(torch.cat(present).cpu().split([len(tensor) for tensor in present]))
        arrays = (tensor.numpy() for tensor in present)
        update: list[Floats | None] = []
        for (variable, place, _), tensor in zip(self._slots, tensors):
            array = None if tensor is None else next(arrays)
            if array is not None and not variable.learns:
                if np.array_equal(array, self._before.pop(id(variable))):
                    array = None
                else:
                    # A copy, since the next pull writes over it.
                    array = self.values[place] = array.copy()
            update.append(array)
        return update

    @staticmethod
    def _pushed(variable: Variable, view: Tensor) -> Tensor | None:
        name, (module, attribute) = variable.names[0], variable.homes[0]
        now = getattr(module, attribute)
        if variable.learns:
            if now is not variable.tensor:
                raise Error(f"the parameter `{name}` was replaced; make parameters in `__init__`")
            gradient, now.grad = now.grad, None
            return None if gradient is None else gradient.detach().to_dense().contiguous().view(-1)
        if now is None or now.shape != view.shape:
            raise Error(f"the buffer `{name}` must keep its shape, {list(view.shape)}")
        if now.is_leaf and now.grad is not None:
            raise Error(f"`{name}` was frozen when `__init__` ended, so it has no optimizer")
        buffer: Tensor = now.detach().float().contiguous().view(-1)
        if variable.tensor.dtype != torch.float32:
            _refuse_rounding(variable, now.detach().reshape(-1), buffer)
        return buffer


def _refuse_rounding(variable: Variable, exact: Tensor, rounded: Tensor) -> None:
    """The servers keep float32, in which a count sticks at 2^24 and a small increment vanishes."""
    module, attribute = variable.homes[0]
    # With a momentum, as by default, BatchNorm never reads its count.
    if attribute == "num_batches_tracked" and getattr(module, "momentum", None) is not None:
        return
    # NaN equals nothing, and is reported with the rest of the update.
    is_lost = (rounded.to(exact.dtype) != exact) & ~exact.isnan()
    if is_lost.any():
        name, value = variable.names[0], exact[is_lost][0].item()
        raise Error(
            f"the {exact.dtype} buffer `{name}` has become {value}, "
            "which float32 can't hold, as the servers need; make it float32 if it may be rounded, "
            "or count in larger units"
        )
