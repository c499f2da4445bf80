"""Run the peers and gradhive in turn, on the same data and cores, and print the ratios.

Start it with a Python that has torch and NumPy. Every run of a workload trains on the same number
of samples, so that the scores can be compared.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from link import Shape
from runs import (
    HERE,
    PYTHON_DEEPFM,
    Run,
    describe,
    header,
    print_tables,
    row,
    run_gradhive,
    run_peer,
    write_ctr,
    write_parquet,
)

MINIBATCHES = {"ctr": 2048, "sync": 2048, "cnn": 1872, "embed": 8192, "census": 512}
MINIBATCHES["allreduce"] = MINIBATCHES["cnn"]
# gradhive counts records, and the embed peers count minibatches.
EMBED_MINIBATCH = 512
AUC_MARGIN = 0.003
LOOPBACK = Shape()
LINKS = {"1gbit": Shape(gbit_per_s=1), "5gbit": Shape(gbit_per_s=5)}
WORKLOADS = (*MINIBATCHES, *LINKS, "delay", "tls", "parquet")
MORE_WORKLOADS = ("options",)


class Target(NamedTuple):
    ours: str
    theirs: str
    figure: str
    ratio: float
    # How far below theirs our score may be.
    margin: float = AUC_MARGIN


TARGETS = (
    Target("ctr, gradhive", "ctr, PyTorch RPC", "per_s", 2.0),
    Target("ctr, gradhive", "ctr, Paddle", "per_s", 2.8),
    Target("ctr, gradhive", "ctr, TensorFlow", "per_s", 2.2),
    Target("ctr, gradhive", "ctr, ceiling", "per_s", 0.75),
    Target("ctr, gradhive with prefetch", "ctr, PyTorch RPC with prefetch", "per_s", 1.6),
    Target("ctr, gradhive with prefetch", "ctr, TensorFlow", "per_s", 2.2),
    Target("ctr, gradhive with prefetch", "ctr, ceiling", "per_s", 0.75),
    Target("ctr, gradhive in Python", "ctr, gradhive", "per_s", 0.85),
    Target("ctr, gradhive in Python", "ctr, PyTorch RPC", "per_s", 1.35),
    Target("sync, gradhive", "sync, PyTorch DDP", "per_s", 1.7),
    Target("sync, gradhive", "sync, TorchRec", "per_s", 2.0),
    Target("1gbit, gradhive with int8", "1gbit, PyTorch RPC", "per_s", 3.0),
    Target("1gbit, gradhive with int8", "1gbit, PyTorch RPC with bfloat16", "per_s", 1.5),
    Target("1gbit, gradhive with int8", "1gbit, gradhive", "per_s", 1.0, margin=0.001),
    Target("5gbit, gradhive in sync", "5gbit, PyTorch RPC", "per_s", 1.4),
    Target("delay, sync at 1 ms", "delay, sync with none", "per_s", 0.85),
    Target("tls, ctr with", "tls, ctr without", "per_s", 0.85),
    Target("tls, sync with", "tls, sync without", "per_s", 0.85),
    Target("parquet, from Parquet", "parquet, from CSV", "per_s", 0.95),
    Target("parquet, streamed from Parquet", "parquet, from CSV", "per_s", 0.95),
    Target("cnn, gradhive", "cnn, TensorFlow", "per_s", 1.15),
    Target("cnn, gradhive", "cnn, ceiling", "per_s", 0.9),
    Target("allreduce, gradhive", "allreduce, PyTorch DDP", "per_s", 1.2),
    Target("embed, gradhive", "embed, PyTorch RPC", "per_s", 2.5),
    Target("census, gradhive", "census, PyTorch RPC", "startup_s", 0.5),
    Target("ctr, gradhive", "ctr, PyTorch RPC", "pss_mb", 0.5),
)


def contestants(programs: Path, data: Sequence[str], tls_dir: Path) -> dict[str, Callable[[], Run]]:
    """By "workload, name", in the order in which they run."""

    def peer(name: str, workload: str, *flags: str, shape: Shape = LOOPBACK) -> Run:
        return run_peer(
            name, workload, f"--minibatches={MINIBATCHES[workload]}", *flags, shape=shape
        )

    def ours(workload: str, job_file: str, *flags: str, shape: Shape = LOOPBACK) -> Run:
        steps = MINIBATCHES[workload] // (2 if workload in ("sync", "allreduce") else 1)
        length = ("--num-epochs=100", f"--max-steps={steps}")
        return run_gradhive(programs, str(HERE / job_file), *length, *flags, shape=shape)

    @cache
    def parquet() -> Path:
        return write_parquet(Path(data[0].partition("=")[2]))

    def from_parquet(*flags: str) -> Run:
        return ours(
            "ctr", "ctr.toml", "--use-async", f"--training-data={parquet()}", data[1], *flags
        )

    def embed() -> Run:
        run = ours("embed", "embed.toml", data[0], f"--model-zoo={programs}/bench-embed")
        return replace(run, per_s=run.per_s / EMBED_MINIBATCH)

    ctr = partial(ours, "ctr", "ctr.toml", "--use-async", *data)
    sync = partial(ours, "sync", "ctr.toml", *data)
    in_step = partial(ours, "allreduce", "cnn.toml", "--use-async=false")
    rpc = partial(peer, "torch-rpc", "ctr")
    on_a_link: dict[str, Callable[..., Run]] = {
        "PyTorch RPC": rpc,
        "PyTorch RPC with bfloat16": partial(rpc, "--wire=bfloat16"),
        "gradhive": ctr,
        "gradhive with int8": partial(ctr, "--wire-precision=int8"),
        "gradhive in sync": sync,
        "gradhive in sync with int8": partial(sync, "--wire-precision=int8"),
    }
    return {
        "ctr, Paddle": partial(peer, "paddle-ps", "ctr"),
        "ctr, TensorFlow": partial(peer, "tf-ps", "ctr"),
        "ctr, PyTorch RPC": partial(peer, "torch-rpc", "ctr"),
        "ctr, PyTorch RPC with prefetch": partial(peer, "torch-rpc", "ctr", "--prefetch"),
        "ctr, gradhive": ctr,
        "ctr, gradhive in Python": partial(ctr, *PYTHON_DEEPFM),
        "ctr, gradhive with prefetch": partial(ctr, "--prefetch"),
        "ctr, ceiling": partial(peer, "torch-compute", "ctr"),
        "sync, PyTorch DDP": partial(peer, "torch-ddp", "ctr"),
        "sync, TorchRec": partial(peer, "torchrec", "ctr"),
        "sync, gradhive": sync,
        **{
            f"{link}, {name}": partial(run, shape=shape)
            for link, shape in LINKS.items()
            for name, run in on_a_link.items()
        },
        "delay, sync with none": partial(sync, shape=Shape(round_trip_ms=0)),
        "delay, sync at 1 ms": partial(sync, shape=Shape(round_trip_ms=1)),
        "parquet, from CSV": ctr,
        "parquet, from Parquet": from_parquet,
        "parquet, streamed from Parquet": partial(from_parquet, "--shuffle-block-records=8192"),
        "cnn, TensorFlow": partial(peer, "tf-ps", "cnn"),
        "cnn, gradhive": partial(ours, "cnn", "cnn.toml"),
        "cnn, ceiling": partial(peer, "torch-compute", "cnn"),
        "allreduce, PyTorch DDP": partial(peer, "torch-ddp", "cnn"),
        "allreduce, gradhive": partial(
            in_step, "--distribution-strategy=allreduce", "--num-ps-pods=0"
        ),
        "allreduce, gradhive with servers": in_step,
        "embed, PyTorch RPC": partial(peer, "torch-rpc", "embed"),
        "embed, gradhive": embed,
        "census, PyTorch RPC": partial(peer, "torch-rpc", "census"),
        "census, gradhive": partial(ours, "census", "census.toml"),
        "options, ctr": ctr,
        "options, ctr with 8 servers": partial(ctr, "--num-ps-pods=8"),
        "options, sync": sync,
        "options, sync with bf16 on the wire": partial(sync, "--wire-precision=bf16"),
        "options, sync with bf16 autocast": partial(sync, "--compute-precision=bf16"),
        "tls, ctr without": ctr,
        "tls, ctr with": partial(ctr, f"--tls-dir={tls_dir}"),
        "tls, sync without": sync,
        "tls, sync with": partial(sync, f"--tls-dir={tls_dir}"),
    }


def verdict(target: Target, runs: Mapping[str, Sequence[Run]]) -> str:
    both = runs[target.ours], runs[target.theirs]
    ours, theirs = ([getattr(run, target.figure) for run in side] for side in both)
    ratio, by_round = median(ours) / median(theirs), [a / b for a, b in zip(ours, theirs)]
    is_speed = target.figure == "per_s"
    is_met = ratio >= target.ratio if is_speed else ratio <= target.ratio
    scores = [[run.score for run in side if run.score is not None] for side in both]
    gap = ""
    if is_speed and all(scores):
        difference = median(scores[0]) - median(scores[1])
        gap = f"{difference:+.4f}"
        # cnn's score is an accuracy, which varies by more than this from run to run.
        is_met &= difference >= -target.margin or target.ours.startswith(("cnn", "allreduce"))
    return row(
        target.ours,
        target.theirs.split(", ")[1],
        {"per_s": "speed", "startup_s": "start-up", "pss_mb": "memory"}[target.figure],
        f"{ratio:.2f} ({min(by_round):.2f} to {max(by_round):.2f})",
        gap,
        f"{'≥' if is_speed else '≤'} {target.ratio}",
        "met" if is_met else "MISSED",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds gradhive's programs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS + MORE_WORKLOADS, default=WORKLOADS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    runs: dict[str, list[Run]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        programs, tls_dir = args.programs.resolve(), Path(scratch) / "tls"
        subprocess.run([programs / "gradhive", "certs", tls_dir], check=True, capture_output=True)
        everyone = contestants(programs, write_ctr(Path(scratch)), tls_dir)
        for _ in range(args.rounds):
            for name, contestant in everyone.items():
                if name.split(",")[0] in args.only:
                    runs.setdefault(name, []).append(contestant())
                    print(describe(name, runs[name][-1:]), file=sys.stderr)
    print_tables(runs)
    if targets := [target for target in TARGETS if target.ours in runs]:
        print(header("Run", "Against", "In", "Ratio (single rounds)", "Score", "Target", "Result"))
        print(*(verdict(target, runs) for target in targets), sep="\n")


if __name__ == "__main__":
    main()
