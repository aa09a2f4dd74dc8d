import csv
import io
import re
from dataclasses import replace

import pytest

from hoistcheck.policy.loading import load_policy
from hoistcheck.support.terminal import Screen
from hoistcheck.support.units import parse_duration
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Recipe
from hoistcheck.tuning.views import terminal
from hoistcheck.tuning.views.plot import to_html
from hoistcheck.tuning.views.policy_file import write_policy
from hoistcheck.tuning.views.spreadsheet import to_csv
from tests.tuning.support import ALL_WEIGHTS, Formula, search

NASTY = '=1+1<script>"[red]\n\x1b[2J'


@pytest.fixture(scope="module")
def evaluator():
    slow = {"fused": 2, "just-in-time": 2, "compiler": 3}
    return Formula({"a": slow, "b": slow}, tiling=0.5, flags=Flags(("--iree-opt-level=O2",)))


@pytest.fixture(scope="module")
def tuning(evaluator):
    return replace(
        search(evaluator, Limits(constants_bytes=2 * ALL_WEIGHTS), trials=8), model=NASTY
    )


def test_the_policy_file_holds_the_winner_and_all_flags(evaluator, tuning, tmp_path):
    path, recipe = tmp_path / "tuned.toml", tuning.winner.recipe
    nasty = replace(recipe, notes=(NASTY,) * len(recipe.notes))
    write_policy(replace(tuning, winner=replace(tuning.winner, recipe=nasty)), path)
    policy = load_policy(path)
    assert policy.overrides
    assert policy.flags == ("--iree-opt-level=O2", *recipe.flags)
    assert evaluator.methods(Recipe("", {"version": 1, "extends": str(path)})) == evaluator.methods(
        recipe
    )
    assert f"# {tuning.winner.name} is the fastest trial that fits" in path.read_text()


def test_the_plot_marks_the_front_and_keeps_text_as_text(tuning):
    page = to_html([tuning], NASTY, verdicts=True)
    assert "<script" not in page
    assert "\x1b" not in page
    assert page.count("<circle") == len(tuning.trials)
    corners = re.search(r'class="steps" d="([^"]*)"', page)[1].count("V") + 1
    assert corners == len(tuning.front)
    assert page.count('<g class="winner">') == 1


def test_csv_has_exact_figures_and_no_formula(tuning):
    rows = list(csv.DictReader(io.StringIO(to_csv([tuning]))))
    assert [int(row["constants_bytes"]) for row in rows] == [
        trial.constants_bytes for trial in tuning.trials
    ]
    assert {row["trial"] for row in rows if row["front"].lower() == "true"} == set(tuning.front)
    assert rows[0]["model"].startswith("'=1+1")


def test_the_table_fits_a_terminal(tuning, capsys):
    terminal.print_trials(Screen(), tuning)
    terminal.print_layers(Screen(), tuning)
    terminal.print_verdict(Screen(), tuning)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    assert "[red]" in text
    assert re.search(r"\n3 shape a +fused +333 us +fold +167 us\n", text)
    assert "\x1b" not in text
    assert re.search(r"\nstock +4.8 MB +4.8 MB +4.8 MB +~5.00 ms +over\n", text)


@pytest.mark.parametrize(
    ("text", "seconds"), [("20ms", 0.02), ("1.5 S", 1.5), ("300µs", 3e-4), ("10min", 600)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["20", "-1s", "nan", "1,5s", "5 MB", ""])
def test_a_latency_needs_a_number_and_a_unit(text):
    with pytest.raises(ValueError, match="is not a time"):
        parse_duration(text)
