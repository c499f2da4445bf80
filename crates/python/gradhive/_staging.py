"""A job's folder as Spark's driver sees it: DataFrames go in, and progress comes out."""

import hashlib
import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from py4j.protocol import Py4JError
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, SparkSession, functions

from ._native import Error

_POLL_S = 1.0


def column(df: DataFrame, name: str) -> Column:
    """The column of exactly this name, which may have dots in it."""
    return df["`" + name.replace("`", "``") + "`"]


def readable(df: DataFrame, name: str) -> Column:
    """The column as gradhive reads it: a vector of Spark ML's becomes an array."""
    is_vector = isinstance(df.schema[name].dataType, VectorUDT)
    return vector_to_array(column(df, name)).alias(name) if is_vector else column(df, name)


def check_names(df: DataFrame) -> None:
    names = [name.lower() for name in df.columns]
    for name in df.columns:
        if names.count(name.lower()) > 1:
            raise Error(f"the DataFrame has two columns called `{name}`; rename or drop one")


class Folder:
    """Reached through Hadoop's file systems, so with the same S3 settings as Spark's writes."""

    def __init__(self, session: SparkSession, job_dir: str) -> None:
        self._jvm: Any = session.sparkContext._jvm
        # A bare path would be on Hadoop's default file system.
        url = job_dir if "://" in job_dir else f"file://{job_dir}"
        self._url = url.replace("s3", "s3a", 1) if url.startswith("s3://") else url
        try:
            settings = session._jsparkSession.sessionState().newHadoopConf()
            self._files = self._path("").getFileSystem(settings)
        except Py4JError as error:
            raise Error(
                f"Spark can't open {self._url}; for S3, add hadoop-aws to `spark.jars.packages`, "
                "and for HDFS, check the name and HADOOP_CONF_DIR"
            ) from error

    def _path(self, name: str) -> Any:
        return self._jvm.org.apache.hadoop.fs.Path(f"{self._url}/{name}")

    def has(self, name: str) -> bool:
        return bool(self._files.exists(self._path(name)))

    def read(self, name: str) -> str:
        stream = self._files.open(self._path(name))
        try:
            return str(self._jvm.org.apache.commons.io.IOUtils.toString(stream, "UTF-8"))
        finally:
            stream.close()

    def remove(self, name: str) -> None:
        self._files.delete(self._path(name), True)

    def copies(self, key: str) -> set[str]:
        """The staged copies of `training_data` or `validation_data`."""
        if not self.has(parent := f"_staged/{key}"):
            return set()
        found = self._files.listStatus(self._path(parent))
        return {f"{parent}/{each.getPath().getName()}" for each in found}

    def stage(self, df: DataFrame, key: str) -> str:
        """Write `df` under a name that only the same rows have, unless it is there.

        A job resumes only on the very same files, and Spark names its files anew in each write.
        """
        check_names(df)
        df = df.select([readable(df, name) for name in df.columns])
        name = f"_staged/{key}/{_fingerprint(df, key)}"
        if not self.has(f"{name}/_SUCCESS"):
            writer = df.write.option("mapreduce.fileoutputcommitter.marksuccessfuljobs", "true")
            writer.parquet(f"{self._url}/{name}", mode="overwrite")
        return name

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Meanwhile, show what the job adds to its records."""
        seen: set[str] = set()
        has_ended = threading.Event()

        def news() -> list[dict[str, Any]]:
            lines: list[str] = []
            for name in ("events.jsonl", "metrics.jsonl"):
                # It isn't there yet, or is being replaced. A last line may be half written.
                with suppress(Py4JError):
                    lines += self.read(name).split("\n")[:-1]
            records = []
            for line in lines:
                if line not in seen:
                    seen.add(line)
                    with suppress(ValueError):
                        records.append(json.loads(line))
            return sorted(records, key=lambda record: record.get("time", 0))

        def show() -> None:
            is_last = False
            while not is_last:
                is_last = has_ended.wait(_POLL_S)
                for line in filter(None, map(_in_words, news())):
                    print(line, file=sys.stderr, flush=True)

        news()
        (watcher := threading.Thread(target=show, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()


def _in_words(record: dict[str, Any]) -> str | None:
    if record.get("kind") == "train" and record.get("loss") is not None:
        return f"step {record['model_version']}: training loss {record['loss']:.4f}"
    return record.get("message")


def _fingerprint(df: DataFrame, key: str) -> str:
    """Of the types and the rows, in whatever order and partitions they come."""
    # Spark's own hash of a row passes over nulls, so (1, null) would equal (null, 1).
    micros = "yyyy-MM-dd HH:mm:ss.SSSSSS"
    exact = {"timestampFormat": micros, "timestampNTZFormat": micros, "timeZone": "UTC"}
    hashes = functions.xxhash64(functions.to_json(functions.struct("*"), exact))
    totals = df.select(hashes.cast("decimal(38, 0)").alias("hash"))
    [(rows, total)] = totals.agg(functions.count("*"), functions.sum("hash")).collect()
    if not rows:
        raise Error(f"`{key}` has no rows; check the DataFrame's source and filters")
    return hashlib.sha256(f"{df.dtypes} {rows} {total}".encode()).hexdigest()[:16]
