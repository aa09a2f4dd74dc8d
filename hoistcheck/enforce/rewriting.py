"""Carries out a plan on the IR that was analysed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from hoistcheck.analysis.chains.contraction import as_contraction, can_widen_tiles, plan_fusion
from hoistcheck.analysis.expressions import Expressions, Read
from hoistcheck.analysis.records import Consumer, Placement
from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.uses import look_ups
from hoistcheck.enforce.storing import store
from hoistcheck.ir import builder
from hoistcheck.ir.barriers import barrier
from hoistcheck.ir.graph import Node, Op
from hoistcheck.methods.after_gather import widen_after_gather
from hoistcheck.methods.fused import fuse, widen_tiles
from hoistcheck.methods.just_in_time import widen_for
from hoistcheck.methods.sources import Sources
from hoistcheck.policy.plan import Entry
from hoistcheck.policy.widening import Widen, Widening
from hoistcheck.support.compiler_messages import shorten
from hoistcheck.support.errors import ToolError

_WORTH_ORDERING = 1 << 16


@dataclass(frozen=True)
class _Site:
    """One read of an inline candidate."""

    read: Read
    entry: Entry
    widening: Widening

    @property
    def replaces_consumer(self) -> bool:
        contracts = self.widening.consumer in (Consumer.MATMUL, Consumer.CONV)
        return contracts and self.widening.method is not Widen.COMPILER


def carry_out(expressions: Expressions, entries: dict[Node, Entry]) -> None:
    """Rewrites the module, so that stock IREE places each candidate as decided."""
    enforced = {n: e for n, e in entries.items() if e.decision.enforced and not e.decision.absorbed}
    inline = {n: e for n, e in enforced.items() if e.decision.placement is Placement.INLINE}
    stored = store(expressions, {n: e for n, e in enforced.items() if n not in inline})
    sites = [
        _Site(read, entry, widening)
        for node, entry in inline.items()
        for read, widening in zip(
            expressions.reads.get(node, ()), entry.decision.widening, strict=True
        )
    ]
    _Inliner(expressions, stored).rewrite(sites)
    for node, load in stored.items():
        node.value.replace_all_uses_with(load)
    try:
        expressions.graph.module.verify()
    except ir.MLIRError as error:
        raise ToolError(
            "hoistcheck's own rewrite made invalid IR. Please report it; until then, put "
            f'`widen = "compiler"` in the policy.\n{shorten(str(error))}'
        ) from None


class _Inliner:
    def __init__(self, expressions: Expressions, stored: dict[Node, Any]) -> None:
        self._formulas = expressions.formulas(stored.__contains__)
        self._sources: dict[Any, Sources] = defaultdict(lambda: Sources(expressions, stored))
        self._in_scratch: dict[Any, dict[Node, Any]] = defaultdict(dict)

    def rewrite(self, sites: list[_Site]) -> None:
        """Goes in program order. At most one site replaces a consumer, after its other inputs."""
        sites = sorted(sites, key=lambda site: (site.read.op.position, site.replaces_consumer))
        last = {site.read.op: site for site in sites}
        readers: dict[Node, int] = defaultdict(int)
        for site in sites:
            readers[site.read.node] += site.widening.method is Widen.JUST_IN_TIME
        for site in sorted(sites, key=lambda site: _anchor(site).position):
            anchor = _anchor(site)
            assert site.read.node.op
            with ir.InsertionPoint(anchor.handle), site.read.op.handle.location:
                sources = self._sources[anchor.handle.block]
                alone = anchor is site.read.op and last[anchor] is site
                # One wide copy serves all its consumers, unless it is too large for that.
                shared = readers[site.read.node] > 1 and site.widening.panels == 1
                if not (alone and not shared and self._rewrite_consumer(site, sources)):
                    self._replace_input(site, sources, anchor)

    def _rewrite_consumer(self, site: _Site, sources: Sources) -> bool:
        read, method = site.read, site.widening.method
        contraction = as_contraction(read.op, read.node) if site.replaces_consumer else None
        if not contraction or not (formula := self._formulas.of(read.node)):
            return False
        fused = method is Widen.FUSED
        if fused and (fusion := plan_fusion(contraction, formula, exact=read.quantized)):
            fuse(contraction, formula, fusion, sources)
        elif fused and can_widen_tiles(contraction, formula):
            widen_tiles(contraction, formula, sources)
        else:
            candidate = site.entry.candidate
            repack = contraction.is_packed and candidate.sources_die and len(candidate.uses) == 1
            widen_for(contraction, formula, sources, site.widening.panels, repack=repack)
        return True

    def _replace_input(self, site: _Site, sources: Sources, anchor: Op) -> None:
        read, method = site.read, site.widening.method
        if method is Widen.AFTER_GATHER and (formula := self._formulas.of(read.node)):
            widen_after_gather(look_ups(read), formula, sources)
            return
        value = sources.inline(read.node)
        if method is Widen.JUST_IN_TIME or site.replaces_consumer:
            copies = self._in_scratch[anchor.handle.block]
            value = copies[read.node] = copies.get(read.node) or barrier(value)
        nested = not hoistability.is_control_flow(read.op)
        builder.replace_inputs(read.op.handle, {read.node.value: value}, nested=nested)


def _anchor(site: _Site) -> Op:
    """Returns the op before which a weight is widened: a loop, to do so once rather than in it."""
    op, widening = site.read.op, site.widening
    if widening.method is not Widen.JUST_IN_TIME or widening.panels > 1:
        return op
    loops = [each for each in op.ancestors() if each.name in ("scf.for", "scf.while")]
    scope = site.read.node.scope
    return next((loop for loop in reversed(loops) if scope in [*loop.ancestors()]), op)


def needs_order(entries: Sequence[Entry]) -> bool:
    """Is enough widened into scratch that dispatches should run in program order?

    No widening depends on the call's input, so IREE would run all at the start, each into a buffer
    of its own. Its `debug` partitioning keeps program order, within one submission.
    """
    sizes = [
        entry.candidate.result_bytes // widening.panels
        for entry in entries
        for widening in entry.decision.widening
        if widening.method is Widen.JUST_IN_TIME
        for _ in range(widening.panels)
    ]
    return sum(sizes) - max(sizes, default=0) >= _WORTH_ORDERING
