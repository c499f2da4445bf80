"""`gradhive.train`."""

import builtins
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from . import _programs, _tables
from ._follow import Callback, Follower
from ._job import Job
from ._native import Error
from ._tables import Data, StrPath


def train(
    job_file: StrPath | None = None,
    *,
    training_data: Data | None = None,
    validation_data: Data | None = None,
    model_def: str | type | None = None,
    callback: Callback | None = None,
    flags: Sequence[str] = (),
    quiet: bool = False,
    **settings: object,
) -> Job:
    """Run `gradhive train` to its end. A job that fails or is stopped raises `gradhive.Error`.

    Each keyword is a key of the job file, and beats the file. The data is paths or a table.
    `model_def` may be a model's class. `flags` are for what is not a key, such as `--tls-dir`.

    At each evaluation the job waits for `callback(step, metrics)`. If that returns True, the job
    exports its model and ends. If it raises, the job stops after a checkpoint, and so does `train`.
    """
    if job_file is not None and not isinstance(job_file, str | os.PathLike):
        raise Error("the first argument is a job file; give data as `training_data=`")
    if callback is not None and not callable(callback):
        raise Error("`callback` must be a function of the step and the metrics")
    if not isinstance(model_def, str | type | None):
        kind = type(model_def).__name__
        raise Error(f"`model_def` is a {kind}; give a model's name, or its class with no ()")
    keys = {key: value for key, value in settings.items() if value is not None}
    if isinstance(model_def, type) and _file_of(model_def) is None:
        keys = {**keys, **_notebook_keys(model_def, keys)}
    else:
        keys = {**_model_keys(model_def), **keys}
    with ExitStack() as files:
        for key, data in [("training_data", training_data), ("validation_data", validation_data)]:
            if data is None:
                continue
            keys[key] = _tables.paths_in(data)
            if keys[key] is None:
                if keys.get("launcher") == "kubernetes":
                    raise Error(f"pods can't read a table here; save `{key}` where they can")
                keys[key] = [kept := files.enter_context(_tables.kept(data))]
                files.enter_context(_tables.called("the table", kept))
        follower, summary = Follower(callback, quiet=quiet), {}
        try:
            args = arguments(job_file, keys, [*follower.flags(), *flags])
            summary = json.loads(_programs.run_with(args, follower))
        finally:
            follower.close(has_finished=bool(summary))
    return Job(summary.pop("job_dir"), summary)


def arguments(
    job_file: StrPath | None, keys: Mapping[str, object], flags: Sequence[str]
) -> list[str]:
    """What makes `gradhive` train, and print the summary as JSON."""
    try:
        keys_json = json.dumps(keys, default=_plain, allow_nan=False)
    except ValueError as error:
        raise Error(f"a setting is not finite ({error}); give a number") from None
    file = [] if job_file is None else ["--", _tables.text_of(job_file)]
    return ["train", "--json", f"--keys-json={keys_json}", *flags, *file]


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return _tables.text_of(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise Error(
        f"a {type(value).__name__} can't be a setting; give text, a number, a list or a dict"
    )


def _file_of(model: type) -> Path | None:
    """The file that workers can import the class from, if there is one."""
    # An editor that runs a file's `# %%` cells in IPython gives them that file's name.
    if model.__module__ == "__main__" and hasattr(builtins, "get_ipython"):
        return None
    file = Path(getattr(sys.modules.get(model.__module__), "__file__", None) or "").absolute()
    return file if file.suffix == ".py" and "." not in model.__qualname__ else None


def _notebook_keys(model: type, keys: Mapping[str, object]) -> dict[str, object]:
    from . import _notebook

    if keys.get("launcher") == "kubernetes":
        raise Error(f"pods import {model.__name__} from their image, so define it in a .py file")
    if "model_zoo" in keys:
        raise Error(f"{model.__name__} has no file, so drop `model_zoo`, or define the class there")
    return _notebook.keys(model)


def _model_keys(model: str | type | None) -> dict[str, object]:
    if not isinstance(model, type):
        return {} if model is None else {"model_def": model}
    if (file := _file_of(model)) is None:
        raise Error(f"workers import {model.__name__}, so define it at the top level of a .py file")
    # A script has no spec, and is imported by its file's name.
    spec = getattr(sys.modules[model.__module__], "__spec__", None)
    name = spec.name if spec else file.stem
    depth = name.count(".") + (file.name == "__init__.py")
    return {"model_zoo": file.parents[depth], "model_def": f"{name}.{model.__name__}"}
