"""Times `gradhive serve` and Python's `predict`. docs/performance.md has the method.

`make bench-serve` runs it in a network namespace of its own, so its port is always free.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from runs import HERE, PYTHON_DEEPFM
from serving import large, soak
from serving.race import Race

PARTS = ("race", "python", "large", "soak")
ONE_ROW = """
import statistics, sys, timeit, gradhive, pandas
model, row = gradhive.load(sys.argv[1]), pandas.read_csv(sys.argv[2], nrows=1)
first, *rest = timeit.repeat(lambda: model.predict(row), number=1, repeat=int(sys.argv[3]))
print(f"the first row takes {first:.2f} s, and a later one {statistics.median(rest) * 1e3:.2f} ms")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("data", type=Path, help="the ctr workload's training file")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="of each server, in a round")
    parser.add_argument("--soak-seconds", type=float, default=180)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models for a later run")
    args = parser.parse_args()
    programs, data = args.programs.resolve(), args.data.resolve()

    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)

        def train(job: str, file: Path, *flags: str) -> None:
            """It returns at once if the job has succeeded before."""
            command = [
                programs / "gradhive",
                "train",
                HERE / "ctr.toml",
                f"--job-dir={folder / job}",
            ]
            subprocess.run(
                [*command, f"--training-data={file}", *flags], check=True, capture_output=True
            )

        train("ctr", data)
        if {"race", "python"} & set(args.parts):
            train("ctr-python", data, *PYTHON_DEEPFM)
        if "race" in args.parts:
            Race(programs, folder, args.seconds).run(data, args.rounds)
        if "python" in args.parts:
            for job in ("ctr", "ctr-python"):
                print(f"\nPython's `predict` on {job}: ", end="", flush=True)
                timing = [os.environ["GRADHIVE_PYTHON"], "-c", ONE_ROW, folder / job, data, "1000"]
                subprocess.run(timing, check=True)
        if "large" in args.parts:
            if not (folder / "large.csv").exists():
                large.write_data(folder / "large.csv")
            train("large", folder / "large.csv", "--keep-checkpoint-max=1")
            large.run(programs, folder)
        if "soak" in args.parts:
            soak.run(programs, folder, args.soak_seconds)


if __name__ == "__main__":
    main()
