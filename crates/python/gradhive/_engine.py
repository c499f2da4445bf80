"""Runs a `torch.nn.Module` for the worker loop."""

import contextlib
import gc
import inspect
import json
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import _native, _plugin
from ._batch import Batch
from ._context import Context
from ._guard import Guard
from ._loss import Loss, find_prediction, in_data_units, prediction_of
from ._native import Error, Minibatch
from ._plain import PlainModel, has_swapped_layers
from ._schema import schema_of
from ._setup import LossFunction, Setup, TransformContext
from ._variables import FlatVector, Floats, find_variables

_CPU = torch.device("cpu")
# A mean and its denominator.
LossValue = tuple[float, float]
# A name, the shape for one record, and all the values.
_NamedOutput = tuple[str, list[int], Floats]


def _construct(
    model_class: type[nn.Module], setup: Setup, params: Mapping[str, Any]
) -> tuple[nn.Module, bool]:
    """The model, and whether it is a plain module, which takes no `setup`."""
    taken = list(inspect.signature(model_class).parameters.values())
    is_plain = (
        not taken or taken[0].name in params or taken[0].default not in (None, taken[0].empty)
    )
    needs_setup = Error(
        "its `__init__` must take a gradhive.Setup: def __init__(self, setup); "
        "or else it must have a gradhive.Embedding or gradhive.EmbeddingBag"
    )
    if model_class.__init__ is nn.Module.__init__:
        raise needs_setup
    first = [] if is_plain else [setup]
    if all(each.kind != each.VAR_KEYWORD for each in taken):
        known = [each.name for each in taken[len(first) :] if each.kind != each.VAR_POSITIONAL]
        for key in params:
            if key not in known:
                raise Error(f"model_params: {_native.unknown_name('parameter', key, known)}")
    try:
        inspect.signature(model_class).bind(*first, **params)
    except TypeError as error:
        raise Error(f"{error}; give it in --model-params") from None
    model = model_class(*first, **params)
    if is_plain:
        if not has_swapped_layers(model):
            raise needs_setup
        return model, True
    try:
        inspect.signature(model.forward).bind("batch", "cx")
    except TypeError:
        raise Error("its `forward` must take two arguments: def forward(self, batch, cx)") from None
    return model, False


def _other_outputs(outputs: object, batch: Batch) -> list[_NamedOutput]:
    """Those beside the prediction that have values for each record."""
    return [
        (name, list(tensor.shape[1:]), tensor.detach().float().cpu().flatten().clone().numpy())
        for name, tensor in (outputs.items() if isinstance(outputs, Mapping) else ())
        if isinstance(name, str) and name != "prediction" and isinstance(tensor, Tensor)
        if tensor.shape[:1] == (batch.records,)
    ]


def _ready_for_compiling(uncompiled: tuple[type, ...]) -> None:
    """Done only for a model that uses `torch.compile`, whose import takes seconds."""
    if "torch._dynamo" not in sys.modules:
        return
    config = torch._dynamo.config
    limit, fails_at_limit = "recompile_limit", "fail_on_recompile_limit_hit"
    if torch.__version__ < "2.7":
        limit, fails_at_limit = "cache_size_limit", "fail_on_cache_limit_hit"
    if getattr(config, fails_at_limit):
        return
    # Else the kernels for a minibatch, and so its bits, depend on what this worker ran before.
    config.automatic_dynamic_shapes = False
    setattr(config, fails_at_limit, True)
    # All compiled `nn.Sequential`s share one limit, and each needs four entries.
    setattr(config, limit, max(getattr(config, limit), 256))
    disable: Callable[[Any], Any] = torch.compiler.disable
    for owner in uncompiled:
        for name, member in list(vars(owner).items()):
            if isinstance(member, property):
                setattr(owner, name, property(disable(member.fget)))
            elif not name.startswith("_"):
                setattr(owner, name, disable(member))


