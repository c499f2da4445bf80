"""Name what would stop a build before it starts, and say how long a first one takes."""

import math
import os
import platform
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD_GB = 4
CORE_MINUTES = 30
# However many cores there are, the longest chain of crates takes about this long.
LEAST_MINUTES = 5


def missing_programs() -> list[str]:
    compilers = "install one, as with `apt install build-essential`"
    needed = [
        ("cargo", "Rust", "install it with rustup"),
        (os.environ.get("CC") or "cc", "a C compiler", compilers),
        (os.environ.get("CXX") or "c++", "a C++ compiler", compilers),
    ]
    return [
        f"it needs {what}, and `{command}` is not on PATH; {remedy}"
        for command, what, remedy in needed
        # CC and CXX may have arguments.
        if not shutil.which(command.split()[0])
    ]


def wrong_platform() -> list[str]:
    system, cpu = platform.system(), platform.machine()
    if system == "Linux" and cpu in ("x86_64", "aarch64"):
        return []
    return [f"it needs 64-bit Linux, and this is {system} on {cpu}; use a Linux container"]


def free_gb(folder: Path) -> float:
    """On the disk where `folder` is, or would be made."""
    there = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(there).free / 1e9


def main() -> None:
    target = (ROOT / os.environ.get("CARGO_TARGET_DIR", "target")).resolve()
    is_first = not (target / "release" / "gradhive").exists()
    problems = wrong_platform() or missing_programs()
    if is_first and (free := free_gb(target)) < BUILD_GB:
        problems.append(
            f"it needs {BUILD_GB} GB in {target}, which has {free:.1f} GB free; "
            "make room, or point CARGO_TARGET_DIR at another disk"
        )
    if problems:
        sys.exit("\n".join(f"error: can't build gradhive: {problem}" for problem in problems))
    if is_first:
        cores = len(os.sched_getaffinity(0))
        minutes = max(LEAST_MINUTES, math.ceil(CORE_MINUTES / cores))
        print(f"The first build takes about {minutes} minutes on this machine", file=sys.stderr)


if __name__ == "__main__":
    main()
