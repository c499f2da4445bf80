"""Training on the files that arrive in a folder, and serving what that publishes."""

import gzip
import json
import os
import shutil
import signal
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, export, run
from serving import serving, wait_until
from streaming import (
    LR,
    TALLY,
    arrive,
    assert_each_once,
    events,
    free_port,
    lines,
    summary,
    training,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradhive

WATCH, DRY = ["--training-data=in", "--watch"], "--idle-timeout=1s"
ASKED = [dict(id="new", user="u1", item=f"i{item}") for item in range(4)]


def csv(records, **options):
    return pd.DataFrame(records).to_csv(index=False, **options)


def served(server, version):
    def look():
        reply = server.predict(*ASKED)
        scores = [own["probability"] for own in reply["predictions"]]
        return reply["model_version"] == version and scores

    return wait_until(look)


def scores(model):
    found = gradhive.load(model).predict(pd.DataFrame(ASKED))["probability"].tolist()
    return pytest.approx(found, abs=1e-6)


def test_files_of_any_format_are_trained_on_once_and_a_half_written_one_is_not_read():
    arrive("a.jsonl", lines(events(0, 1000)))
    with training(*TALLY, *WATCH, "--num-workers=2", "--minibatch-size=16") as job:
        job.trains(1000)
        rest, packed = csv(events(1000, 1100)), gzip.compress(csv(events(1100, 1200)).encode())
        with open("in/b-open.csv", "w") as slow:
            # It ends at a line's end, so only its open handle shows that more is to come.
            print(rest[: rest.index("\n", 500) + 1], end="", file=slow, flush=True)
            Path("in/c-cut.csv.gz").write_bytes(packed[:-20])
            cut = lines(events(1200, 1300))
            arrive("d-cut.jsonl", cut[:-10])
            arrive("e.csv.part", "not a table")
            arrive("f-empty.csv", "id,user,item,click\n")
            arrive("g.csv", csv(events(1300, 1400), sep=";").replace("click", "Click"))
            pd.DataFrame(events(1400, 1500)).to_parquet("in/h.parquet")
            status = job.has(
                lambda own: own["records_trained"] >= 1200 and own["stream"]["lag_files"] <= 3
            )
            assert (status["records_trained"], status["stream"]["lag_files"]) == (1200, 3)
            slow.write(rest[rest.index("\n", 500) + 1 :])
        Path("in/c-cut.csv.gz").write_bytes(packed)
        arrive("d-cut.jsonl", cut.rstrip("\n"))
        job.trains(1500)
        # None of these brings a new record.
        os.rename("in/g.csv", "in/g-renamed.csv")
        os.utime("in/a.jsonl")
        os.remove("in/h.parquet")
        job.kill("master")
        arrive("i.jsonl", lines(events(1500, 4500)))
        job.trains(1600)
        job.kill("ps")
        job.has(lambda own: own["recoveries"] == 2 and own["records_trained"] >= 4500)
        job.process.send_signal(signal.SIGINT)
        job.ends(130, "The model of step")
    assert_each_once(4500)


def test_a_file_that_changes_after_it_was_read_is_an_error_and_so_is_a_malformed_row():
    arrive("a.csv", csv(events(0, 1000)))
    with training(*LR, *WATCH) as job:
        job.trains(1000)
        with open("in/a.csv", "a") as file:
            file.write("x,u1,i1,1\n")
        job.ends(2, "in/a.csv has changed since the job read it")
    os.remove("in/a.csv")
    arrive("b.csv", "id,user,item,click\nx,u1,i1,1\ny,u1,i1,maybe\n")
    command = ["gradhive", "train", *LR, *WATCH, DRY, "--job-dir=job"]
    assert "in/b.csv:3: " in run(*command, code=2).stderr
    run(*command, "--max-bad-records=1")
    assert (summary()["records_trained"], summary()["records_skipped"]) == (1001, 1)


def test_a_file_that_is_removed_before_a_checkpoint_has_it_is_missed_after_a_rollback():
    flags = [*LR, *WATCH, "--checkpoint-interval=1h"]
    arrive("a.csv", csv(events(0, 1000)))
    with training(*flags) as job:
        job.publishes(1000)
        arrive("b.csv", csv(events(1000, 1100)))
        job.trains(1100)
        os.remove("in/b.csv")
        job.kill("ps")
        job.ends(2, "in/b.csv is gone, with its rows from row 1 on, and the job has yet to train")
    run("gradhive", "train", *flags, DRY, "--job-dir=job", "--skip-deleted-records")
    assert summary()["records_trained"] == 1000


def test_a_job_from_the_latest_misses_nothing_that_is_written_after_it_began():
    arrive("old.csv", csv(events(5000, 5100)))
    arrive("growing.jsonl", lines(events(0, 10)))
    with training(*TALLY, *WATCH, "--start-from=latest") as job:
        job.says("waiting for the first records")
        arrive("early.csv", csv(events(20, 30)))
        job.kill("master")
        with open("in/growing.jsonl", "a") as file:
            file.write(lines(events(10, 20)))
        arrive("later.csv", csv(events(30, 1100)))
        job.trains(1100)
        os.utime("in/early.csv")
        arrive("last.csv", csv(events(1100, 1110)))
        job.trains(1110)
        os.rename("in/early.csv", "in/a.csv")
        arrive("z.csv", csv(events(1110, 1120)))
        job.trains(1120)
        job.stop()
    assert_each_once(1120)


def test_each_record_is_scored_before_it_is_trained_on_and_monitors_get_the_scores_and_the_lag():
    arrive("a.csv", csv(events(0, 1000)))
    run("gradhive", "train", *LR, "--training-data=in", "--job-dir=first")
    late, port = pd.DataFrame(events(1000, 1200)), free_port()
    flags = ["--checkpoint-dir-for-init=first", "--start-from=latest", f"--metrics-port={port}"]
    with training("--model-def=lr", *WATCH, *flags) as job:
        job.publishes(0)
        # They make one step, so all are scored by the first model.
        arrive("b.csv", late.to_csv(index=False))
        evaluation = job.has(lambda status: status["evaluation"])["evaluation"]
        job.publishes(200)
        text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        job.stop()
    p = gradhive.load("first").predict(late)["probability"].to_numpy()
    expected = -np.log(np.where(late["click"], p, 1 - p)).mean()
    assert (evaluation["records"], evaluation["metrics"]["loss"]) == (
        200,
        pytest.approx(expected, 1e-5),
    )
    for line in ["gradhive_stream_lag_files", "gradhive_published_step", 'metric="auc"']:
        assert line in text
    board = EventAccumulator("job/tensorboard").Reload()
    assert board.Scalars("validation/loss")[-1].value == pytest.approx(expected, 1e-5)
    assert board.Scalars("train/lag_files")[-1].value == 0


def test_serving_keeps_up_through_its_own_restart_a_rollback_and_the_jobs_end():
    Path("job.toml").write_text("[tables.embedding]\nmax_rows = 512\n")
    flags = [
        "job.toml",
        *LR[1:],
        "--model-def=deepfm",
        *WATCH,
        "--num-ps-pods=2",
        "--checkpoint-interval=1h",
    ]
    arrive("00.csv", csv(events(0, 1000)))
    with training(*flags) as job, serving("job", "--follow") as server:
        seen = [served(server, job.publishes(1000))]
        for number in range(1, 5):
            arrive(f"{number:02}.csv", csv(events(1000 * number, 1000 * (number + 1))))
            seen.append(served(server, version := job.publishes(1000 * (number + 1))))
        assert len(set(map(tuple, seen))) == 5 and server.said().count("serving version") == 1
        with serving("job", "--follow") as restarted:
            assert served(restarted, version) == seen[-1]
        job.kill("ps")
        job.has(lambda status: status["recoveries"] == 1)
        arrive("05.csv", csv(events(5000, 6000)))
        job.trains(6000)
        job.stop()
        assert served(server, summary()["model_version"]) == scores("job")
        with training(*flags) as again:
            arrive("06.csv", csv(events(6000, 7000)))
            last = served(server, again.publishes(7000))
            again.stop()
        # The table has lost most of its rows on the way, and each of those must read as missing.
        every = [{**own, "click": None} for own in events(0, 7000)]
        found = [own["probability"] for own in server.predict(*every)["predictions"]]
        expected = gradhive.load("job").predict(pd.DataFrame(every))["probability"].tolist()
        assert found == pytest.approx(expected, abs=1e-6) and last == scores("job")
        assert summary()["table_rows"]["embedding"] <= 512


def test_the_guard_stops_publishing_bad_data_and_a_user_sends_serving_back_and_lets_it_go_on():
    flags = ["--model-def=lr", "--label=click", "--sparse-features=user,item", *WATCH]
    flags += [
        "--learning-rate=0.1",
        "--checkpoint-steps=40",
        "--keep-checkpoint-max=0",
        "--publish-interval=10ms",
    ]
    arrive("a.csv", csv(events(0, 40_960)))
    with training(*flags) as job, serving("job", "--follow") as server:
        sound = served(server, good := job.publishes(40_960))
        arrive("b.csv", csv(events(50_000, 54_096, flipped=True)))
        job.says("warning: nothing more is published, since the loss rose to")
        job.trains(45_056)
        job.kill("master")
        held = job.has(lambda status: status["recoveries"] == 1 and status["stream"]["hold"])
        version = held["stream"]["published_version"]
        assert version <= good and served(server, version) == pytest.approx(sound, abs=0.1)

        assert (
            "give one of 0, 40, "
            in run("gradhive", "publish", "job", "--checkpoint=41", code=2).stderr
        )
        assert "sent back to step 40" in run("gradhive", "publish", "job", "--checkpoint=40").stdout
        (checkpoint,) = Path("job/checkpoints").glob("step-*0040-*")
        with serving(checkpoint) as fixed:
            assert served(server, 40) == served(fixed, 40) != sound
        with serving("job") as unfollowed:
            assert served(unfollowed, 40) == served(server, 40)
        with pytest.raises(gradhive.Error, match="held back"):
            gradhive.load("job")
        run("gradhive", "publish", "job", "--resume")
        latest = served(server, job.publishes(45_056))
        job.stop()
        assert latest == scores("job") != sound


@pytest.mark.parametrize(
    "flags",
    [
        "--distribution-strategy=allreduce",
        "--use-async --prefetch",
        "--ps-replicas=2 --num-ps-pods=2",
    ],
)
def test_every_kind_of_job_learns_from_a_stream_and_publishes_it(flags):
    records = [dict(own, x=own["item"][1:], y=int(own["item"][1:]) % 2) for own in events(0, 3001)]
    model = (
        ["--model-def=dnn"]
        if "allreduce" in flags
        else ["--model-def=deepfm", "--sparse-features=x,user"]
    )
    arrive("a.csv", csv(records))
    columns = [
        "--label=click",
        "--dense-features=y",
        "--learning-rate=0.03",
        "--minibatch-size=16",
        "--metrics-window=500",
    ]
    run(
        "gradhive",
        "train",
        *model,
        *columns,
        *WATCH,
        DRY,
        "--num-workers=2",
        "--job-dir=job",
        *flags.split(),
    )
    assert summary()["records_trained"] == 3001 and summary()["metrics"]["auc"] > 0.85
    with serving("job", "--follow") as server:
        found = server.predict(records[0])["predictions"][0]["probability"]
    assert found == pytest.approx(
        gradhive.load("job").predict(pd.DataFrame(records[:1]))["probability"][0], abs=1e-6
    )


def test_a_long_stream_is_replayed_through_its_pages_or_from_a_checkpoint_once_those_are_gone():
    arrive("a.csv", csv(events(0, 3000)))
    # Each step is then a segment of its own.
    flags = [
        *LR,
        *WATCH,
        DRY,
        "--minibatch-size=10",
        "--publish-interval=0.001ms",
        "--checkpoint-steps=100",
    ]
    run("gradhive", "train", *flags, "--job-dir=job")
    pages = sorted(Path("job/stream").glob("page-*"))
    assert len(pages) >= 3 and len(list(Path("job/published").iterdir())) < 250
    run("gradhive", "train", *flags, "--job-dir=whole", "--replay=job", "--num-workers=2")
    pages[0].unlink()
    later = run("gradhive", "train", *flags, "--job-dir=later", "--replay=job").stderr
    assert "resuming from the checkpoint of step 100" in later
    assert export("job") == export("whole") == export("later")
    os.remove("in/a.csv")
    assert (
        "can't be replayed"
        in run("gradhive", "train", *flags, "--job-dir=x", "--replay=job", code=2).stderr
    )


def test_what_a_stream_cannot_do_is_refused_with_the_reason():
    def refusal(*flags):
        shutil.rmtree("job", ignore_errors=True)
        return run("gradhive", "train", *LR, "--job-dir=job", *flags, code=2).stderr

    assert "check the path" in refusal(*WATCH)
    os.mkdir("in")
    assert "no record came" in refusal(*WATCH, DRY)
    arrive("a.csv", csv(events(0, 1000)))
    assert "a stream has none" in refusal(*WATCH, "--learning-rate-scheduler=cosine")
    assert "is for a stream" in refusal("--training-data=in", DRY)
    assert "--validation-data" in refusal(*WATCH, "--validation-data=in")
    for number in range(100_000):
        os.close(os.open(f"in/{number}.csv", os.O_CREAT))
    assert "has 100001 files, and --watch keeps track of 100000" in refusal(*WATCH)


def test_a_stored_stream_is_served_resumed_and_replayed(namespaces):
    shutil.copytree(ROOT / "tests/stored/stream-1", ".", dirs_exist_ok=True)
    # It is what a running job had published: its first checkpoint, and two change sets.
    with serving("running", "--follow") as server:
        expected = json.loads(Path("running/scores.json").read_text())
        assert served(server, 5) == pytest.approx(expected, abs=1e-6)
    assert "sent back to step 0" in run("gradhive", "publish", "held").stdout
    arrive("later.csv", csv(events(1000, 1100)))
    # Its checkpoints name its files by their paths, so it gets those in a mount namespace.
    script = """ip link set lo up; mount -t tmpfs none /tmp
        cp -r . /tmp/gradhive-stored; cd /tmp/gradhive-stored
        gradhive train job/job.toml --replay job --job-dir again
        gradhive train job/job.toml --json"""
    done = run("unshare", "-rmn", "sh", "-ec", script)
    assert "replayed 100 steps" in done.stdout + done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["records_trained"] == 1100


def test_the_example_goes_from_events_to_a_served_score():
    printed = run(sys.executable, ROOT / "examples/stream/run.py").stdout
    before, after = (float(line.split()[-1]) for line in printed.splitlines() if "score is" in line)
    assert before < 0.4 and after > 0.6
