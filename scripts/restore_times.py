"""Gives a checkout's files the modification times that let Cargo rebuild just what has changed.

Usage: restore_times.py before|after TARGET_FOLDER

Cargo goes by those times, which say nothing when clones share a target folder.
"""

import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path


def read_times(record: Path, target: Path) -> dict[str, int]:
    """What the last run noted, unless something else has built since."""
    if not record.exists():
        return {}
    built = (path.stat().st_mtime_ns for path in target.glob("*/.fingerprint/*/*"))
    return (
        {} if max(built, default=0) > record.stat().st_mtime_ns else json.loads(record.read_text())
    )


def restore(record: Path, target: Path) -> None:
    known, times, now = read_times(record, target), {}, time.time_ns()
    for name in subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0"):
        path = Path(name).absolute()
        if path.is_file():
            # With the whole path, since tests are compiled with the checkout's.
            key = f"{path} {hashlib.sha256(path.read_bytes()).hexdigest()}"
            times[key] = known.get(key, now)
            os.utime(path, ns=(now, times[key]))
    target.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(times))


def main() -> None:
    when, target = sys.argv[1], Path(sys.argv[2])
    record = target / "source-times.json"
    if when == "before":
        restore(record, target)
    else:
        record.touch()


if __name__ == "__main__":
    main()
