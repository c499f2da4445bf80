"""Notebooks under a real Jupyter kernel, callbacks, and what a `Job` shows."""

import base64
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, export, run
from nbclient import NotebookClient
from torch import nn

import gradhive

MODEL = """
import gradhive, helpers, torch
WIDTH, KNOWN = 4, {"user_id", "item_id", "price", "history", "shop"}
ONE = torch.tensor(1.0)
def scaled(x):
    return helpers.halved(x) * WIDTH * ONE
class Base(torch.nn.Module):
    def __init__(self, setup: gradhive.Setup):
        super().__init__()
        setup.table("rows", WIDTH, [name for name in setup.schema.sparse_names if name in KNOWN])
class Net(Base):
    def __init__(self, setup):
        super().__init__(setup)
        self.head = torch.nn.Linear(2 * WIDTH, 1)
    def forward(self, batch, cx):
        return self.head(scaled(cx.table("rows").flatten(1)))
"""


def executed(notebook):
    # The timeout only turns a hang into a failure.
    return NotebookClient(notebook, timeout=1800, startup_timeout=600).execute()


def in_new_kernel(*cells):
    return executed(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))))


@pytest.fixture
def settings(template):
    data = str(template / "data/train.csv")
    return dict(training_data=data, label="clicked", sparse_features="user_id,item_id")


def test_the_example_notebook_runs_from_top_to_bottom():
    shutil.copy(ROOT / "examples/tutorial/make_log.py", ".")
    notebook = executed(nbformat.read(ROOT / "examples/tutorial/notebook.ipynb", 4))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    said = "".join(output.get("text", "") for output in outputs)
    shown = [text for output in outputs for text in output.get("data", {}).values()]
    assert "100%|" in said and "Warning" not in said
    assert any("<polyline" in text and "<th>auc</th>" in text for text in shown)
    assert any("'COMPLETE'" in text and "'PRUNED'" in text for text in shown)
    summaries = [
        json.loads(file.read_text()) for file in sorted(Path("jobs").glob("*/summary.json"))
    ]
    assert [summary["status"] for summary in summaries] == ["succeeded", "succeeded", "stopped"]
    assert summaries[0]["metrics"]["auc"] > 0.65
    assert summaries[2]["model_version"] == summaries[0]["model_version"] // 3


def test_a_cells_class_resumes_in_a_new_kernel_and_predicts_wherever_its_job_goes(settings):
    Path("helpers.py").write_text("PASSWORD = 'hunter2'\ndef halved(x):\n    return x / 2\n")
    train = f"gradhive.train(**{settings!r}, model_def=Net, job_dir='job', num_epochs=epochs)"
    # An editor that runs the cells of a file names that file.
    cells = ["__file__ = 'cells.py'", MODEL]
    in_new_kernel(*cells, "epochs = 1", train)
    refused = f"with pytest.raises(gradhive.Error, match='other code'): {train}"
    in_new_kernel(*cells, "epochs = 2", train, "import pytest; epochs, WIDTH = 3, 5", refused)
    Path("helpers.py").unlink()
    stored = Path("job/notebook/gradhive_notebook.py").read_text().split("'")[-2]
    assert b"halved" in base64.b64decode(stored) and b"hunter2" not in base64.b64decode(stored)

    table = pd.read_csv(settings["training_data"])[:50]
    model = gradhive.load("job")
    rows = np.hstack([model.rows(name, table[name]) for name in ("user_id", "item_id")])
    weight, bias = (model.state_dict()[f"head.{name}"].numpy() for name in ("weight", "bias"))
    expected = 1 / (1 + np.exp(-(2 * rows @ weight[0] + bias)))
    np.testing.assert_allclose(model.predict(table)["probability"], expected, atol=1e-6)

    # On another machine, the job's own copy of the class runs only if the user says so.
    shutil.rmtree(".state")
    moved = gradhive.load(shutil.move("job", "moved"))
    with pytest.raises(gradhive.Error, match="moved/notebook.*--trust-code"):
        moved.predict(table)
    found = moved.predict(table, trust_code=True)
    np.testing.assert_allclose(found["probability"], expected, atol=1e-6)


def test_a_class_that_cannot_be_sent_names_the_object_at_fault(settings, monkeypatch):
    turn, huge = threading.Lock(), np.zeros(9 << 20)

    class Locking(nn.Module):
        def forward(self, batch, cx):
            with turn:
                return super().forward(batch, cx)

    class Heavy(nn.Module):
        weights = huge

    Path("shared.py").write_text(
        "import threading\nUNUSED, TURN = threading.Lock(), threading.Lock()"
    )
    monkeypatch.syspath_prepend(".")
    cells = {"__name__": "__main__", "data": huge, "shared": __import__("shared")}
    exec("class Sharing:\n def forward(self, x): return x.data, shared.TURN", cells)

    for model, told in [
        (Locking, "`turn`, which is a lock"),
        (Heavy, "`Heavy.weights`.*64 MiB"),
        (cells["Sharing"], "`shared.TURN`, which is a lock"),
    ]:
        with pytest.raises(gradhive.Error, match=told):
            gradhive.train(**settings, model_def=model)
    assert not Path("jobs").exists()


