"""What the tests of `gradhive serve` share."""

import http.client
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
from conftest import ZOO

import gradhive

PREDICT, INFER = "/v1/models/model:predict", "/v2/models/model/infer"
RECORD = {"user": "u1", "item": 5, "seen": [3, 4], "x": 0.5}
FEATURES = {"x": {"transform": "none"}, "item,seen": {"namespace": "item"}}
SETTINGS = dict(label="click", dense_features="x", sparse_features="user,item,seen", quiet=True)


def clicks(count, seed=0, users=20):
    rng = random.Random(seed)

    def record():
        user, item, x = rng.randrange(users), rng.randrange(users), round(rng.random(), 3)
        seen = [rng.randrange(users) for _ in range(rng.randrange(5))]
        labels = dict(click=int((user + item) % 2 + x > 1), kind="abc"[item % 3], spend=x + user)
        return dict(user=f"u{user}", item=item, seen=seen, x=x, **labels)

    return [record() for _ in range(count)]


def train(job_dir, model="served.Touchy", **keys):
    own = dict(model_zoo=ZOO) if "." in model else {}
    data = dict(training_data=pd.DataFrame(clicks(600)), features=FEATURES, minibatch_size=50)
    return gradhive.train(job_dir=job_dir, model_def=model, **{**SETTINGS, **own, **data, **keys})


def wait_until(look):
    # It only turns a hang into a failure.
    deadline = time.monotonic() + 600
    while not (found := look()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1][0] != "Z"
    return False


def children(pid):
    found = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, file.read_text().split())
    return found


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.port = int(self.awaits(r"listening at .*:(\d+)\n")[1])

    def said(self):
        return Path(self._log).read_text()

    def awaits(self, pattern):
        def look():
            has_ended, found = self.process.poll() is not None, re.search(pattern, self.said())
            assert found or not has_ended, self.said()
            return found

        return wait_until(look)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)

    def ask(self, path, body=None, headers=None, connection=None):
        """The status, and the reply's JSON or else its text."""
        own = connection or self.connect()
        body = body if body is None or isinstance(body, bytes) else json.dumps(body)
        own.request("GET" if body is None else "POST", path, body, headers or {})
        reply = own.getresponse()
        text = reply.read().decode()
        if connection is None:
            own.close()
        return reply.status, json.loads(text) if text.startswith("{") else text

    def predict(self, *instances, **more):
        status, reply = self.ask(PREDICT, {"instances": instances, **more})
        assert status == 200, reply
        return reply

    def metric(self, name):
        found = re.search(rf"^gradhive_serve_{re.escape(name)} (.*)", self.ask("/metrics")[1], re.M)
        return float(found[1]) if found else 0


@contextmanager
def serving(model, *flags, waits=True, **variables):
    workers = [] if any("--num-workers" in flag for flag in flags) else ["--num-workers=1"]
    command = [f"{sys.prefix}/bin/gradhive", "serve", f"--model={model}", "--port=0", *workers]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*command, *flags], stderr=log, env={**os.environ, **variables})
        try:
            server = Server(process, log.name)
            if waits:
                server.awaits("serving version")
            yield server
            assert "panicked" not in server.said()
        finally:
            process.kill()
            process.wait()
