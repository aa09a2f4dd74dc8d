"""The search, with a formula in place of the compiler and the clock."""

import json
import logging
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tomlkit

from hoistcheck import Placement
from hoistcheck.policy.model import BUILT_IN
from hoistcheck.runtime.records import Interval
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.toolchain.flags import Flags
from hoistcheck.toolchain.targets import TargetKind
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Layer, Recipe, Setting, Variant
from hoistcheck.tuning.search import proposals, study
from hoistcheck.tuning.search.contenders import FLAGS, Survey, contenders, recipe_for
from hoistcheck.tuning.search.evaluator import Reading
from hoistcheck.tuning.search.trial_log import TrialLog
from hoistcheck.tuning.views import wording
from hoistcheck.tuning.views.policy_file import write_policy
from tests.tuning import support
from tests.tuning.support import ALL_WEIGHTS, GROUP_FOLDED, Formula, failed, search

ONE_GROUP = Limits(constants_bytes=ALL_WEIGHTS + GROUP_FOLDED)
SLOW_INLINE = {"fused": 2.0, "just-in-time": 2.1, "compiler": 2.4}


def planted(quick, slow):
    """Against the cost model, one group is quick through scratch and one is worth storing."""
    return {quick: {"just-in-time": 0.5}, slow: SLOW_INLINE}


def names(tuning):
    return [trial.name for trial in tuning.trials]


PLANTED_SECONDS = (1 + 0.5 + 1.0 + 1.1 + 1.1) / 1000


@pytest.mark.parametrize(("quick", "slow"), ["ac", "db", "ba", "cd"])
def test_finds_a_planted_optimum(quick, slow):
    evaluator = Formula(planted(quick, slow))
    tuning = search(evaluator, ONE_GROUP, trials=16)
    methods = evaluator.methods(tuning.winner.recipe)
    assert (methods[f"{quick}0"], methods[f"{slow}0"]) == ("just-in-time", "fold")
    assert evaluator.seconds(tuning.winner.recipe) == pytest.approx(PLANTED_SECONDS)
    assert len({trial.fingerprint for trial in tuning.trials}) == len(tuning.trials) <= 16


@pytest.mark.parametrize("seed", range(6))
def test_finds_it_under_noise_and_drift(seed):
    evaluator = Formula(planted("a", "c"), noise=0.04, drift=0.15, seed=seed, width=1 + seed % 2)
    methods = evaluator.methods(search(evaluator, ONE_GROUP, trials=16).winner.recipe)
    assert (methods["a0"], methods["c0"]) == ("just-in-time", "fold")


def test_refines_under_the_flags_that_pay():
    evaluator = Formula({"b": SLOW_INLINE}, tiling=0.3)
    winner = search(evaluator, ONE_GROUP).winner
    assert winner.recipe.flags == FLAGS["tiling"]
    assert evaluator.methods(winner.recipe)["b0"] == "fold"


def test_stores_the_part_of_a_group_that_there_is_room_for():
    evaluator = Formula({"b": SLOW_INLINE})
    winner = search(evaluator, Limits(constants_bytes=ALL_WEIGHTS + 600_000)).winner
    assert [name for name, how in evaluator.methods(winner.recipe).items() if how == "fold"] == [
        "b0",
        "b1",
    ]


def test_recovers_from_a_bad_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = [{"name": "*", "widen": "compiler"}]
    Path("bad.toml").write_text(
        tomlkit.dumps({"version": 1, "extends": "compact", "override": overrides})
    )
    evaluator = Formula(planted("a", "c"))
    tuning = search(evaluator, ONE_GROUP, start=recipe_for("bad.toml"))
    assert names(tuning)[:3] == ["stock", "compact", "bad.toml"]
    assert evaluator.seconds(tuning.winner.recipe) == pytest.approx(PLANTED_SECONDS)
    Path("out").mkdir()
    write_policy(tuning, Path("out/tuned.toml"))
    assert 'extends = "../bad.toml"' in Path("out/tuned.toml").read_text()
    assert evaluator.methods(recipe_for("out/tuned.toml")) == evaluator.methods(
        tuning.winner.recipe
    )


