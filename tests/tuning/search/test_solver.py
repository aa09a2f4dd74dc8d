import random
from itertools import product

import pytest

from hoistcheck import Placement
from hoistcheck.runtime.records import Interval
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Layer, Recipe, Setting, Trial, Variant
from hoistcheck.tuning.search.solver import Solver

FUSED, SCRATCH = (Setting(Placement.INLINE, name) for name in ("fused", "just-in-time"))
FOLD, LOAD = Setting(Placement.FOLD), Setting(Placement.LOAD)
ANCHOR = Trial(
    recipe=Recipe("", {}),
    fingerprint="",
    constants_bytes=0,
    file_bytes=0,
    footprint_bytes=0,
    latency_seconds=1e-3,
)


def exactly(seconds):
    return Interval(seconds, seconds, seconds, 0.95)


def random_layer(draw):
    size, stored = draw.randint(1, 5), exactly(draw.random())
    variants = (
        Variant(setting=FUSED, seconds=exactly(2 * draw.random())),
        Variant(setting=SCRATCH, shared_bytes=4 * size, seconds=exactly(2 * draw.random())),
        Variant(setting=FOLD, constants_bytes=3 * size, file_bytes=3 * size, seconds=stored),
        Variant(setting=LOAD, constants_bytes=4 * size, seconds=stored),
    )
    return Layer("", "", (("id",),), (FUSED,), variants)


@pytest.mark.parametrize("seed", range(30))
def test_finds_what_trying_every_plan_finds(seed):
    draw = random.Random(seed)
    layers = [random_layer(draw) for _ in range(5)]
    names = draw.sample(["constants_bytes", "file_bytes", "footprint_bytes"], draw.randint(1, 3))
    limits = Limits(**{name: draw.randint(0, 40) for name in names})
    fitting = {}
    for plan in product(*(layer.variants for layer in layers)):
        constants = sum(each.constants_bytes for each in plan)
        sizes = {
            "constants_bytes": constants,
            "file_bytes": sum(each.file_bytes for each in plan),
            "footprint_bytes": constants + max(each.shared_bytes for each in plan),
        }
        if all(sizes[name] <= limit for name, limit in limits.sizes.items()):
            fitting[tuple(each.setting for each in plan)] = sum(e.seconds.median for e in plan)
    solver = Solver(layers, limits)
    assert fitting[solver.solve(ANCHOR, solver.origin)[0]] == pytest.approx(min(fitting.values()))


@pytest.mark.parametrize(("high", "taken"), [(0.85, "8x2"), (0.95, "6x2")])
def test_a_layer_changes_only_if_the_intervals_do_not_meet(high, taken):
    own, rival = (Setting(Placement.INLINE, "packed", tile) for tile in ("6x2", "8x2"))
    variants = (
        Variant(setting=own, seconds=Interval(1, 0.9, 1.1, 0.95)),
        Variant(setting=rival, seconds=Interval(0.8, 0.7, high, 0.95)),
    )
    solver = Solver([Layer("", "", (("id",),), (own,), variants)], Limits())
    assert [plan[0].tile for plan in solver.solve(ANCHOR, solver.origin)] == [taken]
