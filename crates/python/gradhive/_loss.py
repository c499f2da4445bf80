"""A model's loss, and the usual ones."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ._batch import Batch, on_device
from ._native import Error


def find_prediction(outputs: object) -> Tensor | None:
    found = outputs.get("prediction") if isinstance(outputs, Mapping) else outputs
    return found if isinstance(found, Tensor) else None


def prediction_of(outputs: object, batch: Batch) -> Tensor:
    """The prediction as float32 `[records, outputs]`."""
    if (found := find_prediction(outputs)) is None:
        raise Error(
            f"`forward` gave no prediction, but a {type(outputs).__name__}; "
            'return a tensor, or a dict with one under "prediction"'
        )
    shape, expected = list(found.shape), [batch.records, batch.schema.outputs]
    if expected not in (shape, [*shape, 1]):
        raise Error(f"the prediction has shape {shape}, but the label needs {expected}")
    return found.reshape(expected).float()


@cache
def _constant(pairs: tuple[tuple[float, float], ...], device: torch.device) -> Tensor:
    """Made once, since a copy to a GPU takes a wait."""
    return torch.tensor(pairs, dtype=torch.float32, device=device)


def in_data_units(outputs: object, batch: Batch) -> object:
    """`outputs`, whose prediction of a label with a scale counts deviations from its mean."""
    standard, labels = prediction_of(outputs, batch), batch.schema.labels
    scales = [label.scale or (0.0, 1.0) for label in labels for _ in range(label.outputs)]
    means, deviations = _constant(tuple(scales), standard.device).unbind(1)
    values = standard * deviations + means
    if isinstance(outputs, Tensor):
        return values.reshape_as(outputs)
    assert isinstance(outputs, Mapping)
    converted = copy.copy(outputs) if isinstance(outputs, dict) else dict(outputs)
    converted["prediction"] = values.reshape_as(outputs["prediction"])
    return converted


@dataclass(frozen=True)
class Loss:
    """A mean loss, with what it is a mean over.

    A synchronous step weights each minibatch's gradient by its denominator, so the step equals one
    on all of their records together.
    """

    mean: Tensor
    denominator: float
    """The records, weight or tokens behind the mean."""

    @staticmethod
    def per_record(losses: Tensor, batch: Batch) -> "Loss":
        """The mean of a loss for each record, weighted by the batch's sample weights."""
        if losses.numel() != batch.records:
            raise Error(
                f"{list(losses.shape)} is not one value for each of {batch.records} records"
            )
        losses, weights = losses.reshape(-1).float(), batch.weights
        if weights is None:
            return Loss(losses.mean(), batch.records)
        total = batch._total_weight()
        return Loss((losses * weights).sum() / (total or 1.0), total)

    @staticmethod
    def for_label(outputs: Tensor | Mapping[str, Tensor], batch: Batch) -> "Loss":
        """Cross-entropy for classes, or squared error for regression, summed over the labels.

        For a model that predicts in standard units, the error is measured in those.
        """
        batch._has_label_loss = True
        prediction, labels = prediction_of(outputs, batch), batch.schema.labels
        # A split costs a copy on the way back.
        is_whole = len(labels) == 1
        heads = [prediction] if is_whole else prediction.split([own.outputs for own in labels], 1)
        losses = []
        for label, head in zip(labels, heads):
            truth = batch.label(label.name)
            if label.kind == "multiclass":
                losses.append(functional.cross_entropy(head, truth.long(), reduction="none"))
            elif label.kind == "binary":
                logistic = functional.binary_cross_entropy_with_logits
                losses.append(logistic(head.squeeze(1), truth, reduction="none"))
            elif label.scale and batch._standard_units:
                losses.append(((head.squeeze(1) - truth) / label.scale[1]).square())
            else:
                losses.append((head.squeeze(1) - truth).square())
        return Loss.per_record(sum(losses[1:], losses[0]), batch)

    @staticmethod
    def in_batch_softmax(users: Tensor, items: Tensor, batch: Batch) -> "Loss":
        """A softmax in which each record's item competes with the other items of its minibatch.

        `users` and `items` are `[records, width]`, and a score is the dot product of two vectors.
        The scores are corrected for how often each item comes in the training data, and no item
        competes with a copy of itself. Only positive records count, each by its sample weight.

        A model of histories may give a pair of vectors for each item of each history instead: the
        user's after that item, and that of the next item.
        """
        return _softmax(users, items, None, batch)

    @staticmethod
    def sampled_softmax(users: Tensor, items: Tensor, negatives: Tensor, batch: Batch) -> "Loss":
        """As `in_batch_softmax`, but against the items that `Batch.sample_negatives` drew.

        `negatives` has a vector for each row of `Context.negatives`.
        """
        return _softmax(users, items, negatives, batch)

    def plus(self, term: Tensor) -> "Loss":
        """Add a single value to the mean, such as a penalty or a second loss."""
        return Loss(self.mean + term, self.denominator)


def _softmax(users: Tensor, items: Tensor, negatives: Tensor | None, batch: Batch) -> Loss:
    if users.dim() != 2 or users.shape != items.shape:
        raise Error(
            f"the users have shape {list(users.shape)} and the items {list(items.shape)}; "
            "give [records, width] for both"
        )
    parts = batch._minibatch.softmax(len(users), None if negatives is None else len(negatives))
    total = float(parts[0].sum(dtype="float64"))
    weights, offsets, hits, sources = (on_device(part, users.device) for part in parts)
    with torch.autocast(users.device.type, enabled=False):
        users, items = users.float(), items.float()
        sampled = functional.embedding(sources, items) if negatives is None else negatives.float()
        others = torch.addmm(offsets, users, sampled.t())
        others = others.view(-1).index_fill(0, hits, -torch.inf).view_as(others)
        own = (users * items).sum(1, keepdim=True)
        losses = -torch.cat([own, others], 1).log_softmax(1)[:, 0]
    return Loss((losses * weights).sum() / (total or 1.0), total)