def test_a_plan_that_breaks_a_limit_corrects_the_next():
    def padded(recipe, reading):
        extra = 1000 * list(evaluator.methods(recipe).values()).count("fold")
        constants = reading.trial.constants_bytes + extra
        return replace(reading, trial=replace(reading.trial, constants_bytes=constants))

    evaluator = Formula({"b": SLOW_INLINE}, spoil=padded)
    winner = search(evaluator, ONE_GROUP).winner
    assert list(evaluator.methods(winner.recipe).values()).count("fold") == 2


def test_flags_get_one_trial_if_that_is_far_slower():
    tuning = search(Formula(tiling=2), Limits())
    assert [name for name in names(tuning) if "tiling" in name] == ["compact+tiling"]
    reasons = {skipped.name: skipped.reason for skipped in tuning.skipped}
    assert reasons["unpacked+tiling"] == "compact+tiling, which is like it, was far slower"


def test_data_tiling_is_left_out_where_kernels_serve_the_layers():
    kernel = Setting(Placement.INLINE, "packed", "6x2")
    variants = (Variant(setting=kernel, seconds=Interval(1, 1, 1, 1)),)
    evaluator = Formula()
    evaluator.time_layers = lambda *_: [Layer("a0", "", (("a0",),), (kernel,), variants)]
    tuning = search(evaluator, ONE_GROUP)
    assert not [name for name in names(tuning) if "tiling" in name]
    assert "turn off the kernels" in tuning.skipped[0].reason


def test_layers_that_cannot_be_timed_cost_a_warning(caplog):
    def crash(*_):
        raise ToolError("it crashed")

    evaluator = Formula()
    evaluator.time_layers = crash
    assert search(evaluator, Limits()).winner.latency_seconds == pytest.approx(0.005)
    assert "the layers of compact cannot be timed alone: it crashed" in caplog.text


def test_noise_does_not_let_a_larger_build_win(monkeypatch):
    # Reading policies and planning would take most of the time, and give the same in each search.
    policies, read = {}, Recipe.policy.func

    def policy(recipe):
        key = repr(recipe.table)
        return policies.get(key) or policies.setdefault(key, read(recipe))

    monkeypatch.setattr(Recipe, "policy", property(policy))
    monkeypatch.setattr(proposals, "decide", cache(proposals.decide))
    for module in (proposals, study):
        monkeypatch.setattr(module, "recipe_for", cache(recipe_for))
    monkeypatch.setattr(support, "SHAPES", support.SHAPES[:1])
    monkeypatch.setattr(support, "_LAYERS", {})
    equal = dict.fromkeys(("fold", "load", "fused", "just-in-time", "compiler"), 1)
    larger = 0
    for seed in range(1000):
        evaluator = Formula(dict.fromkeys("abcd", equal), 1, noise=0.05, drift=0.1, seed=seed)
        limits = Limits(constants_bytes=10 * ALL_WEIGHTS) if seed % 2 else Limits()
        tuning = search(evaluator, limits, trials=5)
        larger += tuning.winner.memory_bytes > min(t.memory_bytes for t in tuning.trials)
    assert larger < 50


def test_a_limit_on_the_file_is_met_by_widening_at_load():
    evaluator = Formula(dict.fromkeys("abcd", SLOW_INLINE))
    winner = search(evaluator, Limits(file_bytes=ALL_WEIGHTS + 6000)).winner
    assert set(evaluator.methods(winner.recipe).values()) == {"load"}


def test_a_limit_on_the_footprint_counts_scratch():
    evaluator = Formula({group: {"just-in-time": 0.5} for group in "abcd"})
    tight = search(evaluator, Limits(footprint_bytes=ALL_WEIGHTS + 2000)).winner
    roomy = search(evaluator, Limits(footprint_bytes=ALL_WEIGHTS + 402_000)).winner
    assert set(evaluator.methods(tight.recipe).values()) == {"fused"}
    assert set(evaluator.methods(roomy.recipe).values()) == {"just-in-time"}


