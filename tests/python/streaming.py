"""What the tests of streams share: a job that runs until it is stopped, and a real broker."""

import json
import os
import random
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from conftest import ZOO, run
from serving import wait_until

import gradhive

COLUMNS = ["--label=click", "--sparse-features=id,user,item"]
TALLY = [f"--model-zoo={ZOO}", "--model-def=models.Tally", *COLUMNS]
LR = ["--model-def=lr", *COLUMNS]


def events(start, end, flipped=False):
    def event(number):
        rng = random.Random(number)
        user, item = rng.randrange(20), rng.randrange(20)
        click = (rng.random() < (0.95 if item % 2 else 0.05)) != flipped
        return dict(id=f"e{number}", user=f"u{user}", item=f"i{item}", click=int(click))

    return [event(number) for number in range(start, end)]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def arrive(name, text):
    """Puts a whole file in the folder `in`."""
    Path("in").mkdir(exist_ok=True)
    Path("in/.coming").write_text(text)
    Path("in/.coming").rename(f"in/{name}")


def summary(job="job"):
    return json.loads(Path(job, "summary.json").read_text())


def assert_each_once(records, job="job"):
    _, visits = gradhive.load(job).table("visits")
    assert len(visits) == records == summary(job)["records_trained"]
    assert np.abs(np.abs(visits) - 1).max() < 1e-3


class Job:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def said(self):
        return Path(f"{self.folder}.log").read_text()

    def status(self):
        done = subprocess.run(["gradhive", "status", self.folder, "--json"], capture_output=True)
        return json.loads(done.stdout or "{}")

    def until(self, look):
        def is_so():
            has_ended, found = self.process.poll() is not None, look()
            assert found or not has_ended, self.said()
            return found

        return wait_until(is_so)

    def says(self, text):
        self.until(lambda: text in self.said())

    def has(self, holds):
        """Waits for a status of a running master that `holds`."""

        def look():
            status = self.status()
            return status.get("stream") and status["activity"] and holds(status) and status

        return self.until(look)

    def trains(self, records):
        return self.has(lambda status: status["records_trained"] >= records)

    def publishes(self, records):
        """Waits until a model of so many records is published, and gives its version."""
        version = self.trains(records)["model_version"]
        self.has(lambda status: status["stream"]["published_version"] == version)
        return version

    def kill(self, role):
        def pids():
            all = self.status().get("processes", [])
            return [own["pid"] for own in all if own["role"] == role and own.get("addr")]

        with suppress(ProcessLookupError):
            os.kill(self.until(pids)[-1], signal.SIGKILL)

    def stop(self):
        assert "has exported its model" in run("gradhive", "stop", self.folder).stdout
        self.ends(3)

    def ends(self, code, text=""):
        assert self.process.wait(600) == code and text in self.said(), self.said()


@contextmanager
def training(*flags, folder="job"):
    with open(f"{folder}.log", "w") as log:
        command = ["gradhive", "train", f"--job-dir={folder}", *flags]
        job = Job(subprocess.Popen(command, stdout=log, stderr=log), folder)
    try:
        yield job
        assert "panicked" not in job.said()
    finally:
        job.process.terminate()
        job.process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


class Topic:
    """The topic `clicks` of some broker."""

    def __init__(self, addr, producer):
        self.addr, self.producer = addr, producer
        self.flag = f"--training-data=kafka://{addr}/clicks"

    def send(self, values, partitions=(0,)):
        for number, value in enumerate(values):
            value = json.dumps(value) if isinstance(value, dict) else value
            self.producer.produce("clicks", value, partition=partitions[number % len(partitions)])
        assert self.producer.flush(600) == 0

    def committed(self, group, partitions):
        consumer = Consumer({"bootstrap.servers": self.addr, "group.id": group})
        found = consumer.committed([TopicPartition("clicks", own) for own in partitions], 600)
        consumer.close()
        return [own.offset for own in found]


class Broker:
    """Tansu, with its records in an SQLite file, so that they outlive it."""

    def __init__(self):
        self.program = Path(os.environ.get("GRADHIVE_TEST_TOOLS", ""), "tansu/bin/tansu")
        if not self.program.exists():
            assert "GRADHIVE_REQUIRE_DATA" not in os.environ, "`make test-tools` must build Tansu"
            pytest.skip("`make test-tools` builds Tansu")
        self.port, self.process = free_port(), None
        self.addr = f"127.0.0.1:{self.port}"

    def start(self, *flags, advertised=None):
        urls = [f"--listener-url=tcp://{self.addr}"]
        urls.append(f"--advertised-listener-url=tcp://{advertised or self.addr}")
        command = [self.program, "broker", "--silent", "--storage-engine=sqlite://broker.db"]
        with open("broker.log", "a") as log:
            self.process = subprocess.Popen([*command, *urls, *flags], stdout=log, stderr=log)

        def listens():
            assert self.process.poll() is None, Path("broker.log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def create(self, partitions):
        config = {"bootstrap.servers": self.addr, "log_level": 0}
        admin = AdminClient(config)
        admin.create_topics([NewTopic("clicks", partitions, 1)])["clicks"].result(600)
        return Topic(self.addr, Producer(config))


@contextmanager
def brokering():
    broker = Broker()
    broker.start()
    try:
        yield broker
    finally:
        broker.kill()


def mock_topic(config=None):
    """In librdkafka's mock cluster. Unlike Tansu, it deletes a partition's records beyond 5 MB."""
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0, **(config or {})})
    (broker,) = producer.list_topics("clicks", 600).brokers.values()
    return Topic(f"{broker.host}:{broker.port}", producer)
