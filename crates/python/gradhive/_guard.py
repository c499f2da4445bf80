"""Refuses what works in one process, but would silently be lost among many."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ._native import Error
from ._variables import FlatVector, Variable, changed_in_place

# Of each epoch. Each look walks the loss's whole graph.
_MINIBATCHES_WATCHED = 10


class Guard:
    def __init__(self, variables: Sequence[Variable], vector: FlatVector) -> None:
        self._variables, self._vector = variables, vector
        self._trained = 0

    def begin_epoch(self) -> None:
        self._trained = 0

    @contextmanager
    def forward(self) -> Iterator[None]:
        before = self._vector.checksums()
        yield
        if name := self._vector.changed_parameter(before):
            raise changed_in_place(name)

    @contextmanager
    def end_of_epoch(self) -> Iterator[None]:
        """Each worker runs that hook at another step, so no weight may depend on it."""
        before = _copies(self._variables)
        yield
        if name := _first_changed(self._variables, before):
            raise Error(f"`end_of_epoch` changed `{name}`; keep that in a plain attribute")

    def check_reached(self, loss: Tensor) -> None:
        """Every parameter behind the loss must be one that the servers hold."""
        self._trained += 1
        if self._trained > _MINIBATCHES_WATCHED:
            return
        known = {id(each.tensor) for each in self._variables}
        pending: list[Any] = [loss.grad_fn]
        visited = set()
        while pending:
            if (node := pending.pop()) is None or node in visited:
                continue
            visited.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, nn.Parameter) and id(leaf) not in known:
                raise Error(
                    f"the loss depends on a parameter of shape {list(leaf.shape)} that is not in "
                    "`state_dict()`; make all layers in `__init__`, with lists as nn.ModuleList"
                )


def _copies(variables: Sequence[Variable]) -> list[Tensor]:
    return [getattr(*each.homes[0]).detach().clone() for each in variables]


def _first_changed(variables: Sequence[Variable], before: Sequence[Tensor]) -> str | None:
    for each, earlier in zip(variables, before):
        # NaN equals nothing, and is reported where it reaches the loss.
        if not torch.equal(getattr(*each.homes[0]), earlier) and not earlier.isnan().any():
            return each.names[0]
    return None
