"""Predicts tables in memory, on a process that stays between them."""

import json
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from . import _native, _programs
from ._tables import Table


class Predictor:
    """Starts the model's process at the first table. That process ends when this is collected."""

    def __init__(self, folder: str, args: Sequence[str]) -> None:
        self._manifest, self._args = os.path.join(folder, "model.json"), args
        self._written_ns: int | None = None
        self._forget()

    def _forget(self) -> None:
        self._native: _native.Predictor | None = None
        self._lock, self._pid = threading.Lock(), os.getpid()

    def _has_been_replaced(self) -> bool:
        """Whether the folder has a newer export, which the commands would use."""
        earlier = self._written_ns
        # It may be in S3, or have been removed.
        with suppress(OSError):
            self._written_ns = os.stat(self._manifest).st_mtime_ns
        return self._written_ns != earlier

    def predict(self, table: Table, outputs: Sequence[str], index: Any | None) -> Table:
        """Takes an Arrow table, and gives one. With an `index`, it gives a DataFrame."""
        # A fork needs a process of its own, or it and its parent would get each other's answers.
        if self._pid != os.getpid():
            self._forget()
        with self._lock:
            if self._has_been_replaced() or self._native is None:
                # Or a start that fails would leave the earlier model in use.
                self._native = None
                self._native = _native.Predictor(_programs.run(["scorer", *self._args], quiet=True))
            columns, skew, warnings = self._native.predict(table.__arrow_c_stream__(), outputs)
        for warning in warnings:
            print(warning, file=sys.stderr)
        if index is None:
            import pyarrow

            arrays = {name: _as_arrow(values) for name, values in columns}
            return pyarrow.table(arrays, metadata={b"skew": skew.encode()})
        series = {name: list(own) if _is_matrix(own) else own for name, own in columns}
        frame = sys.modules["pandas"].DataFrame(series, index=index, copy=False)
        frame.attrs["skew"] = json.loads(skew)
        return frame


def as_frame(predictions: Table, index: Any) -> Table:
    """The DataFrame of an Arrow table of predictions."""
    frame = predictions.to_pandas().set_axis(index)
    frame.attrs["skew"] = json.loads(predictions.schema.metadata[b"skew"])
    return frame


def _is_matrix(values: Any) -> bool:
    return getattr(values, "ndim", 1) > 1


def _as_arrow(values: Any) -> Any:
    import pyarrow

    if not _is_matrix(values):
        return pyarrow.array(values)
    rows = pyarrow.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
    return rows.cast(pyarrow.list_(pyarrow.float32()))
