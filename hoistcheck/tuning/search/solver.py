"""The best plans for a whole model, from the timings of its layers.

A call is taken to be the sum of its layers and a constant, and so are the sizes. A trial that was
measured gives the constants. Choosing a variant for each layer is then a knapsack problem, which is
solved by dynamic programming over sizes.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import add, gt, sub
from typing import NamedTuple

from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Layer, Recipe, Setting, Trial, Variant
from hoistcheck.tuning.search import ranking

Choices = tuple[Setting, ...]
"""A setting for each member of each layer, in order."""

_SIZES = ("constants_bytes", "file_bytes", "footprint_bytes")
_STEPS = 128
"""Of the plans whose sizes fall into one step of the room, only the fastest is pursued."""
_LEAST_GAIN = 0.01
"""The part of a call that a plan must save to be worth more memory."""


class _Totals(NamedTuple):
    seconds: float
    sizes: tuple[int, ...]
    """In the order of _SIZES. The footprint is without the scratch that layers share."""
    shared: int
    choices: Choices

    def plus(self, other: "_Totals") -> "_Totals":
        sizes, shared = tuple(map(add, self.sizes, other.sizes)), max(self.shared, other.shared)
        return _Totals(self.seconds + other.seconds, sizes, shared, self.choices + other.choices)

    @property
    def footprint(self) -> int:
        return self.sizes[-1] + self.shared

    @property
    def figures(self) -> tuple[int, ...]:
        return *self.sizes[:-1], self.footprint


@dataclass(frozen=True)
class Solver:
    """Plans around one policy, whose own settings the layers tell."""

    layers: Sequence[Layer]
    limits: Limits
    exact: Collection[tuple[str, ...]] = ()
    """The members of layers that must not round their inputs."""

    @property
    def origin(self) -> Choices:
        return tuple(setting for layer in self.layers for setting in layer.own)

    def solve(self, anchor: Trial, anchored: Choices) -> list[Choices]:
        """Returns the plans worth a trial, best first. `anchor` is the trial of a known plan."""
        options = [_options(layer, own) for layer in self.layers for own in layer.own]
        known = _sum([each[setting] for each, setting in zip(options, anchored, strict=True)])
        rooms = [
            self.limits.sizes.get(name, math.inf) - (getattr(anchor, name) or 0) + figure
            for name, figure in zip(_SIZES, known.figures, strict=True)
        ]
        members = (member for layer in self.layers for member in layer.members)
        allowed_options = [
            [o for setting, o in each.items() if not (setting.activations and member in self.exact)]
            for member, each in zip(members, options, strict=True)
        ]
        plans = _fitting_plans(allowed_options, rooms)
        latency = ranking.latency(anchor)
        if self.limits.wants_smallest:
            allowed = self.limits.given["latency_seconds"] - latency + known.seconds
            return [_smallest(plans, allowed).choices]
        # In case the fastest plan's memory buys nothing, one that takes no more is tried too.
        own = _sum([each[setting] for each, setting in zip(options, self.origin, strict=True)])
        free = [plan for plan in plans if plan.footprint <= own.footprint]
        best = (
            _smallest(each, min(plan.seconds for plan in each) + _LEAST_GAIN * latency).choices
            for each in (plans, free)
            if each
        )
        return list(dict.fromkeys(best))

    def recipe(self, base: Recipe, choices: Choices, name: str) -> Recipe:
        """Returns the policy with an override wherever a plan departs from it."""
        overrides, notes, remaining = [], [], iter(choices)
        for layer in self.layers:
            changed = defaultdict(list)
            for member, own in zip(layer.members, layer.own, strict=True):
                if (setting := next(remaining)) != own:
                    changed[setting].append(member)
            for setting, members in changed.items():
                ids = {"id": [id_ for each in members for id_ in each]}
                rounded = any(own.activations for own in layer.own)
                overrides.append(
                    ids | ({"activations": "exact"} if rounded else {}) | setting.table
                )
                notes.append(f"{len(members)} of {len(layer.members)} layers: {layer.shape}")
        return Recipe(name, base.table | {"override": overrides}, tuple(notes))


def _options(layer: Layer, own: Setting) -> dict[Setting, _Totals]:
    """So that noise changes nothing, a rival is charged the top of its interval."""

    def totals(variant: Variant) -> _Totals:
        assert variant.seconds
        seconds = variant.seconds.low if variant.setting == own else variant.seconds.high
        constants = variant.constants_bytes
        sizes = constants, variant.file_bytes, constants + variant.held_bytes
        return _Totals(seconds, sizes, variant.shared_bytes, (variant.setting,))

    return {variant.setting: totals(variant) for variant in layer.variants}


def _by_time(plan: _Totals) -> tuple[float, tuple[int, ...]]:
    return plan.seconds, plan.figures


def _smallest(plans: Sequence[_Totals], seconds: float) -> _Totals:
    """Returns the smallest plan that takes at most `seconds`, or else the fastest."""
    quick = (plan for plan in plans if plan.seconds <= seconds)
    return min(quick, key=lambda p: (p.footprint, p.seconds), default=min(plans, key=_by_time))


def _sum(parts: Sequence[_Totals]) -> _Totals:
    total = _Totals(0, (0, 0, 0), 0, ())
    for part in parts:
        total = total.plus(part)
    return total


def _fitting_plans(options: list[list[_Totals]], rooms: Sequence[float]) -> list[_Totals]:
    """Returns fast plans of all sizes within `rooms`. Where none can fit, the room is the least."""
    # Each layer is counted from its least, so that a plan that is too large stays so.
    floors = [tuple(map(min, zip(*(o.sizes for o in each), strict=True))) for each in options]
    options = [
        _undominated([o._replace(sizes=tuple(map(sub, o.sizes, floor))) for o in each])
        for each, floor in zip(options, floors, strict=True)
    ]
    least = _sum([min(each, key=lambda o: (o.figures[::-1], o.seconds)) for each in options])
    floor = tuple(map(sum, zip(*floors, strict=True)))
    left = map(sub, rooms, floor)
    rooms = [max(room, figure) for room, figure in zip(left, least.figures, strict=True)]
    spans = [sum(max(o.sizes[n] for o in each) for each in options) for n in range(len(_SIZES))]
    # A size counts if its limit can be reached. The footprint always does, as the smaller wins.
    counted = [n for n in range(len(_SIZES) - 1) if rooms[n] < spans[n]]
    steps = [max(min(room, span) / _STEPS, 1) for room, span in zip(rooms, spans, strict=True)]
    plans = [_sum([])]
    for each in options:
        fastest: dict[tuple[int, ...], _Totals] = {}
        for plan in sorted((plan.plus(option) for plan in plans for option in each), key=_by_time):
            if not any(map(gt, plan.figures, rooms)):
                sizes = (math.ceil(plan.sizes[n] / steps[n]) for n in (*counted, -1))
                fastest.setdefault((*sizes, plan.shared), plan)
        plans = _undominated(list(fastest.values()), (*counted, -1))
    return [plan._replace(sizes=tuple(map(add, plan.sizes, floor))) for plan in plans or [least]]


def _undominated(plans: list[_Totals], counted: Sequence[int] = (0, 1, 2)) -> list[_Totals]:
    """Leaves out each plan that another matches in time and in the sizes that are `counted`."""
    kept: dict[tuple[int, ...], _Totals] = {}
    for plan in sorted(plans, key=_by_time):
        sizes = (*(plan.sizes[n] for n in counted), plan.shared)
        if all(any(map(gt, other, sizes)) for other in reversed(kept)):
            kept[sizes] = plan
    return list(kept.values())
