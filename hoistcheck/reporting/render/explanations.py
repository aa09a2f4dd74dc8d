"""One weight's chain and verdicts, in words."""

import textwrap
from fnmatch import fnmatchcase

from hoistcheck.analysis.records import Placement, Step, meaning
from hoistcheck.policy.plan import Entry, Plan
from hoistcheck.support.errors import InputError
from hoistcheck.support.text import printable
from hoistcheck.support.toml_schema import suggest

_MOST_SHOWN = 8


def explain(plan: Plan, name: str) -> str:
    """Describes the candidates that `name` stands for."""
    entries = find_entries(plan, name)
    texts = ["\n".join(_describe(entry, plan)) for entry in entries[:_MOST_SHOWN]]
    if (more := len(entries) - _MOST_SHOWN) > 0:
        texts.append(f"{more} more candidates match. Give a longer name, or an id.")
    return "\n\n".join(texts)


def find_entries(plan: Plan, name: str) -> list[Entry]:
    """Matches a whole name or id first, then a pattern, then a part of a name."""
    for matches in (
        lambda text: text == name,
        lambda text: fnmatchcase(text, name),
        lambda text: name.lower() in text.lower(),
    ):
        if found := [entry for entry in plan.entries if any(map(matches, _names(entry)))]:
            return found
        if any(name == root.name for root in plan.analysis.roots):
            raise InputError(
                f"{plan.model} uses {name} as it is. Nothing is computed from it alone, so it is "
                "no candidate. `hoistcheck analyze` lists those."
            )
    hint = suggest(name, [entry.candidate.name for entry in plan.entries])
    raise InputError(
        f"{plan.model} has no candidate named {name}.{hint or ' `hoistcheck analyze` lists them.'}"
    )


def _names(entry: Entry) -> list[str]:
    candidate = entry.candidate
    roots = [name for root in candidate.roots for name in (root.name, *root.aliases)]
    return [candidate.id, candidate.name, *roots]


def _describe(entry: Entry, plan: Plan) -> list[str]:
    candidate, decision, stock = entry.candidate, entry.decision, entry.candidate.stock
    lines = [
        printable(f"{candidate.name} (id {candidate.id}, in {candidate.function})"),
        "",
        "chain",
    ]
    width = max(len(step.type) for step in candidate.chain)
    lines += [_step(number, step, width) for number, step in enumerate(candidate.chain)]
    lines += ["", f"stock IREE: {stock.placement}, {stock.net_bytes:+,} bytes"]
    if stock.first_run is not stock.reason:
        lines += _item("first run", meaning(stock.first_run))
    lines += _item(stock.reason, meaning(stock.reason))
    lines += ["", printable(f"{plan.policy}: {decision.placement}, {decision.net_bytes:+,} bytes")]
    for opinion in decision.opinions:
        said = "lets it pass"
        if opinion.placement:
            said = "stops it" if opinion.placement is Placement.INLINE else "says"
            said = f"{said}: {opinion.placement}"
        detail = opinion.detail or meaning(opinion.reason or "")
        lines += _item(opinion.rule, f"{said} ({detail})" if detail else said)
    lines += _item("decided by", f"{decision.rule}: {meaning(decision.reason)}")
    for widening in decision.widening:
        panels = f", in {widening.panels} panels" * (widening.panels > 1)
        lines += _item(f"{widening.consumer} use", f"{widening.method}{panels} ({widening.detail})")
    return lines


def _step(number: int, step: Step, width: int) -> str:
    what = f"{step.op} {step.name}" if step.name else step.op
    inputs = f" of {', '.join(f'%{index}' for index in step.inputs)}" * bool(step.inputs)
    notes = "  <- widens" * step.widens + "  <- cut" * step.cut
    return printable(
        f"  %{number:<2} {step.type:<{width}} {step.bytes:>11,} B  {what}{inputs}{notes}"
    )


def _item(label: str, text: str) -> list[str]:
    first = f"  {printable(label):<15} "
    return textwrap.wrap(printable(text), 80, initial_indent=first, subsequent_indent=" " * 18)
