"""Options and guards that hold for every test."""

import os
import sys
from pathlib import Path

import pytest

COMPILERS = {"iree-compile", "hoistcheck-compile"}
QUESTIONS = {"--version", "--help", "--help-hidden", "--help-list-hidden", os.devnull}


def pytest_addoption(parser):
    parser.addoption(
        "--aarch64",
        action="store_true",
        help="also run the kernels on AArch64, under qemu-user",
    )


def pytest_configure(config):
    guard = CompilerGuard()
    config.pluginmanager.register(guard)
    sys.addaudithook(guard.audit)


class CompilerGuard:
    """Fails a test that compiles without the mark `compiles`, so that the quick tests stay quick.

    Asking the compiler for its version, its flags or a target's features is not compiling.
    """

    def __init__(self):
        self.test = None
        self.compilations = 0
        self.compiling_fixtures = set()

    def audit(self, event, arguments):
        if event != "subprocess.Popen" or not self.test:
            return
        program, *words = map(os.fsdecode, arguments[1])
        if Path(program).stem in COMPILERS and QUESTIONS.isdisjoint(words[:1]):
            self.compilations += 1
            self.require_mark("starts the compiler")

    def require_mark(self, deed):
        if not self.test.get_closest_marker("compiles"):
            pytest.fail(f"This test {deed}. Mark it with @pytest.mark.compiles.", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.test = item
        try:
            return (yield)
        finally:
            self.test = None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        before = self.compilations
        value = yield
        if self.compilations > before and fixturedef.scope != "function":
            self.compiling_fixtures.add((fixturedef.baseid, fixturedef.argname))
        return value

    def pytest_runtest_call(self, item):
        """A shared fixture compiles only for its first test, which may have had the mark."""
        for home, name in self.compiling_fixtures:
            if name in item.fixturenames and item.nodeid.startswith(home):
                self.require_mark(f"uses the fixture `{name}`, which compiles")
