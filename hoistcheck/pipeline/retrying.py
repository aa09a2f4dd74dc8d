"""Takes a method from the use on which it failed, and builds again.

A weight that has no method left gets stock's placement, so that what stock compiles never fails.
"""

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from hoistcheck.analysis.records import Candidate, Placement, Use
from hoistcheck.methods.settings import Widen
from hoistcheck.pipeline.fallback import PLACEMENT, describe_loss
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Plan
from hoistcheck.support.compiler_messages import is_blamed, places_of_errors
from hoistcheck.support.errors import HoistcheckError
from hoistcheck.toolchain.compiler import CompilerError

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_Barred = dict[tuple[str, str], str]
_Attempt = Callable[[_Barred], object]
_MOST_FAILURES = 4


@dataclass(eq=False)
class RewriteError(Exception):
    """A plan was made but could not be built, perhaps because of a method."""

    plan: Plan
    error: HoistcheckError
    reason: str = "IREE could not generate code for it"
    uses: Collection[str] = ()
    """The ids of the uses whose methods are at fault, if they are known."""
    candidates: Collection[str] = ()
    """The ids of the candidates whose placements are."""


@dataclass(frozen=True)
class _Suspect:
    """The method of a use, or without a use the placement of a candidate."""

    candidate: Candidate
    use: Use | None = None
    method: str = PLACEMENT

    @property
    def key(self) -> tuple[str, str]:
        """What is barred for it. The last method of a use takes the placement with it."""
        if self.use and len(self.use.offers) > 1:
            return self.use.id, self.method
        return self.candidate.id, PLACEMENT

    @property
    def kind(self) -> tuple[object, ...]:
        """Uses of one kind get much the same code."""
        types = self.candidate.source_type, self.candidate.result_type
        return self.method, self.use and (self.use.consumer, self.use.reuse), *types


def with_retries(
    attempt: Callable[[_Barred], _Result],
    policy: Policy,
    stock_compiles: Callable[[], bool],
    as_stock: Callable[[_Barred], _Result] | None = None,
) -> _Result:
    """Returns the first attempt that succeeds. Each is given what a use or a weight may not have.

    An attempt is a whole compilation. So once a method has failed twice, all uses like the one at
    fault lose it, and after a few more failures all its uses do. If it fails with every weight
    left to IREE, `as_stock` runs the compiler alone.
    """
    barred: _Barred = {}
    names: dict[tuple[str, str], str] = {}
    failures: Counter[str] = Counter()
    stock_compiles = cache(stock_compiles)
    while True:
        try:
            result = attempt(barred)
            break
        except RewriteError as failure:
            suspects = _suspects(failure.plan, policy)
            culprits = _culprits(
                failure, suspects, lambda more: attempt(barred | more), stock_compiles
            )
            if not culprits:
                is_free = not policy.overrides and policy.widen == Widen.AUTO
                if not (as_stock and is_free and not _was_stopped(failure) and stock_compiles()):
                    raise failure.error from None
                _log.warning(
                    "policy %s cannot be carried out on %s, so the module is stock IREE's: %s",
                    *(policy.name, failure.plan.model, str(failure.error).partition("\n")[0]),
                )
                ids = (entry.candidate.id for entry in failure.plan.entries)
                return as_stock({(id_, PLACEMENT): failure.reason for id_ in ids})
            failures.update({each.method for each in culprits})
            for each in _and_alike(culprits, suspects, failures):
                barred[each.key], names[each.key] = failure.reason, each.candidate.name
    _warn_of(barred, names)
    return result


def _warn_of(barred: _Barred, names: dict[tuple[str, str], str]) -> None:
    fallen = {name for key, name in names.items() if key[1] == PLACEMENT}
    losses: dict[tuple[str, str], list[str]] = {}
    for key, reason in barred.items():
        if key[1] == PLACEMENT or names[key] not in fallen:
            losses.setdefault((key[1], reason), []).append(names[key])
    for (method, reason), lost in losses.items():
        _log.warning("%s", describe_loss(lost, method, reason))


