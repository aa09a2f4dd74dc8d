"""Computes some elements of a tensor inside a dispatch, from the buffers that it comes from.

No tensor is written on the way. A thread asks for its whole tile at once, so that one loop holds
all the tile's sums, and they share what they load and widen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from hoistcheck.gpu.buffers import Buffer
from hoistcheck.gpu.code import Index, Point, UnservedError
from hoistcheck.gpu.dispatches import LOAD, Dispatch, is_tensor, read_slice
from hoistcheck.gpu.reductions import Combiner, Team, combiner_of, serial_loops, unrolling
from hoistcheck.gpu.scalars import Read, Scalars
from hoistcheck.gpu.shapes import Shapes, applied, groups_of
from hoistcheck.ir import constants, mlir
from hoistcheck.ir.loops import Loops, read_loops
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import element_of
from hoistcheck.ir.walking import producer

_State = list[list[Value]]
"""For each point, an element of each of an op's results."""


@dataclass(frozen=True)
class Inputs:
    """What a kernel is given."""

    scalars: dict[Value, Value]
    buffers: dict[Value, Buffer]
    """By the dispatch's binding, or by the tensor in it that lies in memory."""


class Elements(Shapes):
    """The tensors of a dispatch, as one thread sees them."""

    def __init__(self, scalars: Scalars, dispatch: Dispatch, inputs: Inputs) -> None:
        super().__init__(scalars, inputs.scalars)
        self._dispatch, self._buffers = dispatch, inputs.buffers
        self.team: Team | None = None
        """The threads that share the reductions which are not inside another."""

    def special(self, op: Operation, read: Read) -> Sequence[Value] | None:
        if op.name != "tensor.extract":
            return super().special(op, read)
        tensor, *indices = op.operands
        return self.at(tensor, [tuple(self.code.index(read(each)) for each in indices)])

    def at(self, tensor: Value, points: Sequence[Point]) -> list[Value]:
        """Returns the elements at some points, which must lie inside the tensor."""
        if not is_tensor(tensor):
            return [self.scalar(tensor)] * len(points)
        known = self.code.known
        if missing := [each for each in dict.fromkeys(points) if (tensor, each) not in known]:
            found = self._computed(tensor, missing)
            known.update(((tensor, at), value) for at, value in zip(missing, found, strict=True))
        return [known[tensor, each] for each in points]

    def _computed(self, tensor: Value, points: list[Point]) -> list[Value]:
        code, op = self.code, producer(tensor)
        assert op
        if buffer := self._buffers.get(tensor):
            return [buffer.load(code.flattened(each, self.sizes(tensor))) for each in points]
        if op.name == "tensor.empty":
            return [code.number(0, self.scalars.held(element_of(tensor)))] * len(points)
        if op.name == "arith.constant" and not constants.holds_data(op.attributes["value"]):
            splat = mlir.DenseElementsAttr(op.attributes["value"]).get_splat_value()
            return [self.scalars.constant(splat)] * len(points)
        if op.name == LOAD and op.operands[0] in self._buffers:
            box, extent = read_slice(op, tensor), self.indices(self._dispatch.extent(op))
            places = (code.flattened(self.within(box, each), extent) for each in points)
            return list(map(self._buffers[op.operands[0]].load, places))
        if loops := read_loops(op):
            number = mlir.OpResult(tensor).result_number
            return [each[number] for each in self._structured(op, loops, number, points)]
        moved = [self._in_source(op, each) for each in points]
        return self.at(op.operands[0], moved)

    def _in_source(self, op: Operation, point: Point) -> Point:
        """Returns the point that a view reads."""
        code = self.code
        if op.name == "tensor.cast":
            return point
        if op.name == "tensor.extract_slice":
            return self.within(read_slice(op, op.result), point)
        if op.name == "tensor.expand_shape":
            sizes = self.sizes(op.result)
            return tuple(
                code.flattened([point[d] for d in dims], [sizes[d] for d in dims])
                for dims in groups_of(op)
            )
        if op.name == "tensor.collapse_shape":
            sizes = self.sizes(op.operands[0])
            pairs = zip(point, groups_of(op), strict=True)
            parts = [code.unflattened(at, [sizes[d] for d in dims]) for at, dims in pairs]
            return sum(parts, ()) if parts else (Index(),) * len(sizes)
        raise UnservedError(op.name)

    def _structured(self, op: Operation, loops: Loops, number: int, points: list[Point]) -> _State:
        output = loops.dims[loops.inputs + number]
        results = loops.maps[loops.inputs + number].results
        moved = (r for r, dim in zip(results, output, strict=True) if dim is None)
        named = [dim for dim in output if dim is not None]
        if len(set(named)) < len(named) or not all(map(_is_zero, moved)):
            raise UnservedError("an op that writes only some of its result")
        starts = [
            tuple(at[output.index(n)] if n in output else Index() for n in range(loops.count))
            for at in points
        ]
        inits = range(loops.inputs, len(loops.maps))
        state = _by_point([self._operand(op, loops, n, starts) for n in inits], len(points))
        serial = serial_loops(loops, number)
        if not serial:
            return self._step(op, loops, starts, state, None)
        return self._reduced(op, loops, serial, starts, state)

    def _operand(self, op: Operation, loops: Loops, number: int, at: list[Point]) -> list[Value]:
        argument = loops.body.arguments[number]
        if not any(True for _ in argument.uses):
            return [self.code.number(0, self.scalars.held(argument.type))] * len(at)
        results = list(loops.maps[number].results)
        points = [tuple(applied(self.code, result, each) for result in results) for each in at]
        return self.at(op.operands[number], points)

    def _step(
        self, op: Operation, loops: Loops, at: list[Point], state: _State, sum_: Combiner | None
    ) -> _State:
        """Runs an op's body once at each point of its loops."""
        columns = [self._operand(op, loops, number, at) for number in range(loops.inputs)]
        unrounded = sum_.unrounded if sum_ else ()

        def body(point: Point, arguments: list[Value]) -> list[Value]:
            def special(inner: Operation, read: Read) -> Sequence[Value] | None:
                if inner.name != "linalg.index":
                    return self.special(inner, read)
                return [self.code.value(point[mlir.IntegerAttr(inner.attributes["dim"]).value])]

            return self.scalars.block(loops.body, arguments, self.scalar, special, unrounded)

        rows = zip(at, _by_point(columns, len(at)), state, strict=True)
        return [body(point, inputs + outputs) for point, inputs, outputs in rows]

    def _reduced(
        self, op: Operation, loops: Loops, serial: list[int], starts: list[Point], state: _State
    ) -> _State:
        code, combiner, width = self.code, combiner_of(loops), len(op.results)
        lengths = [self.trips(op, loops, loop) for loop in serial]
        factors = unrolling(lengths, len(starts))
        trips = [code.pieces(*each) for each in zip(lengths, factors, strict=True)]

        def step(counter: Value, flat: Sequence[Value]) -> list[Value]:
            current = [list(flat[n : n + width]) for n in range(0, len(flat), width)]
            outer = code.unflattened(code.index(counter), trips)
            for inner in product(*map(range, factors)):
                moved = {
                    n: at * by + to
                    for n, at, by, to in zip(serial, outer, factors, inner, strict=True)
                }
                points = [tuple(moved.get(n, at) for n, at in enumerate(each)) for each in starts]
                current = self._step(op, loops, points, current, combiner)
            return [value for each in current for value in each]

        start, end = [value for each in state for value in each], code.product(*trips)
        outer_team, self.team = self.team, None
        if outer_team and combiner and start[0].type in (code.i32, code.f32):
            totals = outer_team.reduce(self.scalars, combiner, end, start, step)
        else:
            totals = code.loop([code.value(each) for each in (Index(), end, Index(1))], start, step)
        self.team = outer_team
        if combiner:
            totals = [self.scalars.rounded(each, element_of(op.result)) for each in totals]
        return [totals[n : n + width] for n in range(0, len(totals), width)]


def _by_point(columns: list[list[Value]], count: int) -> _State:
    return [[column[row] for column in columns] for row in range(count)]


def _is_zero(expression: mlir.AffineExpr) -> bool:
    return isinstance(expression, mlir.AffineConstantExpr) and expression.value == 0
