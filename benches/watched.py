"""What it costs ctr to be watched by TensorBoard, Prometheus and a page, with JSON logs.

Two runs differ by far more than that, so it is measured within one: first as CPU time, and then as
speed, in pairs of short turns with the watchers running and frozen.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable
from contextlib import ExitStack
from math import sqrt
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from runs import HERE, family

SETTLE_S, CPU_S, TURN_S = 20.0, 60.0, 1.0
# Asks as the page's script does.
PAGE = "import sys, urllib.request as r\nwhile True: r.urlopen(sys.argv[1]).read()"


def cpu_s(pids: Iterable[int]) -> float:
    stats = (Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split() for pid in pids)
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def steps(server: dict[str, Any]) -> int:
    with urllib.request.urlopen(f"http://127.0.0.1:{server['metrics_port']}/metrics") as answer:
        return int(re.findall(r"^gradhive_ps_steps (\d+)", answer.read().decode(), re.M)[0])


def speed(server: dict[str, Any]) -> float:
    before, start = steps(server), time.monotonic()
    time.sleep(TURN_S)
    return (steps(server) - before) / (time.monotonic() - start)


def measure(programs: Path, data: Path, pairs: int, folder: Path, stack: ExitStack) -> None:
    def start(*command: str | Path, log: str) -> int:
        output = stack.enter_context((folder / log).open("w"))
        process = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
        stack.callback(process.terminate)
        return process.pid

    gradhive, job = programs / "gradhive", folder / "job"
    flags = "--use-async --num-epochs=1000 --tensorboard --metrics-port=0 --log-format=json"
    train = [HERE / "ctr.toml", f"--training-data={data}", f"--job-dir={job}", *flags.split()]
    command = start(gradhive, "train", *map(str, train), log="train.log")
    time.sleep(SETTLE_S)
    said = (folder / "train.log").read_text()
    if "warning" in said or "error" in said:
        sys.exit(said)
    status = subprocess.run([gradhive, "status", job, "--json"], capture_output=True, check=True)
    processes = json.loads(status.stdout)["processes"]
    master, server = processes[:2]

    discovery = [{"url": f"http://127.0.0.1:{master['metrics_port']}/targets"}]
    scrape = {"job_name": "gradhive", "scrape_interval": "1s", "http_sd_configs": discovery}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    own = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/db"]
    page = re.findall(r'live page: ([^"]+)', said)[0].replace("/?", "/state?wait&")
    roles = {process["pid"] for process in processes}
    watchers = {
        "TensorBoard": [pid for pid in family(command) if pid not in {command, *roles}],
        "Prometheus": [start("prometheus", *own, "--web.listen-address=127.0.0.1:0", log="p.log")],
        "The page's requests": [start(sys.executable, "-c", PAGE, page, log="page.log")],
    }
    time.sleep(SETTLE_S)

    groups = watchers | {"The master, for all that it does": [master["pid"]]}
    everyone = {command, *roles, *(pid for pids in watchers.values() for pid in pids)}
    before, all_before = {name: cpu_s(pids) for name, pids in groups.items()}, cpu_s(everyone)
    time.sleep(CPU_S)
    total = cpu_s(everyone) - all_before
    for name, pids in groups.items():
        print(f"{name}: {(cpu_s(pids) - before[name]) / total:.2%} of the CPU time", flush=True)

    def turn(sign: signal.Signals) -> None:
        for pid in (pid for pids in watchers.values() for pid in pids):
            os.kill(pid, sign)

    stack.callback(turn, signal.SIGCONT)
    speeds: dict[signal.Signals, list[float]] = {signal.SIGSTOP: [], signal.SIGCONT: []}
    order = random.Random(0)
    for _ in range(pairs):
        for sign in order.sample(list(speeds), 2):
            turn(sign)
            speeds[sign].append(speed(server))
    alone, watched = speeds.values()
    losses = [(a - w) / mean(alone) for a, w in zip(alone, watched, strict=True)]
    margin = 1.96 * stdev(losses) / sqrt(pairs)
    print(f"Speed lost, over {pairs} pairs: {mean(losses):.1%} ± {margin:.1%} (95%)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of the built programs")
    parser.add_argument("data", type=Path, help="ctr's training data")
    parser.add_argument("--pairs", type=int, default=250)
    args = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        measure(args.programs, args.data, args.pairs, Path(folder), stack)


if __name__ == "__main__":
    main()
