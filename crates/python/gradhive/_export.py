"""`gradhive.load`."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _native, _programs, _tables
from ._native import Error
from ._predictor import Predictor, as_frame
from ._schema import schema_of
from ._tables import Data, StrPath, Table

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray


def _anchored(path: StrPath) -> str:
    text = _tables.text_of(path)
    return text if "://" in text or text.startswith("hdfs:/") else os.path.abspath(text)


def load(path: StrPath, *, model_zoo: StrPath | None = None) -> "Model":
    """Open an export, or the one in a job's folder. No code of its own runs until `predict`.

    `model_zoo` is the plugin that trained it. The default is that of its job, if you trained it.
    """
    return Model(_native.Export(_anchored(path)), model_zoo and _anchored(model_zoo))


@dataclass(frozen=True)
class Evaluation:
    """What `gradhive evaluate --json` prints."""

    model_version: int
    records: int
    metrics: dict[str, float]
    skew: dict[str, Any]
    """Each feature's share of `unseen_ids` and of values `out_of_range`."""
    baselines: dict[str, Any]
    """For each label, the model's error beside that of the best constant."""


class Model:
    """An exported model, whether it was written in Rust or in Python."""

    def __init__(self, export: _native.Export, model_zoo: StrPath | None) -> None:
        self._export, self._model_zoo = export, model_zoo
        self._manifest = json.loads(export.manifest())
        self._tables: dict[str, tuple[NDArray[np.int64], NDArray[np.float32]]] = {}
        self._predictor = Predictor(export.folder(), self._args({}))
        self.schema = schema_of(self._manifest["inputs"])
        self.standard_units: bool = self._manifest.get("standard_units", False)

    def predict(
        self,
        data: Data,
        *,
        keep_columns: Sequence[str] = (),
        outputs: Sequence[str] = (),
        **flags: object,
    ) -> Table:
        """What `gradhive predict` writes: a row for each row of `data`, in order.

        `data` is paths or a table. A DataFrame gives a DataFrame with the same index, and anything
        else an Arrow table. `outputs` names other outputs of the model, such as a tower's vectors.
        The data's skew is in a DataFrame's `attrs["skew"]`, and is JSON in an Arrow table's
        `schema.metadata[b"skew"]`.

        The first table starts a process for the model, which stays for the later ones. Paths, or
        any other keyword, run the command with that flag instead, as in `num_workers=4`.
        """
        kept, named = _names(keep_columns), _names(outputs)
        if (paths := _tables.paths_in(data)) is not None:
            more = {"keep_columns": kept or None, "outputs": named or None}
            return self._predict(paths, {**more, **flags})
        is_pandas = _tables.is_pandas(data)
        source: Table = data if is_pandas else _tables.to_arrow(data)
        names = source.columns if is_pandas else source.column_names
        for name in kept:
            if name not in names:
                raise Error(_native.unknown_name("column", name, list(map(str, names))))
        table = _tables.to_arrow(source, self._columns)
        if flags:
            found = self._predict_by_command(table, {"outputs": named or None, **flags})
            if is_pandas:
                found = as_frame(found, source.index)
        else:
            found = self._predictor.predict(table, named, source.index if is_pandas else None)
        for place, name in enumerate(kept):
            if is_pandas:
                found.insert(place, name, source[name].array, allow_duplicates=True)
            else:
                found = found.add_column(place, name, source[name])
        return found

    def _predict_by_command(self, table: Table, flags: Mapping[str, object]) -> Table:
        with tempfile.TemporaryDirectory(prefix="gradhive-") as scratch:
            _tables.write(table, file := Path(scratch, "table.parquet"))
            with _tables.called("the table", file):
                return self._predict([str(file)], {"data_reader": "", "column_names": "", **flags})

    def _predict(self, paths: list[str], flags: Mapping[str, object]) -> Table:
        import pyarrow.parquet

        with tempfile.TemporaryDirectory(prefix="gradhive-") as scratch:
            output = Path(scratch, "predictions.parquet")
            result = self._run("predict", {**flags, "prediction_data": paths, "output": output})
            found = pyarrow.parquet.ParquetFile(output).read()
        skew = {b"skew": json.dumps(result["skew"]).encode()}
        return found.replace_schema_metadata({**(found.schema.metadata or {}), **skew})

    def evaluate(self, data: Data, **flags: object) -> Evaluation:
        """What `gradhive evaluate` finds on `data`, which is paths or a table.

        Keywords are flags of the command, as in `group="user_id", metrics=["gauc"]`.
        """
        if (paths := _tables.paths_in(data)) is not None:
            return Evaluation(**self._run("evaluate", {**flags, "validation_data": paths}))
        inputs = self._manifest["inputs"]
        others = [flags.get("group") or inputs.get("group"), inputs.get("weight")]
        others += [label["name"] for label in inputs["labels"]]
        needed = {str(name).strip().lower() for name in others if name}
        needed |= {name.partition(".")[0] for name in needed} | self._columns
        with tempfile.TemporaryDirectory(prefix="gradhive-") as scratch:
            _tables.write(_tables.to_arrow(data, needed), file := Path(scratch, "table.parquet"))
            with _tables.called("the table", file):
                return self.evaluate(file, **{"data_reader": "", "column_names": "", **flags})

    def recommend(self, users: Data, *, top: int = 10, **flags: object) -> Table:
        """What `gradhive recommend` writes: `top` rows of user, item, `rank` and `score` for each.

        `users` is paths or a table, with the users or with a log of their events. A DataFrame gives
        a DataFrame, and anything else an Arrow table. Keywords are flags of the command.
        """
        return self._recommend("output", users, {"top": top, **flags})

    def user_vectors(self, users: Data, **flags: object) -> Table:
        """As `recommend`, but a row with each user's `vector`. A user with no history has none."""
        return self._recommend("user_vectors", users, flags)

    def item_vectors(self, **flags: object) -> Table:
        """An Arrow table with each item of the catalogue and its `vector`."""
        return self._recommend("item_vectors", None, flags)

    def _recommend(self, flag: str, users: Data | None, flags: Mapping[str, object]) -> Table:
        import pyarrow.parquet

        with tempfile.TemporaryDirectory(prefix="gradhive-") as scratch:
            output, file = Path(scratch, "found.parquet"), Path(scratch, "table.parquet")
            paths = None if users is None else _tables.paths_in(users)
            if users is not None and paths is None:
                _tables.write(_tables.to_arrow(users, self._columns), file)
                paths, flags = [str(file)], {"data_reader": "", "column_names": "", **flags}
            with _tables.called("the table", file):
                self._run("recommend", {**flags, "prediction_data": paths, flag: output})
            found = pyarrow.parquet.ParquetFile(output).read()
        return found.to_pandas() if _tables.is_pandas(users) else found

    def _run(self, command: str, flags: Mapping[str, object]) -> dict[str, Any]:
        args = [command, "--json", *self._args(flags)]
        result: dict[str, Any] = json.loads(_programs.run(args, quiet=True))
        return result

    def _args(self, flags: Mapping[str, object]) -> list[str]:
        given = {"model_zoo": self._model_zoo, **flags, "model": self._export.folder()}
        return [_flag(key, value) for key, value in given.items() if value is not None]

    @cached_property
    def _columns(self) -> set[str]:
        """What features may be made of, in lower case. A struct's fields are `outer.inner`."""
        inputs = self._manifest["inputs"]
        features = [*inputs["dense"], *inputs["sparse"]]
        named = [each.get(key) for each in features for key in ("name", "column", "weights")]
        named += [part for each in features for part in each.get("cross", [])]
        named.append(inputs.get("retrieval", {}).get("time"))
        whole = {name.strip().lower() for name in named if name}
        return whole | {name.partition(".")[0] for name in whole}

    def state_dict(self) -> "dict[str, torch.Tensor]":
        """The dense tensors by name, as `load_state_dict` takes them. All are float32."""
        import torch

        state: dict[str, torch.Tensor] = {}
        for place, values in self._export.dense():
            described = self._manifest["tensors"][place]
            tensor = torch.from_numpy(values).view(described["shape"])
            state |= dict.fromkeys([described["name"], *described.get("aliases", [])], tensor)
        return state

    def table(
        self, name: str, *, feature: str | None = None
    ) -> "tuple[NDArray[Any], NDArray[np.float32]]":
        """All of a table: its ids in ascending order, and `[ids, width]` rows.

        If its features keep their values and share a namespace, it gives those values in place of
        the ids. In any other table, name one `feature` that keeps them to get its values and rows.
        """
        import numpy as np

        ids, rows = self._rows_by_id(name)
        held = next(own["features"] for own in self._manifest["tables"] if own["name"] == name)
        features = {
            own["name"]: own for own in self._manifest["inputs"]["sparse"] if own["name"] in held
        }
        if feature is not None and feature not in features:
            raise Error(_native.unknown_name("feature of that table", feature, list(features)))
        chosen = [own for key, own in features.items() if feature in (None, key)]
        namespaces = {own["namespace"] for own in chosen}
        if len(namespaces) != 1 or not any(own.get("keeps_values") for own in chosen):
            if feature is not None:
                raise Error(f"`{feature}` has only ids; train with its `keep_values = true`")
            return ids, rows
        kept, texts, are_integers = self._export.values(namespaces.pop())
        values = (
            np.array(list(map(int, texts)), np.int64) if are_integers else np.array(texts, object)
        )
        _, with_rows, places = np.intersect1d(kept, ids, assume_unique=True, return_indices=True)
        order = values[with_rows].argsort()
        return values[with_rows[order]], rows[places[order]]

    def _rows_by_id(self, name: str) -> "tuple[NDArray[np.int64], NDArray[np.float32]]":
        if name not in self._tables:
            names = [table["name"] for table in self._manifest["tables"]]
            if name not in names:
                raise Error(_native.unknown_name("table", name, names))
            ids, rows = self._export.table(place := names.index(name))
            order = ids.argsort(kind="stable")
            ids, rows = (
                ids[order],
                rows.reshape(-1, self._manifest["tables"][place]["width"])[order],
            )
            ids.flags.writeable = rows.flags.writeable = False
            self._tables[name] = ids, rows
        return self._tables[name]

    def rows(
        self, feature: str, values: Iterable[Any] | Table, *, table: str | None = None
    ) -> "NDArray[np.float32]":
        """`[values, width]`: the row of each raw value of a feature, or zeros if it has none.

        For a list feature, each value is one item. For a cross, give a table of its columns.
        `table` is needed if the feature is in several.
        """
        import numpy as np

        known, rows = self._rows_by_id(self._table_of(feature, table))
        ids = self._ids(feature, values)
        places = known.searchsorted(ids)
        is_found = places < len(known)
        is_found[is_found] = known[places[is_found]] == ids[is_found]
        found = np.zeros((len(ids), rows.shape[1]), np.float32)
        found[is_found] = rows[places[is_found]]
        return found

    def _table_of(self, feature: str, chosen: str | None) -> str:
        tables = self._manifest["tables"]
        holders: list[str] = [table["name"] for table in tables if feature in table["features"]]
        if not holders:
            embedded = [name for table in tables for name in table["features"]]
            raise Error(_native.unknown_name("embedded feature", feature, embedded))
        if chosen in holders or (chosen is None and len(holders) == 1):
            return chosen or holders[0]
        raise Error(f"`{feature}` is in {', '.join(holders)}; give one of them as `table=`")

    def _ids(self, feature: str, values: Iterable[Any] | Table) -> "NDArray[np.int64]":
        import numpy as np

        if not (isinstance(values, Mapping) or hasattr(values, "columns")):
            if isinstance(values, str | bytes) or not isinstance(values, Iterable):
                raise Error(f"give a list of values, as in rows({feature!r}, [{values!r}])")
            column: Any = values if hasattr(values, "__array__") else list(values)
            if len(column) == 0:
                return np.empty(0, np.int64)
            stored = {each["name"]: each for each in self._manifest["inputs"]["sparse"]}
            values = {stored.get(feature, {}).get("column", feature): column}
        with tempfile.TemporaryDirectory(prefix="gradhive-") as scratch:
            _tables.write(values, file := Path(scratch, "values.parquet"))
            return self._export.ids(feature, file)


def _names(given: Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _flag(key: str, value: object) -> str:
    items = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, list | tuple) and any("," in str(item) for item in items):
        raise Error(f"a comma can't be part of a name in `{key}`; rename it")
    return f"--{key.replace('_', '-')}={','.join(map(str, items))}"
