"""The manual's pages, run as a reader would run them, and their links.

A comment before a block says what to do with it: `<!-- file: NAME -->` saves it,
`<!-- append: NAME -->` adds it to a file, and `<!-- not run -->` passes over it. A `text` block
holds lines that the block before it must print.
"""

import os
import re
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import ROOT, run

# In order, since later pages use the files and the jobs of earlier ones.
PAGES = """
    tutorial training evaluation data models predicting serving retrieval
    recovery allreduce cluster python notebooks
"""
MAKE_LOG = ROOT / "examples/tutorial/make_log.py"
BLOCK = re.compile(r"^(?:<!-- ([^\n]*?) -->\n)?```(\w*)\n(.*?)^```", re.M | re.S)
SCORE = re.compile(r"(.*\s)(\d\.\d{4})")


def assert_prints(expected, printed):
    lines = iter(printed.splitlines())
    for line in expected.splitlines():
        # Another kind of CPU may round a score differently.
        score = SCORE.fullmatch(line)
        start = score[1] if score else line
        found = next((own for own in lines if own.startswith(start)), None)
        assert found is not None, f"{line!r} is not in:\n{printed}"
        if score:
            assert float(found[len(start) :]) == pytest.approx(float(score[2]), abs=0.002)


def on_a_free_port(code):
    """Two tests serve at once, and the machine may have something else on the default port."""
    if "gradhive serve " in code and "--port" not in code:
        code = code.replace("gradhive serve ", "gradhive serve --port 8080 ")
    with ExitStack() as held:
        for usual in ("8080", "8081", "8082"):
            port = held.enter_context(socket.create_server(("localhost", 0))).getsockname()[1]
            code = re.sub(rf"(--port |localhost:){usual}\b", rf"\g<1>{port}", code)
    return code


def follow(page):
    printed, program = "", ""
    for note, language, code in BLOCK.findall(page.read_text()):
        verb, _, name = note.partition(": ")
        if verb in ("file", "append"):
            with open(name, "w" if verb == "file" else "a") as file:
                file.write(code)
        elif note == "not run":
            continue
        elif language == "sh":
            printed = run("bash", "-ec", f"exec 2>&1\n{on_a_free_port(code)}").stdout
            if ":predict" in code:
                assert '{"predictions":[{"probability":0.' in printed
        elif language == "text":
            assert_prints(code, printed)
        elif language == "python":
            program += code
    # As in a notebook, a page's blocks share their variables and have no file.
    if program:
        run(sys.executable, "-c", program)


def test_the_readme_and_the_page_on_scripts_work_as_written():
    os.symlink(ROOT / "examples", "examples")
    Path("clicks.csv").write_text("mine")
    assert "with other data" in run(sys.executable, MAKE_LOG, code=1).stderr
    assert Path("clicks.csv").read_text() == "mine"
    Path("clicks.csv").unlink()
    run(sys.executable, MAKE_LOG)
    os.symlink("next_day.csv", "new.csv")
    follow(ROOT / "README.md")
    follow(ROOT / "docs/run.md")
    assert Path("scores.csv").exists() and Path("jobs/census/model").exists()


def test_the_tutorial_and_the_pages_that_build_on_it_work_as_written():
    os.symlink(ROOT / "examples", "examples")
    for page in PAGES.split():
        follow(ROOT / f"docs/{page}.md")
    assert Path("scores.parquet").exists() and Path("jobs/next-day/model").exists()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
