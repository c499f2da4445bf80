"""`gradhive.spark`, on one `local-cluster` of two executors."""

import contextlib
import json
import os
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet
import pyspark
import pytest
from conftest import MARK, ROOT, exported, processes, run, wait_until
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession, functions

import gradhive
from gradhive.spark import predict, train

pytestmark = pytest.mark.xdist_group("spark")
EXAMPLE = runpy.run_path(ROOT / "examples/spark/census.py")
CENSUS = ROOT / "examples/census.toml"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    # A cluster writes in its SPARK_HOME.
    home = tmp_path_factory.mktemp("spark")
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    (discovery := home / "gpus.sh").write_text(
        """#!/bin/sh\necho '{"name": "gpu", "addresses": ["5", "7"]}'\n"""
    )
    discovery.chmod(0o755)
    variables = {
        MARK: __name__ + str(os.getpid()),
        "SPARK_HOME": home,
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_DIRS": home,
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONDONTWRITEBYTECODE": 1,
        "CUDA_VISIBLE_DEVICES": "",
        # These JVMs are too short-lived to repay the optimising compiler.
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    settings = {
        "spark.master": "local-cluster[1, 2, 2048]",
        "spark.executor.cores": 1,
        "spark.worker.resource.gpu.discoveryScript": str(discovery),
        "spark.worker.resource.gpu.amount": 2,
        "spark.executor.resource.gpu.amount": 1,
        "spark.task.resource.gpu.amount": 1,
        "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",
        "spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures": 1,
        "spark.scheduler.minRegisteredResourcesRatio": 1,
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "900s",
        "spark.cores.max": 2,
        "spark.sql.shuffle.partitions": 2,
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        session = SparkSession.builder.config(map=settings).getOrCreate()
    java = session.sparkContext._gateway.proc
    yield session
    session.stop()
    # Or py4j would tell the killed JVM of each object that is freed, and log that in later tests.
    pyspark.SparkContext._gateway.shutdown()
    java.stdin.close()
    java.wait()
    for pid in on_cluster(""):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def on_cluster(word):
    """The cluster's processes that have `word` in their command line."""
    # Not through `os.environ`, which another thread may be handing to a child.
    mark = f"{MARK}={__name__}{os.getpid()}".encode()
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (folder / "environ").read_bytes().split(b"\0"):
                if word.encode() in (folder / "cmdline").read_bytes().replace(b"\0", b" "):
                    found.append(int(folder.name))
    return found


def executor_of(pid):
    executors = on_cluster("CoarseGrainedExecutorBackend")
    while pid not in executors:
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return pid


def gpus_of(pid):
    variables = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return dict(each.partition("=")[::2] for each in variables)["CUDA_VISIBLE_DEVICES"]


def test_census_survives_a_killed_executor_and_the_same_call_finds_it_done(spark, tmp_path, capfd):
    people, others = (EXAMPLE["read"](spark, name) for name in ("adult.data", "adult.test"))
    folder = tmp_path / "my job"
    with ThreadPoolExecutor() as pool:
        keys = {"job_dir": folder, "num_workers": 2, "checkpoint_steps": 20}
        # The surviving slot's server waits that long for its master.
        keys["flags"] = ["--silence-timeout", "10s"]
        call = pool.submit(train, people, CENSUS, validation_data=others, **keys)
        wait_until(lambda: len(list(folder.glob("checkpoints/*/*.json"))) > 1 or call.done())
        assert not call.done(), call.result()
        # Frozen, so that the job can't end before the blow.
        [master] = on_cluster("gradhive-master")
        os.kill(master, signal.SIGSTOP)
        assert {gpus_of(pid) for pid in on_cluster("gradhive-worker")} == {"5", "7"}
        assert json.loads((folder / "master.json").read_text())["tls_dir"]
        os.kill(executor_of(master), signal.SIGKILL)
        os.kill(master, signal.SIGKILL)
        job = call.result()

    assert job.metrics["auc"] >= 0.905
    assert job.summary["records_trained"] == 5 * 32561
    shown = capfd.readouterr().err
    assert "resuming from the checkpoint of step" in shown
    assert "epoch 5, step 640" in shown
    wait_until(lambda: not on_cluster("gradhive/bin/") and not processes())
    run("gradhive", "train", folder / "job.toml", "--job-dir=unharmed", "--launcher=local")
    assert exported(folder) == exported("unharmed") != {}

    staged = set(folder.glob("_staged/*/*/*"))
    assert EXAMPLE["main"](spark, folder).metrics == job.metrics
    assert set(folder.glob("_staged/*/*/*")) == staged
    shown = capfd.readouterr()
    assert "probability" in shown.out and "epoch" not in shown.err


def points(spark):
    at = functions.col("id")
    return spark.range(300, numPartitions=2).select(
        at,
        array_to_vector(functions.array(at % 3 / 2, at / 300)).alias("vector"),
        functions.when(at % 7 > 0, (at % 5).cast("string")).alias("a.b"),
        (at % 3).cast("string").alias("kind"),
        (at % 2).alias("odd"),
        (at / 300).alias("size"),
    )


SMALL = {
    "model_def": "mmoe",
    "dense_features": ["vector"],
    "sparse_features": ["a.b"],
    "label": ["kind", "odd", "size"],
}


def test_a_changed_dataframe_is_refused_and_a_shuffled_one_resumes(spark):
    keys = {"job_dir": "job", "num_workers": 1, "quiet": True, **SMALL}
    train(points(spark), **keys)
    staged = set(Path("job").glob("_staged/*/*/*"))
    with pytest.raises(gradhive.Error, match="`training_data` is not the DataFrame that this"):
        train(points(spark).fillna("0"), **keys)
    assert set(Path("job").glob("_staged/*/*/*")) == staged
    longer = train(points(spark).repartition(3), num_epochs=2, **keys)
    assert longer.summary["records_trained"] == 600


def test_predict_equals_that_of_the_loaded_model(spark):
    df = points(spark)
    table = df.withColumn("vector", functions.expr("array(id % 3 / 2, id / 300)")).toArrow()
    job = gradhive.train(training_data=table, job_dir="job", quiet=True, **SMALL)
    expected = job.load().predict(table)

    found = predict(df.repartition(2).where("id < 1000"), job)
    assert found.columns == df.columns + expected.column_names
    rows = sorted(found.collect())
    assert [row[: len(df.columns)] for row in rows] == [tuple(row) for row in df.collect()]
    for name in expected.column_names:
        assert [row[name] for row in rows] == pytest.approx(expected[name].to_pylist(), abs=1e-6)
    assert predict(df.where("id % 2 = 2"), "job", keep_columns=[]).collect() == []

    for frame, keys, message in [
        (df.drop("vector"), {}, "needs the column `vector`"),
        (df, {"keep_columns": ["knd"]}, "`knd`.*`kind`"),
        (found, {}, "the model also gives `kind/prediction`"),
        (table, {}, "give a Spark DataFrame, not a Table"),
    ]:
        with pytest.raises(gradhive.Error, match=message):
            predict(frame, job, **keys)


def test_mistakes_reach_the_driver_with_their_remedy(spark):
    df = points(spark)
    for frame, keys, message in [
        (df, {"label": "knd", "num_workers": 2}, r"^[^\n]*`knd`[^\n]*$"),
        (df, {"num_workers": 3}, "add executors, or lower `num_workers`"),
        (df.limit(0), {}, "`training_data` has no rows"),
        (df.select("id", "id"), {}, "two columns called `id`"),
        (df, {"job_dir": "gs://bucket/job"}, "give an hdfs:// or s3:// URL"),
        (df, {"job_dir": "s3://bucket/job"}, "add hadoop-aws"),
        (df, {"training_data": "more.csv"}, "leave out `training_data`"),
    ]:
        with pytest.raises(gradhive.Error, match=message):
            train(frame, **{"job_dir": "job", "num_workers": 1, **SMALL, **keys})


@pytest.mark.parametrize("seed", [1, 2])
def test_any_table_that_spark_writes_gets_the_same_scores_in_any_format(spark, seed):
    tables = runpy.run_path(ROOT / "tests/random_tables.py")
    # Spark reads Arrow's durations as plain integers, without their unit.
    table = tables["table"](seed, without={"dwell"})
    pyarrow.parquet.write_table(table, source := os.path.abspath("arrow.parquet"))
    df = spark.read.parquet(source).coalesce(1)
    lists = [name for name, kind in df.dtypes if kind.startswith("array")]
    as_text = df.withColumns({name: functions.to_json(name) for name in lists})
    paths = [os.path.abspath(name) for name in ("parquet", "json", "csv")]
    df.write.parquet(paths[0])
    df.write.json(paths[1])
    as_text.write.csv(paths[2], header=True)
    gradhive.train(model_def="deepfm", training_data=paths[seed], job_dir="job")
    tables["assert_same_scores"](gradhive.load("job"), [source, *paths])
