"""`gradhive serve` with bad requests, a bad model, too many requests, and signals."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import ZOO, run
from serving import INFER, PREDICT, RECORD, children, is_alive, serving, train, wait_until

RAISES, ABORTS, WAITS, IS_NAN = ({**RECORD, "x": x} for x in range(1001, 1005))
OWN = f"--model-zoo={ZOO}"
TENSORS = [
    dict(name="user", datatype="BYTES", shape=[1], data=["u1"]),
    dict(name="seen", datatype="INT64", shape=[1, 2], data=[[3, 4]]),
    dict(name="item", datatype="INT64", shape=[2], data=[5, 6]),
    dict(name="x", datatype="FP32", shape=[2], data=[0.5, 0.25]),
]


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    return train(tmp_path_factory.mktemp("job"), "deepfm").job_dir


@pytest.fixture(scope="module")
def touchy(tmp_path_factory):
    return train(tmp_path_factory.mktemp("job")).job_dir


def with_x(**changes):
    return {"inputs": [*TENSORS[:-1], {**TENSORS[-1], **changes}]}


def test_a_bad_request_is_told_its_field_and_its_record(built_in):
    misspelt = {"user": "u1", "itme": 5, "seen": [], "x": 1}
    flat_list = dict(name="seen", datatype="INT64", shape=[2], data=[1, 2])
    binary = json.dumps(with_x(data=None, parameters={"binary_data_size": 7})).encode()
    cases = [
        (PREDICT, [RECORD, misspelt], 400, "record 2 (index 1): column `item` is missing"),
        (PREDICT, [misspelt], 400, "`itme`"),
        (PREDICT, [{"x": 1, "user": 1}], 400, "is missing, as well as `"),
        (PREDICT, [{**RECORD, "seen": [[1, 2]]}], 400, "a list inside its list"),
        (PREDICT, b"[{}]", 400, "the body is a list"),
        (INFER, {"inputs": [flat_list]}, 400, "give [1, 2] for one list"),
        (
            PREDICT,
            [RECORD, {**RECORD, "x": "much"}],
            400,
            "record 2 (index 1): `much` in column `x`",
        ),
        (PREDICT, [{**RECORD, "x": [1, 2]}], 400, "column `x` holds a list"),
        (PREDICT, [{**RECORD, "x": 1e99}], 400, "column `x` holds 1e99"),
        (PREDICT, [{**RECORD, "user": {"a": 1}}], 400, "column `user` is of type nested object"),
        (PREDICT, [{**RECORD, "item": 1e17}], 400, "too large to have kept all its digits"),
        (PREDICT, [{**RECORD, "X": 1}], 400, "column `x` is there twice"),
        (PREDICT, [RECORD, [1, 2]], 400, "record 2 (index 1): it is not an object"),
        (PREDICT, [], 400, "no records"),
        (PREDICT, [RECORD] * 11, 413, "more than 10 records"),
        (PREDICT, {"instances": [RECORD], "context": {"x": 1}}, 400, "`x` is in `context` too"),
        (PREDICT, {"instances": [RECORD], "outputs": ["user"]}, 400, "unknown output `user`"),
        (PREDICT, RECORD, 400, 'send JSON like {"instances"'),
        (PREDICT, b'{"instances": [', 400, "EOF"),
        (PREDICT, b"\xff" * 50, 400, "can't be read"),
        (PREDICT, b" " * 5_000_000, 413, "more than 9999 bytes"),
        (PREDICT, None, 405, "takes only POST"),
        (INFER, {"inputs": TENSORS[1:]}, 400, "input `user` is missing"),
        (INFER, {"inputs": TENSORS + TENSORS[:1]}, 400, "input `user` comes twice"),
        (INFER, with_x(data=[1, "a"]), 400, 'record 2 (index 1): input `x` has `"a"`'),
        (INFER, with_x(data=[1]), 400, "input `x` has fewer values"),
        (INFER, with_x(data=[[1, 2], []], shape=[2, 1]), 400, "nested as its shape"),
        (INFER, with_x(data=[1, 2, 3], shape=[3]), 400, "`x` has 3 records, but `item` has 2"),
        (INFER, with_x(datatype="FP33"), 400, "did you mean `FP32`"),
        (INFER, with_x(shape=[-1]), 400, "none below 0"),
        (INFER, with_x(shape=[2, 2**40, 2**40]), 413, "send fewer"),
        (INFER, binary, 400, "past the end of the body"),
        ("/v1/models/modle:predict", [RECORD], 404, "did you mean `model`"),
        ("/v2/models/model/versions/1/infer", with_x(), 404, "ask for 12"),
        ("/predict", [RECORD], 404, "there is no route"),
    ]
    with serving(built_in, "--max-records=10", "--max-body-bytes=9999") as server:
        expected, connection = server.predict(RECORD), server.connect()
        for path, body, status, told in cases:
            body = {"instances": body} if isinstance(body, list) else body
            found = server.ask(path, body, connection=connection)
            assert found[0] == status and told in found[1]["error"], (told, found)
        for header, status in [({"Content-Encoding": "gzip"}, 415), ({"Origin": "http://a"}, 403)]:
            assert server.ask(PREDICT, {"instances": [RECORD]}, header)[0] == status
        assert server.ask("/v2/models/model/versions/12/infer", with_x())[0] == 200
        assert server.predict({**RECORD, "other": float("nan")}) == expected


def test_a_grpc_message_must_be_as_long_as_it_says(built_in):
    with serving(built_in) as server:
        for call, body, status in [
            ("ServerLive", b"\0\0\0\0\0", None),
            ("ServerLive", b"\0\xff\xff\xff\xff", "3"),
            ("ModelInfer", b"\0\0\0\0\0" * 2, "3"),
            ("ModelConfig", b"\0\0\0\0\0", "12"),
        ]:
            path, connection = f"/inference.GRPCInferenceService/{call}", server.connect()
            connection.request("POST", path, body, {"Content-Type": "application/grpc"})
            assert connection.getresponse().getheader("grpc-status") == status, body


def test_metrics_count_requests_and_unseen_ids(built_in):
    with serving(built_in) as server:
        server.predict(RECORD, {**RECORD, "user": "new"}, RECORD, {**RECORD, "seen": [3, 999]})
        server.ask(PREDICT, {})
        assert server.metric('unseen_id_share{feature="user"}') == 1 / 4
        assert server.metric('unseen_id_share{feature="seen"}') == 1 / 8
        assert server.metric('ids_total{feature="item"}') == 4
        assert server.metric('requests_total{protocol="v1",status="400"}') == 1
        assert server.metric('request_seconds_count{protocol="v1"}') == 1
        if "GRADHIVE_REQUIRE_DATA" in os.environ:
            run("promtool", "check", "metrics", input=server.ask("/metrics")[1])


def hold(server, threads, *others, **more):
    """Sends the `others` while the only worker is kept busy, so that they all wait in the queue."""
    for name in ("waiting", "go"):
        Path(name).unlink(missing_ok=True)
    replies = [threads.submit(server.ask, PREDICT, {"instances": [WAITS]})]
    wait_until(Path("waiting").exists)
    replies += [threads.submit(server.ask, PREDICT, {"instances": own, **more}) for own in others]
    wait_until(lambda: server.metric("queue_places") == len(replies))
    return replies


def release(replies):
    Path("go").touch()
    return [reply.result() for reply in replies][1:]


def test_requests_are_batched_and_a_models_fault_fails_only_its_own(touchy):
    with serving(touchy, OWN, "--max-queue=6") as server, ThreadPoolExecutor(6) as threads:
        sound = [[{**RECORD, "item": item}] * item for item in range(1, 6)]
        expected = [server.predict(*own)["predictions"][-1]["probability"] for own in sound]

        def assert_sound(replies):
            found = [reply["predictions"][-1]["probability"] for _, reply in replies]
            assert found == pytest.approx(expected[: len(found)], abs=1e-6)

        replies = hold(server, threads, *sound)
        status, refusal = server.ask(PREDICT, {"instances": [RECORD]})
        assert status == 429 and "try again" in refusal["error"]
        assert server.ask("/v2/health/ready")[0] == 200
        assert_sound(release(replies))
        assert server.metric("batch_records_count") == len(sound) + 2

        faults = [[RAISES], [RECORD, IS_NAN], [ABORTS]]
        raised, nan, aborted, *others = release(hold(server, threads, *faults, *sound[:2]))
        assert raised[0] == 500 and "that x is unlucky" in raised[1]["error"]
        assert "served.py" not in raised[1]["error"]
        server.awaits("served.py")
        assert nan[0] == 400 and "record 2 (index 1): the value in column `x`" in nan[1]["error"]
        assert aborted[0] == 500 and "SIGABRT" in aborted[1]["error"]
        assert_sound(others)
        forked = [int(file.name.removeprefix("child-")) for file in Path().glob("child-*")]
        wait_until(lambda: forked and not any(map(is_alive, forked)))
        assert server.ask(PREDICT, {"instances": [RAISES]})[0] == 500
        assert_sound([(200, server.predict(*sound[0]))])


@pytest.mark.parametrize("model", ["Listwise", "Unmasked", "Touchy"])
def test_a_request_gets_nothing_of_anothers_from_a_model_that_mixes_its_records(model):
    train("job", f"served.{model}")
    more = {"outputs": ["pairs"]} if model == "Touchy" else {}
    requests = [[RECORD], [{**RECORD, "x": 9, "seen": [1, 2, 3, 4]}]]
    with serving("job") as server, ThreadPoolExecutor(3) as threads:
        expected = [(200, server.predict(*own, **more)) for own in requests]
        assert release(hold(server, threads, *requests, **more)) == expected
        assert ("scored by itself" in server.said()) == (model != "Touchy")


def test_a_worker_that_hangs_or_is_killed_is_replaced_and_none_outlives_the_server(touchy):
    with serving(touchy, OWN, "--model-timeout=5s") as server:
        expected = server.predict(RECORD)
        status, reply = server.ask(PREDICT, {"instances": [WAITS]})
        assert status == 500 and "no answer in 5s" in reply["error"]
        wait_until(lambda: server.ask(PREDICT, {"instances": [RECORD]}) == (200, expected))
    with serving(touchy, OWN) as server, ThreadPoolExecutor(1) as threads:
        os.kill(*children(server.process.pid), signal.SIGKILL)
        assert server.predict(RECORD) == expected and server.metric("lost_workers_total") == 1
        hold(server, threads)
        (worker,) = children(server.process.pid)
        server.process.kill()
        wait_until(lambda: not is_alive(worker))


def test_a_signal_lets_requests_finish_and_tells_clients_to_leave(touchy):
    with serving(touchy, OWN) as server, ThreadPoolExecutor(2) as threads:
        idle, (worker,) = (
            socket.create_connection(("127.0.0.1", server.port)),
            children(server.process.pid),
        )
        replies, kept = hold(server, threads, [RECORD]), server.connect()
        kept.request("POST", PREDICT, json.dumps({"instances": [RECORD]}))
        wait_until(lambda: server.metric("queue_places") == 3)
        # As systemd does.
        for pid in (worker, server.process.pid):
            os.kill(pid, signal.SIGTERM)
        assert idle.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            server.ask("/")
        assert release(replies)[0][0] == 200 and replies[0].result()[0] == 200
        reply = kept.getresponse()
        assert (reply.status, reply.getheader("Connection")) == (200, "close")
        assert server.process.wait() == 0 and not is_alive(worker)


def test_slow_clients_time_out(built_in):
    with serving(built_in, "--client-timeout=1s") as server:
        head = f"POST {PREDICT} HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n".encode()
        starts = [b"", b"PRI * HT", head, head + b"\r\n{"]
        clients = [socket.create_connection(("127.0.0.1", server.port)) for _ in starts]
        for client, start in zip(clients, starts):
            client.sendall(start)
        replies = [client.makefile("rb").read() for client in clients]
        assert replies[:3] == [b""] * 3 and replies[3].startswith(b"HTTP/1.1 408")


def test_beyond_loopback_it_needs_tls_and_a_token(built_in):
    run("gradhive", "certs", "certs", "--names=scores.example,127.0.0.1")
    serve = ["gradhive", "serve", f"--model={built_in}", "--port=0"]
    for flags, told in [
        (["--host=0.0.0.0"], "give --tls-dir, or add --allow-plaintext"),
        (["--host=0.0.0.0", "--tls-dir=certs"], "set GRADHIVE_TOKEN"),
        (["--tls-dir=."], "can't use tls.crt"),
        (["--name=a/b"], "only those"),
    ]:
        assert told in run(*serve, *flags, code=2).stderr
    assert "has no model.json" in run(*serve[:2], "--model=.", "--port=0", code=2).stderr

    with serving(built_in, "--tls-dir=certs", GRADHIVE_TOKEN="hunter2") as server:

        def status(path, *flags):
            curl = [
                "curl",
                "-s",
                "--noproxy",
                "*",
                "--cacert",
                "certs/ca.crt",
                "-w",
                "%{http_code}",
            ]
            url = f"https://127.0.0.1:{server.port}{path}"
            return subprocess.run([*curl, url, *flags], capture_output=True).stdout[-3:].decode()

        body = ["-d", json.dumps({"instances": [RECORD]})]
        for protocol in ("--http1.1", "--http2"):
            assert status(PREDICT, *body, protocol, "--oauth2-bearer", "hunter2") == "200"
            assert status(PREDICT, *body, protocol, "--oauth2-bearer", "hunter3") == "401"
        assert [status(path) for path in ("/metrics", "/v2/models/model")] == ["401"] * 2
        assert [status(f"/v2/health/{own}") for own in ("live", "ready")] == ["200"] * 2
        assert "hunter2" not in server.said()
        assert "is in use" in run(*serve[:3], f"--port={server.port}", code=2).stderr
