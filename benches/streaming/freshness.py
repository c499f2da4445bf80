"""How soon an event changes the served score, what that costs serving, and what is published."""

import json
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from runs import HERE, header, row
from serving import servers
from serving.load import Load, as_tensors, candidates, http

from .stage import Job, Stage, Topic, on_cores, wait_until

JOB_FILE = HERE / "ctr.toml"
PROBE_GAP_S, POLL_S, REQUESTS_PER_S = 0.1, 0.02, 200


class Probes:
    """Events with an id that is new. Until that is served, it scores as any unknown id."""

    def __init__(self, line: bytes) -> None:
        self._record = json.loads(line)
        self.waiting: dict[str, float] = {}
        self.took_s: list[float] = []

    def make(self) -> bytes:
        name = f"probe-{time.monotonic_ns()}"
        self.waiting[name] = time.monotonic()
        return json.dumps({**self._record, "C1": name}).encode()

    def ask(self) -> None:
        names = list(self.waiting)
        context = {key: value for key, value in self._record.items() if key != "C1"}
        request = {"context": context, "instances": [{"C1": own} for own in [*names, "unknown"]]}
        status, body = servers.ask(http("/v1/models/model:predict", json.dumps(request).encode()))
        assert status == 200, body
        *scores, unknown = (own["probability"] for own in json.loads(body)["predictions"])
        for name, score in zip(names, scores):
            if abs(score - unknown) > 1e-5 * unknown:
                self.took_s.append(time.monotonic() - self.waiting.pop(name))


def produce(
    topic: Topic, lines: list[bytes], per_s: float, seconds: float, probes: Probes | None
) -> None:
    began, source, sent, probed = time.monotonic(), cycle(lines), 0, 0
    while (elapsed := time.monotonic() - began) < seconds:
        due = int(elapsed * per_s)
        topic.send(islice(source, due - sent))
        sent = due
        if probes and elapsed >= probed * PROBE_GAP_S:
            topic.send([probes.make()])
            probed += 1
        time.sleep(0.01)
    topic.flush()


def last_change_set(job: Job) -> tuple[int, int, int]:
    """The rows and the bytes in the last whole one, and the bytes of its dense weights."""
    latest = json.loads((job.folder / "published/latest.json").read_text())
    version, rows, size, dense = latest["changes"][-2]["version"], 0, 0, 0
    for file in job.folder.glob(f"published/changes-*-{version:09}-*"):
        contents = file.read_bytes()
        tensors = json.loads(contents[8:][: struct.unpack("<Q", contents[:8])[0]])
        rows += sum(own["shape"][0] for name, own in tensors.items() if name.endswith(".ids"))
        size, dense = size + len(contents), dense + 4 * tensors["dense"]["shape"][0]
    return rows, size, dense


def measure(
    stage: Stage, lines: list[bytes], cores: tuple[set[int], set[int]], seconds: float
) -> str:
    """A row of the table. `cores` are for the job and its broker, and for serving and clients."""
    name, (trainers, others) = f"fresh{len(cores[0])}", cores
    load = Load(stage.programs, stage.folder / "requests", map(as_tensors, candidates(100)))
    serve = servers.gradhive(stage.programs, stage.folder / name, "--follow", "--num-workers=1")
    with on_cores(trainers), stage.broker():
        topic, probes = Topic(name), Probes(lines[0])
        topic.send(lines)
        topic.flush()
        with stage.job(name, JOB_FILE, topic.flag) as job, ThreadPoolExecutor(1) as thread:
            capacity = job.speed_until(len(lines))
            thread.submit(time.sleep, 0).result()
            with on_cores(others), servers.running(serve, stage.folder / "serve.log"):
                time.sleep(3)
                calm = load.run(8, seconds / 2, REQUESTS_PER_S)
                producing = thread.submit(produce, topic, lines, capacity / 2, seconds, probes)
                sending = load.start(8, seconds, REQUESTS_PER_S)
                while not producing.done() or probes.waiting:
                    probes.ask()
                    time.sleep(POLL_S)
                busy = load.finish(sending)
            # This tells the cost of following from that of sharing a machine with the job.
            fixed = [own for own in serve if own != "--follow"]
            with on_cores(others), servers.running(fixed, stage.folder / "serve.log"):
                producing = thread.submit(produce, topic, lines, capacity / 2, seconds / 2, None)
                unfollowed = load.run(8, seconds / 2, REQUESTS_PER_S)
                producing.result()
    assert set(busy.statuses) == {200}, busy.statuses
    delays = [f"{np.percentile(probes.took_s, own):.2f}" for own in (50, 99)]
    place = "The same cores" if trainers == others else "A core of its own"
    latencies = [f"{own.ms(99):.2f}" for own in (calm, busy, unfollowed)]
    return row(place, f"{capacity / 2:,.0f}", *delays, *latencies)


def run(stage: Stage, data: Path, seconds: float) -> None:
    lines, cores = list(islice(data.open("rb"), 400_000)), os.sched_getaffinity(0)
    print(
        header(
            "Serving has",
            "Events a second",
            "Delay, p50 s",
            "p99 s",
            "Calm p99, ms",
            "Busy p99, ms",
            "Busy, with no --follow",
        )
    )
    for split in [(cores - {max(cores)}, {max(cores)}), (cores, cores)]:
        print(measure(stage, lines, split, seconds), flush=True)


def run_bytes(stage: Stage, data: Path) -> None:
    lines = list(data.open("rb"))
    with stage.broker():
        topic = Topic("bytes")
        topic.send(lines)
        with stage.job("bytes", JOB_FILE, topic.flag) as job:
            wait_until(lambda: job.records() == len(lines), 0.2)
            print(
                header(
                    "Events a second",
                    "Rows in a change set",
                    "Bytes",
                    "Bytes a row, beside the dense weights",
                )
            )
            for per_s in (10, 100, 1000, 10_000):
                produce(topic, lines, per_s, 5, None)
                rows, size, dense = last_change_set(job)
                print(row(f"{per_s:,}", f"{rows:,}", f"{size:,}", f"{(size - dense) / rows:.1f}"))
            lines_so_far = (job.folder / "metrics.jsonl").read_text().splitlines()
    tables = [own["table_rows"] for own in map(json.loads, lines_so_far) if "table_rows" in own][-1]
    print(f"\nThe dense weights take {dense:,} bytes. The tables have these rows: {tables}")
