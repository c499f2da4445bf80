"""A network namespace in which all of a job's processes share one link, of a given rate or delay.

Run as a script, it is the process that holds the namespace, and that delays its packets.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple, NoReturn

import numpy as np

SAMPLE_INTERVAL_S = 0.05
# From linux/if_tun.h. With a virtio header and offloads, packets stay large and need no checksums.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR, TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x1000, 0x4000, 0x1, 0x2
# Sends what is meant for 127.0.0.1 into the tunnel, and delivers it when it comes back out.
THROUGH_TUNNEL = """
ip link set relay mtu 65000 txqueuelen 10000 up
for name in route_localnet accept_local; do echo 1 > /proc/sys/net/ipv4/conf/relay/$name; done
for name in all relay; do echo 0 > /proc/sys/net/ipv4/conf/$name/rp_filter; done
ip route add 127.0.0.1 dev relay src 127.0.0.1 table 100
ip rule add priority 1 iif lo lookup 100
ip rule add priority 2 lookup local
ip rule del priority 0
"""


class Shape(NamedTuple):
    """With neither, the link is plain loopback."""

    gbit_per_s: int | None = None
    # Even with 0, each packet goes through the relay.
    round_trip_ms: float | None = None


class Link:
    def __init__(self, holder: int) -> None:
        self.holder = holder
        self.samples: list[tuple[float, int]] = []

    def carry(self, command: Sequence[str]) -> list[str]:
        """The command that runs `command` on this link."""
        enter = ["nsenter", f"--target={self.holder}", "--user", "--net", "--preserve-credentials"]
        return [*enter, *command]

    def sample(self) -> None:
        devices = Path(f"/proc/{self.holder}/net/dev").read_text().splitlines()[2:]
        sent = sum(int(line.split(":")[1].split()[8]) for line in devices)
        self.samples.append((time.monotonic(), sent))

    def bytes_until(self, moment: float) -> float:
        """All that had been sent by then, with TCP's and IP's headers."""
        times, counts = zip(*self.samples)
        return float(np.interp(moment, times, counts))


@contextmanager
def open_link(shape: Shape) -> Iterator[Link]:
    command = ["unshare", "-rn", sys.executable, __file__, *map(str, shape)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout is None or not holder.stdout.readline():
            sys.exit(
                "error: can't make the link; it needs user namespaces, iproute2 and /dev/net/tun"
            )
        link, done = Link(holder.pid), threading.Event()

        def keep_sampling() -> None:
            while not done.wait(SAMPLE_INTERVAL_S):
                link.sample()

        sampler = threading.Thread(target=keep_sampling)
        sampler.start()
        try:
            yield link
        finally:
            done.set()
            sampler.join()


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


def open_tunnel() -> int:
    tunnel = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(
        tunnel, TUNSETIFF, struct.pack("16sH22x", b"relay", IFF_TUN | IFF_NO_PI | IFF_VNET_HDR)
    )
    fcntl.ioctl(tunnel, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    shell(THROUGH_TUNNEL)
    return tunnel


def oversleep_s(wanted_s: float) -> float:
    start = time.monotonic()
    select.select([], [], [], wanted_s)
    return time.monotonic() - start - wanted_s


def relay(tunnel: int, delay_s: float) -> NoReturn:
    """Gives each packet back after `delay_s`, as netem would if every kernel had it."""
    # A sleep always lasts a little too long, which would add to the delay.
    delay_s = max(0.0, delay_s - median(oversleep_s(delay_s) for _ in range(50)))
    waiting: deque[tuple[float, bytes]] = deque()
    while True:
        timeout = max(0.0, waiting[0][0] - time.monotonic()) if waiting else None
        ready = select.select([tunnel, sys.stdin], [], [], timeout)[0]
        if sys.stdin in ready:
            sys.exit()
        if ready:
            waiting.append((time.monotonic() + delay_s, os.read(tunnel, 1 << 17)))
        while waiting and waiting[0][0] <= time.monotonic():
            os.write(tunnel, waiting.popleft()[1])


def hold(gbit_per_s: str, round_trip_ms: str) -> None:
    """Lasts until its standard input is closed."""
    shell("ip link set lo up")
    tunnel = None if round_trip_ms == "None" else open_tunnel()
    if gbit_per_s != "None":
        device = "lo" if tunnel is None else "relay"
        bucket = f"rate {int(gbit_per_s)}gbit burst 512kb latency 50ms"
        shell(f"tc qdisc add dev {device} root tbf {bucket}")
    print("ready", flush=True)
    if tunnel is not None:
        relay(tunnel, float(round_trip_ms) / 2e3)
    sys.stdin.read()


if __name__ == "__main__":
    hold(*sys.argv[1:])
