"""`gradhive.train`."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _programs, _tables
from ._export import Model, load
from ._native import Error
from ._tables import Data, StrPath


@dataclass(frozen=True)
class Job:
    """A job that succeeded."""

    job_dir: str
    """Its folder, or the folder's s3:// URL."""
    summary: Mapping[str, Any]
    """What its `summary.json` says."""

    @property
    def metrics(self) -> dict[str, float]:
        """Of the exported model, on the validation data."""
        return dict(self.summary["metrics"])

    @property
    def skew(self) -> dict[str, Any]:
        """Each feature's share of `unseen_ids` and of values `out_of_range` in that data."""
        return dict(self.summary.get("skew", {}))

    def load(self) -> Model:
        """Open the exported model."""
        return load(self.job_dir)


def train(
    job_file: StrPath | None = None,
    *,
    training_data: Data | None = None,
    validation_data: Data | None = None,
    model_def: str | type | None = None,
    flags: Sequence[str] = (),
    quiet: bool = False,
    **settings: object,
) -> Job:
    """Run `gradhive train` to its end. A job that fails or is stopped raises `gradhive.Error`.

    Each keyword is a key of the job file, and beats the file. The data is paths or a table.
    `model_def` may be a model's class. `flags` are for what is not a key, such as `--tls-dir`.
    """
    if job_file is not None and not isinstance(job_file, str | os.PathLike):
        raise Error("the first argument is a job file; give data as `training_data=`")
    keys = {**_model_keys(model_def), **{k: v for k, v in settings.items() if v is not None}}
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
        summary = json.loads(_programs.run(arguments(job_file, keys, flags), quiet=quiet))
    return Job(summary.pop("job_dir"), summary)


def arguments(
    job_file: StrPath | None, keys: Mapping[str, object], flags: Sequence[str]
) -> list[str]:
    """What makes `gradhive` train, and print the summary as JSON."""
    try:
        keys_json = json.dumps(keys, default=_plain, allow_nan=False)
    except ValueError as error:
        raise Error(f"a setting is not finite ({error}); give a number") from None
    file = [] if job_file is None else ["--", os.fspath(job_file)]
    return ["train", "--json", f"--keys-json={keys_json}", *flags, *file]


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise Error(
        f"a {type(value).__name__} can't be a setting; give text, a number, a list or a dict"
    )


def _model_keys(model: str | type | None) -> dict[str, object]:
    if not isinstance(model, type):
        return {} if model is None else {"model_def": model}
    module = sys.modules.get(model.__module__)
    file = Path(getattr(module, "__file__", None) or "").absolute()
    if file.suffix != ".py" or "." in model.__qualname__:
        raise Error(f"workers import {model.__name__}, so define it at the top level of a .py file")
    # A script has no spec, and is imported by its file's name.
    spec = getattr(module, "__spec__", None)
    name = spec.name if spec else file.stem
    depth = name.count(".") + (file.name == "__init__.py")
    return {"model_zoo": file.parents[depth], "model_def": f"{name}.{model.__name__}"}
