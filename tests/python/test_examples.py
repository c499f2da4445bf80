"""The templates, the guide and the fine-tuning example, as their readers would run them."""

import gzip
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import BUILT, ROOT, run
from safetensors.torch import load_file

import gradhive


def train_and_predict(folder, **options):
    run("gradhive", "zoo", "check", folder, **options)
    done = run("gradhive", "train", folder / "job.toml", "--json", "--job-dir=job", **options)
    assert json.loads(done.stdout)["metrics"]["auc"] > 0.8
    table = pd.read_csv(folder / "data/test.csv")
    said = gradhive.load("job").predict(table)["probability"]
    assert ((said > 0.5) == table["clicked"]).mean() == json.loads(done.stdout)["metrics"][
        "accuracy"
    ]


def test_the_python_template_trains_predicts_and_passes_its_test(template):
    train_and_predict(template)
    run("pytest", "-p", "no:cacheprovider", cwd=template)
    assert "not empty" in run("gradhive", "zoo", "init", template, code=2).stderr


@pytest.mark.template
def test_the_rust_template_builds_outside_the_workspace_and_passes_its_test(monkeypatch):
    run("gradhive", "zoo", "init", "clicks", "--lang=rust")
    # Kept from run to run, and unoptimised: from nothing, a build takes many minutes.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "gradhive/template/clicks"
    for file in (file for file in Path("clicks").rglob("*") if file.is_file()):
        kept = folder.parent / file
        if not kept.exists() or kept.read_bytes() != file.read_bytes():
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, kept)
    for kept in (folder / "sdk").rglob("*.rs"):
        if not kept.relative_to(folder.parent).exists():
            kept.unlink()
    monkeypatch.setenv("CARGO_TARGET_DIR", str(folder.parent / "target"))
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
    train_and_predict(folder)
    run("cargo", "test", "--release", cwd=folder)

    (folder / "src/main.rs").write_text("fn main() { oops }")
    said = run("gradhive", "train", folder / "job.toml", code=2).stderr
    assert said.count("cannot find value `oops`") == 1 and "doesn't build" in said


def test_the_guide_shows_the_code_that_is_tested():
    blocks = re.findall(
        r"```(python|rust)\n(.*?)```", (ROOT / "docs/two-tower.md").read_text(), re.S
    )
    files = {"python": "model.py", "rust": "main.rs"}
    assert {language for language, _ in blocks} == files.keys()
    for language, code in blocks:
        assert code in (ROOT / "examples/two_tower" / files[language]).read_text()


def test_the_guides_two_models_are_one(template):
    zoos = {"model.TwoTower": ROOT / "examples/two_tower", "two_tower": BUILT / "two-tower"}
    python, rust = (
        gradhive.train(template / "job.toml", model_def=name, model_zoo=zoo, num_workers=1)
        for name, zoo in zoos.items()
    )
    # By chance, half of a minibatch's items would outrank the one that was clicked.
    assert python.metrics["rank"] < 0.2 and rust.metrics["rank"] < 0.2
    assert rust.metrics.keys() == {"rank", "auc", "loss"}

    # Either can score what the other learnt.
    manifest = Path(python.job_dir, "model/model.json")
    manifest.write_text(manifest.read_text().replace("model.TwoTower", "two_tower"))
    flags = [f"--model={python.job_dir}", f"--model-zoo={BUILT}/two-tower", "--json"]
    flags.append(f"--validation-data={template}/data/test.csv")

    def scores(*more):
        return json.loads(run("gradhive", "evaluate", *flags, *more).stdout)["metrics"]

    assert scores() == pytest.approx(python.metrics, abs=1e-4)
    picked = scores("--loss=pointwise", "--eval-metrics-fn=ranking", "--metrics=logloss")
    assert picked.keys() == {"rank", "logloss", "loss"}
    assert picked["loss"] == pytest.approx(picked["logloss"])


@pytest.mark.scores
def test_a_fine_tuned_timm_model_scores_the_same_in_plain_pytorch():
    import timm

    source = Path("/usr/share/datasets/fashion-mnist")
    if not source.exists() and "GRADHIVE_REQUIRE_DATA" not in os.environ:
        pytest.skip(f"{source} is missing")
    images, labels = (
        np.frombuffer(
            gzip.decompress((source / f"t10k-{name}-ubyte.gz").read_bytes())[start:], "u1"
        )
        for name, start in [("images-idx3", 16), ("labels-idx1", 8)]
    )
    images, labels = images.reshape(-1, 28, 28)[:300], labels[:300]
    for name, values in [("images-idx3", images), ("labels-idx1", labels)]:
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        Path(f"few-{name}-ubyte").write_bytes(header + values.tobytes())
    example = ROOT / "examples/finetune"
    assert len((example / "resnet18.py").read_text().splitlines()) < 40
    short = dict(max_steps=20, minibatch_size=32, num_workers=1)
    job = gradhive.train(example / "job.toml", validation_data="few-images-idx3-ubyte", **short)

    plain = torch.nn.ModuleDict({"net": timm.create_model("resnet18", num_classes=10)})
    plain.load_state_dict(load_file(f"{job.job_dir}/model/dense-00000.safetensors"))
    feature = job.load().schema.dense[0]
    inputs = (torch.tensor(images).float().unsqueeze(1) - feature.mean) / feature.std
    inputs = torch.nn.functional.interpolate(inputs, 64, mode="bilinear").expand(-1, 3, -1, -1)
    with torch.no_grad():
        logits, truth = plain.eval()["net"](inputs), torch.tensor(labels).long()
    accuracy = (logits.argmax(1) == truth).double().mean().item()
    assert accuracy == pytest.approx(job.metrics["accuracy"]) and accuracy > 0.3
    logloss = torch.nn.functional.cross_entropy(logits, truth).item()
    assert logloss == pytest.approx(job.metrics["logloss"], abs=1e-4)
