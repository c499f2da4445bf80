"""Lets the copies of a program find each other, wait for each other, and pass small values."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from ._native import Error, Link
from ._tables import text_of

__all__ = ["Member", "Rendezvous", "current", "join"]

_TIMEOUT_S = 1800.0


@dataclass(frozen=True)
class Member:
    """One copy of the program."""

    role: str
    """Such as `chief`, `worker`, `ps` or `evaluator`."""
    index: int
    """Its number within that role."""
    rank: int | None
    """Its number among the chiefs and workers, chiefs first. A helper has none."""
    host: str
    """Where the others reach it."""
    port: int
    """Reserved for it to listen on."""

    @property
    def addr(self) -> str:
        """`host:port`."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _encode(value: object) -> bytes:
    """The first byte tells bytes from JSON. Nothing is pickled, so no copy runs another's code."""
    if isinstance(value, bytes | bytearray | memoryview):
        return b"b" + bytes(value)
    try:
        return b"j" + json.dumps(value).encode()
    except (TypeError, ValueError) as error:
        raise Error(f"can't pass this value ({error}); give bytes, or what JSON can hold") from None


def _decode(data: bytes) -> Any:
    if data[:1] not in (b"b", b"j"):
        raise Error("this value was not passed from Python; begin it with `b` or `j`")
    return data[1:] if data[:1] == b"b" else json.loads(data[1:])


class Rendezvous:
    """A copy's link to the others, from `current` or `join`. Timeouts are in seconds.

    A call raises `gradhive.Error` once the job has failed, and names the copy at fault.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        place, attempt, members = link.roll()
        self.members = [Member(*member) for member in members]
        """All copies: those with a rank in its order, and then the helpers by role and index."""
        self.me = self.members[place]
        """This copy."""
        self.attempt = attempt
        """How often `--max-restarts` has started the copies again."""

    @property
    def cluster(self) -> dict[str, list[str]]:
        """Each role's addresses, in order of index."""
        roles = dict.fromkeys(member.role for member in self.members)
        return {role: [one.addr for one in self.members if one.role == role] for role in roles}

    @property
    def world_size(self) -> int:
        """How many copies have a rank."""
        return sum(member.rank is not None for member in self.members)

    def barrier(
        self, name: str = "", *, everyone: bool = False, timeout: float = _TIMEOUT_S
    ) -> None:
        """Wait for all copies with a rank, or `everyone`. If one doesn't come, the job fails."""
        self._link.all_gather(everyone, name, b"", timeout)

    def all_gather(
        self, value: object, name: str = "", *, everyone: bool = False, timeout: float = _TIMEOUT_S
    ) -> list[Any]:
        """A barrier that gives each copy's `value`, in the order of `members`."""
        values = self._link.all_gather(everyone, name, _encode(value), timeout)
        if not all(values):
            raise Error("another copy called `barrier` here; all must make the same calls")
        return [_decode(data) for data in values]

    def put(self, key: str, value: object) -> None:
        """Store bytes, or what JSON can hold, for all copies of this attempt."""
        self._link.put(key, _encode(value))

    def wait(self, key: str, *, timeout: float = _TIMEOUT_S) -> Any:
        """The value of `key`, once a copy has put it. A timeout fails this call alone."""
        return _decode(self._link.wait(key, timeout))

    def finish(self) -> None:
        """After `join`, say that this copy is done, wait for the others, and raise if one fails."""
        self._link.part(None)

    def __enter__(self) -> "Rendezvous":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self.finish()
        # Its own exception is the one to report.
        with contextlib.suppress(Error):
            self._link.part(f"raised {error!r}")


def current() -> Rendezvous:
    """The meeting of the `gradhive run` or `gradhive join` that started this process."""
    return Rendezvous(Link.current())


def join(
    num_workers: int,
    *,
    job_dir: str | os.PathLike[str] | None = None,
    master_addr: str | None = None,
    rank: int | None = None,
    role: str | None = None,
    roles: Mapping[str, int] | None = None,
    interface: str | None = None,
    advertise_addr: str | None = None,
    tls_dir: str | os.PathLike[str] | None = None,
    allow_plaintext: bool = False,
    connect_timeout: float = 120.0,
    silence_timeout: float = 25.0,
) -> Rendezvous:
    """Meet the other copies with no command around this one. Use the result in a `with` block.

    Each keyword is the flag of `gradhive join` with that name.
    """
    if not isinstance(roles, Mapping | None):
        raise Error(f'`roles` is {roles!r}; give each role\'s count, as in {{"ps": 2}}')
    given = {**locals(), "roles": list((roles or {}).items())}
    if isinstance(job_dir, os.PathLike):
        given["job_dir"] = text_of(job_dir)
    try:
        return Rendezvous(Link.join(given))
    except TypeError as error:
        raise Error(f"{error}: {error.__cause__}".replace("field Options.", "")) from None
