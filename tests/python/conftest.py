"""These tests run in the environment that `make python-env` makes, on the installed wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILT = Path(sys.prefix).parent
ZOO = Path(__file__).parent / "zoo"


def pytest_configure(config):
    config.addinivalue_line("markers", "scores: trains on real data; `make test-scores` runs it")
    config.addinivalue_line("markers", "template: compiles a crate; `make test-template` runs it")
    config.addinivalue_line("markers", "other_torch: needs one; `make test-torches` runs it")


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def run(*args, code=0, **options):
    done = subprocess.run(list(map(str, args)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture
def namespaces():
    if subprocess.run("unshare -rmn true", shell=True).returncode:
        assert "GRADHIVE_REQUIRE_DATA" not in os.environ, "`unshare -rmn` must work"
        pytest.skip("`unshare -rmn` doesn't work here")


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins") / "my model"
    run(f"{sys.prefix}/bin/gradhive", "zoo", "init", folder)
    return folder


@pytest.fixture
def job(template):
    """The template's job, for a model of the tests' zoo."""

    def args(model, *flags):
        epochs = [] if any("--num-epochs" in flag for flag in flags) else ["--num-epochs=1"]
        own = [f"--model-zoo={ZOO}", f"--model-def={model}", "--num-workers=1"]
        return [str(template / "job.toml"), *own, *epochs, *flags]

    return args


def export(job_dir):
    return {file.name: file.read_bytes() for file in Path(job_dir, "model").iterdir()}
