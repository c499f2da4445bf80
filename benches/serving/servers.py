"""Starts gradhive's server, or Triton, on one port."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path

import numpy as np
from runs import family

from .load import DATATYPES, PORT, Columns

READY = b"GET /v2/health/ready HTTP/1.1\r\nHost: localhost\r\n\r\n"


def ask(request: bytes) -> tuple[int, bytes]:
    """The status and the body of the reply. The status is 0 if nothing listens yet."""
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", PORT)) as connection:
        connection.sendall(request)
        reply = HTTPResponse(connection)
        reply.begin()
        return reply.status, reply.read()
    return 0, b""


def probabilities(request: bytes, records: int, dtype: type) -> np.ndarray:
    """From a reply in binary."""
    status, body = ask(request)
    assert status == 200, body
    return np.frombuffer(body[-records * np.dtype(dtype).itemsize :], dtype)


def anonymous_mb(pid: int) -> float:
    """Of a process and all that it has started."""
    lines = (line for own in family(pid) for line in Path(f"/proc/{own}/status").open())
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e6


@contextmanager
def running(
    command: Sequence[object], log: Path, first: bytes = READY, **variables: str
) -> Iterator[int]:
    """Gives the server's process id, once it has answered the `first` request."""
    with log.open("w") as output:
        environment = {**os.environ, **variables}
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=environment
        )
    try:
        while ask(first)[0] != 200:
            if process.poll() is not None:
                sys.exit(f"{log.read_text()}\nerror: {command[0]} has ended")
            time.sleep(0.005)
        yield process.pid
    finally:
        process.terminate()
        process.wait()


def gradhive(programs: Path, model: Path, *flags: str) -> list[object]:
    return [programs / "gradhive", "serve", f"--model={model}", f"--port={PORT}", *flags]


@contextmanager
def triton(
    folder: Path, weights: Path, sample: Columns, instances: int, batch: int
) -> Iterator[int]:
    """Triton itself, from the `pytriton` package, for requests like `sample`.

    With a `batch` above 0, its dynamic batcher joins up to that many records.
    """
    spec = importlib.util.find_spec("pytriton")
    assert spec and spec.origin, "`make bench-serve` installs it"
    home, backend = Path(spec.origin).parent / "tritonserver", folder / "backends/python"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(home / "backends/python", backend, copy_function=os.symlink)
    stubs = home / "python_backend_stubs" / sysconfig.get_python_version()
    (backend / "triton_python_backend_stub").symlink_to(stubs / "triton_python_backend_stub")
    (folder / "models/model/1").mkdir(parents=True)
    # Its interpreter doesn't read PYTHONPATH.
    entry = f"import sys; sys.path += {sys.path!r}\nfrom peers.triton_deepfm import *\n"
    (folder / "models/model/1/model.py").write_text(entry)

    def tensor(kind: str, name: str, datatype: str, width: int) -> str:
        dims = [width] if batch else [-1, width]
        return f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} }}'

    config = [
        f'backend: "python" max_batch_size: {batch} {"dynamic_batching {}" if batch else ""}',
        f"instance_group {{ count: {instances} kind: KIND_CPU }}",
        f'parameters {{ key: "weights" value {{ string_value: "{weights}" }} }}',
        *(
            tensor("input", name, DATATYPES[own.dtype.name], own.shape[1])
            for name, own in sample.items()
        ),
        tensor("output", "probability", "FP32", 1),
    ]
    (folder / "models/model/config.pbtxt").write_text("\n".join(config))
    flags = [f"--model-repository={folder}/models", f"--backend-directory={folder}/backends"]
    flags += [f"--http-port={PORT}", "--http-address=127.0.0.1", "--http-thread-count=2"]
    flags += ["--allow-grpc=false", "--allow-metrics=false", "--log-info=false"]
    variables = dict(
        PYTHONHOME=sys.base_prefix,
        LD_LIBRARY_PATH=f"{sysconfig.get_config_var('LIBDIR')}:{home.parents[1]}/nvidia_pytriton.libs",
        OMP_NUM_THREADS="1",
    )
    with running([home / "bin/tritonserver", *flags], folder / "log", READY, **variables) as pid:
        yield pid
