"""How fast `sasrec` trains on Amazon Beauty, beside the same model in plain PyTorch."""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from runs import HERE

JOB = "--model-def sasrec --model-params user=user,item=item,time=time --num-epochs 2 --json"


def write_log(sequences: Path, log: Path) -> None:
    """Each line has a user and their items. The last two are for validation and for the test."""
    with gzip.open(sequences, "rt") as lines, log.open("w") as file:
        file.write("user,item,time\n")
        for user, *items in map(str.split, lines):
            file.writelines(f"{user},{item},{time}\n" for time, item in enumerate(items[:-2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    beauty = HERE.parent.parent / "shared/data/beauty/sequences.txt.gz"
    parser.add_argument("--sequences", type=Path, default=beauty)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_log(args.sequences, log := Path(scratch, "log.csv"))
        train = [str(args.programs.absolute() / "gradhive"), "train", *JOB.split()]
        peer = [sys.executable, str(HERE / "peers/torch_sasrec.py"), str(log)]
        commands = {
            "gradhive, 2 workers": [*train, f"--training-data={log}", "--num-workers=2"],
            "PyTorch, 2 threads": [*peer, "1"],
            "PyTorch DDP, 2 processes": [*peer, "2"],
        }
        speeds: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(args.rounds):
            for name, command in commands.items():
                done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
                if done.returncode:
                    raise SystemExit(f"{name} failed:\n{done.stderr}")
                speeds[name].append(json.loads(done.stdout)["samples_per_s"])
    for name, own in speeds.items():
        print(f"{name}: {median(own):,.0f} histories/s ({min(own):,.0f} to {max(own):,.0f})")


if __name__ == "__main__":
    main()
