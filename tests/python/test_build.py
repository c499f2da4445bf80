"""What is checked before gradhive is built."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT, run

CHECK = [sys.executable, ROOT / "scripts/check_machine.py"]


TOOLS = {"cargo": "Rust", "cc": "a C compiler", "c++": "a C++ compiler", "perl": "Perl"}


@pytest.mark.parametrize(("absent", "told"), TOOLS.items())
def test_a_missing_compiler_is_named(absent, told):
    for name in {*TOOLS, "make"} - {absent}:
        Path(name).symlink_to(shutil.which(name))
    said = run(*CHECK, code=1, env={"PATH": os.getcwd(), "CARGO_TARGET_DIR": os.getcwd()}).stderr
    assert f"it needs {told}, and `{absent}` is not on PATH" in said and said.count("error") == 1


def test_an_old_rust_is_named(monkeypatch):
    Path("cargo").write_text("#!/bin/sh\necho cargo 1.65.0")
    Path("cargo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}:{os.environ['PATH']}")
    assert "or later, and this is 1.65" in run(*CHECK, code=1).stderr


def test_another_platform_is_named():
    assert "this is Linux on i686" in run("setarch", "i686", *CHECK, code=1).stderr


@pytest.mark.usefixtures("namespaces")
def test_a_small_disk_is_named_and_nothing_is_fetched(monkeypatch):
    Path("small").mkdir()
    monkeypatch.setenv("CARGO_TARGET_DIR", f"{os.getcwd()}/small/target")
    monkeypatch.setenv("XDG_CACHE_HOME", f"{os.getcwd()}/small")
    monkeypatch.delenv("LIBTORCH", raising=False)
    on_small = ["unshare", "-rmn", "sh", "-c", 'mount -t tmpfs -o size=1m none small && "$@"', "sh"]
    assert "point CARGO_TARGET_DIR at another disk" in run(*on_small, *CHECK, code=1).stderr
    # With -S this Python has no torch of its own.
    find = [sys.executable, "-S", ROOT / "scripts/find_libtorch.py"]
    said = run(*on_small, *find, code=1).stderr
    assert "point XDG_CACHE_HOME at another disk" in said and "the build 4 GB more" in said


def test_only_a_first_build_says_how_long_it_takes(monkeypatch):
    monkeypatch.setenv("CARGO_TARGET_DIR", os.getcwd())
    assert "The first build takes about" in run(*CHECK).stderr
    Path("release").mkdir()
    Path("release/gradhive").touch()
    assert run(*CHECK).stderr == ""
