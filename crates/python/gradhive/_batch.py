"""A minibatch, by column."""

import datetime
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import _native
from ._native import Error
from ._schema import Schema


class Ids(NamedTuple):
    """The ids of one sparse feature: a weighted list for each record, end to end."""

    values: Tensor
    """int64. With one id for each record, this is `[records]`."""
    lengths: Tensor
    """`[records]`: how many ids each has."""
    weights: Tensor
    """One for each id."""


def value_id(namespace: str, value: str | float | datetime.date | None) -> int:
    """The id of a categorical value, or a missing one. A namespace is usually a feature's name."""
    if not isinstance(value, str | numbers.Real | np.bool_ | datetime.date | None):
        raise Error(f"value_id takes text, a number, a boolean, a date or None, not {value!r}")
    return _native.value_id(namespace, None if value in (None, "") else str(value))


def cross_id(first: Tensor, second: Tensor) -> Tensor:
    """The id of each ordered pair of ids, for crossed features. The two are broadcast."""
    first, second = torch.broadcast_tensors(first, second)
    crossed = _native.cross_ids(_flat(first, torch.int64), _flat(second, torch.int64))
    return torch.from_numpy(crossed).view(first.shape).to(first.device)


def _flat(tensor: Tensor, dtype: torch.dtype) -> NDArray[Any]:
    if tensor.is_floating_point() and not dtype.is_floating_point:
        raise Error(f"ids and their counts are integers, not {tensor.dtype}")
    return tensor.detach().to("cpu", dtype).contiguous().view(-1).numpy()


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    # Always a copy: how kernels round depends on alignment, which only PyTorch's own memory fixes.
    return torch.from_numpy(array).to(device, copy=True)


class Batch:
    """The records of one minibatch, after the job's feature transforms.

    Its tensors are on the model's device, but in `transform` they are on the CPU.
    """

    def __init__(self, minibatch: _native.Minibatch, schema: Schema, device: torch.device) -> None:
        self._minibatch, self._device = minibatch, device
        # The model's own code calls `Loss.for_label`, so the engine reaches it through these.
        self._standard_units = self._has_label_loss = False
        self.schema = schema
        self.records = minibatch.records()

    @property
    def labels(self) -> Tensor:
        """`[records]`: the first label."""
        return self.label(self.schema.label.name)

    def label(self, name: str) -> Tensor:
        """`[records]`, as float32: 0 or 1, a class's number, or the number to regress on."""
        return on_device(self._minibatch.label(name), self._device)

    @property
    def weights(self) -> Tensor | None:
        """`[records]`: the sample weights, if the job has any."""
        weights = self._minibatch.weights()
        return None if weights is None else on_device(weights, self._device)

    def _total_weight(self) -> float:
        """From main memory, since reading a GPU's sum takes a wait."""
        return torch.as_tensor(self._minibatch.weights()).double().sum().item()

    def dense(self) -> Tensor:
        """`[records, dense_width]`: all dense features side by side."""
        values = on_device(self._minibatch.dense(), self._device)
        return values.view(self.records, self.schema.dense_width)

    def ids(self, feature: str) -> Ids:
        """The ids of a sparse feature, or of one that `transform` added."""
        return Ids(*(on_device(part, self._device) for part in self._minibatch.ids(feature)))

    def set_ids(
        self,
        feature: str,
        values: Tensor,
        lengths: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Add a sparse feature, or replace one. For `transform`.

        Without `lengths`, `values` is `[records]`, or `[records, n]` for n ids in each.
        """
        if lengths is None:
            if values.dim() not in (1, 2):
                raise Error(f"`{feature}` has shape {list(values.shape)}; give [records, n] ids")
            lengths = torch.full([len(values)], values.shape[1] if values.dim() == 2 else 1)
        ids, counts = _flat(values, torch.int64), _flat(lengths, torch.int64)
        shares = _flat(torch.ones(len(ids)) if weights is None else weights, torch.float32)
        if (counts < 0).any() or not counts.sum() == len(shares) == len(ids):
            raise Error(
                f"`{feature}` has {len(ids)} ids and {len(shares)} weights, and its lengths add "
                f"up to {counts.sum()}; make the three agree, with no length below 0"
            )
        self._minibatch.set_ids(feature, ids, counts, shares)

    def sample_negatives(self, count: int, seed: int) -> None:
        """Draw up to `count` distinct items, which all the records share as their negatives.

        For `transform`: give it the context's `seed`, and name the feature `negatives` in the
        items' table.
        """
        self._minibatch.sample_negatives(count, seed)
