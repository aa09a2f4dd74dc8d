"""Rules. Each answers a placement for a candidate, or has no opinion."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from hoistcheck.analysis.records import Analysis, Candidate, Placement, Reason
from hoistcheck.support.units import exact_size

# IREE aligns each constant to this many bytes, so a smaller one takes no less space.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Verdict:
    """A rule's answer. A rule of your own may give any text as its reason code."""

    placement: Placement
    reason: str


@dataclass(frozen=True)
class Model:
    """What a rule may know of the whole model."""

    analysis: Analysis
    overridden: Mapping[str, Placement]
    inline_ns: Callable[[Candidate], float]
    """Estimates what a candidate costs each call if it stays inline."""


class Rule:
    """The base of all rules."""

    name: ClassVar[str] = "custom"

    def judge(self, candidate: Candidate) -> Verdict | None:
        """Returns a placement, or None to leave the candidate to the next rule."""
        raise NotImplementedError

    def describe(self, candidate: Candidate) -> str:
        """Returns the numbers behind the verdict."""
        return ""

    def for_model(self, model: Model) -> "Rule":
        """Returns the rule that judges this model's candidates."""
        return self


@dataclass(frozen=True)
class Size(Rule):
    """IREE's own test: keeps inline a result that exceeds its roots by more than a threshold."""

    name: ClassVar[str] = "size"
    threshold: int | None = None
    """By default IREE's, which is 1 MiB unless a flag sets it."""
    max_growth: float | None = None
    """The most that a result may be as a multiple of its roots."""

    def for_model(self, model: Model) -> Rule:
        return replace(self, threshold=model.analysis.threshold) if self.threshold is None else self

    def judge(self, candidate: Candidate) -> Verdict | None:
        if candidate.result_bytes > candidate.source_bytes + (self.threshold or 0):
            return Verdict(Placement.INLINE, Reason.TOO_LARGE)
        if self.max_growth and candidate.result_bytes > candidate.source_bytes * self.max_growth:
            return Verdict(Placement.INLINE, Reason.GROWS_TOO_MUCH)
        return None

    def describe(self, candidate: Candidate) -> str:
        excess = candidate.result_bytes - candidate.source_bytes
        text = f"{excess:+,} bytes net against {exact_size(self.threshold or 0)}"
        if self.max_growth and candidate.source_bytes:
            growth = candidate.result_bytes / candidate.source_bytes
            text += f", {growth:.2f} times its roots against {self.max_growth:g}"
        return text


@dataclass(frozen=True)
class BitExtension(Rule):
    """Places a result that is larger than its source because narrow data was widened."""

    name: ClassVar[str] = "bit-extension"
    placement: Placement = Placement.INLINE

    def judge(self, candidate: Candidate) -> Verdict | None:
        # A widened slice of a weight can still be smaller than the weight that dies with it.
        costs_nothing = candidate.net_bytes <= 0 or candidate.result_bytes <= _ALIGNMENT
        exempt = self.placement is Placement.INLINE and (costs_nothing or candidate.costly)
        if not candidate.widened or exempt:
            return None
        return Verdict(self.placement, Reason.WIDENED)

    def describe(self, candidate: Candidate) -> str:
        sizes = f"{candidate.compact_bytes:,} bytes become {candidate.result_bytes:,}"
        if candidate.widened:
            but = ", by costly work" if candidate.costly else ", which takes no more space"
            but = "" if self.judge(candidate) else but
            return f"{candidate.element_type} data is widened: {sizes}{but}"
        if candidate.compact_bytes < candidate.result_bytes:
            return f"{sizes}, but nothing narrow is widened"
        return "it is no larger than its data"


