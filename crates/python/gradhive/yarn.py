"""A job as a skein application, for Hadoop YARN."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from . import _slot
from ._native import Error, unknown_name
from ._places import Places
from ._tables import StrPath

try:
    import skein
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"{missing}; run `pip install 'gradhive[yarn]'`") from missing

__all__ = ["application"]

_DEFAULT_MEMORY_GIB = {"master": 2, "ps": 4, "worker": 4, "evaluator": 4, "tensorboard": 2}


def application(
    job_file: StrPath | None = None,
    *,
    job_dir: StrPath,
    num_workers: int,
    num_ps_pods: int | None = None,
    evaluator: bool | Sequence[str] = False,
    tensorboard: bool = False,
    resources: Mapping[str, skein.Resources] | None = None,
    environment: StrPath | None = None,
    python: StrPath = "python3",
    max_restarts: int = 3,
    flags: Sequence[str] = (),
    **settings: object,
) -> skein.ApplicationSpec:
    """The job as an application, for `skein.Client().submit`.

    It has a container for the master, and one for each worker and each of `num_ps_pods` servers.
    `evaluator` adds one for `gradhive evaluate --follow`, and may be a list of its flags.
    `resources` are by service. Containers run `python`, in the packed `environment` if given one.
    Other keywords are as in `gradhive.train`, but `flags` are those of `gradhive join`.
    """
    places = Places.from_hadoops_files()
    plan = _slot.Plan.checked(job_dir, num_workers, job_file, flags, settings, places)
    _slot.count(max_restarts, "max_restarts", least=0)
    counts = {"master": 1, "worker": num_workers}
    if num_ps_pods is not None:
        if _slot.count(num_ps_pods, "num_ps_pods", least=0):
            counts["ps"] = num_ps_pods
        else:
            plan.keys["num_ps_pods"] = 0
    if tensorboard:
        plan.keys.setdefault("tensorboard_dir", f"{plan.job_dir}/tensorboard")
    evaluator_flags = [] if isinstance(evaluator, bool) else _slot.words(evaluator, "evaluator")
    helpers = {"evaluator": evaluator is not False, "tensorboard": tensorboard}
    instances = counts | {name: 1 for name, is_wanted in helpers.items() if is_wanted}

    asked = {name: skein.Resources(f"{_DEFAULT_MEMORY_GIB[name]} GiB", 1) for name in instances}
    for name, given in (resources or {}).items():
        if name not in asked:
            raise Error(f"in `resources`: {unknown_name('service', name, list(asked))}")
        if not isinstance(given, skein.Resources):
            raise Error(f'`resources["{name}"]` must be like skein.Resources("8 GiB", vcores=2)')
        asked[name] = given

    files = {} if environment is None else {"environment": skein.File(str(environment))}
    if files and files["environment"].type != skein.FileType.ARCHIVE:
        raise Error("`environment` must be a .tar.gz, .tgz or .zip from conda-pack or venv-pack")
    # In the script, and not in a variable: YARN lets a shell expand those.
    order = json.dumps({"plan": asdict(plan), "counts": counts, "evaluator": evaluator_flags})
    setup = "source environment/bin/activate || exit\n" if files else ""
    command = [str(python), "-m", "gradhive._container"]
    services = {
        name: skein.Service(
            resources=asked[name],
            script=f"{setup}exec {shlex.join([*command, name, order])}\n",
            instances=count,
            files=files,
            # skein counts the restarts of a service's containers together.
            max_restarts=max_restarts * count,
            allow_failures=name in helpers,
        )
        for name, count in instances.items()
    }
    return skein.ApplicationSpec(services, name=str(plan.keys.get("job_name", "gradhive")))
