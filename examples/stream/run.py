"""From events to a served score: an item becomes a hit, and its score follows within seconds.

It needs `gradhive` on PATH, and no broker. All that it writes goes in a temporary folder.
"""

import json
import random
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

JOB_FILE = Path(__file__).with_name("job.toml")
ASKED = {"user": "u7", "item": "kettle"}
PATIENCE_S = 300


def write_events(file: Path, kettle_rate: float) -> None:
    """Made-up views, a fifth of which are of the kettle."""
    rng = random.Random(file.name)
    with file.open("w") as lines:
        for _ in range(10_000):
            item = "kettle" if rng.random() < 0.2 else f"item{rng.randrange(50)}"
            click = rng.random() < (kettle_rate if item == "kettle" else 0.3)
            event = {"user": f"u{rng.randrange(20)}", "item": item, "click": int(click)}
            print(json.dumps(event), file=lines)


@contextmanager
def gradhive(*args: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(["gradhive", *args]) as process:
        try:
            yield process
        finally:
            process.terminate()


def await_score(port: int, is_awaited: Callable[[float], bool]) -> float:
    url = f"http://127.0.0.1:{port}/v1/models/model:predict"
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        # The server refuses requests until the job has published a model.
        with suppress(OSError):
            reply = urllib.request.urlopen(url, json.dumps({"instances": [ASKED]}).encode())
            score: float = json.load(reply)["predictions"][0]["probability"]
            if is_awaited(score):
                return score
        time.sleep(0.1)
    raise SystemExit(f"error: the score didn't come in {PATIENCE_S} s; see the messages above")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        events, job = Path(folder, "events"), Path(folder, "job")
        events.mkdir()
        write_events(events / "001.jsonl", kettle_rate=0.1)
        train = gradhive("train", str(JOB_FILE), f"--training-data={events}", f"--job-dir={job}")
        with train as training, gradhive("serve", f"--model={job}", "--follow", f"--port={port}"):
            score = await_score(port, lambda own: own < 0.2)
            print(f"\nFew people click on the kettle. Its score is {score:.2f}\n", flush=True)

            write_events(events / "002.jsonl", kettle_rate=0.9)
            began = time.monotonic()
            score = await_score(port, lambda own: own > 0.6)
            took = time.monotonic() - began
            print(f"\nIt becomes a hit. {took:.1f} s later its score is {score:.2f}\n", flush=True)

            subprocess.run(["gradhive", "stop", str(job)], check=True)
            training.wait()


if __name__ == "__main__":
    main()
