"""The guard that keeps compilations out of the quick tests."""

import shutil
import subprocess
import sys
from pathlib import Path

TESTS = """
import subprocess
import pytest

@pytest.fixture(scope="module")
def module():
    subprocess.run(["./iree-compile", "model.mlir"])

@pytest.mark.compiles
def test_marked(module):
    pass

def test_shares_a_fixture(module):
    pass

def test_compiles():
    subprocess.run(["./iree-compile", "model.mlir"])

def test_asks():
    subprocess.run(["./iree-compile", "--version"])
"""


def test_an_unmarked_test_that_compiles_fails(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "iree-compile").write_text("#!/bin/sh\n")
    (tmp_path / "iree-compile").chmod(0o755)
    words = [sys.executable, "-m", "pytest", "-q", "-rA"]
    printed = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 failed, 2 passed" in printed
    assert "FAILED test_it.py::test_shares_a_fixture" in printed
    assert "FAILED test_it.py::test_compiles" in printed
    assert "Mark it with @pytest.mark.compiles" in printed
