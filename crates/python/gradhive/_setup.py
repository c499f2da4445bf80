"""What a model's constructor reads and declares."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from . import _native
from ._batch import Batch
from ._loss import Loss
from ._metric import Metric
from ._schema import Schema

LossFunction = Callable[[Any, Batch], Loss | Tensor]


@dataclass(frozen=True)
class TransformContext:
    """What `transform` knows beside its batch."""

    seed: int
    """For any random draws: the same whichever worker reads the minibatch."""
    training: bool
    epoch: int
    """The minibatch's, from 0. It is 0 in evaluation."""


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class Setup:
    """Given to a model's constructor. What it declares are defaults: the job's flags beat them.

    Optimizers, initializers and schedules are written as in flags: `"adam(lr=0.01)"`.
    """

    def __init__(self, declaration: _native.Declaration, schema: Schema) -> None:
        self._declaration = declaration
        self._losses: dict[str, LossFunction] = {}
        self._metrics: dict[str, Metric] = {}
        self.schema = schema

    def table(
        self,
        name: str,
        width: int,
        features: Iterable[str],
        *,
        initializer: str | None = None,
        optimizer: str | None = None,
        frozen: bool = False,
    ) -> None:
        """Declare an embedding table, in which the ids of these sparse features are looked up.

        A `frozen` one keeps the rows that the job's `init_from` or its warm start gave it.
        """
        self._declaration.table(name, width, _names(features), initializer, optimizer, frozen)

    def optimizer(self, optimizer: str) -> None:
        """Set that of every parameter and table that has none of its own. The default is Adam."""
        self._declaration.optimizer(None, optimizer)

    def optimizer_for(self, path: str, optimizer: str) -> None:
        """Set that of the parameter called `path`, or of those under it. The last match wins."""
        self._declaration.optimizer(path, optimizer)

    def schedule(self, schedule: str) -> None:
        """Set the learning-rate schedule. The default is constant."""
        self._declaration.schedule(schedule)

    def loss(self, name: str, loss: LossFunction) -> None:
        """Name a loss that `--loss` may pick in place of the model's `loss`."""
        self._declaration.add_loss(name)
        self._losses[name] = loss

    def metric(self, metric: Metric) -> None:
        """Add a metric of the model's own. It is reported unless a list that lacks it is chosen."""
        self._declaration.add_metric(metric.name, not metric.lower_is_better)
        self._metrics[metric.name] = metric

    def metrics(self, names: Iterable[str]) -> None:
        """Set the metrics, by their names in `--metrics`. Only built-in ones need a prediction."""
        self._declaration.choose_metrics(None, _names(names))

    def metric_set(self, name: str, metrics: Iterable[str]) -> None:
        """Name a list of metrics, built in or already added, for `--eval-metrics-fn`."""
        self._declaration.choose_metrics(name, _names(metrics))