def test_a_fault_in_a_cells_class_is_told_in_a_notebooks_words(settings):
    class Late(nn.Module):
        def __init__(self, setup):
            import beside_the_notebook  # noqa: F401

    with pytest.raises(gradhive.Error, match=r"(?s)a notebook's cell.*at the top of a cell"):
        gradhive.train(**settings, model_def=Late)
    with pytest.raises(gradhive.Error, match="`model_def` is a Linear"):
        gradhive.train(**settings, model_def=nn.Linear(2, 1))


def test_a_callback_sees_each_evaluation_once_and_stops_the_job_there_through_a_lost_master(
    settings,
):
    settings |= dict(model_def="deepfm", validation_split=0.2, export="last", quiet=True)
    seen = []

    def callback(step, metrics):
        seen.append((step, metrics["auc"]))
        if len(seen) in (2, 3):
            os.kill(json.loads(Path("job/master.json").read_text())["pid"], signal.SIGKILL)
        return np.True_ if len(seen) == 3 else seen

    job = gradhive.train(**settings, num_epochs=1000, job_dir="job", callback=callback)
    plain = gradhive.train(**settings, num_epochs=3)
    assert "its callback asked" in job.summary["cause"]
    assert list(plain.history["validation/auc"].dropna().items()) == seen
    assert job.history["validation/auc"].dropna().equals(plain.history["validation/auc"].dropna())
    weights = [{**export(one.job_dir), "model.json": None} for one in (job, plain)]
    assert weights[0] == weights[1]

    # An export that is lost is made again, of the same step.
    shutil.rmtree("job/model")
    again = gradhive.train(**settings, num_epochs=1000, job_dir="job", callback=lambda *_: True)
    assert again.summary["model_version"] == seen[-1][0]
    assert {**export("job"), "model.json": None} == weights[0]

    with pytest.raises(gradhive.Error, match="called at each evaluation; give `validation_data`"):
        gradhive.train(**{**settings, "validation_split": None}, callback=callback)


def test_a_job_outlives_a_python_that_is_killed_in_its_callback_and_obeys_the_next(settings):
    settings |= dict(model_def="lr", validation_split=0.2, num_epochs=1000, job_dir="job")
    settings["flags"] = ["--silence-timeout=30m"]
    dies = "lambda step, metrics: os.kill(os.getpid(), 9)"
    code = f"import gradhive, os; gradhive.train(**{settings!r}, callback={dies})"
    run(sys.executable, "-c", code, code=-9)
    steps = []
    job = gradhive.train(**settings, callback=lambda step, _: steps.append(step) or len(steps) == 3)
    assert steps == [steps[0], 2 * steps[0], job.summary["model_version"]]


def test_calibration_is_the_weighted_sum_of_the_predictions_over_that_of_the_labels(settings):
    table = pd.read_csv(settings["training_data"])
    table["w"] = table.index % 3
    for label, output in [("clicked", "probability"), ("price", "prediction")]:
        own = dict(training_data=table, validation_data=table[:900], label=label, weight="w")
        job = gradhive.train(**settings | own, model_def="lr", metrics=["mae", "calibration"])
        some = table[:900].assign(predicted=job.load().predict(table[:900])[output])
        expected = (some["w"] * some["predicted"]).sum() / (some["w"] * some[label]).sum()
        assert job.metrics["calibration"] == pytest.approx(expected, abs=1e-5)


def test_calibration_with_no_positive_record_is_refused_and_leaves_no_folder(settings):
    negatives = pd.read_csv(settings["training_data"]).query("clicked == 0")
    own = dict(validation_data=negatives, metrics=["calibration"], job_dir="jobs/named")
    with pytest.raises(gradhive.Error, match="no record is positive"):
        gradhive.train(**settings, **own, model_def="lr")
    assert not Path("jobs").exists()


def test_a_job_shows_its_names_as_text(settings):
    job = gradhive.train(**settings, model_def="lr", job_dir="<b>job")
    assert "&lt;b&gt;job" in job._repr_html_() and "<b>" not in job._repr_html_()
    assert job.history.index.name == "step" and job.history["train/loss"].notna().all()


@pytest.mark.usefixtures("namespaces")
def test_the_mlflow_example_logs_the_jobs_settings_curves_and_model(monkeypatch):
    # It has a network of its own with no way out, in case MLflow should try to report its use.
    apart = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    example = [ROOT / "examples/mlflow/log_job.py", ROOT / "examples/census.toml"]
    run_id = run(*apart, sys.executable, *example).stdout.split()[-1]
    read = f"""
import json, mlflow
client = mlflow.MlflowClient("sqlite:///mlflow.db")
curve = [one.value for one in client.get_metric_history({run_id!r}, "validation/auc")]
files = [one.path for one in client.list_artifacts({run_id!r}, "model")]
data = client.get_run({run_id!r}).data
print(json.dumps([data.params, data.metrics, curve, files]))
"""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    params, metrics, curve, files = json.loads(run(*apart, sys.executable, "-c", read).stdout)
    summary = json.loads(next(Path("jobs").glob("*/summary.json")).read_text())
    assert (params["model_def"], params["model_params.dim"]) == ("wide_deep", "8")
    assert len(curve) == 5 and curve[-1] == metrics["exported/auc"] == summary["metrics"]["auc"]
    assert "train/loss" in metrics and "model/model.json" in files
