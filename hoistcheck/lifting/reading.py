"""Reads one element of a tensor as a term, looking through the ops that made it.

Views (reshapes, transposes, broadcasts, slices and padding) only change the indices, so they are
always looked through. The caller says which computing ops are.
"""

from collections.abc import Callable, Mapping, Sequence

from hoistcheck.expr.computable import LARGEST_TABLE
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import ONE, ZERO, Axes, Axis, Index, Indices, Size, extent, flatten
from hoistcheck.expr.terms import (
    Apply,
    Constant,
    Gather,
    Load,
    LookUp,
    Padded,
    Position,
    Reduce,
    Term,
    is_integer,
    resize,
)
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.loops import Loops
from hoistcheck.ir.mlir import Value
from hoistcheck.ir.walking import ops_in, producer
from hoistcheck.lifting import scalars
from hoistcheck.lifting.shapes import constant_number, integers
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.lifting.views import (
    behind_reshapes,
    indices_at,
    is_view,
    joined_by,
    shifted,
    unpacked,
    unreshaped,
    unsliced,
    whole_dims,
)

_COMBINERS = frozenset(
    f"arith.{verb}"
    for verb in (
        *("addf", "maximumf", "minimumf", "maxnumf", "minnumf"),
        *("addi", "maxsi", "minsi", "maxui", "minui"),
    )
)
_DEEPEST = 48


