"""A broker, and jobs that learn from its topics."""

import os
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

BROKER, METRICS_PORT, PARTITIONS = "127.0.0.1:9092", 9400, 4


def wait_until(holds: Callable[[], object], pause_s: float = 0.01) -> None:
    while not holds():
        time.sleep(pause_s)


@contextmanager
def on_cores(cores: set[int]) -> Iterator[None]:
    """The processes and threads that this thread starts meanwhile stay on those."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Topic:
    def __init__(self, name: str) -> None:
        config = {"bootstrap.servers": BROKER, "log_level": 0}
        admin = AdminClient(config)
        admin.create_topics([NewTopic(name, PARTITIONS, 1)])[name].result(60)
        self.name, self.flag = name, f"--training-data=kafka://{BROKER}/{name}"
        self._producer, self.sent = Producer({**config, "linger.ms": 20}), 0

    def send(self, values: Iterable[bytes]) -> None:
        for value in values:
            self._producer.produce(self.name, value, partition=self.sent % PARTITIONS)
            self.sent += 1
            if self.sent % 20_000 == 0:
                self._producer.poll(0)
                wait_until(lambda: self._producer.flush(0) < 50_000)

    def flush(self) -> None:
        self._producer.flush()


@dataclass(frozen=True)
class Job:
    process: subprocess.Popen[bytes]
    folder: Path

    def gauges(self) -> dict[str, float]:
        """Its master's, which are none until that serves them."""
        assert self.process.poll() is None, self.folder.with_suffix(".log").read_text()
        with suppress(OSError):
            text = (
                urllib.request.urlopen(f"http://127.0.0.1:{METRICS_PORT}/metrics").read().decode()
            )
            pairs = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
            return {name.split("{")[0].removeprefix("gradhive_"): float(own) for name, own in pairs}
        return {}

    def records(self) -> float:
        return self.gauges().get("records_trained", 0)

    def speed_until(self, records: int) -> float:
        """Records a second by the clock, from the first that it is seen to have trained."""
        wait_until(self.records, 0.05)
        began, first = time.monotonic(), self.records()
        # A job on a file may end before its last figure has been seen.
        wait_until(lambda: self.records() >= 0.95 * records, 0.05)
        return (self.records() - first) / (time.monotonic() - began)


@dataclass(frozen=True)
class Stage:
    programs: Path
    tansu: Path
    folder: Path

    @contextmanager
    def broker(self) -> Iterator[None]:
        """Tansu, with its records in memory."""
        urls = [f"--listener-url=tcp://{BROKER}", f"--advertised-listener-url=tcp://{BROKER}"]
        command = [str(self.tansu), "broker", "--silent", "--storage-engine=memory://bench/", *urls]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                yield
            finally:
                process.kill()

    def command(self, name: str, flags: Sequence[object]) -> list[str]:
        train = [self.programs / "gradhive", "train", *flags, f"--job-dir={self.folder / name}"]
        return list(map(str, train))

    @contextmanager
    def job(self, name: str, *flags: object) -> Iterator[Job]:
        command = self.command(name, [*flags, f"--metrics-port={METRICS_PORT}"])
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            yield Job(process, self.folder / name)
        finally:
            process.terminate()
            process.wait()
