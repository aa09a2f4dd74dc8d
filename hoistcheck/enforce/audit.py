"""The audit: does the compiler's own IR, after its last hoisting run, keep what the plan says?"""

import logging
from collections import defaultdict
from collections.abc import Sequence

from hoistcheck.analysis.records import Placement, Storage, Stored
from hoistcheck.analysis.stock.attribution import attribute
from hoistcheck.analysis.stock.inventory import INLINED_BYTES, Item
from hoistcheck.policy.plan import Entry, Plan
from hoistcheck.support.errors import CheckError
from hoistcheck.support.units import format_size

_log = logging.getLogger(__name__)
_WORTH_A_WARNING = 1 << 16
_MOST_LISTED = 10


class AuditError(CheckError):
    """Some placements did not hold."""

    def __init__(self, message: str, candidates: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.candidates = candidates


def audit(plan: Plan, items: Sequence[Item]) -> tuple[Stored, ...]:
    """Returns what the module keeps, or raises AuditError if that is not what was planned."""
    planned = [entry for entry in plan.entries if not entry.decision.absorbed]
    stored = attribute(
        items, plan.analysis, {e.candidate.id: e.decision.placement for e in planned}
    )
    twins = {e.candidate.id: e.candidate.twin_of or e.candidate.id for e in plan.entries}
    found: dict[str, set[Placement]] = defaultdict(set)
    for each in stored:
        if each.candidate:
            loaded = each.storage is Storage.LOAD
            found[twins[each.candidate]].add(Placement.LOAD if loaded else Placement.FOLD)
    wanted: dict[str, set[Placement]] = defaultdict(set)
    for entry in planned:
        wanted[twins[entry.candidate.id]].add(entry.decision.placement)
    present = {each.key for each in stored}
    problems = {
        entry.candidate.id: f"{entry.candidate.name} ({entry.candidate.result_type}) should be "
        f"{entry.decision.placement}, but {problem}"
        for entry in planned
        if entry.decision.enforced
        and (value := twins[entry.candidate.id])
        and (problem := _problem(entry, found[value], wanted[value], present))
    }
    if problems:
        listed = "".join(f"\n  {problem}" for problem in [*problems.values()][:_MOST_LISTED])
        if len(problems) > _MOST_LISTED:
            listed += f"\n  and {len(problems) - _MOST_LISTED} more"
        raise AuditError(
            f"policy {plan.policy} did not hold for {plan.model}, so nothing was written:{listed}"
            "\nA flag or this release of IREE may undo it. --save-temps keeps each stage.",
            list(problems),
        )
    _warn_of_copies(stored, {v for v, ps in wanted.items() if Placement.LOAD in ps}, twins)
    return stored


def _problem(
    entry: Entry, found: set[Placement], wanted: set[Placement], present: set[str]
) -> str | None:
    """`found` and `wanted` are for all twins of the candidate, which cannot be told apart."""
    candidate, placement = entry.candidate, entry.decision.placement
    if placement in found or candidate.result_bytes <= INLINED_BYTES:
        return None
    if Placement.LOAD in found - wanted:
        return "it is made at load"
    if Placement.FOLD in found - wanted:
        return "it is stored in the module"
    # A folded value can vanish into a splat or an equal constant, even into its own source.
    others = (root for root in candidate.roots[:1] if root.bytes != candidate.result_bytes)
    frees_root = candidate.sources_die and not candidate.sources
    source_stays = frees_root and any(root.key in present for root in others)
    if placement is Placement.LOAD or (placement is Placement.FOLD and source_stays):
        return "no global holds it"
    return None


def _warn_of_copies(stored: Sequence[Stored], loaded: set[str], twins: dict[str, str]) -> None:
    """Late data tiling, for one, copies weights that were no candidates when the plan was made."""
    copies = [
        each
        for each in stored
        if each.storage is Storage.LOAD
        and each.source_bytes
        and twins.get(each.candidate or "") not in loaded
    ]
    if (total := sum(each.bytes for each in copies)) >= _WORTH_A_WARNING:
        _log.warning(
            "IREE makes %s of further copies at load, the largest from %s. They arise after the "
            "stage at which a policy acts.",
            *(format_size(total), max(copies, key=lambda each: each.bytes).name),
        )
