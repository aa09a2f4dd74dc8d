"""What users stored with earlier releases opens whole, and today's JSON has all of its keys.

The samples are as each commit wrote them. Never write them again: add a folder for a new release.
"""

import json
import shutil
import subprocess
import tomllib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import hoistcheck
from hoistcheck.artifacts.runtime_tools import find_tool
from hoistcheck.tuning.experiment_file import read_grid
from hoistcheck.tuning.search.trial_log import TrialLog
from tests.programs import command
from tests.reporting.support import accounted

RELEASES = ("a08eefd", "022a436")
first, second = (pytest.mark.parametrize("samples", [name], indirect=True) for name in RELEASES)
NO_TIME = ("--timeout=0", "--sample-time=0")


@pytest.fixture(autouse=True, params=RELEASES)
def samples(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "samples"))


def stored(name):
    return json.loads(Path(name).read_bytes())


def printed(capsys, *words):
    status, out, error = command(capsys, *words, "--json")
    assert status == 0, error
    return json.loads(out)


def leaves(value, path=()):
    """Returns each value of a document by its path."""
    if isinstance(value, dict | list | tuple) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {p: v for key, item in items for p, v in leaves(item, (*path, key)).items()}
    return {path: list(value) if isinstance(value, tuple) else value}


def keys(document):
    paths = [tuple(key for key in path if isinstance(key, str)) for path in leaves(document)]
    return {path[:length] for path in paths for length in range(len(path) + 1)}


def assert_holds(document, earlier):
    found, expected = leaves(document), leaves(earlier)
    assert {path: found.get(path, "gone") for path in expected} == expected


@first
def test_a_policy():
    policy = hoistcheck.load_policy("policy.toml")
    rules = {rule.name: rule for rule in policy.rules}
    assert (policy.widen, policy.scratch_limit) == ("fused", 2 << 20)
    assert (rules["size"].threshold, rules["duplicate"].tolerance) == (256 << 10, 8 << 10)
    assert (policy.costs.scratch_ns, policy.costs.fused_scalar_ns) == (0.3, 0.5)
    [override] = policy.overrides
    assert (override.type, override.consumer) == (("i8",), ("matmul",))
    assert override.widen == "just-in-time"


@second
def test_a_policy_with_tiles_and_costs():
    policy = hoistcheck.load_policy("policy.toml")
    assert (policy.widen, policy.tile, policy.overrides[0].tile) == ("packed", "6x2", "4x1")
    assert (policy.costs.packed_ns, policy.costs.fused_row_ns) == (0.05, 0.1)


def test_a_tuned_policy():
    policy = hoistcheck.load_policy("tuned.toml")
    saved = tomllib.loads(Path("tuned.toml").read_text())
    assert (policy.is_stock, list(policy.flags)) == (saved["extends"] == "stock", saved["flags"])


def test_a_saved_report(capsys):
    accounted(stored("report.json"))
    assert_holds(printed(capsys, "report", "report.json"), stored("report.json"))
    views = ("--html=r.html", "--markdown=r.md", "--csv=r.csv")
    status, out, _ = command(capsys, "report", "report.json", *views)
    assert (status, "16.9 kB" in out) == (0, True)
    assert all("model.mlir:4:9" in Path(view.split("=")[1]).read_text() for view in views[::2])
    diffs = printed(capsys, "diff", "report.json", "report.json")["diffs"]
    assert [diff["change"]["footprint_bytes"] for diff in diffs] == [0, 0]


def test_budgets(capsys):
    checks = printed(capsys, "check", "report.json", "--budgets=budgets.toml")["checks"]
    assert [(check["budget"], check["bytes"], check["limit_bytes"]) for check in checks] == [
        ("max-constants", 16896, 24_000),
        ("max-footprint", 18944, 1_000_000),
        ("max-growth", 0, 337),
        *[("max-increase", 0, 1000)] * 3,
    ]


@first
def test_checks_and_diffs_keep_their_keys(capsys):
    _, out, _ = command(capsys, "check", "report.json", "--max-constants=1", "--json")
    assert_holds(json.loads(out)["checks"], stored("check.json")["checks"])
    assert keys(stored("check.json")) <= keys(json.loads(out))
    diff = printed(capsys, "diff", *["report.json"] * 2, "--policy=stock", "--policy=compact")
    assert keys(stored("diff.json")) - keys(diff) == set()


