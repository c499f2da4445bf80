"""A table of 20 million rows: the first answer, the memory, and a swap under load."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
from peers import ctr_data

from . import servers
from .load import Load, Replies, as_tensors, candidates

RECORDS, CONNECTIONS, CALM_S, SWAPS = 770_000, 16, 5, 4
VERSION = b"GET /v2/models/model HTTP/1.1\r\nHost: localhost\r\n\r\n"


def write_data(file: Path) -> None:
    """Records like ctr's, in which no id comes twice."""
    rng = np.random.default_rng(0)
    ids = np.column_stack([rng.permutation(RECORDS) for _ in range(ctr_data.FIELDS)])
    dense, label = rng.random((RECORDS, ctr_data.DENSE)), rng.integers(2, size=RECORDS)
    ctr_data.write_csv(str(file), iter([ctr_data.Chunk(label, dense, ids)]))


def _served_version() -> int:
    return int(json.loads(servers.ask(VERSION)[1])["versions"][0])


def _publish(export: Path, live: Path, version: int) -> None:
    """Puts a new folder in place. Its files are links, so that no copy competes with the server."""
    new, old = live.with_name("new"), live.with_name("old")
    shutil.copytree(export, new, copy_function=lambda source, to: Path(to).hardlink_to(source))
    manifest = json.loads((export / "model.json").read_text())
    (new / "model.json").unlink()
    (new / "model.json").write_text(json.dumps({**manifest, "model_version": version}))
    if list(live.glob("*")):
        live.rename(old)
    new.rename(live)
    shutil.rmtree(old, ignore_errors=True)


def _joined(parts: list[Replies]) -> Replies:
    return Replies(*map(np.concatenate, zip(*((own.due, own.took, own.status) for own in parts))))


def run(programs: Path, folder: Path) -> None:
    requests, live = list(map(as_tensors, candidates(100))), folder / "live"
    shutil.rmtree(live, ignore_errors=True)
    _publish(folder / "large/model", live, 1)
    command, times = servers.gradhive(programs, live, "--follow"), []
    for _ in range(5):
        start = time.monotonic()
        with servers.running(command, folder / "log", first=requests[0]):
            times.append(time.monotonic() - start)
    print(f"\nWith 20 million rows, the first answer comes in {np.median(times):.2f} s.")

    load = Load(programs, folder / "requests", requests)
    with servers.running(command, folder / "log") as pid:
        load.run(CONNECTIONS, 3)
        per_s = load.run(CONNECTIONS, 3).per_s / 2
        calm, swapping, lengths, memory = [], [], [], 0.0
        for version in range(2, 2 + SWAPS):
            sending, start = load.start(CONNECTIONS, 3 * CALM_S, per_s), time.monotonic()
            time.sleep(CALM_S)
            _publish(folder / "large/model", live, version)
            while _served_version() != version:
                memory = max(memory, servers.anonymous_mb(pid))
                time.sleep(0.1)
            lengths.append(time.monotonic() - start - CALM_S)
            replies = load.finish(sending)
            assert list(replies.statuses) == [200] and lengths[-1] < 2 * CALM_S, (
                replies.statuses,
                lengths,
            )
            calm.append(replies.between(0.5, CALM_S))
            # With the time in which the earlier model is let go.
            swapping.append(replies.between(CALM_S, CALM_S + lengths[-1] + 0.5))
    before, during = _joined(calm), _joined(swapping)
    print(
        f"At half its capacity, {per_s:,.0f} requests/s, a swap takes {np.median(lengths):.1f} s."
    )
    print(
        f"p99 is {before.ms(99):.2f} ms when calm and {during.ms(99):.2f} ms during {SWAPS} swaps."
    )
    print(f"No request failed, and its processes held at most {memory:.0f} MB of anonymous memory.")
