"""Runs the programs that come with the package, on this environment's Python and PyTorch."""

import importlib.util
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NoReturn

from ._native import Error

FOLDER = Path(__file__).parent / "bin"
is_worker = False


def variables() -> dict[str, str]:
    """What tells the programs of this environment. The user's own values stand."""
    found = {"GRADHIVE_PYTHON": sys.executable}
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        found["GRADHIVE_LIBTORCH"] = str(Path(torch.origin).parent)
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


def run(args: Sequence[str], *, quiet: bool) -> str:
    """Run `gradhive`, and return its output. Raise its error, and show the rest unless `quiet`."""
    said: list[str] = []
    with TemporaryFile("w+", encoding="utf-8") as output, start(args, stdout=output) as process:
        interruption = None
        while process.returncode is None:
            try:
                for line in process.stderr or ():
                    if said or line.startswith("error"):
                        said.append(line)
                    elif not quiet or line.startswith(("warning", "skipped")):
                        print(line, end="", file=sys.stderr, flush=True)
                process.wait()
            except BaseException as error:
                interruption = error
                process.send_signal(signal.SIGINT)
        if interruption is not None:
            raise interruption
        if process.returncode:
            message = "".join(said).removeprefix("error: ").strip()
            raise Error(message or f"gradhive ended with status {process.returncode}")
        output.seek(0)
        return output.read()
