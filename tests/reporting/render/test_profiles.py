import csv
import io
import json
import re
from dataclasses import replace

from rich.cells import cell_len

from hoistcheck.profiling.records import Peak, TimeRow
from hoistcheck.reporting.model.profile_rows import shown_times
from hoistcheck.reporting.model.settings import By, View
from hoistcheck.reporting.render.markdown import render_report
from hoistcheck.reporting.render.profiles import rate_cells
from hoistcheck.reporting.render.spreadsheet import render_csv
from tests.programs import command
from tests.reporting.render.support import profiled
from tests.reporting.support import AWKWARD, saved, widening


def test_the_terminal_gives_rates_beside_the_peak(tmp_path, capsys):
    text = command(capsys, "report", saved(tmp_path / "r.json", profiled("a", "b")))[1]
    assert re.search(r"\nb +2.00 ms +50.0% +20.0 +1.0 +20% +fused +b.w\n", text)
    assert re.search(r"\n\[runtime\] +1.00 ms +25.0%\ntotal +4.00 ms\n", text)
    assert "peaks at 100.0 GFLOP/s in f32, and reads memory at 10.0 GB/s" in text
    assert re.search(r"\nb +200 B +20.0%\na +100 B +10.0%\n\[gaps\] +700 B", text)


def test_names_stay_text_in_every_format(tmp_path, capsys):
    made = profiled(*AWKWARD, "\x1b[2J", "long/" * 30)
    text = command(capsys, "report", saved(tmp_path / "r.json", made), "--top=0")[1]
    assert max(map(cell_len, text.split("\n"))) <= 80
    assert ("\x1b" in text, len(re.findall(r"^\[red\]bold\[/red\]", text, re.M))) == (False, 4)
    assert "<script>" not in render_report(made, View(top=0))
    rows = list(csv.DictReader(io.StringIO(render_csv(made, View()), newline="")))
    own = [row for row in rows if row["policy"] == "stock"]
    assert sum(int(row["scratch_bytes"]) for row in own if row["kind"] == "scratch") == 6600 + 700
    assert {"'=1+1", "'=1+1.w"} <= {row[key] for row in own for key in ("name", "weight")}
    assert "kind" not in render_csv(widening("a"), View())


def test_groups_keep_all_the_time():
    names = [f"/enc/layer.{n}/{part}/MatMul" for n in range(12) for part in ("q", "fc1")]
    rows = profiled(*names).builds[0].time_rows
    for by, top in (
        (By.WEIGHT, "/enc/layer.11/fc1/MatMul"),
        (By.LAYER, "/enc/layer.11"),
        (By.TYPE, "/enc/layer.*/fc1/MatMul"),
        (By.PLACEMENT, "fused"),
    ):
        shown = shown_times(rows, View(by, top=3))
        assert (shown[0].name, len(shown) <= 5) == (top, True)
        assert round(sum(row.seconds for row in shown), 9) == 0.301


def test_diff_gives_each_layers_change(tmp_path, capsys):
    paths = [
        saved(tmp_path / f"{n}.json", profiled(*names)) for n, names in enumerate(("ab", "bc"))
    ]
    found = json.loads(command(capsys, "diff", *paths, "--json")[1])["diffs"][0]
    assert {row["name"]: row["bytes"] for row in found["scratch_rows"]} == {
        "c": 200,
        "a": -100,
        "b": -100,
    }
    assert found["time_rows"][0] == {
        "name": "c",
        "seconds": 0.002,
        "before_seconds": 0,
        "after_seconds": 0.002,
    }
    assert re.search(r"\nb +2.00 ms +1.00 ms +-1.00 ms\n", command(capsys, "diff", *paths)[1])
    assert (
        "| <code>c</code> |  | 200 B | +200 B |"
        in command(capsys, "diff", *paths, "--markdown=-")[1]
    )
    plain = saved(tmp_path / "plain.json", widening("a"))
    text = command(capsys, "diff", plain, paths[0])[1]
    assert ("Only one side has a profile" in text, "by layer" in text) == (True, False)


def test_an_integer_layer_is_held_to_the_integer_peak():
    row, peak = TimeRow(name="a", seconds=1, flops=200 * 10**9), Peak(100e9, 10e9, 400e9)
    assert rate_cells(row, peak)[2] == "200%"
    assert rate_cells(replace(row, in_integers=True), peak)[2] == "50%"
