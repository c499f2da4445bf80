"""pandas and Arrow tables, as the Parquet files that jobs read."""

import fcntl
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from ._native import Error

StrPath: TypeAlias = str | os.PathLike[str]
# A pandas DataFrame, a dict of columns, or whatever else `pyarrow.table` takes.
Table: TypeAlias = Any
Data: TypeAlias = StrPath | Sequence[StrPath] | Table


def paths_in(data: Data) -> list[str] | None:
    """The paths that `data` is, or None if it is a table."""
    items: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [os.fspath(item) for item in items]
    return None


def is_pandas(table: Table) -> bool:
    return "pandas" in sys.modules and isinstance(table, sys.modules["pandas"].DataFrame)


def write(table: Table, file: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    try:
        if is_pandas(table):
            table = pyarrow.Table.from_pandas(table.rename(columns=str), preserve_index=False)
        elif isinstance(table, Mapping):
            columns = {name: pyarrow.array(table[name], from_pandas=True) for name in table}
            table = pyarrow.table(columns)
        # Workers read a row group at a time.
        pyarrow.parquet.write_table(pyarrow.table(table), file, row_group_size=1 << 16)
    except (TypeError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        why = "; ".join(map(str, error.args))
        raise Error(f"give paths, or a table whose columns each have one type: {why}") from None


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
            if not file.exists():
                written.replace(file)
            try:
                yield file
            finally:
                # The last job to use it removes it.
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    file.unlink(missing_ok=True)
