"""Machines for a test: namespaces with their own names and addresses, and no way out.

They see this machine's files, as the nodes of a cluster see a shared disk.
"""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from conftest import run

ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}
HOLD = """
hostname "$1"
mount --bind "$2" /etc/hosts
mount --bind /dev/null /etc/resolv.conf
ip link set lo up
echo ready
exec cat
"""


class Machine:
    def __init__(self, name, pid):
        self.name, self.address, self.pid = name, ADDRESSES.get(name), pid

    def carry(self, *command):
        """The command line that runs `command` on this machine."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, f"--wd={Path.cwd()}", *map(str, command)]

    def run(self, *command, **options):
        return run(*self.carry(*command), **options)

    def start(self, *command, **options):
        return subprocess.Popen(self.carry(*command), **options)


@contextlib.contextmanager
def machine(name):
    """One that has only loopback."""
    if os.geteuid():
        assert not os.environ.get("GRADHIVE_REQUIRE_DATA"), "this test needs root"
        pytest.skip("this test needs root")
    hold = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", HOLD, "sh", name]
    lines = ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in ADDRESSES.items())]
    with tempfile.NamedTemporaryFile("w") as hosts:
        print(*lines, sep="\n", file=hosts, flush=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*hold, hosts.name], **pipes) as holder:
            assert holder.stdout.readline(), f"can't make {name}"
            yield Machine(name, holder.pid)


@contextlib.contextmanager
def two_machines():
    with machine("node1") as first, machine("node2") as second:
        first.run(*f"ip link add eth0 type veth peer name eth0 netns {second.pid}".split())
        for own, other in (first, second), (second, first):
            own.run(*f"ip address add {own.address}/24 dev eth0".split())
            own.run(*"ip link set eth0 up".split())
            # For `--interface auto`. It leads only to the other machine.
            own.run(*f"ip route add default via {other.address}".split())
        yield first, second
