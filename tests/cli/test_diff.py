import json
import re
from dataclasses import replace

import pytest

from tests.programs import command
from tests.reporting.support import STEADY, build, report, saved, weight, widening
from tests.runtime import support as modules


@pytest.fixture
def diff(tmp_path, capsys):
    def run(before, after, *words):
        paths = saved(tmp_path / "a.json", before), saved(tmp_path / "b.json", after)
        status, out, err = command(capsys, "diff", *paths, *words)
        assert (status, err) == (0, "")
        return added_up(out) if "--json" in words else out

    return run


def added_up(text):
    found = json.loads(text)["diffs"]
    for each in found:
        assert sum(row["file_bytes"] for row in each["rows"]) == each["change"]["file_bytes"]
        memory = sum(row["memory_bytes"] for row in each["rows"])
        assert each["change"]["constants_bytes"] in (memory, None)
    return found


def test_rows_have_signs_and_changed_decisions_are_called_out(diff):
    before = report(build("p", [weight("same"), weight("moved"), weight("gone", 10)]))
    after = report(build("p", [weight("same"), weight("moved", 100, "load"), weight("new", 20)]))
    [found] = diff(before, after, "--json")
    changes = {row["name"]: row["memory_bytes"] for row in found["rows"]}
    assert changes == {"moved": 40_000, "new": 400, "gone": -100}
    assert [(d["name"], d["before"], d["after"]) for d in found["decisions"]] == [
        ("moved", "inline", "load")
    ]
    text = diff(before, after)
    assert "Changed: file +300 B, constants +40.3 kB, footprint +40.3 kB. 1 decision" in text
    assert re.search(r"\nmoved +inline +bit-extension +load +default +\+40.0 kB\n", text)
    assert "| <code>gone</code> | i8 | -100 B | -100 B |" in diff(before, after, "--markdown=-")


def test_unnamed_weights_are_matched_by_content_and_then_by_place(diff):
    def unnamed(*rows):
        return report(build("p", [replace(weight(name), id=id_) for name, id_ in rows]))

    before = unnamed(("a.mlir:4:9", "data:1"), ("a.mlir:9:9", "data:2"), ("a.mlir:20:9", "data:3"))
    after = unnamed(("b.mlir:9:9", "data:1"), ("b.mlir:14:9", "data:2"), ("b.mlir:20:9", "data:4"))
    assert "No size changed." in diff(before, after)


def test_a_weight_whose_chain_changed_is_still_called_out(diff):
    other = replace(weight("w", 100, "fold"), candidate="another")
    [found] = diff(report(build("p", [weight("w")])), report(build("p", [other])), "--json")
    assert [(d["after"], d["net_bytes"]) for d in found["decisions"]] == [("fold", 30_000)]


def test_which_builds_are_compared(diff):
    both, other = widening("a", "b"), report(build("tuned.toml", [weight("a")]))

    def pairs(*arguments):
        return [(d["before"]["policy"], d["after"]["policy"]) for d in diff(*arguments, "--json")]

    assert pairs(both, both) == [("stock", "stock"), ("compact", "compact")]
    assert pairs(both, both, "--policy=compact") == [("compact", "compact")]
    assert pairs(both, both, "--policy=stock", "--policy=compact") == [("stock", "compact")]
    assert pairs(both, other) == [("compact", "tuned.toml")]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"times": [time * 1.03 for time in STEADY]}, "no measurable difference, inside the noise"),
        ({"times": [time * 1.5 for time in STEADY]}, "slower (1.50x)"),
        ({"times": [3.0, 3.1]}, "too few rounds"),
        ({"times": [time * 2 for time in STEADY], "driver": "local-task"}, "the drivers differ"),
    ],
)
def test_latency(diff, changes, said):
    assert said in diff(report(build("p", [])), report(build("p", [], **changes)))


@pytest.mark.compiles
def test_modules(tmp_path, capsys):
    before = modules.build(tmp_path, modules.SCALED, name="before")
    after = modules.build(tmp_path, modules.PARAMETER_DIES, name="after")
    archive = modules.write_irpa(tmp_path / "w.irpa", {"w": modules.WEIGHT})
    words = [before, after, f"--parameters={archive}", "--rounds=1", "--sample-time=0", "--json"]
    [found] = added_up(command(capsys, "diff", *words)[1])
    assert found["change"]["file_bytes"] == after.stat().st_size - before.stat().st_size
    assert (found["change"]["embedded_bytes"], found["change"]["load_bytes"]) == (-16384, 16384)
    assert {row["name"]: row["parameter_bytes"] for row in found["rows"]}["w"] == 4096
    assert found["latency"]["verdict"] == "too few rounds to tell"

    earlier = saved(tmp_path / "r.json", widening("a"))
    [found] = added_up(command(capsys, "diff", earlier, before, "--no-run", "--json")[1])
    assert (found["change"]["embedded_bytes"], found["change"]["load_bytes"]) == (6384, None)
    assert all(row["made_up"] for row in found["rows"])

    after.write_bytes(after.read_bytes()[:3000])
    status, out, err = command(capsys, "diff", before, after)
    assert (status, out, err.count("\n")) == (2, "", 1) and "cut off" in err
