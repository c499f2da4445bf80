"""The two kinds of process that `gradhive.ray` starts: a node, and the driver."""

import json
import os
import pickle
import select
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import ray
import ray.cloudpickle
from ray._private.node import Node
from ray._private.parameter import RayParams

POLL_S = 0.2


def socket_names(folder: str) -> dict[str, Any]:
    """Left to Ray, nodes that start together on one machine would pick the same names."""
    return {f"{owner}_socket_name": f"{folder}/{owner}" for owner in ("raylet", "plasma_store")}


def keep_node(options: dict[str, Any], sockets: str) -> None:
    """Not by `ray start`, which takes fixed ports and leaves its address for later `ray.init`s."""
    messages = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # Even with the dashboard and usage statistics off, that server asks the clouds' metadata
    # addresses, and sends a report. If Ray renames the method, this fails before anything starts.
    patch.object(Node, "start_api_server").start()
    try:
        params = RayParams(
            **options, **socket_names(sockets), include_dashboard=False, no_monitor=True
        )
        # With `spawn_reaper`, the kernel kills the node's processes if this one is killed.
        node = Node(params, head=options["gcs_address"] is None, spawn_reaper=True)
    except Exception as error:
        print(json.dumps({"failure": str(error) or repr(error)}), file=messages)
        return
    print(json.dumps({"address": node.gcs_address}), file=messages)
    while not select.select([sys.stdin], [], [], POLL_S)[0]:
        if dead := [name for name, process in node.dead_processes()]:
            failure = f"its {' and '.join(dead)} ended; see {node.get_logs_dir_path()}"
            print(json.dumps({"failure": failure}), file=messages)
            return


def end_with_parent() -> NoReturn:
    os.read(0, 1)
    os._exit(1)


def drive(folder: Path) -> None:
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        ray.init()
        driver = pickle.loads((folder / "driver").read_bytes())
        outcome = ray.cloudpickle.dumps((driver(), None))
    except Exception:
        outcome = pickle.dumps((None, traceback.format_exc()))
    (folder / "outcome").write_bytes(outcome)


if __name__ == "__main__":
    kind, argument = sys.argv[1:]
    if kind == "node":
        # A socket's path must be short, which a scheduler's TMPDIR seldom is.
        with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as sockets:
            keep_node(json.loads(argument), sockets)
    else:
        drive(Path(argument))
