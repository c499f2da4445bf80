"""Lays a module's parameters and buffers over the flat vector that pulls are written to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ._native import Error

Floats = NDArray[np.float32]


@dataclass
class Variable:
    tensor: Tensor
    learns: bool
    # A tied one has several of each.
    names: list[str] = field(default_factory=list)
    homes: list[tuple[nn.Module, str]] = field(default_factory=list)

    def take_gradient(self) -> Tensor | None:
        """A parameter's, flat, if it got one."""
        now = getattr(*self.homes[0])
        if now is not self.tensor:
            name = self.names[0]
            raise Error(f"the parameter `{name}` was replaced; make parameters in `__init__`")
        gradient, now.grad = now.grad, None
        return None if gradient is None else gradient.detach().to_dense().contiguous().view(-1)

    def buffer(self, shape: torch.Size) -> Tensor:
        """What the model now has under its name, if it doesn't learn."""
        name = self.names[0]
        now: Tensor | None = getattr(*self.homes[0])
        if now is None or now.shape != shape:
            raise Error(f"the buffer `{name}` must keep its shape, {list(shape)}")
        if now.is_leaf and now.grad is not None:
            raise Error(f"`{name}` was frozen when `__init__` ended, so it has no optimizer")
        return now.detach()

    def refuse_rounding(self, now: Tensor) -> None:
        """Servers keep float32, in which a count sticks at 2^24 and a small increment vanishes."""
        if (is_lost := loses_digits(self, now)) is not None and is_lost.any():
            raise Error(
                f"the {now.dtype} buffer `{self.names[0]}` has become {now[is_lost][0].item()}, "
                "which float32 can't hold, as the servers need; make it float32 if it may be "
                "rounded, or count in larger units"
            )


def loses_digits(variable: Variable, now: Tensor) -> Tensor | None:
    """Which of a buffer's values float32 can't hold, unless none of them can matter."""
    module, attribute = variable.homes[0]
    # With a momentum, as by default, BatchNorm never reads its count.
    is_unread = attribute == "num_batches_tracked" and getattr(module, "momentum", None) is not None
    if is_unread or variable.tensor.dtype == torch.float32:
        return None
    # NaN equals nothing, and is reported with the rest of the update.
    return (now.float().to(now.dtype) != now) & ~now.isnan()


def changed_in_place(name: str) -> Error:
    return Error(
        f"it changed `{name}` in place, which only the servers may do; compute with a "
        "changed copy, such as `weight.clamp(-1, 1)`, and leave out any `max_norm`"
    )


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
        # In whole blocks, so that it can be read as wider words.
        blocks, is_on_gpu = -(-length // 16), device.type != "cpu"
        self._host = torch.zeros(16 * blocks, dtype=torch.float32, pin_memory=is_on_gpu)
        self._flat = torch.zeros_like(self._host, device=device) if is_on_gpu else self._host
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
        for variable, _, view in self._slots:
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
        self._remember_buffers()

    def _remember_buffers(self) -> None:
        for variable, place, _ in self._slots:
            if not variable.learns:
                self._before[id(variable)] = self.values[place].copy()

    def restore(self) -> None:
        """Undo what an evaluation did to the buffers: the next may not pull them again."""
        for variable, place, _ in self._slots:
            if not variable.learns:
                self.values[place] = self._before.pop(id(variable))

    def update(self) -> list[Floats | None]:
        """Each parameter's gradient if it got one, and each buffer's value if it changed."""
        return [self._pushed(*slot) for slot in self._slots]

    def _pushed(self, variable: Variable, place: slice, view: Tensor) -> Floats | None:
        if variable.learns:
            gradient = variable.take_gradient()
            return None if gradient is None else gradient.numpy()
        now = variable.buffer(view.shape)
        variable.refuse_rounding(now)
        array = now.float().contiguous().view(-1).numpy()
        if np.array_equal(array, self._before.pop(id(variable))):
            return None
        self.values[place] = array
        # A copy, since the next pull writes over it.
        return array.copy()
