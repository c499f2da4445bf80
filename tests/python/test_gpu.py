"""Python models on the stand-in for a GPU, which `make stand-in` builds."""

import json
import os
from pathlib import Path

import pytest
import torch
from conftest import BUILT, export, run

import gradhive

STEPS = 10


def on_gpu(args, name, code=0, **variables):
    """Train, and give the stand-in's log lines for each minibatch."""
    folder, log = BUILT / "cuda-stand-in/python", Path(f"{name}.log").absolute()
    log.mkdir()
    variables |= {"LD_LIBRARY_PATH": folder, "PYTHONPATH": folder, "STAND_IN_LOG": log}
    command = ["gradhive", "train", *args, "--device=cuda", f"--job-dir={name}"]
    done = run(*command, code=code, env=os.environ | variables)
    text = "".join(file.read_text() for file in log.iterdir())
    steps = [[line.split() for line in own.splitlines()] for own in text.split("seed\n")]
    return done, steps


def is_lean(step):
    waits, ups, downs = ([line[0] for line in step].count(own) for own in ("wait", "up", "down"))
    return waits == 1 and ups <= 2 and downs == 1


@pytest.mark.parametrize("mode", ["", "--use-async --prefetch --records-per-task=100000"])
def test_every_kind_of_state_gives_the_cpus_results_with_one_wait_in_a_step(job, mode):
    flags = [f"--max-steps={STEPS}", "--export=last", "--optimizer=sgd(lr=0.1)", *mode.split()]
    args = job("models.Undropped", *flags)
    run("gradhive", "train", *args, "--job-dir=cpu")
    _, steps = on_gpu(args, "gpu")
    cpu, gpu = gradhive.load("cpu"), gradhive.load("gpu")
    torch.testing.assert_close(gpu.state_dict(), cpu.state_dict(), atol=1e-5, rtol=1e-5)
    for table in ("embedding", "extra"):
        torch.testing.assert_close(tuple(gpu.table(table)), tuple(cpu.table(table)))
    lean = [step for step in steps if is_lean(step)]
    assert len(lean) >= STEPS - 3, steps
    # The frozen tensor has 4 MB.
    assert all(sum(int(line[1]) for line in step if line[1:]) < 1e6 for step in lean), lean


def test_a_gpu_that_fails_is_a_lost_worker_and_changes_no_bit(job):
    args = job("models.Everything", "--max-steps=30", "--export=last")
    on_gpu(args, "calm")
    Path("failure").touch()
    on_gpu(args, "rough", STAND_IN_FAILURE=Path("failure").absolute())
    [recovery] = json.loads(Path("rough/summary.json").read_text())["recoveries"]
    assert "its GPU has failed" in recovery["cause"] and export("rough") == export("calm")


@pytest.mark.parametrize(
    "fault, message",
    [("clamp", "changed `head.weight` in place"), ("count", "has become 16777217")],
)
def test_what_the_servers_would_lose_is_refused_as_on_the_cpu(job, fault, message):
    done, _ = on_gpu(job("models.Lossy", f"--model-params=fault={fault}"), "job", code=1)
    assert message in done.stderr