def test_with_a_limit_on_latency_alone_the_smallest_wins():
    evaluator = Formula({"c": SLOW_INLINE})
    winner = search(evaluator, Limits(latency_seconds=0.0055), trials=16).winner
    assert winner.constants_bytes == ALL_WEIGHTS + GROUP_FOLDED
    assert evaluator.methods(winner.recipe)["c0"] == "fold"


def test_with_no_limit_it_gives_the_front():
    tuning = search(Formula({"c": SLOW_INLINE}), Limits(), trials=16)
    front = [next(t for t in tuning.trials if t.name == name) for name in tuning.front]
    points = [(trial.footprint_bytes, trial.latency_seconds) for trial in front]
    assert front[0].name == "compact"
    assert front[-1].latency_seconds == pytest.approx(0.005)
    assert points == sorted(points)
    for trial in tuning.trials:
        beaten = [
            p for p in points if trial.footprint_bytes < p[0] and trial.latency_seconds < p[1]
        ]
        assert not beaten
    assert set(BUILT_IN) - {"fast"} <= {
        *names(tuning),
        *(s.name for s in tuning.skipped if "layer by layer" in s.reason),
    }


def test_when_nothing_fits_it_names_the_nearest():
    tuning = search(Formula(), Limits(constants_bytes=1_000_000))
    assert tuning.winner is None
    assert wording.verdict(tuning) == (
        "Nothing fits. The nearest is compact: constants 1.2 MB, 200.0 kB over the limit of 1.0 MB."
    )


def test_spends_no_trial_on_what_the_analysis_rules_out():
    tuning = search(Formula(), ONE_GROUP)
    reasons = {skipped.name: skipped.reason for skipped in tuning.skipped}
    assert reasons["unpacked"] == "an estimated 4.8 MB of constants"
    assert {"stock", "compact", "stock+zero", "stock+zero+fuse"} <= set(names(tuning))
    assert all(t.constants_bytes <= ONE_GROUP.constants_bytes for t in tuning.trials[1:])


def test_a_lucky_trial_is_found_out_in_the_final_rounds():
    def lucky(recipe, reading):
        if recipe.name != "stock+zero+fuse" or evaluator.finals:
            return reading
        return replace(reading, trial=replace(reading.trial, samples=(0.004,) * 3))

    evaluator = Formula(spoil=lucky)
    tuning = search(evaluator, Limits(constants_bytes=ALL_WEIGHTS))
    assert "stock+zero+fuse" in evaluator.finals[0]
    assert tuning.winner.name == "compact"


def test_a_limit_on_latency_must_hold_in_the_final_rounds():
    def slower(recipe, reading):
        samples = tuple(s * (10 if evaluator.finals else 1) for s in reading.trial.samples)
        return replace(reading, trial=replace(reading.trial, samples=samples))

    evaluator = Formula(spoil=slower)
    tuning = search(evaluator, Limits(latency_seconds=0.006), trials=4)
    assert (tuning.winner, tuning.nearest.name) == (None, "stock")


@pytest.mark.parametrize(
    ("quantizes", "tolerance", "status"),
    [(False, None, "wrong"), (True, None, "ok"), (True, 0.01, "wrong")],
)
def test_a_faster_build_with_other_outputs_does_not_win(quantizes, tolerance, status):
    def off(recipe, reading):
        return Reading(reading.trial, (np.full(4, 1.05),)) if recipe.flags else reading

    evaluator = Formula(tiling=0.3, spoil=off, quantizes=quantizes)
    tuning = search(evaluator, ONE_GROUP, trials=5, tolerance=tolerance)
    tiled = tuning.trials[names(tuning).index("compact+tiling")]
    assert tiled.status == status
    assert bool(tuning.winner.recipe.flags) == (status == "ok")
    assert status == "ok" or "a tolerance of 0.051 would pass" in tiled.failure


def test_goes_on_after_failures_even_of_stock():
    def crash(recipe, reading):
        return failed(reading) if recipe.name in ("stock", "stock+zero") else reading

    tuning = search(Formula(spoil=crash), ONE_GROUP)
    assert [trial.name for trial in tuning.trials if not trial.ok] == ["stock", "stock+zero"]
    assert (tuning.reference, tuning.winner.name) == ("compact", "compact/1")


