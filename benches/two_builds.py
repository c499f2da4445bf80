"""Compare this build's speed on ctr with another's, on a machine whose own speed drifts.

The two jobs take turns of a tenth of a second, and each is stopped during the other's turn. So
each runs alone, and both meet the same drift. Runs that follow one another differ by far more
than the few percent that a change to the code usually makes.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mean, median, stdev

from runs import HERE, family, header, row, write_ctr

TURN_S = 0.1
# Each trains on the data once.
MODES = {"synchronous": [], "asynchronous": ["--use-async"]}


def tell(job: subprocess.Popen[bytes], what: signal.Signals) -> None:
    if job.poll() is None:
        for pid in list(family(job.pid)):
            with suppress(ProcessLookupError):
                os.kill(pid, what)


def take_turns(commands: Sequence[Sequence[str]]) -> None:
    """A job that has ended keeps its turn, so that the other's share of the time stays the same."""
    jobs: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryFile("w+") as output:
        try:
            while not jobs or any(job.poll() is None for job in jobs):
                for number, command in enumerate(commands):
                    if number == len(jobs):
                        jobs.append(subprocess.Popen(command, stdout=output, stderr=output))
                    tell(jobs[number], signal.SIGCONT)
                    time.sleep(TURN_S)
                    tell(jobs[number], signal.SIGSTOP)
        finally:
            for job in jobs:
                tell(job, signal.SIGKILL)
        output.seek(0)
        for command, job in zip(commands, jobs, strict=True):
            if job.returncode:
                sys.exit(f"{output.read()}\nerror: `{' '.join(command)}` failed")


def measure(builds: Sequence[Path], flags: Sequence[str]) -> dict[Path, tuple[float, float]]:
    """Each build's samples a second and its seconds of start-up, counting only its own turns."""
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {build: Path(scratch, str(number)) for number, build in enumerate(builds)}
        train = ["train", str(HERE / "ctr.toml"), *flags]
        take_turns([[f"{b}/gradhive", *train, f"--job-dir={job}"] for b, job in jobs.items()])
        ends = {b: json.loads((job / "summary.json").read_text()) for b, job in jobs.items()}
    return {b: (2 * end["samples_per_s"], end["startup_s"] / 2) for b, end in ends.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("own", type=Path, help="the folder of this build's programs")
    parser.add_argument("other", type=Path, help="that of the build to compare with")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    own, other = args.own.resolve(), args.other.resolve()
    if own == other or args.rounds < 2:
        parser.error("give two different folders, and two rounds or more")
    for build in (own, other):
        if not (build / "gradhive").is_file():
            parser.error(f"{build} has no `gradhive`; name a build's target/release folder")
    print(header("Mode", "Speed against the other's", "Start-up, s", "The other's start-up, s"))
    with tempfile.TemporaryDirectory() as data:
        files = write_ctr(Path(data))
        for mode, flags in MODES.items():
            orders = ([other, own] if turn % 2 else [own, other] for turn in range(args.rounds))
            rounds = [measure(order, [*files, *flags]) for order in orders]
            ratios = [each[own][0] / each[other][0] for each in rounds]
            error = 2 * stdev(ratios) / math.sqrt(len(ratios))
            starts = (f"{median(each[build][1] for each in rounds):.2f}" for build in (own, other))
            print(row(mode, f"{mean(ratios):.3f} ± {error:.3f}", *starts), flush=True)


if __name__ == "__main__":
    main()
