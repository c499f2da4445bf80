"""Runs the programs that come with the package, on this environment's Python and PyTorch."""

import importlib.util
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

from ._native import Error, choose_libtorch

FOLDER = Path(__file__).parent / "bin"
PACKAGED_LIBTORCH = Path(__file__).parent / "lib/gradhive/torch"
is_worker = False


def variables() -> dict[str, str]:
    """What tells the programs of this environment. The user's own values stand."""
    found = {"GRADHIVE_PYTHON": sys.executable}
    torch = importlib.util.find_spec("torch")
    own = Path(torch.origin).parent if torch and torch.origin else None
    if libtorch := choose_libtorch(own, PACKAGED_LIBTORCH):
        found["GRADHIVE_LIBTORCH"] = str(libtorch)
    return {name: os.environ.get(name) or value for name, value in found.items()}


def become(name: str) -> NoReturn:
    environment = {**os.environ, **variables()}
    if name == "gradhive-worker" and (libtorch := environment.get("GRADHIVE_LIBTORCH")):
        folders = [f"{libtorch}/lib", os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    # Python ignores it, and a program would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execve(FOLDER / name, [name, *sys.argv[1:]], environment)


def cli() -> NoReturn:
    become("gradhive")


def master() -> NoReturn:
    become("gradhive-master")


def ps() -> NoReturn:
    become("gradhive-ps")


def worker() -> NoReturn:
    become("gradhive-worker")


def start(
    args: Sequence[str],
    *,
    stdout: IO[str] | int,
    stderr: int = subprocess.PIPE,
    stdin: int = subprocess.DEVNULL,
    env: Mapping[str, str] | None = None,
) -> subprocess.Popen[str]:
    """Start `gradhive`, with `env` added to this process's variables."""
    if is_worker:
        raise Error(
            "a worker imported the script that starts jobs; "
            'put that call under `if __name__ == "__main__":`'
        )
    return subprocess.Popen(
        [FOLDER / "gradhive", *args],
        env={**os.environ, **variables(), **(env or {})},
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        encoding="utf-8",
        errors="replace",
        # So that Ctrl-C reaches it once, from its caller: twice stops it unsaved.
        start_new_session=True,
    )


class Listener:
    """Takes what `gradhive` prints while it runs."""

    def __init__(self, *, quiet: bool) -> None:
        self.quiet, self.output = quiet, ""

    def hear(self, line: str) -> str | None:
        """Take a line of its standard output, and perhaps give one for its standard input."""
        self.output += line
        return None

    def show(self, line: str) -> None:
        """Show the user a line of its standard error."""
        print(line, end="", file=sys.stderr, flush=True)


def run(args: Sequence[str], *, quiet: bool) -> str:
    """Run `gradhive`, and return its output. Raise its error, and show the rest unless `quiet`."""
    return run_with(args, Listener(quiet=quiet))


def run_with(args: Sequence[str], listener: Listener) -> str:
    """The same with any `listener`. If that raises, or Ctrl-C comes, the job is stopped first."""
    said: list[str] = []
    interruption: BaseException | None = None
    with start(args, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        lines, open_streams = _lines_of(process), 2
        while process.returncode is None:
            try:
                while open_streams:
                    stream, line = lines.get()
                    if not line:
                        open_streams -= 1
                    elif stream is process.stdout:
                        answer = listener.hear(line) if interruption is None else None
                        _tell(process, answer)
                    elif said or line.startswith("error"):
                        said.append(line)
                    elif not listener.quiet or line.startswith(("warning", "skipped")):
                        listener.show(line)
                process.wait()
            except BaseException as error:
                # A second signal stops the job unsaved, which only the user may ask for.
                is_ctrl_c = isinstance(error, KeyboardInterrupt)
                if interruption is None or is_ctrl_c:
                    process.send_signal(signal.SIGINT)
                # Once the result has come, Ctrl-C only ends a TensorBoard that lingers.
                if not (is_ctrl_c and listener.output.endswith("}\n")):
                    interruption = error if is_ctrl_c else interruption or error
    if interruption is not None:
        raise interruption
    if process.returncode:
        message = "".join(said).removeprefix("error: ").strip()
        raise Error(message or f"gradhive ended with status {process.returncode}")
    return listener.output


def _lines_of(process: subprocess.Popen[str]) -> queue.SimpleQueue[tuple[IO[str], str]]:
    """Each line of both streams, and then an empty one. The process never waits for a reader."""
    lines: queue.SimpleQueue[tuple[IO[str], str]] = queue.SimpleQueue()

    def read(stream: IO[str]) -> None:
        for line in stream:
            lines.put((stream, line))
        lines.put((stream, ""))

    for stream in (process.stdout, process.stderr):
        threading.Thread(target=read, args=[stream], daemon=True).start()
    return lines


def _tell(process: subprocess.Popen[str], answer: str | None) -> None:
    if answer is not None and process.stdin:
        # It may have ended while the answer was being made.
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), f"{answer}\n".encode())
