"""`gradhive join` under a real Slurm of two nodes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, exported, processes, run, wait_until
from machines import two_machines

CENSUS = ROOT / "examples/census.toml"
OVER_THE_NETWORK = ["--job-dir=job", "--interface=auto", "--allow-plaintext"]
# Slurm takes the nodes' cores and GPUs on trust. Any device file will do for a GPU.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node[1-2] CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def login(tmp_path_factory, monkeypatch):
    """The node from which a user submits jobs, once both nodes are ready."""
    if not shutil.which("slurmd"):
        assert not os.environ.get("GRADHIVE_REQUIRE_DATA"), "Slurm is missing"
        pytest.skip("Slurm is missing")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with two_machines() as nodes:
        daemons = [nodes[0].start("slurmctld", "-D")]
        daemons += [node.start("slurmd", "-D") for node in nodes]

        def are_idle():
            assert all(daemon.poll() is None for daemon in daemons), "a daemon has ended"
            look = nodes[0].carry("sinfo", "--noheader", "--format=%D %T")
            return subprocess.run(look, capture_output=True, text=True).stdout == "2 idle\n"

        try:
            wait_until(are_idle)
            yield nodes[0]
            # A step's keeper would wait for ever to report to daemons that have gone.
            wait_until(lambda: not nodes[0].run("squeue", "--noheader").stdout)
        finally:
            for daemon in daemons:
                daemon.kill()
                daemon.wait()


def printed(output):
    """What each copy printed, by its name."""
    return dict(re.findall(r"^\[(\w+ \d)\] (.*)$", output, re.MULTILINE))


def ours(word="gradhive"):
    return [pid for pid, line in processes() if word in Path(line.split()[0]).name]


def test_a_ddp_script_trains_on_two_nodes(login):
    script = [sys.executable, ROOT / "examples/run/ddp.py"]
    output = login.run("srun", "-N2", "gradhive", "join", *OVER_THE_NETWORK, "--", *script).stdout
    biases = [float(line.split()[-1]) for line in printed(output).values()]
    # Alone, they would end at 0 and at 1.
    assert biases[0] == biases[1] and abs(biases[0] - 0.5) < 0.2


def test_copies_get_their_count_ranks_cores_and_gpus_from_slurm(login):
    def seen(for_srun, for_join, variables):
        join = ["gradhive", "join", *OVER_THE_NETWORK, *for_join.split()]
        echo = ["sh", "-c", f"echo {variables}"]
        return printed(login.run("srun", "-N2", *for_srun.split(), *join, "--", *echo).stdout)

    # Left to itself, `join` would give a node's copies neighbouring ranks.
    names = "$SLURM_PROCID $RANK/$WORLD_SIZE $LOCAL_RANK $GROUP_RANK"
    assert seen("-n4 --distribution=cyclic", "--roles=ps=1 --helper-linger=1h", names) == {
        "worker 0": "0 0/3 0 0",
        "worker 1": "1 1/3 0 1",
        "worker 2": "2 2/3 1 0",
        "ps 0": "3 /",
    }
    names = "$LOCAL_RANK $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"
    by_node = seen("--gpus-per-node=2 --cpus-per-task=6", "--procs-per-host=2", names)
    assert by_node == {f"worker {rank}": f"{rank % 2} 0,1 3" for rank in range(4)}
    # A script that picks its GPU by LOCAL_RANK must find the only one that it sees.
    by_task = seen("-n4 --ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=4", "", names)
    assert by_task == {f"worker {rank}": f"0 {rank % 2} 4" for rank in range(4)}


def test_what_cannot_work_is_refused_with_its_remedy(login):
    def refusal(*line):
        done = login.run(*line, "--", "true", code=2)
        return done.stderr + done.stdout

    join = ["gradhive", "join", "--job-dir=job"]
    assert "on 2 nodes, so they can't meet on loopback" in refusal("srun", "-N2", *join)
    assert "raise --ntasks" in refusal("srun", "-n2", *join, "--roles=ps=2")
    Path("batch").write_text('#!/bin/sh\nexec "$@"\n')
    refusal("sbatch", "--wait", "-n2", "--output=said", "batch", *join)
    assert "start this with srun" in Path("said").read_text()


def test_the_example_survives_a_requeue_with_the_same_bytes(login):
    job = [CENSUS, "--grads-to-wait=2", "--num-epochs=20"]
    submit = ["sbatch", "--parsable", "--output=said", ROOT / "examples/slurm/train.sbatch"]
    job_id = login.run(*submit, "job", *job).stdout.strip()

    def state():
        shown = login.run("scontrol", "show", "job", job_id).stdout
        return re.search(r"JobState=(\w+)", shown)[1]

    def has_checkpoint():
        assert state() in ("PENDING", "RUNNING"), Path("said").read_text()
        return len(list(Path("job").glob("checkpoints/*/*.json"))) > 1

    wait_until(has_checkpoint)
    # Frozen, so that the job can't end first. Slurm sends SIGCONT before its SIGTERM.
    [master] = ours("gradhive-master")
    os.kill(master, signal.SIGSTOP)
    login.run("scontrol", "requeue", job_id)
    wait_until(lambda: state() not in ("RUNNING", "COMPLETING", "PENDING"))

    said = Path("said").read_text()
    assert state() == "COMPLETED", said
    assert "no step is redone" in said and "silent" not in said, said
    assert json.loads(Path("job/summary.json").read_text())["records_trained"] == 20 * 32561
    assert not ours()
    run("gradhive", "train", *job, "--job-dir=local")
    assert exported("job") == exported("local")
