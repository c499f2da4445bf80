"""Built-in models in an environment whose torch is not the one that they are built on."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import tomllib
import torch
from conftest import ROOT, export, run

import gradhive

pytestmark = pytest.mark.other_torch

MANIFEST = tomllib.loads((ROOT / "Cargo.toml").read_text())
VERSION = MANIFEST["workspace"]["metadata"]["libtorch"]["version"]
WHOLE = Path(tomllib.loads((ROOT / ".cargo/config.toml").read_text())["env"]["LIBTORCH"])


@pytest.fixture
def elsewhere(monkeypatch):
    """Runs gradhive as on another machine, which lacks the torch that the wheel was built on."""
    assert torch.__version__ != VERSION
    monkeypatch.setenv("XDG_CACHE_HOME", f"{os.getcwd()}/cache")
    monkeypatch.delenv("LIBTORCH", raising=False)
    Path("whole").mkdir()
    Path("dev").mkdir()

    def command(*args, has_gpu=False, code=0):
        steps = ['mount --bind "$0" whole', 'mount -t tmpfs none "$0"']
        if has_gpu:
            devices = "for name in null urandom; do ln -s $PWD/dev/$name /dev; done"
            steps += ["mount --rbind /dev dev", "mount -t tmpfs none /dev", devices]
            steps += ["touch /dev/nvidiactl"]
        script = " && ".join([*steps, '"$@"'])
        return run("unshare", "-rm", "sh", "-c", script, WHOLE.parent, "gradhive", *args, code=code)

    return command


def builtin(template, job_dir):
    data = f"--training-data={template}/data/train.csv"
    return ["train", "--model-def=deepfm", data, "--label=clicked", f"--job-dir={job_dir}"]


def test_the_packaged_libtorch_gives_the_model_that_the_whole_one_does(elsewhere, template):
    assert "GPU" not in elsewhere(*builtin(template, "packaged")).stderr
    run("gradhive", *builtin(template, "full"), env={**os.environ, "GRADHIVE_LIBTORCH": str(WHOLE)})
    assert export("packaged") == export("full")
    assert len(gradhive.load("packaged").predict(template / "data/test.csv")) > 0


def test_one_command_gives_what_a_gpu_or_a_rust_plugin_needs(elsewhere, template):
    remedy = re.compile(r"run `(pip install --target .*?)`")
    [for_gpu] = remedy.findall(elsewhere(*builtin(template, "first"), has_gpu=True).stderr)
    [for_plugin] = remedy.findall(elsewhere("zoo", "init", "--lang=rust", "mine", code=2).stderr)
    assert for_gpu == for_plugin and for_gpu.endswith(f" torch=={VERSION}")

    # This machine has that torch already, so the command's folder is linked to it.
    target = for_gpu.split()[3]
    link = f'mkdir -p "$(dirname {target})" && ln -s "$PWD/whole" {target}'
    subprocess.run(link, shell=True, check=True)
    assert not remedy.search(elsewhere(*builtin(template, "second"), has_gpu=True).stderr)
    elsewhere("zoo", "init", "--lang=rust", "mine")
    assert f"cache/gradhive/libtorch-{VERSION}/torch" in Path("mine/.cargo/config.toml").read_text()
