"""Training on a topic, against real brokers."""

import json
import select
import socket
import sqlite3
import ssl
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from confluent_kafka import Consumer, TopicPartition
from conftest import export, run
from streaming import (
    LR,
    TALLY,
    assert_each_once,
    brokering,
    events,
    free_port,
    mock_topic,
    summary,
    training,
)

DRY = "--idle-timeout=1s"


@pytest.fixture
def broker():
    with brokering() as running:
        yield running


@pytest.mark.parametrize("mode", ["--grads-to-wait=2", "--use-async"])
def test_each_record_is_trained_once_whatever_is_killed_and_a_replay_gives_the_same_bytes(
    broker, mode
):
    topic, partitions, sent = broker.create(3), range(3), 0
    flags = [*TALLY, topic.flag, mode, "--minibatch-size=8", "--checkpoint-interval=2s"]
    cluster = ["--num-workers=2", "--num-ps-pods=2", "--max-relaunches=20"]

    def send(count):
        nonlocal sent
        topic.send(events(sent, sent + count), partitions)
        sent += count

    send(1500)
    with training(*flags, *cluster) as job:
        for victim in ["worker", "ps", "master", "broker", "all"]:
            send(1500)
            job.trains(sent - 1400)
            if victim in ("broker", "all"):
                broker.kill()
            for role in {"broker": [], "all": ["ps", "master"]}.get(victim, [victim]):
                job.kill(role)
            if victim in ("broker", "all"):
                job.has(lambda status: status["stream"]["outage"])
                broker.start()
        # Too few for a step, and for a second lane.
        send(1)
        job.has(lambda status: status["records_trained"] == sent)
        job.stop()
    assert_each_once(sent)
    assert {own["role"] for own in summary()["recoveries"]} == {"worker", "ps", "master"}
    assert topic.committed("gradhive-job", partitions) == [3001, 3000, 3000]
    if mode != "--use-async":
        topic.send(events(sent, sent + 100))
        run("gradhive", "train", *flags, "--job-dir=again", "--replay=job")
        assert export("again") == export("job")
        other = run("gradhive", "train", *flags, "--job-dir=x", "--replay=job", "--seed=9", code=2)
        assert "seed was 0 and is now 9" in other.stderr


def test_a_job_starts_where_it_is_told_to_and_goes_on_when_it_is_run_again(broker):
    topic = broker.create(2)

    def trained(folder, *flags):
        run("gradhive", "train", *LR, topic.flag, DRY, f"--job-dir={folder}", *flags)
        return summary(folder)["records_trained"]

    topic.send(events(0, 1000), (0, 1))
    assert trained("job") == 1000
    time.sleep(1.1)
    between = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    topic.send(events(1000, 1300), (0, 1))
    Path("group").write_text("group.id = gradhive-job\n")
    warm = "--checkpoint-dir-for-init=job"
    assert trained("timed", warm, f"--start-from={between}") == 300
    assert trained("latest", warm, "--start-from=latest") == 0
    assert trained("heir", warm, "--start-from=committed", "--kafka-config=group") == 300
    assert trained("job") == 1300


def test_a_partition_that_is_added_is_read_from_its_start(broker):
    topic = broker.create(2)
    topic.send(events(0, 1000), (0,))
    topic.send(events(1000, 1200), (1,))

    def restart_with(partitions):
        # Tansu has no call for it.
        broker.kill()
        with closing(sqlite3.connect("broker.db")) as database, database:
            database.execute("update topic set partitions = ?", [partitions])
        broker.start()

    restart_with(1)
    with training(*TALLY, topic.flag) as job:
        job.has(lambda own: (own["records_trained"], own["stream"]["lag_records"]) == (1000, 0))
        restart_with(2)
        job.trains(1200)
        job.stop()
    assert_each_once(1200)


def test_a_malformed_record_is_named_and_counts_against_the_limit(broker):
    topic, no_label = broker.create(2), dict(id="x", user="u1", item="i1")
    pretty = json.dumps(events(2000, 2001)[0], indent=2)
    topic.send(events(0, 1000), (0,))
    topic.send([*events(1000, 1007), b"{oops", None, no_label, b"\xff[1]", pretty], (1,))

    def train(*flags, code=2):
        return run("gradhive", "train", *TALLY, topic.flag, DRY, "--job-dir=job", *flags, code=code)

    assert "topic clicks, partition 1, offset 7: this is not JSON" in train().stderr
    assert "offset 10: " in train("--max-bad-records=3").stderr.split("error: ")[1]
    assert "offset 8: it has no value" in train("--max-bad-records=4", code=0).stderr
    assert_each_once(1008)
    topic.send([b"junk"] * 50 + events(3000, 3100))
    assert "more than --max-bad-records 1%" in train("--max-bad-records=1%").stderr
    train("--max-bad-records=50%", code=0)
    assert_each_once(1108)
    assert summary()["records_skipped"] == 54


