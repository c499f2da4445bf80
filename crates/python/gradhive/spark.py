"""Train on a Spark DataFrame in a barrier stage, and predict on the executors."""

import json
import os
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import pyarrow

from . import _slot
from ._export import Model, load
from ._job import Job
from ._native import Error, unknown_name
from ._places import Places
from ._schema import Schema
from ._tables import StrPath

try:
    from py4j.protocol import Py4JJavaError
    from pyspark import BarrierTaskContext, SparkContext, TaskContext
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import DoubleType, StringType, StructField, StructType

    from . import _staging
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"{missing}; run `pip install 'gradhive[spark]'`") from missing

__all__ = ["predict", "train"]

# Each scoring job loads the model, so it gets many of Spark's batches, but not a whole partition.
_BYTES_SCORED_TOGETHER = 256 << 20


def train(
    df: DataFrame,
    job_file: StrPath | None = None,
    *,
    job_dir: StrPath,
    num_workers: int,
    validation_data: DataFrame | StrPath | Sequence[StrPath] | None = None,
    flags: Sequence[str] = (),
    quiet: bool = False,
    **settings: object,
) -> Job:
    """Train on `df` in `num_workers` tasks. A job that fails or is stopped raises `gradhive.Error`.

    The driver and all executors must share `job_dir`. Other keywords are as in `gradhive.train`,
    but `flags` are those of `gradhive join`.
    """
    _check_frame(df)
    context = _context_for_barriers(df.sparkSession)
    if "training_data" in settings:
        raise Error("the DataFrame is the training data; leave out `training_data`")
    frames = {"training_data": df}
    if isinstance(validation_data, DataFrame):
        _check_frame(validation_data)
        frames["validation_data"] = validation_data
    else:
        settings["validation_data"] = validation_data
    places = _places_of(df.sparkSession)
    plan = _slot.Plan.checked(job_dir, num_workers, job_file, flags, settings, places)

    folder = _staging.Folder(df.sparkSession, plan.job_dir)
    earlier = {key: folder.copies(key) for key in frames}
    staged = {key: folder.stage(frame, key) for key, frame in frames.items()}
    plan.keys |= {key: [f"{plan.job_dir}/{name}"] for key, name in staged.items()}
    with nullcontext() if quiet else folder.progress():
        (status, why), *others = _run_stage(context, plan, _user_variable(places))

    # A slot may have a trouble of its own, such as a folder that its machine lacks.
    troubles = [
        f"in task {rank}: {cause}"
        for rank, (code, cause) in enumerate(others, start=1)
        if code not in (_slot.SUCCEEDED, status) and why not in cause
    ]
    if status == _slot.SUCCEEDED:
        for trouble in troubles:
            print(f"warning: {trouble}", file=sys.stderr)
        for key, name in staged.items():
            for stale in earlier[key] - {name}:
                folder.remove(stale)
        return Job(plan.job_dir, json.loads(folder.read("summary.json")))
    if status == _slot.REFUSED:
        for key, name in staged.items():
            if earlier[key] and name not in earlier[key]:
                folder.remove(name)
                troubles.append(f"`{key}` is not the DataFrame that this `job_dir` had before")
    raise Error("\n".join([why, *troubles]))


