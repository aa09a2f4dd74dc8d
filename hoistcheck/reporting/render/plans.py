"""A plan as a table for the terminal."""

from hoistcheck.analysis.records import Placement
from hoistcheck.methods.settings import Activations
from hoistcheck.policy.plan import Entry, Plan
from hoistcheck.policy.widening import Widening
from hoistcheck.reporting.model.grouping import AS_IS
from hoistcheck.support.terminal import Grid, Screen
from hoistcheck.support.units import format_size

_MOST_ROWS = 40


def print_plan(plan: Plan, *, everything: bool = False) -> None:
    """Prints the totals, then the candidates that cost the most."""
    screen = Screen()
    screen.paragraph(f"{plan.model} has {format_size(plan.weight_bytes)} of weights.")
    if plan.placed:
        screen.paragraph(
            f"Estimated constants: {format_size(plan.stock_bytes)} with stock IREE, "
            f"{format_size(plan.planned_bytes)} under {plan.policy}."
        )
    else:
        screen.paragraph("Nothing is computed from them alone, so there is nothing to hoist.")
    if plan.rounding:
        screen.paragraph(f"{plan.rounding}, which `int8` marks below.")
    entries = sorted(listed_entries(plan), key=_importance, reverse=True)
    if not entries:
        return
    screen.line()
    shown = entries if everything else entries[:_MOST_ROWS]
    several = len({entry.candidate.function for entry in entries}) > 1
    lines = tuple((*_cells(entry), entry.candidate.function if several else "") for entry in shown)
    head = ("weight", "type", "stock", "adds", "policy", "rule", "method", "function")
    screen.grid(Grid(head, lines, frozenset({1, 2, 4, 5, 6, 7})))
    if rest := entries[len(shown) :]:
        adds = format_size(sum(entry.candidate.stock.net_bytes for entry in rest), signed=True)
        screen.line(f"and {len(rest):,} others, which add {adds} with stock. --all lists them.")
    screen.line()
    screen.paragraph("`hoistcheck explain MODEL NAME` gives a weight's chain and the reasons.")


def listed_entries(plan: Plan) -> list[Entry]:
    """A root that a function loads twice is listed once."""
    return list({entry.candidate.id: entry for entry in plan.entries}.values())


def _cells(entry: Entry) -> tuple[str, ...]:
    candidate, decision = entry.candidate, entry.decision
    methods = ",".join(dict.fromkeys(map(_method, decision.widening)))
    if candidate.is_root:
        return candidate.name, candidate.element_type, AS_IS, "", AS_IS, "", methods
    return (
        candidate.name,
        f"{candidate.element_type}>{candidate.result_type.lstrip('0123456789?x')}",
        candidate.stock.placement,
        format_size(candidate.stock.net_bytes, signed=True),
        decision.placement,
        decision.reason if decision.absorbed else decision.rule,
        methods,
    )


def _method(widening: Widening) -> str:
    words = [widening.method, widening.tile] if widening.tile else [widening.method]
    if widening.activations is not Activations.EXACT:
        words.append(widening.activations)
    return " ".join(words)


def _importance(entry: Entry) -> tuple[int, bool, int]:
    candidate = entry.candidate
    added = max(candidate.stock.net_bytes, entry.decision.net_bytes)
    return added, entry.decision.placement is Placement.INLINE, candidate.result_bytes
