"""Real TensorBoard, Prometheus and Chromium on jobs that lose processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from conftest import BUILT, ROOT, run
from playwright.sync_api import expect, sync_playwright
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

# Only turns a hang into a failure.
PATIENCE_S = 600
CENSUS = [ROOT / "examples/census.toml", "--job-dir=job", "--num-epochs=1000000"]
HPARAMS = "_hparams_/session_start_info"
MARKUP = "<img src=x onerror=alert(1)>"


def program(name):
    found = shutil.which(name)
    if not found:
        assert "GRADHIVE_REQUIRE_DATA" not in os.environ, f"{name} is missing"
        pytest.skip(f"{name} is missing")
    return found


def until(look):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


@contextmanager
def started(*args):
    """Gives a process, and a function that waits for it to print a pattern's group."""
    log = Path(f"{len(list(Path().glob('*.out')))}.out")
    with log.open("w") as out:
        process = subprocess.Popen(list(map(str, args)), stdout=out, stderr=out)

    def printed(pattern):
        def look():
            has_ended, found = process.poll() is not None, re.search(pattern, log.read_text())
            assert found or not has_ended, log.read_text()
            return found

        return until(look)[1]

    try:
        yield process, printed
    finally:
        process.terminate()
        process.wait()


def get(url, **query):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url + ("?" + urlencode(query) if query else "")) as answer:
            return answer.read().decode()
    except OSError:
        return None


def status():
    """As the master tells it. On a busy machine one try may not wait long enough for that."""

    def look():
        found = json.loads(run(BUILT / "gradhive", "status", "job", "--json").stdout)
        return found if any(one["addr"] for one in found["processes"]) else None

    return until(look)


def process(role, id=0):
    return next(one for one in status()["processes"] if (one["role"], one["id"]) == (role, id))


def lines():
    text = Path("job/metrics.jsonl").read_text() if Path("job/metrics.jsonl").exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def curves():
    """What TensorBoard should have: the steps and values of each tag."""
    found = {}
    for line in lines():
        if line["kind"] == "train":
            values = {f"train/{key}": line[key] for key in ("loss", "learning_rate", "staleness")}
            values["train/samples_per_s"] = line["recent_samples_per_s"]
            values |= {f"table_rows/{name}": rows for name, rows in line["table_rows"].items()}
        else:
            values = {f"validation/{name}": value for name, value in line["metrics"].items()}
        for tag, value in values.items():
            found.setdefault(tag, []).append((line["model_version"], float(np.float32(value))))
    return found


def test_tensorboard_has_each_step_once_through_a_lost_server_and_a_resume():
    rows = [f"{n % 7},u{n % 50},{n % 3 % 2}" for n in range(2000)]
    Path("data.csv").write_text("\n".join(["x,user,label", *rows]))
    # Asynchronous, so that steps which are redone get other values.
    job = "--model-def=lr --use-async --num-workers=2 --num-ps-pods=2 --job-dir=job --export=last"
    data = "--minibatch-size=8 --evaluation-steps=100 --validation-data=data.csv"
    Path("long.csv").write_text("\n".join(["x,user,label", *rows * 200]))
    train = ["gradhive", "train", *job.split(), *data.split(), "--training-data=long.csv"]
    board = ["--tensorboard", "--tensorboard-port=0", "--tensorboard-linger=1h"]
    # TensorBoard has two readers. This is the one in Python, and its server uses the one in Rust.
    follower = EventAccumulator("job/tensorboard", size_guidance={"tensors": 0})

    def followed():
        follower.Reload()
        tags = set(follower.Tags()["tensors"]) - {HPARAMS}
        tensors = {tag: follower.Tensors(tag) for tag in tags}
        return {
            tag: [(event.step, event.tensor_proto.float_val[0]) for event in events]
            for tag, events in tensors.items()
        }

    with started(*train, *board, "--silence-timeout=10m", "--checkpoint-interval=1h") as (
        command,
        printed,
    ):
        url = printed(r"TensorBoard: (\S+)\n") + "data/plugin/scalars/scalars"

        def served(tag):
            points = json.loads(get(url, run=".", tag=tag) or "[]")
            return [(step, value) for _, step, value in points]

        # The job has no checkpoint beyond step 0, and waits while TensorBoard starts.
        printed(r"step (500):")
        workers = [process("worker", id)["pid"] for id in range(2)]
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        until(lambda: served("train/loss") and followed())
        os.kill(process("ps", 1)["pid"], signal.SIGKILL)
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
        printed(r"(?s)step 0 on 2 servers: \d+ steps will be redone.*step (200):")
        run("gradhive", "stop", "job")
        printed("TensorBoard (stays)")
        assert followed() == curves()

        version = lines()[-1]["model_version"]
        with started(*train) as (resumed, told):
            told(rf"(?s)resuming.*step ({version // 100 + 2}00):")
        expected = curves()
        assert resumed.returncode == 143 and followed() == expected
        until(lambda: all(served(tag) == points for tag, points in expected.items()))
    assert command.returncode == 3 and not get(url, run=".", tag="train/loss")

    assert {"train/loss", "validation/auc"} < set(expected) and len(expected) >= 9
    assert max(value for _, value in expected["train/staleness"]) > 0
    # Nor does a reader that knows nothing of restarts find a step twice.
    files = Path("job/tensorboard").iterdir()
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    points = [(value.tag, event.step) for event in events for value in event.summary.value]
    assert len(points) == len(set(points)) == 1 + sum(map(len, expected.values()))


