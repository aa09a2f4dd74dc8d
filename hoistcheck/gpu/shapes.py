"""The sizes of the tensors inside a dispatch. Its kernels need them, and so does the host."""

from collections.abc import Sequence

from hoistcheck.gpu.code import Code, Index, Point, UnservedError
from hoistcheck.gpu.dispatches import LOAD, Size, Slice, mixed, read_slice
from hoistcheck.gpu.scalars import Read, Scalars
from hoistcheck.ir import mlir
from hoistcheck.ir.loops import Loops, read_loops
from hoistcheck.ir.mlir import AffineExpr, Operation, Value
from hoistcheck.ir.types import shape_of
from hoistcheck.ir.walking import producer

SLICES = (LOAD, "tensor.extract_slice")


class Shapes:
    """Computes sizes, and the other scalars that lie outside a dispatch's structured ops."""

    def __init__(self, scalars: Scalars, arguments: dict[Value, Value]) -> None:
        self.scalars, self.code, self._arguments = scalars, scalars.code, arguments

    def scalar(self, value: Value) -> Value:
        if not (op := producer(value)):
            return self._arguments[value]
        results = self.code.once(
            ("results", op.results[0]),
            lambda: self.scalars.translate(op, self.scalar, self.special),
        )
        return results[mlir.OpResult(value).result_number]

    def special(self, op: Operation, read: Read) -> Sequence[Value] | None:
        dim = producer(op.operands[1]) if op.name == "tensor.dim" else None
        if not dim or dim.name != "arith.constant":
            return None
        position = mlir.IntegerAttr(dim.attributes["value"]).value
        return [self.code.value(self.sizes(op.operands[0])[position])]

    def indices(self, sizes: Sequence[Size]) -> Point:
        return tuple(
            Index(each) if isinstance(each, int) else self.code.index(self.scalar(each))
            for each in sizes
        )

    def sizes(self, tensor: Value) -> Point:
        shape = shape_of(tensor)
        if min(shape, default=0) >= 0:
            return tuple(map(Index, shape))
        found = self.code.once(("sizes", tensor), lambda: self._dynamic_sizes(tensor))
        return tuple(each if n < 0 else Index(n) for n, each in zip(shape, found, strict=True))

    def _dynamic_sizes(self, tensor: Value) -> Point:
        op = producer(tensor)
        assert op
        if op.name == "tensor.empty":
            return self.indices(mixed(shape_of(tensor), list(op.operands)))
        if op.name in SLICES:
            box = read_slice(op, tensor)
            return self.indices([box.sizes[dim] for dim in box.kept])
        if op.name == "tensor.expand_shape":
            static = list(mlir.DenseI64ArrayAttr(op.attributes["static_output_shape"]))
            return self.indices(mixed(static, list(op.operands)[1:]))
        if op.name == "tensor.collapse_shape":
            source = self.sizes(op.operands[0])
            return tuple(self.code.product(*(source[d] for d in each)) for each in groups_of(op))
        if op.name == "tensor.cast":
            return self.sizes(op.operands[0])
        if loops := read_loops(op):
            return self.sizes(op.operands[loops.inputs + mlir.OpResult(tensor).result_number])
        raise UnservedError(op.name)

    def trips(self, op: Operation, loops: Loops, loop: int) -> Index:
        """Returns the length of one of a structured op's loops."""
        places = [(op.operands[n], dims) for n, dims in enumerate(loops.dims) if loop in dims]
        if not places:
            raise UnservedError("a loop that no operand gives a length")
        tensor, dims = max(places, key=lambda each: shape_of(each[0])[each[1].index(loop)] >= 0)
        return self.sizes(tensor)[dims.index(loop)]

    def within(self, box: Slice, point: Point) -> Point:
        """Returns where a point of a slice lies in the whole tensor."""
        steps = dict(zip(box.kept, point, strict=True))
        pairs = zip(self.indices(box.offsets), self.indices(box.strides), strict=True)
        return tuple(
            offset + self.code.product(steps.get(dim, Index()), stride)
            for dim, (offset, stride) in enumerate(pairs)
        )


def groups_of(op: Operation) -> list[list[int]]:
    """Returns the dimensions that a reshape joins, or splits into."""
    return [
        [mlir.IntegerAttr(dim).value for dim in mlir.ArrayAttr(group)]
        for group in mlir.ArrayAttr(op.attributes["reassociation"])
    ]


def applied(code: Code, expression: AffineExpr, point: Point) -> Index:
    """Returns the value of an indexing map's result at a point of the loops."""
    if isinstance(expression, mlir.AffineDimExpr):
        return point[expression.position]
    if isinstance(expression, mlir.AffineConstantExpr):
        return Index(expression.value)
    if not isinstance(expression, mlir.AffineBinaryExpr):
        raise UnservedError("an indexing map with symbols")
    left, right = (applied(code, each, point) for each in (expression.lhs, expression.rhs))
    if isinstance(expression, mlir.AffineAddExpr):
        return left + right
    if isinstance(expression, mlir.AffineMulExpr):
        return code.product(left, right)
    if right.known is None:
        raise UnservedError("an indexing map that is not affine")
    if isinstance(expression, mlir.AffineCeilDivExpr):
        left += right.known - 1
    quotient = code.index(code.binary("floordivsi", code.value(left), right.known))
    return (
        left + quotient * -right.known if isinstance(expression, mlir.AffineModExpr) else quotient
    )
