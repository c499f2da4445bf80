"""One timed run of a peer or of gradhive, and the table that several runs make."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from frameworks import python_for
from link import Shape, open_link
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
    # Both ways, with all headers, up to the last step. Only a run on a link of its own has it.
    bytes_per_sample: float | None
    step_ms: Mapping[str, float] = field(default_factory=dict)


def write_ctr(folder: Path) -> list[str]:
    """Write the ctr workload's files, and return the flags that name them."""
    for split in ("train", "test"):
        make = [sys.executable, str(HERE / "peers/ctr_data.py"), "--split", split]
        subprocess.run([*make, "--csv", str(folder / f"{split}.csv")], check=True)
    return [f"--training-data={folder}/train.csv", f"--validation-data={folder}/test.csv"]


def write_parquet(csv: Path) -> Path:
    """Write the same rows beside `csv`. $GRADHIVE_PYTHON must have pyarrow."""
    convert = [os.environ.get("GRADHIVE_PYTHON", sys.executable), str(HERE / "convert.py")]
    subprocess.run([*convert, str(csv), "parquet"], check=True)
    return csv.with_suffix(".parquet")


def run_peer(peer: str, workload: str, *flags: str, shape: Shape | None = None) -> Run:
    command = [*python_for(peer), str(HERE / "peers/bench.py"), peer, workload, *flags]
    with open_link(shape) if shape else nullcontext() as link:
        done = subprocess.run(
            link.carry(command) if link else command, capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(f"{done.stderr}\nerror: `{' '.join(command)}` failed")
    result = json.loads(done.stdout)
    sent = link.bytes_until(result["last_step_at"]) if link else None
    return Run(
        result["steps_per_s" if workload == "embed" else "samples_per_s"],
        result.get("test_auc", result.get("test_accuracy")),
        result["startup_s"],
        result["peak_pss_mb"],
        sent and sent / result["samples_seen"],
    )


def family(pid: int) -> Iterator[int]:
    yield pid
    with suppress(OSError):  # it has ended
        for children in list(Path(f"/proc/{pid}/task").glob("*/children")):
            for child in children.read_text().split():
                yield from family(int(child))


def train(
    programs: Path,
    job: Path,
    flags: Sequence[str],
    variables: Mapping[str, str],
    shape: Shape | None = None,
) -> Run:
    """Run `gradhive train` to success, in the job folder `job`."""
    command = [str(programs / "gradhive"), "train", *flags, f"--job-dir={job}"]
    peak = 0.0
    with (
        tempfile.TemporaryFile("w+") as output,
        open_link(shape) if shape else nullcontext() as link,
    ):
        launched = time.monotonic()
        process = subprocess.Popen(
            link.carry(command) if link else command,
            stdout=output,
            stderr=output,
            env={**os.environ, **variables},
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
    speed, startup_s, records = (
        summary[key] for key in ("samples_per_s", "startup_s", "records_trained")
    )
    sent = link.bytes_until(launched + startup_s + records / speed) if link else None
    return Run(speed, score, startup_s, peak, sent and sent / records, summary["step_ms"] or {})


def run_gradhive(
    programs: Path,
    *flags: str,
    variables: Mapping[str, str] | None = None,
    shape: Shape | None = None,
) -> Run:
    with tempfile.TemporaryDirectory() as job:
        return train(programs, Path(job), flags, variables or {}, shape)


def spread(values: Sequence[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"\n{row(*titles)}\n{'|---' * len(titles)}|"


def describe(name: str, runs: Sequence[Run]) -> str:
    scores = [run.score for run in runs if run.score is not None]
    sizes = [run.bytes_per_sample for run in runs if run.bytes_per_sample is not None]
    return row(
        name,
        spread([run.per_s for run in runs], ",.0f"),
        f"{median(scores):.4f}" if scores else "",
        f"{median(run.startup_s for run in runs):.2f}",
        f"{median(run.pss_mb for run in runs):,.0f}",
        f"{median(sizes):,.0f}" if sizes else "",
    )


def print_tables(runs: Mapping[str, Sequence[Run]]) -> None:
    """Print medians and ranges, and where the time of gradhive's minibatches went."""
    print(
        header("Run", "Per second", "Test score", "Start-up, s", "Summed PSS, MB", "Bytes a sample")
    )
    for name, rounds in runs.items():
        print(describe(name, rounds))
    phases = ("read", "pull", "compute", "push", "wait")
    print(header("Milliseconds in a minibatch", *phases))
    for name, rounds in runs.items():
        if rounds[0].step_ms:
            print(row(name, *(f"{median(r.step_ms[p] for r in rounds):.2f}" for p in phases)))
