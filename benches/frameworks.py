"""Installs the peers' frameworks in gradhive's cache, the first time that each is needed."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

TENSORFLOW, PADDLE, TORCHREC = "2.22.0", "2.6.2", "1.6.1"
# They go beside the torch of this Python. Left to pip, they would bring another, and CUDA's FBGEMM.
TORCHREC_PACKAGES = f"""torchrec=={TORCHREC} fbgemm-gpu-cpu==1.6.0 tensordict
    torchmetrics==1.0.3 lightning-utilities iopath portalocker pyre-extensions typing-inspect
    mypy-extensions cloudpickle orjson pyvers importlib-metadata zipp tqdm packaging""".split()
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradhive"


def _install(folder: Path, commands: Sequence[Sequence[str]], variable: str) -> None:
    if (folder / "complete").exists():
        return
    print(f"Installing {folder}", file=sys.stderr)
    for command in commands:
        if subprocess.run(command).returncode:
            sys.exit(f"error: `{' '.join(command)}` failed; or set {variable}")
    (folder / "complete").touch()


def _environment(name: str, variable: str, *packages: str) -> str:
    if given := os.environ.get(variable):
        return given
    python = str(CACHE / name / "bin/python")
    make = [sys.executable, "-m", "venv", str(CACHE / name)]
    _install(CACHE / name, [make, [python, "-m", "pip", "install", "--quiet", *packages]], variable)
    return python


def _torchrec_path() -> str:
    if given := os.environ.get("TORCHREC_PATH"):
        return given
    folder = CACHE / f"torchrec-{TORCHREC}"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={folder}"]
    _install(folder, [[*pip, *TORCHREC_PACKAGES]], "TORCHREC_PATH")
    return str(folder)


def python_for(peer: str) -> list[str]:
    """The start of a command that runs Python with the framework of `peer`."""
    if peer == "tf-ps":
        package = f"tensorflow-cpu=={TENSORFLOW}"
        return [_environment(f"tensorflow-{TENSORFLOW}", "TF_PYTHON", package)]
    if peer == "paddle-ps":
        packages = (f"paddlepaddle=={PADDLE}", "protobuf==4.25.8", "numpy<2", "setuptools")
        return [_environment(f"paddle-{PADDLE}", "PADDLE_PYTHON", *packages)]
    if peer == "torchrec":
        return ["env", f"PYTHONPATH={_torchrec_path()}", sys.executable]
    return [sys.executable]
