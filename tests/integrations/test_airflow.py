"""The operators and the example DAGs, under the real Airflow."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from conftest import PATIENCE_S, ROOT, processes, run, wait_until

CENSUS = ROOT / "examples/census.toml"
SETTINGS = {
    "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
    "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "examples/airflow"),
    "AIRFLOW__METRICS__OTEL_ON": "False",
    "AIRFLOW__TRACES__OTEL_ON": "False",
}


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    env = {**os.environ, **SETTINGS, "AIRFLOW_HOME": str(home)}
    run(f"{sys.prefix}/bin/airflow", "db", "migrate", env=env)
    return home / "airflow.db"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name, value in {**SETTINGS, "AIRFLOW_HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def database(migrated, tmp_path):
    shutil.copy(migrated, tmp_path)


@pytest.fixture
def operators(home):
    """Imported late, since Airflow reads its settings then."""
    import gradhive.airflow

    return gradhive.airflow


def dags_test(dag, code=0, **conf):
    conf = json.dumps({"jobs": str(Path("jobs").absolute()), **conf})
    return run("airflow", "dags", "test", dag, "--conf", conf, code=code).stdout


def query(sql):
    with closing(sqlite3.connect("airflow.db")) as connection:
        return dict(connection.execute(sql))


def states():
    return query("select task_id, state from task_instance")


def returned():
    rows = query("select task_id, cast(value as text) from xcom where key = 'return_value'")
    return {task: json.loads(value) for task, value in rows.items()}


def left_running():
    return [line for _, line in processes() if "dags test" not in line]


def saved_step(job):
    files = Path(job).glob("checkpoints/step-*/checkpoint.json")
    return max((int(file.parent.name.split("-")[1]) for file in files), default=0)


def test_the_training_dag_returns_the_summary(database):
    log = dags_test("gradhive_train", epochs=1)

    assert states() == {"train": "success", "report": "success"}
    summary = returned()["train"]
    job = Path(summary.pop("job_dir"))
    assert summary == json.loads((job / "summary.json").read_text())
    assert summary["records_trained"] == 32561
    assert returned()["report"] == pytest.approx(summary["metrics"]["auc"])
    assert returned()["report"] > 0.9
    assert "epoch 1, step 128: accuracy" in log


def test_the_join_dag_trains_one_model_in_parallel_tasks(database):
    log = dags_test("gradhive_join")

    tasks = ["prepare", "rank_0", "rank_1", "clean_up", "summarize"]
    assert states() == dict.fromkeys(tasks, "success")
    assert returned()["rank_0"] == returned()["rank_1"]
    assert returned()["summarize"].startswith("2 ranks succeeded")
    # Alone, the ranks would reach 0 and 1.
    for rank in range(2):
        (line,) = [line for line in log.splitlines() if f"[worker {rank}] loss" in line]
        assert float(line.split("bias ")[1].split()[0]) == pytest.approx(0.5, abs=0.05)
    assert [path.name for path in Path("jobs/ddp").glob("*/*")] == ["job"]
    assert not left_running()


def test_the_clean_up_does_not_hide_a_failed_rank(database):
    script = Path("fails.py").absolute()
    script.write_text("import os, signal\nexit(7) if os.environ['RANK'] == '1' else signal.pause()")
    dags_test("gradhive_join", code=1, script=str(script))

    assert states() == {
        "prepare": "success",
        "rank_0": "failed",
        "rank_1": "failed",
        "clean_up": "success",
        "summarize": "upstream_failed",
    }
    assert [path.name for path in Path("jobs/ddp").glob("*/*")] == ["job"]
    assert not left_running()


ENDLESS = f"""
import time
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG
from gradhive.airflow import GradhiveTrainOperator

def pause(context):
    Path("paused").touch()
    while Path("paused").exists():
        time.sleep(0.05)

with DAG("endless"):
    GradhiveTrainOperator(
        task_id="train",
        job_file={str(CENSUS)!r},
        job_dir=Path("job").absolute(),
        settings=dict(num_epochs=100_000, num_workers=1, num_ps_pods=1),
        retries=3,
        retry_delay=timedelta(0),
        execution_timeout=timedelta(days=1),
        on_retry_callback=pause,
    )
