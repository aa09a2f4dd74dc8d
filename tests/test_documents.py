"""The manual against the program, and the package as it is installed.

`make test-guides` runs the pages that download something.
"""

import argparse
import ast
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module, metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import hoistcheck
from hoistcheck.analysis.records import Reason
from hoistcheck.cli import COMMANDS
from hoistcheck.policy.loading import policy_from_table
from tests.programs import command
from tools import pages

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
MANUAL = sorted(ROOT.glob("docs/*.md"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def demo(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    runpy.run_path("examples/demo.py")["write_model"]()


VARYING = re.compile(
    r"^peak RSS(.|\n)*^load time.*"
    r"|^(file|footprint|  scratch|compact against) .*"
    r"|^Latency of (.|\n)*"
    r"|takes the footprint from[^:]*"
    r"|(?<=packed) \d+x\d",
    re.MULTILINE,
)


def portable(output):
    """Returns an output's words to two digits, less what depends on the clock or on the CPU."""
    text = VARYING.sub("", output)
    return re.sub(r"\d+\.\d", lambda number: f"{float(number[0]):.2g}", text).split()


@pytest.mark.compiles
@pytest.mark.parametrize("page", ["README.md", "docs/policies.md"])
def test_a_pages_commands_print_what_it_shows(demo, capsys, page):
    text = (ROOT / page).read_text()
    writes_the_model, *steps = pages.read_steps(text)
    assert writes_the_model.command.startswith("python examples/demo.py --model-only")
    assert steps
    for step in steps:
        status, printed, error = command(capsys, *shlex.split(step.command)[1:])
        assert status == 0, error
        shown = text[step.output]
        assert portable(pages.shown_like(shown, printed)) == portable(shown)


@pytest.mark.compiles
def test_the_python_example(demo, capsys):
    (code,) = blocks("docs/api.md", "python")
    exec(code, {})
    assert "conv1.weight fold inline" in capsys.readouterr().out


def test_a_page_takes_the_output_of_its_commands(tmp_path):
    page = (
        "```sh\nword=b\n```\n```console\n$ echo a \\\n  $word\nold\n$ {}\nold\n...\n```\n"
    ).format(r"printf 'c\n\nd\n'")
    steps = pages.read_steps(page)
    updated = pages.with_outputs(page, steps, pages.run_steps(steps, tmp_path))
    assert updated == page.replace("old", "a b", 1).replace("old", "c")
    with pytest.raises(subprocess.CalledProcessError):
        pages.run_steps(pages.read_steps("```console\n$ false\n$ true\n```\n"), tmp_path)


def test_the_policies_in_the_docs_load():
    found = blocks("docs/policies.md", "toml")
    assert found
    for text in found:
        assert not policy_from_table(tomllib.loads(text), "docs").is_stock


@pytest.mark.parametrize(
    ("page", "language", "example"),
    [
        ("docs/cmake.md", "cmake", "cmake/CMakeLists.txt"),
        ("docs/pytorch.md", "python", "export_torch.py"),
    ],
)
def test_a_guide_quotes_its_example(page, language, example):
    assert blocks(page, language)[0] in (ROOT / "examples" / example).read_text()


def test_the_docs_list_every_reason_page_and_public_name():
    policies, api = ((ROOT / "docs" / page).read_text() for page in ("policies.md", "api.md"))
    assert [reason for reason in Reason if f"`{reason}`" not in policies] == []
    assert {page.name for page in MANUAL if f"(docs/{page.name})" not in README} == {"index.md"}
    assert {name for name in hoistcheck.__all__ if f"::: hoistcheck.{name}\n" not in api} == {
        "__version__"
    }
    assert all(getattr(hoistcheck, name) for name in hoistcheck.__all__)


def test_the_reference_lists_every_command_and_option():
    page, options = (ROOT / "docs" / "commands.md").read_text(), set()
    for name in COMMANDS:
        assert f"`hoistcheck {name} " in page
        parser = argparse.ArgumentParser()
        import_module(f"hoistcheck.cli.{name}").add_arguments(parser)
        options |= {flag for action in parser._actions for flag in action.option_strings}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", page)) == options - {"-h", "-o"}


def test_the_make_targets_and_links_outside_the_manual_exist():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    outside = README + "".join((ROOT / n).read_text() for n in ("CONTRIBUTING.md", "CHANGELOG.md"))
    everything = outside + "".join(page.read_text() for page in MANUAL)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)(?:`|  )", everything, re.MULTILINE)) <= targets
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", outside):
        headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE)
        assert anchor in {"", *(heading.lower().replace(" ", "-") for heading in headings)}


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = project["dependencies"] + [
        each for extra in extras.keys() - {"bench", "dev"} for each in extras[extra]
    ]
    declared = {canonicalize_name(Requirement(each).name) for each in listed}
    imported = set()
    for path in (ROOT / "hoistcheck").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = metadata.packages_distributions()
    for name in imported - sys.stdlib_module_names - {"hoistcheck"}:
        assert declared & set(map(canonicalize_name, providers.get(name, [name]))), name


def files_in(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


@pytest.mark.compiles
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_has_every_file_and_builds_with_kernels(tmp_path, origin):
    source, target = tmp_path / "source", tmp_path / "installed"
    for folder in ("hoistcheck", "policies"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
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
    policies = {"policies" / path for path in files_in(ROOT / "policies")}
    assert files_in(target / "hoistcheck") == files_in(ROOT / "hoistcheck") | policies

    def python(*words):
        paths = [str(target), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        return subprocess.check_output(
            [sys.executable, *words], cwd=tmp_path, env=environment, text=True
        )

    assert python("-c", "import hoistcheck; print(hoistcheck.__file__)").startswith(str(target))
    if origin == "wheel":
        printed = python(ROOT / "examples" / "demo.py")
        assert "+2,464 bytes net against 1 MiB" in printed
        assert re.search(r"conv use +packed", printed)
    else:
        python(ROOT / "examples" / "demo.py", "--model-only")
        demand = 'version = 1\nextends = "compact"\n[[override]]\nname = "*"\nwiden = "packed"\n'
        (tmp_path / "packed.toml").write_text(demand)
        words = ["build/model.mlir", "--policy=packed.toml", "-o", "model.vmfb"]
        python(target / "bin" / "hoistcheck", "compile", *words)
        assert (tmp_path / "model.vmfb").stat().st_size < 350_000
