"""Makes a Ray cluster of the copies of `gradhive run`, or of the tasks of a Spark barrier stage."""

import contextlib
import ipaddress
import json
import os
import pickle
import secrets
import select
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from . import rendezvous
from ._native import Error

try:
    import ray.cloudpickle
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"{missing}; run `pip install 'gradhive[ray]'`") from missing

__all__ = ["run"]

T = TypeVar("T")
_POLL_S = 0.1
_STOP_TIMEOUT_S = 10
_AS_LONG_AS_IT_TAKES_S = 365 * 86_400


def run(
    driver: Callable[[], T],
    *,
    num_cpus: int | None = None,
    object_store_memory: int | None = None,
    resources: Mapping[str, float] | None = None,
    connect_timeout: float = 120.0,
) -> T | None:
    """Start a Ray node here, and call `driver` on rank 0 once every copy's node has joined.

    Every copy must call this. It returns the driver's result on rank 0, and None on the others.
    `num_cpus`, `object_store_memory` and `resources` are those of `ray start`, for this node.
    """
    if not callable(driver):
        raise Error(f"`driver` is {driver!r}; give a function, and don't call it")
    copy = _this_copy()
    is_head = copy.rank == 0
    token = copy.gather(secrets.token_hex(32) if is_head else None, "token", connect_timeout)[0]
    variables = {**copy.variables, **_ray_variables(token, copy.ip)}
    options = {
        "node_ip_address": copy.ip,
        "node_name": copy.name,
        "num_cpus": copy.cores if num_cpus is None else num_cpus,
        "object_store_memory": object_store_memory,
        "resources": dict(resources or {}),
    }
    with contextlib.ExitStack() as started:

        def start_node(head_address: str | None) -> _Node:
            options_json = json.dumps({**options, "gcs_address": head_address})
            process = started.enter_context(
                _child(["node", options_json], variables, subprocess.PIPE)
            )
            return _Node(process, copy.name, connect_timeout)

        # A node that is too slow names itself, so the others wait for longer than it does.
        timeout = 2 * connect_timeout
        head = start_node(None) if is_head else None
        address = copy.gather(head and head.address, "head", timeout)[0]
        node = head or start_node(address)
        copy.gather(None, "nodes", timeout)
        result = _drive(driver, node, variables) if is_head else None
        ended = _in_background(lambda: copy.gather(None, "end", _AS_LONG_AS_IT_TAKES_S))
        node.watch_until(ended.done)
        ended.result()
        # Followers end first, or they would take the head's end for a failure.
        if not is_head:
            started.close()
        copy.gather(None, "followers have left", timeout)
        return result


@dataclass
class _Copy:
    """This process's place among the others."""

    rank: int
    name: str
    host: str
    # None leaves it to Ray to count them.
    cores: int | None
    # Waits for all. It takes this copy's value, a name for the step and a timeout.
    gather: Callable[[object, str, float], list[Any]]
    variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def ip(self) -> str:
        found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def _this_copy() -> _Copy:
    pyspark = sys.modules.get("pyspark")
    if pyspark is not None and pyspark.TaskContext.get() is not None:
        return _spark_task()
    meeting = rendezvous.current()
    me = meeting.me
    if me.rank is None:
        raise Error(f"{me.role} {me.index} is a helper; call this only in chiefs and workers")
    neighbours = int(os.environ["LOCAL_WORLD_SIZE"])
    cores = max(1, len(os.sched_getaffinity(0)) // neighbours) if neighbours > 1 else None
    if given := os.environ.get("SLURM_CPUS_PER_TASK"):
        # Slurm has divided the machine already, and `join` has divided the task.
        cores = min(int(given), int(os.environ.get("OMP_NUM_THREADS", given)))

    def gather(value: object, step: str, timeout: float) -> list[Any]:
        return meeting.all_gather(value, f"Ray's {step}", timeout=timeout)

    return _Copy(me.rank, f"{me.role} {me.index}", me.host, cores, gather)


def _spark_task() -> _Copy:
    from pyspark import BarrierTaskContext, TaskContext

    from . import spark

    task = TaskContext.get()
    if not isinstance(task, BarrierTaskContext):
        raise Error("Ray's nodes must run together; call this in `rdd.barrier().mapPartitions`")

    def gather(value: object, _step: str, _timeout: float) -> list[Any]:
        return [json.loads(each) for each in task.allGather(json.dumps(value))]

    rank = task.partitionId()
    host = spark._host_of(task.getTaskInfos()[rank].address)
    # A task that Spark gave no GPU must not offer those of other tasks.
    gpus = {"CUDA_VISIBLE_DEVICES": "", **spark._gpus()}
    return _Copy(rank, f"task {rank}", host, task.cpus(), gather, gpus)


def _ray_variables(token: str, ip: str) -> dict[str, str]:
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_ENABLED": "0",
        # The driver and its tasks import what this process can.
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    if ipaddress.ip_address(ip).is_loopback:
        # Otherwise Ray puts the machine's outside address in place of loopback, on Linux too.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return variables


@contextlib.contextmanager
def _child(
    args: list[str], variables: Mapping[str, str], stdout: int | None = None
) -> Iterator["subprocess.Popen[str]"]:
    """Runs `_ray_process.py`, which ends when its input closes, as it does if we are killed."""
    process = subprocess.Popen(
        [sys.executable, "-m", "gradhive._ray_process", *args],
        env={**os.environ, **variables},
        stdin=subprocess.PIPE,
        stdout=stdout,
        text=True,
    )
    try:
        yield process
    finally:
        try:
            process.communicate(timeout=_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


class _Node:
    """A Ray node that has joined. Its process prints the head's address, and later why it ended."""

    def __init__(self, process: "subprocess.Popen[str]", name: str, timeout: float) -> None:
        assert process.stdout is not None
        self._output, self._name = process.stdout, name
        if not self._has_message(timeout):
            raise Error(
                f"the Ray node of {name} has not joined within {timeout:g} s; "
                "check that it can reach the head, or raise `connect_timeout`"
            )
        self.address = self._read_message()["address"]

    def _has_message(self, timeout: float) -> bool:
        return bool(select.select([self._output], [], [], timeout)[0])

    def _read_message(self) -> dict[str, str]:
        message: dict[str, str] = json.loads(
            self._output.readline() or '{"failure": "it was killed"}'
        )
        if "failure" in message:
            raise Error(f"the Ray node of {self._name} has failed: {message['failure']}")
        return message

    def watch_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if self._has_message(_POLL_S):
                self._read_message()


def _drive(driver: Callable[[], T], head: _Node, variables: Mapping[str, str]) -> T:
    """Ray reads its token once, as it is imported. So the driver needs a process of its own."""
    with tempfile.TemporaryDirectory(prefix="gradhive-ray-") as folder:
        Path(folder, "driver").write_bytes(ray.cloudpickle.dumps(driver))
        with _child(["driver", folder], {**variables, "RAY_ADDRESS": head.address}) as process:
            head.watch_until(lambda: process.poll() is not None)
        if not Path(folder, "outcome").exists():
            raise Error(f"the driver ended early, with status {process.returncode}")
        result: T
        result, traceback = pickle.loads(Path(folder, "outcome").read_bytes())
    if traceback:
        raise Error(f"the driver failed:\n{traceback}")
    return result


def _in_background(call: Callable[[], T]) -> Future[T]:
    """Not in a ThreadPoolExecutor, whose threads would keep a failed process from ending."""
    future: Future[T] = Future()

    def settle() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=settle, daemon=True).start()
    return future
