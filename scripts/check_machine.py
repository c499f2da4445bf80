"""Name what would stop a build before it starts, and say how long a first one takes."""

import argparse
import math
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = (ROOT / os.environ.get("CARGO_TARGET_DIR", "target")).resolve()
OLDEST_PYTHON = (3, 10)
BUILD_GB = 4
CORE_MINUTES, DEMO_CORE_MINUTES = 26, 16
# However many cores there are, the longest chain of crates takes about this long.
LEAST_MINUTES = 5


def missing_programs() -> list[str]:
    compilers = "install one, as with `apt install build-essential`"
    needed = [
        ("cargo", "Rust", "install it with rustup"),
        (os.environ.get("CC") or "cc", "a C compiler", compilers),
        (os.environ.get("CXX") or "c++", "a C++ compiler", compilers),
        # The Kafka client is built with OpenSSL, whose build needs these two.
        ("make", "GNU make", compilers),
        ("perl", "Perl", "install your system's perl package"),
    ]
    return [
        f"it needs {what}, and `{command}` is not on PATH; {remedy}"
        for command, what, remedy in needed
        # CC and CXX may have arguments.
        if not shutil.which(command.split()[0])
    ]


def old_programs() -> list[str]:
    if sys.version_info[:2] < OLDEST_PYTHON:
        return [
            f"it needs Python {'.'.join(map(str, OLDEST_PYTHON))} or later, and this is "
            f"{platform.python_version()}; name a newer one, as in `make PYTHON=python3.12`"
        ]
    oldest = re.findall(r'rust-version = "1\.(\d+)', (ROOT / "Cargo.toml").read_text())[0]
    said = subprocess.run(["cargo", "--version"], cwd=ROOT, capture_output=True, text=True).stdout
    return [
        f"it needs Rust 1.{oldest} or later, and this is 1.{found}; install a newer one with rustup"
        for found in re.findall(r"^cargo 1\.(\d+)", said)
        if int(found) < int(oldest)
    ]


def wrong_platform() -> list[str]:
    system, cpu = platform.system(), platform.machine()
    if system == "Linux" and cpu in ("x86_64", "aarch64"):
        return []
    return [f"it needs 64-bit Linux, and this is {system} on {cpu}; use a Linux container"]


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def free_gb(folder: Path) -> float:
    """On the disk where `folder` is, or would be made."""
    return shutil.disk_usage(nearest_existing(folder)).free / 1e9


def first_build_gb(folder: Path) -> int:
    """What a first build has yet to take of the disk where `folder` is."""
    is_same_disk = nearest_existing(TARGET).stat().st_dev == folder.stat().st_dev
    return BUILD_GB if is_same_disk and not (TARGET / "release" / "gradhive").exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", action="store_true", help="for the quick build of `make demo`")
    is_demo = parser.parse_args().demo
    is_first = not (TARGET / ("demo/release" if is_demo else "release") / "gradhive").exists()
    problems = wrong_platform() or missing_programs() or old_programs()
    if is_first and (free := free_gb(TARGET)) < BUILD_GB:
        problems.append(
            f"it needs {BUILD_GB} GB in {TARGET}, which has {free:.1f} GB free; "
            "make room, or point CARGO_TARGET_DIR at another disk"
        )
    if problems:
        sys.exit("\n".join(f"error: can't build gradhive: {problem}" for problem in problems))
    if is_first:
        cores = len(os.sched_getaffinity(0))
        work = DEMO_CORE_MINUTES if is_demo else CORE_MINUTES
        minutes = max(LEAST_MINUTES, math.ceil(work / cores))
        print(f"The first build takes about {minutes} minutes on this machine", file=sys.stderr)


if __name__ == "__main__":
    main()
