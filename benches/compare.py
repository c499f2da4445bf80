"""Run PyTorch RPC and gradhive in turn on the ctr workload, and print their speeds and AUCs.

Start it with a Python that has torch and NumPy. In each round gradhive trains on as many samples
as the peer did, so that their AUCs can be compared.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
MINIBATCH = 512


class Run(NamedTuple):
    samples_per_s: float
    auc: float
    samples: int


def run_peer(seconds: float) -> Run:
    command = [sys.executable, str(HERE / "peers/bench.py"), "torch-rpc", "ctr"]
    output = subprocess.check_output([*command, "--seconds", str(seconds)])
    result = json.loads(output)
    return Run(result["samples_per_s"], result["test_auc"], result["samples_seen"])


def run_gradhive(program: Path, data: Path, samples: int) -> Run:
    with tempfile.TemporaryDirectory() as job:
        flags = {
            "--job-dir": job,
            "--training-data": data / "train.csv",
            "--validation-data": data / "test.csv",
            "--max-steps": samples // MINIBATCH,
            "--num-epochs": 1000,
        }
        command = [str(program), "train", str(HERE / "ctr.toml"), "--use-async"]
        command += [f"{flag}={value}" for flag, value in flags.items()]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        summary = json.loads((Path(job) / "summary.json").read_text())
    return Run(summary["samples_per_s"], summary["metrics"]["auc"], summary["records_trained"])


def describe(name: str, runs: list[Run]) -> str:
    speeds, aucs = [run.samples_per_s for run in runs], [run.auc for run in runs]
    return (
        f"{name:<10} {median(speeds):>8,.0f} samples/s ({min(speeds):,.0f} to {max(speeds):,.0f}), "
        f"AUC {median(aucs):.4f} after {median(run.samples for run in runs):,.0f} samples"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gradhive", type=Path, help="the gradhive program")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=12, help="the peer's timed window")
    args = parser.parse_args()
    peer: list[Run] = []
    ours: list[Run] = []
    with tempfile.TemporaryDirectory() as scratch:
        for split in ("train", "test"):
            make = [sys.executable, str(HERE / "peers/ctr_data.py"), "--split", split]
            subprocess.run([*make, "--csv", f"{scratch}/{split}.csv"], check=True)
        for _ in range(args.rounds):
            peer.append(run_peer(args.seconds))
            ours.append(run_gradhive(args.gradhive, Path(scratch), peer[-1].samples))
            print(describe("torch-rpc", peer[-1:]), describe("gradhive", ours[-1:]), sep="\n")
    print("\nMedians:", describe("torch-rpc", peer), describe("gradhive", ours), sep="\n")
    ratio = median(r.samples_per_s for r in ours) / median(r.samples_per_s for r in peer)
    print(f"gradhive trains {ratio:.2f} times as many samples/s")


if __name__ == "__main__":
    main()
