"""Operators for Airflow 3: `pip install 'gradhive[airflow]'`."""

import json
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, ClassVar

from . import _programs, _train
from ._native import Error
from ._tables import StrPath, text_of

try:
    from airflow.sdk import BaseOperator, Context
    from airflow.sdk.exceptions import (
        AirflowException,
        AirflowFailException,
        AirflowRescheduleException,
        AirflowTaskTimeout,
    )
except ImportError as error:
    raise ImportError(
        f"gradhive.airflow needs Airflow 3 ({error}); run `pip install 'gradhive[airflow]'`"
    ) from error

__all__ = ["GradhiveJoinOperator", "GradhiveTrainOperator"]

# Exit statuses.
_BAD_INPUT = 2
_STOPPED = 3
# How long a copy is followed at a time where tasks take turns.
_TURN_S = 5.0


class _Command:
    """A running `gradhive`. A thread reads it, so that it never blocks between turns."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.started = time.monotonic()
        self._process = process
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._error: list[str] = []
        self._is_stopping = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        pipe = self._process.stderr or self._process.stdout
        assert pipe is not None
        with pipe:
            for line in pipe:
                # What a copy's command prints has its rank in brackets.
                if line.startswith("error") or (self._error and not line.startswith("[")):
                    self._error.append(line)
                self._lines.put(line.rstrip("\n"))
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
        self._lines.put(None)

    def stop(self) -> None:
        # Only once: a second signal would skip the checkpoint.
        if not self._is_stopping:
            self._is_stopping = True
            self._process.terminate()

    def follow(self, show: Callable[[str], None], seconds: float | None = None) -> bool:
        """Show its lines until it has ended, or for `seconds`. Say whether it has ended."""
        end = None if seconds is None else time.monotonic() + seconds
        while self._reader.is_alive() or not self._lines.empty():
            if end is not None and time.monotonic() >= end:
                return False
            try:
                # A signal that another thread takes is handled only once this one wakes.
                line = self._lines.get(timeout=0.5)
            except queue.Empty:
                continue
            if line is None:
                break
            show(line)
        return True

    def check(self, *final: int) -> None:
        """Raise its failure, which Airflow doesn't retry if the status is one of `final`."""
        if status := self._process.returncode:
            message = "".join(self._error).removeprefix("error: ").strip()
            failure = AirflowFailException if status in final else AirflowException
            raise failure(message or f"gradhive ended with status {status}; see the lines above")


class _Operator(BaseOperator):
    """A task that ends only after its command has."""

    _command: _Command | None = None
    _is_killed = False

    def on_kill(self) -> None:
        # This runs in a signal handler, inside `_follow`, which then sees the command to its end.
        self._is_killed = True
        if self._command:
            self._command.stop()

    def _follow(self, command: _Command, seconds: float | None = None) -> bool:
        try:
            self._command = command
            if self._is_killed:
                command.stop()
            has_ended = command.follow(self._show, seconds)
            return has_ended or (self._is_killed and command.follow(self._show))
        except BaseException:
            # `execution_timeout`, or Ctrl-C.
            command.stop()
            command.follow(self._show)
            raise
        finally:
            self._command = None

    def _show(self, line: str) -> None:
        self.log.info("%s", line)


