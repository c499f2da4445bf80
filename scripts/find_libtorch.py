"""Find or install the libtorch that gradhive builds against, and tell Cargo where it is.

Prints its folder, or with --python the interpreter that goes with it.
Looks at $LIBTORCH, then this Python's torch, then gradhive's cache.
"""

import argparse
import ctypes.util
import fcntl
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CARGO_CONFIG = ROOT / ".cargo" / "config.toml"
MARK = "# Written by scripts/find_libtorch.py.\n"
CPU_GB, WHOLE_GB = 1.3, 5
VERSION_HEADERS = ("torch/headeronly/version.h", "torch/csrc/api/include/torch/version.h")


def wanted_version() -> str:
    manifest = (ROOT / "Cargo.toml").read_text()
    found = re.search(r'^\[workspace\.metadata\.libtorch\]\nversion = "(.+)"', manifest, re.M)
    if not found:
        sys.exit("error: Cargo.toml has no [workspace.metadata.libtorch] version")
    return found[1]


def version_at(libtorch: Path) -> str | None:
    if not (libtorch / "lib" / "libtorch_cpu.so").exists():
        return None
    for name in VERSION_HEADERS:
        header = libtorch / "include" / name
        text = header.read_text() if header.exists() else ""
        parts = re.findall(r"#define TORCH_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", text)
        if len(parts) == 3:
            return ".".join(parts)
    return None


def from_variable(path: Path, wanted: str) -> Path:
    found = version_at(path)
    if found != wanted:
        holds = f"holds libtorch {found}" if found else "holds no libtorch (lib/ and include/)"
        sys.exit(
            f"error: LIBTORCH={path} {holds}, but gradhive needs {wanted}.\n"
            f"Point LIBTORCH at libtorch {wanted}, or unset it to have one installed."
        )
    return path


def from_this_python(wanted: str) -> Path | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent
    found = version_at(path)
    if found == wanted:
        return path
    print(
        f"note: {sys.executable} has torch {found}, but gradhive needs {wanted}. "
        "It is left alone, and gradhive uses a copy of its own.",
        file=sys.stderr,
    )
    return None


def run_or_exit(*command: str | Path) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(
            f"error: `{' '.join(map(str, command))}` failed. On Debian and Ubuntu it needs "
            f"python3-venv. Or set LIBTORCH to a copy of libtorch {wanted_version()}."
        )


def install(venv: Path, wanted: str, *, only_cpu: bool) -> None:
    """With `only_cpu` Rust workers can run, but Python can't import torch."""
    # Not at the top, since the wheel's build reads this file from outside its folder.
    from check_machine import first_build_gb, free_gb

    needed_gb, build_gb = CPU_GB if only_cpu else WHOLE_GB, first_build_gb(venv.parent)
    if (free := free_gb(venv.parent)) < needed_gb + build_gb:
        too = f", and the build {build_gb} GB more on that disk" if build_gb else ""
        sys.exit(
            f"error: torch needs {needed_gb} GB in {venv.parent}{too}, which has {free:.1f} GB "
            "free; make room, or point XDG_CACHE_HOME at another disk"
        )
    print(f"Installing torch {wanted} into {venv} (about {needed_gb} GB, once)", file=sys.stderr)
    run_or_exit(sys.executable, "-m", "venv", venv)
    pip: list[str | Path] = [venv / "bin" / "pip", "install", "--quiet", "--no-cache-dir"]
    if not only_cpu:
        return run_or_exit(*pip, f"torch=={wanted}", "numpy")
    run_or_exit(*pip, "--no-deps", f"torch=={wanted}")
    # Even its CPU half is linked to two small CUDA libraries, if it was built for CUDA.
    metadata = next(venv.glob("lib/python*/site-packages/torch-*.dist-info/METADATA")).read_text()
    if toolkit := re.search(r"^Requires-Dist: cuda-toolkit\[.*\](==[\d.]+)", metadata, re.M):
        run_or_exit(*pip, "--no-warn-conflicts", f"cuda-toolkit[cudart,cupti]{toolkit[1]}")


def from_cache(wanted: str, *, only_cpu: bool) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradhive"
    cache.mkdir(parents=True, exist_ok=True)
    venv = cache / f"torch-{wanted}"
    # One is written last, so that an interrupted install is finished rather than used.
    whole = venv / "complete"
    enough = venv / "complete-for-cpu" if only_cpu else whole
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (whole.exists() or enough.exists()):
            install(venv, wanted, only_cpu=only_cpu)
            enough.touch()
    return next(venv.glob("lib/python*/site-packages/torch"))


def python_with_torch(libtorch: Path) -> Path:
    """The interpreter that the tests compare against."""
    for parent in libtorch.parents:
        if (parent / "pyvenv.cfg").exists():
            return parent / "bin" / "python"
    return Path(sys.executable)


def tell_cargo(libtorch: Path) -> None:
    variables = {
        "LIBTORCH": libtorch,
        "GRADHIVE_TORCH_PYTHON": python_with_torch(libtorch),
        # The extension uses Python's stable ABI, so no interpreter need cause a rebuild.
        "PYO3_NO_PYTHON": 1,
    }
    lines = [f"{k} = {json.dumps(str(v), ensure_ascii=False)}\n" for k, v in variables.items()]
    text = MARK + "[env]\n" + "".join(lines)
    old = CARGO_CONFIG.read_text() if CARGO_CONFIG.exists() else MARK
    if not old.startswith(MARK):
        sys.exit(f"error: {CARGO_CONFIG} is yours, and the build needs to write it; move it away")
    if old != text:
        CARGO_CONFIG.parent.mkdir(exist_ok=True)
        CARGO_CONFIG.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", action="store_true", help="print the Python that has torch")
    parser.add_argument(
        "--to-run-here", action="store_true", help="leave out CUDA if there is no driver for it"
    )
    args = parser.parse_args()
    only_cpu = args.to_run_here and not ctypes.util.find_library("cuda")
    wanted = wanted_version()
    if os.environ.get("LIBTORCH"):
        libtorch = from_variable(Path(os.environ["LIBTORCH"]), wanted)
    else:
        libtorch = from_this_python(wanted) or from_cache(wanted, only_cpu=only_cpu)
    libtorch = libtorch.resolve()
    tell_cargo(libtorch)
    print(python_with_torch(libtorch) if args.python else libtorch)


if __name__ == "__main__":
    main()
