"""A minibatch on a GPU. Its rows and inputs arrive in one copy, and rows are gathered there."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import _native
from ._batch import Batch
from ._context import Context, Sequence
from ._schema import Schema

# Where something starts and ends.
Span = tuple[int, int]


class _Table(NamedTuple):
    """`StagedInputs` in Rust says what these are. All but `rows` count from the inputs' start."""

    rows: Span
    width: int
    features: int
    places: Span
    lists: tuple[Span, Span] | None


class Layout(NamedTuple):
    inputs: Span
    dense: Span
    labels: list[Span]
    weights: Span
    tables: list[tuple[Span, int, int, Span, tuple[Span, Span] | None]]


def _part(values: Tensor, span: Span) -> Tensor:
    return values[span[0] : span[1]]


class GpuBatch(Batch):
    """Each call gives a copy, as on the CPU, so a model may change it in place."""

    def __init__(
        self, minibatch: _native.Minibatch, schema: Schema, sent: Tensor, layout: Layout
    ) -> None:
        super().__init__(minibatch, schema, sent.device)
        self._sent, self._layout, self._words = sent, layout, _part(sent, layout.inputs)

    def label(self, name: str) -> Tensor:
        names = [label.name for label in self.schema.labels]
        if name not in names:
            return super().label(name)
        return _part(self._words, self._layout.labels[names.index(name)]).clone()

    @property
    def weights(self) -> Tensor | None:
        weights = _part(self._words, self._layout.weights)
        return weights.clone() if len(weights) else None

    def dense(self) -> Tensor:
        values = _part(self._words, self._layout.dense)
        return values.view(self.records, self.schema.dense_width).clone()


class GpuContext(Context):
    def __init__(self, batch: GpuBatch, training: bool) -> None:
        super().__init__(batch, training)
        self._words = batch._words
        self._tables = [_Table(*table) for table in batch._layout.tables]
        self._leaves = [
            _part(batch._sent, table.rows).view(-1, table.width).detach().requires_grad_()
            for table in self._tables
        ]
        self._gathered: dict[tuple[int, bool], Tensor] = {}
        # The numbers of the takes that the loss has used.
        self._used: list[int] = []

    def table(self, name: str) -> Tensor:
        return self._cut(self._minibatch.take_table(name, None))

    def table_columns(self, name: str, start: int, end: int) -> Tensor:
        return self._cut(self._minibatch.take_table(name, (start, end)))

    def table_pairs(self, name: str, start: int, end: int) -> tuple[Tensor, Tensor]:
        vectors = self.table_columns(name, start, end)
        pairs = vectors.sum(1).square() - vectors.square().sum(1)
        return vectors, 0.5 * pairs.sum(1, keepdim=True)

    def factorization(self, name: str) -> tuple[Tensor, Tensor]:
        return self._factorize_in_parts(name, self._minibatch.vector_length(name))

    def embedding(self, feature: str) -> Tensor:
        return self._cut(self._minibatch.take_feature(feature)).squeeze(1)

    def _sequence(self, of_table: str | None, feature: str) -> Sequence:
        take = self._minibatch.take_sequence(feature, of_table)
        number, index, (column, _), _, length = take
        table, rows, records = self._tables[index], self._leaves[index], self._batch.records
        if table.lists is None:
            mask = torch.ones(records, 1, dtype=torch.bool, device=self.device)
            return Sequence(self._cut(take), mask)
        starts, weights = self._integers(table.lists[0]), _part(self._words, table.lists[1])
        first, end = (own.view(records, -1)[:, column, None] for own in (starts[:-1], starts[1:]))
        at = first + torch.arange(length, device=self.device)
        mask = at < end
        if not len(rows):
            padded = rows.sum() * rows.new_zeros(records, length, table.width)
        else:
            at = at * mask
            found = functional.embedding(self._integers(table.places).take(at), rows)
            padded = found * (weights.take(at) * mask).unsqueeze(2)
        return Sequence(self._watched(padded, number), mask)

    def _integers(self, span: Span) -> Tensor:
        return _part(self._words, span).view(torch.int32)

    def _gather(self, index: int) -> Tensor:
        """`[records, features, width]`. Both functions add up gradients in a fixed order."""
        table, rows = self._tables[index], self._leaves[index]
        shape = (self._batch.records, table.features, table.width)
        if not len(rows):
            return rows.sum() * rows.new_zeros(shape)
        places = self._integers(table.places)
        if table.lists is None:
            return functional.embedding(places, rows).view(shape)
        starts, weights = self._integers(table.lists[0])[:-1], _part(self._words, table.lists[1])
        bags = functional.embedding_bag(
            places, rows, starts, mode="sum", per_sample_weights=weights
        )
        return bags.view(shape)

    def _cut(self, take: tuple[int, int, Span, Span, int]) -> Tensor:
        """A table is gathered once, and all else is cut from that."""
        number, index, features, columns, _ = take
        # What was gathered under `no_grad` leads back to no row.
        key = (index, torch.is_grad_enabled())
        if key not in self._gathered:
            self._gathered[key] = self._gather(index)
        own = self._gathered[key][:, slice(*features), slice(*columns)]
        return self._watched(own.clone(memory_format=torch.contiguous_format), number)

    def _watched(self, taken: Tensor, number: int) -> Tensor:
        used = self._used
        if taken.requires_grad:
            taken.register_hook(lambda found: None if found is None else used.append(number))
        return taken
