"""Runs a `torch.nn.Module` on a GPU. `crates/torch` does the same for Rust models."""

import os
from collections.abc import Callable
from typing import Any

import torch

from ._context import Context
from ._engine import Engine, LossValue
from ._gpu_context import GpuBatch, GpuContext, Layout, Span
from ._gpu_vector import GpuVector, Run
from ._native import Declaration, Error, Minibatch
from ._variables import Floats

# The loss, what is pushed of each variable, each table's gradient, and the takes that were used.
_Update = tuple[LossValue, list[Floats | None], list[Floats | None], list[int]]


def count_gpus() -> int:
    if not torch.accelerator.is_available():
        raise Error(f"torch {torch.__version__} finds no CUDA device")
    return torch.accelerator.device_count()


class GpuEngine(Engine):
    _vector: GpuVector
    _vector_type = GpuVector
    _uncompiled = (*Engine._uncompiled, GpuBatch, GpuContext)

    def __init__(self, job_json: str, declaration: Declaration, gpu: int) -> None:
        accelerator = torch.accelerator.current_accelerator()
        assert accelerator is not None
        device = torch.device(accelerator.type, gpu)
        torch.accelerator.set_device_index(gpu)
        # Older versions of torch need this for matrix products to come out the same every time.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.deterministic = True
        # Or a convolution's inputs are rounded to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
        self._stream = torch.Stream(device)
        self._pinned = torch.empty(0, dtype=torch.float32)
        self._next: tuple[list[Run], torch.Tensor, Layout]
        super().__init__(job_json, declaration, device)

    def _seed(self, seed: int) -> None:
        super()._seed(seed)
        torch.get_device_module(self._device).manual_seed(seed)

    def pin(self, length: int) -> Floats:
        """New memory for the rows and the inputs."""
        self._pinned = torch.empty(length, dtype=torch.float32, pin_memory=True)
        return self._pinned.numpy()

    def upload(self, runs: list[Span], layout: tuple[Any, ...], is_ahead: bool) -> None:
        """Start the next minibatch's copies, on a second stream if the last is still running."""
        placed, usual = Layout(*layout), torch.accelerator.current_stream(self._device)
        torch.accelerator.set_stream(self._stream if is_ahead else usual)
        try:
            dense = [self._vector.send(*run) if is_ahead else (*run, None) for run in runs]
            sent = self._pinned[: placed.inputs[1]].to(self._device, non_blocking=True)
        finally:
            torch.accelerator.set_stream(usual)
        self._next = (dense, sent, placed)

    def wait(self) -> None:
        torch.accelerator.synchronize(self._device)

    def still_computes(self) -> bool:
        return torch.ones(1, device=self._device).item() == 1

    def _begin(self, minibatch: Minibatch, seed: int, epoch: int, training: bool) -> Context:
        # Kept until the next begins, since its memory would go to the other stream while in use.
        self._in_use = self._next
        self._vector.land(self._in_use[0])
        return super()._begin(minibatch, seed, epoch, training)

    def _context(self, minibatch: Minibatch, training: bool) -> Context:
        _, sent, layout = self._in_use
        return GpuContext(GpuBatch(minibatch, self._schema, sent, layout), training)

    def launch(
        self, minibatch: Minibatch, seed: int, epoch: int, standard_units: bool, training: bool
    ) -> Callable[[], _Update]:
        """As `train`, but it waits for nothing until its result is called."""
        cx, loss = self._differentiate(minibatch, seed, epoch, standard_units, training)
        assert isinstance(cx, GpuContext)
        fetch = self._vector.fetch([loss.mean, *(rows.grad for rows in cx._leaves)])
        denominator, used = float(loss.denominator), cx._used

        def finish() -> _Update:
            (mean, *tables), dense = fetch()
            assert mean is not None
            return (float(mean[0]), denominator), dense, tables, used

        return finish
