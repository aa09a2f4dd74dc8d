"""What a search believes about the latency of a space's points.

A point's latency is a constant plus one term for each group's choice. Before any trial, the terms
are the cost model's, and doubted in two ways: each by itself, and all together for one method and
one kind of consumer, as when the model has a rate wrong for this machine. Trials update this as in
Bayesian linear regression, so one that changes many groups tells something about each.
"""

from collections.abc import Hashable, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from hoistcheck.policy.widening import Widen
from hoistcheck.tuning.space import Point, Space

Vector = NDArray[np.float64]

# Standard deviations, the first two as parts of the time that a group's consumers take.
_OWN_DOUBT = 0.2
_SHARED_DOUBT = 0.15
_STORED_DOUBT = 0.25
"""A stored weight costs a call nothing but its reading, so it is doubted less by this factor."""
_WIDENINGS = (1, 2, 4, 8)
"""Trials that surprise the model multiply its variances by the likeliest of these."""
_NOISE = 0.02
_UNMODELLED = {False: 0.05, True: 0.4}
"""What widening is taken to cost beyond the model's estimate, by whether it is left to IREE."""


class Belief:
    """A normal distribution over the terms, given the latency seen at some points."""

    def __init__(self, space: Space, seen: Sequence[tuple[Point, float]]) -> None:
        counts = [len(group.choices) for group in space.groups]
        self._starts = np.cumsum([1, *counts])[:-1]
        self._width = 1 + sum(counts)
        times = np.array([seconds for _, seconds in seen])
        mean, covariance = _prior(space, float(times.min()))
        rows = self._rows([point for point, _ in seen])
        noise, surprise = np.diag((_NOISE * times) ** 2), times - rows @ mean
        explained = rows @ covariance @ rows.T
        covariance *= min(_WIDENINGS, key=lambda by: _misfit(surprise, by * explained + noise))
        gain = np.linalg.solve(rows @ covariance @ rows.T + noise, rows @ covariance).T
        self._mean: Vector = mean + gain @ surprise
        self._covariance: Vector = covariance - gain @ rows @ covariance

    def predict(self, points: Sequence[Point]) -> list[NormalDist]:
        """Returns the distribution of each point's latency."""
        rows = self._rows(points)
        variances = np.maximum(((rows @ self._covariance) * rows).sum(axis=1), 1e-30)
        return [NormalDist(*pair) for pair in zip(rows @ self._mean, variances**0.5, strict=True)]

    def guesses(self, count: int) -> list[list[Vector]]:
        """Returns the expected terms and `count` random draws, each by group and choice."""
        values, vectors = np.linalg.eigh(self._covariance)
        normal = np.random.default_rng(0).standard_normal((count, len(values)))
        draws = self._mean + (normal * np.maximum(values, 0) ** 0.5) @ vectors.T
        return [np.split(terms, self._starts)[1:] for terms in (self._mean, *draws)]

    def _rows(self, points: Sequence[Point]) -> Vector:
        rows = np.zeros((len(points), self._width))
        rows[:, 0] = 1
        for row, point in zip(rows, points, strict=True):
            row[self._starts + np.array(point, int)] = 1
        return rows


def expected_gain(latency: NormalDist, bar: float) -> float:
    """Returns by how much a latency is expected to be under `bar`, counting a miss as nothing."""
    return (bar - latency.mean) * latency.cdf(bar) + latency.variance * latency.pdf(bar)


def _misfit(surprise: Vector, covariance: Vector) -> float:
    """Twice the negative log-likelihood, up to a constant."""
    distance = surprise @ np.linalg.solve(covariance, surprise)
    return float(distance + np.linalg.slogdet(covariance)[1])


def _prior(space: Space, scale: float) -> tuple[Vector, Vector]:
    """`scale` is about the time of a call."""
    total = sum(group.work for group in space.groups) or 1
    # The cost model cannot be right that widening takes longer than the whole call.
    savings = -sum(min(choice.seconds for choice in group.choices) for group in space.groups)
    trust = min(1.0, 0.8 * scale / savings) if savings > 0 else 1.0
    means, own, shared = [scale], [scale], [0.0]
    kinds: list[Hashable] = [None]
    for group in space.groups:
        time = scale * group.work / total
        least = min(choice.seconds for choice in group.choices)
        for choice in group.choices:
            cost = (choice.seconds - least) * trust
            doubt = max(time, cost) * (1 if choice.methods else _STORED_DOUBT)
            unknown = _UNMODELLED[Widen.COMPILER in choice.methods] * bool(choice.methods)
            means.append(cost + unknown * time)
            own.append(_OWN_DOUBT * doubt)
            shared.append(_SHARED_DOUBT * doubt)
            kinds.append((group.consumer, choice.methods))
    alike = np.array([[a == b for a in kinds] for b in kinds])
    return np.array(means), np.diag(np.square(own)) + alike * np.outer(shared, shared)
