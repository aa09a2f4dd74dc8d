"""Which layers round their inputs, for an error that the outputs can afford.

The errors of layers are taken to be independent, so that their squares add up. A trial of the whole
model then says how far off that was.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hoistcheck.tuning.records import Layer, Status, Trial

_AIM = 0.9
"""The part of the tolerance that a plan aims at, as each build rounds a little differently."""
_LEAST_STEP = 1.2
"""A budget changes by at least this factor, or not at all."""
_LEAST_GAIN = 0.05
"""The part of a call that a larger budget must save to be worth a trial."""


class _Offer(NamedTuple):
    member: tuple[str, ...]
    gain: float
    error: float


@dataclass(frozen=True)
class ErrorBudget:
    layers: Sequence[Layer]
    tolerance: float
    allowed: float
    """The most that the errors of the rounding layers may add up to."""
    may_grow: bool = True

    @classmethod
    def of(cls, layers: Sequence[Layer], tolerance: float) -> "ErrorBudget":
        return cls(layers, tolerance, _AIM * tolerance)

    @cached_property
    def _chosen(self) -> list[_Offer]:
        """Those that save the most time for their error go first."""
        chosen, left = [], self.allowed**2
        for offer in sorted(_offers(self.layers), key=lambda each: each.error**2 / each.gain):
            if offer.error**2 <= left:
                chosen.append(offer)
                left -= offer.error**2
        return chosen

    @property
    def exact(self) -> frozenset[tuple[str, ...]]:
        """The layers whose error is known, and which must not round."""
        known = (member for layer in self.layers if layer.errors for member in layer.members)
        return frozenset(known).difference(offer.member for offer in self._chosen)

    def after(self, trial: Trial) -> "ErrorBudget | None":
        """Returns the budget that its plan's trial calls for, if that is another.

        Of the inputs that are held out, it uses only whether the trial passed.
        """
        expected = math.hypot(*(offer.error for offer in self._chosen))
        error = trial.output_error if trial.held_out_error is None else trial.searched_error
        room = _AIM * self.tolerance / error if error else 1
        if trial.status is Status.WRONG and expected:
            return replace(self, allowed=expected * min(room, 1 / _LEAST_STEP), may_grow=False)
        if not trial.ok or not self.may_grow or room < _LEAST_STEP:
            return None
        larger = replace(self, allowed=max(expected * room, self.allowed))
        gain = sum(each.gain for each in larger._chosen) - sum(each.gain for each in self._chosen)
        return larger if gain > _LEAST_GAIN * (trial.latency_seconds or 0) else None


def _offers(layers: Sequence[Layer]) -> Iterator[_Offer]:
    """A layer's gain is over its fastest exact variant that takes no more memory."""
    for layer in (each for each in layers if each.errors):
        rounding = [each for each in layer.variants if each.setting.activations]
        most = max((each.constants_bytes for each in rounding), default=-math.inf)
        exact = [e for e in layer.variants if e not in rounding and e.constants_bytes <= most]
        before, after = (
            min((layer.seconds(each.setting) for each in variants), default=math.inf)
            for variants in (exact, rounding)
        )
        for member, error in zip(layer.members, layer.errors, strict=True):
            if after < before and error is not None:
                yield _Offer(member, before - after, error)
