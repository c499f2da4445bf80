"""The flat vector on a GPU. A step copies what was pulled, fetches its results, and waits once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._variables import FlatVector, Floats, Variable, changed_in_place, loses_digits

# Each variable starts at a multiple of this.
_BLOCK = 16
# Of the flat vector: where a run starts and ends, and its values if they have been sent ahead.
Run = tuple[int, int, Tensor | None]
# The values that were asked for, and for each variable what is pushed of it.
Fetched = tuple[list[Floats | None], list[Floats | None]]


class GpuVector(FlatVector):
    """Pulls land in pinned memory, and only the parts that they wrote are copied to the device."""

    def __init__(
        self,
        variables: Sequence[Variable],
        starts: Sequence[int],
        length: int,
        device: torch.device,
    ) -> None:
        super().__init__(variables, starts, length, device)
        bounds = [(place.start, place.stop) for _, place, _ in self._slots]
        blocks = -(-torch.tensor(bounds, dtype=torch.int64).view(-1, 2) // _BLOCK)
        self._bounds = blocks.T.contiguous().to(device)
        self._copy = self._flat
        # A buffer that has ever changed is fetched with the gradients, in case it has again.
        self._moving: set[int] = set()

    def send(self, start: int, end: int) -> Run:
        return start, end, self._host[start:end].to(self._flat.device, non_blocking=True)

    def land(self, runs: Sequence[Run]) -> None:
        for start, end, sent in runs:
            source = self._host[start:end] if sent is None else sent
            self._flat[start:end].copy_(source, non_blocking=True)

    def checksums(self) -> list[int]:
        """They would take a wait. `fetch` finds a write to a parameter instead."""
        return [0] * len(self._filled)

    def _remember_buffers(self) -> None:
        self._copy = self._flat.clone()

    def restore(self) -> None:
        for (variable, _, _), has_changed in zip(self._slots, self._changes().tolist()):
            if has_changed and variable.learns:
                raise changed_in_place(variable.names[0])
        self._flat.copy_(self._copy)

    def _changes(self) -> Tensor:
        """For each variable, whether any of its bits has changed. It takes a few kernels in all."""
        now, before = (all.view(torch.int32).view(-1, _BLOCK) for all in (self._flat, self._copy))
        so_far = torch.nn.functional.pad((now != before).any(1).cumsum(0), (1, 0))
        starts, ends = (so_far.index_select(0, bounds) for bounds in self._bounds)
        return ends > starts

    def fetch(self, more: Sequence[Tensor | None]) -> Callable[[], Fetched]:
        """Start one transfer of all that is pushed, and of `more`. The result waits for it."""
        pushed: list[Tensor | None] = []
        inexact: dict[int, Tensor] = {}
        for number, (variable, _, view) in enumerate(self._slots):
            if variable.learns:
                pushed.append(variable.take_gradient())
                continue
            now = variable.buffer(view.shape)
            if now.data_ptr() != view.data_ptr():
                view.copy_(now)
            if (lost := loses_digits(variable, now)) is not None:
                inexact[number] = lost.any()
            pushed.append(view if number in self._moving else None)
        parts = [self._changes(), *inexact.values(), *more, *pushed]
        present = [part.detach().float().reshape(-1) for part in parts if part is not None]
        arriving = torch.cat(present).to("cpu", non_blocking=True)
        sizes = [len(part) for part in present]

        def finish() -> Fetched:
            torch.accelerator.synchronize(self._flat.device)
            arrays = (part.numpy() for part in arriving.split(sizes))
            changes = next(arrays)
            for number in inexact:
                if next(arrays)[0]:
                    variable, _, view = self._slots[number]
                    variable.refuse_rounding(variable.buffer(view.shape))
            others = [None if part is None else next(arrays) for part in more]
            update = [None if part is None else next(arrays) for part in pushed]
            for number, (variable, _, view) in enumerate(self._slots):
                if variable.learns:
                    if changes[number]:
                        raise changed_in_place(variable.names[0])
                elif not changes[number]:
                    update[number] = None
                elif number not in self._moving:
                    # Only its first change takes a transfer of its own.
                    update[number] = view.reshape(-1).cpu().numpy()
                    self._moving.add(number)
            return others, update

        return finish