class Engine:
    _has_frozen = False
    _vector_type = FlatVector
    _uncompiled: tuple[type, ...] = (Batch, Context)

    def __init__(
        self, job_json: str, declaration: _native.Declaration, device: torch.device = _CPU
    ) -> None:
        job = json.loads(job_json)
        self._schema, self._device = schema_of(job["schema"]), device
        if device != _CPU or torch.get_num_threads() > 1:
            # Or the gradient of `tensor[index]` is added in the order in which threads get to it.
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        self._autocasts = job["compute_precision"] == "bf16"
        model_class = _plugin.find_model(job["model_zoo"], job["model_def"])
        setup = Setup(declaration, self._schema)
        self._seed(job["seed"])
        self._model, is_plain = _construct(model_class, setup, job["model_params"])
        # What is called with `(batch, cx)`, and has the hooks.
        self._runner: Callable[[Batch, Context], object] = (
            PlainModel(self._model, setup, job["schema"]) if is_plain else self._model
        )
        # Before the move, which would untie buffers.
        variables = find_variables(self._model)
        described = [(each.names, list(each.tensor.shape), each.learns) for each in variables]
        starts, length, metrics = declaration.finish(described)
        self._vector = self._vector_type(variables, starts, length, self._device)
        self._model.to(self._device)
        self._metrics = [setup._metrics[name] for name in metrics]
        own_loss = self._hook("loss") or Loss.for_label
        self._loss: LossFunction = setup._losses.get(job["loss"], own_loss)
        self._guard = Guard(variables, self._vector)
        self._epochs_ended = 0
        self._is_training: bool | None = None
        self.dense = self._vector.values
        self.transform = self._transform if self._hook("transform") else None
        _ready_for_compiling(self._uncompiled)
        # Or every full collection would walk all that the model has made. An earlier model's
        # objects were frozen too, and are garbage by now.
        if Engine._has_frozen:
            gc.unfreeze()
        gc.collect()
        gc.freeze()
        Engine._has_frozen = True

    def _hook(self, name: str) -> Callable[..., Any] | None:
        """A method of the model's class. A layer or a tensor of the same name is not one."""
        return getattr(self._runner, name) if hasattr(type(self._runner), name) else None

    def _seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def _transform(self, minibatch: Minibatch, seed: int, epoch: int | None) -> None:
        batch, transform = Batch(minibatch, self._schema, _CPU), self._hook("transform")
        assert transform is not None
        transform(batch, TransformContext(seed, epoch is not None, epoch or 0))

    def _begin(self, minibatch: Minibatch, seed: int, epoch: int, training: bool) -> Context:
        while self._epochs_ended < epoch:
            if end_of_epoch := self._hook("end_of_epoch"):
                self._end_epoch(end_of_epoch)
            self._epochs_ended += 1
            self._guard.begin_epoch()
        if self._is_training != training:
            self._model.train(training)
            self._is_training = training
        if training and minibatch.records() == 1:
            # An epoch may end with one record, which BatchNorm refuses: it has no variance.
            for module in self._model.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
            self._is_training = None
        self._vector.begin()
        self._seed(seed)
        return self._context(minibatch, training)

    def _context(self, minibatch: Minibatch, training: bool) -> Context:
        return Context(Batch(minibatch, self._schema, self._device), training)

    def _end_epoch(self, hook: Callable[[int], object]) -> None:
        self._vector.begin()
        self._seed(self._epochs_ended)
        with self._guard.end_of_epoch():
            hook(self._epochs_ended)
        self._is_training = None

    def _forward(self, cx: Context, standard_units: bool) -> object:
        outputs = self._runner(cx._batch, cx)
        cx._batch._standard_units = standard_units
        return in_data_units(outputs, cx._batch) if standard_units else outputs

    def _score(self, outputs: object, batch: Batch) -> Loss:
        loss = self._loss(outputs, batch)
        if isinstance(loss, Tensor):
            loss = Loss(loss, batch.records)
        if not isinstance(loss, Loss) or not isinstance(loss.mean, Tensor):
            raise Error(f"the loss is {loss!r}; return a tensor, or a gradhive.Loss of one")
        if loss.mean.numel() != 1:
            raise Error(f"the loss has shape {list(loss.mean.shape)}; take its mean")
        return loss

    def train(
        self, minibatch: Minibatch, seed: int, epoch: int, standard_units: bool, training: bool
    ) -> tuple[LossValue, list[Floats | None], list[list[Floats | None]]]:
        cx, loss = self._differentiate(minibatch, seed, epoch, standard_units, training)
        value = (loss.mean.item(), float(loss.denominator))
        return value, self._vector.update(), cx._gradients()

    def _differentiate(
        self, minibatch: Minibatch, seed: int, epoch: int, standard_units: bool, training: bool
    ) -> tuple[Context, Loss]:
        cx = self._begin(minibatch, seed, epoch, training)
        precision: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self._autocasts:
            precision = torch.autocast(self._device.type, torch.bfloat16)
        with precision, self._guard.forward():
            loss = self._score(self._forward(cx, standard_units), cx._batch)
        if not loss.mean.requires_grad:
            raise Error("the loss depends on no parameter or row, so nothing can be learnt")
        self._guard.check_reached(loss.mean)
        torch.autograd.backward(loss.mean)
        return cx, loss

    def evaluate(
        self,
        minibatch: Minibatch,
        seed: int,
        epoch: int,
        standard_units: bool,
        wanted: tuple[bool, bool, bool],
    ) -> tuple[LossValue, tuple[Floats, list[_NamedOutput]], list[list[float]], tuple[bool, bool]]:
        cx = self._begin(minibatch, seed, epoch, training=False)
        (wants_predictions, wants_outputs, wants_scores), batch = wanted, cx._batch
        value, predictions, sums = (0.0, 0.0), torch.empty(0, dtype=torch.float32), []
        has_label_loss = False
        with torch.no_grad(), self._guard.forward():
            outputs = self._forward(cx, standard_units)
            others = _other_outputs(outputs, batch) if wants_outputs else []
            if wants_predictions:
                predictions = prediction_of(outputs, batch).detach().cpu().clone()
            if wants_scores:
                loss = self._score(outputs, batch)
                value = (loss.mean.item(), float(loss.denominator))
                has_label_loss = batch._has_label_loss
                for found in (metric.sums(outputs, batch) for metric in self._metrics):
                    numbers = found.reshape(-1).tolist() if isinstance(found, Tensor) else found
                    sums.append([float(number) for number in numbers])
        self._vector.restore()
        traits = (find_prediction(outputs) is not None, has_label_loss)
        return value, (predictions.contiguous().view(-1).numpy(), others), sums, traits

    def conclude(self, sums: list[list[float]]) -> list[float]:
        totals = (torch.tensor(each, dtype=torch.float64) for each in sums)
        return [float(metric.value(each)) for metric, each in zip(self._metrics, totals)]