@dataclass(frozen=True)
class Duplicate(Rule):
    """Keeps inline a second form of a source that stays anyway, padding, and cheap tables."""

    name: ClassVar[str] = "duplicate"
    tolerance: int = 4096
    """The net bytes that a second form may take."""
    min_share: float = 0.1
    """A result below this part of its roots is a summary, such as row sums, and not a form."""

    def judge(self, candidate: Candidate) -> Verdict | None:
        if candidate.padded and candidate.net_bytes > self.tolerance:
            return Verdict(Placement.INLINE, Reason.MOSTLY_PADDING)
        if candidate.generated and candidate.net_bytes > self.tolerance:
            return Verdict(Placement.INLINE, Reason.CHEAP_TABLE)
        if self._exemption(candidate):
            return None
        return Verdict(Placement.INLINE, Reason.SOURCE_STAYS_ALIVE)

    def describe(self, candidate: Candidate) -> str:
        if not (verdict := self.judge(candidate)):
            return self._exemption(candidate) or ""
        cause = "it pads" if candidate.padded else "it is a table"
        cause = "its source stays" if verdict.reason is Reason.SOURCE_STAYS_ALIVE else cause
        limit = exact_size(self.tolerance)
        return f"{cause}, so it adds {candidate.net_bytes:,} bytes against {limit}"

    def _exemption(self, candidate: Candidate) -> str | None:
        if candidate.sources_die or not candidate.has_source:
            return "no source stays beside it"
        if candidate.net_bytes <= self.tolerance:
            return f"{candidate.net_bytes:+,} bytes net against {exact_size(self.tolerance)}"
        if candidate.result_bytes < candidate.source_bytes * self.min_share:
            return f"it is under {self.min_share:g} of its roots"
        if candidate.costly:
            return "it is costly to make"
        packed = bool(candidate.uses) and all(use.packed for use in candidate.uses)
        if packed and candidate.cannot_fold and not candidate.widened:
            return "data tiling asks for this copy, and it cannot fold"
        return None


@dataclass(frozen=True)
class Budget(Rule):
    """Spends an allowance of net bytes on the candidates that save the most time for each byte."""

    name: ClassVar[str] = "budget"
    allowance: int

    def for_model(self, model: Model) -> Rule:
        prices: dict[str, int] = {}
        savings: dict[str, float] = {}
        left = self.allowance
        for candidate in model.analysis.candidates:
            value = candidate.twin_of or candidate.id
            if placement := model.overridden.get(candidate.id):
                left -= 0 if candidate.twin_of else max(_price(candidate, placement), 0)
            elif (
                candidate.has_source
                and candidate.result_bytes > _ALIGNMENT
                and not candidate.is_root
            ):
                prices[value] = _price(candidate, Placement.FOLD)
                savings[value] = savings.get(value, 0.0) + model.inline_ns(candidate)
        prices = {value: price for value, price in prices.items() if price > 0}
        paid = set()
        for value in sorted(prices, key=lambda value: -savings[value] / prices[value]):
            if prices[value] <= left and savings[value] > 0:
                paid.add(value)
                left -= prices[value]
        return _Spending(self.allowance, prices, savings, frozenset(paid))


def _price(candidate: Candidate, placement: Placement) -> int:
    """A shared source dies only if all that need it fold, so a budget does not count on that."""
    if placement is Placement.INLINE:
        return 0
    certain = candidate.sources_die or candidate.net_bytes <= 0
    return candidate.net_bytes_at(placement) if certain else candidate.result_bytes


@dataclass(frozen=True)
class _Spending(Budget):
    prices: Mapping[str, int] = field(repr=False)
    savings: Mapping[str, float] = field(repr=False)
    paid: frozenset[str] = field(repr=False)

    def judge(self, candidate: Candidate) -> Verdict | None:
        value = candidate.twin_of or candidate.id
        if value in self.paid:
            return Verdict(Placement.FOLD, Reason.WITHIN_BUDGET)
        return Verdict(Placement.INLINE, Reason.OVER_BUDGET) if value in self.prices else None

    def describe(self, candidate: Candidate) -> str:
        value = candidate.twin_of or candidate.id
        if value not in self.prices:
            return "it takes nothing from the allowance"
        return (
            f"{self.prices[value]:,} of {exact_size(self.allowance)} would save an estimated "
            f"{self.savings[value] / 1000:,.1f} us a call"
        )
