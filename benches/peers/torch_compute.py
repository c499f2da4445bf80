"""The ceiling: PyTorch's dense forward and backward passes alone. Started by bench.py.

The rows are already gathered and there is no optimizer, so the loss does not fall.
"""

import signal
import time
from itertools import cycle, islice
from pathlib import Path
from urllib.parse import urlparse

import torch
import torch_models as tm
import workloads as wl
from job import Job, measure, report


def compute_only(job: Job) -> None:
    model = tm.build(job)
    data = cycle(list(islice(tm.batches(job), 4)))
    n = wl.BATCH[job.workload] * wl.FIELDS
    shapes = [(n, wl.DIM), (n,)] if job.workload != "cnn" else []
    rows = [
        torch.empty(shape, device=job.device).uniform_(-wl.TABLE_INIT, wl.TABLE_INIT)
        for shape in shapes
    ]

    def step() -> tuple[int, float]:
        return wl.BATCH[job.workload], tm.backward(
            model, next(data), *(r.detach().requires_grad_() for r in rows)
        )

    def barrier() -> None:  # rates can be summed only if the timed windows coincide
        folder = Path(urlparse(job.rendezvous).path).parent
        (folder / f"ready-{job.index}").touch()
        while len(list(folder.glob("ready-*"))) < job.workers:
            time.sleep(0.005)

    measure(job, step, barrier=barrier)
    report(final={})


def main() -> None:
    job = Job.from_argv()
    tm.setup(job)
    compute_only(job)
    signal.pause()


if __name__ == "__main__":
    main()
