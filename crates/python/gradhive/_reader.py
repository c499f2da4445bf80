"""Runs a plugin's data reader, and gives its records as JSON Lines."""

import ast
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from . import _native, _plugin
from ._native import Error

_LINES_AT_ONCE = 1024


def read(zoo: _plugin.Zoo, name: str, file: Path) -> Iterator[bytes]:
    reader = _plugin.find(zoo, name)
    if not callable(reader):
        known = _plugin.definitions(zoo)
        functions = [name for name, node in known if isinstance(node, ast.FunctionDef)]
        raise Error(_native.unknown_name("reader", name, functions))
    records, lines = reader(file), []
    if records is None:
        raise Error(f"`{name}` returned nothing; have it yield a dict for each record")
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise Error(f"record {number} is a {type(record).__name__}; yield a dict of columns")
        try:
            lines.append(json.dumps({str(key): _plain(value) for key, value in record.items()}))
        except Error as error:
            raise Error(f"record {number}: {error}") from None
        if len(lines) == _LINES_AT_ONCE:
            yield _joined(lines)
            lines.clear()
    yield _joined(lines)


def _joined(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _plain(value: object) -> object:
    if isinstance(value, float):
        if math.isinf(value):
            raise Error(f"{value} is not a finite number; give None for a missing one")
        return None if math.isnan(value) else value
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # NumPy's arrays and numbers, and tensors.
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    raise Error(f"a {type(value).__name__} can't be a value; give a number, text, a list or None")
