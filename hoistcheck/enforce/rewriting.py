"""Carries out a plan on the IR that was analysed."""

from collections import Counter, defaultdict

from hoistcheck.analysis.records import Placement
from hoistcheck.enforce.storing import store
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Block
from hoistcheck.methods.base import Choice, EmitError
from hoistcheck.methods.matching import Matches
from hoistcheck.methods.registry import METHODS, method_named
from hoistcheck.methods.settings import Widen
from hoistcheck.methods.sources import Sources
from hoistcheck.policy.plan import Entry
from hoistcheck.support.compiler_messages import shorten


def carry_out(matches: Matches, entries: dict[Node, Entry], direct: dict[Node, Entry]) -> None:
    """Rewrites the module, so that stock IREE places each candidate as decided.

    `direct` has the methods for tensors that are read as they are stored.
    """
    expressions = matches.expressions
    stored = store(expressions, {n: e for n, e in entries.items() if e.decision.stored})
    chosen = _choices(matches, entries | direct)
    sources: dict[Block, Sources] = defaultdict(lambda: Sources(expressions, stored))
    anchored = [(method_named(name).anchor(choice), name, choice) for name, choice in chosen]
    for anchor, name, choice in sorted(anchored, key=lambda each: each[0].position):
        with mlir.InsertionPoint(anchor.handle), choice.site.read.op.handle.location:
            method_named(name).emit(choice, sources[anchor.handle.block])
    for node, load in stored.items():
        node.value.replace_all_uses_with(load)
    for method in METHODS:
        if own := [choice for name, choice in chosen if name == method.name]:
            sources.clear()
            method.emit_together(own, sources)
    try:
        expressions.graph.module.verify()
    except mlir.MLIRError as error:
        raise EmitError(f"it made invalid IR.\n{shorten(str(error))}") from None


def _choices(matches: Matches, entries: dict[Node, Entry]) -> list[tuple[str, Choice[object]]]:
    """In program order. A choice that may replace its consumer follows the op's other inputs."""
    uses = [
        (read, entry.candidate, widening)
        for node, entry in entries.items()
        for read, widening in zip(
            matches.expressions.reads.get(node, ()), entry.decision.widening, strict=False
        )
    ]
    readers = Counter((read.node, widening.method) for read, _, widening in uses)
    chosen = []
    for read, candidate, widening in uses:
        site, found = matches.of(read, widening.method)
        if site.placement is not Placement.INLINE and widening.method == Widen.COMPILER:
            continue
        shared = readers[read.node, widening.method] > 1
        chosen.append(
            (
                widening.method,
                Choice(site, found, candidate, widening.panels, shared, widening.tile),
            )
        )
    return sorted(
        chosen, key=lambda c: (c[1].site.read.op.position, c[1].site.may_replace_consumer)
    )
