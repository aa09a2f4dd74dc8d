"""One weight's chain and verdicts, in words."""

from fnmatch import fnmatchcase
from itertools import chain

from hoistcheck.analysis.records import Placement, Step, meaning
from hoistcheck.fusion.plans import KernelPlan
from hoistcheck.policy.plan import Entry, Plan
from hoistcheck.reporting.render.plans import listed_entries
from hoistcheck.support.errors import InputError
from hoistcheck.support.terminal import Screen
from hoistcheck.support.text import printable, spell_stray_bytes
from hoistcheck.support.toml_schema import suggest

_MOST_SHOWN = 8


def print_explanation(plan: Plan, name: str) -> None:
    """Describes the candidates that `name` stands for."""
    screen, entries = Screen(), find_entries(plan, name)
    for number, entry in enumerate(entries[:_MOST_SHOWN]):
        if number:
            screen.line()
        _describe(screen, entry, plan)
    if (more := len(entries) - _MOST_SHOWN) > 0:
        screen.line(f"\n{more} more candidates match. Give a longer name, or an id.")


def find_entries(plan: Plan, name: str) -> list[Entry]:
    """Matches a whole name first, then a pattern, then a part. Weights go before layers."""
    name, entries = spell_stray_bytes(name), listed_entries(plan)
    layers = _layers(plan, entries)
    for matches in (
        lambda text: text == name,
        lambda text: fnmatchcase(text, name),
        lambda text: name.lower() in text.lower(),
    ):
        if found := [entry for entry in entries if any(map(matches, _names(entry)))]:
            return found
        if found := [e for e, own in zip(entries, layers, strict=True) if any(map(matches, own))]:
            return found
        if any(name == root.name for root in plan.analysis.roots):
            raise InputError(
                f"{plan.model} uses {name} as it is. Nothing is computed from it alone, so it is "
                "no candidate. `hoistcheck analyze` lists those."
            )
    hint = suggest(name, [*(entry.candidate.name for entry in entries), *chain(*layers)])
    raise InputError(
        f"{plan.model} has no candidate named {name}, and no such layer that reads one."
        f"{hint or ' `hoistcheck analyze` lists them.'}"
    )


def _layers(plan: Plan, entries: list[Entry]) -> list[list[str]]:
    """Returns the layers that read each candidate, with those that share their kernels."""
    shared = {kernel.use: kernel.layers for kernel in plan.kernels}
    return [
        [layer for use in entry.candidate.uses for layer in (use.layer, *shared.get(use.id, ()))]
        for entry in entries
    ]


def _names(entry: Entry) -> list[str]:
    candidate = entry.candidate
    roots = [name for root in candidate.roots for name in (root.name, *root.aliases)]
    return [candidate.id, candidate.name, *roots]


def _describe(screen: Screen, entry: Entry, plan: Plan) -> None:
    candidate, decision = entry.candidate, entry.decision
    screen.line(printable(f"{candidate.name} (id {candidate.id}, in {candidate.function})"))
    screen.line("\nchain")
    width = max(len(step.type) for step in candidate.chain)
    for number, step in enumerate(candidate.chain):
        screen.line(_step(number, step, width))
    if candidate.is_root:
        screen.line()
        screen.paragraph(f"{plan.policy}: {meaning(decision.reason)}")
    else:
        _describe_placements(screen, entry, plan)
    for widening, use in zip(decision.widening, candidate.uses, strict=False):
        method = widening.method
        method += f", in {widening.panels} slices" if widening.panels > 1 else ""
        method += f", in tiles of {widening.tile}" if widening.tile else ""
        _item(screen, f"{widening.consumer} use", f"{method} ({widening.detail})")
        _item(screen, "  in", use.layer)
        for kernel in (each for each in plan.kernels if each.use == use.id):
            _describe_kernel(screen, kernel)
        if widening.why_exact:
            _item(screen, "  stays exact", widening.why_exact)
        for refusal in widening.passed_over:
            _item(screen, "  passed over", f"{refusal.method}: {refusal.reason}")


def _describe_kernel(screen: Screen, kernel: KernelPlan) -> None:
    facts = [kernel.name]
    if blocks := kernel.schedule:
        facts.append(f"{kernel.instruction} on {kernel.activations} activations")
        facts.append(f"MR {blocks.mr}, NR {blocks.nr}, KC {blocks.kc}, MC {blocks.mc}")
        if rows := blocks.streamed_rows:
            facts.append(f"it streams the weight past {rows} {'row' if rows == 1 else 'rows'}")
    _item(screen, "  kernel", "; ".join(facts))
    if kernel.rounds_in:
        _item(screen, "  rounds", f"its input to 8 bits, in blocks of {kernel.rounds_in}")
    if layout := kernel.layout:
        sides = f", and {' and '.join(layout.sides)} for each column" if layout.sides else ""
        block = f" and {layout.block} rows" if layout.block else ""
        panels = f"{layout.width} columns of {layout.coding} codes"
        _item(screen, "  panels", f"{panels}{sides}{block}: {layout.bytes:,} bytes")
    if others := kernel.layers[1:]:
        _item(screen, "  also does", ", ".join(others))
    for refused in kernel.refused:
        _item(screen, "  not fused", f"{refused.layer}: {refused.reason}")


def _describe_placements(screen: Screen, entry: Entry, plan: Plan) -> None:
    decision, stock = entry.decision, entry.candidate.stock
    screen.line(f"\nstock IREE: {stock.placement}, {stock.net_bytes:+,} bytes")
    if stock.first_run is not stock.reason:
        _item(screen, "first run", meaning(stock.first_run))
    _item(screen, stock.reason, meaning(stock.reason))
    screen.line(f"\n{printable(plan.policy)}: {decision.placement}, {decision.net_bytes:+,} bytes")
    for opinion in decision.opinions:
        said = "lets it pass"
        if opinion.placement:
            said = "stops it" if opinion.placement is Placement.INLINE else "says"
            said = f"{said}: {opinion.placement}"
        detail = opinion.detail or meaning(opinion.reason or "")
        _item(screen, opinion.rule, f"{said} ({detail})" if detail else said)
    _item(screen, "decided by", f"{decision.rule}: {meaning(decision.reason)}")


def _item(screen: Screen, label: str, text: str) -> None:
    screen.paragraph(text, indent=f"  {printable(label):<15} ", hang=" " * 18)


def _step(number: int, step: Step, width: int) -> str:
    what = f"{step.op} {step.name}" if step.name else step.op
    inputs = f" of {', '.join(f'%{index}' for index in step.inputs)}" if step.inputs else ""
    notes = ("  <- widens" if step.widens else "") + ("  <- cut" if step.cut else "")
    return printable(
        f"  %{number:<2} {step.type:<{width}} {step.bytes:>11,} B  {what}{inputs}{notes}"
    )
