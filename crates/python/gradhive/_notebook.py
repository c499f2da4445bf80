"""Sends workers a model class that has no file, such as one that is defined in a notebook's cell.

The class and all that it uses are pickled into the one module of a new zoo. From there on it is a
plugin like any other: workers import it, and the job records its digest and keeps a copy.
"""

import base64
import dis
import hashlib
import inspect
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

import gradhive

from . import _code, _files, _native
from ._native import Error

MODULE = "gradhive_notebook"
MOST_BYTES = 64 << 20
SOURCE = '''"""A model class that was defined in a notebook, as gradhive.train pickled it."""

import base64
import pickle
import sys

import gradhive

if sys.version_info[:2] != {version}:
    raise gradhive.Error(
        "this model's class was pickled by Python {version[0]}.{version[1]}, and only that version "
        "can load it; use that Python, or save the class in a file and give its folder as "
        "--model-zoo, with --allow-changed-code"
    )

globals()[{name!r}] = pickle.loads(base64.b64decode({pickled!r}))
'''


def keys(model: type) -> dict[str, object]:
    """The settings that name `model`. Its zoo is named after its contents, and is never changed."""
    name = model.__name__
    with _own_modules_by_value():
        pickled = base64.b64encode(_checked_pickle(model)).decode()
        fingerprint = _pickle((sys.version_info[:2], model), _Fingerprinter)
    source = SOURCE.format(version=tuple(sys.version_info[:2]), name=name, pickled=pickled).encode()
    if (state := _native.state_folder()) is None:
        raise Error(f"there is no folder to keep {name} in; set HOME or XDG_STATE_HOME")
    zoo = Path(state, "notebooks", hashlib.sha256(fingerprint).hexdigest()[:32])
    if not _files.exists(file := zoo / f"{MODULE}.py"):
        zoo.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=zoo, delete=False) as partial:
            partial.write(source)
        os.replace(partial.name, file)
    return {"model_zoo": zoo, "model_def": f"{MODULE}.{name}"}


class _TooLarge(Exception):
    def __str__(self) -> str:
        return f"a model's code may take {MOST_BYTES >> 20} MiB, with all that it uses"


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_BYTES:
            raise _TooLarge
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    """Gives the same bytes for the same cells in another kernel, so that a job can resume."""

    def __init__(self, names: frozenset[str]) -> None:
        self.out = _Bounded()
        super().__init__(self.out)
        self.names, self.names_seen = names, set(names)

    def reducer_override(self, obj: Any) -> Any:
        # Only what the code names goes along, since a `config` may hold passwords too.
        if isinstance(obj, ModuleType) and _is_own(obj.__name__):
            named = {key: value for key, value in vars(obj).items() if key in self.names}
            return ModuleType, (obj.__name__,), named
        # Only the public names are sure to be there in a later gradhive.
        if isinstance(obj, type | FunctionType) and obj.__name__ in gradhive.__all__:
            if getattr(gradhive, obj.__name__) is obj:
                return getattr, (gradhive, obj.__name__)
        # A cell's file name holds the id of the kernel's process.
        if isinstance(obj, CodeType):
            self.names_seen |= _names(obj)
            return self.dispatch_table[CodeType](obj.replace(co_filename="<notebook>"))
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            # cloudpickle gives each class a random id, which is of use only with several pickles.
            make, arguments, *rest = reduced
            return make, tuple(None if _is_random_id(own) else own for own in arguments), *rest
        return reduced


class _Fingerprinter(_Pickler):
    """The same without what differs between kernels: a set's order, and a tensor's address."""

    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) in (set, frozenset) and all(type(item) in (str, bytes, int) for item in obj):
            return f"{type(obj).__name__}{sorted(map(repr, obj))}"
        if (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor):
            values = obj.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
            return f"{obj.dtype} {obj.shape} {hashlib.sha256(values.numpy()).hexdigest()}"
        return None


def _is_random_id(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{32}", value) is not None


def _pickle(value: object, kind: type[_Pickler] = _Pickler) -> bytes:
    """Repeats until the code that it has taken from modules names nothing more in them."""
    names = frozenset[str]()
    while True:
        (pickler := kind(names)).dump(value)
        if pickler.names_seen == names:
            return pickler.out.getvalue()
        names = frozenset(pickler.names_seen)


def _checked_pickle(model: type) -> bytes:
    try:
        return _pickle(model)
    except Exception as error:
        fault = f"{error}"
    for name, value in _data_in(model.__name__, model, set()):
        try:
            _pickle(value)
        except Exception as error:
            raise Error(
                f"{model.__name__} can't be sent to the workers, because it uses `{name}`, which "
                f"is a {type(value).__name__} ({error}); make that inside the model, or give the "
                "model only the plain values that it needs"
            ) from None
    raise Error(f"{model.__name__} can't be sent to the workers ({fault}); put it in a .py file")


def _data_in(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The values that the user's classes and functions refer to, by the names that they use."""
    value = getattr(value, "fget", value) if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    if id(value) in seen:
        return
    seen.add(id(value))
    if not isinstance(value, type | FunctionType):
        yield name, value
    elif value.__module__ == "__main__" or _is_own(value.__module__):
        for part in _parts(value):
            yield from _data_in(*part, seen)


def _parts(code: type | FunctionType) -> Iterator[tuple[str, Any]]:
    if isinstance(code, type):
        yield from ((base.__name__, base) for base in code.__bases__)
        own = (item for item in vars(code).items() if not inspect.isgetsetdescriptor(item[1]))
        yield from ((f"{code.__name__}.{key}", value) for key, value in own if key != "_abc_impl")
        return
    used = _globals_read(code.__code__)
    outer = {key: value for key, value in code.__globals__.items() if key in used}
    for key, value in {**outer, **inspect.getclosurevars(code).nonlocals}.items():
        if isinstance(value, ModuleType) and _is_own(value.__name__):
            named = sorted(_names(code.__code__) & vars(value).keys())
            yield from ((f"{key}.{name}", vars(value)[name]) for name in named)
        else:
            yield key, value
    yield from ((own.name, own.default) for own in inspect.signature(code).parameters.values())


def _globals_read(code: CodeType) -> set[str]:
    inner = (_globals_read(own) for own in code.co_consts if isinstance(own, CodeType))
    loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return {step.argval for step in loads}.union(*inner)


def _names(code: CodeType) -> set[str]:
    """All that `code` may ask a module for, by an attribute or with `getattr`."""
    inner = (_names(own) for own in code.co_consts if isinstance(own, CodeType))
    return {*code.co_names, *(own for own in code.co_consts if isinstance(own, str))}.union(*inner)


def _is_own(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return file.endswith(".py") and _code.is_own((module or "").partition(".")[0], None)


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """What a class uses from the user's own files goes with it, since a job outlasts those."""
    already = cloudpickle.list_registry_pickle_by_value()
    own = [module for name, module in list(sys.modules.items()) if _is_own(name)]
    added = {module for module in own if module.__name__ not in already}
    added = {module for module in added if sys.modules.get(module.__name__) is module}
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
