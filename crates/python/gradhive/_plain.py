"""Runs a plain `nn.Module`, whose only part from gradhive is its embedding layers.

Each argument of its `forward` gets the feature of that name. A trial run on made-up ids shows which
features reach which layer, and each layer becomes a table of those.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import _native
from ._batch import Batch
from ._context import Context
from ._embedding import EmbeddingBag, Swapped
from ._native import Error
from ._setup import Setup, TransformContext

_TRIAL_RECORDS = 2
# Far apart, so that an id with something added to it is not taken for another.
_TRIAL_STEP = 1 << 48
# A feature's ids end to end, and how many each record has.
_Lists = tuple[Tensor, Tensor]


def has_swapped_layers(module: nn.Module) -> bool:
    return any(isinstance(layer, Swapped) for layer in module.modules())


def _positive(ids: Tensor) -> Tensor:
    """So that `ids > 0` and `ids != 0` both find what isn't padding."""
    return ids & (2**62 - 1) | 2**62


def _unknown_ids(layer: str) -> Error:
    return Error(
        f"the layer `{layer}` was given ids that are not a sparse feature's; pass it an argument "
        "of `forward` with nothing added, and name that column in --sparse-features"
    )


class PlainModel:
    def __init__(self, module: nn.Module, setup: Setup, stored: Mapping[str, Any]) -> None:
        self._module, self._schema = module, setup.schema
        self._sparse = {feature.name: feature for feature in self._schema.sparse}
        self._layers = {
            name: layer for name, layer in module.named_modules() if isinstance(layer, Swapped)
        }
        self._arguments = self._find_arguments()
        self._lists = [
            name
            for name, own in self._sparse.items()
            if own.multi_valued and name in self._arguments
        ]
        for feature in stored["sparse"]:
            if feature["name"] in self._lists and (
                feature.get("weights") or feature.get("dropout")
            ):
                raise Error(
                    f"`forward` gets only the ids of `{feature['name']}`; "
                    "drop its `weights` and `dropout`"
                )
        self._has_last_offset = any(
            isinstance(layer, EmbeddingBag) and layer.include_last_offset
            for layer in module.modules()
        )
        settled = {name: layer._settle() for name, layer in self._layers.items()}
        self._features = self._try_out()
        for name, features in self._features.items():
            initializer, is_frozen = settled[name]
            width = self._layers[name].embedding_dim
            setup.table(name, width, features, initializer=initializer, frozen=is_frozen)

    def _find_arguments(self) -> list[str]:
        lists = [name for name, own in self._sparse.items() if own.multi_valued]
        known = [*self._sparse, *(own.name for own in self._schema.dense), "dense", "sparse"]
        known += [f"{name}_offsets" for name in lists] + ["offsets"] * (len(lists) == 1)
        found = []
        for name, argument in inspect.signature(self._module.forward).parameters.items():
            is_many = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
            if name in known:
                found.append(name)
            elif argument.default is argument.empty and not is_many:
                unknown = _native.unknown_name("feature", name, known)
                raise Error(f"each argument of `forward` gets the feature of its name: {unknown}")
        return found

    def _run(
        self,
        ids: Callable[[str], _Lists],
        dense: Callable[[], Tensor],
        feature: Callable[[str], Tensor],
    ) -> object:
        given: dict[str, Tensor] = {}
        for name in self._lists:
            values, lengths = ids(name)
            offsets = {f"{name}_offsets", "offsets"}.intersection(self._arguments)
            starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
            given |= dict.fromkeys(offsets, starts if self._has_last_offset else starts[:-1])
            given[name] = values if offsets else _padded(values, lengths)
        for name in (name for name in self._arguments if name not in given):
            if name in self._sparse:
                given[name] = ids(name)[0]
            elif any(name == own.name for own in self._schema.dense):
                given[name] = feature(name)
            elif name == "sparse":
                single = [name for name, own in self._sparse.items() if not own.multi_valued]
                given[name] = torch.stack([ids(name)[0] for name in single], 1)
            else:
                given[name] = dense()
        return self._module(**given)

    def _try_out(self) -> dict[str, list[str]]:
        """The features that reach each layer."""
        made_up = {name: (1 + place) * _TRIAL_STEP for place, name in enumerate(self._sparse)}
        reached: dict[str, set[int]] = {}

        def note(name: str, ids: Tensor) -> tuple[Tensor, Tensor]:
            reached.setdefault(name, set()).update(ids[ids != 0].tolist())
            if not reached[name] or not reached[name] <= set(made_up.values()):
                raise _unknown_ids(name)
            return torch.zeros(2, self._layers[name].embedding_dim), (ids != 0).long()

        for name, layer in self._layers.items():
            layer._lookup = partial(note, name)
        ones = torch.ones(_TRIAL_RECORDS, dtype=torch.int64)
        shapes = {own.name: own.shape for own in self._schema.dense}
        self._module.eval()
        with torch.no_grad():
            self._run(
                lambda name: (ones * made_up[name], ones),
                lambda: torch.zeros(_TRIAL_RECORDS, self._schema.dense_width),
                lambda name: torch.zeros(_TRIAL_RECORDS, *shapes[name]),
            )
        found = {
            layer: [name for name in made_up if made_up[name] in ids]
            for layer, ids in reached.items()
        }
        for table, features in found.items():
            namespaces = {self._sparse[name].namespace for name in features}
            if len(namespaces) > 1 and "sparse" not in self._arguments:
                raise Error(
                    f"{' and '.join(features)} share the layer `{table}`, but a value would have "
                    "another row in each; give those features the same `namespace`"
                )
        return found

    def transform(self, batch: Batch, _: TransformContext) -> None:
        """The module pools a list's rows itself, so they must come with no weights."""
        for name in self._lists:
            batch.set_ids(name, *batch.ids(name)[:2])

    def __call__(self, batch: Batch, cx: Context) -> object:
        def ids(name: str) -> _Lists:
            values, lengths, _ = batch.ids(name)
            return _positive(values), lengths

        def look_up(name: str, wanted: Tensor) -> tuple[Tensor, Tensor]:
            features, width = self._features.get(name, []), self._layers[name].embedding_dim
            sequences = [cx._sequence(name, feature) for feature in features]
            padding = torch.zeros(1, width, device=cx.device)
            rows = torch.cat([padding, *(own.rows[own.mask] for own in sequences)])
            keys = torch.cat([wanted.new_zeros(1), *(ids(feature)[0] for feature in features)])
            keys, order = keys.sort(stable=True)
            places = torch.searchsorted(keys, wanted.contiguous()).clamp_max(len(keys) - 1)
            if (keys[places] != wanted).any():
                raise _unknown_ids(name)
            return rows, order[places]

        for name, layer in self._layers.items():
            layer._lookup = partial(look_up, name)
        return self._run(ids, cx.dense, cx.feature)


def _padded(values: Tensor, lengths: Tensor) -> Tensor:
    """`[records, length]`, with zeros after each list."""
    mask = torch.arange(max(int(lengths.max()), 1), device=values.device) < lengths[:, None]
    return values.new_zeros(mask.shape).masked_scatter(mask, values)
