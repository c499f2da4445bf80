"""Compare a GPU's results with the CPU's, then its speed with that of the PyTorch peers.

Start it with a Python that has torch and NumPy. It builds and downloads nothing, and makes its own
data. With `--stand-in` it checks the results on the tests' stand-in for a GPU.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

try:
    import numpy as np
    import torch
except ImportError as missing:
    sys.exit(
        f"error: {sys.executable} lacks {missing.name}; set PYTHON to one with torch and NumPy"
    )
from peers import ctr_data
from peers.ctr_data import LARGE_BATCH, LARGE_HIDDEN
from runs import (
    HERE,
    PYTHON_DEEPFM,
    Run,
    header,
    print_tables,
    row,
    run_gradhive,
    run_peer,
    train,
    write_ctr,
)

EXTENSION = "libgradhive_python.so"
RECORDS = 4000
JOB = "--minibatch-size=100 --num-ps-pods=2 --optimizer=sgd(lr=0.1)"
CLICKS = "--training-data={}/clicks.csv --dense-features=I1..I13 --sparse-features=C1..C26"
# The large workload runs so many minibatches, and has these aims.
LARGE_MINIBATCHES, SHARE_OF_CEILING, TIMES_RPC = 320, 0.8, 1.5
Weights = dict[str, np.ndarray]


class Case(NamedTuple):
    name: str
    flags: str
    # As a share of how far training moved the weights.
    tolerance: float
    device_flags: str = ""
    mode: str = "--grads-to-wait=2"
    is_python: bool = False


CASES = (
    Case("deepfm", f"{CLICKS} --model-def=deepfm --model-params=dim=21,batch_norm=true", 0.01),
    Case("wide_deep, weighted lists", "--training-data={}/a.libsvm --model-def=wide_deep", 0.01),
    Case("cnn", "--training-data={}/a-images-idx3-ubyte --model-def=cnn", 0.1),
    Case("deepfm, autocast", f"{CLICKS} --model-def=deepfm", 0.1, "--compute-precision=bf16"),
    Case("deepfm in Python", f"{CLICKS} --model-params=batch_norm=true", 0.01, is_python=True),
    # Only here do transfers overlap compute. One worker with one task has a fixed order.
    Case(
        "deepfm, prefetch",
        f"{CLICKS} --model-def=deepfm",
        0.01,
        mode=f"--use-async --prefetch --records-per-task={RECORDS}",
    ),
)


def write_data(folder: Path) -> None:
    ctr_data.write_csv(str(folder / "clicks.csv"), ctr_data.generate("train", RECORDS))
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, RECORDS, np.uint8)
    with open(folder / "a.libsvm", "w") as out:
        for label in labels:
            ids = np.unique(rng.integers(1, 200, rng.integers(0, 9))) + 50 * int(label)
            print(label, *(f"{id}:{rng.random():.3f}" for id in ids), file=out)
    images = rng.integers(0, 128, (RECORDS, 20, 20), np.uint8) + 64 * labels[:, None, None]
    for name, values in (("a-images-idx3-ubyte", images), ("a-labels-idx1-ubyte", labels)):
        start = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        (folder / name).write_bytes(start + values.tobytes())


def exported(job: Path) -> Weights:
    """The float tensors of an export."""
    weights = {}
    for file in (job / "model").glob("*.safetensors"):
        content = file.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        for name, tensor in json.loads(content[8:start]).items():
            if tensor.get("dtype") == "F32":
                first, end = tensor["data_offsets"]
                weights[name] = np.frombuffer(content[start + first : start + end], "<f4")
    return weights


def distance(a: Weights, b: Weights, is_table: bool) -> float:
    names = [name for name in a if name.endswith(".rows") == is_table]
    return float(np.sqrt(sum(np.square(a[name] - b[name]).sum() for name in names)))


def check(case: Case, programs: Path, folder: Path, device: str, stand_in: Path | None) -> bool:
    variables = {}
    if stand_in:
        own = stand_in / ("python" if case.is_python else "rust")
        names = ("LD_LIBRARY_PATH", "PYTHONPATH")
        variables = {name: f"{own}:{os.environ[name]}" for name in names}

    def weights(*more: str, on_device: bool = False) -> Weights:
        job = Path(tempfile.mkdtemp(dir=folder))
        flags = [
            flag.format(folder) for flag in (*f"{JOB} {case.flags} {case.mode}".split(), *more)
        ]
        flags.extend(PYTHON_DEEPFM if case.is_python else [])
        flags.append(f"--device={device if on_device else 'cpu'}")
        train(programs, job, flags, variables if on_device else {})
        return exported(job)

    # With a rate of zero, the export is the start.
    start = weights("--learning-rate-scheduler=piecewise(steps=[0],factors=[0])")
    expected = weights()
    counts = (1, 1) if "--use-async" in case.mode else (1, 2)
    staffs = [f"--num-workers={n} --min-workers={n} {case.device_flags}".split() for n in counts]
    found = [weights(*flags, on_device=True) for flags in staffs]
    # Tables apart, since they move far less than the dense weights.
    moved = {is_table: distance(expected, start, is_table) for is_table in (False, True)}
    error = max(
        distance(run, expected, kind) / far for run in found for kind, far in moved.items() if far
    )
    is_same = all(np.array_equal(found[0][name], found[1][name]) for name in expected)
    is_sound = error <= case.tolerance and is_same
    sameness = "yes" if is_same else "no"
    print(row(case.name, f"{error:.1e}", case.tolerance, sameness, "ok" if is_sound else "FAILED"))
    return is_sound


def race(programs: Path, data: Sequence[str], device: str, rounds: int) -> None:
    def peer(name: str, *flags: str, workload: str = "ctr") -> Callable[[], Run]:
        return partial(run_peer, name, workload, f"--device={device}", *flags)

    ours = partial(run_gradhive, programs, str(HERE / "ctr.toml"), *data, f"--device={device}")
    large_peer = partial(peer, workload="large")
    length = f"--minibatches={LARGE_MINIBATCHES}"
    large = (
        f"--model-params=hidden=[{','.join(map(str, LARGE_HIDDEN))}]",
        f"--minibatch-size={LARGE_BATCH}",
        *("--use-async", "--prefetch", "--num-epochs=1000", f"--max-steps={LARGE_MINIBATCHES}"),
    )
    contestants: dict[str, Callable[[], Run]] = {
        "ctr, PyTorch RPC": peer("torch-rpc"),
        "ctr, PyTorch RPC with prefetch": peer("torch-rpc", "--prefetch"),
        "ctr, gradhive": partial(ours, "--use-async"),
        "ctr, gradhive in Python": partial(ours, "--use-async", *PYTHON_DEEPFM),
        "ctr, gradhive with prefetch": partial(ours, "--use-async", "--prefetch"),
        "ctr, the same with autocast": partial(
            ours, "--use-async", "--prefetch", "--compute-precision=bf16"
        ),
        "ctr, ceiling": peer("torch-compute"),
        "sync, PyTorch DDP": peer("torch-ddp"),
        "sync, gradhive": ours,
        "large, PyTorch RPC": large_peer("torch-rpc", "--prefetch", length),
        "large, gradhive": partial(ours, *large),
        "large, ceiling": large_peer("torch-compute", length),
    }
    results = [{name: run() for name, run in contestants.items()} for _ in range(rounds)]
    print_tables({name: [result[name] for result in results] for name in contestants})
    speed = {name: median(result[name].per_s for result in results) for name in contestants}
    print(header("The large workload, against", "Ratio", "Aim, at least"))
    for other, aim in (("ceiling", SHARE_OF_CEILING), ("PyTorch RPC", TIMES_RPC)):
        print(row(other, f"{speed['large, gradhive'] / speed[f'large, {other}']:.2f}", aim))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds gradhive's programs")
    parser.add_argument("--device", default="cuda", help="cuda or cuda:K")
    parser.add_argument("--stand-in", type=Path, help="the folder that `make stand-in` builds")
    parser.add_argument("--rounds", type=int, default=3, help="of the benchmark; 0 for none")
    args = parser.parse_args()
    programs = args.programs.resolve()
    for program in ("gradhive", "gradhive-master", "gradhive-ps", "gradhive-worker", EXTENSION):
        if not (programs / program).exists():
            parser.error(f"{programs} has no {program}; copy it from the build's target/release")
    if not re.fullmatch(r"cuda(:\d+)?", args.device):
        parser.error(f"--device is {args.device}; give cuda or cuda:K")
    if args.rounds < 0:
        parser.error("--rounds must be 0 or more")
    if not args.stand_in and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; `make test` runs these checks on a stand-in for one")
    # The programs may have been built on another machine.
    libraries = [str(Path(torch.__file__).parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
    # The package is taken from the checkout, with the extension that is among the programs.
    package = tempfile.TemporaryDirectory()
    shutil.copytree(HERE.parent / "crates/python/gradhive", f"{package.name}/gradhive")
    shutil.copy(programs / EXTENSION, f"{package.name}/gradhive/_native.abi3.so")
    os.environ.update(GRADHIVE_PYTHON=sys.executable, PYTHONPATH=package.name)
    name = "the stand-in" if args.stand_in else torch.cuda.get_device_name(args.device)
    print(f"On {name}, with torch {torch.__version__}")
    print(header("Model", "Error / distance trained", "Allowed", "Two runs alike", "Result"))
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch))
        if not all(
            [check(case, programs, Path(scratch), args.device, args.stand_in) for case in CASES]
        ):
            sys.exit("error: the results differ from the CPU's")
        if args.rounds > 0 and not args.stand_in:
            race(programs, write_ctr(Path(scratch)), args.device, args.rounds)


if __name__ == "__main__":
    main()