def test_tensorboard_sets_each_jobs_hyper_parameters_beside_its_metrics():
    write_small_data(2000)
    job = "--model-def=dnn --training-data=data.csv --validation-split=0.2 --json".split()
    expected = {}
    for dim in (2, 4):
        summary = json.loads(run("gradhive", "train", *job, f"--model-params=dim={dim}").stdout)
        expected["dnn", dim] = float(np.float32(summary["metrics"]["auc"]))
    with started("tensorboard", "--logdir=jobs", "--port=0") as (_, printed):
        url = printed(r" at (http\S+)") + "data/plugin/hparams/session_groups"
        request = json.dumps({"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9})

        def served():
            return {
                (group["hparams"]["model_def"], group["hparams"]["model_params.dim"]): one["value"]
                for group in json.loads(get(url, request=request) or "{}").get("sessionGroups", [])
                for one in group["metricValues"]
                if one["name"]["tag"] == "validation/auc"
            }

        assert until(lambda: len(served()) == 2) and served() == expected


def test_prometheus_finds_and_scrapes_every_role_and_a_replaced_worker():
    prometheus, promtool = program("prometheus"), program("promtool")
    # A worker that is killed before it has joined is no recovery.
    flags = ["--min-workers=2", "--metrics-port=0", "--minibatch-size=2048"]
    with started("gradhive", "train", *CENSUS, *flags) as (_, printed):
        printed(r"epoch (1),")
        targets = f"http://127.0.0.1:{process('master')['metrics_port']}/targets"
        discovery = {"url": targets, "refresh_interval": "1s"}
        job = {"job_name": "gradhive", "scrape_interval": "1s", "http_sd_configs": [discovery]}
        Path("prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        own = "--config.file=prometheus.yml --storage.tsdb.path=db --web.listen-address=127.0.0.1:0"
        with started(prometheus, *own.split()) as (_, told):
            api = "http://" + told(r'"Listening on" address=(\S+)\n') + "/api/v1/query"

            def query(text):
                answer = json.loads(get(api, query=text) or '{"data": {"result": []}}')
                return [float(series["value"][1]) for series in answer["data"]["result"]]

            os.kill(process("worker", 1)["pid"], signal.SIGKILL)
            for holds in [
                'gradhive_recoveries_total{role="master", lost="worker"} == 1',
                "sum(up) == 5",
                'count(gradhive_worker_seconds_total{phase="compute"} > 0) == 2',
                "count(gradhive_ps_pushes_total > 0) == 2",
                "count(process_resident_memory_bytes > 1e6) == 5",
                'gradhive_validation{metric="auc"} > 0.8',
                "sum(gradhive_ps_table_rows) == sum(gradhive_table_rows)",
            ]:
                until(lambda holds=holds: query(holds))
        for target in json.loads(get(targets)):
            scraped = get(f"http://{target['targets'][0]}/metrics")
            assert "gradhive_process_info" in scraped
            checked = run(promtool, "check", "metrics", input=scraped)
            assert checked.stdout + checked.stderr == ""


@pytest.fixture
def page():
    quiet = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": 1360, "height": 1000})
        expect.set_options(timeout=1000 * PATIENCE_S)
        page.set_default_timeout(1000 * PATIENCE_S)
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        browser.close()
    assert not errors and all(url.startswith("http://127.0.0.1:") for url in requests)


# Whether the canvas of the loss has any pixel of the colour that marks a loss.
HAS_MARK = """() => {
    const canvas = document.querySelector("#loss canvas");
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const isRed = (at) => data[at] > 170 && data[at + 1] < 70 && data[at + 3] > 50;
    return data.some((_, at) => at % 4 == 0 && isRed(at));
}"""


def test_the_page_follows_a_job_shows_a_killed_worker_and_keeps_text_as_text(page):
    rows = [f"{n % 7},u{n % 50},{n % 3 % 2}" for n in range(50_000)]
    Path("data.csv").write_text("\n".join([f"{MARKUP},user,label", *rows]))
    job = "--model-def=lr --training-data=data.csv --validation-data=data.csv --job-dir=job"
    flags = ["--num-workers=2", "--min-workers=2", "--num-epochs=1000000", f"--job-name={MARKUP}"]
    with started("gradhive", "train", *job.split(), *flags) as (_, printed):
        page.goto(printed(r"live page: (\S+)\n"))
        expect(page.locator("#status")).to_have_text("running")
        expect(page.locator(".chart canvas")).to_have_count(3)
        step = page.locator("#loss .u-value").first
        expect(step).not_to_have_text(step.inner_text())
        assert not page.evaluate(HAS_MARK)

        os.kill(process("worker", 1)["pid"], signal.SIGKILL)
        row = page.locator("#processes tr", has_text="worker 1")
        expect(row).to_contain_text("lost 1")
        expect(page.locator("#events .bad")).to_contain_text("worker 1 was killed by SIGKILL")
        until(lambda: page.evaluate(HAS_MARK))
        expect(row).to_contain_text(re.compile(r"[1-9][\d,]* samples/s.*\d+ MiB"))
        expect(page.locator("#breakdown")).to_contain_text("compute")
    # The master's last answer is sent as the job ends, unless the page was between two requests.
    expect(page.locator("#status")).to_have_text(re.compile("stopped|out of touch"))

    with started("gradhive", "dashboard", "job") as (_, printed):
        page.goto(printed(r"(http\S+)\n"))
        expect(page.locator("#status")).to_have_text("stopped")
        expect(page.locator("#name")).to_have_text(MARKUP)
        expect(page.locator("#events")).to_contain_text(f"dense features: {MARKUP}")
        expect(page.locator("#checkpoints")).to_contain_text("best")
        expect(row).to_contain_text("lost 1")
        assert page.locator("img").count() == 1

        brightness = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colour = page.evaluate("() => getComputedStyle(document.body).backgroundColor")
            brightness.append(int(re.search(r"\d+", colour)[0]))
        assert brightness[0] > 200 and brightness[1] < 50


SMALL = "--model-def=lr --training-data=data.csv --job-dir=job --num-epochs=1000000".split()


def write_small_data(rows=20_000):
    lines = (f"{n % 7},u{n % 50},{n * n % 11 % 2}" for n in range(rows))
    Path("data.csv").write_text("\n".join(["x,user,label", *lines]))


def figure(page, name):
    return page.locator("#figures > div", has=page.locator("dt", has_text=name))


def test_the_page_shows_the_monitored_metric_and_marks_only_a_best_checkpoint_that_is_kept(page):
    write_small_data()
    job = [*SMALL, "--validation-split=0.2", "--monitor=accuracy"]
    with started("gradhive", "train", *job) as (_, printed):
        page.goto(printed(r"live page: (\S+)\n"))
        expect(figure(page, "Validation accuracy")).to_contain_text(
            re.compile("; best at step \\d")
        )
        expect(page.locator("#checkpoints")).to_contain_text("best")
    shutil.rmtree("job")

    with started("gradhive", "train", *job, "--export=last") as (_, printed):
        page.goto(printed(r"live page: (\S+)\n"))
        expect(figure(page, "Validation accuracy")).to_contain_text("at step")
        expect(page.locator("#checkpoints .pill")).to_have_count(3)
        assert "best" not in str(page.locator("#checkpoints, #figures").all_inner_texts())
    with started("gradhive", "dashboard", "job") as (_, printed):
        page.goto(printed(r"(http\S+)\n"))
        expect(figure(page, "Validation accuracy")).to_be_visible()
        steps = sorted(int(one.name.split("-")[1]) for one in Path("job/checkpoints").iterdir())
        words = [f"step {steps[-1]:,} · latest", *(f"step {step:,}" for step in steps[-2::-1])]
        expect(page.locator("#checkpoints .pill")).to_have_text(words)


def test_the_page_shows_a_stall_and_drops_a_lost_worker_that_is_scaled_away(page):
    # One long epoch, so that a lost server takes the job back to step 0.
    write_small_data(400_000)
    flags = "--num-workers=3 --min-workers=3 --minibatch-size=2 --silence-timeout=30m".split()
    with started("gradhive", "train", *SMALL, *flags) as (_, printed):
        page.goto(printed(r"live page: (\S+)\n"))
        until(lambda: status()["model_version"] > 500)
        server = process("ps")["pid"]
        os.kill(server, signal.SIGSTOP)
        expect(page.locator("#status")).to_have_text("stalled")
        expect(page.locator("#headline")).to_contain_text("ps 0 isn't answering")
        expect(figure(page, "Samples a second").locator("dd")).to_have_text(re.compile("^0mean"))
        assert status()["stall"] == "ps 0 isn't answering"
        os.kill(server, signal.SIGCONT)
        expect(page.locator("#status")).to_have_text("running")

        os.kill(process("worker", 2)["pid"], signal.SIGKILL)
        row = page.locator("#processes tr", has_text="worker 2")
        expect(row).to_contain_text("lost 1")
        os.kill(server, signal.SIGKILL)
        printed("(loaded the checkpoint)")
        run("gradhive", "scale", "job", "--num-workers=2")
        expect(row).to_have_count(0)
        expect(page.locator("#processes tr")).to_have_count(4)


def test_the_time_left_includes_evaluations(page):
    write_small_data()
    # Each evaluation scores all the data, and comes after two steps.
    flags = ["--validation-data=data.csv", "--evaluation-steps=2", "--export=last"]
    with started("gradhive", "train", *SMALL, *flags) as (_, printed):
        page.goto(printed(r"live page: (\S+)\n"))
        printed(r"step (20):")
        now = status()
        training_alone = (now["records_total"] - now["records_trained"]) / now["samples_per_s"]
        assert now["seconds_left"] > 1.5 * training_alone
        expect(figure(page, "Time left")).to_contain_text(re.compile(r"\d+ d \d+ h"))


def test_zoom_and_theme_last_and_the_page_works_by_keyboard_and_on_a_phone(page):
    write_small_data()
    flags = ["--validation-data=data.csv", "--minibatch-size=1", "--silence-timeout=30m"]
    with started("gradhive", "train", *SMALL, *flags, "--evaluation-steps=19000") as (_, printed):
        url = printed(r"live page: (\S+)\n")
        page.goto(url)
        until(lines)
        worker = process("worker")["pid"]
        os.kill(worker, signal.SIGSTOP)
        plot = page.locator("#loss .u-over")
        box = until(plot.bounding_box)
        page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50, steps=3)
        page.mouse.up()
        expect(page.locator("#span")).to_have_text(re.compile(r"Steps [1-9].* to "))
        span = page.locator("#span").inner_text()
        os.kill(worker, signal.SIGCONT)
        expect(page.locator("#metrics canvas")).to_have_count(1)
        page.locator("#theme").press("Enter")
        assert page.locator("#span").inner_text() == span
        page.locator("#later").press("Enter")
        expect(page.locator("#span")).not_to_have_text(span)
        page.locator("#zoom-reset").press("Enter")
        expect(page.locator("#span")).to_have_text("All steps")
        page.locator("#metrics [role=button]", has_text="auc").press("Enter")
        expect(page.locator("#metrics .u-off", has_text="auc")).to_have_count(1)

        page.set_viewport_size({"width": 375, "height": 700})
        page.reload()
        assert page.evaluate("() => document.documentElement.dataset.theme") == "dark"
        expect(page.locator("#processes tr")).to_have_count(3)
        page.locator("#zoom-in").click()
        expect(page.locator("#span")).to_contain_text("Steps")
        edges = "(cells) => cells.map((cell) => cell.getBoundingClientRect().right)"
        assert max(page.locator("#processes td, #zoom button").evaluate_all(edges)) <= 375
