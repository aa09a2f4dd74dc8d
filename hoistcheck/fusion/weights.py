"""A contraction's constant operand as a matrix, and whether it can be stored in panels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from hoistcheck.analysis.expressions import Expressions, Read
from hoistcheck.expr.computable import why_no_kernel
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.evaluation import DTYPES, Array, as_signed, can_evaluate, evaluate
from hoistcheck.expr.indices import Axes, atoms, new_indices
from hoistcheck.expr.ranges import Range, range_of
from hoistcheck.expr.terms import Apply, Buffer, Load, Term, buffers_in, free_axes
from hoistcheck.fusion.rounded import Rounded
from hoistcheck.ir.graph import Node
from hoistcheck.layouts.formats import WeightFormat, read_format
from hoistcheck.layouts.matrix import Matrix
from hoistcheck.layouts.packing import CodePacking, IntegerPacking, Packing
from hoistcheck.lifting.gemm_view import GemmView, axes_along
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.lifting.views import indices_at

_MOST_GROWTH = 1.03
_SPARE_BYTES = 512
# Evaluating a weight recurses through each tensor at which a reader starts anew.
_MOST_STEPS = 6


class Constants:
    """Reads one module's constant tensors, down to the roots."""

    def __init__(self, expressions: Expressions) -> None:
        self.expressions = expressions
        self.tensors = Tensors(expressions.graph)
        self._steps: dict[Node, tuple[Term, Axes] | None] = {}

    def reader(
        self, stops: Callable[[Node], bool] = lambda _: False, own: Node | None = None
    ) -> Reader:
        """It computes no reduction, unless that is its `own` tensor."""

        def computes(node: Node, *_: object) -> bool:
            found = self.tensors.loops(node.op) if node.op else None
            return bool(found and (node is own or not found[0].reductions))

        return Reader(self.tensors, computes, stops=stops)

    def can_evaluate(self, term: Term) -> bool:
        """Is all its data known, and its chain short enough to be followed to the roots?"""
        terms = [term]
        for _ in range(_MOST_STEPS):
            nodes = {self.tensors.nodes[b] for each in terms for b in buffers_in(each)}
            roots = (node for node in nodes if not self._step(node))
            if not all(map(can_evaluate, terms)):
                return False
            if not all(map(self.expressions.knows_data_of, roots)):
                return False
            terms = [step[0] for step in map(self._step, nodes) if step]
            if not terms:
                return True
        return False

    def data(self, buffer: Buffer) -> Array:
        """Returns a tensor's elements in a row."""
        node = self.tensors.nodes[buffer]
        if step := self._step(node):
            return evaluate(*step, self.data).reshape(-1)
        type_ = node.type
        raw: Array = np.frombuffer(self.expressions.data_of(node) or b"", np.uint8)
        if len(raw) < type_.elements:
            shifts = np.arange(0, 8, type_.bits, dtype=np.uint8)
            raw = (raw[:, None] >> shifts).reshape(-1)[: type_.elements] & (1 << type_.bits) - 1
        return as_signed(raw.view(DTYPES[type_.element]), type_.element)

    def range_of(self, load: Load) -> Range | None:
        step = self._step(self.tensors.nodes[load.buffer])
        return range_of(step[0], self.range_of) if step else None

    def _step(self, node: Node) -> tuple[Term, Axes] | None:
        """A reader stops where it cannot follow the indices. From that tensor it starts anew."""
        if node not in self._steps:
            self._steps[node] = None
            if node.type.is_static and node not in self.expressions.roots:
                indices = new_indices(self.tensors.shapes.of(node))
                try:
                    term = self.reader(own=node).element(node, indices)
                except UnsupportedError:
                    return None
                if node not in map(self.tensors.nodes.get, buffers_in(term)):
                    self._steps[node] = term, atoms(a for each in indices for a, _ in each.steps)
        return self._steps[node]


