"""A plugin's mistakes, as its author sees them."""

import os
import re
import sys
from pathlib import Path

import pytest
from conftest import ZOO, run


@pytest.mark.parametrize(
    ("model", "flag", "code", "told"),
    [
        ("models.Raises", "", 1, ["ValueError: no such luck", "in explode", "return explode()"]),
        ("broken.Model", "", 2, ["No module named 'no_such_package'", 'broken.py", line 1']),
        ("nothing.Here", "", 2, ["choose from `models.Base`, `models.Behind`"]),
        ("models.Base", "--model-params=dimm=3", 2, ["did you mean `dim`?"]),
        ("models.Viewing", "", 2, ["`last.flipped` is a view of `head.weight`"]),
        ("models.Crashes", "", 1, ["SIGABRT", 'models.py", line']),
        ("models.ClampingLater", "--num-epochs=2", 1, ["changed `head.weight` in place"]),
        ("models.Counting", "", 1, ["`count` has become 16777217, which float32 can't"]),
        ("models.Counting", "--model-params=kind=float64", 1, ["has become 16777213.25"]),
        ("models.Measured", "--loss=hinge", 2, ["choose from `loss`, `squared`"]),
    ],
)
def test_a_fault_is_shown_once_and_nothing_is_relaunched(job, model, flag, code, told):
    args = [arg for arg in job(model, flag) if arg and not arg.startswith("--num-workers")]
    said = run("gradhive", "train", *args, "--job-dir=job", code=code).stderr
    assert [said.count(text) for text in told] == [1] * len(told), said
    assert "site-packages" not in said
    assert Path("job/logs/master.log").read_text().count("started worker") == 2


@pytest.mark.parametrize(
    ("model", "told"),
    [
        ("Flawed", ["reached `unused.bias`, `unused.weight`", "differ in the loss, training"]),
        ("Wide", ["the prediction has shape [64, 48], but the label needs [64, 1]"]),
        ("Squashed", ["ended in a sigmoid"]),
        ("Curriculum", ["the transform changed after `end_of_epoch`"]),
        ("Cooling", ["`end_of_epoch` changed `head.bias`"]),
        ("Listed", ["shape [1, 1] that is not in `state_dict()`"]),
        ("Clamping", ["changed `head.weight` in place"]),
    ],
)
def test_zoo_check_finds_what_would_train_wrongly(job, model, told):
    found = run("gradhive", "zoo", "check", *job(f"models.{model}"), code=1).stdout
    assert all(text in found for text in told), found


def test_zoo_list_names_models_without_running_their_modules():
    listed = run("gradhive", "zoo", "list", "--model-zoo", ZOO).stdout.split()
    assert "models.Raises" in listed and "models.explode" not in listed


def test_a_torch_that_is_too_old_is_refused(job):
    Path("sitecustomize.py").write_text(
        "import sys\n"
        "if 'gradhive.worker' in sys.orig_argv:\n"
        "    import torch\n"
        "    torch.__version__ = type(torch.__version__)('2.5.1')\n"
    )
    env = {**os.environ, "PYTHONPATH": os.getcwd()}
    said = run("gradhive", "train", *job("models.Base"), code=2, env=env).stderr
    assert "is torch 2.5.1, but Python models need 2.6 or later; run `pip install" in said


def test_a_libtorch_of_another_version_is_refused_with_both_and_the_fix(job):
    header = Path("torch/include/torch/headeronly/version.h")
    header.parent.mkdir(parents=True)
    parts = {"MAJOR": 2, "MINOR": 9, "PATCH": 1}.items()
    header.write_text("".join(f"#define TORCH_VERSION_{part} {n}\n" for part, n in parts))
    data = f"--training-data={Path(job('')[0]).parent}/data"
    args = ["train", "--model-def=lr", data, "--label=clicked"]
    done = run("gradhive", *args, code=2, env={**os.environ, "GRADHIVE_LIBTORCH": "torch"})
    both = r"is torch 2\.9\.1, but built-in and Rust models need (\S+); run `pip .* torch==\1`"
    assert re.search(both, done.stderr), done.stderr


def test_a_script_that_workers_would_run_again_is_refused(template):
    script = (template / "model.py").read_text()
    start = f"gradhive.train({str(template / 'job.toml')!r}, model_def=Clicks, num_epochs=1)"
    Path("script.py").write_text(f"{script}\n{start}\n")
    assert "__name__" in run(sys.executable, "script.py", code=1).stderr
    Path("script.py").write_text(f"{script}\nif __name__ == '__main__':\n    {start}\n")
    assert "script.Clicks" in run(sys.executable, "script.py").stderr
