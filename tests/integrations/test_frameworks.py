"""Scripts of other frameworks, under `gradhive run` and `gradhive join`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, processes, run, wait_until
from machines import two_machines


def python_for(framework):
    folder = {"tensorflow": "python", "horovod": "horovod"}.get(framework)
    if folder is None:
        return sys.executable
    python = Path(os.environ.get("GRADHIVE_TEST_TOOLS", ""), folder, "bin/python")
    if not python.exists():
        assert not os.environ.get("GRADHIVE_REQUIRE_DATA"), f"{python} is missing"
        pytest.skip(f"{python} is missing")
    return python


SCRIPTS = {
    "pytorch": "ddp.py",
    "tensorflow": "multi_worker.py",
    "horovod": "horovod_torch.py",
    "xgboost": "boosting.py",
}


@pytest.mark.parametrize("way", ["run", "join"])
@pytest.mark.parametrize("framework", SCRIPTS)
def test_two_copies_train_one_model(framework, way):
    script = [python_for(framework), ROOT / "examples/run" / SCRIPTS[framework]]
    line = ["gradhive", way, "--job-dir=job", "--num-workers=2", "--", *script]
    if way == "run":
        output = run(*line).stdout
    else:
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as other:
            output = run(*line).stdout + other.communicate()[0]
        assert other.returncode == 0
    biases = dict(re.findall(r"^\[worker (\d)\] .*bias (\S+)$", output, re.MULTILINE))
    # Alone, they would end at 0 and at 1.
    assert biases["0"] == biases["1"] and abs(float(biases["0"]) - 0.5) < 0.2
    wait_until(lambda: not processes())


def test_lightning_meets_across_two_machines():
    flags = "--job-dir=job --num-workers=2 --interface=auto --allow-plaintext".split()
    script = [sys.executable, ROOT / "examples/run/lightning_ddp.py"]
    line = ["gradhive", "join", *flags, "--", *script]
    with two_machines() as (first, second):
        with first.start(*line, stdout=subprocess.PIPE, text=True) as other:
            output = second.run(*line).stdout + other.communicate()[0]
    assert other.returncode == 0
    biases = dict(re.findall(r"^\[worker \d\] node (\d), bias (\S+)$", output, re.MULTILINE))
    assert biases["0"] == biases["1"] and abs(float(biases["0"]) - 0.5) < 0.2
