import json
import re
from pathlib import Path

import pytest

from tests.programs import command, layers
from tests.reporting.support import build, report, saved, weight, widening
from tests.runtime import support as modules


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Weights of 10, 40 and 90 kB. Stock folds the first two, and widens the third at load."""
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "r.json", widening("a", "b", "[red]c"))


def checks(capsys, *words):
    status, out, _ = command(capsys, "check", *words, "--json")
    document = json.loads(out)
    assert status == (0 if document["passed"] else 1)
    return document["checks"]


@pytest.mark.parametrize(
    ("budget", "limit", "blamed"),
    [
        ("file", 296_000, "b"),
        ("constants", 650_000, "[red]c"),
        ("footprint", 651_000, "[red]c"),
        ("growth", 510_000, "[red]c"),
    ],
)
def test_a_budget_holds_to_the_byte(capsys, budget, limit, blamed):
    [met], [missed] = (
        checks(capsys, "r.json", "--policy=stock", f"--max-{budget}={size}")
        for size in (limit, limit - 1)
    )
    assert (met["excess_bytes"], met["blame"]) == (0, [])
    assert (missed["excess_bytes"], missed["blame"][0]["name"]) == (1, blamed)


def test_the_excess_and_the_weights_to_blame(capsys):
    status, out, _ = command(capsys, "check", "r.json", "--policy=stock", "--max-growth=100%")
    assert status == 1
    assert out.split("\n")[1:5] == [
        "FAIL  growth over source +510.0 kB exceeds max-growth 140.0 kB by 370.0 kB",
        "      (370,000 bytes)",
        "        [red]c: +360.0 kB, load (default)",
        "        b: +120.0 kB, fold (default)",
    ]


def test_stock_is_left_out_beside_other_policies(capsys):
    assert [each["build"] for each in checks(capsys, "r.json", "--max-growth=0")] == [
        "r.json (compact)"
    ]


def test_a_file_with_a_baseline_beside_it(tmp_path, capsys):
    (tmp_path / "ci").mkdir()
    rows = [weight("a"), weight("b", 200), weight("[red]c", 290)]
    saved(tmp_path / "ci" / "old.json", report(build("compact", rows)))
    text = 'version = 1\nmax-file = "1 MiB"\nbaseline = "old.json"\nmax-increase = "4.3%"\n'
    (tmp_path / "ci" / "budgets.toml").write_text(text)
    found = checks(capsys, "r.json", "--budgets=ci/budgets.toml")
    assert [(c["figure"], c["bytes"], c["excess_bytes"]) for c in found] == [
        ("file", 146_000, 0),
        ("file", 5900, 0),
        ("constants", 5900, 134),
        ("footprint", 5900, 91),
    ]
    assert [(b["name"], b["bytes"]) for b in found[2]["blame"]] == [("[red]c", 5900)]
    found = checks(capsys, "r.json", "--budgets=ci/budgets.toml", "--max-increase=5.9kB")
    assert not any(each["excess_bytes"] for each in found)


def test_the_budget_file_in_the_docs(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "ci.md").read_text()
    (tmp_path / "budgets.toml").write_text(re.search("```toml\n(.*?)```", page, re.DOTALL)[1])
    saved(tmp_path / "baseline.json", widening("a"))
    found = checks(capsys, "r.json", "--budgets", "budgets.toml")
    assert [each["budget"] for each in found if each["excess_bytes"]] == ["max-increase"] * 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no budget was given"),
        (["--max-file=5%"], "--max-file: '5%' is not a size"),
        (["--max-growth=-1"], "neither a size nor a percentage"),
        (["--max-increase=0"], "Add --baseline"),
        (["--baseline=r.json"], "Add --max-increase"),
        (["--baseline=no.json", "--max-increase=0"], "no.json does not exist"),
        (["--budgets=typo.toml"], "Did you mean 'max-file'?"),
        (["--max-file=1", "--policy=other"], "no build under other"),
    ],
)
def test_a_budget_that_cannot_be_checked_is_an_error(tmp_path, capsys, words, message):
    (tmp_path / "typo.toml").write_text('version = 1\nmax-files = "1 MB"')
    status, out, err = command(capsys, "check", "r.json", *words)
    assert (status, out) == (2, "") and message in err


@pytest.mark.compiles
def test_a_module(tmp_path, capsys):
    path = modules.build(tmp_path, modules.SCALED)
    [found] = checks(capsys, path, "--max-footprint=32000")
    assert (found["excess_bytes"], found["estimated"]) == (768, False)
    for budget, message in (("growth", "source weights"), ("constants", "cannot be told")):
        status, _, err = command(capsys, "check", path, "--no-run", f"--max-{budget}=1GB")
        assert status == 2 and message in err


@pytest.mark.compiles
def test_a_cross_build_is_checked_by_its_estimates(tmp_path, capsys):
    words = [layers(tmp_path, "w"), "--policy=small-file", "--iree-hal-target-device=hip"]
    words += ["--iree-rocm-target=gfx1100", "--no-run", "--max-constants=20kB"]
    [found] = checks(capsys, *words)
    assert (found["bytes"], found["estimated"]) == (4096 + 256 + 16384, True)
    assert found["blame"][0]["name"] == "w"
