"""`gradhive.ray`, with the real Ray. Each test has a network of its own, with only loopback."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pyspark
import pytest
from conftest import ONLY_LOOPBACK, PATIENCE_S, ROOT, processes, run, wait_until

EXAMPLE = ROOT / "examples/ray/nodes.py"
START = """
import os, pathlib, runpy, sys, time
import ray
import gradhive.ray

# Spark's executors have other working folders.
DRIVING = pathlib.Path("driving").absolute()

def linger():
    DRIVING.touch()
    time.sleep(3600)
"""
UNDER = {
    "run": "print('Result:', gradhive.ray.run(driver))",
    "spark": """
from pyspark import SparkConf, SparkContext
settings = {
    "spark.executor.cores": "1",
    "spark.executor.memory": "512m",
    "spark.ui.enabled": "false",
    "spark.scheduler.minRegisteredResourcesRatio": "1",
    "spark.scheduler.maxRegisteredResourcesWaitingTime": "900s",
    "spark.cores.max": "3",
}
with SparkContext("local-cluster[1, 3, 2048]", conf=SparkConf().setAll(settings.items())) as spark:
    tasks = spark.parallelize(range(3), 3).barrier()
    print("Result:", tasks.mapPartitions(lambda _: [gradhive.ray.run(driver)]).collect()[0])
""",
}
COPY = {"run": "worker", "spark": "task"}


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    # A Spark cluster writes in its SPARK_HOME.
    for name in ("bin", "jars", "python"):
        (tmp_path / name).symlink_to(Path(pyspark.__file__).parent / name)
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
    # Ray's workers would overwrite the variable by which `processes` knows them.
    monkeypatch.setenv("SPT_NOENV", "1")
    # Not in `tmp_path`, since a socket's path must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield


def command(way, script, copies=3):
    Path("script.py").write_text(START + script + "\n" + UNDER[way])
    launcher = ["gradhive", "run", f"--num-workers={copies}", "--"] if way == "run" else []
    return [*ONLY_LOOPBACK, *launcher, sys.executable, "script.py"]


@pytest.mark.parametrize("way", UNDER)
def test_a_task_runs_on_each_of_three_nodes(way):
    output = run(*command(way, f"driver = runpy.run_path({str(EXAMPLE)!r})['driver']")).stdout
    assert f"Result: {[f'{COPY[way]} {rank}' for rank in range(3)]}" in output
    wait_until(lambda: not processes())


@pytest.mark.parametrize(("way", "victim"), [("run", "copy"), ("run", "raylet"), ("spark", "node")])
def test_a_killed_follower_is_named_and_nothing_is_left(way, victim):
    name = f"{COPY[way]} 2"
    line = command(way, "driver = linger")
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as job:
        wait_until(lambda: Path("driving").exists() or job.poll() is not None)
        mark = f"--node-name={name}" if victim == "raylet" else f'"node_name": "{name}"'
        [pid] = [pid for pid, line in processes() if mark in line]
        if victim == "copy":
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        os.kill(pid, signal.SIGKILL)
        said = job.communicate(timeout=PATIENCE_S)[1]
    assert job.returncode == 1
    assert (f"error: {name} " if victim == "copy" else f"Ray node of {name} has failed") in said
    wait_until(lambda: not processes())


def test_a_follower_that_never_joins_is_named():
    script = """
if os.environ["RANK"] == "1":
    time.sleep(3600)
gradhive.ray.run(linger, connect_timeout=2)
"""
    last = run(*command("run", script, copies=2), code=1).stderr.splitlines()[-1]
    assert "worker 1" in last and "Ray" in last
    wait_until(lambda: not processes())


def test_the_cluster_needs_its_token_keeps_to_loopback_and_shows_a_drivers_failure():
    script = """
import subprocess

def driver():
    connect = [sys.executable, "-c", "import ray; ray.init()"]
    assert subprocess.run(connect).returncode == 0
    wrong = {**os.environ, "RAY_AUTH_TOKEN": "0" * 64}
    refused = subprocess.run(connect, env=wrong, capture_output=True, text=True)
    assert refused.returncode and "token" in refused.stderr.lower(), refused.stderr
    subprocess.run("ss --listening --tcp --numeric --no-header > listeners", shell=True, check=True)
    raise ValueError("the driver's own mistake")
"""
    said = run(*command("run", script, copies=2), code=1).stderr
    assert "ValueError: the driver's own mistake" in said
    listeners = [line.split()[3] for line in Path("listeners").read_text().splitlines()]
    assert listeners and all("127.0.0.1" in address for address in listeners), listeners
    # The server that would ask for metadata writes this log.
    assert not list(Path(os.environ["RAY_TMPDIR"]).rglob("dashboard.log"))