class Reader:
    """Makes the terms of one kernel, or of one weight."""

    def __init__(
        self,
        tensors: Tensors,
        computes: Callable[[Node, Indices, Axes | None], bool],
        given: Mapping[Node, Callable[[Indices], Term]] = {},
        *,
        stops: Callable[[Node], bool] = lambda _: False,
    ) -> None:
        """`computes` is also told the axes of the reduction that it is asked within, if any.

        `given` makes the terms of some values, and those that `stops` names are read as they are.
        """
        self._tensors, self._computes, self._given = tensors, computes, given
        self._stops = stops
        self._terms: dict[tuple[Node, Indices], Term] = {}
        self._within: Axes | None = None
        self._depth = 0

    @classmethod
    def of_operands(cls, tensors: Tensors) -> "Reader":
        """Returns a reader that takes each tensor as it is."""
        return cls(tensors, lambda *_: False, stops=lambda _: True)

    def element(self, node: Node, indices: Indices) -> Term:
        if (node, indices) not in self._terms:
            self._depth += 1
            try:
                self._terms[node, indices] = self._element(node, indices)
            finally:
                self._depth -= 1
        return self._terms[node, indices]

    def _element(self, node: Node, indices: Indices) -> Term:
        if not node.type.is_tensor:
            return self._scalar(node)
        if node in self._given:
            return self._given[node](indices)
        op, permuted = node.op, self._tensors.permuted.get(node)
        term: Term | None = None
        if permuted:
            term = permuted.load(indices)
        elif op and op.name == "arith.constant":
            term = self._splat(op.handle.attributes["value"])
        elif op and self._depth < _DEEPEST and not self._stops(node):
            if is_view(op):
                term = self._through_view(op, indices)
            elif op.name == "linalg.fill" or self._computes(node, indices, self._within):
                term = self._computed(op, indices)
        return term or self._load(node, node, indices)

    def _load(self, source: Node, view: Node, indices: Indices) -> Load:
        return Load(self._tensors.buffer(source), flatten(indices, self._tensors.shapes.of(view)))

    def _splat(self, value: mlir.Attribute) -> Term | None:
        if isinstance(value, mlir.DenseElementsAttr) and value.is_splat:
            return scalars.constant(value.get_splat_value(), passed=True)
        return None

    def _scalar(self, node: Node) -> Term:
        op = node.op
        if op and op.name == "arith.constant":
            return scalars.constant(op.handle.attributes["value"], passed=True)
        if op and op.name == "tensor.extract" and not op.operands[0].type.shape:
            return self._load(op.operands[0], op.operands[0], ())
        # Done in the kernel, such arithmetic saves the host a wait for the device.
        if op and scalars.is_vector_op(op) and self._depth < _DEEPEST:
            return scalars.applied(op.handle, lambda number: self.element(op.operands[number], ()))
        if node.type.element != "index" and (not node.type.bits or "complex" in node.type.element):
            raise UnsupportedError(f"it reads a scalar of type {node.type.element}")
        return self._tensors.argument(node)

    def _through_view(self, op: Op, indices: Indices) -> Term | None:
        source, result, shapes = op.operands[0], op.results[0], self._tensors.shapes
        if op.loops:
            return self._computed(op, indices)
        if op.name == "tensor.pad":
            return self._padded(op, indices)
        if op.name == "tensor.extract_slice":
            return self.element(source, unsliced(op, indices, shapes))
        if op.name == "linalg.pack":
            return self.element(source, unpacked(op, indices))

        def is_special(node: Node) -> bool:
            return node in self._given or node in self._tensors.permuted or self._stops(node)

        first = behind_reshapes(source, is_special)
        before = unreshaped(op, indices, shapes) if self._looks_into(first) else None
        term = None if before is None else self.element(source, before)
        if term is None and (first in self._given or first in self._tensors.permuted):
            return None
        return term or self._load(first, result, indices)

    def _looks_into(self, node: Node) -> bool:
        """A reshape of a tensor that is read as it is needs no new indices."""
        if node in self._given or node in self._tensors.permuted:
            return True
        if not node.op or self._stops(node):
            return False
        if node.op.name == "arith.constant":
            return self._splat(node.op.handle.attributes["value"]) is not None
        computes = node.op.name == "linalg.softmax" or self._tensors.loops(node.op)
        return bool(computes or joined_by(node.op)) or is_view(node.op)

    def _padded(self, op: Op, indices: Indices) -> Term | None:
        value = op.children[-1].operands[0]
        if value.scope is op and constant_number(value) is None:
            return None
        source, bounds, inner = op.operands[0], [], []
        sides = zip(integers(op, "static_low"), integers(op, "static_high"), strict=True)
        sizes = self._tensors.shapes.of(source)
        for index, size, (low, high) in zip(indices, sizes, sides, strict=True):
            if low or high:
                # Even an offset of 0 keeps a reshape from taking the axis for the source's own.
                index += Index(offsets=(Size(-low) if low else ZERO,))
                bounds.append((index, size))
            inner.append(index)
        inside = self.element(source, tuple(inner))
        return Padded(tuple(bounds), inside, self._scalar(value)) if bounds else inside

    def _joined(self, steps: Sequence[Op], indices: Indices) -> Term:
        """Each part is padded with those that were inserted before it."""
        shapes, element = self._tensors.shapes, steps[0].results[0].type.element
        term: Term = Constant("0" if is_integer(element) else "0.0", element, 0)
        for op in steps:
            bounds, moved, wholes = [], list(indices), shapes.of(op.results[0])
            for dim, (at, size) in enumerate(shapes.spans(op)):
                if size != wholes[dim]:
                    moved[dim] += Index(offsets=(at * -1,))
                    bounds.append((moved[dim], size))
            part = op.operands[0]
            own = {place: moved[dim] for place, dim in whole_dims(op, part).items()}
            rank = len(part.type.shape or ())
            inside = self.element(part, tuple(own.get(place, Index()) for place in range(rank)))
            term = Padded(tuple(bounds), inside, term) if bounds else inside
        return term

    def _computed(self, op: Op, indices: Indices) -> Term | None:
        if op.name == "linalg.softmax":
            return self._softmax(op, indices)
        if steps := joined_by(op):
            return self._joined(steps, indices)
        found = self._tensors.loops(op)
        if not found or None in found[0].output or len(set(found[0].output)) < len(indices):
            return None
        loops, operands = found
        pairs = zip(loops.output, indices, strict=True)
        along = {loop: index for loop, index in pairs if loop is not None}
        yielded = ops_in(loops.body)[-1].operands[0]
        if len(along) == loops.count:
            return self.body(loops, operands, along)(yielded)
        combiner, total = producer(yielded), loops.body.arguments[-1]
        parts = [each for each in combiner.operands if each != total] if combiner else []
        if not combiner or combiner.name not in _COMBINERS or len(parts) != 1:
            return None
        narrow = combiner.name == "arith.addf" and op.results[0].type.bits < 32
        if narrow or len(list(total.uses)) != 1 or op.results[0].type.bits == 1:
            return None
        sizes = self._tensors.loop_sizes(loops, operands)
        axes = {n: Axis(sizes[n]) for n in sorted(sizes) if n not in along and sizes[n] != ONE}
        along |= {n: Index.over([axes[n]] if n in axes else []) for n in sizes if n not in along}
        start = self.element(operands[-1], indices)
        body = self.body(loops, operands, along)
        return self._reduce(combiner.name, tuple(axes.values()), lambda: body(parts[0]), start)

    def _reduce(self, combine: str, axes: Axes, body: Callable[[], Term], start: Term) -> Reduce:
        outer, self._within = self._within, axes
        try:
            return Reduce(combine, axes, body(), start)
        finally:
            self._within = outer

    def _softmax(self, op: Op, indices: Indices) -> Term | None:
        """As IREE decomposes it."""
        source, dim = op.operands[0], mlir.IntegerAttr(op.handle.attributes["dimension"]).value
        if source.type.element != "f32":
            return None

        def total(combine: str, of: Callable[[Term], Term], start: Constant) -> Term:
            axis = Axis(self._tensors.shapes.of(source)[dim])
            along = (*indices[:dim], Index.over([axis]), *indices[dim + 1 :])
            return self._reduce(combine, (axis,), lambda: of(self.element(source, along)), start)

        lowest = Constant("0xFF7FFFFF", "f32", -3.4028234663852886e38)
        largest = total("arith.maxnumf", lambda value: value, lowest)

        def power(value: Term) -> Term:
            return Apply("math.exp", (Apply("arith.subf", (value, largest), "f32"),), "f32")

        divisor = total("arith.addf", power, Constant("0.0", "f32", 0))
        return Apply("arith.divf", (power(self.element(source, indices)), divisor), "f32")

    def body(
        self,
        loops: Loops,
        operands: Sequence[Node],
        along: Mapping[int, Index],
        known: Mapping[Value, Term] = {},
    ) -> Callable[[Value], Term]:
        """Returns a function from the values in an op's body to their terms."""
        terms, arguments = dict(known), list(loops.body.arguments)
        steps = {result: step for step in ops_in(loops.body) for result in step.results}

        def term_of(value: Value) -> Term:
            if value not in terms:
                terms[value] = make(value)
            return terms[value]

        def make(value: Value) -> Term:
            if value in arguments:
                number = arguments.index(value)
                return self.element(operands[number], indices_at(loops.maps[number], along))
            if not (step := steps.get(value)):
                return self._scalar(self._tensors.graph.nodes[value])
            if step.name == "arith.constant":
                return scalars.constant(step.attributes["value"], passed=False)
            if step.name == "linalg.index":
                return Position(along[mlir.IntegerAttr(step.attributes["dim"]).value])
            if step.name == "tensor.extract":
                table, *position = step.operands
                return self._look_up(self._tensors.graph.nodes[table], list(map(term_of, position)))
            return scalars.applied(step, lambda number: term_of(step.operands[number]))

        return term_of

    def _look_up(self, table: Node, position: list[Term]) -> Term:
        is_small = table.type.is_static and table.type.elements <= LARGEST_TABLE
        if table in self._tensors.activations and not is_small:
            return self._gather(table, position)
        if not table.type.is_static:
            raise UnsupportedError("it looks values up in a table of dynamic size")
        if not position:
            return self.element(table, ())
        flat = resize(position[0], "i32")
        for size, part in zip(table.type.sizes[1:], position[1:], strict=True):
            flat = Apply("arith.muli", (flat, Constant.of(size, "i32")), "i32")
            flat = Apply("arith.addi", (flat, resize(part, "i32")), "i32")
        source = behind_reshapes(table, self._stops)
        return LookUp(self._tensors.buffer(source if source.type.is_static else table), flat)

    def _gather(self, table: Node, position: Sequence[Term]) -> Term:
        """Each position that is computed is one along a new axis."""
        indices: list[Index] = []
        computed: dict[Axis, Term] = {}
        for part, size in zip(position, self._tensors.shapes.of(table), strict=True):
            if size == ONE:
                indices.append(Index())
            elif isinstance(part, Position):
                is_whole = extent(part.index.strides) == size
                indices.append(part.index if is_whole else shifted(part.index, ZERO, size))
            else:
                computed[axis := Axis(size)] = part
                indices.append(Index.over([axis]))
        body = self.element(table, tuple(indices))
        return Gather(tuple(computed), tuple(computed.values()), body) if computed else body
