"""The search, with a formula in place of the compiler and the clock."""

import json
import logging
import time
from dataclasses import replace

import numpy as np
import pytest

from hoistcheck.policy.model import BUILT_IN
from hoistcheck.support.errors import InputError
from hoistcheck.toolchain.flags import Flags
from hoistcheck.toolchain.targets import TargetKind
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.search.contenders import FLAGS, Survey, contenders
from hoistcheck.tuning.search.evaluator import Reading
from hoistcheck.tuning.search.trial_log import TrialLog
from hoistcheck.tuning.views import wording
from tests.tuning.support import ALL_WEIGHTS, GROUP_FOLDED, Formula, failed, search

ONE_GROUP = Limits(constants_bytes=ALL_WEIGHTS + GROUP_FOLDED)
SLOW_INLINE = {"fused": 2.0, "just-in-time": 2.1, "compiler": 2.4}


def planted(quick, slow):
    """Against the cost model, one group is quick through scratch and one is worth storing."""
    return {quick: {"just-in-time": 0.5}, slow: SLOW_INLINE}


def names(tuning):
    return [trial.name for trial in tuning.trials]


def test_finds_the_flags_that_pay():
    tuning = search(Formula(tiling=0.3), ONE_GROUP)
    assert tuning.winner.recipe.flags == FLAGS["tiling"]
    assert len({trial.fingerprint for trial in tuning.trials}) == len(tuning.trials)


def test_a_limit_on_the_file_is_met_by_widening_at_load():
    evaluator = Formula(dict.fromkeys("abcd", SLOW_INLINE))
    assert search(evaluator, Limits(file_bytes=ALL_WEIGHTS + 6000)).winner.name == "small-file"


def test_with_a_limit_on_latency_alone_the_smallest_wins():
    assert search(Formula(), Limits(latency_seconds=0.0055)).winner.name == "compact"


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
    assert set(BUILT_IN) <= {
        *names(tuning),
        *(s.name for s in tuning.skipped if "same" in s.reason),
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
    assert (tuning.reference, tuning.winner.name) == ("compact", "compact")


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

    assert "im2col" not in offered(Formula())
    assert "compact+tiling+im2col" in offered(Formula(), convolves=True)
    assert "tiling" not in offered(Formula(flags=Flags(("--iree-opt-data-tiling=false",))))
    assert set(offered(Formula(target=TargetKind.GPU)).split()) == {*BUILT_IN, "stock+zero"}
    assert set(offered(Formula(), known={"other"}).split()) == set(BUILT_IN)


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
