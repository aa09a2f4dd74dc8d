"""Decides whether a read of a weight gets a kernel, and whether the weight is packed for it.

A weight has one layout. So it is packed only if all that read it can read the same panels.
Otherwise the kernel reads it where it lies, as it does a parameter.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from hoistcheck.analysis.expressions import Expressions, Read
from hoistcheck.analysis.records import Placement
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import atoms, extent
from hoistcheck.expr.ranges import range_of
from hoistcheck.expr.terms import loads_in, resize
from hoistcheck.ir.graph import Node
from hoistcheck.kernels.machines import Machine
from hoistcheck.kernels.staging import Plain
from hoistcheck.lifting.gemm_view import GemmView, as_gemm, axes_along
from hoistcheck.lifting.scalars import why_no_kernel
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.methods.base import Site
from hoistcheck.methods.packed.formats import WeightFormat, payload_of
from hoistcheck.methods.packed.look_ups import flipped_bits
from hoistcheck.methods.packed.packing import Packer
from hoistcheck.methods.packed.weights import Constants, Weight, packed_format

_FEW_ROWS = 8


@dataclass(frozen=True)
class Planned:
    """A product that gets a kernel."""

    machine: Machine
    constants: Constants
    weight: Weight
    format: WeightFormat | None
    """None if the weight is read where it lies."""
    why_in_place: str = ""
    source: Hashable = None
    """The tensor that the panels replace."""
    looked_up: bool = False


class Matcher:
    """Matches the reads of one module."""

    def __init__(self, expressions: Expressions, machine: Machine) -> None:
        self._expressions, self._machine = expressions, machine
        self._constants = Constants(expressions)
        self._weights: dict[Read, Weight | UnsupportedError] = {}
        self._equals: dict[str, list[Node]] = {}
        for node, root in expressions.roots.items():
            self._equals.setdefault(root.key, []).append(node)
        self._reads: dict[Node, list[Read]] = {}
        for reads in expressions.reads.values():
            for read in reads:
                self._reads.setdefault(read.node, []).append(read)

    def match(self, site: Site) -> Planned:
        """Raises UnsupportedError if there is no kernel for the read."""
        weight = self._weight(site.read)
        try:
            planned = self._packed(site, weight)
        except UnsupportedError as error:
            weight = Weight.of(weight.product, self._constants.reader(site.is_stored))
            self._check_in_place(site, weight, str(error))
            planned = Planned(self._machine, self._constants, weight, None, str(error))
        if weight.takes_dots:
            largest = 255 if planned.format else max(map(abs, range_of(weight.term)))
            check_integers(weight.product, self._constants.tensors, largest)
        return planned

    def _weight(self, read: Read) -> Weight:
        if read not in self._weights:
            try:
                product = as_gemm(self._constants.tensors, read.contraction)
                if self._expressions.has_data(product.input) or not read.node.type.is_static:
                    raise UnsupportedError("its consumer has no input that a call gives")
                self._weights[read] = Weight.of(product, self._constants.reader())
            except UnsupportedError as error:
                self._weights[read] = error
        if isinstance(found := self._weights[read], UnsupportedError):
            raise found
        return found

    def _packed(self, site: Site, weight: Weight) -> Planned:
        expressions, constants, node = self._expressions, self._constants, site.read.node
        if site.placement is Placement.LOAD:
            raise UnsupportedError("it is made at load")
        inline = site.placement is Placement.INLINE
        source = site.source
        size = expressions.growth[source].basis_bytes if inline else source.type.bytes
        if weight.takes_dots and not inline and node.type.bits > 8:
            raise UnsupportedError("it is folded into wide integers")
        found = packed_format(weight, constants, size, as_it_is=not inline)
        if inline:
            source = constants.tensors.nodes[payload_of(weight.term).buffer]
            if source not in expressions.roots:
                source = max(expressions.growth[source].basis, key=lambda each: each.type.bytes)
        root = expressions.roots.get(source)
        others = [read for read in self._all_reads(source) if read is not site.read]
        looked_up = [read for read in others if self._is_look_up(site, read)]
        if not all(self._same_matrix(weight, read) for read in others if read not in looked_up):
            raise UnsupportedError("something else reads it in another order")
        if looked_up and (not root or not self._can_look_up(source, weight, found)):
            raise UnsupportedError("a look-up reads it in another order")
        key = root.key if root else source
        return Planned(self._machine, constants, weight, found, "", key, bool(looked_up))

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

    def _is_look_up(self, site: Site, read: Read) -> bool:
        computed = self._expressions.is_computed(read.node)
        return bool(read.look_ups) and (not computed or site.formulas(read.node) is not None)

    def _can_look_up(self, root: Node, weight: Weight, found: WeightFormat) -> bool:
        if weight.product.is_integer or weight.product.is_depthwise:
            return False
        table = self._constants.data(self._constants.tensors.buffer(root))
        codes = Packer(weight, found, self._constants).codes()
        return flipped_bits(table, root.type.element, codes, found.coding.bits) is not None

    def _same_matrix(self, weight: Weight, read: Read) -> bool:
        try:
            return self._walk(weight) == self._walk(self._weight(read))
        except UnsupportedError:
            return False

    def _walk(self, weight: Weight) -> Hashable:
        """Describes the order in which a weight's matrix goes through its tensors."""
        groups = weight.batch, weight.columns, weight.segments, weight.run
        nodes, roots = self._constants.tensors.nodes, self._expressions.roots
        walks = []
        for load in loads_in(weight.term):
            node, strides = nodes[load.buffer], load.offset.strides
            steps = tuple(tuple((a.size, strides.get(a)) for a in atoms(axes)) for axes in groups)
            walks.append((roots[node].key if node in roots else node, load.offset.offsets, steps))
        return weight.product.is_integer, weight.product.is_depthwise, tuple(walks)

    def _check_in_place(self, site: Site, weight: Weight, why: str) -> None:
        constants, product = self._constants, weight.product
        nodes = [constants.tensors.nodes[each] for each in constants.buffers_in(weight.term)]
        reason = why_no_kernel(weight.term)
        if not reason and not all(map(site.is_stored, nodes)):
            reason = "a kernel cannot follow its chain"
        if not reason and weight.takes_dots:
            low, high = range_of(weight.term)
            if low < -32768 or high > 32767 or extent(weight.run).factor % 2:
                reason = "its integers do not pair up in 16 bits"
        if not reason and not product.is_depthwise:
            value = resize(weight.term, "i16") if weight.takes_dots else weight.term
            plain, lanes = Plain(value, weight.columns, weight.depth), self._machine.lanes
            few = (site.use.reuse or _FEW_ROWS) < _FEW_ROWS
            if few and not plain.reads_across(lanes) and not plain.reads_down(lanes):
                reason = "its elements lie apart"
            if few and site.placement is not Placement.INLINE and not product.windows:
                reason = "so few rows would not repay the kernel's copy of it"
        if reason:
            raise UnsupportedError(f"{why}, and {reason}" if reason != why else why)


def check_integers(product: GemmView, tensors: Tensors, largest_weight: int) -> None:
    """Raises UnsupportedError unless sums of 16-bit products in 32 bits are exact."""
    low, high = product.input_range(tensors)
    if low < -32768 or high > 32767:
        raise UnsupportedError("its consumer's input does not fit 16 bits")
    if product.op.results[0].type.bits == 32:
        return
    depth = extent(axes_along(product.new_positions(), product.windows + product.channels)).static
    if depth is None or depth * max(-low, high) * largest_weight >= 2**31:
        raise UnsupportedError("its consumer's sums may not fit 32 bits")
