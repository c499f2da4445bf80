"""The component and the example pipeline, under the real SDK and its local runner."""

import gzip
import json
import struct
import sys
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, processes, run
from kfp import components, dsl, local
from kfp.dsl import Dataset, Output

import gradhive
from gradhive.kubeflow import train_component

PIPELINE = ROOT / "examples/kubeflow/pipeline.py"
CENSUS = str(ROOT / "examples/census.toml")
FASHION = Path("/usr/share/datasets/fashion-mnist")
ALONE = {"num_workers": 1, "num_ps_pods": 1}


@pytest.fixture
def train(tmp_path):
    local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(tmp_path / "outputs"))
    return train_component("python")


def test_the_pipeline_compiles_to_a_loop_over_the_component():
    run(sys.executable, PIPELINE, "--image", "registry.example.com/gradhive:1")

    pipeline = yaml.safe_load(Path("pipeline.yaml").read_text())
    (loop,) = [
        task for task in pipeline["root"]["dag"]["tasks"].values() if "iteratorPolicy" in task
    ]
    assert "gradhive-train" in pipeline["components"][loop["componentRef"]["name"]]["dag"]["tasks"]
    outputs = pipeline["components"]["comp-gradhive-train"]["outputDefinitions"]["artifacts"]
    assert {name: output["artifactType"]["schemaTitle"] for name, output in outputs.items()} == {
        "model": "system.Model",
        "checkpoint": "system.Artifact",
        "tensorboard": "system.Artifact",
        "metrics": "system.Metrics",
    }
    for executor in pipeline["deploymentSpec"]["executors"].values():
        assert executor["container"]["image"] == "registry.example.com/gradhive:1"
        assert "pip install" not in " ".join(executor["container"]["command"])
    assert components.load_component_from_file("pipeline.yaml").name == "gradhive-cnn"


def first_images(split, count):
    for kind, header, size in [("images-idx3", 16, 28 * 28), ("labels-idx1", 8, 1)]:
        with gzip.open(FASHION / f"{split}-{kind}-ubyte.gz") as file:
            data = file.read(header + count * size)
        Path(f"{split}-{kind}-ubyte").write_bytes(data[:4] + struct.pack(">I", count) + data[8:])
    return str(Path(f"{split}-images-idx3-ubyte").absolute())


def test_the_pipeline_trains_the_cnn_with_each_rate_stepped_down():
    data = {
        "training_data": first_images("train", 2048),
        "validation_data": first_images("t10k", 512),
    }
    parameters = json.dumps({"num_epochs": 2, "settings": {**data, **ALONE}})
    log = run(sys.executable, PIPELINE, "--local", "--parameters", parameters).stdout

    trials = sorted(Path("local_outputs").glob("*/*/gradhive-train"))
    accuracies = [json.loads((trial / "metrics").read_text())["accuracy"] for trial in trials]
    assert min(accuracies) > 0.6
    assert f"best accuracy {max(accuracies):.4f}" in log
    for trial, rate in zip(trials, [0.001, 0.003], strict=True):
        assert json.loads((trial / "model/model.json").read_text())["plugin"]["model_def"] == "cnn"
        events = b"".join(file.read_bytes() for file in (trial / "tensorboard").iterdir())
        # In protobuf, a tag is followed by its value as field 2, a float32.
        for value in [rate, rate / 10]:
            assert b"train/learning_rate\x15" + struct.pack("<f", value) in events


def test_the_outputs_are_those_of_the_exported_step(train, tmp_path):
    job = tmp_path / "a job; $(exit 1)"
    # This rate diverges, so that the best step is not the last.
    schedule = {"name": "piecewise", "steps": [20], "factors": [1000]}
    settings = {**ALONE, "max-steps": 30, "evaluation_steps": 20, "export": "best"}
    given = {
        "job_file": CENSUS,
        "job_dir": str(job),
        "settings": {**settings, "learning_rate_scheduler": schedule},
        "flags": ["--monitor", "logloss", "--seed", 7],
    }
    outputs = train(**given).outputs

    summary = json.loads(
        (job / "summary.json").read_text(),
        object_hook=lambda table: {key: own for key, own in table.items() if own is not None},
    )
    assert (summary["exported_version"], summary["model_version"]) == (20, 30)
    assert outputs["summary"] == summary
    assert outputs["metrics"].metadata == summary["metrics"]
    assert outputs["model"].metadata == {"framework": "gradhive", "step": 20}
    assert len(gradhive.load(outputs["model"].path).schema.sparse) == 8
    scored = run(
        *["gradhive", "evaluate", "--json", "--model", outputs["checkpoint"].path],
        *["--validation-data", ROOT / "examples/data/adult/adult.test.gz"],
    )
    assert json.loads(scored.stdout)["metrics"] == pytest.approx(summary["metrics"])

    # A retry finds the job done, and gives the outputs again.
    again = train(**given).outputs
    assert again["summary"] == summary
    for name in ["model", "checkpoint", "tensorboard"]:
        first, second = [
            {file.name: file.read_bytes() for file in Path(found[name].path).iterdir()}
            for found in [outputs, again]
        ]
        assert first and first == second
    assert not processes()


@dsl.component(base_image="python", install_kfp_package=False)
def make_data(data: Output[Dataset]) -> None:
    with open(data.path, "w") as file:
        file.write("item,label\n" + "".join(f"i{n % 10},{n % 2}\n" for n in range(1000)))


def test_a_task_takes_its_data_and_first_weights_from_other_tasks(train):
    @dsl.pipeline
    def twice() -> dict:
        data = make_data().output
        shared = {"training_data": data, "validation_data": data}
        first = train(settings={"model_def": "lr", "learning_rate": 0.1}, **shared)
        # At this rate, it can be right only by what it was given.
        second = train(
            settings={"model_def": "lr", "learning_rate": 1e-9},
            warm_start=first.outputs["checkpoint"],
            **shared,
        )
        return second.outputs["summary"]

    metrics = twice().output["metrics"]
    assert metrics["accuracy"] == 1 and metrics["logloss"] < 0.6


@pytest.mark.parametrize(
    "given, message",
    [
        ({"settings": {"num_epoch": 2}}, "num_epochs"),
        ({"job_dir": "s3://bucket/job"}, "give a `job_dir` on a volume"),
    ],
)
def test_bad_input_fails_the_task_with_its_remedy(train, capsys, given, message):
    with pytest.raises(RuntimeError, match="FAILURE"):
        train(job_file=CENSUS, **given)

    log = capsys.readouterr().out
    assert any("error: " in line and message in line for line in log.splitlines())
    assert "Traceback" not in log


def test_the_component_needs_an_image():
    with pytest.raises(gradhive.Error, match="name one that has gradhive"):
        train_component("")
