"""A component for Kubeflow Pipelines 2: `pip install 'gradhive[kubeflow]'`."""

from typing import Any, Optional

from ._native import Error

try:
    from kfp import dsl
    from kfp.dsl import Artifact, Dataset, Input, Metrics, Model, Output
except ImportError as error:
    raise ImportError(
        f"gradhive.kubeflow needs kfp 2 ({error}); run `pip install 'gradhive[kubeflow]'`"
    ) from error

__all__ = ["train_component"]


def train_component(image: str) -> Any:
    """The component that runs `gradhive train` in `image`, which must have `gradhive[kubeflow]`.

    Its outputs are `model`, `checkpoint`, `tensorboard`, `metrics` and `summary`.
    """
    if not isinstance(image, str) or not image.strip():
        raise Error(f"the image is {image!r}; name one that has gradhive[kubeflow] installed")
    return dsl.component(gradhive_train, base_image=image, install_kfp_package=False)


# The SDK copies this function's text into the pipeline, where it meets the image's release of
# gradhive. So it stands alone, and uses only what is public. The SDK doesn't read `X | None`.
def gradhive_train(
    model: Output[Model],
    checkpoint: Output[Artifact],
    tensorboard: Output[Artifact],
    metrics: Output[Metrics],
    summary: dsl.OutputPath(dict),  # type: ignore[valid-type]
    job_file: str = "",
    settings: Optional[dict] = None,  # noqa: UP045
    flags: Optional[list] = None,  # noqa: UP045
    job_dir: str = "",
    training_data: Optional[Input[Dataset]] = None,  # noqa: UP045
    validation_data: Optional[Input[Dataset]] = None,  # noqa: UP045
    warm_start: Optional[Input[Artifact]] = None,  # noqa: UP045
) -> None:
    """Trains a model with gradhive.

    Args:
        job_file: A job file, in the image or on a volume.
        settings: Keys of the job file, which beat the file.
        flags: Flags of `gradhive train` that are not keys.
        job_dir: A folder on a volume, from which a retry resumes. By default a temporary one.
        training_data: The data to train on, in place of that key.
        validation_data: The data to evaluate on, in place of that key.
        warm_start: The `checkpoint` or `model` of another task, to start from.
    """
    import json
    import os
    import re
    import shutil
    import signal
    import sys
    import tempfile
    from pathlib import Path

    import gradhive

    # A dict arrives as a protobuf Struct, in which every number is a float.
    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restored(item) for key, item in value.items()}
        if isinstance(value, list):
            return [restored(item) for item in value]
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
        return int(value) if is_whole else value

    keys = {key.replace("-", "_"): value for key, value in restored(settings or {}).items()}
    for key, artifact in [
        ("training_data", training_data),
        ("validation_data", validation_data),
        ("checkpoint_dir_for_init", warm_start),
    ]:
        if artifact is not None:
            keys[key] = artifact.path
    lasting = job_dir or keys.get("job_dir")
    if "://" in str(lasting):
        sys.exit(
            f"error: the outputs can't be copied from {lasting}; "
            "give a `job_dir` on a volume, or none"
        )

    # `train` answers Ctrl-C with a checkpoint, so a pod that is ended should look the same.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gradhive-") as scratch:
        folder = Path(lasting or Path(scratch, "job"))
        keys.update(job_dir=folder, tensorboard_dir=folder / "tensorboard")
        # The checkpoint is copied out of the job's folder, so it can't build on others there.
        keys.update(checkpoint_increments=0)
        try:
            job = gradhive.train(job_file or None, flags=[*map(str, restored(flags or []))], **keys)
        except gradhive.Error as error:
            sys.exit(f"error: {error}")

        step = job.summary["exported_version"]
        # A folder is called step-STEP-GENERATION-SERIAL, and is whole once it has this file.
        # Unlike `glob` and `exists`, a listing raises if it fails.
        saved = {
            tuple(map(int, each.name.split("-")[1:])): each
            for each in (folder / "checkpoints").iterdir()
            if re.fullmatch(r"step(-\d+){3}", each.name) and "checkpoint.json" in os.listdir(each)
        }
        if not (exported := [name for name in saved if name[0] == step]):
            sys.exit(f"error: {folder} has lost its checkpoint of step {step}; use a new `job_dir`")
        best = saved[max(exported)]
        if "builds_on" in json.loads((best / "checkpoint.json").read_bytes())["checkpoint"]:
            sys.exit(
                f"error: {best} holds only the rows that changed, so it can't be an output; "
                "use a new `job_dir`, and no --checkpoint-increments"
            )
        for source, output in [
            (folder / "model", model),
            (best, checkpoint),
            (folder / "tensorboard", tensorboard),
        ]:
            # An earlier try may have left a part.
            shutil.rmtree(output.path, ignore_errors=True)
            Path(output.path).mkdir(parents=True, exist_ok=True)
            if source.name in os.listdir(source.parent):
                shutil.copytree(source, output.path, dirs_exist_ok=True)

    model.metadata.update(framework="gradhive", step=step)
    checkpoint.metadata.update(step=step)
    for name, value in job.metrics.items():
        metrics.log_metric(name, value)
    Path(metrics.path).write_text(json.dumps(job.metrics))
    # The SDK refuses a parameter that holds a null.
    without_nulls = json.loads(
        json.dumps(job.summary),
        object_hook=lambda table: {key: own for key, own in table.items() if own is not None},
    )
    Path(summary).write_text(json.dumps(without_nulls))
