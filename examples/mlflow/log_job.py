"""Train a job, and log its settings, its curves and its model to MLflow.

    pip install mlflow pandas             # on Python 3.11 or later
    python examples/mlflow/log_job.py examples/census.toml
    mlflow ui --backend-store-uri sqlite:///mlflow.db

The store is `mlflow.db` in the working folder, unless MLFLOW_TRACKING_URI names another.
"""

import argparse
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import tomllib

import gradhive

# MLflow reads this as it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import mlflow  # noqa: E402


def flattened(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each setting under a name such as `model_params.dim`."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def allowed(name: str) -> str:
    """MLflow refuses some characters in a name, such as the `@` of `recall@10`."""
    return "".join(c if c.isalnum() or c in "_-./ " else "_" for c in name)


def log_evaluation(step: int, metrics: dict[str, float]) -> None:
    mlflow.log_metrics({allowed(f"validation/{k}"): v for k, v in metrics.items()}, step=step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job_file", type=Path, help="a job with validation data and a local folder")
    job_file = parser.parse_args().job_file
    mlflow.set_tracking_uri(os.environ.get("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db"))
    mlflow.set_experiment(job_file.stem)
    with mlflow.start_run() as run:
        job = gradhive.train(job_file, callback=log_evaluation)
        # The job's own file has every setting, with the defaults filled in.
        settings = tomllib.loads(Path(job.job_dir, "job.toml").read_text())
        mlflow.log_params({allowed(name): value for name, value in flattened(settings)})
        for step, loss in job.history["train/loss"].dropna().items():
            mlflow.log_metric("train/loss", loss, step=step)
        mlflow.log_metrics({allowed(f"exported/{k}"): v for k, v in job.metrics.items()})
        mlflow.log_artifacts(f"{job.job_dir}/model", "model")
    print(f"logged the run {run.info.run_id}")


if __name__ == "__main__":
    main()