"""


def test_a_kill_or_a_timeout_stops_the_job_and_the_retry_resumes_it(database, monkeypatch):
    Path("dags").mkdir()
    Path("dags/endless.py").write_text(ENDLESS)
    monkeypatch.setenv("AIRFLOW__CORE__DAGS_FOLDER", str(Path("dags").absolute()))
    with open("log", "w") as log:
        airflow = subprocess.Popen(["airflow", "dags", "test", "endless"], stdout=log, stderr=log)

    def wait_for(look):
        wait_until(lambda: look() or airflow.poll() is not None)
        assert look(), Path("log").read_text()

    stops = [0]
    # Airflow kills a task with the first, and its timer for `execution_timeout` sends the second.
    for number in [signal.SIGTERM, signal.SIGALRM]:
        wait_for(lambda: saved_step("job") > stops[-1])
        airflow.send_signal(number)
        wait_for(Path("paused").exists)
        summary = json.loads(Path("job/summary.json").read_text())
        assert summary["status"] == "stopped"
        assert summary["model_version"] == saved_step("job")
        assert not left_running()
        stops.append(summary["model_version"])
        Path("paused").unlink()

    wait_for(lambda: saved_step("job") > stops[-1])
    run("gradhive", "stop", "job")
    assert airflow.wait(PATIENCE_S) == 1
    log = Path("log").read_text()
    assert "AirflowTaskTimeout" in log
    for step in stops[1:]:
        assert f"resuming from the checkpoint of step {step}:" in log
    # One retry is left, and would have undone the stop.
    assert query("select state, try_number from task_instance") == {"failed": 3}


def test_a_failed_job_may_be_retried_and_a_finished_one_is_not_trained_again(operators, tmp_path):
    from airflow.sdk.exceptions import AirflowException

    # The folder's name would not survive a shell.
    job = tmp_path / "a job; $(exit 1)"
    settings = {"max-steps": "3", "num_workers": 1, "num_ps_pods": 1, "seed": None}
    train = operators.GradhiveTrainOperator(
        task_id="train", job_file=CENSUS, job_dir=job, settings=settings, flags=["--timeout=1ms"]
    )
    with pytest.raises(AirflowException, match="ran past its --timeout") as failure:
        train.execute({})
    assert failure.type is AirflowException

    train.flags = []
    first = train.execute({})

    assert (first["job_dir"], first["model_version"]) == (str(job), 3)
    assert train.execute({}) == first


@pytest.mark.parametrize(
    "given, message",
    [
        ({"job_file": "absent.toml"}, "can't read the job file absent.toml"),
        ({"settings": {"num_epoch": 2}}, "num_epochs"),
        ({"settings": {"num_epochs": "many"}}, "many"),
        ({"settings": {"seed": object()}}, "can't be a setting"),
        ({"settings": {"job_dir": "/other"}}, "give it only to the operator"),
        ({"settings": "{'seed': 1}"}, "give a dict"),
        ({"job_dir": "jobs/here"}, "give an absolute path"),
        ({"flags": "--tls-dir certs"}, "give a list"),
    ],
)
def test_bad_input_to_training_is_not_retried(operators, tmp_path, given, message):
    from airflow.sdk.exceptions import AirflowFailException

    given = {"job_file": CENSUS, "job_dir": tmp_path / "job", **given}
    with pytest.raises(AirflowFailException, match=message):
        operators.GradhiveTrainOperator(task_id="train", **given).execute({})


def copy(operators, rank, command, **given):
    given = {"job_dir": Path("job").absolute(), "num_workers": 2, "rank": rank, **given}
    return operators.GradhiveJoinOperator(task_id=f"rank_{rank}", command=command, **given)


@pytest.mark.parametrize(
    "command, rank, message",
    [("python train.py", 0, "give a list"), ([], 0, "is empty"), (["true"], 2, "rank")],
)
def test_bad_input_to_a_copy_is_not_retried(operators, command, rank, message):
    from airflow.sdk.exceptions import AirflowFailException

    with pytest.raises(AirflowFailException, match=message):
        copy(operators, rank, command).execute({})


def test_killing_one_copy_ends_all_and_their_retries_meet_again(operators):
    from airflow.sdk.exceptions import AirflowException

    note = "import os, sys; open(os.environ['RANK'], 'w').write(os.environ['NOTE'] + sys.argv[1])"

    def start(pool, code):
        command = [sys.executable, "-c", code, "$HOME; *"]
        copies = [copy(operators, rank, command, env={"NOTE": "as "}) for rank in range(2)]
        return copies, [pool.submit(one.execute, {}) for one in copies]

    # Not in a `with`, which would hang after a failed assertion.
    pool = ThreadPoolExecutor(2)
    copies, results = start(pool, f"{note}; import signal; signal.pause()")
    wait_until(lambda: Path("0").exists() and Path("1").exists())
    copies[1].on_kill()
    assert [type(result.exception(PATIENCE_S)) for result in results] == [AirflowException] * 2
    assert not left_running()

    _, results = start(pool, note)
    assert [result.result(PATIENCE_S)["status"] for result in results] == ["succeeded"] * 2
    assert Path("1").read_text() == "as $HOME; *"