def _suspects(plan: Plan, policy: Policy) -> list[_Suspect]:
    """Returns the methods and placements that hoistcheck chose. What the user asked for stays."""
    found = []
    for entry in plan.entries:
        candidate, choices = entry.candidate, entry.choices
        overrides = [each for each in policy.overrides if each.matches(candidate)]
        asked = {policy.widen, *(each.widen for each in overrides)}
        is_inline = entry.decision.read_at is Placement.INLINE
        own = [
            _Suspect(candidate, use, widening.method)
            for use, widening in choices
            if widening.method not in asked and (is_inline or widening.method != Widen.COMPILER)
        ]
        own += [_Suspect(candidate)] if entry.decision.enforced else []
        is_named = overrides or any(widening.method in asked for _, widening in choices)
        found += [each for each in own if not (is_named and each.key[1] == PLACEMENT)]
    return found


def _was_stopped(failure: RewriteError) -> bool:
    return isinstance(failure.error, CompilerError) and failure.error.ended.killed


def _culprits(
    failure: RewriteError,
    suspects: list[_Suspect],
    attempt: _Attempt,
    stock_compiles: Callable[[], bool],
) -> list[_Suspect]:
    uses = [each for each in suspects if each.use]
    placements = [each for each in suspects if not each.use]
    if failure.uses or failure.candidates:
        known = [each for each in uses if each.use and each.use.id in failure.uses]
        return known + [each for each in placements if each.candidate.id in failure.candidates]
    if _was_stopped(failure):
        return []
    rewrites = [each for each in uses if each.method != Widen.COMPILER]
    if found := _named_in(failure.error, rewrites) or _bisect(rewrites, attempt, _other_offers):
        return found
    if not stock_compiles():
        return []
    if found := _named_in(failure.error, uses):
        return found
    found = _bisect(placements, attempt, lambda each: [each.key])
    return [each for each in uses if found and each.candidate is found[0].candidate] or found


def _named_in(error: HoistcheckError, suspects: list[_Suspect]) -> list[_Suspect]:
    """Returns the uses at whose place there is an error, where that place is theirs alone."""
    if not isinstance(error, CompilerError):
        return []
    places = places_of_errors(error.ended.stderr.decode(errors="replace"))
    layers = Counter(each.use.layer for each in suspects if each.use)
    return [
        each
        for each in suspects
        if each.use and layers[each.use.layer] == 1 and is_blamed(each.use.layer, places)
    ]


def _other_offers(suspect: _Suspect) -> list[tuple[str, str]]:
    """Returns what must be barred to leave a use to the compiler, if that is still on offer."""
    assert suspect.use
    methods = [offer.method for offer in suspect.use.offers]
    others = [(suspect.use.id, each) for each in methods if each != Widen.COMPILER]
    return others if Widen.COMPILER in methods else [(suspect.candidate.id, PLACEMENT)]


def _bisect(
    suspects: list[_Suspect],
    attempt: _Attempt,
    clearing: Callable[[_Suspect], Iterable[tuple[str, str]]],
) -> list[_Suspect]:
    """Returns the first suspect that fails, or none if the model fails without any of them."""

    def fails_with(count: int) -> bool:
        try:
            attempt({key: "a trial" for each in suspects[count:] for key in clearing(each)})
        except RewriteError as failure:
            return not (failure.uses or failure.candidates)
        return False

    if not suspects or fails_with(0):
        return []
    return [suspects[bisect_left(range(len(suspects)), True, lo=1, key=fails_with) - 1]]


def _and_alike(
    culprits: list[_Suspect], suspects: list[_Suspect], failures: Counter[str]
) -> list[_Suspect]:
    keys = {each.key for each in culprits}
    kinds = {each.kind for each in culprits if failures[each.method] > 1}
    return [
        each
        for each in suspects
        if each.key in keys or each.kind in kinds or failures[each.method] >= _MOST_FAILURES
    ]
