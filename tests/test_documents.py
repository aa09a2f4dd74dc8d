"""The README's commands, the docs' policies, and the package as it is installed."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import hoistcheck
from hoistcheck.analysis.records import Reason
from hoistcheck.cli import COMMANDS, compile_main, main
from hoistcheck.policy.loading import policy_from_table
from tests.programs import command

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def demo(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOISTCHECK_NO_CACHE", "1")
    runpy.run_path("examples/demo.py")["write_model"]()


def test_the_readmes_commands(demo, capsys):
    lines = "".join(blocks("README.md", "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("hoistcheck")]
    assert len(commands) >= 6
    for program, *words in commands:
        entry = compile_main if program == "hoistcheck-compile" else main
        status, _, error = command(capsys, *words, entry=entry)
        assert status == 0, error


def test_the_readmes_python(demo, capsys):
    (code,) = blocks("README.md", "python")
    exec(code, {})
    assert "conv1.weight fold inline" in capsys.readouterr().out


def test_the_policies_in_the_docs_load():
    found = blocks("docs/policies.md", "toml")
    assert found
    for text in found:
        assert not policy_from_table(tomllib.loads(text), "docs").is_stock


def test_the_docs_list_every_reason_command_and_page():
    policies, readme = ((ROOT / page).read_text() for page in ("docs/policies.md", "README.md"))
    assert [reason for reason in Reason if f"`{reason}`" not in policies] == []
    manual = readme + "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in COMMANDS if f"hoistcheck {name}" not in manual] == []
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_public_name_exists():
    assert all(getattr(hoistcheck, name) for name in hoistcheck.__all__)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(tmp_path, origin):
    source, target = tmp_path / "source", tmp_path / "installed"
    for folder in ("hoistcheck", "policies"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if origin == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, source], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *words], check=True)
        package = f"git+{source.as_uri()}"
    subprocess.run([*pip, "install", *offline, "--no-compile", "-t", target, package], check=True)
    shutil.rmtree(source)

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(target)}
        return subprocess.check_output(
            [sys.executable, *words], cwd=tmp_path, env=environment, text=True
        )

    assert python("-c", "import hoistcheck; print(hoistcheck.__file__)").startswith(str(target))
    assert "+2,464 bytes net against 1 MiB" in python(ROOT / "examples" / "demo.py")
