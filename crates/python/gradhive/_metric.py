"""A metric of a model's own."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ._batch import Batch
from ._loss import Loss


@dataclass(frozen=True)
class Metric:
    """A metric whose state is sums, so that it is right however the data is shared among workers.

    `sums` gives up to 65,536 numbers for a minibatch. They are added over all the validation data,
    a shorter list as if it ended in zeros, and `value` makes the metric of the totals, which it
    gets as a float64 tensor. If that is not finite, the metric is left out.
    """

    name: str
    sums: Callable[[Any, Batch], Tensor | Sequence[Tensor | float]]
    value: Callable[[Tensor], Tensor | float]
    _: KW_ONLY
    lower_is_better: bool = False

    @staticmethod
    def mean(
        name: str, each: Callable[[Any, Batch], Tensor], *, lower_is_better: bool = False
    ) -> "Metric":
        """The mean of a number for each record, weighted by the job's sample weights."""

        def sums(outputs: object, batch: Batch) -> list[float]:
            found = Loss.per_record(each(outputs, batch), batch)
            return [found.mean.item() * found.denominator, found.denominator]

        return Metric(name, sums, lambda all: all[0] / all[1], lower_is_better=lower_is_better)
