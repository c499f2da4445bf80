from pathlib import Path

from gradhive.testing import Cluster

JOB = [Path(__file__).parent / "job.toml"]


def test_the_loss_of_a_server_and_a_worker_changes_nothing():
    with Cluster(JOB, workers=2, servers=2) as cluster:
        calm = cluster.wait()
    assert calm.exit_code == 0, calm.cause

    with Cluster(JOB, workers=2, servers=2) as cluster:
        cluster.wait_for_version(20)
        cluster.restart("ps-1")
        cluster.restart("worker-0")
        rough = cluster.wait()
    assert rough.recoveries
    assert rough.export == calm.export
