"""Fixtures for tests that run the real compiler. None of them touches the user's cache."""

import json
import shlex
import tempfile
import time
from pathlib import Path

import pytest

from hoistcheck.cli import main
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.frontend.source import open_source
from hoistcheck.policy.loading import load_policy
from hoistcheck.support.errors import HoistcheckError
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.executors import pool
from hoistcheck.tuning.executors.jobs import Answer, Compile
from tests.tuning.support import layer


@pytest.fixture(autouse=True)
def sandbox(tmp_path, tmp_path_factory, monkeypatch):
    """Works in a folder with model.mlir. The tests share a cache, to compile each module once."""
    for name in ("NO_CACHE", "CACHE_SIZE", "IREE_COMPILE", "POLICY"):
        monkeypatch.delenv(f"HOISTCHECK_{name}", raising=False)
    monkeypatch.setenv("HOISTCHECK_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.mlir").write_text(layer())
    return temporary


@pytest.fixture
def in_process(monkeypatch):
    """Does the local pool's jobs without starting an interpreter for each."""

    def perform(job, folder, *_):
        folder.mkdir(exist_ok=True)
        try:
            return Answer(job.do(folder))
        except HoistcheckError as error:
            return Answer(error=error)

    monkeypatch.setattr(pool, "perform", perform)
    monkeypatch.setattr(pool, "_MOST_BY_DEFAULT", 1)


def spy_on_compiler(folder, monkeypatch, cases=""):
    """Has iree-compile note its arguments, and act on some first. Returns the reader of them."""
    script, calls = folder / "iree-compile", folder / "calls"
    calls.touch()
    script.write_text(
        f'#!/bin/sh\necho "$*" >> {shlex.quote(str(calls))}\n'
        f'case "$*" in {cases} esac\n'
        f'exec {shlex.quote(str(Compiler.find().path))} "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("HOISTCHECK_IREE_COMPILE", str(script))

    def take():
        lines = calls.read_text().splitlines()
        calls.write_text("")
        return [line for line in lines if " -o " in line]

    return take


def run_json(capsys, *words, status=0):
    capsys.readouterr()
    found = main([*words, "--json"])
    printed = capsys.readouterr()
    assert found == status, printed.err
    return json.loads(printed.out)


def wait_for(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.02)
    pytest.fail("it never happened")


def stock_job(*flags):
    return Compile(
        source=open_source(Path("model.mlir"), OnnxOptions(), Path()),
        flags=Flags(flags),
        compiler=Compiler.find(),
        policy=load_policy("stock"),
    )
