"""Trains the CNN on Fashion-MNIST from several learning rates, each stepped down, and compares.

python examples/kubeflow/pipeline.py --image IMAGE --output pipeline.yaml    # to upload
python examples/kubeflow/pipeline.py --local                                 # to run here
"""

import argparse
import json
from pathlib import Path
from typing import Any, Optional

from kfp import compiler, dsl, local
from kfp.dsl import Input, Metrics

from gradhive.kubeflow import train_component


def plan(learning_rates: list, num_epochs: int, settings: Optional[dict] = None) -> list:  # noqa: UP045
    """Each trial's settings. Its rate falls to a tenth after three fifths of the epochs."""
    step = {"name": "piecewise", "epochs": [max(1, num_epochs * 3 // 5)], "factors": [0.1]}
    shared = {"num_epochs": num_epochs, "learning_rate_scheduler": step, **(settings or {})}
    return [{**shared, "learning_rate": rate} for rate in learning_rates]


def best(trials: Input[list[Metrics]]) -> float:
    return float(max(trial.metadata["accuracy"] for trial in trials))


def make_pipeline(image: str) -> Any:
    train = train_component(image)
    component = dsl.component(base_image=image, install_kfp_package=False)

    @dsl.pipeline(name="gradhive-cnn")
    def cnn(
        job_file: str = "/jobs/fashion_mnist.toml",
        learning_rates: list = [0.001, 0.003],  # noqa: B006
        num_epochs: int = 5,
        settings: dict = {},  # noqa: B006
    ) -> float:
        trials = component(plan)(
            learning_rates=learning_rates, num_epochs=num_epochs, settings=settings
        )
        with dsl.ParallelFor(trials.output, parallelism=2) as trial:
            trained = train(job_file=job_file, settings=trial)
        return component(best)(trials=dsl.Collected(trained.outputs["metrics"])).output

    return cnn


def main() -> None:
    parser = argparse.ArgumentParser(description="Compiles the pipeline, or runs it here.")
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--image", help="compile for this image; see the Dockerfile")
    where.add_argument("--local", action="store_true", help="run in this environment")
    parser.add_argument("--output", default="pipeline.yaml", help="the file to compile to")
    parser.add_argument("--parameters", type=json.loads, default={}, help="a JSON object")
    args = parser.parse_args()
    if args.image:
        compiler.Compiler().compile(
            make_pipeline(args.image), args.output, pipeline_parameters=args.parameters
        )
        return
    local.init(local.SubprocessRunner(use_venv=False))
    job_file = str(Path(__file__).absolute().parents[1] / "fashion_mnist.toml")
    # This runner uses no image, and warns unless the name has `python` in it.
    run = make_pipeline("python")(**{"job_file": job_file, **args.parameters})
    print(f"best accuracy {run.output:.4f}")


if __name__ == "__main__":
    main()
