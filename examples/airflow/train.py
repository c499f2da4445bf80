"""Trains Wide & Deep on the census data, and reports its AUC. A retry resumes the job.

AIRFLOW__CORE__DAGS_FOLDER=$PWD/examples/airflow airflow dags test gradhive_train
"""

from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, task

from gradhive.airflow import GradhiveTrainOperator


@task
def report(summary: Any) -> float:
    auc: float = summary["metrics"]["auc"]
    print(f"AUC {auc:.4f}; the model is in {summary['job_dir']}/model")
    return auc


# With Airflow's workers on several machines, `jobs` must be shared by them, or be in S3.
with DAG("gradhive_train", params={"jobs": str(Path.home() / "gradhive-jobs"), "epochs": 5}):
    train = GradhiveTrainOperator(
        task_id="train",
        job_file=Path(__file__).parents[1] / "census.toml",
        # One folder for each run, and the same in each of its tries.
        job_dir="{{ params.jobs }}/census/{{ run_id }}",
        settings={"num_epochs": "{{ params.epochs }}"},
        retries=2,
        retry_delay=timedelta(seconds=30),
        execution_timeout=timedelta(hours=1),
    )
    report(train.output)
