"""Requests for the ctr workload, and what a server makes of many of them."""

import json
import struct
import subprocess
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from peers import ctr_data

Columns = Mapping[str, np.ndarray]
PORT = 8000
# A third of the columns describe the user, and the rest a candidate.
USER_COLUMNS = [*(f"C{field}" for field in range(1, 10)), *(f"I{field}" for field in range(1, 5))]
DATATYPES = {"int32": "INT32", "float32": "FP32"}


def candidates(count: int) -> list[Columns]:
    """Requests for one user and `count` candidates. Each column is `[n, 1]`."""
    chunk = next(ctr_data.generate("test", ctr_data.ROWS["test"]))
    whole = dict(zip(ctr_data.COLUMNS[1:], [*chunk.dense.T, *chunk.ids.T]))
    starts = range(0, len(chunk.label) - count, count)
    return [
        {
            name: own[start:][: 1 if name in USER_COLUMNS else count, None]
            for name, own in whole.items()
        }
        for start in starts[:2000]
    ]


def repeated(columns: Columns) -> Columns:
    """With the user's columns in every record."""
    records = max(map(len, columns.values()))
    return {name: np.broadcast_to(own, (records, 1)) for name, own in columns.items()}


def packed(columns: Columns) -> Columns:
    """As two matrices, which a client that knew the model's layout could make."""
    whole = repeated(columns)
    return {
        name: np.hstack([own for key, own in whole.items() if key.startswith(letter)])
        for name, letter in (("ids", "C"), ("dense", "I"))
    }


def http(path: str, body: bytes, header: str = "") -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{header}Content-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def as_tensors(columns: Columns) -> bytes:
    """In the Open Inference Protocol with binary values, as `tritonclient` sends by default."""
    inputs = [
        {
            "name": name,
            "shape": own.shape,
            "datatype": DATATYPES[own.dtype.name],
            "parameters": {"binary_data_size": own.nbytes},
        }
        for name, own in columns.items()
    ]
    request = {"inputs": inputs, "parameters": {"binary_data_output": True}}
    head = json.dumps(request, separators=(",", ":")).encode()
    body = b"".join([head, *(own.tobytes() for own in columns.values())])
    return http("/v2/models/model/infer", body, f"Inference-Header-Content-Length: {len(head)}\r\n")


def as_objects(columns: Columns) -> bytes:
    """In plain JSON."""
    values = {
        name: json.loads(f"[{','.join(map(str, own.flat))}]") for name, own in columns.items()
    }
    context = {name: values.pop(name)[0] for name in USER_COLUMNS}
    instances = [dict(zip(values, record)) for record in zip(*values.values())]
    body = json.dumps({"context": context, "instances": instances}, separators=(",", ":"))
    return http("/v1/models/model:predict", body.encode())


@dataclass(frozen=True)
class Replies:
    """For each request: when it was due and how long it took, in seconds, and its status."""

    due: np.ndarray
    took: np.ndarray
    status: np.ndarray

    def between(self, start: float, end: float) -> "Replies":
        chosen = (start <= self.due) & (self.due < end)
        return Replies(self.due[chosen], self.took[chosen], self.status[chosen])

    @property
    def per_s(self) -> float:
        """Of those that got predictions, as are the times."""
        return float((self.status == 200).sum() / np.ptp(self.due))

    def ms(self, percentile: float) -> float:
        return 1e3 * float(np.percentile(self.took[self.status == 200], percentile))

    @property
    def statuses(self) -> dict[int, int]:
        return dict(sorted(Counter(map(int, self.status)).items()))


class Load:
    """Sends some requests in turn, again and again."""

    def __init__(self, programs: Path, file: Path, requests: Iterable[bytes]) -> None:
        self._command = [str(programs / "bench-load"), f"127.0.0.1:{PORT}", str(file)]
        file.write_bytes(b"".join(struct.pack("<I", len(own)) + own for own in requests))

    def start(self, connections: int, seconds: float, per_s: float = 0) -> subprocess.Popen[str]:
        args = map(str, [connections, seconds, *([per_s] if per_s else [])])
        return subprocess.Popen([*self._command, *args], stdout=subprocess.PIPE, text=True)

    @staticmethod
    def finish(process: subprocess.Popen[str]) -> Replies:
        return Replies(*np.loadtxt(process.communicate()[0].splitlines(), ndmin=2).T)

    def run(self, connections: int, seconds: float, per_s: float = 0) -> Replies:
        return self.finish(self.start(connections, seconds, per_s))