def test_records_that_retention_has_deleted_fail_the_job_until_it_is_told_to_skip_them():
    topic = mock_topic()
    command = ["gradhive", "train", *LR, topic.flag, DRY, "--job-dir=job"]
    topic.send(events(0, 1000))
    run(*command)
    for start in range(1000, 2000, 100):
        topic.send({**own, "padding": "x" * 8000} for own in events(start, start + 100))
    error = run(*command, code=2).stderr
    assert "partition 0: the broker has deleted the records from offset 1000 to " in error
    assert "--skip-deleted-records" in error
    kept_from = int(run(*command, "--skip-deleted-records").stderr.split("on from offset ")[1][:4])
    assert summary()["records_trained"] == 1000 + 2000 - kept_from < 2000


def test_a_new_job_skips_from_committed_offsets_that_retention_has_passed():
    topic = mock_topic()
    command = ["gradhive", "train", *LR, topic.flag, DRY]
    topic.send(events(0, 1000))
    run(*command, "--job-dir=first/job")
    for start in range(1000, 2000, 100):
        topic.send({**own, "padding": "x" * 8000} for own in events(start, start + 100))
    command += ["--job-dir=job", "--start-from=committed"]
    assert "deleted the records from offset 1000" in run(*command, code=2).stderr
    kept_from = int(run(*command, "--skip-deleted-records").stderr.split("on from offset ")[1][:4])
    assert summary()["records_trained"] == 2000 - kept_from


def test_an_offset_beyond_a_partitions_end_is_an_error():
    topic = mock_topic()
    topic.send(events(0, 1000))
    consumer = Consumer({"bootstrap.servers": topic.addr, "group.id": "gradhive-job"})
    consumer.commit(offsets=[TopicPartition("clicks", 0, 5000)], asynchronous=False)
    consumer.close()
    flags = [*LR, topic.flag, "--job-dir=job", "--start-from=committed", "--idle-timeout=20s"]
    assert "now ends at 1000" in run("gradhive", "train", *flags, code=2).stderr


def test_the_offsets_of_a_transactional_topic_end_after_its_last_marker():
    topic = mock_topic({"transactional.id": "t"})
    topic.producer.init_transactions(60)
    for start in (0, 600):
        topic.producer.begin_transaction()
        topic.send(events(start, start + 600))
        topic.producer.commit_transaction(60)
    # The mock cluster gives its markers no sound checksum.
    Path("kafka").write_text("check.crcs=false")
    run("gradhive", "train", *TALLY, topic.flag, DRY, "--job-dir=job", "--kafka-config=kafka")
    assert_each_once(1200)
    assert topic.committed("gradhive-job", [0]) == [1202]


def test_a_topic_or_a_broker_that_is_not_there_is_named(broker):
    def refusal(url, *flags):
        command = ["gradhive", "train", *LR, f"--training-data={url}", "--job-dir=job", *flags]
        return run(*command, code=2).stderr

    assert "has no such topic" in refusal(f"kafka://{broker.addr}/typo")
    nobody = f"kafka://127.0.0.1:{free_port()}/clicks"
    assert "Connection refused" in refusal(nobody, "--connect-timeout=1s")
    assert "hunter2" not in refusal(f"kafka://ann:hunter2@{broker.addr}/clicks")
    assert "kafka://HOST:PORT/TOPIC" in refusal(f"kafka://{broker.addr}")
    assert "takes no --num-epochs" in refusal(nobody, "--num-epochs=2")


@contextmanager
def tls_in_front_of(port):
    """Ends TLS for a broker, with the certificate in `certs`. Gives its own port."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("certs/tls.crt", "certs/tls.key")

    def relay(plain):
        with suppress(OSError), context.wrap_socket(plain, server_side=True) as client:
            with socket.create_connection(("127.0.0.1", port)) as broker:
                while True:
                    ready = (
                        [client] if client.pending() else select.select([client, broker], [], [])[0]
                    )
                    if not (data := ready[0].recv(1 << 16)):
                        return
                    (broker if ready[0] is client else client).sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]


def test_tls_and_sasl_settings_reach_the_client_and_the_password_is_stored_nowhere(broker):
    broker.create(1).send(events(0, 1000))
    run(broker.program, "user", "create", f"--broker=tcp://{broker.addr}", "ann", "hunter2")
    run("gradhive", "certs", "certs", "--names=127.0.0.1")
    with tls_in_front_of(broker.port) as port:
        broker.kill()
        broker.start("--authentication", advertised=f"127.0.0.1:{port}")

        def train(password, *more, code):
            settings = ["security.protocol=SASL_SSL", "sasl.mechanism=SCRAM-SHA-512"]
            settings += ["sasl.username=ann", f"sasl.password={password}", *more]
            Path("kafka.conf").write_text("\n".join(settings))
            flags = [
                f"--training-data=kafka://127.0.0.1:{port}/clicks",
                "--kafka-config=kafka.conf",
            ]
            flags += ["--connect-timeout=20s", "--job-dir=job", DRY]
            return run("gradhive", "train", *LR, *flags, code=code).stderr

        trusted = "ssl.ca.location=certs/ca.crt"
        assert "certificate verify failed" in train("hunter2", code=2)
        assert "SASL" in train("wrong", trusted, code=2).split("; check")[0]
        train("hunter2", trusted, code=0)
    assert summary()["records_trained"] == 1000
    files = [own for own in Path("job").rglob("*") if own.is_file()]
    assert not any(b"hunter2" in own.read_bytes() for own in files)
