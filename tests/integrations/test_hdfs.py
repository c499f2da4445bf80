"""Data and job folders in a real HDFS. Hadoop's own shell puts files there and fetches them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from conftest import PATIENCE_S, ROOT, exported, processes, run, wait_until
from hadoop import SERVICE, hadoop

from gradhive.yarn import application

pytestmark = pytest.mark.xdist_group("hdfs")
DAILY = ROOT / "examples/daily"
HOME = f"{SERVICE}/user/alice"
SMALL = ["--model-def=lr", "--label=y", "--num-workers=1"]


def as_alice(cluster, monkeypatch):
    monkeypatch.setenv("HADOOP_CONF_DIR", str(cluster.folder))
    monkeypatch.setenv("HADOOP_USER_NAME", "alice")
    return cluster


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with hadoop(tmp_path_factory.mktemp("hdfs")) as cluster:
        yield cluster


@pytest.fixture
def hdfs(shared_cluster, monkeypatch):
    return as_alice(shared_cluster, monkeypatch)


@pytest.fixture
def own_hdfs(tmp_path_factory, monkeypatch):
    """For a test that harms it."""
    with hadoop(tmp_path_factory.mktemp("hdfs")) as cluster:
        yield as_alice(cluster, monkeypatch)


def put(hdfs, folder):
    hdfs.shell("-put", folder, HOME)
    hdfs.shell("-chown", "-R", "alice", f"{HOME}/{folder}")


def write_rows(path, count=2000):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("x,y\n" + "".join(f"v{n % 10},{int(n % 10 < 4)}\n" for n in range(count)))


def read_until(process, text):
    said = []
    while text not in (line := process.stderr.readline()):
        assert line, "".join(said)
        said.append(line)


def kill(mark):
    [pid] = [pid for pid, line in processes() if mark in line]
    os.kill(pid, signal.SIGKILL)


def test_the_daily_job_gives_a_local_runs_bytes_through_a_lost_server_and_master(hdfs):
    days = [["2026-01-01"], ["2026-01-02", "2026-01-01"]]
    for day, *_ in days:
        run("python", DAILY / "make_day.py", "daily", day)
    put(hdfs, "daily")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for day in days:
        with hdfs.host.start(DAILY / "run.sh", f"{HOME}/daily", *day, **pipes) as script:
            if day == days[0]:
                read_until(script, "step 100:")
                kill("--ps-id=1")
                read_until(script, "step 200:")
                kill("gradhive-master")
            scores, said = script.communicate(timeout=PATIENCE_S)
        assert script.returncode == 0, said
        local = run(DAILY / "run.sh", "daily", *day).stdout
        assert json.loads(scores)["metrics"] == json.loads(local)["metrics"]

    hdfs.shell("-get", f"{HOME}/daily", "fetched")
    for day, *_ in days:
        assert exported(f"fetched/jobs/{day}") == exported(f"daily/jobs/{day}")
        tables = [f"{root}/predictions-{day}.parquet" for root in ("fetched", "daily")]
        assert pyarrow.parquet.read_table(tables[0]) == pyarrow.parquet.read_table(tables[1])
    summary = json.loads(Path("fetched/jobs/2026-01-01/summary.json").read_text())
    assert {recovery["role"] for recovery in summary["recoveries"]} == {"ps", "master"}
    assert "step" in Path("fetched/jobs/2026-01-02/logs/master.log").read_text()
    wait_until(lambda: not processes())


def test_pyspark_trains_and_predicts_with_its_folder_in_the_default_file_system(hdfs, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    script = """
from pyspark.sql import SparkSession
from gradhive.spark import predict, train

spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", False).getOrCreate()
rows = [(f"v{n % 10}", int(n % 10 < 4)) for n in range(4000)]
df = spark.createDataFrame(rows, "x string, y int")
job = train(df, job_dir="sparked", num_workers=2, model_def="lr", label="y", num_epochs=5)
scored = predict(df, "sparked")
print(job.job_dir, scored.where("(probability > 0.5) = (y = 1)").count())
"""
    assert hdfs.host.run("python", "-c", script).stdout.split() == [f"{HOME}/sparked", "4000"]
    assert not Path("sparked").exists()


def test_under_yarn_a_path_with_no_scheme_is_in_the_default_file_system(hdfs):
    keys = {"num_workers": 1, "model_def": "lr", "label": "y"}
    data = ["/absent/a", "b", "hdfs:/c", "file:///mnt/d", "s3a://e/f"]
    script = application(job_dir="job", training_data=data, **keys).services["master"].script
    assert (
        json.dumps([f"{SERVICE}/absent/a", f"{HOME}/b", f"{SERVICE}/c", "/mnt/d", "s3://e/f"])
        in script
    )
    assert f'"job_dir": "{HOME}/job"' in script

    # A job that was on a mounted disk must not begin again in HDFS.
    Path("mounted").mkdir()
    call = f"import gradhive.yarn; gradhive.yarn.application(job_dir='mounted', **{keys})"
    said = hdfs.host.run("python", "-c", call, code=1).stderr
    assert f"it means {HOME}/mounted" in said and f"file://{Path.cwd()}/mounted" in said


def test_each_spelling_of_a_url_finds_the_same_rows(hdfs):
    for name in "day=1/a b%20.csv", "day=2/b.csv", "day=2/c.csv._COPYING_", "_temporary/d.csv":
        write_rows(f"spelt/{name}", 150_000)
    put(hdfs, "spelt")
    hdfs.shell("-chmod", "000", f"{HOME}/spelt/_temporary")
    clusters = SERVICE, "hdfs://", "hdfs:", "hdfs://localhost", "hdfs://127.0.0.1:8020"
    for url in *(f"{cluster}/user/alice/spelt/" for cluster in clusters), f"{HOME}/sp*/day=?/*":
        assert "300,000" in hdfs.host.run("gradhive", "inspect", url, "--label=y").stdout, url


def write_delta_table():
    def add(name, count):
        rows = {"x": [f"v{n % 7}" for n in range(count)], "y": [n % 2 for n in range(count)]}
        pyarrow.parquet.write_table(pyarrow.table(rows), file := Path("delta", name))
        known = {"path": name, "size": file.stat().st_size, "partitionValues": {}}
        return {"add": {**known, "modificationTime": 0, "dataChange": True}}

    Path("delta/_delta_log").mkdir(parents=True)
    kinds = {"x": "string", "y": "long"}
    fields = [
        {"name": n, "type": kind, "nullable": True, "metadata": {}} for n, kind in kinds.items()
    ]
    table = {"id": "t", "format": {"provider": "parquet", "options": {}}, "configuration": {}}
    table |= {
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": [],
    }
    protocol = {"minReaderVersion": 1, "minWriterVersion": 2}
    commits = [
        [{"protocol": protocol}, {"metaData": table}, add("old.parquet", 500)],
        [{"remove": {"path": "old.parquet", "dataChange": True}}, add("new.parquet", 321)],
    ]
    for version, actions in enumerate(commits):
        Path(f"delta/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_delta_table_gives_its_live_rows(hdfs):
    write_delta_table()
    put(hdfs, "delta")
    for url in f"{HOME}/delta", "hdfs:///user/alice/delta":
        assert "321" in hdfs.host.run("gradhive", "inspect", url, "--label=y").stdout


def test_a_large_model_is_written_in_pieces_and_replaced_when_the_job_goes_on(hdfs):
    write_rows("rows.csv", 256)
    job = ["gradhive", "train", "--model-def=dnn", "--label=y", "--training-data=rows.csv"]
    job += ["--model-params=hidden=[4096,2304]", "--num-ps-pods=1", "--num-workers=1"]
    for epochs in 1, 2:
        hdfs.host.run(*job, f"--num-epochs={epochs}", f"--job-dir={HOME}/large")
        run(*job, f"--num-epochs={epochs}", "--job-dir=local")
    hdfs.shell("-get", f"{HOME}/large", "fetched")
    assert exported("fetched") == exported("local")
    assert max(map(len, exported("fetched").values())) > 32 << 20
    assert not list(Path("fetched").rglob(".gradhive-partial*"))


def test_files_follow_the_umask_and_another_user_cannot_resume_a_job(hdfs, monkeypatch):
    write_rows("rows.csv")
    job = f"{HOME}/guarded"
    train = ["gradhive", "train", *SMALL, "--training-data=rows.csv", f"--job-dir={job}"]
    own = hdfs.host.start(*train, "--num-epochs=1000000", stderr=subprocess.DEVNULL)
    wait_until(lambda: "step-" in hdfs.shell("-ls", "-R", HOME).partition("guarded")[2])
    listed = [line.split() for line in hdfs.shell("-ls", job).splitlines()[1:]]
    modes = {Path(words[-1]).name: words[0] for words in listed}
    assert (modes["token"], modes["job.toml"]) == ("-rw-------", "-rw-r-----")
    assert modes["generations"] == "drwxr-x---"
    hdfs.host.run("gradhive", "stop", job)
    assert own.wait(PATIENCE_S) == 3

    hdfs.shell("-chmod", "o+rx", HOME)
    hdfs.shell("-chmod", "-R", "o+rX", job)
    monkeypatch.setenv("HADOOP_USER_NAME", "bob")
    assert "stopped" in hdfs.host.run("gradhive", "status", job).stdout.lower()
    assert "user=bob" in hdfs.host.run(*train, "--num-epochs=1000000", code=2).stderr


def test_an_output_that_cannot_be_used_is_refused_before_any_work(hdfs):
    write_rows("out/rows.csv")
    write_rows("out/folder.csv/rows.csv")
    put(hdfs, "out")
    run("gradhive", "train", *SMALL, "--training-data=out/rows.csv", "--job-dir=job")
    predict = ["gradhive", "predict", "--model=job", f"--prediction-data={HOME}/out/rows.csv"]
    for output, why in [
        ("hdfs://localhost:8020/user/alice/out/rows.csv", "is among the data"),
        (f"{HOME}/out/folder.csv", "is a directory"),
        (f"{SERVICE}/denied.csv", "HDFS denies access"),
    ]:
        assert why in hdfs.host.run(*predict, f"--output={output}", code=2).stderr
    hdfs.shell("-chmod", "000", f"{HOME}/out/folder.csv")
    said = hdfs.host.run("gradhive", "inspect", f"{HOME}/out", code=2).stderr
    assert 'inode="/user/alice/out/folder.csv"' in said


def test_a_mistake_gets_its_cause_and_the_right_status(hdfs, monkeypatch):
    def said(data, job_dir, code):
        train = ["gradhive", "train", *SMALL, f"--training-data={data}", f"--job-dir={job_dir}"]
        error = hdfs.host.run(*train, code=code).stderr
        assert not any(noise in error for noise in ("org.apache", "panicked", "_delta_log")), error
        return error

    write_rows("rows.csv")
    hdfs.shell("-put", "rows.csv", "/private.csv")
    assert "HDFS denies access" in said(f"{SERVICE}/private.csv", "job", 2)
    assert "user=alice, access=WRITE" in said("rows.csv", f"{SERVICE}/job", 2)
    assert "no such file in HDFS; check the path" in said(f"{HOME}/absent.csv", "job", 2)
    assert "choose another --job-dir" in said("rows.csv", f"{SERVICE}/private.csv/job", 2)
    for data, job_dir in (
        ("hdfs://localhost:1/a.csv", "job"),
        ("rows.csv", "hdfs://localhost:1/job"),
    ):
        assert "the NameNode at localhost:1 doesn't answer" in said(data, job_dir, 1)
    assert "give its name service" in said("hdfs://localhost:8021/a.csv", "job", 1)
    monkeypatch.setenv("HADOOP_CONF_DIR", ".")
    assert "set HADOOP_CONF_DIR" in said("hdfs:///a.csv", "job", 2)
    Path("core-site.xml").write_text("<configuration><property>\n</configuration>")
    assert "core-site.xml can't be used" in said(f"{HOME}/a.csv", "job", 2)


def test_a_job_outlives_a_namenode_and_a_lost_datanode_is_named(own_hdfs):
    hdfs = own_hdfs
    write_rows("data/rows.csv", 20_000)
    put(hdfs, "data")
    write_delta_table()
    put(hdfs, "delta")
    train = ["gradhive", "train", *SMALL, "--num-epochs=30"]
    there = [f"--training-data={HOME}/data", f"--job-dir={HOME}/job"]
    with hdfs.host.start(*train, *there, stderr=subprocess.PIPE, text=True) as job:
        read_until(job, "steps on")
        hdfs.kill("a")
        hdfs.activate("b")
        said = job.communicate(timeout=PATIENCE_S)[1]
    assert job.returncode == 0, said
    hdfs.shell("-get", f"{HOME}/job", "fetched")
    run(*train, "--training-data=data", "--job-dir=local")
    assert exported("fetched") == exported("local")

    hdfs.kill("datanode")
    ways = [[there[0], "--job-dir=reads"], ["--training-data=data", f"--job-dir={HOME}/writes"]]
    ways.append([f"--training-data={HOME}/delta", "--job-dir=table"])
    for job in [hdfs.host.start(*train, *way, stderr=subprocess.PIPE, text=True) for way in ways]:
        said = job.communicate(timeout=PATIENCE_S)[1]
        assert job.returncode == 1 and "DataNodes are lost" in said, said
