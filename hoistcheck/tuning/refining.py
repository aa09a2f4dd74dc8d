"""The next variant to try in one space: the one that promises the most for the limits."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

from hoistcheck.tuning import ranking
from hoistcheck.tuning.belief import Belief, Vector, expected_gain
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Trial
from hoistcheck.tuning.space import Point, Space

_GUESSES = 24
_LEAST_CHANGE = 0.002
"""The part of a call that a group's override must save to be worth its lines."""
_SHARES = (0.1, 0.25, 0.5, 0.75)
"""With no limit on size, the parts of all that could be stored at which to look."""
_SIZES = ("constants_bytes", "file_bytes", "footprint_bytes")


@dataclass(frozen=True)
class Prospect:
    """A point, and the trial that it is expected to give."""

    promise: float
    """The expected gain, as a part of the latency or of the memory."""
    point: Point
    forecast: Trial


class Refiner:
    """Judges a space's points by the trials that were made in it."""

    def __init__(self, space: Space, seen: Sequence[tuple[Point, Trial]], limits: Limits) -> None:
        self._space, self._seen, self._limits = space, seen, limits
        self._belief = Belief(space, [(point, ranking.latency(trial)) for point, trial in seen])
        self._least_change = _LEAST_CHANGE * min(ranking.latency(trial) for _, trial in seen)
        self._errors = [self._error(point, trial) for point, trial in seen]

    def prospects(self, trials: Sequence[Trial], tried: Collection[Point]) -> list[Prospect]:
        """Returns points that were not `tried`, with what they promise over all `trials`."""
        points = [point for point in dict.fromkeys(self._points()) if point not in tried]
        prospects = []
        for point, latency in zip(points, self._belief.predict(points), strict=True):
            expected = max(latency.mean, self._least_change)
            forecast = replace(self._forecast(point), latency_seconds=expected)
            changes = sum(map(bool, point)) * self._least_change
            promise = self._promise(forecast, latency + changes, trials)
            prospects.append(Prospect(promise, point, forecast))
        return prospects

    def _promise(self, forecast: Trial, latency: NormalDist, trials: Sequence[Trial]) -> float:
        limits, size = self._limits, ranking.memory(forecast)
        rivals = ranking.fitting(trials, limits.sizes)
        if over := ranking.excess(forecast, limits.sizes):
            # While nothing fits, it is worth something to come nearer.
            worst = (max(ranking.excess(t, limits.sizes).values(), default=1) for t in trials)
            return 1 - max(over.values()) / min(worst)
        if limits.wants_smallest and (leader := ranking.best(trials, limits)):
            saved = 1 - size / max(ranking.memory(leader), 1)
            return saved * latency.cdf(limits.given["latency_seconds"])
        if not limits.given:
            rivals = [trial for trial in rivals if ranking.memory(trial) <= size * 1.01]
        bar = min(map(ranking.latency, rivals), default=2 * max(map(ranking.latency, trials)))
        return expected_gain(latency, bar) / bar

    def _points(self) -> Iterator[Point]:
        space = self._space
        for terms in self._belief.guesses(_GUESSES):
            for limits in self._caps():
                yield self._fastest(terms, limits)
        yield tuple(
            min(range(len(g.choices)), key=lambda i: g.choices[i].constants + g.choices[i].scratch)
            for g in space.groups
        )
        trials = [trial for _, trial in self._seen]
        leader = ranking.best(trials, self._limits) or ranking.nearest(trials, self._limits)
        start = next(point for point, trial in self._seen if trial is leader)
        for position, group in enumerate(space.groups):
            for index in range(len(group.choices)):
                yield _changed(start, position, index)

    def _caps(self) -> list[dict[str, float]]:
        if self._limits.sizes:
            return [self._limits.sizes]
        least = self._figures(self._space.origin)["footprint_bytes"]
        span = sum(max(choice.constants for choice in g.choices) for g in self._space.groups)
        return [{}, *({"footprint_bytes": least + share * span} for share in (0, *_SHARES))]

    def _fastest(self, terms: Sequence[Vector], limits: dict[str, float]) -> Point:
        """A greedy knapsack: changes that are free come first, then by time saved for each byte."""
        moves = []
        for position, group in enumerate(self._space.groups):
            for index, choice in enumerate(group.choices):
                saved = terms[position][0] - terms[position][index]
                price = choice.file if list(limits) == ["file_bytes"] else choice.constants
                if saved > self._least_change:
                    moves.append((saved / price if price > 0 else math.inf, saved, position, index))
        point = self._space.origin
        excess = self._excess(point, limits)
        for _, _, position, index in sorted(moves, reverse=True):
            if terms[position][index] < terms[position][point[position]]:
                changed = _changed(point, position, index)
                if (over := self._excess(changed, limits)) <= excess:
                    point, excess = changed, over
        return point

    def _excess(self, point: Point, limits: dict[str, float]) -> float:
        figures = self._figures(point)
        return sum(max(figures[name] - limit, 0) for name, limit in limits.items())

    def _forecast(self, point: Point) -> Trial:
        constants, file, footprint = self._figures(point).values()
        return Trial(
            recipe=self._space.base,
            fingerprint="",
            constants_bytes=constants,
            file_bytes=file,
            footprint_bytes=footprint,
        )

    def _figures(self, point: Point) -> dict[str, int]:
        """The planner's estimates, corrected by how far off it was at the nearest trial."""
        distances = [sum(map(int.__ne__, point, other)) for other, _ in self._seen]
        errors = self._errors[distances.index(min(distances))]
        return {name: size + errors[name] for name, size in self._estimate(point).items()}

    def _error(self, point: Point, trial: Trial) -> dict[str, int]:
        return {n: (getattr(trial, n) or size) - size for n, size in self._estimate(point).items()}

    def _estimate(self, point: Point) -> dict[str, int]:
        sizes = self._space.sizes(point)
        figures = sizes.constants, sizes.file, sizes.constants + sizes.scratch
        return dict(zip(_SIZES, figures, strict=True))


def _changed(point: Point, position: int, index: int) -> Point:
    return (*point[:position], index, *point[position + 1 :])
