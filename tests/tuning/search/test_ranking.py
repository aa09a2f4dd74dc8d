import math
import random

import pytest

from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Recipe, Trial, Tuning
from hoistcheck.tuning.search.ranking import conclude


def winner(*builds):
    """Takes each build's samples, smallest build first, and returns the winner's position."""
    trials = tuple(
        Trial(
            recipe=Recipe(str(number), {}),
            fingerprint=str(number),
            footprint_bytes=1000 + number,
            samples=tuple(samples),
        )
        for number, samples in reversed(list(enumerate(builds)))
    )
    tuning = Tuning(model="", flags=(), machine="", limits=Limits(), tolerance=0, trials=trials)
    return int(conclude(tuning, trials).winner.name)


@pytest.mark.parametrize(
    ("larger", "wins"),
    [
        ([0.9, 0.9, 0.91, 0.9, 0.89, 0.9], True),
        ([0.9, 0.9, 0.9, 0.9, 0.9, 1.2], False),
        ([1.0] * 6, False),
        ([0.9, 0.9], False),
        ([0.5, 0.6], True),
    ],
)
def test_a_larger_build_wins_only_by_a_measurable_gain(larger, wins):
    assert winner([1.0] * len(larger), larger) == wins


def test_of_two_that_are_faster_the_smaller_wins():
    assert winner([1.0] * 6, [0.8, 0.81] * 3, [0.81, 0.79] * 3) == 1


def test_many_rivals_do_not_add_up_their_luck():
    """An export times all its trials in the final rounds."""
    noise = random.Random(0)
    searches = (
        [[math.exp(noise.gauss(0, 0.05)) for _ in range(6)] for _ in range(16)] for _ in range(300)
    )
    assert sum(winner(*builds) > 0 for builds in searches) < 15
