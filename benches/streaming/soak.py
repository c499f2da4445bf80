"""A job on default settings whose every id is new, with a server that follows it."""

import json
import time
from pathlib import Path

import numpy as np
from runs import header, row
from serving import servers
from serving.load import http

from .stage import Stage, Topic, wait_until

FIELDS, RECORDS_PER_S, STRETCHES = 26, 1000, 6


def record(number: int) -> bytes:
    ids = {f"C{field}": f"n{number}" for field in range(1, FIELDS + 1)}
    return json.dumps({"label": int(number % 4 == 0), **ids}).encode()


def sizes_mb(files: list[Path]) -> float:
    total = 0
    for file in files:
        try:
            total += file.stat().st_size
        except FileNotFoundError:
            pass
    return total / 1e6


def run(stage: Stage, seconds: float) -> None:
    request = http("/v1/models/model:predict", b'{"instances":[%s]}' % record(0))
    serve = servers.gradhive(stage.programs, stage.folder / "soak", "--follow", "--num-workers=1")
    with stage.broker():
        topic, samples = Topic("soak"), []
        topic.send(map(record, range(RECORDS_PER_S)))
        flags = ["--model-def=lr", "--label=label", f"--sparse-features=C1..C{FIELDS}", topic.flag]
        with (
            stage.job("soak", *flags) as job,
            servers.running(serve, stage.folder / "soak.serve") as pid,
        ):
            began = time.monotonic()
            for second in range(1, int(seconds) + 1):
                topic.send(map(record, range(topic.sent, topic.sent + RECORDS_PER_S)))
                assert servers.ask(request)[0] == 200
                # A server's layers are in files that have no name.
                layers = [own for own in Path(f"/proc/{pid}/fd").iterdir() if own.is_file()]
                own_files = list(job.folder.rglob("*"))
                memory = [servers.anonymous_mb(job.process.pid), servers.anonymous_mb(pid)]
                rows = job.gauges().get("table_rows", 0)
                samples.append([rows, *memory, sizes_mb(layers), sizes_mb(own_files)])
                time.sleep(max(0, began + second - time.monotonic()))
            topic.flush()
            wait_until(lambda: job.records() == topic.sent)
    print(
        header(
            "Up to minute",
            "Most rows",
            "Job's memory, MB",
            "Server's",
            "Server's layers",
            "Job's folder",
        )
    )
    for number, stretch in enumerate(np.array_split(np.array(samples), STRETCHES), 1):
        print(
            row(
                f"{number * seconds / 60 / STRETCHES:.0f}",
                *(f"{own:,.0f}" for own in stretch.max(0)),
            )
        )
    print(f"\nIt trained on {topic.sent:,} records, with {FIELDS * topic.sent:,} ids.")
