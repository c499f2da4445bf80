"""Tells a file that is absent from one that couldn't be looked at.

From Python 3.14 on, `Path.exists` and its kin answer False for any error. These raise instead.
"""

import stat
from pathlib import Path


def _mode(path: Path) -> int:
    """0 if nothing has that path."""
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def exists(path: Path) -> bool:
    return _mode(path) != 0


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))
