"""The features and labels of a job."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal


@dataclass(frozen=True)
class DenseFeature:
    """A number or an array. The model sees `(value - mean) / std`, and a missing value as 0."""

    name: str
    shape: tuple[int, ...]
    """Of one record: `()`, `(height, width)` for a grey image, `(height, width, 3)` in colour."""
    mean: float
    std: float

    @property
    def width(self) -> int:
        """Numbers in one record."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class SparseFeature:
    """A category, or a list of them, hashed to ids."""

    name: str
    namespace: str
    multi_valued: bool


@dataclass(frozen=True)
class Label:
    """A column to predict."""

    name: str
    kind: Literal["binary", "multiclass", "regression"]
    classes: tuple[str, ...]
    """The value of each class, by number."""
    scale: tuple[float, float] | None = None
    """A regression label's mean and deviation in the training data."""

    @property
    def outputs(self) -> int:
        """Numbers that a model predicts for one record."""
        return len(self.classes) if self.kind == "multiclass" else 1


@dataclass(frozen=True)
class Retrieval:
    """Which features are the user's and which the item's, in a job that recommends items."""

    user: str | None
    item: str
    item_features: tuple[str, ...]
    """All that describe the item, with `item` among them."""
    has_histories: bool
    """Whether each record has the feature `history`: its user's earlier items, oldest first."""


@dataclass(frozen=True)
class Schema:
    """What every batch of a job holds."""

    dense: tuple[DenseFeature, ...]
    sparse: tuple[SparseFeature, ...]
    labels: tuple[Label, ...]
    weight: str | None
    """The column of sample weights."""
    retrieval: Retrieval | None = None
    """Present if the job has `--events`."""

    @property
    def label(self) -> Label:
        """The first label."""
        return self.labels[0]

    @property
    def sparse_names(self) -> list[str]:
        return [feature.name for feature in self.sparse]

    @cached_property
    def dense_width(self) -> int:
        """Numbers in one record, over all dense features."""
        return sum(feature.width for feature in self.dense)

    @cached_property
    def outputs(self) -> int:
        """Numbers that a model predicts for one record: each label's in turn."""
        return sum(label.outputs for label in self.labels)


def _label_of(stored: Mapping[str, Any]) -> Label:
    scale = tuple(stored["scale"]) if "scale" in stored else None
    return Label(stored["name"], stored["kind"], tuple(stored["classes"]), scale)


def _retrieval_of(stored: Mapping[str, Any]) -> Retrieval:
    features = tuple(stored["item_features"])
    return Retrieval(stored["user"], stored["item"], features, stored["time"] is not None)


def schema_of(stored: Mapping[str, Any]) -> Schema:
    dense, sparse, labels = stored["dense"], stored["sparse"], stored["labels"]
    return Schema(
        tuple(DenseFeature(f["name"], tuple(f["shape"]), f["mean"], f["std"]) for f in dense),
        tuple(SparseFeature(f["name"], f["namespace"], f["multi_valued"]) for f in sparse),
        tuple(map(_label_of, labels)),
        stored["weight"],
        _retrieval_of(stored["retrieval"]) if "retrieval" in stored else None,
    )
