"""Finds the files that hold a plugin's code, so that a model can be tied to them.

They are the modules of the model and the reader, and all that those import, apart from libraries.
Other files in the zoo, such as its tests and scripts, may change without making another model.
"""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from . import _files
from ._plugin import Zoo

_NEVER_OWN = {"gradhive", "torch", "__main__", *sys.stdlib_module_names}


def files(zoo: Zoo, names: Sequence[str]) -> list[tuple[str, Path]]:
    """Each file, after its path from the folder that it is imported from. None is run.

    `names` are those of the model and the reader, as in `module.Class`.
    """
    entries = [name.rpartition(".")[0] for name in names]
    packages = {module.partition(".")[0] for module in entries}
    # The source doesn't show what `importlib` was asked for.
    waiting = [*entries, *_loaded_from(zoo)]
    seen: set[str] = {""}
    found: dict[str, Path] = {}
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        top = module.partition(".")[0]
        if top not in packages and not is_own(top, zoo):
            continue
        waiting.append(module.rpartition(".")[0])
        spec = _spec(module)
        if spec is None or not spec.origin or not _files.is_file(file := Path(spec.origin)):
            continue
        depth = module.count(".") + 1 + (spec.submodule_search_locations is not None)
        found["/".join(file.parts[-depth:])] = file
        waiting += _imports(file, spec.parent or "")
    return sorted(found.items())


def _spec(module: str) -> ModuleSpec | None:
    """As `importlib.util.find_spec`, which would run the packages on the way."""
    parent = module.rpartition(".")[0]
    try:
        if not parent:
            return importlib.util.find_spec(module)
        outer = _spec(parent)
        folders = list(outer.submodule_search_locations or []) if outer else []
        if not folders:
            return None
        # By its bare name, since a namespace package would look for its parent in `sys.modules`.
        inner = PathFinder.find_spec(module.rpartition(".")[2], folders)
    except (ImportError, ValueError):
        return None
    if inner is None:
        return None
    spec = ModuleSpec(module, None, origin=inner.origin)
    if inner.submodule_search_locations is not None:
        places = (Path(folder, inner.name) for folder in folders)
        spec.submodule_search_locations = [str(place) for place in places if _files.is_dir(place)]
    return spec


@cache
def is_own(top: str, zoo: Zoo) -> bool:
    """Whether a top-level module is the user's, and not one that was installed."""
    if top in _NEVER_OWN or (spec := _spec(top)) is None:
        return False
    places = [*(spec.submodule_search_locations or []), spec.origin]
    return places[0] is not None and not _holds_libraries(Path(places[0]).parent, zoo)


@cache
def _holds_libraries(folder: Path, zoo: Zoo) -> bool:
    if folder.name in ("site-packages", "dist-packages"):
        return True
    if zoo is not None and folder == Path(zoo):
        return False
    # The second is what `pip install --target` leaves.
    return folder.is_relative_to(sysconfig.get_path("stdlib")) or any(folder.glob("*.dist-info"))


def _loaded_from(zoo: Zoo) -> Iterator[str]:
    if zoo is None or _holds_libraries(Path(zoo), zoo):
        return
    tops = {path.name.partition(".")[0] for path in Path(zoo).iterdir()}
    yield from (module for module in list(sys.modules) if module.partition(".")[0] in tops)


def _imports(file: Path, package: str) -> Iterator[str]:
    """What a module may import, even inside a function. Some of the names are not modules'."""
    try:
        body = ast.parse(file.read_bytes()).body if file.suffix == ".py" else []
    except (SyntaxError, ValueError):
        # If it is ever imported, that reports the fault.
        return
    for statement in body:
        parts = [statement]
        if (
            isinstance(statement, ast.If)
            and ast.unparse(statement.test) == "__name__ == '__main__'"
        ):
            parts = statement.orelse
        for node in (node for part in parts for node in ast.walk(part)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                outer = package.rsplit(".", node.level - 1)[0] if node.level else None
                base = ".".join(filter(None, [outer, node.module]))
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names if base)
