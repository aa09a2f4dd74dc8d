"""Tensors' sizes as products of symbols, traced to the values that a call has early on."""

from collections.abc import Callable, Hashable
from functools import reduce

from hoistcheck.expr.indices import Size, Symbol, product
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.mlir import Value
from hoistcheck.ir.walking import number_in

SAME_DATA = frozenset(
    {"iree_tensor_ext.compute_barrier.start", "iree_tensor_ext.compute_barrier.end", "tensor.cast"}
)
"""Ops whose result is their first operand."""
WRITE_LAST_OPERAND = frozenset(
    {"iree_linalg_ext.dequantize_affine", "iree_linalg_ext.quantize_affine", "linalg.softmax"}
)

_CASTS = ("arith.index_cast", "arith.index_castui", "util.assume.int")
_EITHER = ("arith.maxsi", "arith.maxui", "arith.minsi", "arith.minui")


def integers(op: Op, name: str) -> list[int]:
    return list(mlir.DenseI64ArrayAttr(op.handle.attributes[name]))


def reassociation(op: Op) -> list[list[int]]:
    """Returns, for each dimension of a reshape's collapsed side, those of its expanded side."""
    groups = mlir.ArrayAttr(op.handle.attributes["reassociation"])
    return [[mlir.IntegerAttr(dim).value for dim in mlir.ArrayAttr(group)] for group in groups]


def constant_number(node: Node) -> float | None:
    if node.op and node.op.name == "arith.constant":
        return number_in(node.op.handle.attributes["value"])
    return None


class Shapes:
    """The sizes of one graph's tensors."""

    def __init__(self) -> None:
        self._shapes: dict[Node, tuple[Size, ...]] = {}
        self._symbols: dict[Hashable, Symbol] = {}
        self._recipes: dict[Symbol, Callable[[], Value]] = {}

    def of(self, node: Node) -> tuple[Size, ...]:
        if node not in self._shapes:
            self._shapes[node] = tuple(
                self._dynamic(node, dim) if size is None else Size(size)
                for dim, size in enumerate(node.type.shape or ())
            )
        return self._shapes[node]

    def spans(self, op: Op) -> list[tuple[Size, Size]]:
        """Returns a slice's offset and size along each dimension."""
        offsets, sizes = integers(op, "static_offsets"), integers(op, "static_sizes")
        first = 2 if op.name == "tensor.insert_slice" else 1
        dynamic = map(self._scalar, op.operands[first:])
        found = [next(dynamic) if each < 0 else Size(each) for each in offsets + sizes]
        return list(zip(found[: len(offsets)], found[len(offsets) :], strict=True))

    def emit(self, size: Size) -> builder.Size:
        """Returns a size as a number, or computes it at the insertion point."""
        if not size.symbols:
            return size.factor
        factors = (self._recipes[symbol]() for symbol in size.symbols)
        start = builder.index(size.factor)
        return reduce(lambda total, each: builder.arithmetic("mul", total, each), factors, start)

    def emit_value(self, size: Size) -> Value:
        value = self.emit(size)
        return builder.index(value) if isinstance(value, int) else value

    def _symbol(self, key: Hashable, recipe: Callable[[], Value]) -> Size:
        symbol = self._symbols.setdefault(key, Symbol())
        self._recipes[symbol] = recipe
        return Size(1, (symbol,))

    def _dynamic(self, node: Node, dim: int) -> Size:
        op, shape = node.op, node.type.shape or ()
        later = shape[dim:].count(None)
        if op and op.name in SAME_DATA and op.operands[0].type.is_tensor:
            return self.of(op.operands[0])[dim]
        if op and len(op.results) == 1 and (op.loops or op.name in WRITE_LAST_OPERAND):
            return self.of(op.operands[-1])[dim]
        match op.name if op else None, op:
            case "tensor.empty" | "flow.tensor.reshape", Op(operands=operands):
                return self._scalar(operands[-later])
            case "tensor.expand_shape", Op(operands=operands) as op:
                sizes = integers(op, "static_output_shape")
                later = sum(size < 0 for size in sizes[dim:])
                return self._scalar(operands[-later]) if sizes[dim] < 0 else Size(sizes[dim])
            case "hal.tensor.import", Op(operands=operands):
                dynamic = [each for each in operands if each.type.element == "index"]
                return self._scalar(dynamic[-later])
            case "tensor.collapse_shape", Op() as op:
                return product(self.of(op.operands[0])[each] for each in reassociation(op)[dim])
            case "tensor.reshape", Op(operands=[_, sizes_node]):
                if sizes_node.op and sizes_node.op.name == "tensor.from_elements":
                    return self._scalar(sizes_node.op.operands[dim])
                return self._symbol(
                    (sizes_node, dim, "element"),
                    lambda: builder.as_index(
                        builder.extract(sizes_node.value, [builder.index(dim)])
                    ),
                )
            case "tensor.insert_slice", Op(operands=operands):
                return self.of(operands[1])[dim]
            case "tensor.extract_slice", Op() as op:
                written = zip(self.spans(op), integers(op, "static_sizes"), strict=True)
                return [size for (_, size), static in written if static < 0][-later]
            case "tensor.pad", Op(operands=[source]) as op:
                inner = self.of(source)[dim]
                added = integers(op, "static_low")[dim] + integers(op, "static_high")[dim]
                if not added:
                    return inner
                return self._symbol(
                    (inner, added),
                    lambda: builder.arithmetic("add", self.emit_value(inner), builder.index(added)),
                )
        return self._symbol((node, dim), lambda: builder.dimension(node.value, dim))

    def _scalar(self, node: Node) -> Size:
        op, number = node.op, constant_number(node)
        if number is not None:
            return Size(int(number))
        if op and op.name in _CASTS and node.type.bits == op.operands[0].type.bits:
            return self._scalar(op.operands[op.results.index(node)])
        if op and op.name == "tensor.dim" and (dim := constant_number(op.operands[1])) is not None:
            return self.of(op.operands[0])[int(dim)]
        if op and op.name in ("arith.muli", "arith.divsi", "arith.divui", *_EITHER):
            left, right = map(self._scalar, op.operands)
            if min(left.factor, right.factor) < 0:
                # Kernels take a factor for the least that a size can be, and a symbol for a count.
                return self._symbol(node, lambda: builder.as_index(node.value))
            if op.name == "arith.muli":
                return left * right
            if op.name in _EITHER and left == right:
                return left
            if op.name not in _EITHER and right.static and (quotient := left.over(right)):
                return quotient
        return self._symbol(node, lambda: builder.as_index(node.value))
