"""A plan: one decision for each candidate, with the reasons and numbers behind it."""

from dataclasses import asdict, dataclass
from typing import Any

from hoistcheck.analysis.records import Analysis, Candidate, Placement, Reason, Use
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
    """For an inline candidate, the choice for each of its uses."""
    opinions: tuple[Opinion, ...] = ()

    @property
    def absorbed(self) -> bool:
        return self.reason == Reason.ABSORBED

    @property
    def stored(self) -> bool:
        """Does hoistcheck give the candidate a global?"""
        return self.enforced and not self.absorbed and self.placement is not Placement.INLINE


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    decision: Decision


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a policy does with a model, beside what stock IREE does."""

    model: str
    policy: str
    flags: tuple[str, ...]
    analysis: Analysis
    entries: tuple[Entry, ...]
    direct: tuple[Entry, ...] = ()
    """The roots and stored candidates that a matmul or a convolution reads as they are."""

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
        return [
            (entry.candidate, use, widening)
            for entry in (*self.entries, *self.direct)
            for use, widening in zip(entry.candidate.uses, entry.decision.widening, strict=False)
        ]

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
            "candidates": [
                asdict(entry.candidate) | {"decision": asdict(entry.decision)}
                for entry in self.entries
            ],
            "direct": [
                {
                    "id": entry.candidate.id,
                    "name": entry.candidate.name,
                    "type": entry.candidate.result_type,
                    "widening": list(map(asdict, entry.decision.widening)),
                }
                for entry in self.direct
            ],
        }