def test_a_finalist_that_crashes_is_not_named():
    evaluator = Formula(
        spoil=lambda r, x: failed(x) if evaluator.finals and r.name == "compact" else x
    )
    tuning = search(evaluator, Limits(constants_bytes=ALL_WEIGHTS), trials=4)
    assert tuning.winner.name != "compact"
    assert tuning.trials[1].status == "failed"


def test_the_time_limit_leaves_a_result_and_progress_tells_the_best(caplog):
    caplog.set_level(logging.INFO, "hoistcheck")
    tuning = search(Formula(), ONE_GROUP, started=time.monotonic(), time_limit=0)
    assert (names(tuning), tuning.winner.name) == (["stock", "compact"], "compact")
    assert "trial 2/12: compact, 5.40 ms, 1.2 MB of constants; best so far: compact" in caplog.text


def test_contenders_respect_the_users_flags_the_target_and_the_compiler():
    def offered(evaluator, known=None, **survey):
        found = contenders(
            Survey(evaluator.analysis, **survey), evaluator.flags, known or evaluator.known_flags
        )
        return " ".join(recipe.name for recipe in found)

    others = set(BUILT_IN) - {"fast", "stock", "compact"}
    assert "im2col" not in offered(Formula())
    assert "compact+tiling+im2col" in offered(Formula(), convolves=True)
    assert "tiling" not in offered(Formula(flags=Flags(("--iree-opt-data-tiling=false",))))
    assert set(offered(Formula(target=TargetKind.GPU)).split()) == {*others, "stock+zero"}
    assert set(offered(Formula(), known={"other"}).split()) == others


class TestLog:
    @pytest.fixture
    def log(self, tmp_path):
        return TrialLog(tmp_path / "trials.jsonl", "study", "goal")

    def test_an_interrupted_run_loses_only_the_trial_in_flight(self, log):
        def interrupt(recipe, reading):
            if len(first.measured) == 5:
                raise KeyboardInterrupt
            return reading

        first, second = (
            Formula(planted("a", "c"), spoil=interrupt),
            Formula(planted("a", "c")),
        )
        with pytest.raises(KeyboardInterrupt):
            search(first, ONE_GROUP, log)
        with log.path.open("ab") as file:
            file.write(b'{"hoistcheck_trial_log": 1, "stu')
        before = log.path.read_bytes()
        resumed = search(second, ONE_GROUP, log)
        assert [batch[0] for batch in second.measured] == names(resumed)[4:]
        assert names(resumed) == names(search(Formula(planted("a", "c")), ONE_GROUP))
        assert log.path.read_bytes().startswith(before)
        assert log.read()[1] == len(resumed.trials)

    def test_outputs_are_still_verified_after_a_resumption(self, log):
        search(Formula(), ONE_GROUP, log, trials=2)
        evaluator = Formula(
            spoil=lambda r, x: x if r.name == "stock" else Reading(x.trial, (np.zeros(4),))
        )
        assert search(evaluator, ONE_GROUP, log, trials=3).trials[2].status == "wrong"

    def test_another_study_takes_nothing_and_another_goal_takes_what_ran(self, log):
        crash = Formula(spoil=lambda r, x: failed(x) if r.flags else x)
        search(crash, Limits(), log, trials=4)
        assert replace(log, study="another machine").read() == ([], 0)
        trials, own = replace(log, goal="other limits").read()
        assert (own, all(trial.ok for trial in trials)) == (0, True)
        assert [trial.name for trial in trials[:2]] == ["stock", "compact"]

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            (json.dumps({"hoistcheck_trial_log": 2}), "Upgrade hoistcheck"),
            ("my notes\n", "is not a trial log"),
        ],
    )
    def test_refuses_a_file_that_it_cannot_go_on_with(self, log, text, message):
        log.path.write_text(text)
        with pytest.raises(InputError, match=message):
            log.read()
        assert log.path.read_text() == text