def test_an_experiment():
    grid = read_grid(Path("experiment.toml"))
    assert (grid.title, len(grid.models)) == ("Thresholds", 1)
    assert [recipe.table["extends"] for recipe in grid.recipes] == ["stock", *["size-only"] * 2]
    sizes = [recipe.table["rules"]["size"]["threshold"] for recipe in grid.recipes[1:]]
    assert sizes == [0, "1 MiB"]


def test_a_trial_log():
    path = Path("tuned.trials.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    trials, own = TrialLog(path, lines[0]["study"], lines[0]["goal"]).read()
    assert own == 3
    assert_holds([asdict(trial) for trial in trials], [line["trial"] for line in lines])


@first
def test_an_export_with_its_results(capsys):
    tuning = printed(capsys, "tune", "--results=export", "--max-constants=20kB", "-o", "new.toml")
    assert keys(stored("tuning.json")) - keys(tuning) == set()
    assert tuning["winner"] == "compact"
    assert [trial["footprint_bytes"] for trial in tuning["trials"]] == [67584, 18944, 67584]
    assert not hoistcheck.load_policy("new.toml").is_stock


@second
def test_an_export_with_its_layers(capsys):
    tuning = printed(capsys, "tune", "--results=export", "--max-constants=20kB", "-o", "new.toml")
    assert [trial["status"] for trial in tuning["trials"]] == ["ok"] * 3
    variants = [variant for layer in tuning["layers"] for variant in layer["variants"]]
    assert [variant["seconds"] is not None for variant in variants] == [True] * 8
    assert not hoistcheck.load_policy("new.toml").is_stock


@pytest.mark.compiles
def test_a_compiled_module(capsys):
    measured = printed(capsys, "measure", "export/trial02.vmfb", "--no-run")
    size = Path("export/trial02.vmfb").stat().st_size
    assert (measured["file_bytes"], measured["embedded_bytes"]) == (size, 16896)


@pytest.mark.compiles
def test_a_plan_keeps_its_keys_and_ids(capsys):
    earlier = stored("plan.json")
    plan = printed(capsys, "analyze", "model.mlir", *earlier["flags"])
    assert keys(earlier) - keys(plan) == set()
    assert plan["schema"] == earlier["schema"]
    assert plan["candidates"][0]["id"] == earlier["candidates"][0]["id"]


@pytest.mark.compiles
def test_a_report_keeps_its_keys_and_rows(capsys):
    earlier = stored("report.json")
    words = ["--rounds=1", "--sample-time=0", *earlier["arguments"]]
    words += ["--profile"] if earlier["builds"][0].get("time_rows") else []
    report = printed(capsys, "report", "model.mlir", *words)
    assert keys(earlier) - keys(report) == set()
    assert report["schema"] == earlier["schema"]
    for now, then in zip(report["builds"], earlier["builds"], strict=True):
        assert now["rows"][0]["id"] == then["rows"][0]["id"]


@second
@pytest.mark.compiles
def test_a_module_is_called_by_its_names():
    module = hoistcheck.load("named.vmfb")
    assert module.inputs == (("t1", np.float32, (1, 2, 64)),)
    x = np.random.default_rng(0).random((1, 2, 64), np.float32)
    np.save("x.npy", x)
    words = "--module=named.vmfb", "--function=main", "--input=@x.npy", "--output=@y.npy"
    subprocess.run([find_tool("iree-run-module"), *words], check=True)
    np.testing.assert_array_equal(module.run({"t1": x})["t5"], np.load("y.npy"), strict=True)


@first
@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["check", "report.json", "--max-constants=16896"], 0),
        (["check", "report.json", "--max-constants=16895"], 1),
        (["tune", "--results=export", "--max-constants=1kB"], 1),
        (["check", "absent.json", "--max-constants=1"], 2),
        (["check", "report.json", "--budgets=policy.toml"], 2),
        pytest.param(["compile", "bad.mlir", "-o", "out.vmfb"], 1, marks=pytest.mark.compiles),
        pytest.param(["measure", "export/trial02.vmfb", *NO_TIME], 3, marks=pytest.mark.compiles),
    ],
)
def test_exit_codes(capsys, words, status):
    Path("bad.mlir").write_text("func.func @main() { unknown.op }")
    assert command(capsys, *words)[0] == status
