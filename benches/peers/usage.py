"""What a process uses, from /proc."""

import os
from pathlib import Path


def pss_mb(pid: int) -> float:
    """Its memory, with each shared page divided among those that share it. 0 once it has ended."""
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return int(rollup.split("Pss:")[1].split()[0]) * 1024 / 1e6
    except (OSError, IndexError):
        return 0.0


def cpu_s(pid: int) -> float:
    stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")
