"""A plan as a table for the terminal."""

from rich.table import Table

from hoistcheck.analysis.records import Placement
from hoistcheck.policy.plan import Entry, Plan
from hoistcheck.support.terminal import console
from hoistcheck.support.text import printable
from hoistcheck.support.units import format_size

_MOST_ROWS = 40


def print_plan(plan: Plan, *, everything: bool = False) -> None:
    """Prints the totals, then the candidates that cost the most."""
    out = console()
    policy = printable(plan.policy)
    out.print(f"{printable(plan.model)} has {format_size(plan.weight_bytes)} of weights.")
    if not plan.entries:
        out.print("Nothing is computed from them alone, so there is nothing to hoist.")
        return
    out.print(
        f"Estimated constants: {format_size(plan.stock_bytes)} with stock IREE, "
        f"{format_size(plan.planned_bytes)} under {policy}.\n"
    )
    entries = sorted(plan.entries, key=_importance, reverse=True)
    shown = entries if everything else entries[:_MOST_ROWS]
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    table.add_column("weight", overflow="fold", min_width=12)
    table.add_column("type", no_wrap=True)
    table.add_column("stock", no_wrap=True)
    table.add_column("adds", justify="right", no_wrap=True)
    table.add_column("policy", no_wrap=True)
    table.add_column("rule", no_wrap=True)
    for entry in shown:
        candidate, decision = entry.candidate, entry.decision
        table.add_row(
            printable(candidate.name),
            f"{candidate.element_type}>{candidate.result_type.lstrip('0123456789?x')}",
            candidate.stock.placement,
            format_size(candidate.stock.net_bytes, signed=True),
            decision.placement,
            decision.reason if decision.absorbed else printable(decision.rule),
        )
    out.print(table)
    if rest := entries[len(shown) :]:
        adds = format_size(sum(entry.candidate.stock.net_bytes for entry in rest), signed=True)
        out.print(f"and {len(rest):,} others, which add {adds} with stock. --all lists them.")
    out.print("\n`hoistcheck explain MODEL NAME` gives a weight's chain and the reasons.")


def _importance(entry: Entry) -> tuple[int, bool, int]:
    candidate = entry.candidate
    added = max(candidate.stock.net_bytes, entry.decision.net_bytes)
    return added, entry.decision.placement is Placement.INLINE, candidate.result_bytes
