"""Twice the load that a server can take, with malformed and slow requests among it."""

import random
import socket
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np

from . import servers
from .load import PORT, Load, as_objects, as_tensors, candidates, http

# More than the queue has places, so that it fills.
CONNECTIONS, SLOW_PER_S = 400, 20


def _damaged(request: bytes, rng: random.Random) -> bytes:
    """With some of its body's bytes changed."""
    changed, start = bytearray(request), request.index(b"\r\n\r\n") + 4
    for _ in range(rng.randint(1, 8)):
        changed[rng.randrange(start, len(changed))] = rng.randrange(256)
    return bytes(changed)


def run(programs: Path, folder: Path, seconds: float) -> None:
    rng, columns = random.Random(0), candidates(100)
    sound = [*map(as_tensors, columns), *map(as_objects, columns[:30])]
    mixed = [*sound, *(_damaged(rng.choice(sound), rng) for _ in range(40))]
    mixed.append(http("/v1/models/model:predict", b'{"instances":[' + b"{}," * 100_000 + b"{}]}"))
    rng.shuffle(mixed)
    load = Load(programs, folder / "requests", mixed)
    with servers.running(servers.gradhive(programs, folder / "ctr"), folder / "log") as pid:
        load.run(16, 3)
        capacity = len(load.run(16, 3).due) / 3
        sending, end = load.start(CONNECTIONS, seconds, 2 * capacity), time.monotonic() + seconds
        # Each stops somewhere in its request, and stays until long after the server has closed it.
        slow: deque[socket.socket] = deque(maxlen=30 * SLOW_PER_S)
        memory = []
        while time.monotonic() < end:
            for _ in range(SLOW_PER_S):
                with suppress(ConnectionError):
                    slow.append(socket.create_connection(("127.0.0.1", PORT)))
                    slow[-1].sendall(sound[0][: rng.choice([0, 30, 5000])])
            memory.append(servers.anonymous_mb(pid))
            time.sleep(1)
        replies = load.finish(sending)
        assert servers.ask(sound[0])[0] == 200
    quarters = ", ".join(f"{own.max():.0f}" for own in np.array_split(np.array(memory), 4))
    sent = len(replies.due) / seconds
    print(
        f"\nIt can take {capacity:,.0f} requests/s, and was sent {sent:,.0f} for {seconds:.0f} s."
    )
    print(f"It predicted {replies.per_s:,.0f} a second. The statuses were {replies.statuses}.")
    print(f"The most anonymous memory in each quarter of that time was {quarters} MB.")
