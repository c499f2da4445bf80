"""gradhive against Triton, on one DeepFM and the same cores, which the load shares too."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from peers import ctr_data

from . import servers
from .load import Columns, Load, Replies, as_objects, as_tensors, candidates, packed, repeated

CANDIDATES, CONNECTIONS = 100, 16
# Runs in the package's environment, and gives Triton one dense table.
CONVERT = """
import sys, gradhive, numpy, torch
model = gradhive.load(sys.argv[1])
rows = [model.rows(name, numpy.arange(100_000)) for name in model.schema.sparse_names]
torch.save({**model.state_dict(), "table": torch.from_numpy(numpy.concatenate(rows))}, sys.argv[2])
"""


@dataclass
class Entrant:
    name: str
    start: Callable[[], AbstractContextManager[int]]
    requests: list[bytes]
    runs: list[Replies] = field(default_factory=list)

    @property
    def per_s(self) -> float:
        return median(run.per_s for run in self.runs)

    def row(self) -> str:
        p50, p99 = (median(run.ms(percentile) for run in self.runs) for percentile in (50, 99))
        return f"| {self.name} | {self.per_s:,.0f} | {p50:.2f} | {p99:.2f} |"


class Race:
    def __init__(self, programs: Path, folder: Path, seconds: float) -> None:
        self._programs, self._folder, self._seconds = programs, folder, seconds
        self._requests = candidates(CANDIDATES)

    def _gradhive(self, name: str, job: str, form: Callable[[Columns], bytes]) -> Entrant:
        command = servers.gradhive(self._programs, self._folder / job)
        start = partial(servers.running, command, self._folder / "log")
        return Entrant(name, start, list(map(form, self._requests)))

    def _triton(self, form: Callable[[Columns], Columns], instances: int, batch: int) -> Entrant:
        shaped = list(map(form, self._requests))
        place = (self._folder / "triton", self._folder / "weights.pt")
        start = partial(servers.triton, *place, shaped[0], instances, batch)
        name = f"Triton, {form.__name__} columns, {instances} instances, max_batch_size {batch}"
        return Entrant(name, start, list(map(as_tensors, shaped)))

    def _time(self, entrant: Entrant, seconds: float, connections: int = CONNECTIONS) -> None:
        load = Load(self._programs, self._folder / "requests", entrant.requests)
        with entrant.start():
            # Until every worker has started, and the caches are warm.
            load.run(connections, 3)
            entrant.runs.append(load.run(connections, seconds))
        assert list(entrant.runs[-1].statuses) == [200], entrant.runs[-1].statuses

    def _tune(self, choices: Sequence[Entrant]) -> Entrant:
        for entrant in choices:
            self._time(entrant, 3)
            print(f"tuning: {entrant.row()}", flush=True)
        best = max(choices, key=lambda entrant: entrant.per_s)
        best.runs.clear()
        return best

    def _check_agreement(self, own: Entrant, peer: Entrant) -> None:
        with own.start():
            expected = servers.probabilities(own.requests[0], CANDIDATES, np.float64)
        with peer.start():
            found = servers.probabilities(peer.requests[0], CANDIDATES, np.float32)
        np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)

    def _batch_rows_per_s(self, data: Path, workers: int) -> float:
        flags = [
            f"--model={self._folder}/ctr",
            f"--prediction-data={data}",
            f"--num-workers={workers}",
        ]
        command = [str(self._programs / "gradhive"), "predict", f"--output={self._folder}/out.csv"]
        start = time.monotonic()
        subprocess.run([*command, *flags], check=True, capture_output=True)
        return ctr_data.ROWS["train"] / (time.monotonic() - start)

    def run(self, data: Path, rounds: int) -> None:
        convert = [os.environ["GRADHIVE_PYTHON"], "-c", CONVERT]
        subprocess.run([*convert, self._folder / "ctr", self._folder / "weights.pt"], check=True)
        cores = len(os.sched_getaffinity(0))

        def shared(columns: Columns) -> Columns:
            return columns

        # Its batcher needs all of a request's tensors to have the same first dimension.
        forms = [(shared, 0), (repeated, 400)]
        peer = self._tune(
            [
                self._triton(form, count, batch)
                for form, batch in forms
                for count in (cores, cores + 1)
            ]
        )
        helped = self._tune([self._triton(packed, cores, batch) for batch in (0, 400, 1600)])
        own = self._gradhive("gradhive", "ctr", as_tensors)
        entrants = [
            own,
            peer,
            self._gradhive("gradhive, with the model in Python", "ctr-python", as_tensors),
            self._gradhive("gradhive, in plain JSON", "ctr", as_objects),
            helped,
        ]
        self._check_agreement(own, peer)
        batches = []
        for _ in range(rounds):
            for entrant in entrants:
                self._time(entrant, self._seconds)
            batches.append(self._batch_rows_per_s(data, cores))

        print(f"\n{CANDIDATES} candidates a request, on {CONNECTIONS} connections:\n")
        print("| Server | Requests/s | p50 ms | p99 ms |\n|---|---|---|---|")
        print(*(entrant.row() for entrant in entrants), sep="\n")
        share = own.per_s * CANDIDATES / median(batches)
        print(f"\ngradhive is {own.per_s / peer.per_s:.2f} times Triton on the same columns.")
        print(f"It has {share:.0%} of `predict`'s {median(batches):,.0f} rows/s.")

        print("\nOn one connection:\n")
        print("| Server | Requests/s | p50 ms | p99 ms |\n|---|---|---|---|")
        lone = Entrant("gradhive, one record", own.start, list(map(as_objects, candidates(1))))
        for entrant in (own, peer, lone):
            entrant.runs.clear()
            self._time(entrant, 3, connections=1)
            print(entrant.row(), flush=True)
