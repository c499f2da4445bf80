"""`gradhive join --train` in a slot of Spark's or YARN's: what is sent there, and how it runs."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _programs, _tables
from ._native import Error, check_keys
from ._places import Places
from ._tables import StrPath
from ._train import _model_keys, _plain

SUCCEEDED, FAILED, REFUSED, STOPPED = range(4)
DATA_KEYS = ("training_data", "validation_data")
_FOLDER_KEYS = ("model_zoo", "checkpoint_dir_for_init", "tensorboard_dir")
_SEAT_FLAGS = ("--num-workers", "--procs-per-host", "--rank", "--role", "--roles")
_OWN_FLAGS = (*_SEAT_FLAGS, "--job-dir", "--train", "--")


def count(value: object, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise Error(f"`{name}` is {value!r}; give a whole number of {least} or more")
    return value


def words(flags: Sequence[str], name: str) -> list[str]:
    if isinstance(flags, str) or not all(isinstance(flag, str) for flag in flags):
        raise Error(f'`{name}` must be a list of words, as in ["--connect-timeout", "5m"]')
    return list(flags)


@dataclass
class Plan:
    """What every slot of a job is told. It holds only what JSON can, and no secret."""

    job_dir: str
    num_workers: int
    job_file: str | None
    keys: dict[str, Any]
    flags: list[str]

    @classmethod
    def checked(
        cls,
        job_dir: StrPath,
        num_workers: int,
        job_file: StrPath | None,
        flags: Sequence[str],
        settings: Mapping[str, Any],
        places: Places,
    ) -> "Plan":
        keys = {key: value for key, value in settings.items() if value is not None}
        keys = {**_model_keys(keys.pop("model_def", None)), **keys}
        if "launcher" in keys:
            raise Error("the scheduler starts this job's processes; leave out `launcher`")
        for flag in words(flags, "flags"):
            if (name := flag.partition("=")[0]) in _OWN_FLAGS:
                raise Error(f"`{name}` is set for each slot; leave it out of `flags`")
        for key in keys.keys() & _FOLDER_KEYS:
            keys[key] = places.shared(keys[key], key)
        for key in keys.keys() & DATA_KEYS:
            if (paths := _tables.paths_in(keys[key])) is None:
                raise Error(
                    f"other machines can't read a {type(keys[key]).__name__} that is in this "
                    f"process; save `{key}` where they can, and give its path"
                )
            keys[key] = [places.shared(path, key) for path in paths]
        try:
            keys = json.loads(json.dumps(keys, default=_plain, allow_nan=False))
        except ValueError as error:
            raise Error(f"a setting is not finite ({error}); give a number") from None
        check_keys(json.dumps(keys))
        file = None if job_file is None else places.shared(job_file, "job_file")
        workers = count(num_workers, "num_workers")
        return cls(places.shared(job_dir, "job_dir"), workers, file, keys, list(flags))

    def has_flag(self, *names: str) -> bool:
        return any(flag.partition("=")[0] in names for flag in self.flags)

    def certificates(self) -> dict[str, str]:
        """A new set, by file name. Empty if the user has chosen how the job is protected."""
        if self.has_flag("--tls-dir", "--allow-plaintext"):
            return {}
        with tempfile.TemporaryDirectory(prefix="gradhive-") as scratch:
            _programs.run(["certs", str(folder := Path(scratch, "tls"))], quiet=True)
            return {file.name: file.read_text() for file in folder.iterdir()}

    @contextmanager
    def joined(
        self,
        seat: Sequence[str],
        host: str,
        certificates: Mapping[str, str],
        scratch: str | None,
        variables: Mapping[str, str],
    ) -> Iterator["subprocess.Popen[str]"]:
        """Start the slot that the flags in `seat` name. It ends if this process does."""
        args = [f"--job-dir={self.job_dir}", f"--num-workers={self.num_workers}", *seat]
        if not self.has_flag("--interface", "--advertise-addr"):
            args.append(f"--advertise-addr={host}")
        with tempfile.TemporaryDirectory(prefix="gradhive-tls-", dir=scratch) as tls:
            for name, text in certificates.items():
                Path(tls, name).touch(mode=0o600)
                Path(tls, name).write_text(text)
            if certificates:
                args.append(f"--tls-dir={os.path.abspath(tls)}")
            args += [*self.flags, "--end-with-stdin", "--train", "--"]
            args += filter(None, [self.job_file, f"--keys-json={json.dumps(self.keys)}"])
            # Schedulers signal whole groups. A second signal would skip the checkpoint.
            with start(["join", *args], variables, own_group=True) as process:
                try:
                    yield process
                finally:
                    if process.stdin:
                        process.stdin.close()


def start(
    args: Sequence[str], variables: Mapping[str, str], *, own_group: bool = False
) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [_programs.FOLDER / "gradhive", *args],
        env={**os.environ, **_programs.variables(), **variables},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=own_group,
    )


def relay(
    process: "subprocess.Popen[str]", on_progress: Callable[[str], None] = lambda line: None
) -> tuple[int, str]:
    """Copy its standard error to ours until it ends. Return its status, and why it failed."""
    said: list[str] = []
    for line in process.stderr or ():
        print(line, end="", file=sys.stderr, flush=True)
        if said or line.startswith("error"):
            said.append(line)
        elif not line.startswith("warning"):
            on_progress(line)
    status = process.wait()
    why = "".join(said).removeprefix("error: ").strip()
    return status, why or f"gradhive ended with status {status}"