class GradhiveTrainOperator(_Operator):
    """Runs `gradhive train`, and returns the job's summary. A retry resumes the job.

    `job_dir` must be the same in each try. `settings` are keys of the job file, and beat the file.
    `flags` are for what is not a key, such as `--tls-dir`. `env` adds environment variables.
    """

    template_fields = ("job_file", "job_dir", "settings", "flags", "env")
    template_fields_renderers: ClassVar[dict[str, str]] = {"settings": "json", "env": "json"}

    def __init__(
        self,
        *,
        job_dir: StrPath,
        job_file: StrPath | None = None,
        settings: Mapping[str, Any] | None = None,
        flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job_dir = job_dir
        self.job_file = job_file
        self.settings = settings
        self.flags = flags
        self.env = env

    def execute(self, context: Context) -> dict[str, Any]:
        args, env = self._arguments(), _variables(self.env)
        with TemporaryFile("w+", encoding="utf-8") as output:
            command = _Command(_programs.start(args, stdout=output, env=env))
            self._follow(command)
            # A retry would undo somebody's `gradhive stop`.
            command.check(_BAD_INPUT, _STOPPED)
            output.seek(0)
            summary: dict[str, Any] = json.load(output)
        return summary

    def _arguments(self) -> list[str]:
        settings = _mapping("settings", self.settings)
        keys = {key.replace("-", "_"): value for key, value in settings.items()}
        if "job_dir" in keys:
            raise AirflowFailException("`job_dir` is in `settings`; give it only to the operator")
        flags = [f"--job-dir={_folder(self.job_dir)}", *_words("flags", self.flags)]
        try:
            keys = {**_train._model_keys(keys.pop("model_def", None)), **keys}
            # A template renders as text, which a flag takes for a number and a key doesn't.
            flags += [f"--{key}={value}" for key, value in keys.items() if isinstance(value, str)]
            keys = {key: value for key, value in keys.items() if not isinstance(value, str | None)}
            return _train.arguments(self.job_file, keys, flags)
        except Error as error:
            raise AirflowFailException(str(error)) from None


class GradhiveJoinOperator(_Operator):
    """Runs one copy of `command` under `gradhive join`, and returns the job's summary.

    The tasks that have the same `job_dir` are one job. `flags` are those of `gradhive join`.
    `env` adds environment variables.
    """

    template_fields = ("command", "job_dir", "num_workers", "rank", "flags", "env")
    template_fields_renderers: ClassVar[dict[str, str]] = {"env": "json"}

    def __init__(
        self,
        *,
        command: Sequence[StrPath],
        job_dir: StrPath,
        num_workers: int | str,
        rank: int | str | None = None,
        flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.command = command
        self.job_dir = job_dir
        self.num_workers = num_workers
        self.rank = rank
        self.flags = flags
        self.env = env

    def execute(self, context: Context) -> dict[str, Any] | None:
        job_dir = _folder(self.job_dir)
        if _tasks_take_turns():
            command = self._take_turn(context, job_dir)
        else:
            self._follow(command := self._start(job_dir))
        # A copy is stopped when another is killed, whose retry will need it.
        command.check(_BAD_INPUT)
        if "://" in job_dir:
            return None
        summary: dict[str, Any] = json.loads(Path(job_dir, "summary.json").read_bytes())
        return {**summary, "job_dir": job_dir}

    def _start(self, job_dir: str) -> _Command:
        if not (words := _words("command", self.command)):
            raise AirflowFailException("`command` is empty; give the program and its arguments")
        # The pipe closes if this process dies, so that no copy outlives its task.
        args = ["join", "--end-with-stdin", f"--job-dir={job_dir}"]
        args.append(f"--num-workers={self.num_workers}")
        if self.rank is not None:
            args.append(f"--rank={self.rank}")
        args += [*_words("flags", self.flags), "--", *words]
        pipe, env = subprocess.PIPE, _variables(self.env)
        return _Command(
            _programs.start(args, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=env)
        )

    def _take_turn(self, context: Context, job_dir: str) -> _Command:
        """Return the copy if it has ended. Otherwise leave it running, and ask for another turn."""
        ti = context["ti"]
        key = (ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
        if (command := _between_turns.pop(key, None)) is None:
            command = self._start(job_dir)
            has_ended = self._follow(command, 0)
        else:
            has_ended = self._follow(command, _TURN_S)
        if has_ended:
            return command
        # Airflow starts the clock again at each turn.
        limit = self.execution_timeout
        if limit and time.monotonic() - command.started > limit.total_seconds():
            command.stop()
            self._follow(command)
            raise AirflowTaskTimeout(f"the copy ran for over its execution_timeout, {limit}")
        _between_turns[key] = command
        raise AirflowRescheduleException(datetime.now(timezone.utc))


# By task instance, since each turn gets a new copy of the operator.
_between_turns: dict[tuple[object, ...], _Command] = {}


def _tasks_take_turns() -> bool:
    """Whether this is `airflow dags test`, which runs the tasks one at a time in one process.

    A copy that waited there for the others would keep them from starting. Airflow has no public
    sign of it: the run's `triggering_user_name` is the same with `--use-executor`.
    """
    from airflow.sdk.execution_time import task_runner

    comms = getattr(task_runner, "SUPERVISOR_COMMS", None)
    return type(comms).__name__ == "InProcessSupervisorComms"


def _folder(job_dir: StrPath) -> str:
    text = os.fspath(job_dir) if isinstance(job_dir, os.PathLike) else job_dir
    if not isinstance(text, str) or not (os.path.isabs(text) or "://" in text):
        raise AirflowFailException(
            f"`job_dir` is {text!r}, which another task or try may not find; "
            "give an absolute path that all workers share, or an s3:// or hdfs:// URL"
        )
    return text


def _words(name: str, words: Sequence[object]) -> list[str]:
    if isinstance(words, str | bytes) or not isinstance(words, Sequence):
        raise AirflowFailException(
            f"`{name}` is {words!r}; give a list of its words, since no shell splits it"
        )
    try:
        return [text_of(word) if isinstance(word, os.PathLike) else str(word) for word in words]
    except Error as error:
        raise AirflowFailException(f"`{name}`: {error}") from None


def _mapping(name: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise AirflowFailException(
            f"`{name}` is a {type(given).__name__}; give a dict, with any templates in its values"
        )
    return {str(key): value for key, value in (given or {}).items()}


def _variables(env: Mapping[str, str] | None) -> dict[str, str]:
    return {name: str(value) for name, value in _mapping("env", env).items()}
