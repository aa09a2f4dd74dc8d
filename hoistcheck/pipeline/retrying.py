"""Takes a method from the use on which it failed, and builds again."""

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from hoistcheck.analysis.records import Candidate, Use
from hoistcheck.methods.settings import Widen
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Plan
from hoistcheck.support.errors import HoistcheckError
from hoistcheck.support.text import printable
from hoistcheck.toolchain.compiler import CompilerError

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_Barred = dict[tuple[str, str], str]
_MOST_FAILURES = 4
_MOST_NAMED = 3


@dataclass(eq=False)
class RewriteError(Exception):
    """A plan was made but could not be built, perhaps because of a method."""

    plan: Plan
    error: HoistcheckError
    reason: str = "IREE could not generate code for it"
    uses: Collection[str] = ()
    """The ids of the uses that are at fault, if they are known."""


@dataclass(frozen=True)
class _Suspect:
    candidate: Candidate
    use: Use
    method: str

    @property
    def kind(self) -> tuple[object, ...]:
        """Uses of one kind get much the same code."""
        types = self.candidate.source_type, self.candidate.result_type
        return self.method, self.use.consumer, self.use.reuse, *types


def with_retries(attempt: Callable[[_Barred], _Result], policy: Policy) -> _Result:
    """Returns the first attempt that succeeds. Each is given the methods that a use may not have.

    An attempt is a whole compilation. So once a method has failed twice, all uses like the one at
    fault lose it, and after a few more failures all its uses do.
    """
    barred: _Barred = {}
    losses: dict[tuple[str, str], list[str]] = {}
    failures: Counter[str] = Counter()
    while True:
        try:
            result = attempt(barred)
            break
        except RewriteError as failure:
            suspects = _suspects(failure.plan, policy)
            culprits = _culprits(failure, suspects, lambda more: attempt(barred | more))
            if not culprits:
                raise failure.error from None
            failures.update({each.method for each in culprits})
            for each in _and_alike(culprits, suspects, failures):
                barred[each.use.id, each.method] = failure.reason
                losses.setdefault((each.method, failure.reason), []).append(each.candidate.name)
    for (method, reason), names in losses.items():
        listed = printable(", ".join(names[:_MOST_NAMED]))
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        _log.warning("%s%s got another method than `%s`: %s.", listed, more, method, reason)
    return result


def _suspects(plan: Plan, policy: Policy) -> list[_Suspect]:
    """Returns the uses whose method the cost model chose. One that the user asked for stays."""
    return [
        _Suspect(candidate, use, widening.method)
        for candidate, use, widening in plan.choices
        if widening.method not in (Widen.COMPILER, policy.widen)
        and not any(o.widen == widening.method and o.matches(candidate) for o in policy.overrides)
    ]


def _culprits(
    failure: RewriteError, suspects: list[_Suspect], attempt: Callable[[_Barred], object]
) -> list[_Suspect]:
    if failure.uses:
        return [each for each in suspects if each.use.id in failure.uses]
    if isinstance(failure.error, CompilerError):
        if failure.error.ended.killed:
            return []
        if named := _named_in(failure.error.ended.stderr.decode(errors="replace"), suspects):
            return named
    return _bisect(suspects, attempt)


def _named_in(messages: str, suspects: list[_Suspect]) -> list[_Suspect]:
    """Returns the uses at whose place there is an error, where that place is theirs alone."""
    places = "\n".join(
        line.partition("error:")[0] for line in messages.splitlines() if "error:" in line
    )
    layers = Counter(each.use.layer for each in suspects)
    return [
        each
        for each in suspects
        if (layer := each.use.layer)
        and layers[layer] == 1
        and (f'"{layer}"' in places or (":" in layer and f"{layer}:" in places))
    ]


def _bisect(suspects: list[_Suspect], attempt: Callable[[_Barred], object]) -> list[_Suspect]:
    """Returns the first use that fails, or none if the model fails with no rewrite at all."""

    def fails_with(count: int) -> bool:
        offers = (
            (each.use.id, offer.method) for each in suspects[count:] for offer in each.use.offers
        )
        try:
            attempt({key: "a trial" for key in offers if key[1] != Widen.COMPILER})
        except RewriteError as failure:
            return not failure.uses
        return False

    if not suspects or fails_with(0):
        return []
    return [suspects[bisect_left(range(len(suspects)), True, lo=1, key=fails_with) - 1]]


def _and_alike(
    culprits: list[_Suspect], suspects: list[_Suspect], failures: Counter[str]
) -> list[_Suspect]:
    ids = {each.use.id for each in culprits}
    kinds = {each.kind for each in culprits if failures[each.method] > 1}
    return [
        each
        for each in suspects
        if each.use.id in ids or each.kind in kinds or failures[each.method] >= _MOST_FAILURES
    ]
