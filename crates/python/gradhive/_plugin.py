"""Finds a plugin's models and readers by name."""

import ast
import gc
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _files, _native
from ._native import Error

if TYPE_CHECKING:
    from torch import nn

Zoo = Path | str | None
# pyproject.toml asks for the same.
OLDEST_TORCH = "2.6"


def prepare(zoo: Zoo, model_def: str, threads: int) -> None:
    # The import makes many objects that last, and the collector would walk them again and again.
    gc.disable()
    try:
        import torch
    finally:
        gc.freeze()
        gc.enable()

    # This attribute compares as a version, not as text.
    if torch.__version__ < OLDEST_TORCH:
        raise Error(
            f"{Path(torch.__file__).parent} is torch {torch.__version__}, but Python models need "
            f"{OLDEST_TORCH} or later; run `pip install --upgrade torch`"
        )
    torch.set_num_threads(threads)
    find_model(zoo, model_def)


def find(zoo: Zoo, name: str) -> Any:
    """What `module.attribute` names, or None if there is no such module or attribute."""
    if zoo is not None and str(zoo) not in sys.path:
        if not _files.is_dir(Path(zoo)):
            raise Error(f"--model-zoo {zoo} is not a folder where this worker runs")
        sys.path.insert(0, str(zoo))
    module_name, _, attribute = name.rpartition(".")
    if not module_name or not all(module_name.split(".")):
        return None
    _refuse_if_hidden(zoo, module_name.partition(".")[0])
    try:
        return getattr(importlib.import_module(module_name), attribute, None)
    except ModuleNotFoundError as error:
        # Unless it is the module itself that imports something missing.
        if f"{module_name}.".startswith(f"{error.name}."):
            return None
        raise


def _refuse_if_hidden(zoo: Zoo, top: str) -> None:
    if zoo is not None and top in sys.modules and _files.is_file(own := Path(zoo, f"{top}.py")):
        if getattr(sys.modules[top], "__file__", None) != str(own):
            raise Error(f"{own} has the name of a module that Python or PyTorch uses; rename it")


def find_model(zoo: Zoo, model_def: str) -> "type[nn.Module]":
    from torch import nn

    found = find(zoo, model_def)
    if found is None and zoo is None:
        raise Error(f"no installed module has `{model_def}`; give the --model-zoo that holds it")
    if found is None:
        unknown = _native.unknown_name("model", model_def, models(zoo))
        raise Error(unknown.replace("there are none", f"{zoo} has no `torch.nn.Module`"))
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise Error(f"`{model_def}` is not a subclass of `torch.nn.Module`; name one")
    return found


def models(zoo: Zoo) -> list[str]:
    """The classes whose constructor takes a `Setup` or makes a table's layer, and their heirs."""
    classes = [(name, node) for name, node in definitions(zoo) if isinstance(node, ast.ClassDef)]
    constructors = {name: _constructor(node) for name, node in classes}
    found = {name for name, init in constructors.items() if init and _takes_setup(init)}
    found |= {name for name, init in constructors.items() if init and _swaps_layers(init)}
    for _ in classes:
        bare = {name.rpartition(".")[2] for name in found}
        for name, node in classes:
            if any(ast.unparse(base).rpartition(".")[2] in bare for base in node.bases):
                found.add(name)
    return sorted(found)


def _constructor(node: ast.ClassDef) -> ast.FunctionDef | None:
    methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
    return next((method for method in methods if method.name == "__init__"), None)


def _takes_setup(init: ast.FunctionDef) -> bool:
    return any("setup" in ast.unparse(argument).lower() for argument in init.args.args[1:2])


def _swaps_layers(init: ast.FunctionDef) -> bool:
    return "gradhive.Embedding" in ast.unparse(init)


def definitions(zoo: Zoo) -> Iterator[tuple[str, ast.ClassDef | ast.FunctionDef]]:
    """Read from the source, since importing every module would run it."""
    if zoo is None:
        return
    for file in _modules(Path(zoo)):
        parts = file.relative_to(zoo).with_suffix("").parts
        module = ".".join(part for part in parts if part != "__init__")
        try:
            tree = ast.parse(file.read_bytes(), file)
        except (OSError, SyntaxError, ValueError) as error:
            print(f"warning: passed over {file}: {error}", file=sys.stderr)
            continue
        for node in tree.body:
            if module and isinstance(node, ast.ClassDef | ast.FunctionDef):
                yield f"{module}.{node.name}", node


def _modules(folder: Path, depth: int = 0) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.name.isidentifier() and depth < 3 and _files.is_dir(path):
            if not _files.exists(path / "pyvenv.cfg"):
                yield from _modules(path, depth + 1)
