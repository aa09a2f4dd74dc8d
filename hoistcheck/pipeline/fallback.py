"""Leaves to IREE the weights for which nothing else has worked, and has the plan say so."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hoistcheck.analysis.records import Reason
from hoistcheck.policy.plan import Decision, Entry, Opinion, Plan
from hoistcheck.support.text import printable

PLACEMENT = "placement"
"""Stands for a method among those that are barred, beside the id of a candidate."""
_RULE = "fallback"
_MOST_NAMED = 3


def with_fallbacks(
    entries: Sequence[Entry], barred: Mapping[tuple[str, str], str]
) -> tuple[Entry, ...]:
    """Returns the entries with stock's placement where ours is barred.

    The values that such a one is made from, or is made into, go with it, and so do its twins.
    """
    causes = {id_: cause for (id_, what), cause in barred.items() if what == PLACEMENT}
    related: dict[str, list[str]] = defaultdict(list)
    for candidate in (entry.candidate for entry in entries if causes):
        for other in filter(None, (*candidate.sources, candidate.twin_of)):
            related[candidate.id].append(other)
            related[other].append(candidate.id)
    pending = list(causes)
    while pending:
        id_ = pending.pop()
        for other in (each for each in related[id_] if each not in causes):
            causes[other] = causes[id_]
            pending.append(other)
    return tuple(
        _as_stock(entry, causes[entry.candidate.id]) if entry.candidate.id in causes else entry
        for entry in entries
    )


def fallback_notes(plan: Plan) -> list[str]:
    """Returns a sentence for each cause for which weights have stock's placement."""
    names: dict[str, list[str]] = defaultdict(list)
    for entry in plan.fallbacks:
        names[entry.decision.opinions[0].detail].append(entry.candidate.name)
    return [describe_loss(lost, PLACEMENT, cause) for cause, lost in names.items()]


def describe_loss(names: Sequence[str], method: str, cause: str) -> str:
    """Says that some weights have lost a method, or their placement."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    got = "stock IREE's placement" if method == PLACEMENT else f"another method than `{method}`"
    return f"{printable(', '.join(names[:_MOST_NAMED]))}{more} got {got}: {cause}."


def _as_stock(entry: Entry, cause: str) -> Entry:
    stock, decision = entry.candidate.stock, entry.decision
    if not decision.enforced:
        return entry.with_widening(())
    opinions = Opinion(_RULE, stock.placement, Reason.FALLBACK, cause), *decision.opinions
    fallen = Decision(stock.placement, _RULE, Reason.FALLBACK, stock.net_bytes, False, (), opinions)
    return Entry(entry.candidate, fallen)
