"""`gradhive serve --follow`."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from serving import PREDICT, RECORD, children, clicks, serving, train, wait_until

import gradhive

RECORDS = [{**RECORD, "item": item} for item in range(5)]


def scores(model):
    return gradhive.load(model).predict(pd.DataFrame(RECORDS))["probability"].tolist()


@contextmanager
def steady_load(server, expected):
    """Checks that each request gets the `expected` scores of the version that it names."""
    stop = threading.Event()

    def send():
        connection, replies = server.connect(), []
        while not stop.wait(0.005):
            replies.append(server.ask(PREDICT, {"instances": RECORDS}, connection=connection))
        return replies

    with ThreadPoolExecutor(3) as threads:
        clients = [threads.submit(send) for _ in range(3)]
        try:
            yield
        finally:
            stop.set()
    for status, reply in (own for client in clients for own in client.result()):
        assert status == 200, reply
        found = [own["probability"] for own in reply["predictions"]]
        assert found == pytest.approx(expected[reply["model_version"]], abs=1e-6)


def serves(server, version):
    wait_until(lambda: server.predict(RECORD)["model_version"] == version)


def test_it_waits_for_a_job_and_then_keeps_up_with_it():
    with serving("job", "--follow", "--num-workers=2", waits=False) as server:
        server.awaits("waiting for a model")
        assert [server.ask(f"/v2/health/{own}")[0] for own in ("live", "ready")] == [200, 503]
        assert server.ask(PREDICT, {"instances": RECORDS})[0] == 503
        versions = []

        def wait_for_the_server(step, metrics):
            # The checkpoint of a step is taken after its callback.
            if versions:
                server.awaits(f"serving version {versions[-1]} ")
            versions.append(step)

        keys = dict(validation_data=pd.DataFrame(clicks(100, 1)), checkpoint_steps=12)
        train("job", "deepfm", num_epochs=4, export="last", callback=wait_for_the_server, **keys)
        server.awaits("serving version 48 .*job/model")
        found = [own["probability"] for own in server.predict(*RECORDS)["predictions"]]
        assert found == pytest.approx(scores("job"), abs=1e-6) and versions == [12, 24, 36, 48]


def test_an_unfinished_job_is_served_at_its_best_checkpoint():
    flipped = pd.DataFrame(clicks(200, 1)).assign(click=lambda own: 1 - own["click"])
    job = train(
        "job", "lr", num_epochs=4, validation_data=flipped, monitor="loss", checkpoint_steps=12
    )
    assert job.summary["exported_version"] < job.summary["model_version"]
    shutil.rmtree("job/model")
    Path("job/summary.json").unlink()
    with serving("job", "--follow") as server:
        assert server.predict(RECORD)["model_version"] == job.summary["exported_version"]


@pytest.mark.parametrize("model", ["deepfm", "served.Touchy"])
def test_no_request_fails_or_mixes_models_and_a_damaged_one_is_not_taken(model):
    expected = {}
    for epochs in (1, 2):
        train("job", model, num_epochs=epochs)
        shutil.copytree("job/model", f"v{12 * epochs}")
        expected[12 * epochs] = scores("job")
    assert expected[12] != pytest.approx(expected[24], abs=1e-3)
    other = train("other", "lr", num_epochs=3, sparse_features="item", features={})
    expected[36] = scores(other.job_dir)

    def overwrite(source):
        """In place and file by file, which is the worst way."""
        shutil.copytree(source, "job/model", dirs_exist_ok=True)

    overwrite("v12")
    with serving("job", "--follow", "--num-workers=2") as server, steady_load(server, expected):
        shutil.copytree("v24", "damaged")
        table = next(Path("damaged").glob("table-*"))
        table.write_bytes(table.read_bytes()[:-1] + b"\x01")
        overwrite("damaged")
        server.awaits("still serving version 12: .* is damaged")
        assert server.predict(RECORD)["model_version"] == 12
        assert server.metric("refused_models_total") > 0
        workers = wait_until(lambda: len(own := children(server.process.pid)) == 2 and own)
        overwrite("v24")
        serves(server, 24)
        assert sorted(children(server.process.pid)) == sorted(workers)
        overwrite("v12")
        serves(server, 12)
        overwrite("other/model")
        serves(server, 36)
        wait_until(lambda: not set(children(server.process.pid)) & set(workers))


def test_a_link_moves_it_between_models_of_equal_steps_and_one_to_nowhere_is_reported():
    def point_at(target):
        Path("next").symlink_to(target)
        Path("next").replace("live")

    train("a", "lr", seed=1)
    train("b", "deepfm", seed=2)
    point_at("a")
    with serving("live", "--follow", "--num-workers=1") as server:
        first = server.predict(RECORD)
        point_at("nowhere")
        server.awaits("still serving version 12: .*live has no export")
        point_at("b")
        wait_until(lambda: server.predict(RECORD)["model_digest"] != first["model_digest"])
        second = server.predict(*RECORDS)
        assert second["model_version"] == first["model_version"]
        assert [own["probability"] for own in second["predictions"]] == pytest.approx(scores("b"))
        assert server.metric(f'model_info{{digest="{second["model_digest"]}"}}') == 1
        point_at("a")
        wait_until(lambda: server.predict(RECORD) == first)
