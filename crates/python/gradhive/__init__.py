"""Elastic parameter-server training: run jobs, use their models, and write your own in PyTorch."""

import importlib
from typing import TYPE_CHECKING

from ._export import Evaluation, Model, load
from ._job import Job
from ._native import VERSION as __version__
from ._native import Error
from ._schema import DenseFeature, Label, Retrieval, Schema, SparseFeature
from ._train import train

# PyTorch takes seconds to import, so what needs it is imported when it is first asked for.
_NEED_TORCH = {
    "Batch": "_batch",
    "Ids": "_batch",
    "cross_id": "_batch",
    "value_id": "_batch",
    "Context": "_context",
    "Sequence": "_context",
    "Embedding": "_embedding",
    "EmbeddingBag": "_embedding",
    "linear_relu": "_linear",
    "Loss": "_loss",
    "Metric": "_metric",
    "Setup": "_setup",
    "TransformContext": "_setup",
}

if TYPE_CHECKING:
    from ._batch import Batch, Ids, cross_id, value_id
    from ._context import Context, Sequence
    from ._embedding import Embedding, EmbeddingBag
    from ._linear import linear_relu
    from ._loss import Loss
    from ._metric import Metric
    from ._setup import Setup, TransformContext
else:

    def __getattr__(name: str) -> object:
        if name not in _NEED_TORCH:
            raise AttributeError(f"module 'gradhive' has no attribute {name!r}")
        found = getattr(importlib.import_module(f".{_NEED_TORCH[name]}", __name__), name)
        globals()[name] = found
        return found


__all__ = [
    "Batch",
    "Context",
    "DenseFeature",
    "Embedding",
    "EmbeddingBag",
    "Error",
    "Evaluation",
    "Ids",
    "Job",
    "Label",
    "Loss",
    "Metric",
    "Model",
    "Retrieval",
    "Schema",
    "Sequence",
    "Setup",
    "SparseFeature",
    "TransformContext",
    "__version__",
    "cross_id",
    "linear_relu",
    "load",
    "train",
    "value_id",
]
