"""Stand-ins for PyTorch's embedding layers, whose rows live on the servers."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._native import Error

# Given ids, it gives some rows, and for each id the number of its row. Row 0 is the padding's.
Lookup = Callable[[Tensor], tuple[Tensor, Tensor]]
# Enough to measure how a constructor fills a layer's `weight`.
_MOST_SAMPLE_VALUES = 1 << 20


class Swapped(nn.Module):
    """What both layers share. Each also is the PyTorch layer that it stands in for."""

    def _begin(self, rows: int | None, width: int, others: dict[str, object]) -> None:
        nn.Module.__init__(self)
        if not isinstance(rows, int | None) or not isinstance(width, int):
            raise Error("a layer's sizes must be whole numbers; give them in --model-params")
        for key, value in others.items():
            if value and key not in ("sparse", "device", "dtype"):
                raise Error(f"a table on the servers can't have `{key}`; leave it out")
        self.num_embeddings, self.embedding_dim = rows or 0, width
        # One row more than was asked for, so that copying pretrained rows here fails.
        count = min(self.num_embeddings or 1000, _MOST_SAMPLE_VALUES // width) + 1
        self._sample: Tensor | None = torch.randn(count, width, requires_grad=True)
        self._lookup: Lookup | None = None

    @property
    def weight(self) -> Tensor:
        """Only for the constructor, which may fill it to set how rows start, or freeze it."""
        if self._sample is None:
            raise Error(
                "a table's rows are on the servers, so `weight` can't be read in `forward`; "
                "call the layer with the ids whose rows you need"
            )
        return self._sample

    @classmethod
    def from_pretrained(cls, *_: object, **__: object) -> NoReturn:
        raise Error("rows go by values, not by numbers; give the table a file with `init_from`")

    def _settle(self) -> tuple[str, bool]:
        """The table's initializer, and whether it is frozen."""
        sample, self._sample = self.weight, None
        values = sample.detach().double()
        mean, deviation = values.mean().item(), values.std().item()
        # A mean within the sample's own noise was meant to be zero.
        mean *= abs(mean) > 5 * deviation / values.numel() ** 0.5
        drawn = f"normal(mean={mean:.2g},std={max(deviation, 1e-30):.2g})"
        return drawn if values.any() else "zeros", not sample.requires_grad

    def _find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        if self._lookup is None:
            raise Error(
                "gradhive's embedding layers run only in a job, in a module whose `forward` takes "
                "features by name; in a model that takes `setup`, use `setup.table`"
            )
        return self._lookup(ids)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)

    def extra_repr(self) -> str:
        return f"width={self.embedding_dim}"


class Embedding(Swapped, nn.Embedding):  # type: ignore[override]
    """`nn.Embedding` as a table. It grows as ids come, so `num_embeddings` sets no limit."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        **others: Any,
    ) -> None:
        self._begin(num_embeddings, embedding_dim, others)
        self.padding_idx = _checked(padding_idx)

    def forward(self, input: Tensor) -> Tensor:
        rows, numbers = self._find(input)
        return functional.embedding(numbers, rows)


class EmbeddingBag(Swapped, nn.EmbeddingBag):  # type: ignore[override]
    """`nn.EmbeddingBag` as a table. Padding counts for nothing in a bag."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **others: Any,
    ) -> None:
        self._begin(num_embeddings, embedding_dim, others)
        self.mode, self.include_last_offset = mode, include_last_offset
        self.padding_idx = _checked(padding_idx)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, numbers = self._find(input)
        return functional.embedding_bag(
            numbers,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset and offsets is not None,
            padding_idx=0,
        )


def _checked(padding_idx: int | None) -> int | None:
    if padding_idx not in (None, 0):
        raise Error("lists are padded with the id 0, so `padding_idx` must be 0 or left out")
    return padding_idx