@dataclass(frozen=True)
class KernelWeight:
    """The weight of a contraction that can get a kernel."""

    view: GemmView
    constants: Constants
    element: Term
    """An element of the operand. The matrix's term is what the contraction makes of that."""
    matrix: Matrix
    format: WeightFormat | None = None
    """None if it is read where it lies."""
    rounded: Rounded | None = None
    """None if its layer cannot round its input."""
    look_ups: tuple[Read, ...] = ()
    """Those in the weight itself, which read its panels too."""
    roots_looked_up: bool = False
    """Whether others do, that look its codes up."""

    @classmethod
    def of(
        cls, view: GemmView, constants: Constants, stops: Callable[[Node], bool] = lambda _: False
    ) -> "KernelWeight":
        """A depthwise filter is a single matrix, with a column for each channel."""
        along, reader = view.new_positions(), constants.reader(stops)
        indices = indices_at(view.loops.maps[view.weight], along)
        element = reader.element(view.op.operands[view.weight], indices)
        term = view.weight_term(reader, along)
        batch, columns, run = view.batch, view.columns, view.run
        if view.is_depthwise:
            batch, columns = (), batch + columns
        segments = tuple(loop for loop in view.windows if loop not in run)
        groups = (axes_along(along, loops) for loops in (batch, columns, segments, run))
        return cls(view, constants, element, Matrix(term, *groups))

    @property
    def takes_dots(self) -> bool:
        return self.view.is_integer and self.view.has_microkernel

    def packing(self, width: int, rounded: Rounded | None = None) -> Packing | None:
        """Returns its panels, if it has any."""
        if not self.format:
            return None
        data = cache(self.constants.data)
        if self.takes_dots:
            return IntegerPacking.of(self.matrix, data, width)
        if rounded:
            return CodePacking.of(self.matrix, rounded.format, data, width, rounded.runs)
        return CodePacking.of(self.matrix, self.format, data, width)


def allowed_bytes(own: int) -> float:
    """Returns the most that the panels of a weight of this size may take."""
    return own * _MOST_GROWTH + _SPARE_BYTES


def packed_format(weight: KernelWeight, most_bytes: int, *, as_it_is: bool) -> WeightFormat:
    """Returns how a weight's panels would hold it, or raises UnsupportedError.

    With `as_it_is`, the codes are the operand's own elements, however wide.
    """
    constants, matrix = weight.constants, weight.matrix
    if not constants.can_evaluate(matrix.term):
        raise UnsupportedError("its values cannot be had at compile time")
    codes = weight.element if as_it_is else None
    columns = matrix.batch + matrix.columns
    found = read_format(matrix.term, columns, matrix.depth, constants.range_of, codes)
    batch, width, depth = matrix.shape
    size = found.bytes(batch * width, depth)
    if weight.takes_dots:
        size = batch * width * depth
        if not _fits_bytes(matrix, constants):
            raise UnsupportedError("its integers do not fit bytes")
    elif reason := why_no_kernel(found.value):
        raise UnsupportedError(reason)
    blocked = any(side.block < depth for side in found.sides.values())
    if not weight.view.has_microkernel and (blocked or found.coding.has_fields):
        raise UnsupportedError("the kernel of a depthwise or single filter reads whole elements")
    if size > allowed_bytes(most_bytes):
        raise UnsupportedError("its panels would be larger than it is")
    return found


def _fits_bytes(matrix: Matrix, constants: Constants) -> bool:
    """Do each column's integers, and 0, lie within 256 neighbouring values?"""
    term = matrix.term
    while isinstance(term, Apply) and term.name == "arith.extsi":
        term = term.operands[0]
    ends = [0, *range_of(term, constants.range_of)]
    if max(ends) - min(ends) < 256:
        return True
    if not isinstance(term, Apply) or term.name != "arith.subi" or term.type == "i8":
        return False
    ends = [end for operand in term.operands for end in range_of(operand, constants.range_of)]
    is_per_column = free_axes(term.operands[1]).isdisjoint(atoms(matrix.depth))
    return is_per_column and max(ends) - min(ends) < 256
