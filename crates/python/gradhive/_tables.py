"""pandas and Arrow tables, as the Parquet files that jobs read."""

import fcntl
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from . import _files
from ._native import Error

StrPath: TypeAlias = str | os.PathLike[str]
# A pandas DataFrame, a dict of columns, or whatever else `pyarrow.table` takes.
Table: TypeAlias = Any
Data: TypeAlias = StrPath | Sequence[StrPath] | Table


def text_of(path: StrPath) -> str:
    """Refuses a URL that has been through `pathlib`, since it would name another place."""
    text = os.fspath(path)
    if not isinstance(path, str) and re.match(r"(hdfs|s3a?):/(?!/)", text):
        raise Error(f"a Path drops a slash from a URL, which gave {text}; give the URL as a string")
    return text


def paths_in(data: Data) -> list[str] | None:
    """The paths that `data` is, or None if it is a table."""
    items: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [text_of(item) for item in items]
    return None


def is_pandas(table: Table) -> bool:
    return "pandas" in sys.modules and isinstance(table, sys.modules["pandas"].DataFrame)


def to_arrow(table: Table, only: Collection[str] | None = None) -> Table:
    """`only` names the columns to take, in lower case."""
    import pyarrow

    if isinstance(table, pyarrow.Table):
        return table
    if not (is_pandas(table) or isinstance(table, Mapping)):
        try:
            return pyarrow.table(table)
        except (TypeError, ValueError):
            raise Error(
                "give paths, a DataFrame, an Arrow table or a dict of columns, "
                f"not a {type(table).__name__}"
            ) from None
    columns: dict[str, Any] = {}
    for key, values in table.items():
        name = str(key)
        if only is not None and name.strip().lower() not in only:
            continue
        if name in columns:
            raise Error(f"the table has two columns called `{name}`; rename or drop one")
        try:
            columns[name] = _column(values)
        except (TypeError, ValueError, OverflowError, pyarrow.ArrowException) as error:
            raise Error(f"column `{name}` must be a list of one type of value: {error}") from None
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise Error(f"the columns have lengths {sorted(lengths)}; make them equal")
    return pyarrow.table(columns)


def _column(values: Any) -> Any:
    import numpy
    import pyarrow

    if isinstance(values, str | bytes):
        raise TypeError("it is a single text")
    if isinstance(values, pyarrow.Array | pyarrow.ChunkedArray):
        return values
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, numpy.dtype) and dtype.kind in "biuf" and values.ndim == 1:
        # Several times as fast as from a Series, which counts when a table has one row.
        return pyarrow.array(getattr(values, "values", values), from_pandas=True)
    # As text, so that they are taken for a sparse feature. `pd.cut` gives intervals.
    categories = getattr(dtype, "categories", None)
    if categories is not None and categories.inferred_type in ("integer", "interval"):
        values = sys.modules["pandas"].Categorical(values).rename_categories(str)
    if getattr(values, "ndim", 1) > 1:
        values = values.tolist()
    return pyarrow.array(values, from_pandas=True)


def write(table: Table, file: Path) -> None:
    import pyarrow.parquet

    if not (table := to_arrow(table)).num_rows:
        raise Error("the table has no rows, or none of the columns that are needed")
    try:
        # Workers read a row group at a time.
        pyarrow.parquet.write_table(table, file, row_group_size=1 << 16)
    except pyarrow.ArrowException as error:
        raise Error(f"the table can't be stored as Parquet ({error}); drop that column") from None


@contextmanager
def called(name: str, file: Path) -> Iterator[None]:
    """Errors say `name` for a file that the user never saw."""
    try:
        yield
    except Error as error:
        raise Error(str(error).replace(str(file), name)) from None


@contextmanager
def kept(table: Table) -> Iterator[Path]:
    """The table as a file that is named after its contents, so that a job can be resumed on it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    (folder := cache / "gradhive" / "tables").mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write(table, written := Path(scratch, "table"))
        digest = hashlib.sha256()
        with written.open("rb") as contents:
            while block := contents.read(1 << 20):
                digest.update(block)
        file = folder / f"{digest.hexdigest()[:32]}.parquet"
        with file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            if not _files.exists(file):
                written.replace(file)
            try:
                yield file
            finally:
                # The last job to use it removes it.
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    file.unlink(missing_ok=True)
