"""A plan's const-expr graph in Graphviz's DOT language.

Each candidate has its own chain. Steps with the same op, type and inputs are drawn once.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from hoistcheck.analysis.records import Placement, Step
from hoistcheck.policy.plan import Entry, Plan
from hoistcheck.support.text import printable

_FILLS = {Placement.FOLD: "#fde3c0", Placement.LOAD: "#f9cdd3", Placement.INLINE: "#d5ecd9"}
_ROOT_FILL = "#d8e6f7"
_LONGEST_LINE = 400


@dataclass
class _Node:
    number: int
    step: Step
    inputs: tuple[int, ...]
    entry: Entry | None = None


def render_dot(plan: Plan) -> str:
    """Returns the graph. A candidate's colour is its placement, and a dashed edge leaves a cut."""
    nodes, cuts = _merge(plan)
    title = _quoted(f"{plan.model} under {plan.policy}")
    lines = [
        "digraph constants {",
        f'  graph [label={title}, labelloc=t, rankdir=LR, fontname="Helvetica"];',
        '  node [shape=box, style="filled,rounded", fontname="Helvetica", fontsize=10];',
        '  edge [fontname="Helvetica", fontsize=10];',
    ]
    for node in nodes:
        fill = _ROOT_FILL if node.step.name else "white"
        fill = _FILLS[node.entry.decision.placement] if node.entry else fill
        lines.append(f'  n{node.number} [label={_label(node, plan)}, fillcolor="{fill}"];')
        for source in node.inputs:
            cut = ' [style=dashed, label="cut"]' if (source, node.number) in cuts else ""
            lines.append(f"  n{source} -> n{node.number}{cut};")
    return "\n".join((*lines, "}\n"))


def _merge(plan: Plan) -> tuple[list[_Node], set[tuple[int, int]]]:
    alike: dict[Hashable, list[_Node]] = {}
    nodes: list[_Node] = []
    cuts = set()
    for entry in plan.placed:
        candidate, numbers = entry.candidate, list[int]()
        for step in candidate.chain:
            inputs = tuple(numbers[index] for index in step.inputs)
            key = (step.name or candidate.function, step.op, step.type, inputs)
            options = alike.setdefault(key, [])
            is_last = len(numbers) == len(candidate.chain) - 1
            # Two candidates that look alike, such as two slices, still get a node each.
            free = [node for node in options if not (is_last and node.entry)]
            own = [n for n in free if n.entry and n.entry.candidate.id in candidate.sources]
            if not (node := next(iter(own + free), None)):
                node = _Node(len(nodes), step, inputs)
                nodes.append(node)
                options.append(node)
            node.entry = entry if is_last else node.entry
            numbers.append(node.number)
            cuts |= {(numbers[i], node.number) for i in step.inputs if candidate.chain[i].cut}
    return nodes, cuts


def _label(node: _Node, plan: Plan) -> str:
    step = node.step
    op = f"{step.op} - widens" if step.widens else step.op
    lines = [step.name or "", op, f"{step.type}, {step.bytes:,} B"]
    if node.entry:
        stock, decision = node.entry.candidate.stock, node.entry.decision
        lines += [
            f"id {node.entry.candidate.id}",
            f"stock IREE: {stock.placement}, {stock.net_bytes:+,} B ({stock.reason})",
            f"{plan.policy}: {decision.placement}, {decision.net_bytes:+,} B "
            f"({decision.rule}: {decision.reason})",
        ]
    return _quoted(*filter(None, lines))


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities in a label, and limits a string's length."""
    clipped = (printable(line) for line in lines)
    clipped = (t if len(t) <= _LONGEST_LINE else f"{t[:_LONGEST_LINE]}..." for t in clipped)
    escaped = (t.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for t in clipped)
    return '"' + "\\n".join(escaped) + '"'
