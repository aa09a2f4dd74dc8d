"""A plan: one decision for each candidate, with the reasons and numbers behind it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from hoistcheck.analysis.records import Analysis, Candidate, Placement, Reason, Use
from hoistcheck.fusion.plans import KernelPlan, Unfused
from hoistcheck.policy.widening import Widening
from hoistcheck.version import tool_versions

SCHEMA = 1


@dataclass(frozen=True)
class Opinion:
    """What one rule, or the overrides, said of a candidate."""

    rule: str
    placement: Placement | None
    reason: str | None
    detail: str


@dataclass(frozen=True)
class Decision:
    """What a policy does with a candidate."""

    placement: Placement
    rule: str
    """A rule's name, `override`, or `default` if nothing had an opinion."""
    reason: str
    net_bytes: int = 0
    enforced: bool = True
    """Whether hoistcheck carries it out and audits it, rather than leaving it to IREE."""
    widening: tuple[Widening, ...] = ()
    """The choice for each use, of a candidate that is inline or that a contraction reads."""
    opinions: tuple[Opinion, ...] = ()

    @property
    def absorbed(self) -> bool:
        return self.reason == Reason.ABSORBED

    @property
    def read_at(self) -> Placement:
        """The placement for which its methods are chosen. One that is left to IREE is stored."""
        is_left = self.placement is Placement.INLINE and not self.enforced
        return Placement.FOLD if is_left else self.placement

    @property
    def stored(self) -> bool:
        """Does hoistcheck give the candidate a global?"""
        return self.enforced and not self.absorbed and self.placement is not Placement.INLINE


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    decision: Decision

    @property
    def is_read_as_stored(self) -> bool:
        """Does a contraction read the candidate with no widening?"""
        is_left = self.candidate.is_compact and not self.decision.enforced
        return self.candidate.is_contracted and (self.decision.stored or is_left)

    @property
    def choices(self) -> list[tuple[Use, Widening]]:
        """Each use that has a method, with the offers for its placement."""
        pairs = zip(self.candidate.uses, self.decision.widening, strict=False)
        return [(use.at(self.decision.read_at), widening) for use, widening in pairs]

    def with_widening(self, widening: Iterable[Widening]) -> "Entry":
        return Entry(self.candidate, replace(self.decision, widening=tuple(widening)))


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a policy does with a model, beside what stock IREE does."""

    model: str
    policy: str
    flags: tuple[str, ...]
    analysis: Analysis
    entries: tuple[Entry, ...]
    """The candidates, and then the roots that a matmul or a convolution reads as they are."""
    kernels: tuple[KernelPlan, ...] = ()
    """The dispatches that hoistcheck writes, in program order."""
    left_to_iree: tuple[Unfused, ...] = ()
    """The ops between the kernels that were refused one of their own."""

    @property
    def placed(self) -> list[Entry]:
        """The entries of the values that are computed, and so have a placement to decide."""
        return [entry for entry in self.entries if not entry.candidate.is_root]

    @property
    def fallbacks(self) -> list[Entry]:
        """The entries that have stock's placement, because the policy's could not be built."""
        return [entry for entry in self.entries if entry.decision.reason == Reason.FALLBACK]

    @property
    def weight_bytes(self) -> int:
        """The constants and parameters that the model has before hoisting."""
        return self.analysis.weight_bytes

    @property
    def stock_bytes(self) -> int:
        """An estimate of the constants that stock IREE would keep."""
        if self.analysis.stock is not None:
            return sum(stored.bytes for stored in self.analysis.stock)
        return self.weight_bytes + sum(entry.candidate.stock.net_bytes for entry in self.entries)

    @property
    def planned_bytes(self) -> int:
        """An estimate of the constants under the policy."""
        if not any(entry.decision.enforced for entry in self.entries):
            return self.stock_bytes
        return self.weight_bytes + sum(entry.decision.net_bytes for entry in self.entries)

    @property
    def choices(self) -> list[tuple[Candidate, Use, Widening]]:
        """Each use that has a method."""
        return [(entry.candidate, *pair) for entry in self.entries for pair in entry.choices]

    @property
    def rounded(self) -> list[KernelPlan]:
        """The kernels that round their inputs to 8 bits."""
        return [kernel for kernel in self.kernels if kernel.rounds_in]

    @property
    def rounding(self) -> str:
        """Says how many layers round, if any do."""
        if len(self.rounded) == 1:
            return "1 layer rounds its input to 8 bits"
        return f"{len(self.rounded):,} layers round their inputs to 8 bits" if self.rounded else ""

    def to_json(self) -> dict[str, Any]:
        """Returns what `analyze --json` prints."""
        return {
            "schema": SCHEMA,
            "versions": tool_versions(),
            "model": self.model,
            "policy": self.policy,
            "flags": list(self.flags),
            "target": self.analysis.target,
            "weight_bytes": self.weight_bytes,
            "stock_bytes": self.stock_bytes,
            "planned_bytes": self.planned_bytes,
            "candidates": list(map(_as_json, self.placed)),
            "direct": [
                {
                    "id": entry.candidate.id,
                    "name": entry.candidate.name,
                    "type": entry.candidate.result_type,
                    "widening": list(map(asdict, entry.decision.widening)),
                }
                for entry in self.entries
                if entry.is_read_as_stored and entry.decision.widening
            ],
            "rounded_layers": list(dict.fromkeys(kernel.layers[0] for kernel in self.rounded)),
            "kernels": list(map(asdict, self.kernels)),
            "left_to_iree": list(map(asdict, self.left_to_iree)),
        }


def _as_json(entry: Entry) -> dict[str, Any]:
    """A use shows its offers for an inline weight. Any others show in what was passed over."""
    document = asdict(entry.candidate)
    for use in document["uses"]:
        del use["when_folded"], use["when_loaded"]
    is_scalar = entry.candidate.result_type[0].isalpha()
    return document | {"scalar": is_scalar, "decision": asdict(entry.decision)}
