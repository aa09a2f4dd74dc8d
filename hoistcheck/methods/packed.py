"""Packed weights: a kernel of our own reads the narrow data, stored in the order that it needs.

Requires a contraction, and a CPU that codegen/instruction_sets.py lists. Ensures that the wide
weight never exists as a whole. This file only makes the offer: fusion/ plans the kernel.

A weight has one layout. So it is packed only if all that read it can read the same panels.
Otherwise the kernel reads it where it lies, as it does a parameter.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cache, partial
from math import prod

from hoistcheck.analysis.expressions import Read
from hoistcheck.analysis.records import Candidate, Offer, Placement, Refusal, Use
from hoistcheck.codegen.instruction_sets import InstructionSet, instruction_set_for
from hoistcheck.codegen.staging import InPlace
from hoistcheck.expr.computable import why_no_kernel
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Index, atoms, extent, product, unflatten
from hoistcheck.expr.ranges import range_of
from hoistcheck.expr.terms import buffers_in, is_same_along, loads_in, resize
from hoistcheck.fusion.rounded import Rounded, as_rounded
from hoistcheck.fusion.weights import Constants, KernelWeight, allowed_bytes, packed_format
from hoistcheck.ir.graph import Node
from hoistcheck.layouts.formats import WeightFormat, payload_of
from hoistcheck.layouts.packing import flipped_bits
from hoistcheck.lifting.gemm_view import as_gemm
from hoistcheck.methods.base import Match, Method, Scope, Site
from hoistcheck.methods.settings import Costs, Widen

_FEW_ROWS = 8
_ROWS_PER_WIDENING = 60


class Packed(Method[KernelWeight]):
    name = Widen.PACKED
    serves_stored = True

    def match(self, site: Site) -> Match[KernelWeight] | Refusal:
        isa = instruction_set_for(site.scope.target)
        if not isa:
            return Refusal(self.name, "its kernels need AVX2, AVX-512 or AArch64")
        if site.use.packed:
            return Refusal(self.name, "your flags ask for IREE's data tiling")
        try:
            matcher = site.scope.notes(_Matcher)
            weight, how, shares = matcher.match(site, isa.lanes)
        except UnsupportedError as error:
            return Refusal(self.name, str(error))
        try:
            weight, why_exact = replace(weight, rounded=matcher.rounded(site, weight, isa)), ""
        except UnsupportedError as error:
            why_exact = str(error)
        best = isa.best_tile(weight.matrix.shape[1], site.use.reuse)
        tiles = dict.fromkeys((best, *isa.tiles)) if weight.view.has_microkernel else ()
        offer = Offer(
            self.name,
            f"{'an' if isa.name[0] in 'AEIOU' else 'a'} {isa.name} kernel reads it {how}",
            tiles=tuple(map(str, tiles)),
            narrow=site.placement is Placement.INLINE,
            own_loops=True,
            repacks=weight.format is not None,
            shares=shares,
            why_exact=why_exact,
        )
        return Match(offer, weight)

    def cost(self, candidate: Candidate, use: Use, offer: Offer, costs: Costs) -> float:
        widenings = -(-(use.reuse or costs.dynamic_reuse) // _ROWS_PER_WIDENING)
        return candidate.elements * widenings * costs.packed_ns


class _Matcher:
    """Matches the reads of one module."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._expressions = scope, (expressions := scope.expressions)
        self._constants = Constants(expressions)
        self._weights: dict[Read, KernelWeight | UnsupportedError] = {}
        self._equals: dict[str, list[Node]] = {}
        for node, root in expressions.roots.items():
            self._equals.setdefault(root.key, []).append(node)
        self._reads: dict[Node, list[Read]] = {}
        for reads in expressions.reads.values():
            for read in reads:
                self._reads.setdefault(read.node, []).append(read)

    def match(self, site: Site, lanes: int) -> tuple[KernelWeight, str, str]:
        """Returns the weight, how it is read, and any key of its panels, or raises."""
        weight = self._weight(site.read)
        try:
            weight, shares = self._packed(site, weight)
            assert weight.format
            how = f"as panels of {weight.format.coding.name}"
        except UnsupportedError as error:
            weight = KernelWeight.of(weight.view, self._constants, partial(self._is_stored, site))
            if reason := self._why_not_in_place(site, weight, lanes):
                reasons = dict.fromkeys((str(error), reason))
                raise UnsupportedError(", and ".join(reasons)) from None
            how, shares = f"in place, as {error}", ""
        if weight.takes_dots:
            largest = 255 if weight.format else max(map(abs, range_of(weight.matrix.term)))
            weight.view.check_integers(self._constants.tensors, largest)
        return weight, how, shares

    def rounded(self, site: Site, weight: KernelWeight, isa: InstructionSet) -> Rounded:
        """Returns how a weight's layer can round its input, or raises."""
        view, constants = weight.view, self._constants
        if view.is_integer:
            raise UnsupportedError("it multiplies integers already")
        if view.is_depthwise:
            raise UnsupportedError("a depthwise filter has no sum over channels")
        if not view.columns:
            raise UnsupportedError("it has a single filter")
        if not weight.format:
            raise UnsupportedError("its weight is not packed")
        channels = product(view.sizes[loop] for loop in view.channels).factor
        limits = channels, isa.block_dots, allowed_bytes(self._size(site))
        return as_rounded(weight.matrix, weight.format, *limits, constants.range_of, constants.data)

    def _size(self, site: Site) -> int:
        """Returns the bytes that a weight takes without panels."""
        if site.placement is Placement.INLINE:
            return self._expressions.growth[site.source].basis_bytes
        return site.source.type.bytes

    def _weight(self, read: Read) -> KernelWeight:
        if read not in self._weights:
            try:
                view = as_gemm(self._constants.tensors, read.contraction)
                if self._expressions.has_data(view.input) or not read.node.type.is_static:
                    raise UnsupportedError("its consumer has no input that a call gives")
                self._weights[read] = KernelWeight.of(view, self._constants)
            except UnsupportedError as error:
                self._weights[read] = error
        if isinstance(found := self._weights[read], UnsupportedError):
            raise found
        return found

    def _packed(self, site: Site, weight: KernelWeight) -> tuple[KernelWeight, str]:
        expressions, source = self._expressions, site.source
        if site.placement is Placement.LOAD:
            raise UnsupportedError("it is made at load")
        inline = site.placement is Placement.INLINE
        if weight.takes_dots and not inline and site.read.node.type.bits > 8:
            raise UnsupportedError("it is folded into wide integers")
        found = packed_format(weight, self._size(site), as_it_is=not inline)
        if inline:
            source = self._constants.tensors.nodes[payload_of(weight.matrix.term).buffer]
            if source not in expressions.roots:
                source = max(expressions.growth[source].basis, key=lambda each: each.type.bytes)
        root = expressions.roots.get(source)
        others = [read for read in self._all_reads(source) if read is not site.read]
        looked_up = list(filter(self._is_look_up, others))
        if not all(self._same_matrix(weight, read) for read in others if read not in looked_up):
            raise UnsupportedError("something else reads it in another order")
        in_weight = tuple(read for read in looked_up if inline and self._is_table(weight, read))
        in_roots = len(in_weight) < len(looked_up)
        if in_roots and (not root or not self._can_look_up(source, weight, found)):
            raise UnsupportedError("a look-up reads it in another order")
        key = root.key if root else self._scope.candidates[source].id
        return replace(weight, format=found, look_ups=in_weight, roots_looked_up=in_roots), key

    def _all_reads(self, source: Node) -> Iterator[Read]:
        """Yields the reads that keep a tensor alive. Those of its summaries fold, and do not."""
        root = self._expressions.roots.get(source)
        pending = list(self._equals[root.key]) if root else [source]
        seen = set(pending)
        for node in pending:
            yield from self._reads.get(node, ())
            for user in node.users:
                sums = user.loops and user.loops.reductions
                for result in user.results:
                    summary = sums and result.type.elements <= source.type.elements / 2
                    if result not in seen and self._expressions.is_computed(result) and not summary:
                        seen.add(result)
                        pending.append(result)

    def _is_look_up(self, read: Read) -> bool:
        computed = self._expressions.is_computed(read.node)
        return bool(read.look_ups) and (not computed or self._scope.formula(read.node) is not None)

    def _is_table(self, weight: KernelWeight, read: Read) -> bool:
        """Does a look-up read the weight itself, with a row for each of its columns?"""
        matrix, node = weight.matrix, read.node
        if weight.view.is_integer or matrix.batch or weight.view.windows:
            return False
        if not self._expressions.is_computed(node) or node.type.elements != prod(matrix.shape):
            return False
        shape = self._constants.tensors.shapes.of(node)
        try:
            indices = unflatten(Index.over(matrix.columns + matrix.depth), shape)
            element = indices and self._constants.reader().element(node, indices)
        except UnsupportedError:
            return False
        return bool(element and is_same_along(element, (), matrix.term, ()))

    def _can_look_up(self, root: Node, weight: KernelWeight, found: WeightFormat) -> bool:
        if weight.view.is_integer or not weight.view.has_microkernel:
            return False
        data = cache(self._constants.data)
        table = data(self._constants.tensors.buffer(root))
        return flipped_bits(table, root.type.element, weight.matrix, found.codes, data) is not None

    def _same_matrix(self, weight: KernelWeight, read: Read) -> bool:
        try:
            return self._walk(weight) == self._walk(self._weight(read))
        except UnsupportedError:
            return False

    def _walk(self, weight: KernelWeight) -> Hashable:
        """Describes the order in which a weight's matrix goes through its tensors."""
        matrix, nodes, roots = weight.matrix, self._constants.tensors.nodes, self._expressions.roots
        groups = matrix.batch, matrix.columns, matrix.segments, matrix.run
        walks = []
        for load in loads_in(matrix.term):
            node, strides = nodes[load.buffer], load.offset.strides
            steps = tuple(tuple((a.size, strides.get(a)) for a in atoms(axes)) for axes in groups)
            walks.append((roots[node].key if node in roots else node, load.offset.offsets, steps))
        return weight.view.is_integer, weight.view.has_microkernel, tuple(walks)

    def _is_stored(self, site: Site, node: Node) -> bool:
        if node is site.source:
            return site.placement is not Placement.INLINE
        return self._scope.is_start(node)

    def _why_not_in_place(self, site: Site, weight: KernelWeight, lanes: int) -> str | None:
        matrix, view = weight.matrix, weight.view
        if reason := why_no_kernel(matrix.term):
            return reason
        nodes = (self._constants.tensors.nodes[each] for each in buffers_in(matrix.term))
        if not all(self._is_stored(site, n) or n in self._expressions.cuts for n in nodes):
            return "a kernel cannot follow its chain"
        if weight.takes_dots:
            low, high = range_of(matrix.term)
            if low < -32768 or high > 32767 or extent(matrix.run).factor % 2:
                return "its integers do not pair up in 16 bits"
        if not view.has_microkernel or (site.use.reuse or _FEW_ROWS) >= _FEW_ROWS:
            return None
        if site.placement is not Placement.INLINE and not view.windows:
            return "so few rows would not repay the kernel's copy of it"
        value = resize(matrix.term, "i16") if weight.takes_dots else matrix.term
        operand = InPlace(value, matrix.columns, matrix.depth)
        is_dense = operand.reads_across(lanes) or operand.reads_down(lanes)
        return None if is_dense else "its elements lie apart"
