"""Spending a tolerance on activations in 8 bits, with a formula in place of the model."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

from hoistcheck.analysis.records import Offer
from hoistcheck.policy.planning import decide
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.search.contenders import recipe_for
from hoistcheck.tuning.search.variants import Probe, add_up, describe_layers, with_times
from hoistcheck.tuning.views import wording
from hoistcheck.tuning.views.plot import to_html
from tests.tuning.support import ALL_WEIGHTS, SHAPES, WEIGHTS, Formula, search

NARROW = Limits(constants_bytes=ALL_WEIGHTS)
ERRORS = {each.id: 0.005 for each in WEIGHTS} | {"a1": 0.05, "c0": 0.03}
PACKED = Offer("packed", tiles=("6x4",), own_loops=True, why_exact="")


@dataclass
class Rounding(Formula):
    """A layer that rounds takes half its time, but in the group `d` it gains little."""

    together: float = 1
    """How many times larger the whole error is than that of independent layers."""
    held_out: float | None = None
    """The same on a second input."""

    def __post_init__(self):
        super().__post_init__()
        uses = ([replace(use, offers=(PACKED, *use.offers)) for use in w.uses] for w in WEIGHTS)
        candidates = (replace(w, uses=tuple(each)) for w, each in zip(WEIGHTS, uses, strict=True))
        self.analysis = replace(self.analysis, candidates=tuple(candidates))

    def methods(self, recipe):
        decisions = {e.candidate.id: e.decision for e in decide(self.analysis, recipe.policy)}
        return {
            name: str(each.widening[0].activations) if each.widening else "fold"
            for name, each in decisions.items()
        }

    def rounded(self, recipe):
        return {name for name, how in self.methods(recipe).items() if how == "int8"}

    def layer_seconds(self, group, method):
        return (1 if not method.endswith("int8") else 0.9 if group == "d" else 0.5) / 1000

    def time_layers(self, recipe, rounds=False):
        layers = describe_layers(self.analysis, recipe.policy, SHAPES, rounds)
        times = add_up(
            (
                Probe("", number, each.setting),
                [self.layer_seconds(layer.name[0], each.setting.label)],
            )
            for number, layer in enumerate(layers)
            for each in layer.variants
        )
        return [
            replace(layer, errors=tuple(ERRORS[id_] for (id_,) in layer.members if rounds))
            for layer in with_times(layers, times)
        ]

    def _read(self, recipe, rounds):
        error = math.hypot(*map(ERRORS.get, self.rounded(recipe)))
        outputs = [np.array([1, error * each]) for each in (self.together, self.held_out) if each]
        reading = super()._read(recipe, rounds)
        return replace(reading, outputs=tuple(outputs), held_out=[1] if self.held_out else [])


def test_sensitive_layers_stay_exact():
    evaluator = Rounding()
    tuning = search(evaluator, NARROW, tolerance=0.02)
    assert evaluator.rounded(tuning.winner.recipe) == ERRORS.keys() - {"a1", "c0"}
    assert {trial.name: trial.status for trial in tuning.trials}["fast"] == "wrong"


@pytest.mark.parametrize("together", [1, 1.5, 2.5])
def test_a_tight_tolerance_goes_to_the_layers_that_gain_most(together):
    evaluator = Rounding(together=together)
    winner = search(evaluator, NARROW, tolerance=0.014).winner
    rounded = evaluator.rounded(winner.recipe)
    assert len(rounded) == int((0.9 * 0.014 / 0.005 / together) ** 2)
    assert winner.output_error <= 0.014 and not any(name[0] == "d" for name in rounded)


def test_errors_that_cancel_let_more_layers_round():
    evaluator = Rounding(together=0.5)
    assert len(evaluator.rounded(search(evaluator, NARROW, tolerance=0.01).winner.recipe)) == 10


def test_without_a_tolerance_nothing_rounds_even_where_it_would_pass():
    evaluator = Rounding(together=0.1, quantizes=True)
    assert not any(evaluator.rounded(trial.recipe) for trial in search(evaluator, NARROW).trials)


def test_a_start_that_rounds_gets_overrides_that_do_not():
    evaluator = Rounding()
    evaluator.layer_seconds = lambda group, how: (
        1 if "int8" not in how else 2 if group == "d" else 0.1
    )
    winner = search(evaluator, NARROW, start=recipe_for("fast"), tolerance=0.1).winner
    assert winner.recipe.table["extends"] == "fast"
    assert evaluator.rounded(winner.recipe) == {name for name in ERRORS if name[0] != "d"}


def test_the_error_is_confirmed_on_other_inputs_and_plotted():
    tuning = replace(search(Rounding(held_out=1.3), NARROW, tolerance=0.014), may_round=True)
    winner = tuning.winner
    assert 0 < winner.searched_error < winner.held_out_error <= 0.014
    assert f"{winner.held_out_error:.2g} on those that it did not" in wording.error(tuning)
    assert "Latency against error" in to_html([tuning], "", verdicts=True)
    alone = replace(tuning, winner=replace(winner, held_out_error=None))
    assert "on generated inputs only" in wording.error(alone)
