"""A model's loss, and the usual ones."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ._batch import Batch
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

    def plus(self, term: Tensor) -> "Loss":
        """Add a single value to the mean, such as a penalty or a second loss."""
        return Loss(self.mean + term, self.denominator)
