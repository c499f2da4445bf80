"""One timed run of a peer or of gradhive, and the table that several runs make."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from peers.usage import pss_mb

HERE = Path(__file__).resolve().parent
PYTHON_DEEPFM = (f"--model-zoo={HERE / 'zoo'}", "--model-def=deepfm.DeepFm")
# Reading PSS costs CPU, so it is done often only while a job may still be a short one.
FIRST_SAMPLE_S, SAMPLE_INTERVAL_S = 0.1, 1.0


@dataclass(frozen=True)
class Run:
    # For embed, minibatches: both sides take the same rows in each.
    per_s: float
    # Test AUC or accuracy.
    score: float | None
    startup_s: float
    pss_mb: float
    step_ms: Mapping[str, float] = field(default_factory=dict)


def write_ctr(folder: Path) -> list[str]:
    """Write the ctr workload's files, and return the flags that name them."""
    for split in ("train", "test"):
        make = [sys.executable, str(HERE / "peers/ctr_data.py"), "--split", split]
        subprocess.run([*make, "--csv", str(folder / f"{split}.csv")], check=True)
    return [f"--training-data={folder}/train.csv", f"--validation-data={folder}/test.csv"]


def run_peer(python: str, peer: str, workload: str, *flags: str) -> Run:
    command = [python, str(HERE / "peers/bench.py"), peer, workload, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\nerror: `{' '.join(command)}` failed")
    result = json.loads(done.stdout)
    return Run(
        result["steps_per_s" if workload == "embed" else "samples_per_s"],
        result.get("test_auc", result.get("test_accuracy")),
        result["startup_s"],
        result["peak_pss_mb"],
    )


def family(pid: int) -> Iterator[int]:
    yield pid
    with suppress(OSError):  # it has ended
        for children in list(Path(f"/proc/{pid}/task").glob("*/children")):
            for child in children.read_text().split():
                yield from family(int(child))


def train(programs: Path, job: Path, flags: Sequence[str], variables: Mapping[str, str]) -> Run:
    """Run `gradhive train` to success, in the job folder `job`."""
    command = [str(programs / "gradhive"), "train", *flags, f"--job-dir={job}"]
    peak = 0.0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env={**os.environ, **variables}
        )
        interval = FIRST_SAMPLE_S
        while process.poll() is None:
            time.sleep(interval)
            peak = max(peak, sum(map(pss_mb, family(process.pid))))
            interval = min(2 * interval, SAMPLE_INTERVAL_S)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{output.read()}\nerror: `{' '.join(command)}` failed")
    summary = json.loads((job / "summary.json").read_text())
    score = summary["metrics"].get("auc", summary["metrics"].get("accuracy"))
    return Run(
        summary["samples_per_s"], score, summary["startup_s"], peak, summary["step_ms"] or {}
    )


def run_gradhive(programs: Path, *flags: str, variables: Mapping[str, str] | None = None) -> Run:
    with tempfile.TemporaryDirectory() as job:
        return train(programs, Path(job), flags, variables or {})


def spread(values: Sequence[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"\n{row(*titles)}\n{'|---' * len(titles)}|"


def describe(name: str, runs: Sequence[Run]) -> str:
    scores = [run.score for run in runs if run.score is not None]
    return row(
        name,
        spread([run.per_s for run in runs], ",.0f"),
        f"{median(scores):.4f}" if scores else "",
        f"{median(run.startup_s for run in runs):.2f}",
        f"{median(run.pss_mb for run in runs):,.0f}",
    )


def print_tables(runs: Mapping[str, Sequence[Run]]) -> None:
    """Print medians and ranges, and where the time of gradhive's minibatches went."""
    print(header("Run", "Per second", "Test score", "Start-up, s", "Summed PSS, MB"))
    for name, rounds in runs.items():
        print(describe(name, rounds))
    phases = ("read", "pull", "compute", "push", "wait")
    print(header("Milliseconds in a minibatch", *phases))
    for name, rounds in runs.items():
        if rounds[0].step_ms:
            print(row(name, *(f"{median(r.step_ms[p] for r in rounds):.2f}" for p in phases)))
