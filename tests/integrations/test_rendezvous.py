"""`gradhive.rendezvous`."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import run

import gradhive
from gradhive import rendezvous

START = "import os, time, gradhive.rendezvous as r\nm = r.current()\n"


def under_run(script, *flags, code=0):
    python = [sys.executable, "-c", START + script]
    return run("gradhive", "run", "--job-dir=job", *flags, "--", *python, code=code)


def test_copies_gather_pass_values_and_listen_on_their_ports():
    script = """
import socket
server = socket.socket()
server.bind((m.me.host, m.me.port))
server.listen()
assert m.all_gather(m.me.role, everyone=True) == ["chief", "worker", "worker", "ps"]
for other in m.members:
    socket.create_connection((other.host, other.port))
if m.me.rank is None:
    m.put("table", {"addr": m.me.addr})
else:
    assert m.wait("table") == {"addr": m.cluster["ps"][0]}
    for step in range(20):
        values = m.all_gather(bytes([step, m.me.rank]))
        assert values == [bytes([step, rank]) for rank in range(m.world_size)]
m.barrier("end", everyone=True)
print("done")
"""
    flags = ["--num-workers=2", "--roles=chief=1,ps=1", "--helper-linger=1h"]
    assert under_run(script, *flags).stdout.count("done") == 4


def test_a_forked_process_is_told_to_make_its_own_link():
    script = """
import gradhive
m.put("key", 1)
if os.fork() == 0:
    try:
        m.wait("key")
    except gradhive.Error as error:
        print(error)
    m = r.current()
    print("found", m.wait("key"))
    os._exit(0)
os.wait()
m.barrier()
"""
    said = under_run(script, "--num-workers=1").stdout
    assert "call `current()` again" in said and "found 1" in said


def test_no_attempt_sees_the_last_ones_values():
    script = """
try:
    print("saw", m.wait("key", timeout=0))
except r.Error as error:
    print(error)
m.put("key", 1)
exit(1 - m.attempt)
"""
    for _ in range(2):
        output = under_run(script, "--num-workers=1", "--max-restarts=1").stdout
        assert output == "[worker 0] no copy put `key` in 0s\n" * 2


@pytest.mark.parametrize(
    ("instead", "timeout", "cause"),
    [
        ("os.kill(os.getpid(), 9)", 900, "worker 1 was killed by SIGKILL"),
        ("exit()", 900, "worker 1 ended without coming to the barrier `b`"),
        ("time.sleep(900)", 0.1, "worker 1 didn't come to the barrier `b`"),
    ],
)
def test_a_rank_that_misses_a_barrier_is_named(instead, timeout, cause):
    script = f"m.barrier()\nif m.me.rank == 1: {instead}\nm.barrier('b', timeout={timeout})"
    assert f"error: {cause}" in under_run(script, "--num-workers=2", code=1).stderr


def test_programs_meet_by_themselves_and_one_exception_fails_all():
    def copy(rank, fails):
        with rendezvous.join(3, job_dir="job", rank=rank) as meeting:
            ranks = meeting.all_gather(rank)
            if rank == fails:
                raise KeyError("mine")
            meeting.barrier()
        return ranks

    with ThreadPoolExecutor(3) as pool:
        errors = [one.exception() for one in [pool.submit(copy, rank, 1) for rank in range(3)]]
        assert [type(error) for error in errors] == [gradhive.Error, KeyError, gradhive.Error]
        assert all("worker 1 raised KeyError('mine')" in str(error) for error in errors[::2])
        assert list(pool.map(copy, range(3), [None] * 3)) == [[0, 1, 2]] * 3
    assert json.loads(Path("job/summary.json").read_text())["status"] == "succeeded"


def test_ctrl_c_ends_a_wait():
    script = "import gradhive.rendezvous as r\nm = r.join(1, job_dir='job')\nprint()\nm.wait('x')"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    allow = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with subprocess.Popen([sys.executable, "-uc", allow + script], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]


def test_mistakes_are_named():
    with pytest.raises(gradhive.Error, match="gradhive run"):
        rendezvous.current()
    with pytest.raises(gradhive.Error, match="rank"):
        rendezvous.join(2, job_dir="job", rank=-1)
    with pytest.raises(gradhive.Error, match="rank 1 never arrived"):
        rendezvous.join(2, job_dir="job", rank=0, connect_timeout=1)
    with rendezvous.join(1, job_dir="job") as meeting:
        with pytest.raises(gradhive.Error, match="what JSON can hold"):
            meeting.put("key", {1, 2})
        with pytest.raises(gradhive.Error, match="no timeout"):
            meeting.barrier(timeout=-1)
        with pytest.raises(gradhive.Error, match="past 128 MiB"):
            meeting.put("key", bytes(128 << 20))