def predict(
    df: DataFrame,
    model: Job | StrPath,
    *,
    keep_columns: Sequence[str] | None = None,
    model_zoo: StrPath | None = None,
    **flags: object,
) -> DataFrame:
    """`df`, or its `keep_columns`, with the columns of `gradhive predict` added.

    `model` is a job, its folder or an export, which all executors must be able to read.
    Other keywords are flags of the command, as in `worker_threads=4`.
    """
    _check_frame(df)
    _staging.check_names(df)
    places = _places_of(df.sparkSession)
    path = os.fspath(model.job_dir) if isinstance(model, Job) else places.shared(model, "model")
    zoo = None if model_zoo is None else places.shared(model_zoo, "model_zoo")
    loaded = load(path, model_zoo=zoo)
    if isinstance(model, Job):
        # This program trained it, though an executor's machine may have no record of that.
        flags = {"trust_code": True, **flags}
    features, predicted = _feature_columns(df, loaded), _predicted_fields(loaded.schema)

    kept = df.columns if keep_columns is None else keep_columns
    kept = [kept] if isinstance(kept, str) else list(kept)
    for name in kept:
        if name not in df.columns:
            raise Error(unknown_name("column", name, df.columns))
        if name.lower() in (field.name.lower() for field in predicted):
            raise Error(f"the model also gives `{name}`; rename it, or give `keep_columns`")

    # A column may be both kept and a feature, and `mapInArrow` takes no name with a dot in it.
    columns = [_staging.column(df, name) for name in kept]
    columns += [_staging.readable(df, name) for name in features]
    inputs = df.select([column.alias(f"_{place}") for place, column in enumerate(columns)])
    schema = StructType(inputs.schema.fields[: len(kept)] + predicted)
    score = partial(_score, path, zoo, features, flags, _user_variable(places))
    scored = inputs.mapInArrow(score, schema)
    return scored.toDF(*kept, *(field.name for field in predicted))


def _check_frame(df: object) -> None:
    if not isinstance(df, DataFrame):
        raise Error(
            f"give a Spark DataFrame, not a {type(df).__name__}; "
            "`spark.read` and `spark.createDataFrame` make one"
        )
    if df.isStreaming:
        raise Error("the DataFrame is a stream; call gradhive in `foreachBatch`")


def _context_for_barriers(session: SparkSession) -> SparkContext:
    if not isinstance(session, SparkSession):
        raise Error("Spark Connect has no barrier RDDs; run this with spark-submit")
    if str(session.conf.get("spark.dynamicAllocation.enabled", "false")).lower() == "true":
        raise Error(
            "barrier stages need fixed executors; set spark.dynamicAllocation.enabled=false"
        )
    return session.sparkContext


def _places_of(session: SparkSession) -> Places:
    # Spark Connect has no JVM to ask.
    if not isinstance(session, SparkSession):
        return Places()
    url = str(session._jsparkSession.sessionState().newHadoopConf().get("fs.defaultFS"))
    return Places(None if url.startswith("file:") else url, session.sparkContext.sparkUser())


def _user_variable(places: Places) -> dict[str, str]:
    """Executors often run under the cluster's own account, but act in HDFS as the driver's user."""
    return {"HADOOP_USER_NAME": places.user} if places.user else {}


def _token_variable(plan: _slot.Plan) -> dict[str, str]:
    """What gives all tasks one token, unless the job's folder does that."""
    token = os.environ.get("GRADHIVE_TOKEN")
    # In S3 the folder gives it only to processes with the same static keys.
    has_keys = os.environ.get("AWS_SECRET_ACCESS_KEY") and not os.environ.get("AWS_SESSION_TOKEN")
    if not token and plan.job_dir.startswith("s3://") and not has_keys:
        token = secrets.token_hex(32)
    return {"GRADHIVE_TOKEN": token} if token else {}


def _run_stage(
    context: SparkContext, plan: _slot.Plan, user: Mapping[str, str]
) -> list[tuple[int, str]]:
    """Each slot's exit status and error, by rank."""
    variables = {**user, **_token_variable(plan)}
    slots = context.parallelize(range(plan.num_workers), plan.num_workers).barrier()
    outcomes = slots.mapPartitions(partial(_run_slot, plan, plan.certificates(), variables))
    try:
        # Spark retries a barrier stage only if it is not the last of its job, hence the shuffle.
        return [outcome for _, outcome in sorted(outcomes.partitionBy(1).collect())]
    except Py4JJavaError as error:
        if "SlotsNumberCheckFailed" in error.java_exception.getClass().getName():
            raise Error(
                f"Spark can't run {plan.num_workers} tasks at once; "
                "add executors, or lower `num_workers`"
            ) from error
        cause = str(error.java_exception.getMessage()).strip()
        raise Error(f"Spark ended the job, and the same call resumes it: {cause}") from error


