"""A minibatch as a model's inputs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import _native
from ._batch import Batch, on_device

Floats = NDArray[np.float32]
# Of one gather's vectors, and of any scores.
_Gradients = list[Tensor | None]
# Autograd follows a function only if one of its inputs needs a gradient.
_ANCHOR = torch.zeros((), requires_grad=True)


class Sequence(NamedTuple):
    """The rows of a multi-valued feature, padded to the longest list in the batch."""

    rows: Tensor
    """`[records, length, width]`: each row times its weight, then zeros."""
    mask: Tensor
    """`[records, length]`: true where there is a row."""

    def mean(self) -> Tensor:
        """`[records, width]`: the mean of each record's rows, or zeros if it has none."""
        return self.rows.sum(1) / self.mask.sum(1, keepdim=True).clamp_min(1)


def _empty(shape: list[int]) -> Floats:
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


class _Gathered(torch.autograd.Function):
    """Arrays as tensors over the same memory. Unlike leaves, they may be changed in place."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, arrays: list[Floats], sums: _Gradients) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.sums = sums
        return tuple(map(torch.from_numpy, arrays))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        for place, gradient in enumerate(gradients):
            if gradient is not None:
                earlier = ctx.sums[place]
                ctx.sums[place] = gradient if earlier is None else earlier + gradient
        return None, None, None


class Context:
    """Gives `forward` its inputs.

    Gradients flow back to the rows behind any embedding taken from here. A row that the loss
    doesn't depend on is not updated.
    """

    def __init__(self, batch: Batch, training: bool) -> None:
        self._batch, self._minibatch = batch, batch._minibatch
        self._sums: list[_Gradients] = []
        self.device = batch._device
        self.training = training

    def dense(self) -> Tensor:
        """`[records, dense_width]`: all dense features side by side."""
        return self._batch.dense()

    def feature(self, name: str) -> Tensor:
        """One dense feature: `[records]`, followed by its own shape."""
        start, features = 0, self._batch.schema.dense
        for feature in features:
            if feature.name == name:
                own = self.dense()[:, start : start + feature.width]
                return own.reshape(self._batch.records, *feature.shape)
            start += feature.width
        known = [feature.name for feature in features]
        raise _native.Error(_native.unknown_name("dense feature", name, known))

    def table(self, name: str) -> Tensor:
        """`[records, features, width]`: each feature's row, or the weighted sum of its rows."""
        return self._keep(*self._minibatch.table(_empty, name, None, False))[0]

    def table_columns(self, name: str, start: int, end: int) -> Tensor:
        """As `table`, for the columns from `start` up to `end` of each row."""
        return self._keep(*self._minibatch.table(_empty, name, (start, end), False))[0]

    def table_pairs(self, name: str, start: int, end: int) -> tuple[Tensor, Tensor]:
        """`table_columns`, and `[records, 1]`: the sum of the dot products of all their pairs."""
        vectors, term = self._keep(*self._minibatch.table(_empty, name, (start, end), True))
        return vectors, term

    def factorization(self, name: str) -> tuple[Tensor, Tensor]:
        """DeepFM's inputs, from a table whose rows are each a vector followed by one weight.

        Returns `[records, values]`: each record's vectors and then its dense features; and
        `[records, 1]`: the sum of its weights and of the dot products of all pairs of its vectors.
        """
        dim, fused = self._minibatch.machine(_empty, name)
        if fused is not None:
            joined, score = self._keep(*fused)
            return joined, score
        return self._factorize_in_parts(name, dim)

    def _factorize_in_parts(self, name: str, dim: int) -> tuple[Tensor, Tensor]:
        vectors, pairs = self.table_pairs(name, 0, dim)
        weights = self.table_columns(name, dim, dim + 1).sum(1)
        return torch.cat([vectors.flatten(1), self.dense()], 1), weights + pairs

    def embedding(self, feature: str) -> Tensor:
        """`[records, width]`: the row of one feature, or the weighted sum of its rows."""
        return self._keep(self._minibatch.embedding(_empty, feature), None)[0].squeeze(1)

    def sequence(self, feature: str) -> Sequence:
        """The rows of one feature, in order and not pooled."""
        return self._sequence(None, feature)

    def _sequence(self, of_table: str | None, feature: str) -> Sequence:
        rows, lengths = self._minibatch.sequence(_empty, feature, of_table)
        mask = on_device(np.arange(rows.shape[1]) < lengths[:, None], self.device)
        return Sequence(self._keep(rows, None)[0], mask)

    def negatives(self) -> Tensor:
        """`[negatives, width]`: the row of each item that `Batch.sample_negatives` drew."""
        count = self._minibatch.count_negatives()
        return self.sequence("negatives").rows.flatten(0, 1)[:count]

    def _keep(self, vectors: Floats, scores: Floats | None) -> list[Tensor]:
        arrays = [vectors] if scores is None else [vectors, scores]
        self._sums.append([None, None])
        return list(_Gathered.apply(_ANCHOR, arrays, self._sums[-1]))

    def _gradients(self) -> list[list[Floats | None]]:
        def flat(gradient: Tensor | None) -> Floats | None:
            return None if gradient is None else gradient.detach().contiguous().view(-1).numpy()

        return [[flat(gradient) for gradient in pair] for pair in self._sums]
