"""Runs an ordinary PyTorch DDP script as parallel tasks: prepare, join, clean up and summarize.

AIRFLOW__CORE__DAGS_FOLDER=$PWD/examples/airflow airflow dags test gradhive_join
"""

import shutil
import sys
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, task

from gradhive.airflow import GradhiveJoinOperator

WORKERS = 2
FOLDER = "{{ params.jobs }}/ddp/{{ run_id }}"


@task
def prepare(folder: str, script: str) -> None:
    """Gives all ranks the same script, even if it is edited while they start."""
    Path(folder, "scratch").mkdir(parents=True, exist_ok=True)
    shutil.copy(script, Path(folder, "scratch", "script.py"))


@task(trigger_rule="all_done")
def clean_up(folder: str) -> None:
    if (scratch := Path(folder, "scratch")).exists():
        shutil.rmtree(scratch)


@task
def summarize(summary: Any) -> str:
    for rank in summary["ranks"]:
        print(f"{rank['role']} {rank['index']} at {rank['addr']}: {rank['outcome']}")
    return f"{len(summary['ranks'])} ranks {summary['status']} in {summary['elapsed_s']:.1f} s"


with DAG(
    "gradhive_join",
    params={
        # With Airflow's workers on several machines, this must be shared by them.
        "jobs": str(Path.home() / "gradhive-jobs"),
        "script": str(Path(__file__).parents[1] / "run" / "ddp.py"),
    },
):
    ranks = [
        GradhiveJoinOperator(
            task_id=f"rank_{rank}",
            command=[sys.executable, f"{FOLDER}/scratch/script.py"],
            job_dir=f"{FOLDER}/job",
            num_workers=WORKERS,
            rank=rank,
        )
        for rank in range(WORKERS)
    ]
    cleaned, summarized = clean_up(FOLDER), summarize(ranks[0].output)
    prepare(FOLDER, "{{ params.script }}") >> ranks >> cleaned >> summarized
    # A run takes its state from its last task. After `clean_up` alone, that would always succeed.
    ranks >> summarized