def _run_slot(
    plan: _slot.Plan,
    certificates: Mapping[str, str],
    variables: Mapping[str, str],
    _: Iterable[int],
) -> list[tuple[int, tuple[int, str]]]:
    task = BarrierTaskContext.get()
    rank = task.partitionId()
    host = _host_of(task.getTaskInfos()[rank].address)
    # Spark clears these folders, even after a task that was killed.
    scratch = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
    with plan.joined(
        [f"--rank={rank}"], host, certificates, scratch, {**variables, **_gpus()}
    ) as slot:
        status, why = _slot.relay(slot)
    if not _slot.SUCCEEDED <= status <= _slot.STOPPED:
        # It was ended by a signal, so a retry can help. It can't if the job itself failed.
        raise Error(f"task {rank} was interrupted: {why}")
    return [(rank, (status, why))]


def _host_of(address: str) -> str:
    """Spark gives `HOST` or `HOST:PORT`, with an IPv6 host in brackets."""
    return address[1:].partition("]")[0] if address[0] == "[" else address.partition(":")[0]


def _gpus() -> dict[str, str]:
    """The variable that hides all GPUs but this task's, if Spark gave it any."""
    task = TaskContext.get()
    given = task.resources().get("gpu") if task else None
    return {"CUDA_VISIBLE_DEVICES": ",".join(given.addresses)} if given else {}


def _feature_columns(df: DataFrame, model: Model) -> list[str]:
    present = {name.strip().lower(): name for name in df.columns}
    inputs = model._manifest["inputs"]
    for feature in [*inputs["dense"], *inputs["sparse"]]:
        source = feature.get("column") or feature["name"]
        whole = source.strip().lower()
        if not feature.get("cross") and not present.keys() & {whole, whole.partition(".")[0]}:
            raise Error(f"the model needs the column `{source}`; add it to the DataFrame")
    return [name for plain, name in present.items() if plain in model._columns]


def _predicted_fields(schema: Schema) -> list[StructField]:
    fields = []
    for label in schema.labels:
        head = f"{label.name}/" if len(schema.labels) > 1 else ""
        if label.kind == "multiclass":
            fields.append(StructField(f"{head}prediction", StringType()))
            numbers = [f"probability_{name}" for name in label.classes]
        else:
            numbers = ["probability" if label.kind == "binary" else "prediction"]
        fields += [StructField(head + name, DoubleType()) for name in numbers]
    return fields


def _score(
    path: str,
    model_zoo: str | None,
    features: list[str],
    flags: Mapping[str, Any],
    user: Mapping[str, str],
    batches: Iterable[pyarrow.RecordBatch],
) -> Iterator[pyarrow.RecordBatch]:
    inherited = dict(os.environ)
    os.environ.update(variables := {**user, **_gpus()})
    try:
        for table in _gathered(batches):
            kept = table.num_columns - len(features)
            inputs = pyarrow.table(table.columns[kept:], names=features)
            found = load(path, model_zoo=model_zoo).predict(inputs, **flags)
            for place in range(kept):
                found = found.add_column(place, table.field(place), table[place])
            yield from found.to_batches()
    finally:
        # Spark gives this process to other tasks afterwards.
        for name in variables:
            del os.environ[name]
        os.environ.update(inherited)


def _gathered(batches: Iterable[pyarrow.RecordBatch]) -> Iterator[pyarrow.Table]:
    held, size = [], 0
    for batch in filter(len, batches):
        held.append(batch)
        size += batch.nbytes
        if size >= _BYTES_SCORED_TOGETHER:
            yield pyarrow.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pyarrow.Table.from_batches(held)
