"""Runs a job as real processes inside a test, and does to them what machines and networks do.

A role is `"master"`, `"ps-0"`, `"worker-1"` and so on.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from . import _native, _programs
from ._native import Error
from ._tables import StrPath, text_of

__all__ = ["Cluster", "Outcome", "Status"]

_POLL_S = 0.01


@dataclass(frozen=True)
class Status:
    """How a running job stands, as its master says."""

    activity: str
    model_version: int
    """Steps applied. It falls when the job goes back to a checkpoint."""
    records_trained: int
    records_total: int
    checkpoint_version: int | None
    recoveries: int
    members: list[str]
    """The roles that the master is in touch with."""
    shard_copies: list[int]
    """How many copies each shard has. Empty while servers are loaded, and with all-reduce."""


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    exit_code: int | None
    cause: str
    model_version: int
    records_trained: int
    metrics: dict[str, float]
    recoveries: list[str]
    """The cause of each loss that the job outlived."""
    export: dict[str, bytes] = field(repr=False)
    """Each file of the export, by name."""


class Cluster:
    """A job's processes on this machine. Use it in `with`, whose end kills them.

    `args` are those of `gradhive train`. With the launcher `"manual"`, a process that dies stays
    dead until `restart`; `"relaunching"` starts it again; `"train"` leaves that to the command,
    and can't harm connections. Without a `job_dir`, the job's folder is a temporary one.
    """

    def __init__(
        self,
        args: Iterable[StrPath],
        *,
        workers: int = 1,
        servers: int = 1,
        launcher: Literal["manual", "relaunching", "train"] = "manual",
        job_dir: StrPath | None = None,
        silence_timeout_s: float = 5.0,
        patience_s: float = 600.0,
    ) -> None:
        # The harness starts its processes from this one's environment.
        os.environ.update(_programs.variables())
        listed = [args] if isinstance(args, str | os.PathLike) else args
        self._patience_s = patience_s
        self._cluster = _native.Cluster(
            [text_of(arg) for arg in listed],
            (workers, servers),
            launcher,
            (_programs.FOLDER, None if job_dir is None else text_of(job_dir)),
            (silence_timeout_s, patience_s),
        )

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised is not None:
            print(self.logs(), file=sys.stderr)
        self.close()

    def close(self) -> None:
        """Kill every process, and remove a temporary folder."""
        self._cluster.close()

    @property
    def job_dir(self) -> Path:
        return self._cluster.job_dir()

    def logs(self) -> str:
        """The end of each process's log."""
        return self._cluster.logs()

    def pid(self, role: str) -> int | None:
        return self._cluster.pid(role)

    def has_ended(self) -> bool:
        return self._cluster.has_ended()

    def status(self) -> Status | None:
        """How the job stands, if a master answers now."""
        found = self._cluster.status()
        return None if found is None else Status(**json.loads(found))

    def wait_until(self, what: str, holds: Callable[[Status], bool]) -> Status:
        """Wait until `holds` of the status. If the job ends first, the error says before `what`."""
        deadline = time.monotonic() + self._patience_s
        while not ((status := self.status()) and holds(status)):
            if self.has_ended():
                raise Error(f"the job ended before {what}")
            _pause(deadline, what)
        return status

    def wait_for_version(self, version: int) -> Status:
        """Wait until the servers have applied `version` steps."""
        return self.wait_until(f"it reached step {version}", lambda at: at.model_version >= version)

    def wait(self) -> Outcome:
        """Wait for the job's end, whatever that is. The logs are printed if it didn't succeed."""
        deadline = time.monotonic() + self._patience_s
        while not self.has_ended():
            _pause(deadline, "the job ends")
        rest, export = self._cluster.wait()
        return Outcome(**json.loads(rest), export=export)

    def kill(self, role: str) -> bool:
        """Send SIGKILL, and wait until the process is gone. False if it wasn't running."""
        return self._cluster.act("kill", role)

    def terminate(self, role: str) -> bool:
        """Send SIGTERM, as a scheduler gives notice."""
        return self._cluster.act("terminate", role)

    def freeze(self, role: str) -> bool:
        """Send SIGSTOP."""
        return self._cluster.act("freeze", role)

    def thaw(self, role: str) -> bool:
        """Send SIGCONT."""
        return self._cluster.act("thaw", role)

    def restart(self, role: str) -> None:
        """Kill `role` if it runs, and start it again. A server comes back at another address."""
        self._cluster.act("restart", role)

    def restart_all(self) -> None:
        """Kill every process at once, as a power cut would, and run the same command again."""
        self._cluster.restart_all()

    def scale(self, workers: int, servers: int) -> None:
        """Change the numbers of processes, and don't wait for the job to move."""
        self._cluster.scale(workers, servers)

    def delay(self, role: str, seconds: float) -> None:
        """Hold back each piece of data that `role` sends or is sent, until `heal`."""
        self._cluster.delay(role, seconds)

    def drop_packets(self, role: str) -> None:
        """Lose all that `role` sends or is sent. After `heal`, only new connections work."""
        self._cluster.act("drop_packets", role)

    def cut(self, role: str) -> None:
        """Close the connections of `role`, and any new one until `heal`."""
        self._cluster.act("cut", role)

    def heal(self, role: str) -> None:
        """Stop harming the connections of `role`."""
        self._cluster.act("heal", role)

    def cut_link(self, one: str, other: str) -> None:
        """As `cut`, but only between two processes, until `heal_link`."""
        self._cluster.cut_link(one, other)

    def heal_link(self, one: str, other: str) -> None:
        """Let the two reach each other again."""
        self._cluster.heal_link(one, other)


def _pause(deadline: float, what: str) -> None:
    if time.monotonic() > deadline:
        raise Error(f"gave up waiting until {what}")
    time.sleep(_POLL_S)
