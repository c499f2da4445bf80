"""Writes the census job as a skein application, with an evaluator and TensorBoard.

python examples/yarn/census.py /shared/jobs/census > census.yaml
skein application submit census.yaml

Every node must have this checkout and the job's folder at the same paths. It must have this Python
too, unless you give a packed --environment.
"""

import argparse
import sys
from pathlib import Path

import skein

import gradhive.yarn


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("job_dir")
    parser.add_argument("--environment", help="an archive from conda-pack or venv-pack")
    args = parser.parse_args()

    application = gradhive.yarn.application(
        Path(__file__).absolute().parents[1] / "census.toml",
        job_dir=args.job_dir,
        job_name="census",
        num_workers=2,
        num_ps_pods=2,
        keep_checkpoint_max=0,
        evaluator=True,
        tensorboard=True,
        resources={"ps": skein.Resources("1 GiB", vcores=1)},
        environment=args.environment,
        python="python3" if args.environment else sys.executable,
    )
    print(application.to_yaml(), end="")


if __name__ == "__main__":
    main()
