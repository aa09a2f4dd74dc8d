"""A graph's tensors as kernels see them: their sizes, their loops and their buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Axes, Index, Indices, Size, product, unflatten
from hoistcheck.expr.terms import Argument, Buffer, Load
from hoistcheck.ir.graph import Graph, Node, Op
from hoistcheck.ir.loops import Loops
from hoistcheck.lifting.decomposition import Decompositions
from hoistcheck.lifting.scalars import type_name
from hoistcheck.lifting.shapes import Shapes


@dataclass(frozen=True)
class Permuted:
    """A tensor that a kernel has left in an order of its own."""

    buffer: Buffer
    offset: Index
    dims: tuple[Axes, ...]

    def load(self, indices: Indices) -> Load | None:
        offset, strides = Index(), self.offset.strides
        for index, axes in zip(indices, self.dims, strict=True):
            parts = unflatten(index, [axis.size for axis in axes])
            if parts is None:
                return None
            for part, axis in zip(parts, axes, strict=True):
                offset += part * strides[axis]
        return Load(self.buffer, offset)


@dataclass
class Tensors:
    """What the readers of one graph share."""

    graph: Graph
    shapes: Shapes = field(default_factory=Shapes)
    decompositions: Decompositions = field(default_factory=Decompositions)
    permuted: dict[Node, Permuted] = field(default_factory=dict)
    nodes: dict[Buffer | Argument, Node] = field(default_factory=dict)
    activations: set[Node] = field(default_factory=set)
    """The tensors that a call's inputs reach. Only those are gathered from."""
    _arguments: dict[Node, Argument] = field(default_factory=dict)
    _buffers: dict[Node, Buffer] = field(default_factory=dict)

    def buffer(self, node: Node) -> Buffer:
        if node not in self._buffers:
            self._buffers[node] = Buffer(node.type.element, product(self.shapes.of(node)))
            self.nodes[self._buffers[node]] = node
        return self._buffers[node]

    def argument(self, node: Node) -> Argument:
        if node not in self._arguments:
            self._arguments[node] = Argument(type_name(node.type.element))
            self.nodes[self._arguments[node]] = node
        return self._arguments[node]

    def loops(self, op: Op) -> tuple[Loops, list[Node]] | None:
        """Returns an op's loops and the operands that they index, if it has one tensor result."""
        if len(op.results) != 1 or not op.results[0].type.is_tensor:
            return None
        if op.loops:
            return op.loops, op.operands
        if found := self.decompositions.of(op.handle):
            return found.loops, [*(op.operands[n] for n in found.operands), op.operands[-1]]
        return None

    def is_elementwise(self, op: Op) -> bool:
        found = self.loops(op)
        return bool(found and found[0].is_elementwise)

    def loop_sizes(self, loops: Loops, operands: Sequence[Node]) -> dict[int, Size]:
        """A static size goes before a dynamic one, and the result's before an input's."""
        sizes: dict[int, Size] = {}
        for node, dims in reversed(list(zip(operands, loops.dims, strict=True))):
            for loop, size in zip(dims, self.shapes.of(node), strict=True):
                if loop is not None and (loop not in sizes or not size.symbols):
                    sizes[loop] = size
        if len(sizes) < loops.count:
            raise UnsupportedError("one of its loops has no size")
        return sizes
