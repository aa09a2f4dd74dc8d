"""What a plan leads to, as far as the planner can tell."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from hoistcheck.analysis.records import Analysis, Placement
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Decision, Entry
from hoistcheck.policy.planning import decide


@dataclass(frozen=True)
class Sizes:
    """The planner's estimates, without code and activations."""

    constants: int = 0
    file: int = 0


def plan_effects(analysis: Analysis, policy: Policy) -> list[object]:
    """Returns plain data that is the same for two policies only if they give the same build."""
    return [asdict(_effect(entry.decision)) for entry in decide(analysis, policy)]


def _effect(decision: Decision) -> Decision:
    """Returns the part of a decision that bears on the build."""
    widening = tuple(
        replace(each, estimate_ns=0, detail="", passed_over=()) for each in decision.widening
    )
    reason = decision.reason if decision.absorbed else ""
    return replace(decision, rule="", reason=reason, net_bytes=0, widening=widening, opinions=())


def estimate(analysis: Analysis, entries: Sequence[Entry]) -> Sizes:
    """Returns the sizes that a plan leads to."""
    embedded = sum(root.bytes for root in analysis.roots if not root.parameter)
    added = [(entry.decision.placement, entry.decision.net_bytes) for entry in entries]
    return Sizes(
        constants=analysis.weight_bytes + sum(size for _, size in added),
        file=embedded + sum(size for placement, size in added if placement is Placement.FOLD),
    )
