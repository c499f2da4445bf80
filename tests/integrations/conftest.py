"""These tests run in the environment that `make test-integrations` makes, on the wheel."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MARK = "GRADHIVE_TEST_SANDBOX"
# Only turns a hang into a failure.
PATIENCE_S = 900
# Runs the command after it in a network that has only loopback.
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(MARK, str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name == "GRADHIVE_TOKEN":
            monkeypatch.delenv(name)
    yield
    for pid, _ in processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def run(*args, code=0, **options):
    options.setdefault("timeout", PATIENCE_S)
    done = subprocess.run(list(map(str, args)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def wait_until(look):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := look()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


def processes():
    """The id and command line of each live process that this test started."""
    mark, found = f"{MARK}={os.environ[MARK]}".encode(), []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (folder / "environ").read_bytes().split(b"\0"):
                line = (folder / "cmdline").read_bytes().replace(b"\0", b" ")
                found.append((int(folder.name), line.decode(errors="replace")))
    return found


def exported(job_dir):
    """The weights that a job exported, by file name."""
    files = {file.name: file.read_bytes() for file in Path(job_dir, "model").glob("*.safetensors")}
    assert files
    return files
