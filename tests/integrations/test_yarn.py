"""`gradhive.yarn`, with the real skein client and a stand-in for its application master."""

import json
import os
import shutil
import signal
import sys
import urllib.request
from pathlib import Path

import pytest
import skein
from conftest import ROOT, processes, run, wait_until
from skein_master import Master

import gradhive
from gradhive.yarn import application

CENSUS = ROOT / "examples/census.toml"


def ending_of(master):
    ending = wait_until(lambda: master.ending)
    wait_until(lambda: not processes())
    return ending


def while_running(master, look):
    found = wait_until(lambda: look() or master.ending)
    assert not master.ending, master.ending
    return found


def checkpointed_steps(job):
    whole = job.glob("checkpoints/step-*/checkpoint.json")
    return {int(file.parent.name.split("-")[1]) for file in whole} - {0}


def test_the_example_trains_with_an_evaluator(tmp_path):
    Path("census.yaml").write_text(run("python", ROOT / "examples/yarn/census.py", "job").stdout)
    spec = skein.ApplicationSpec.from_file("census.yaml")
    sizes = {name: service.instances for name, service in spec.services.items()}
    assert sizes == {"master": 1, "ps": 2, "worker": 2, "evaluator": 1, "tensorboard": 1}
    assert (spec.name, spec.services["ps"].resources.memory) == ("census", 1024)

    with Master(spec, tmp_path / "yarn") as master:
        assert ending_of(master) == ("SUCCEEDED", "")
    assert master.statuses == {f"{name}_{n}": 0 for name in sizes for n in range(sizes[name])}
    summary = json.loads(Path("job/summary.json").read_text())
    assert summary["metrics"]["auc"] >= 0.905
    assert f"{summary['metrics']['auc']:.4f}" in master.log("evaluator_0")
    # skein's page shows the values that are text.
    secrets = master.keys["secrets"].value
    assert b"PRIVATE KEY" in secrets
    with pytest.raises(UnicodeDecodeError):
        secrets.decode()


def test_lost_containers_are_replaced_and_a_stop_ends_the_application(tmp_path):
    job = tmp_path / "job"
    spec = application(
        CENSUS,
        job_dir=job,
        num_workers=2,
        num_ps_pods=1,
        num_epochs=100_000,
        tensorboard=True,
    )
    with Master(spec, tmp_path / "yarn") as master:

        def holder(key):
            owner = master.keys.get(key, skein.proto.KeyValue()).owner
            return owner.service_name and f"{owner.service_name}_{owner.instance}"

        for key, successor, sent in [
            ("ranks/worker/1", "worker_2", signal.SIGKILL),
            ("ranks/master/0", "master_1", signal.SIGKILL),
            ("tensorboard", "tensorboard_1", signal.SIGTERM),
        ]:
            while_running(master, lambda: checkpointed_steps(job))
            lost = while_running(master, lambda key=key: holder(key))
            os.killpg(master.containers[lost].pid, sent)
            while_running(master, lambda key=key, lost=lost: holder(key) not in ("", lost))
            assert holder(key) == successor
        while_running(master, lambda: holder("running") == "master_1")
        reached = max(checkpointed_steps(job))
        while_running(master, lambda: max(checkpointed_steps(job), default=0) > reached + 256)

        with urllib.request.urlopen(f"{master.pages['tensorboard'].target}data/logdir") as page:
            assert json.load(page) == {"logdir": f"{job}/tensorboard"}
        run("gradhive", "stop", job)
        assert ending_of(master)[0] == "KILLED"
    assert json.loads((job / "summary.json").read_text())["status"] == "stopped"


def test_text_reaches_the_job_intact_in_a_packed_environment(tmp_path):
    odd = 'it\'s "$(touch made)" `touch made` $HOME \\ é;'
    Path(f"{odd}.csv").write_text("x,y\n" + "1,1\n-1,0\n" * 50)
    Path("packed/bin").mkdir(parents=True)
    Path("packed/bin/activate").write_text(f'PATH="{tmp_path}/packed/bin:$PATH"\n')
    Path("packed/bin/my python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    Path("packed/bin/my python").chmod(0o755)
    spec = application(
        job_dir=odd,
        num_workers=1,
        model_def="lr",
        training_data=f"{odd}.csv",
        environment=shutil.make_archive("packed", "gztar", "packed"),
        python="my python",
    )
    assert list(spec.services) == ["master", "worker"]
    with Master(spec, tmp_path / "yarn") as master:
        assert ending_of(master) == ("SUCCEEDED", "")
    assert gradhive.load(odd).schema.label.name == "y"
    assert not list(tmp_path.rglob("made"))


def test_bad_input_fails_the_application_with_the_jobs_message(tmp_path):
    spec = application(CENSUS, job_dir="job", num_workers=1, label="incme")
    with Master(spec, tmp_path / "yarn") as master:
        status, diagnostics = ending_of(master)
    assert status == "FAILED"
    assert "incme" in diagnostics
    assert set(master.containers) == {"master_0", "worker_0"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"job_dir": "gs://bucket/job"}, "can't use gs://; for `job_dir`, give an hdfs://"),
        ({"num_workers": 0}, "`num_workers` is 0; give a whole number of 1 or more"),
        ({"training_data": {"x": [1]}}, "save `training_data` where they can"),
        ({"launcher": "local"}, "leave out `launcher`"),
        ({"flags": "--allow-plaintext"}, "`flags` must be a list of words"),
        ({"flags": ["--rank=1"]}, "`--rank` is set for each slot"),
        ({"learning_rat": 0.1}, "did you mean `learning_rate`"),
        ({"num_epochs": "many"}, "num_epochs"),
        ({"learning_rate": float("nan")}, "not finite"),
        ({"resources": {"workers": skein.Resources(1, 1)}}, "`workers`.*`worker`"),
        ({"resources": {"worker": "8 GiB"}}, "must be like skein.Resources"),
        ({"environment": "venv"}, "conda-pack or venv-pack"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_submitted(keys, message):
    with pytest.raises(gradhive.Error, match=message):
        application(CENSUS, **{"job_dir": "job", "num_workers": 1, **keys})
