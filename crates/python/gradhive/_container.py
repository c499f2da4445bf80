"""What a container of `gradhive.yarn.application` runs.

The containers meet through these keys of skein's store:

- `secrets`: the token and the certificates, from whichever container comes first.
- `ranks/ROLE/N`: owned by the container that has that rank, so skein frees it when that one ends.
- `running`: owned by the master's container, once any summary of an earlier run is out of the way.
- `succeeded`: tells the containers that are left to end.
- `tensorboard`: its URL.
"""

import importlib.util
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

import skein

from . import _slot
from ._native import Error

# skein's web page shows every value that is valid UTF-8, and this byte never is.
_HIDDEN = b"\xff"


def main(service: str, order_json: str) -> int:
    order = json.loads(order_json)
    plan, app = _slot.Plan(**order["plan"]), skein.ApplicationClient.from_current()
    if service == "evaluator":
        return _evaluate(app, plan, order["evaluator"])
    if "succeeded" in app.kv:
        return 0
    if service == "tensorboard":
        return _serve_tensorboard(app, plan.keys["tensorboard_dir"])
    return _train(app, plan, service, order["counts"])


def _train(
    app: skein.ApplicationClient, plan: _slot.Plan, role: str, counts: Mapping[str, int]
) -> int:
    if (rank := _claim_rank(app, role, counts[role])) is None:
        print(f"warning: each {role} has a container, so this one is not needed", file=sys.stderr)
        return 0
    is_master, is_announced = role == "master", False

    def announce(line: str) -> None:
        nonlocal is_announced
        # The slot says what it runs before its master has opened the folder.
        if is_master and not is_announced and "this slot runs" not in line:
            app.kv.put("running", b"", owner=skein.properties.container_id)
            is_announced = True

    token, certificates = _shared_secrets(app, plan)
    roles = ",".join(f"{name}={count}" for name, count in counts.items() if name != "worker")
    seat = [f"--roles={roles}", f"--role={role}", f"--rank={rank}"]
    host = os.environ["NM_HOST"]
    with plan.joined(seat, host, certificates, ".", {"GRADHIVE_TOKEN": token}) as slot:
        _end_with_the_job(app, slot)
        status, why = _slot.relay(slot, announce)

    if is_master and status == _slot.SUCCEEDED:
        keys = [skein.kv.put(key, b"", owner=None) for key in ("running", "succeeded")]
        app.kv.transaction(on_success=keys)
    elif status == _slot.REFUSED or (is_master and status in (_slot.FAILED, _slot.STOPPED)):
        # A new container would fail in the same way, or undo the stop.
        app.shutdown("KILLED" if status == _slot.STOPPED else "FAILED", why)
    return _exit_status(app, status)


def _claim_rank(app: skein.ApplicationClient, role: str, count: int) -> int | None:
    """The lowest vacant one. A container's own number won't do: a restarted one gets a new one."""
    container = skein.properties.container_id
    for rank in range(count):
        key = f"ranks/{role}/{rank}"
        claim = skein.kv.put(key, container.encode(), owner=container)
        if app.kv.transaction(conditions=[skein.kv.missing(key)], on_success=[claim]).succeeded:
            return rank
    return None


def _shared_secrets(app: skein.ApplicationClient, plan: _slot.Plan) -> tuple[str, dict[str, str]]:
    if (stored := app.kv.get("secrets")) is None:
        mine = [os.environ.get("GRADHIVE_TOKEN") or secrets.token_hex(16), plan.certificates()]
        stored = app.kv.setdefault("secrets", _HIDDEN + json.dumps(mine).encode())
    token, certificates = json.loads(stored.removeprefix(_HIDDEN))
    return token, certificates


def _evaluate(app: skein.ApplicationClient, plan: _slot.Plan, flags: Sequence[str]) -> int:
    app.kv.wait("running")
    with _slot.start(["evaluate", f"--follow={plan.job_dir}", *flags], {}) as follower:
        signal.signal(signal.SIGTERM, lambda *_: follower.terminate())
        status, _ = _slot.relay(follower)
    return status if status >= 0 else 128 - status


def _serve_tensorboard(app: skein.ApplicationClient, folder: str) -> int:
    if not importlib.util.find_spec("tensorboard"):
        raise Error("the containers' Python has no TensorBoard; `pip install tensorboard` there")
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={folder}", "--load_fast=false"]
    command += [f"--host={os.environ['NM_HOST']}", "--port=0"]

    def publish(line: str) -> None:
        if found := re.match(r"TensorBoard \S+ at (http://\S+)", line):
            # The page of a container that has died.
            if "tensorboard" in app.ui.get_pages():
                app.ui.remove_page("tensorboard")
            app.ui.add_page("tensorboard", found[1], link_name="TensorBoard")
            app.kv.put("tensorboard", found[1].encode(), owner=skein.properties.container_id)

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            _end_with_the_job(app, server)
            status, _ = _slot.relay(server, publish)
        finally:
            server.terminate()
    # It exits 0 on SIGTERM, and skein would not replace it.
    return _exit_status(app, status or _slot.FAILED)


def _end_with_the_job(app: skein.ApplicationClient, process: "subprocess.Popen[str]") -> None:
    """End `process` on SIGTERM, once the job has succeeded, or if the application is gone."""

    def watch() -> None:
        with suppress(skein.SkeinError):
            app.kv.wait("succeeded")
        process.terminate()

    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    threading.Thread(target=watch, daemon=True).start()


def _exit_status(app: skein.ApplicationClient, status: int) -> int:
    """skein replaces a container that gives anything but 0."""
    with suppress(skein.SkeinError):
        if "succeeded" in app.kv:
            return 0
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (Error, skein.SkeinError) as error:
        sys.exit(f"error: {error}")
