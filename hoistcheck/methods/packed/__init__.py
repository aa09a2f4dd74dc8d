"""Packed weights: a kernel of our own reads the narrow data, stored in the order that it needs.

Requires a matmul or a convolution, and a CPU that kernels/machines.py lists. Ensures that the wide
weight never exists as a whole and that each element keeps its own arithmetic. Only the order of a
sum changes, and for one row of 4-bit codes, the place of an f32 scale.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from hoistcheck.analysis.records import Candidate, Offer, Placement, Refusal, Use
from hoistcheck.analysis.stock.attribution import packed_label
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import extent
from hoistcheck.expr.terms import bits_of
from hoistcheck.ir.mlir import Block
from hoistcheck.kernels.machines import Tile, best_tile, machine_for
from hoistcheck.kernels.panels import Panels
from hoistcheck.methods.base import Choice, Match, Method, Site
from hoistcheck.methods.packed.formats import payload_of
from hoistcheck.methods.packed.layers import Job
from hoistcheck.methods.packed.look_ups import Table, flipped_bits
from hoistcheck.methods.packed.matching import Matcher, Planned
from hoistcheck.methods.packed.packing import Packer, Store
from hoistcheck.methods.packed.scheduling import schedule
from hoistcheck.methods.settings import Costs, Widen
from hoistcheck.methods.sources import Sources

_ROWS_PER_WIDENING = 60


class Packed(Method[Planned]):
    name = Widen.PACKED
    serves_stored = True

    def match(self, site: Site) -> Match[Planned] | Refusal:
        machine = machine_for(site.target)
        if not machine:
            return Refusal(self.name, "its kernels need AVX2, AVX-512 or AArch64")
        if site.use.packed:
            return Refusal(self.name, "your flags ask for IREE's data tiling")
        matcher = site.shared(Matcher, lambda: Matcher(site.expressions, machine))
        try:
            planned = matcher.match(site)
        except UnsupportedError as error:
            return Refusal(self.name, str(error))
        best = best_tile(machine, extent(planned.weight.columns).static, site.use.reuse)
        tiles = () if planned.weight.product.is_depthwise else dict.fromkeys((best, *machine.tiles))
        if planned.format:
            detail = f"an {machine.name} kernel reads it as panels of {planned.format.coding.name}"
        else:
            detail = f"an {machine.name} kernel reads it in place, as {planned.why_in_place}"
        offer = Offer(
            self.name,
            detail.replace("an NEON", "a NEON"),
            tiles=tuple(map(str, tiles)),
            narrow=site.placement is Placement.INLINE,
            own_loops=True,
            repacks=planned.format is not None,
        )
        return Match(offer, planned)

    def cost(self, candidate: Candidate, use: Use, offer: Offer, costs: Costs) -> float:
        widenings = -(-(use.reuse or costs.dynamic_reuse) // _ROWS_PER_WIDENING)
        return candidate.elements * widenings * costs.packed_ns

    def emit(self, choice: Choice[Planned], sources: Sources) -> None:
        if not choice.found.format and choice.site.placement is Placement.INLINE:
            choice.site.read.redirect(sources.inline(choice.site.read.node))

    def emit_together(
        self, choices: Sequence[Choice[Planned]], sources: Mapping[Block, Sources]
    ) -> None:
        module, machine = choices[0].site.expressions.graph.module, choices[0].found.machine
        layouts = _Layouts(Store(module))
        jobs = {choice.site.read.op.handle: layouts.job(choice) for choice in choices}
        schedule(module, machine, layouts.store, jobs)


@dataclass
class _Layouts:
    """Packs each weight once. Its first use sets the width of its panels."""

    store: Store

    def __post_init__(self) -> None:
        self._vectors: dict[Hashable, int] = {}

    def job(self, choice: Choice[Planned]) -> Job:
        planned = choice.found
        weight, machine = planned.weight, planned.machine
        tile = Tile.parse(choice.tile) if choice.tile else machine.tiles[0]
        if not planned.format:
            return Job(weight.product.weight, tile)
        is_first = planned.source not in self._vectors
        vectors = self._vectors.setdefault(planned.source, tile.vectors)
        if vectors != tile.vectors:
            tile = Tile(min(tile.rows, machine.tiles[0].rows), vectors)
        packer = Packer(weight, planned.format, planned.constants)
        add = partial(self.store.add, label=packed_label(choice.candidate.id))
        if weight.product.is_depthwise:
            return Job(weight.product.weight, tile, filter=packer.filter(add))
        width = vectors * machine.lanes
        if weight.takes_dots:
            pack = partial(packer.integers, add, width, machine.lanes)
            return Job(weight.product.weight, tile, lambda quads: pack(quads=quads))
        panels = packer.floats(add, width, machine.lanes)
        if planned.looked_up and is_first:
            self._serve_look_ups(packer, panels)
        return Job(weight.product.weight, tile, lambda _: (panels, 1))

    def _serve_look_ups(self, packer: Packer, panels: Panels) -> None:
        constants, found = packer.constants, packer.format
        parts = [(found.codes, panels.codes, packer.codes(), found.coding.bits)]
        for given, side in found.sides.items():
            parts.append((side.term, panels.sides[given], packer.side(side), bits_of(given.type)))
        roots = constants.expressions.roots
        for term, section, stored, bits in parts:
            buffer = payload_of(term).buffer
            root = roots.get(constants.tensors.nodes[buffer])
            flipped = flipped_bits(constants.data(buffer), buffer.type, stored, bits)
            if root and flipped is not None:
                for node in (node for node, each in roots.items() if each is root):
                    Table(node, panels, section, flipped).redirect(self.store)
