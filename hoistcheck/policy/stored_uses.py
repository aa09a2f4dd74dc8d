"""Methods for the consumers of stored tensors, and what a weight's new layout makes needless."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hoistcheck.analysis.records import Placement, Reason
from hoistcheck.policy.plan import Entry


def is_kept_as_it_is(entry: Entry) -> bool:
    """Do a candidate's consumers read it with no widening?"""
    candidate, decision = entry.candidate, entry.decision
    compact = candidate.has_source and candidate.result_bytes <= candidate.compact_bytes
    contracted = any(use.consumer.contracts for use in candidate.uses)
    return contracted and (decision.stored or (compact and not decision.enforced))


def without_bypassed(entries: Sequence[Entry]) -> list[Entry]:
    """A weight is packed from its roots, so the cuts on the way to it need not be stored."""
    needed: dict[str, list[bool]] = defaultdict(list)
    result = []
    for entry in reversed(entries):
        candidate, decision = entry.candidate, entry.decision
        methods = [not each.repacks for each in decision.widening]
        wanted = [*needed[candidate.id], *(methods or [True] * len(candidate.uses))]
        bypassed = bool(wanted) and not any(wanted)
        for source in candidate.sources:
            needed[source].append(not bypassed)
        if bypassed and decision.stored:
            net_bytes = decision.net_bytes if decision.placement is Placement.FOLD else 0
            decision = replace(decision, reason=Reason.ABSORBED, net_bytes=net_bytes)
        result.append(Entry(candidate, decision))
    return result[::-1]
